#include "builder/summary.h"

#include "base/dtype.h"
#include "base/map.h"
#include "base/version.h"
#include "schedule/view.h"

#include <inttypes.h>

typedef struct {
    uint64_t tactic, code;
    kiln_map numbers; /* of the values, by order of appearance */
    int64_t *probe;   /* symbols' values, unlike the usual ones */
} key_writer;

static void add_number(key_writer *key, int64_t number) {
    key->tactic = kiln_hash(&number, sizeof number, key->tactic);
}

static int64_t power_of_two_in(kiln_dim dim, int64_t most) {
    while (most > 1 && !kiln_dim_is_multiple_of(dim, most)) most /= 2;
    return most;
}

/* An expression is known by its bounds, its factors of two, and its value at two points. */
static void add_dim(key_writer *key, kiln_dim dim) {
    add_number(key, kiln_dim_usual(dim));
    if (kiln_dim_is_constant(dim)) return;
    if (!key->probe) {
        const kiln_dims *dims = kiln_dims_of(dim);
        key->probe = KILN_NEW(key->numbers.arena, int64_t, kiln_symbol_count(dims));
        for (size_t i = 0; i < kiln_symbol_count(dims); i++) key->probe[i] = 1009 + 62 * (int64_t)i;
    }
    add_number(key, kiln_dim_lowest(dim));
    add_number(key, kiln_dim_highest(dim));
    add_number(key, power_of_two_in(dim, 256));
    add_number(key, kiln_dim_eval(dim, key->probe));
}

static void add_value(key_writer *key, const kiln_value *value) {
    size_t next = key->numbers.count;
    size_t **number = (size_t **)kiln_map_slot(&key->numbers, (const void *)&value, sizeof(void *));
    bool is_new = !*number;
    if (is_new) *number = kiln_copy(key->numbers.arena, &next, 1, sizeof next);
    add_number(key, (int64_t) * *number);
    if (!is_new) return;
    add_number(key, value->dtype);
    add_number(key, value->shape.rank);
    for (int i = 0; i < value->shape.rank; i++) add_dim(key, value->shape.dim[i]);
}

static void add_operand(key_writer *key, const kiln_operand *operand) {
    const kiln_value *value = operand->value;
    const kiln_view *view = &operand->view;
    add_value(key, value);
    for (int i = 0; i < value->shape.rank; i++) add_dim(key, view->stride[i]);
    kiln_dim offset = kiln_dim_times(view->offset, (int64_t)kiln_dtype_size(value->dtype));
    add_number(key, power_of_two_in(offset, kiln_buffer_alignment(view->buffer) > 16 ? 32 : 16));
    add_number(key, view->buffer != NULL);
    double literal;
    bool is_literal = kiln_value_is_uniform(value, &literal);
    size_t size = is_literal && value->constant->size ? kiln_dtype_size(value->dtype) : 0;
    key->code = kiln_hash(size ? value->constant->data : "", size, key->code);
}

const char *kiln_group_key(kiln_arena *arena, const kiln_target *target, const kiln_group *group) {
    kiln_arena *scratch = kiln_arena_create(arena);
    key_writer key = {.numbers.arena = scratch, .code = kiln_source_hash};
    int limits[] = {target->feature_sm, target->multiprocessors, target->shared_bytes_per_block,
                    (int)target->features, group->shares_weights};
    key.code = kiln_hash(limits, sizeof limits, key.code);
    add_number(&key, (int64_t)group->inputs.count);
    KILN_EACH (input, &group->inputs) add_operand(&key, input);
    KILN_EACH (at, &group->nodes) {
        const kiln_node *node = *at;
        kiln_text text = {.arena = scratch};
        kiln_attrs_print(&text, node);
        key.tactic = kiln_hash(kiln_text_string(&text), text.length, key.tactic);
        for (size_t i = 0; i < node->in_count; i++) add_value(&key, node->in[i]);
        for (size_t i = 0; i < node->out_count; i++) add_value(&key, node->out[i]);
    }
    KILN_EACH (output, &group->outputs) add_operand(&key, output);
    if (group->when) add_dim(&key, group->when);
    if (group->is_in_place) add_number(&key, -1);
    if (group->has_sparse_weights) add_number(&key, -24);
    KILN_EACH (overflow, &group->overflows) {
        const size_t *number =
            kiln_map_find(&key.numbers, (const void *)&overflow->value, sizeof(void *));
        size_t check[] = {*number, overflow->above, overflow->below};
        key.code = kiln_hash(check, sizeof check, key.code);
    }
    kiln_arena_destroy(scratch);
    return kiln_format(arena, "%016" PRIx64 "-%016" PRIx64, key.tactic, key.code);
}

