#include "exercise.h"

#include "base/dtype.h"
#include "base/numbers.h"
#include "runtime/engine.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

/* A valid model may ask for any amount of work, so only modest ones are run. */
enum { MOST_ELEMENTS = 1 << 15, MOST_FLOPS = 1 << 20, MOST_TURNS = 16, OPEN_SIZE = 5 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void say_nothing(void *user, kiln_log_level level, const char *message) {
    (void)user, (void)level, (void)message;
}

static void release_config(void *config) { kiln_config_release(config); }

kiln_config *create_config(kiln_arena *owner) {
    kiln_config *config;
    CALL(kiln_config_create, &config);
    if (owner) kiln_arena_defer(owner, release_config, config);
    CALL(kiln_config_set, config, "device", "cpu");
    CALL(kiln_config_set, config, "threads", "1");
    CALL(kiln_config_set, config, "optimization-level", "0");
    CALL(kiln_config_set, config, "timing-cache", "none");
    CALL(kiln_config_set, config, "random-seed", "1");
    kiln_config_set_logger(config, say_nothing, NULL);
    return config;
}

const kiln_config *plain_config(void) {
    static kiln_config *config;
    return config ? config : (config = create_config(NULL));
}

void release_network(void *network) { kiln_network_release(network); }
static void release_engine(void *engine) { kiln_engine_release(engine); }
static void release_context(void *context) { kiln_context_release(context); }

static bool is_small(const kiln_value *value, const int64_t *symbols) {
    double count = 1;
    for (int i = 0; i < value->shape.rank; i++) {
        kiln_dim size = value->shape.dim[i];
        count *= (double)kiln_max(kiln_dim_eval(size, symbols), 1);
    }
    return count <= MOST_ELEMENTS;
}

static bool is_modest(const kiln_region *region, const int64_t *symbols) {
    KILN_EACH (param, &region->params)
        if (!is_small(*param, symbols)) return false;
    KILN_EACH (item, &region->nodes) {
        const kiln_node *node = *item;
        if (node->op == KILN_OP_LOOP && kiln_dim_highest(node->attrs.loop.trip_limit) > MOST_TURNS)
            return false;
        for (size_t i = 0; i < node->out_count; i++)
            if (!is_small(node->out[i], symbols)) return false;
        for (int r = 0; r < 2 && node->regions[r]; r++)
            if (!is_modest(node->regions[r], symbols)) return false;
    }
    return true;
}

static const int64_t *choose_sizes(const kiln_dims *dims) {
    int64_t *symbols = KILN_NEW(kiln_scratch(), int64_t, kiln_symbol_count(dims));
    for (size_t i = 0; i < kiln_symbol_count(dims); i++) {
        const kiln_symbol *symbol = kiln_symbol_at(dims, i);
        symbols[i] = kiln_min(kiln_max(OPEN_SIZE, symbol->min), symbol->max);
    }
    return symbols;
}

/* Small values of both signs, so that some indices are out of range. */
static kiln_tensor invent_input(const kiln_value *param, const int64_t *symbols) {
    kiln_tensor tensor = {param->dtype, param->shape.rank};
    for (int i = 0; i < tensor.rank; i++)
        tensor.shape[i] = kiln_dim_eval(param->shape.dim[i], symbols);
    tensor.data = kiln_alloc(kiln_scratch(), kiln_tensor_bytes(&tensor), 1);
    for (int64_t i = 0, count = kiln_tensor_count(&tensor); i < count; i++)
        kiln_store_float(tensor.dtype, tensor.data, i, (double)((i * 3 + 4) % 11 - 2));
    return tensor;
}

static void run_if_modest(kiln_engine *engine) {
    const char *json;
    CALL(kiln_engine_describe, engine, &json);
    const kiln_graph *graph = engine->plan.graph;
    const int64_t *symbols = choose_sizes(graph->dims);
    if (!is_modest(&graph->body, symbols)) return;
    KILN_EACH (layer, &engine->program->layers)
        if (kiln_dim_eval(layer->flops, symbols) > MOST_FLOPS) return;
    kiln_context *context;
    CALL(kiln_context_create, engine, &context);
    kiln_arena_defer(kiln_scratch(), release_context, context);
    for (size_t i = 0; i < graph->inputs.count; i++) {
        kiln_tensor input = invent_input(graph->body.params.items[i], symbols);
        CALL(kiln_context_set_input, context, graph->inputs.items[i].name, &input);
    }
    CALL(kiln_context_run, context);
}

static kiln_status reread(const kiln_plan *plan, kiln_error *error) {
    KILN_GUARD(error);
    kiln_pieces pieces = kiln_plan_write(kiln_scratch(), plan);
    kiln_text file = {.arena = kiln_scratch()};
    KILN_EACH (piece, &pieces) kiln_append_bytes(&file, piece->data, piece->size);
    kiln_plan_read(kiln_scratch(), (kiln_bytes){file.data, file.length}, false, "its own plan");
    return kiln_guard_leave();
}

void demand_readable(const kiln_plan *plan) {
    kiln_error error;
    if (reread(plan, &error) && error.code != KILN_ERROR_MEMORY)
        kiln_raise(KILN_ERROR_INTERNAL, "%s", error.message);
}

void build_and_run(kiln_network *network, const kiln_config *config) {
    kiln_arena_defer(kiln_scratch(), release_network, network);
    kiln_engine *engine;
    CALL(kiln_build, network, config, &engine);
    kiln_arena_defer(kiln_scratch(), release_engine, engine);
    demand_readable(&engine->plan);
    run_if_modest(engine);
}

void run_engine(kiln_engine *engine) {
    kiln_arena_defer(kiln_scratch(), release_engine, engine);
    run_if_modest(engine);
}

static kiln_status attempt(kiln_bytes input, long failing_allocation, kiln_error *error) {
    KILN_GUARD(error);
    plain_config(); /* neither of these may be what fails */
    kiln_scratch();
    kiln_fail_allocation(failing_allocation);
    fuzz(input);
    return kiln_guard_leave();
}

/* Returns how many allocations were made, if none failed. */
static long demand_no_fault(kiln_bytes input, long failing_allocation) {
    kiln_error error;
    if (attempt(input, failing_allocation, &error) == KILN_ERROR_INTERNAL) {
        fprintf(stderr, "%s\n", error.message);
        abort();
    }
    return failing_allocation - kiln_fail_allocation(0);
}

/* One input in eight runs again, out of memory at a point that its bytes choose. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    kiln_bytes input = {data, size};
    uint64_t allocations = (uint64_t)demand_no_fault(input, LONG_MAX);
    uint64_t hash = kiln_hash(data, size, 0);
    if (hash % 8 == 0 && allocations) demand_no_fault(input, 1 + (long)(hash / 8 % allocations));
    return 0;
}
