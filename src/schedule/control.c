/* If, Loop, read_sizes and check, as host steps and jumps. What they pass on is dense. */
#include "base/dtype.h"
#include "schedule/emission.h"

static kiln_dim constant(const scheduler *s, int64_t value) {
    return kiln_dim_constant(s->graph->dims, value);
}

static kiln_dim element_count(const scheduler *s, const kiln_value *value) {
    return kiln_shape_product(s->graph->dims, &value->shape, 0, value->shape.rank);
}

static kiln_dim byte_count(const scheduler *s, const kiln_value *value) {
    return kiln_dim_times(element_count(s, value), (int64_t)kiln_dtype_size(value->dtype));
}

static kiln_dim new_symbol(scheduler *s, const char *name, int64_t max) {
    return kiln_dim_new_symbol(s->graph->dims, (kiln_symbol){name, 0, max, 1, true});
}

/* Steps */

static uint32_t new_label(scheduler *s) { return s->out->label_count++; }

static void place_label(scheduler *s, uint32_t label) {
    KILN_PUSH(s->arena, &s->out->tasks, {KILN_TASK_LABEL, s->emission->depth, .label = label});
}

static void jump_unless(scheduler *s, kiln_dim condition, uint32_t label) {
    KILN_PUSH(s->arena, &s->out->tasks,
              {KILN_TASK_JUMP, s->emission->depth, .label = label, .unless = condition});
}

static void set_symbol(scheduler *s, const kiln_node *node, kiln_dim symbol, kiln_dim size) {
    int index = kiln_dim_symbol_index(symbol);
    if (symbol != size && index >= 0 && kiln_dim_is_late(symbol))
        kiln_emit_step(
            s, (kiln_step){KILN_STEP_SET, .set = {(uint32_t)index, size}, .origin = node->origin});
}

static void reserve(scheduler *s, const kiln_node *node, kiln_buffer *buffer, kiln_dim bytes,
                    bool keep) {
    kiln_emit_step(s, (kiln_step){KILN_STEP_RESERVE,
                                  .reserve = {{buffer, constant(s, 0)}, bytes, keep},
                                  .origin = node->origin});
}

static kiln_dim known_element(scheduler *s, const kiln_value *value, size_t index) {
    const kiln_value *base = facts_of(s, value)->base;
    if (base->constant)
        return constant(s, kiln_load_int(base->dtype, base->constant->data,
                                         value == base ? (int64_t)index : 0));
    return base->producer->attrs.sizes.values.items[value == base ? index : 0];
}

static void read_symbols(scheduler *s, const kiln_node *node, const kiln_value *from,
                         kiln_dim_span symbols) {
    if (is_known_to_host(s, from)) {
        for (size_t i = 0; i < symbols.count; i++)
            set_symbol(s, node, symbols.items[i], known_element(s, from, i));
        return;
    }
    kiln_layout dense = kiln_row_major(KILN_LAYOUT_DENSE);
    kiln_view view = kiln_view_for(s, from, &dense, node->origin);
    if (!view.buffer) kiln_make_resident(s, from->dtype, &view);
    for (size_t i = 0, count; i < symbols.count; i += count) {
        int first = kiln_dim_symbol_index(symbols.items[i]);
        for (count = 1; i + count < symbols.count; count++)
            if (first < 0 || kiln_dim_symbol_index(symbols.items[i + count]) != first + (int)count)
                break;
        if (first < 0) continue;
        kiln_dim offset = kiln_dim_times(kiln_dim_plus(view.offset, (int64_t)i),
                                         (int64_t)kiln_dtype_size(from->dtype));
        kiln_emit_step(
            s, (kiln_step){
                   KILN_STEP_READ,
                   .read = {(uint32_t)first, (uint32_t)count, from->dtype, {view.buffer, offset}},
                   .origin = node->origin});
    }
}

