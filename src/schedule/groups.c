/* The third pass: turns a job into a group, with copies before it where a need is not met. */
#include "base/dtype.h"
#include "base/numbers.h"
#include "schedule/emission.h"
#include "schedule/program_builder.h"

static value_state *state_of(scheduler *s, const kiln_value *value) {
    return &s->emission->states[value->id];
}

static kiln_buffer *weight_buffer(scheduler *s, const kiln_pack *pack, int64_t bytes) {
    kiln_buffer *buffer = KILN_NEW(s->arena, kiln_buffer, 1);
    buffer->kind = KILN_BUFFER_WEIGHT;
    buffer->bytes = kiln_dim_constant(s->graph->dims, bytes);
    KILN_PUSH(s->arena, &buffer->packs, *pack);
    return buffer;
}

void kiln_make_resident(scheduler *s, kiln_dtype dtype, kiln_view *view) {
    const kiln_blob *blob = view->constant;
    void **known = kiln_map_slot(&s->emission->resident, (const void *)&blob, sizeof(void *));
    kiln_pack pack = kiln_pack_whole(blob, dtype, dtype);
    if (!*known) *known = weight_buffer(s, &pack, (int64_t)blob->size);
    view->buffer = *known;
    view->constant = NULL;
}

bool kiln_find_view(scheduler *s, const kiln_value *value, kiln_view *view) {
    const value_storage *storage = storage_of(s, value);
    if (storage->given || state_of(s, value)->is_written) {
        *view = storage->given ? storage->view : state_of(s, value)->view;
        return true;
    }
    const kiln_node *node = value->producer;
    if (value->constant) {
        *view = kiln_dense_view(s->graph->dims, value);
        view->constant = value->constant;
        return true;
    }
    if (storage->stored || !node || !kiln_op_is_view(node->op) ||
        !kiln_find_view(s, node->in[0], view) || !kiln_view_forward(node, view))
        return false;
    /* Back ends pack constants by fixed strides, so a view that holds symbols needs a buffer. */
    if (!view->buffer && !kiln_view_is_static(value, view))
        kiln_make_resident(s, value->dtype, view);
    return true;
}

static void finish_group(scheduler *s, kiln_group *group, kiln_origin fallback) {
    bool is_empty = true;
    KILN_EACH (output, &group->outputs) is_empty &= kiln_value_is_empty(output->value);
    if (is_empty) return;
    kiln_origin origin = group->anchor ? group->anchor->origin : (kiln_origin){0};
    KILN_EACH (node, &group->nodes) origin = kiln_origin_join(s->arena, origin, (*node)->origin);
    if (!origin.count) origin = fallback;
    KILN_PUSH(s->arena, &s->out->tasks,
              {KILN_TASK_GROUP, s->emission->depth, group, .origin = origin});
}

/* Adds the nodes that compute the value from what is in memory, and that as inputs. */
static void gather(scheduler *s, kiln_group *group, uint32_t visit, const kiln_value *value,
                   bool in_epilogue) {
    value_state *state = state_of(s, value);
    const kiln_node *node = value->producer;
    if (state->visit == visit || (node && node == group->anchor) || kiln_group_input(group, value))
        return;
    kiln_view view;
    if (kiln_find_view(s, value, &view)) {
        KILN_PUSH(s->arena, &group->inputs, {value, view});
        return;
    }
    KILN_ASSERT(node && is_computed(s, node));
    if (in_epilogue && !kiln_op_is_pointwise(node->op) && node->op != KILN_OP_STATISTIC) {
        kiln_layout any = kiln_row_major(KILN_LAYOUT_ANY);
        KILN_PUSH(s->arena, &group->inputs, {value, kiln_view_for(s, value, &any, node->origin)});
        return;
    }
    /* What follows from the anchor comes first, so that its bias and scale stay next to it. */
    for (size_t i = 0; in_epilogue && i < node->in_count; i++) {
        const job *maker = facts_of(s, node->in[i])->member_of;
        if (maker && maker->node == group->anchor) gather(s, group, visit, node->in[i], true);
    }
    for (size_t i = 0; i < node->in_count; i++) gather(s, group, visit, node->in[i], in_epilogue);
    state->visit = visit;
    KILN_PUSH(s->arena, &group->nodes, node);
}

