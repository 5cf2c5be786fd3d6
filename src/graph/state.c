#include "graph/graph.h"

kiln_state *kiln_state_of_input(const kiln_graph *graph, size_t input) {
    KILN_EACH (state, &graph->states)
        if (state->input == input) return state;
    return NULL;
}

static bool is_early_symbol(kiln_dim size) {
    return size && kiln_dim_symbol_index(size) >= 0 && !kiln_dim_is_late(size);
}

static bool is_size_of_an_input(const kiln_graph *graph, kiln_dim size) {
    for (size_t i = 0; i < graph->inputs.count; i++) {
        const kiln_shape *shape = &graph->body.params.items[i]->shape;
        for (int axis = 0; axis < shape->rank; axis++)
            if (shape->dim[axis] == size) return true;
        if (graph->inputs.items[i].present == size) return true;
    }
    return false;
}

static bool appends(const kiln_state *state, const kiln_value *old, const kiln_value *next) {
    const kiln_node *concat = kiln_made_by(next, KILN_OP_CONCAT);
    return concat && concat->in[0] == old && concat->attrs.concat.axis == state->axis &&
           is_early_symbol(old->shape.dim[state->axis]) &&
           !kiln_dim_is_late(next->shape.dim[state->axis]);
}

bool kiln_state_is_sound(const kiln_graph *graph, const kiln_state *state) {
    const kiln_port *in = &graph->inputs.items[state->input],
                    *out = &graph->outputs.items[state->output];
    const kiln_value *old = graph->body.params.items[state->input],
                     *next = graph->body.results.items[state->output];
    if (old->dtype != next->dtype || old->shape.rank != next->shape.rank || in->fixed ||
        in->flags || in->present || out->flags || out->present || out->rank)
        return false;
    if (state->kind == KILN_STATE_REPLACED) return true;
    kiln_shape shape = next->shape;
    if (state->kind != KILN_STATE_UPDATED && state->axis >= shape.rank) return false;
    if (state->kind == KILN_STATE_FILLED && (!state->added || kiln_dim_is_late(state->added)))
        return false;
    if (state->kind == KILN_STATE_APPENDED) {
        if (!appends(state, old, next) || !is_early_symbol(state->capacity) ||
            is_size_of_an_input(graph, state->capacity))
            return false;
        shape.dim[state->axis] = old->shape.dim[state->axis];
    }
    return kiln_shape_equal(&old->shape, &shape);
}

kiln_shape kiln_state_extent(const kiln_graph *graph, const kiln_state *state) {
    kiln_shape shape = graph->body.results.items[state->output]->shape;
    if (state->kind == KILN_STATE_APPENDED)
        shape.dim[state->axis] = kiln_dim_max(shape.dim[state->axis], state->capacity);
    return shape;
}
