#include "cpu/plain.h"

#include "base/dtype.h"
#include "base/map.h"

typedef struct {
    char *to;
    const char *from;
    kiln_dtype to_type, from_type;
    int rank;
    int64_t size[KILN_MAX_RANK], to_stride[KILN_MAX_RANK], from_stride[KILN_MAX_RANK];
} strided_copy;

static void copy_axis(const strided_copy *c, int axis, char *to, const char *from) {
    int64_t to_bytes = (int64_t)kiln_dtype_size(c->to_type);
    int64_t from_bytes = (int64_t)kiln_dtype_size(c->from_type);
    int64_t to_step = c->to_stride[axis] * to_bytes, from_step = c->from_stride[axis] * from_bytes;
    for (int64_t i = 0; i < c->size[axis]; i++, to += to_step, from += from_step) {
        if (axis + 1 < c->rank)
            copy_axis(c, axis + 1, to, from);
        else if (c->to_type != c->from_type)
            kiln_convert(c->to_type, to, c->from_type, from, 1);
        else if (to_bytes == sizeof(float))
            memcpy(to, from, sizeof(float));
        else
            memcpy(to, from, (size_t)to_bytes);
    }
}

static void run_copy(const void *parameters, const kiln_cpu_workers *workers) {
    (void)workers;
    const strided_copy *c = parameters;
    copy_axis(c, 0, c->to, c->from);
}

static void add_copy(kiln_program_builder *out, const kiln_shape *shape, const kiln_view *to,
                     kiln_dtype to_type, const kiln_view *from, kiln_dtype from_type) {
    kiln_cpu_launch launch;
    strided_copy *c = kiln_cpu_begin(&launch, out, sizeof *c);
    *c = (strided_copy){.to_type = to_type, .from_type = from_type, .rank = shape->rank};
    if (!shape->rank) c->size[0] = 1;
    kiln_cpu_set_address(&launch, &c->to, kiln_cpu_view_address(to, to_type));
    kiln_cpu_set_address(&launch, &c->from, kiln_cpu_view_address(from, from_type));
    for (int axis = 0; axis < shape->rank; axis++) {
        kiln_cpu_set_size(&launch, &c->size[axis], shape->dim[axis]);
        kiln_cpu_set_size(&launch, &c->to_stride[axis], to->stride[axis]);
        kiln_cpu_set_size(&launch, &c->from_stride[axis], from->stride[axis]);
    }
    kiln_cpu_finish(&launch, run_copy);
}

static kiln_value **keep_values(kiln_arena *arena, kiln_value *const *values, size_t count) {
    kiln_value **kept = KILN_NEW(arena, kiln_value *, count);
    for (size_t i = 0; i < count; i++) {
        kept[i] = KILN_NEW(arena, kiln_value, 1);
        *kept[i] = (kiln_value){.dtype = values[i]->dtype, .shape = values[i]->shape};
    }
    return kept;
}

const kiln_node *kiln_cpu_keep_node(kiln_arena *arena, const kiln_node *node) {
    kiln_node *kept = kiln_copy(arena, node, 1, sizeof *node);
    kept->origin = (kiln_origin){0};
    kept->in = keep_values(arena, node->in, node->in_count);
    kept->out = keep_values(arena, node->out, node->out_count);
    if (node->op == KILN_OP_SIZES) {
        kiln_dim_span *values = &kept->attrs.sizes.values;
        values->items = kiln_copy(arena, values->items, values->count, sizeof(kiln_dim));
    }
    return kept;
}

typedef struct {
    const kiln_node *node;
    void *row;                 /* for a plain product */
    kiln_fault_record *record; /* for a validation */
    kiln_tensor tensors[];
} evaluation;

static void run_evaluation(const void *parameters, const kiln_cpu_workers *workers) {
    evaluation *e = (evaluation *)parameters;
    kiln_tensor *results = e->tensors + e->node->in_count;
    if (e->row)
        kiln_cpu_plain_product(e->node, workers->symbols, e->tensors, results, e->row);
    else
        kiln_node_evaluate_in(workers->arena, e->node, workers->symbols, e->tensors, results);
    kiln_arena_rewind(workers->arena);
    if (e->record && kiln_tensor_count(&e->tensors[1]))
        kiln_cpu_validate(e->node->attrs.validate.rule, results->data, 1, e->tensors[1].data, 0,
                          kiln_tensor_count(results), e->record);
}

static const kiln_value *value_at(const kiln_node *node, size_t index) {
    return index < node->in_count ? node->in[index] : node->out[index - node->in_count];
}

/* Products of 16-bit floats are taken in FP32. */
static kiln_dtype evaluated_type(const kiln_node *node, const kiln_value *value) {
    bool widens = kiln_cpu_has_plain_product(node) && kiln_dtype_is_float(value->dtype);
    return widens ? KILN_FLOAT32 : value->dtype;
}

