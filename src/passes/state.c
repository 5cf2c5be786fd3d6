/* Decides how each state is held, once the graph has its final form. */
#include "graph/build.h"
#include "passes/passes.h"

static bool is_cache_writer(const kiln_node *node) {
    while (node && node->op == KILN_OP_RESHAPE) node = node->in[0]->producer;
    return node && (node->op == KILN_OP_PAGED_ATTENTION || node->op == KILN_OP_CONCAT ||
                    node->op == KILN_OP_SCATTER);
}

static kiln_node *only_cast_of(const kiln_graph *graph, const kiln_value *x) {
    KILN_EACH (node, &graph->body.nodes)
        if (x->uses == 1 && (*node)->op == KILN_OP_CAST && (*node)->in[0] == x) return *node;
    return NULL;
}

/* A cache that is narrowed on its way in and widened on its way out would be copied whole, twice in
 * each run. It may as well stay narrow. */
static bool narrow(kiln_graph *graph, const kiln_state *state) {
    kiln_value *old = graph->body.params.items[state->input],
               **next = &graph->body.results.items[state->output];
    const kiln_node *in = only_cast_of(graph, old), *out = kiln_made_by(*next, KILN_OP_CAST);
    if (!in || !out || in->out[0]->dtype != out->in[0]->dtype || old->dtype != KILN_FLOAT32 ||
        (out->in[0]->dtype != KILN_FLOAT16 && out->in[0]->dtype != KILN_BFLOAT16) ||
        !is_cache_writer(out->in[0]->producer) || graph->inputs.items[state->input].fallback)
        return false;
    old->dtype = out->in[0]->dtype;
    *next = out->in[0];
    return true;
}

static bool drop_idle_cast(void *user, kiln_builder *b, const kiln_node *node,
                           kiln_value *const *in, kiln_value **out) {
    (void)user, (void)b;
    if (node->op != KILN_OP_CAST || in[0]->dtype != node->out[0]->dtype) return false;
    out[0] = in[0];
    return true;
}

static kiln_dim capacity_for(kiln_graph *graph, const kiln_state *state) {
    kiln_dim length = graph->body.params.items[state->input]->shape.dim[state->axis];
    KILN_EACH (other, &graph->states)
        if (other->kind == KILN_STATE_APPENDED &&
            graph->body.params.items[other->input]->shape.dim[other->axis] == length)
            return other->capacity;
    return kiln_dim_new_symbol(graph->dims, (kiln_symbol){"capacity", 0, INT32_MAX, 0});
}

static void choose_kind(kiln_graph *graph, kiln_state *state) {
    kiln_state chosen = {state->input, state->output, KILN_STATE_UPDATED};
    const kiln_node *concat =
        kiln_made_by(graph->body.results.items[state->output], KILN_OP_CONCAT);
    if (concat && concat->in[0] == graph->body.params.items[state->input]) {
        chosen.kind = KILN_STATE_APPENDED;
        chosen.axis = concat->attrs.concat.axis;
        chosen.capacity = capacity_for(graph, &chosen);
    }
    if (kiln_state_is_sound(graph, &chosen)) *state = chosen;
}

void kiln_settle_states(kiln_graph *graph) {
    if (!graph->states.count) return;
    kiln_graph_prune(graph);
    bool has_narrowed = false;
    KILN_EACH (state, &graph->states) has_narrowed |= narrow(graph, state);
    if (has_narrowed) kiln_graph_rewrite(graph, drop_idle_cast, NULL);
    KILN_EACH (state, &graph->states) {
        if (state->kind == KILN_STATE_REPLACED) choose_kind(graph, state);
        if (!kiln_state_is_sound(graph, state))
            kiln_raise(KILN_ERROR_ARGUMENT,
                       "--state: input \"%s\" cannot be state, as another option changes its type",
                       graph->inputs.items[state->input].name);
    }
}