/* A new value like this one, which the scheduler keeps no facts about. */
static kiln_value *twin(scheduler *s, const kiln_value *value) {
    kiln_value *other = KILN_NEW(s->arena, kiln_value, 1);
    *other = (kiln_value){s->emission->value_count++, value->dtype, value->shape,
                          .name = value->name, .uses = 1};
    return other;
}

static kiln_node *identity(scheduler *s, const kiln_value *value) {
    kiln_node *node = KILN_NEW(s->arena, kiln_node, 1);
    *node = (kiln_node){s->emission->node_count++, KILN_OP_CAST, {.cast = {value->dtype}}, 1, 1};
    node->in = KILN_NEW(s->arena, kiln_value *, 2);
    node->out = node->in + 1;
    node->in[0] = (kiln_value *)value;
    node->out[0] = twin(s, value);
    node->out[0]->producer = node;
    return node;
}

static void finish_copy(scheduler *s, kiln_group *group, const kiln_value *value,
                        const kiln_view *to, kiln_origin origin) {
    if (!group->nodes.count) {
        const kiln_node *node = identity(s, value);
        KILN_PUSH(s->arena, &group->nodes, node);
        if (!origin.count && value->producer) origin = value->producer->origin;
        value = node->out[0];
    }
    KILN_PUSH(s->arena, &group->outputs, {value, *to});
    finish_group(s, group, origin);
}

void kiln_emit_copy(scheduler *s, const kiln_value *value, const kiln_view *to,
                    kiln_origin origin) {
    kiln_group *group = KILN_NEW(s->arena, kiln_group, 1);
    gather(s, group, ++s->emission->visit, value, false);
    finish_copy(s, group, value, to, origin);
}

void kiln_emit_move(scheduler *s, const kiln_operand *from, const kiln_view *to,
                    kiln_origin origin) {
    kiln_group *group = KILN_NEW(s->arena, kiln_group, 1);
    KILN_PUSH(s->arena, &group->inputs, *from);
    finish_copy(s, group, from->value, to, origin);
}

static void pack_constant(scheduler *s, const kiln_value *value, const kiln_view *from,
                          kiln_view *to) {
    kiln_pack pack = {from->constant, value->dtype, value->dtype, .rank = value->shape.rank};
    pack.from_offset = kiln_dim_usual(from->offset);
    for (int i = 0; i < pack.rank; i++) {
        pack.size[i] = kiln_dim_usual(value->shape.dim[i]);
        pack.from_stride[i] = kiln_dim_usual(from->stride[i]);
        pack.to_stride[i] = kiln_dim_usual(to->stride[i]);
    }
    to->buffer = weight_buffer(s, &pack, kiln_dim_usual(to->buffer->bytes));
}

kiln_view kiln_view_for(scheduler *s, const kiln_value *value, const kiln_layout *layout,
                        kiln_origin origin) {
    value_state *state = state_of(s, value);
    kiln_view view;
    bool found = kiln_find_view(s, value, &view);
    if (found && kiln_view_meets(value, &view, layout)) return view;
    KILN_EACH (copy, &state->copies)
        if (copy->region == s->emission->region && kiln_view_meets(value, &copy->view, layout))
            return copy->view;
    kiln_view copy = kiln_view_in_layout(s->graph->dims, value, layout);
    kiln_give_buffer(s, value, &copy);
    if (found && !view.buffer)
        pack_constant(s, value, &view, &copy);
    else
        kiln_emit_copy(s, value, &copy, origin);
    KILN_PUSH(s->arena, &state->copies, {copy, s->emission->region});
    return copy;
}

static bool is_weights(const kiln_node *anchor, int operand) {
    return operand == 1 && (anchor->op == KILN_OP_CONV || anchor->op == KILN_OP_MATMUL ||
                            anchor->op == KILN_OP_RECURRENT);
}

/* Adds an operand that the anchor reads from memory. False if it has a prologue instead. An input
 * has one view, so a value that is wanted in a second layout gives way to a twin in `operands`. */
