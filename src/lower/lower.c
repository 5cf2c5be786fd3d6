#include "lower/lowering.h"

#include "lower/formula.h"

/* Spelled out, since a quantize node would mark the model as having scales of its own. */
static kiln_value *quantized(kiln_builder *b, kiln_value *x, float scale) {
    return clamp_k(b, kiln_unary(b, KILN_ROUND, divide_k(b, widened(b, x), scale)), INT8_MIN,
                   INT8_MAX);
}

static void add_output(kiln_builder *b, const kiln_declaration *declared, kiln_lowered made) {
    kiln_graph *graph = b->graph;
    if (kiln_is_sequence(made) || declared->container)
        kiln_raise(
            KILN_ERROR_UNSUPPORTED,
            "output \"%s\" is %s, and Kiln gives only tensors; export the model with tensors in its place",
            declared->name, kiln_is_sequence(made) ? "a sequence" : declared->container);
    if (!made.tensor)
        kiln_raise(KILN_ERROR_MODEL, "nothing in the model makes the output \"%s\"",
                   declared->name);
    if (made.tensor->producer) b->origin = made.tensor->producer->origin;
    kiln_value *result = declared->scale ? quantized(b, made.tensor, declared->scale) : made.tensor;
    if (declared->outer_dtype) result = kiln_cast(b, result, declared->outer_dtype);
    KILN_PUSH(graph->arena, &graph->outputs, (kiln_port){declared->name});
    KILN_PUSH(graph->arena, &graph->body.results, result);
}

static void lower_body(kiln_lowering *lowering) {
    const kiln_block *body = &lowering->network->body;
    kiln_graph *graph = lowering->graph;
    kiln_builder b = {graph, &graph->body};
    KILN_EACH (entry, &lowering->network->metadata)
        KILN_PUSH(graph->arena, &graph->metadata, *entry);
    KILN_EACH (layer, &body->layers) kiln_source_of(lowering, layer);

    kiln_scope scope = {.lowering = lowering, .names.arena = lowering->arena};
    kiln_lowered *in = kiln_lower_inputs(lowering, &b);
    kiln_lowered *out = KILN_NEW(lowering->arena, kiln_lowered, body->outputs.count);
    kiln_lower_block(&scope, &b, body, in, out);
    if (lowering->start_again) return;
    kiln_map listed = {.arena = lowering->arena};
    for (size_t i = 0; i < body->outputs.count; i++) {
        kiln_declaration *declared = &body->outputs.items[i];
        if (!kiln_map_get(&listed, declared->name)) add_output(&b, declared, out[i]);
        kiln_map_put(&listed, declared->name, declared);
    }
    kiln_graph_prune(graph);
}

void kiln_begin_attempt(kiln_lowering *lowering, kiln_arena *home) {
    lowering->graph = kiln_graph_create(home);
    lowering->sources = lowering->shared_sizes = (kiln_map){.arena = lowering->arena};
    lowering->may_be_empty.count = lowering->layers_lowered = 0;
    lowering->start_again = false;
}

static kiln_status attempt(kiln_lowering *lowering, kiln_arena *home, kiln_error *error) {
    KILN_GUARD(error);
    kiln_network_retain(home, lowering->network);
    kiln_begin_attempt(lowering, home);
    lower_body(lowering);
    return kiln_guard_leave();
}

kiln_graph *kiln_lower(kiln_arena *arena, const kiln_network *network, const kiln_config *config) {
    if (!network->body.outputs.count) kiln_raise(KILN_ERROR_MODEL, "the network has no outputs");
    kiln_demand_files_unchanged(&network->files);
    kiln_network_demand_limits(network);
    kiln_lowering lowering = {kiln_arena_create(arena), network, config};
    lowering.operators.arena = lowering.orders.arena = lowering.arena;
    kiln_find_operators(&lowering);
    do {
        kiln_arena *home = kiln_arena_create(arena);
        kiln_error error;
        /* A layer may fail for want of the very assumption that it has just made. */
        if (attempt(&lowering, home, &error) && !lowering.start_again)
            kiln_raise(error.code, "%s", error.message);
        if (lowering.start_again) kiln_arena_destroy(home);
    } while (lowering.start_again);
    kiln_arena_destroy(lowering.arena);
    return lowering.graph;
}