static void load_condition(scheduler *s, const kiln_node *node, const kiln_value *condition,
                           kiln_dim symbol) {
    read_symbols(s, node, condition, (kiln_dim_span){1, &symbol});
}

/* Copies a value densely into a buffer that may have to grow for it. */
static void copy_into(scheduler *s, const kiln_node *node, const kiln_operand *from,
                      kiln_buffer *buffer) {
    kiln_view to = kiln_dense_view(s->graph->dims, from->value);
    to.buffer = buffer;
    reserve(s, node, buffer, byte_count(s, from->value), false);
    kiln_emit_move(s, from, &to, node->origin);
}

static kiln_operand in_memory(scheduler *s, const kiln_node *node, const kiln_value *value) {
    kiln_layout any = kiln_row_major(KILN_LAYOUT_ANY);
    return (kiln_operand){value, kiln_view_for(s, value, &any, node->origin)};
}

/* If */

static void emit_branch(scheduler *s, const kiln_node *node, const kiln_region *region) {
    s->emission->depth++;
    kiln_emit_region(s, region);
    for (size_t i = 0; i < node->out_count; i++) {
        const kiln_value *out = node->out[i], *result = region->results.items[i];
        if (!kiln_shape_is_late(&out->shape)) continue;
        if (is_wanted(s, out)) {
            kiln_operand from = in_memory(s, node, result);
            copy_into(s, node, &from, storage_of(s, out)->view.buffer);
        }
        for (int axis = 0; axis < out->shape.rank && axis < result->shape.rank; axis++)
            set_symbol(s, node, out->shape.dim[axis], result->shape.dim[axis]);
    }
    s->emission->depth--;
}

static void emit_if(scheduler *s, const kiln_node *node) {
    uint32_t otherwise = new_label(s), end = new_label(s);
    kiln_dim condition = is_known_to_host(s, node->in[0]) ? known_element(s, node->in[0], 0) : NULL;
    if (!condition) {
        condition = new_symbol(s, "condition", UINT8_MAX);
        load_condition(s, node, node->in[0], condition);
    }
    jump_unless(s, condition, otherwise);
    emit_branch(s, node, node->regions[0]);
    jump_unless(s, constant(s, 0), end);
    place_label(s, otherwise);
    emit_branch(s, node, node->regions[1]);
    place_label(s, end);
}

/* Loop */

/* The new sizes may depend on the old, so all are worked out before any is set. */
static void carry_sizes(scheduler *s, const kiln_node *node, kiln_value *const *next) {
    const kiln_region *body = node->regions[0];
    KILN_LIST(kiln_dim) pairs = {0};
    for (size_t i = 0; i < body->params.count; i++)
        for (int axis = 0; axis < next[i]->shape.rank; axis++) {
            kiln_dim symbol = body->params.items[i]->shape.dim[axis],
                     size = next[i]->shape.dim[axis];
            if (symbol == size || symbol == node->in[i + 1]->shape.dim[axis]) continue;
            kiln_dim held = new_symbol(s, "next size", INT64_MAX);
            set_symbol(s, node, held, size);
            KILN_PUSH(s->arena, &pairs, symbol);
            KILN_PUSH(s->arena, &pairs, held);
        }
    for (size_t i = 0; i < pairs.count; i += 2)
        set_symbol(s, node, pairs.items[i], pairs.items[i + 1]);
}

static bool is_carried_buffer(const scheduler *s, const kiln_region *body,
                              const kiln_buffer *buffer) {
    KILN_EACH (param, &body->params)
        if (storage_of(s, *param)->view.buffer == buffer) return true;
    return false;
}