static bool add_direct_operand(scheduler *s, const job *work, kiln_group *group,
                               kiln_value **operands, int index) {
    const kiln_node *anchor = work->node;
    const kiln_value *value = operands[index];
    kiln_layout layout = kiln_anchor_layout(s, anchor, index);
    kiln_view view;
    bool found = kiln_find_view(s, value, &view);
    if (!found && (work->prologues >> index & 1)) return false;
    if (!found || view.buffer || !is_weights(anchor, index))
        view = kiln_view_for(s, value, &layout, anchor->origin);
    const kiln_operand *known = kiln_group_input(group, value);
    if (known && kiln_view_equal(&known->view, &view, value->shape.rank)) return true;
    if (known) value = operands[index] = twin(s, value);
    KILN_PUSH(s->arena, &group->inputs, {value, view});
    return true;
}

/* Returns the group's mark for the values that it computes. */
static uint32_t gather_anchor(scheduler *s, const job *work, kiln_group *group,
                              kiln_value **operands) {
    uint32_t prologues = 0;
    group->anchor = work->node;
    for (int i = 0; i < (int)work->node->in_count; i++)
        if (!updates(work, i) && !add_direct_operand(s, work, group, operands, i))
            prologues |= 1u << i;
    if (prologues & 1 && s->backend->takes_padding && s->backend->takes_padding(work->node)) {
        const kiln_value *source = operands[0]->producer->in[0];
        kiln_layout layout = kiln_anchor_layout(s, work->node, 0);
        KILN_PUSH(s->arena, &group->inputs,
                  {source, kiln_view_for(s, source, &layout, work->node->origin)});
    }
    uint32_t visit = ++s->emission->visit;
    for (int i = 0; i < (int)work->node->in_count; i++)
        if (prologues >> i & 1) gather(s, group, visit, work->node->in[i], false);
    KILN_PUSH(s->arena, &group->nodes, work->node);
    return visit;
}

/* Gives the group an anchor of its own with these operands, and its own copies of the nodes and
 * values that follow from that, which keep their ids. */
static void replace_anchor(scheduler *s, kiln_group *group, kiln_value *const *operands) {
    kiln_map copies = {.arena = s->arena};
    KILN_EACH (at, &group->nodes) {
        bool is_anchor = *at == group->anchor, follows = is_anchor;
        kiln_node *node = kiln_copy(s->arena, *at, 1, sizeof **at);
        node->in = kiln_copy(s->arena, (const void *)(is_anchor ? operands : node->in),
                             node->in_count, sizeof(kiln_value *));
        for (size_t i = 0; i < node->in_count; i++) {
            kiln_value *copy = kiln_map_find(&copies, &node->in[i]->id, sizeof node->in[i]->id);
            if (copy) node->in[i] = copy;
            follows |= copy != NULL;
        }
        if (!follows) continue;
        node->out = KILN_NEW(s->arena, kiln_value *, node->out_count);
        for (size_t i = 0; i < node->out_count; i++) {
            kiln_value *copy = node->out[i] = kiln_copy(s->arena, (*at)->out[i], 1, sizeof *copy);
            copy->producer = node;
            *kiln_map_slot(&copies, &copy->id, sizeof copy->id) = copy;
        }
        if (is_anchor) group->anchor = node;
        *at = node;
    }
    KILN_EACH (output, &group->outputs) {
        output->value = kiln_map_find(&copies, &output->value->id, sizeof output->value->id);
        KILN_ASSERT(output->value);
    }
}

static double distinct_elements(const kiln_value *value, const kiln_view *view) {
    double count = 1;
    for (int i = 0; i < value->shape.rank; i++)
        if (!kiln_dim_is(view->stride[i], 0)) count *= (double)kiln_dim_usual(value->shape.dim[i]);
    return count;
}

/* The order of the group's largest input of that rank, so that reads and writes run together. */
static kiln_layout follow_inputs(scheduler *s, const kiln_group *group, int rank, int align) {
    kiln_layout layout = kiln_row_major(KILN_LAYOUT_ANY);
    double largest = 0;
    KILN_EACH (input, &group->inputs) {
        const kiln_value *value = input->value;
        kiln_view view = input->view;
        if (value->shape.rank != rank && value->producer) {
            value = facts_of(s, value)->base;
            if (!kiln_find_view(s, value, &view)) continue;
        }
        if (value->shape.rank != rank || !view.buffer || distinct_elements(value, &view) <= largest)
            continue;
        largest = distinct_elements(value, &view);
        layout = kiln_layout_of_view(&view, rank, 0);
    }
    layout.align = align;
    return layout;
}