void kiln_cpu_add_evaluation(kiln_program_builder *out, const kiln_node *node,
                             const kiln_address *addresses) {
    size_t count = node->in_count + node->out_count;
    kiln_cpu_launch launch;
    evaluation *e = kiln_cpu_begin(&launch, out, sizeof *e + count * sizeof(kiln_tensor));
    e->node = kiln_cpu_keep_node(launch.arena, node);
    for (size_t i = 0; i < count; i++) {
        const kiln_value *value = value_at(node, i);
        kiln_tensor *tensor = &e->tensors[i];
        *tensor = (kiln_tensor){.dtype = evaluated_type(node, value), .rank = value->shape.rank};
        kiln_cpu_set_address(&launch, &tensor->data, addresses[i]);
        for (int axis = 0; axis < tensor->rank; axis++)
            kiln_cpu_set_size(&launch, &tensor->shape[axis], value->shape.dim[axis]);
    }
    if (kiln_cpu_has_plain_product(node)) {
        kiln_dim bytes = kiln_dim_times(kiln_dim_plus(kiln_cpu_product_depth(node), 1), 8);
        kiln_address row = {kiln_add_workspace(out, bytes), kiln_cpu_constant(out, 0)};
        kiln_cpu_set_address(&launch, &e->row, row);
    }
    if (node->op == KILN_OP_VALIDATE) kiln_cpu_set_fault(&launch, &e->record, node);
    kiln_cpu_finish(&launch, run_evaluation);
}

static bool is_dense(const kiln_operand *operand) {
    static const int axes[KILN_MAX_RANK] = {0, 1, 2, 3, 4, 5, 6, 7};
    const kiln_shape *shape = &operand->value->shape;
    int inner = shape->rank - 1;
    while (inner >= 0 && kiln_dim_is(shape->dim[inner], 1)) inner--;
    kiln_dim stride;
    return inner < 0 ||
           (kiln_view_merges(operand, axes, shape->rank, &stride) && kiln_dim_is(stride, 1));
}

typedef struct {
    kiln_program_builder *out;
    kiln_arena *arena;
    kiln_map homes; /* from a value to the dense view that holds it */
} plan;

static const kiln_view *home_of(const plan *p, const kiln_value *value) {
    return kiln_map_find(&p->homes, &value->id, sizeof value->id);
}

static const kiln_view *settle(plan *p, const kiln_value *value, kiln_view view) {
    kiln_view *home = kiln_copy(p->arena, &view, 1, sizeof view);
    *kiln_map_slot(&p->homes, &value->id, sizeof value->id) = home;
    return home;
}

static const kiln_view *settle_in_workspace(plan *p, const kiln_value *value) {
    return settle(p, value, kiln_cpu_temporary(p->out, &value->shape, value->dtype, NULL));
}

static void add_node(plan *p, const kiln_node *node) {
    size_t count = node->in_count + node->out_count;
    kiln_address *addresses = KILN_NEW(p->arena, kiln_address, count);
    kiln_view widened = {0};
    for (size_t i = 0; i < count; i++) {
        const kiln_value *value = value_at(node, i);
        const kiln_view *view = home_of(p, value);
        if (!view) view = settle_in_workspace(p, value);
        kiln_dtype dtype = evaluated_type(node, value);
        if (dtype != value->dtype) {
            widened = kiln_cpu_temporary(p->out, &value->shape, dtype, NULL);
            if (i < node->in_count)
                add_copy(p->out, &value->shape, &widened, dtype, view, value->dtype);
            view = &widened;
        }
        addresses[i] = kiln_cpu_view_address(view, dtype);
    }
    kiln_cpu_add_evaluation(p->out, node, addresses);
    const kiln_value *result = node->out[0];
    if (evaluated_type(node, result) != result->dtype)
        add_copy(p->out, &result->shape, home_of(p, result), result->dtype, &widened, KILN_FLOAT32);
}

void kiln_cpu_make_plain(const kiln_group *group, kiln_program_builder *out) {
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    plan p = {out, arena, {.arena = arena}};
    KILN_EACH (input, &group->inputs) {
        const kiln_value *value = input->value;
        kiln_operand resident = {value, kiln_resident_view(out, input, value->dtype)};
        if (is_dense(&resident))
            settle(&p, value, resident.view);
        else
            add_copy(out, &value->shape, settle_in_workspace(&p, value), value->dtype,
                     &resident.view, value->dtype);
    }
    bool *in_place = KILN_NEW(arena, bool, group->outputs.count);
    KILN_EACH (output, &group->outputs) {
        if (home_of(&p, output->value) || !is_dense(output)) continue;
        settle(&p, output->value, output->view);
        in_place[output - group->outputs.items] = true;
    }
    KILN_EACH (node, &group->nodes) add_node(&p, *node);
    KILN_EACH (output, &group->outputs) {
        const kiln_value *value = output->value;
        if (!in_place[output - group->outputs.items])
            add_copy(out, &value->shape, &output->view, value->dtype, home_of(&p, value),
                     value->dtype);
    }
    kiln_arena_destroy(arena);
}
