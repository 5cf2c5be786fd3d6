#include "lower/lowering.h"

#include "lower/tensorrt/domain.h"

enum {
    FOLD_LIMIT = 1 << 16, /* enough for any list of sizes, and no second copy of the weights */
    FIRST_TRIAL = 64      /* layers */
};

static bool lower_body(kiln_lowering *lowering) {
    const kiln_block *body = &lowering->network->body;
    kiln_graph *graph = lowering->graph;
    kiln_builder b = {graph, &graph->body};
    KILN_EACH (entry, &lowering->network->metadata)
        KILN_PUSH(graph->arena, &graph->metadata, *entry);
    KILN_EACH (layer, &body->layers) kiln_source_of(lowering, layer);

    kiln_scope scope = {.lowering = lowering, .names.arena = lowering->arena};
    kiln_lowered *in = kiln_lower_inputs(lowering, &b);
    kiln_open_states(lowering);
    kiln_lowered *out = KILN_NEW(lowering->arena, kiln_lowered, body->outputs.count);
    if (!kiln_lower_block(&scope, &b, body, in, out)) return false;
    kiln_lower_outputs(lowering, &b, out);
    if (!kiln_close_states(lowering)) return false;
    kiln_graph_prune(graph);
    return true;
}

void kiln_begin_attempt(kiln_lowering *lowering, kiln_arena *home) {
    lowering->graph = kiln_graph_create(home);
    if (lowering->only_infers) lowering->graph->fold_limit = FOLD_LIMIT;
    lowering->sources = lowering->shared_sizes = (kiln_map){.arena = lowering->arena};
    lowering->may_be_empty.count = lowering->labelled.count = lowering->asked.count = 0;
    lowering->layers_lowered = lowering->forks = 0;
    lowering->start_again = false;
}

static kiln_status attempt(kiln_lowering *lowering, bool *is_whole, kiln_error *error) {
    KILN_GUARD(error);
    *is_whole = lower_body(lowering);
    return kiln_guard_leave();
}

static bool is_models_fault(kiln_status status) {
    return status == KILN_ERROR_MODEL || status == KILN_ERROR_UNSUPPORTED;
}

static bool reuses_a_name(const kiln_lowering *lowering) {
    kiln_map owners = {.arena = lowering->arena};
    KILN_EACH (input, &lowering->network->body.inputs)
        for (int axis = 0; axis < input->rank; axis++) {
            const char *name = input->size_names[axis];
            if (!name || input->bound_sizes >> axis & 1) continue;
            const kiln_declaration *owner = kiln_map_get(&owners, name);
            if (owner && owner != input) return true;
            kiln_map_put(&owners, name, input);
        }
    return false;
}

static bool has_untied_sizes(const kiln_lowering *lowering) {
    kiln_map seen = {.arena = lowering->arena};
    KILN_EACH (size, &lowering->labelled) {
        const char *name = kiln_symbol_at(lowering->graph->dims, size->symbol)->name;
        const kiln_labelled_size *first = kiln_map_get(&seen, name);
        if (first && first->symbol != size->symbol) return true;
        kiln_map_put(&seen, name, size);
    }
    return false;
}

/* Trials grow, and each starts from the ties found so far: formulas in many sizes that are really
 * one are slow to work with, and most models tie them all within their first layers. */
static void find_ties(kiln_lowering *lowering) {
    kiln_lowering trial = *lowering;
    trial.only_infers = true;
    trial.last_layer = FIRST_TRIAL;
    kiln_untie_sizes(&trial, lowering->network->body.inputs.count);
    for (bool is_done = false; !is_done;) {
        kiln_arena *home = kiln_arena_create(trial.arena);
        kiln_begin_attempt(&trial, home);
        kiln_error error;
        kiln_status status = attempt(&trial, &is_done, &error);
        if (status == KILN_ERROR_MEMORY) kiln_raise(status, "%s", error.message);
        bool has_tied = kiln_tie_sizes(&trial);
        if (status && !has_tied && !trial.start_again) {
            trial.ties = NULL; /* the model may need what its names say */
            is_done = true;
        }
        /* One tie may bring to light others, which a maximum of the sizes had hidden. */
        if (has_tied) is_done = false;
        if (!has_untied_sizes(&trial)) is_done = true;
        if (trial.layers_lowered >= trial.last_layer) trial.last_layer *= 4;
        kiln_arena_destroy(home);
    }
    lowering->ties = trial.ties;
}