static kiln_view output_view(scheduler *s, const job *work, const kiln_group *group,
                             const kiln_value *value) {
    if (storage_of(s, value)->placed) return storage_of(s, value)->view;
    kiln_layout writer =
        work->kind == JOB_ANCHOR ? work->result_layout : kiln_row_major(KILN_LAYOUT_ANY);
    if (work->kind == JOB_ANCHOR && work->node->out_count > 1)
        writer = kiln_row_major(KILN_LAYOUT_DENSE);
    if (writer.need != KILN_LAYOUT_ANY || writer.prefers)
        return kiln_allocate(s, value, &writer, &writer);
    kiln_layout usual = follow_inputs(s, group, value->shape.rank, writer.align);
    return kiln_allocate(s, value, &writer, &usual);
}

/* The kernel finds each operand that it updates in its result's memory. */
static void copy_updated_operands(scheduler *s, kiln_group *group, kiln_value **operands) {
    const kiln_node *anchor = group->anchor;
    group->is_in_place = true;
    for (size_t i = 0; i < anchor->out_count; i++) {
        int updated = kiln_updated_operand(anchor, i);
        if (updated < 0) continue;
        kiln_view view = state_of(s, anchor->out[i])->view;
        kiln_emit_copy(s, operands[updated], &view, anchor->origin);
        operands[updated] = twin(s, operands[updated]);
        KILN_PUSH(s->arena, &group->inputs, {operands[updated], view});
    }
}

/* A copy of integers, which no back end needs to know for anything else. */
static void emit_bitcast(scheduler *s, const job *work) {
    const kiln_value *x = work->node->in[0], *y = work->node->out[0];
    kiln_layout any = kiln_row_major(KILN_LAYOUT_ANY);
    kiln_operand from = {twin(s, kiln_dtype_is_float(x->dtype) ? y : x),
                         kiln_view_for(s, x, &any, work->origin)};
    kiln_view to = output_view(s, work, &(kiln_group){0}, y);
    state_of(s, y)->view = to;
    state_of(s, y)->is_written = true;
    kiln_emit_move(s, &from, &to, work->origin);
}

void kiln_emit_job(scheduler *s, const job *work) {
    if (work->kind == JOB_COPY) {
        kiln_emit_copy(s, work->outputs.items[0], &work->destination, work->origin);
        return;
    }
    if (!work->outputs.count) return;
    if (work->kind == JOB_ANCHOR && work->node->op == KILN_OP_BITCAST) {
        emit_bitcast(s, work);
        return;
    }
    kiln_group *group = KILN_NEW(s->arena, kiln_group, 1);
    bool has_anchor = work->kind == JOB_ANCHOR;
    size_t count = has_anchor ? work->node->in_count : 0;
    kiln_value **operands = KILN_NEW(s->arena, kiln_value *, count);
    for (size_t i = 0; i < count; i++) operands[i] = work->node->in[i];
    uint32_t visit = has_anchor ? gather_anchor(s, work, group, operands) : ++s->emission->visit;
    for (size_t i = work->outputs.count; i-- > 0;)
        gather(s, group, visit, work->outputs.items[i], has_anchor);
    for (size_t i = work->outputs.count; i-- > 0;) {
        const kiln_value *value = work->outputs.items[i];
        KILN_PUSH(s->arena, &group->outputs, {value, output_view(s, work, group, value)});
    }
    KILN_EACH (output, &group->outputs) {
        state_of(s, output->value)->view = output->view;
        state_of(s, output->value)->is_written = true;
    }
    if (work->draft.is_in_place) copy_updated_operands(s, group, operands);
    bool has_twin = false;
    for (size_t i = 0; i < count; i++) has_twin |= operands[i] != work->node->in[i];
    if (has_twin) replace_anchor(s, group, operands);
    finish_group(s, group, work->origin);
}