static void carry(scheduler *s, const kiln_node *node, kiln_value *const *next) {
    const kiln_region *body = node->regions[0];
    kiln_operand *sources = KILN_NEW(s->arena, kiln_operand, body->params.count);
    for (size_t i = 0; i < body->params.count; i++) {
        if (next[i] == body->params.items[i]) continue;
        sources[i] = in_memory(s, node, next[i]);
        if (!is_carried_buffer(s, body, sources[i].view.buffer)) continue;
        kiln_view aside = kiln_dense_storage(s, next[i]);
        kiln_emit_move(s, &sources[i], &aside, node->origin);
        sources[i].view = aside;
    }
    for (size_t i = 0; i < body->params.count; i++)
        if (sources[i].value)
            copy_into(s, node, &sources[i], storage_of(s, body->params.items[i])->view.buffer);
    carry_sizes(s, node, next);
}

static void stack_scans(scheduler *s, const kiln_node *node, kiln_dim turn) {
    const kiln_region *body = node->regions[0];
    for (size_t i = body->params.count; i < node->out_count; i++) {
        if (!is_wanted(s, node->out[i])) continue;
        kiln_operand from = in_memory(s, node, body->results.items[i + 1]);
        kiln_view to = kiln_dense_view(s->graph->dims, from.value);
        to.buffer = storage_of(s, node->out[i])->view.buffer;
        to.offset = kiln_dim_mul(turn, element_count(s, from.value));
        reserve(s, node, to.buffer, kiln_dim_mul(kiln_dim_plus(turn, 1), byte_count(s, from.value)),
                true);
        kiln_emit_move(s, &from, &to, node->origin);
    }
}

static void set_result_sizes(scheduler *s, const kiln_node *node, kiln_dim turns) {
    const kiln_region *body = node->regions[0];
    for (size_t i = 0; i < node->out_count; i++) {
        const kiln_shape *shape = &node->out[i]->shape;
        bool carried = i < body->params.count;
        const kiln_shape *source =
            &(carried ? body->params.items[i] : body->results.items[i + 1])->shape;
        if (!carried && shape->dim[0] != node->attrs.loop.trip_limit)
            set_symbol(s, node, shape->dim[0], turns);
        for (int axis = 0; axis < source->rank; axis++)
            set_symbol(s, node, shape->dim[axis + !carried], source->dim[axis]);
    }
}

static void emit_loop(scheduler *s, const kiln_node *node) {
    const kiln_region *body = node->regions[0];
    uint32_t top = new_label(s), end = new_label(s);
    kiln_dim going = new_symbol(s, "condition", UINT8_MAX), turn = new_symbol(s, "turn", INT64_MAX);
    load_condition(s, node, node->in[0], going);
    carry(s, node, node->in + 1);
    for (size_t i = body->params.count; i < node->out_count; i++)
        reserve(s, node, storage_of(s, node->out[i])->view.buffer, constant(s, 0), false);
    set_symbol(s, node, turn, constant(s, 0));

    place_label(s, top);
    jump_unless(s, kiln_dim_mul(going, kiln_dim_less(turn, node->attrs.loop.trip_limit)), end);
    set_symbol(s, node, node->attrs.loop.iteration, turn);
    s->emission->depth++;
    kiln_emit_region(s, body);
    stack_scans(s, node, turn);
    load_condition(s, node, body->results.items[0], going);
    carry(s, node, body->results.items + 1);
    s->emission->depth--;
    set_symbol(s, node, turn, kiln_dim_plus(turn, 1));
    jump_unless(s, constant(s, 0), top);

    place_label(s, end);
    set_result_sizes(s, node, turn);
}

void kiln_emit_control(scheduler *s, const job *control) {
    const kiln_node *node = control->node;
    if (node->op == KILN_OP_IF)
        emit_if(s, node);
    else if (node->op == KILN_OP_LOOP)
        emit_loop(s, node);
    else if (node->op == KILN_OP_READ_SIZES)
        read_symbols(s, node, node->in[0], node->attrs.read_sizes.symbols);
    else
        kiln_emit_step(
            s, (kiln_step){KILN_STEP_CHECK, .check = node->attrs.check, .origin = node->origin});
}