static const char *operation_name(const kiln_group *group, const kiln_node *node) {
    if (node->op == KILN_OP_UNARY) return kiln_unary_name(node->attrs.unary.function);
    if (node->op == KILN_OP_BINARY) return kiln_binary_name(node->attrs.binary.function);
    bool copies = group->nodes.count == 1 && node->op == KILN_OP_CAST &&
                  node->in[0]->dtype == node->out[0]->dtype;
    return copies ? "copy" : kiln_op_name(node->op);
}

const char *kiln_group_operations(kiln_arena *arena, const kiln_group *group) {
    kiln_text text = {.arena = arena};
    KILN_EACH (node, &group->nodes)
        kiln_append(&text, "%s%s", text.length ? "+" : "", operation_name(group, *node));
    return kiln_text_string(&text);
}

static void describe_value(kiln_text *text, const kiln_value *value, const int64_t *symbols) {
    kiln_append(text, " %s[", kiln_dtype_name(value->dtype));
    for (int i = 0; i < value->shape.rank; i++)
        kiln_append(text, "%s%" PRId64, i ? "," : "", kiln_dim_eval(value->shape.dim[i], symbols));
    kiln_append(text, "]");
}

const char *kiln_group_describe(kiln_arena *arena, const kiln_group *group,
                                const int64_t *symbols) {
    enum { MOST_LISTED = 4 };
    kiln_text text = {.arena = arena};
    kiln_append(&text, "%s", kiln_group_operations(arena, group));
    size_t count = group->anchor ? group->anchor->in_count : group->inputs.count;
    for (size_t i = 0; i < count && i < MOST_LISTED; i++)
        describe_value(&text, group->anchor ? group->anchor->in[i] : group->inputs.items[i].value,
                       symbols);
    kiln_append(&text, " ->");
    KILN_EACH (output, &group->outputs) describe_value(&text, output->value, symbols);
    return text.data;
}

kiln_dtype kiln_group_precision(const kiln_group *group) {
    return group->anchor ? group->anchor->in[0]->dtype : group->outputs.items[0].value->dtype;
}

static kiln_dim elements_from(kiln_dims *dims, const kiln_value *value, int first_axis) {
    return kiln_shape_product(dims, &value->shape, first_axis, value->shape.rank);
}

static kiln_dim last_size(const kiln_value *value) {
    return value->shape.dim[value->shape.rank - 1];
}

static kiln_dim node_flops(kiln_dims *dims, const kiln_node *node) {
    kiln_dim results = elements_from(dims, node->out[0], 0);
    switch (node->op) {
    case KILN_OP_MATMUL:
    case KILN_OP_PACKED_MATMUL:
        return kiln_dim_mul(kiln_dim_times(results, 2), last_size(node->in[0]));
    case KILN_OP_CONV:
        return kiln_dim_mul(kiln_dim_times(results, 2), elements_from(dims, node->in[1], 1));
    case KILN_OP_RECURRENT:
        return kiln_dim_mul(kiln_dim_times(results, 2), node->in[1]->shape.dim[0]);
    case KILN_OP_ATTENTION: {
        kiln_dim products = kiln_dim_add(elements_from(dims, node->in[0], 0), results);
        return kiln_dim_mul(kiln_dim_times(products, 2), node->in[1]->shape.dim[2]);
    }
    case KILN_OP_PAGED_ATTENTION: { /* lengths are data, so as if sequences were half full */
        kiln_dim slots = node->in[KILN_PAGED_KEYS]->shape.dim[2];
        return kiln_dim_mul(kiln_dim_times(results, 2),
                            kiln_dim_mul(slots, last_size(node->in[KILN_PAGED_PAGES])));
    }
    case KILN_OP_POOL:
        for (int i = 0; i < node->attrs.pool.window.rank; i++)
            results = kiln_dim_times(results, node->attrs.pool.window.size[i]);
        return results;
    default:
        if (kiln_op_is_movement(node->op) || node->op == KILN_OP_CAST)
            return kiln_dim_constant(dims, 0);
        return kiln_op_is_pointwise(node->op) ? results : elements_from(dims, node->in[0], 0);
    }
}

