/* Network to engine. */
#include "engine/kept_network.h"
#include "engine/load.h"
#include "engine/refit.h"
#include "engine/save.h"
#include "engine/targets.h"
#include "lower/lower.h"
#include "network/network.h"
#include "passes/passes.h"
#include "quantize/quantize.h"

/* An engine that has its plan, and is not yet started. */
static kiln_engine *compile(const kiln_network *network, kiln_config config,
                            const kiln_engine *earlier) {
    kiln_engine *engine = kiln_engine_create(kiln_scratch());
    kiln_plan *plan = &engine->plan;
    const kiln_plan *earlier_plan = earlier ? &earlier->plan : NULL;
    engine->device = kiln_open_device(engine->arena, &config, !earlier);
    plan->precision = kiln_config_precision(engine->arena, &config);
    bool is_for_gpu =
        kiln_device_has(engine->device, KILN_HAS_NARROW_FLOATS) || config.targets.count;
    if (config.float_type_is_open && is_for_gpu) config.float_type = KILN_FLOAT16;
    config.has_wide_norms = config.float_type == KILN_BFLOAT16 && !is_for_gpu;
    kiln_report_progress(&config, "optimising", 0, 2);
    plan->graph = kiln_lower(engine->arena, network, &config);
    plan->files = network->files;
    plan->has_invented_weights = network->has_invented_weights;
    KILN_EACH (file, &plan->files) KILN_PUSH(engine->arena, &engine->input_files, file->path);
    kiln_note_input_files(engine, &config);
    if (config.refittable) kiln_keep_network(engine, network, &config);
    if (earlier) kiln_check_same_network(earlier->plan.graph, plan->graph);
    plan->graph->uses_sparsity = config.sparsity != KILN_SPARSITY_DISABLE;
    if (config.sparsity == KILN_SPARSITY_FORCE) kiln_prune_weights(plan->graph, &config);
    kiln_report_progress(&config, "optimising", 1, 2);
    plan->has_invented_ranges = kiln_optimize_with_samples(plan->graph, &config, engine->device);
    if (config.simulate_quantization) kiln_simulate_eight_bits(plan->graph, engine->device->target);
    kiln_settle_states(plan->graph);
    kiln_report_progress(&config, "optimising", 2, 2);
    kiln_add_targets(engine, &config, earlier_plan);
    kiln_add_program(engine, &config,
                     kiln_find_program(earlier_plan, engine->device->target->name));
    return engine;
}

static kiln_engine *build(const kiln_network *network, kiln_config config,
                          const kiln_engine *earlier) {
    config = *kiln_with_plugins_of(kiln_scratch(), &config, network);
    kiln_engine *engine = compile(network, config, earlier);
    kiln_finish_engine(engine, &config);
    kiln_verify_files(&engine->plan.files);
    return kiln_engine_publish(engine);
}

kiln_status kiln_build(const kiln_network *network, const kiln_config *config, kiln_engine **engine,
                       kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(engine);
    *engine = NULL;
    KILN_REQUIRE(network);
    *engine = build(network, *kiln_config_or_defaults(config), NULL);
    return kiln_guard_leave();
}

kiln_status kiln_build_plan(const kiln_network *network, const kiln_config *config,
                            kiln_write_fn *write, void *user, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(network);
    KILN_REQUIRE(write);
    config = kiln_with_plugins_of(kiln_scratch(), kiln_config_or_defaults(config), network);
    const kiln_engine *engine = compile(network, *config, NULL);
    kiln_error cause;
    if (kiln_engine_save_stream(engine, write, user, &cause))
        kiln_raise(cause.code, "%s", cause.message);
    return kiln_guard_leave();
}

kiln_status kiln_refit(const kiln_engine *earlier, const kiln_network *network,
                       const kiln_config *config, kiln_engine **engine, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(engine);
    *engine = NULL;
    KILN_REQUIRE(earlier);
    KILN_REQUIRE(network);
    config = kiln_config_or_defaults(config);
    kiln_demand_real_results(&earlier->plan, config, "the engine to be refitted");
    *engine = build(network, kiln_refit_config(earlier, config), earlier);
    return kiln_guard_leave();
}