/* Makes the graph in a new child of `arena`. `view` is the lowering's network. */
static kiln_status lower_whole(kiln_lowering *lowering, kiln_network *view, kiln_arena *arena,
                               kiln_error *error) {
    kiln_status status = KILN_OK;
    for (bool is_whole = false; !is_whole && !status;) {
        kiln_arena *home = kiln_arena_create(arena);
        kiln_begin_attempt(lowering, home);
        status = attempt(lowering, &is_whole, error);
        if (!is_whole) kiln_arena_destroy(home);
        if (!is_models_fault(status)) continue;
        /* A layer may fail for want of the very assumption that it has just made. */
        if (lowering->start_again || lowering->ties ||
            kiln_freeze_defaults(&view->body, error->message))
            status = KILN_OK;
        if (!lowering->start_again) lowering->ties = NULL;
    }
    return status;
}

static bool must_keep_empty_batches(const kiln_lowering *lowering) {
    if (!kiln_assumed_batches(lowering->arena, lowering->graph).count) return false;
    kiln_lowering trial = *lowering;
    trial.only_infers = trial.keeps_empty_batches = true;
    kiln_error error;
    bool is_whole = false;
    kiln_begin_attempt(&trial, kiln_arena_create(trial.arena));
    if (attempt(&trial, &is_whole, &error) == KILN_ERROR_MEMORY)
        kiln_raise(error.code, "%s", error.message);
    return is_whole && !kiln_empty_batches_give_nothing(lowering->graph, trial.graph);
}

static kiln_graph *lower(kiln_arena *arena, kiln_lowering lowering, kiln_network *view) {
    lowering.arena = lowering.operators.arena = lowering.orders.arena = kiln_arena_create(arena);
    kiln_find_operators(&lowering);
    if (reuses_a_name(&lowering)) find_ties(&lowering);
    kiln_arena *home = kiln_arena_create(arena);
    kiln_error error;
    kiln_status status = lower_whole(&lowering, view, home, &error);
    if (!status && !lowering.only_infers && must_keep_empty_batches(&lowering)) {
        kiln_arena_destroy(home);
        lowering.keeps_empty_batches = true;
        status = lower_whole(&lowering, view, arena, &error);
    }
    if (status) kiln_raise(status, "%s", error.message);
    kiln_arena_destroy(lowering.arena);
    return lowering.graph;
}

kiln_graph *kiln_lower_for_shapes(kiln_arena *arena, const kiln_network *network,
                                  const kiln_config *config) {
    kiln_network view = kiln_network_view(network);
    kiln_config options = *config;
    kiln_resolve_shape_keys(arena, &view.body, &options);
    kiln_open_defaults(arena, &view.body, &options);
    return lower(arena, (kiln_lowering){.network = &view, .config = &options, .only_infers = true},
                 &view);
}

kiln_graph *kiln_lower(kiln_arena *arena, const kiln_network *network, const kiln_config *config) {
    kiln_demand_files_unchanged(&network->files);
    config = kiln_with_plugins_of(arena, config, network);
    network = kiln_trt_prepare(arena, network);
    kiln_network_demand_limits(network);
    kiln_network_retain(arena, network);
    kiln_network view = kiln_network_view(network);
    kiln_config options = *config;
    kiln_cut(arena, &view, &options);
    if (!view.body.outputs.count) kiln_raise(KILN_ERROR_MODEL, "the network has no outputs");
    kiln_resolve_shape_keys(arena, &view.body, &options);
    kiln_open_defaults(arena, &view.body, &options);
    return lower(arena, (kiln_lowering){.network = &view, .config = &options}, &view);
}