kiln_dim kiln_group_flops(kiln_dims *dims, const kiln_group *group) {
    kiln_dim flops = kiln_dim_constant(dims, 0);
    KILN_EACH (node, &group->nodes) flops = kiln_dim_add(flops, node_flops(dims, *node));
    return flops;
}

static kiln_dim distinct_elements(kiln_dims *dims, const kiln_operand *operand) {
    kiln_dim count = kiln_dim_constant(dims, 1);
    for (int i = 0; i < operand->value->shape.rank; i++)
        if (!kiln_dim_is(operand->view.stride[i], 0))
            count = kiln_dim_mul(count, operand->value->shape.dim[i]);
    return count;
}

kiln_dim kiln_group_bytes(kiln_dims *dims, const kiln_group *group) {
    kiln_dim bytes = kiln_dim_constant(dims, 0),
             written = elements_from(dims, group->outputs.items[0].value, 0);
    KILN_EACH (input, &group->inputs) {
        kiln_dim count = distinct_elements(dims, input);
        /* A nest reads no more of a table than it writes. */
        if (!group->anchor && kiln_dim_usual(count) > kiln_dim_usual(written)) count = written;
        bytes = kiln_dim_add(bytes,
                             kiln_dim_times(count, (int64_t)kiln_dtype_size(input->value->dtype)));
    }
    KILN_EACH (output, &group->outputs) {
        if (kiln_update_of(group, output)) continue;
        kiln_dim count = distinct_elements(dims, output);
        bytes = kiln_dim_add(bytes,
                             kiln_dim_times(count, (int64_t)kiln_dtype_size(output->value->dtype)));
    }
    return bytes;
}

kiln_dim kiln_group_work(kiln_dims *dims, const kiln_group *group) {
    return group->anchor ? node_flops(dims, group->anchor)
                         : elements_from(dims, group->outputs.items[0].value, 0);
}

/* A product's rows, if they are open, and another of its sizes is too but is not the same. */
static kiln_dim independent_rows(const kiln_node *anchor) {
    if (!anchor || (anchor->op != KILN_OP_ATTENTION && anchor->op != KILN_OP_MATMUL)) return NULL;
    const kiln_shape *first = &anchor->in[0]->shape, *second = &anchor->in[1]->shape;
    kiln_dim rows = first->dim[first->rank - 2];
    for (int axis = second->rank - 2; axis < second->rank && !kiln_dim_is_constant(rows); axis++)
        if (second->dim[axis] != rows && !kiln_dim_is_constant(second->dim[axis])) return rows;
    return NULL;
}

void kiln_group_sizes(kiln_dims *dims, const kiln_group *group, kiln_dim sizes[KILN_SIZE_COUNT]) {
    kiln_dim rows = independent_rows(group->anchor);
    sizes[KILN_SIZE_WORK] = kiln_group_work(dims, group);
    sizes[KILN_SIZE_ROWS] = rows ? rows : kiln_dim_constant(dims, 1);
}

bool kiln_group_is_late(const kiln_group *group) {
    KILN_EACH (input, &group->inputs)
        if (kiln_view_is_late(input->value, &input->view)) return true;
    KILN_EACH (output, &group->outputs)
        if (kiln_view_is_late(output->value, &output->view)) return true;
    KILN_EACH (at, &group->nodes) {
        const kiln_node *node = *at;
        if (kiln_shape_is_late(&node->out[0]->shape)) return true;
        for (int i = 0; node->op == KILN_OP_SLICE && i < node->out[0]->shape.rank; i++)
            if (kiln_dim_is_late(node->attrs.slice.start[i])) return true;
    }
    return false;
}
