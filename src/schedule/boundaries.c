/* The second pass at the edges of regions: the graph's ports, and what control flow passes on. */
#include "schedule/storage.h"

static void give_view(scheduler *s, const kiln_value *value, kiln_view view) {
    edit_storage(s, value)->view = view;
    edit_storage(s, value)->given = true;
}

static void set_view(scheduler *s, const kiln_value *value, kiln_buffer *buffer) {
    kiln_view view = kiln_dense_view(s->graph->dims, value);
    view.buffer = buffer;
    give_view(s, value, view);
}

/* Stands for what the host does once a region's jobs have run. */
static const job *end_of(scheduler *s, const kiln_region *region, kiln_origin origin) {
    job end = {.time = UINT32_MAX, .position = UINT32_MAX, .phase = PHASE_ANCHOR, .region = region};
    end.origin = origin;
    return kiln_copy(s->arena, &end, 1, sizeof end);
}

/* Ports */

static kiln_view port_view(scheduler *s, const kiln_value *value, kiln_buffer_kind kind,
                           size_t port) {
    kiln_dim count = kiln_shape_product(s->graph->dims, &value->shape, 0, value->shape.rank);
    kiln_view view = kiln_dense_view(s->graph->dims, value);
    view.buffer = KILN_NEW(s->arena, kiln_buffer, 1);
    view.buffer->kind = kind;
    view.buffer->port = (uint32_t)port;
    view.buffer->bytes = kiln_dim_times(count, (int64_t)kiln_dtype_size(value->dtype));
    return view;
}

void kiln_bind_seed(scheduler *s, const kiln_value *seed) {
    give_view(s, seed, port_view(s, seed, KILN_BUFFER_SEED, 0));
}

/* With the strides of the memory that a state's input and output share. */
static kiln_view state_view(scheduler *s, const kiln_state *state, const kiln_value *value,
                            kiln_buffer_kind kind, size_t port) {
    if (!state || state->kind != KILN_STATE_APPENDED) return port_view(s, value, kind, port);
    kiln_value whole = {.dtype = value->dtype, .shape = kiln_state_extent(s->graph, state)};
    return port_view(s, &whole, kind, port);
}

static const kiln_state *state_of_output(const kiln_graph *graph, size_t output) {
    KILN_EACH (state, &graph->states)
        if (state->output == output) return state;
    return NULL;
}

/* The past is a part of the concat that is in its place already. */
static void append_in_place(scheduler *s, const kiln_state *state, const kiln_view *view) {
    const kiln_value *old = s->graph->body.params.items[state->input];
    const kiln_node *concat =
        kiln_made_by(s->graph->body.results.items[state->output], KILN_OP_CONCAT);
    if (state->kind != KILN_STATE_APPENDED || !concat || concat->in[0] != old) return;
    give_view(s, old, *view);
    edit_storage(s, old)->placed = true;
}

void kiln_bind_ports(scheduler *s) {
    const kiln_region *body = &s->graph->body;
    for (size_t i = 0; i < body->params.count; i++) {
        kiln_view view = state_view(s, kiln_state_of_input(s->graph, i), body->params.items[i],
                                    KILN_BUFFER_INPUT, i);
        give_view(s, body->params.items[i], view);
        KILN_PUSH(s->arena, &s->out->inputs, view.buffer);
    }
    const job *end = end_of(s, body, (kiln_origin){0});
    for (size_t i = 0; i < body->results.count; i++) {
        const kiln_state *state = state_of_output(s->graph, i);
        kiln_view view = state_view(s, state, body->results.items[i], KILN_BUFFER_OUTPUT, i);
        KILN_PUSH(s->arena, &s->out->outputs, view.buffer);
        if (state) append_in_place(s, state, &view);
        kiln_deliver(s, end, body->results.items[i], &view);
    }
}

/* Control flow */

static void demand_dense(scheduler *s, const job *by, const kiln_value *value) {
    kiln_add_demand(s, by, value, kiln_row_major(KILN_LAYOUT_DENSE));
}

static void demand_unless_known(scheduler *s, const job *by, const kiln_value *value) {
    if (!is_known_to_host(s, value)) demand_dense(s, by, value);
}

/* Branches write a result in place unless its size is late. */
static void prepare_if(scheduler *s, const job *control) {
    const kiln_node *node = control->node;
    for (size_t i = 0; i < node->out_count; i++) {
        const value_storage *storage = storage_of(s, node->out[i]);
        give_view(s, node->out[i],
                  storage->placed ? storage->view : kiln_dense_storage(s, node->out[i]));
    }
    for (int branch = 0; branch < 2; branch++) {
        const kiln_region *region = node->regions[branch];
        const job *end = end_of(s, region, control->origin);
        for (size_t i = 0; i < node->out_count; i++) {
            kiln_value *result = region->results.items[i];
            if (!is_wanted(s, node->out[i])) continue;
            if (kiln_shape_is_late(&node->out[i]->shape))
                demand_dense(s, end, result);
            else
                kiln_deliver(s, end, result, &storage_of(s, node->out[i])->view);
        }
        kiln_decide_storage(s, region);
    }
    demand_unless_known(s, control, node->in[0]);
}

/* Each carried value has one buffer, which is also the loop's result. */
static void prepare_loop(scheduler *s, const job *control) {
    const kiln_node *node = control->node;
    const kiln_region *body = node->regions[0];
    const job *end = end_of(s, body, control->origin);
    for (size_t i = 0; i < node->out_count; i++) {
        bool carried = i < body->params.count;
        kiln_buffer *buffer =
            kiln_dense_storage(s, carried ? body->params.items[i] : node->out[i]).buffer;
        set_view(s, node->out[i], buffer);
        if (carried) set_view(s, body->params.items[i], buffer);
        if (carried || is_wanted(s, node->out[i])) demand_dense(s, end, body->results.items[i + 1]);
    }
    demand_unless_known(s, end, body->results.items[0]);
    kiln_decide_storage(s, body);
    demand_unless_known(s, control, node->in[0]);
    for (size_t i = 1; i < node->in_count; i++) demand_dense(s, control, node->in[i]);
}

void kiln_prepare_control(scheduler *s, const job *control) {
    if (control->node->op == KILN_OP_IF)
        prepare_if(s, control);
    else if (control->node->op == KILN_OP_LOOP)
        prepare_loop(s, control);
    else
        demand_unless_known(s, control, control->node->in[0]);
}
