#include "engine/load.h"

#include "cuda/driver/nvrtc.h"
#include "engine/save.h"
#include "engine/targets.h"
#include "runtime/plugins.h"

#include <inttypes.h>

void kiln_demand_real_results(const kiln_plan *plan, const kiln_config *config, const char *name) {
    if (!plan->has_invented_ranges && !plan->has_invented_weights) return;
    const char *what = plan->has_invented_weights ? "weights" : "8-bit ranges";
    if (!config->timing_only)
        kiln_raise(
            KILN_ERROR_PLAN,
            "%s was built with invented %s, so its outputs would be wrong, and it is good only for timing "
            "(kiln bench, kiln exec, or the option timing-only); build it again from the model, with %s",
            name, what,
            plan->has_invented_weights
                ? "its caffemodel (--weights, or --model in kiln exec)"
                : "sample inputs (--calibration) or a calibration cache (--calibration-cache, or --calib in kiln exec)");
    kiln_log(config, KILN_LOG_WARNING,
             "%s was built with invented %s: its speed is real, but its outputs are not", name,
             what);
}

static kiln_plan *map_plan(kiln_arena *arena, const char *path) {
    kiln_mapped_files files = {0};
    kiln_plan *plan = kiln_plan_read(arena, kiln_file_map_listed(arena, path, &files), true, path);
    /* Nothing else in the file is read again. */
    for (size_t i = 0; i < KILN_COUNT(plan->weights); i++)
        KILN_PUSH(arena, &files.items->seals, plan->weights[i]);
    plan->files = files;
    return plan;
}

static kiln_status recognize(const char *path, bool *is_plan) {
    KILN_GUARD(NULL);
    kiln_bytes file;
    kiln_mapping_open(kiln_scratch(), path, &file);
    *is_plan = kiln_plan_recognize(file);
    return kiln_guard_leave();
}

int32_t kiln_is_plan(const char *path) {
    bool is_plan = false;
    if (path) recognize(path, &is_plan);
    return is_plan;
}

static kiln_status cache_plan(const kiln_plan *plan, const char *path) {
    KILN_GUARD(NULL);
    kiln_save_plan(plan, path, false);
    return kiln_guard_leave();
}

static kiln_status find_compiler(const kiln_device *device, kiln_error *error) {
    KILN_GUARD(error);
    kiln_nvrtc_find(kiln_scratch(), device->target);
    return kiln_guard_leave();
}

/* Why the plan's program for the device cannot be used; NULL if it can. */
static const char *misfit(const kiln_plan *plan, kiln_device *device, const kiln_config *config) {
    const kiln_program *program = kiln_find_program(plan, device->target->name);
    /* Code for an older card is slower than a rebuild's, so it serves only in place of one. */
    if (!program && kiln_device_has(device, KILN_HAS_GENERATED_KERNELS) &&
        (config->no_rebuild || find_compiler(device, NULL)))
        program = kiln_program_for(plan, device->target);
    if (config->portable_only) return "its code is not to be trusted (portable-only)";
    if (!program && plan->unreadable_targets && kiln_device_has(device, KILN_HAS_GENERATED_KERNELS))
        return "its GPU code comes from another release of Kiln";
    if (!program)
        return kiln_format(kiln_scratch(), "it was not built for %s", device->target->name);
    if (kiln_device_has(device, KILN_HAS_GENERATED_KERNELS) &&
        program->cuda_version / 1000 > device->target->driver_version / 1000)
        return kiln_format(kiln_scratch(), "its code is for CUDA %d, and the driver for CUDA %d",
                           program->cuda_version / 1000, device->target->driver_version / 1000);
    if (kiln_device_has(device, KILN_HAS_GENERATED_KERNELS) &&
        !kiln_cuda_has_room_for(device, program))
        return "its code is for a card with more multiprocessors";
    return NULL;
}

static const char *cache_folder(void) { return kiln_cache_folder(kiln_scratch(), "plans"); }

/* NULL if there is no cache. */
static const char *cached_plan_path(const kiln_engine *engine) {
    const char *folder = cache_folder();
    const kiln_device *device = engine->device;
    if (!folder) return NULL;
    return kiln_format(kiln_scratch(), "%s/%016" PRIx64 "-%s-%d-%s.plan", folder,
                       engine->plan.identity, device->target->name, device->target->feature_sm,
                       kiln_version());
}

static kiln_status adopt_cached_plan(kiln_engine *engine, const char *path) {
    KILN_GUARD(NULL);
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    kiln_plan *plan = map_plan(arena, path);
    if (misfit(plan, engine->device, kiln_config_or_defaults(NULL)))
        kiln_raise(KILN_ERROR_PLAN, "the cached plan is for another driver");
    kiln_arena_adopt(engine->arena, arena);
    plan->has_invented_ranges = engine->plan.has_invented_ranges;
    plan->has_invented_weights = engine->plan.has_invented_weights;
    engine->plan = *plan;
    return kiln_guard_leave();
}

static void rebuild_for_gpu(kiln_engine *engine, const kiln_config *config, const char *name,
                            const char *reason) {
    /* A stranger's plan could forge the checksum that names another's place in the cache. */
    const char *cached = config->portable_only ? NULL : cached_plan_path(engine);
    if (cached && adopt_cached_plan(engine, cached) == KILN_OK) {
        kiln_log(config, KILN_LOG_INFO, "%s was rebuilt for %s earlier; using %s", name,
                 engine->device->target->name, cached);
        return;
    }
    kiln_error error;
    if (find_compiler(engine->device, &error))
        kiln_raise(error.code, "%s must be rebuilt for this GPU, as %s; %s", name, reason,
                   error.message);
    kiln_log(config, KILN_LOG_WARNING, "rebuilding %s for the %s, as %s%s", name,
             engine->device->target->processor, reason,
             cached ? "; the result will be cached" : "");
    kiln_add_program(engine, config, NULL);
    kiln_program *rebuilt = kiln_find_program(&engine->plan, engine->device->target->name);
    kiln_plan alone = engine->plan;
    alone.programs.items = &rebuilt;
    alone.programs.count = 1;
    if (cached && cache_plan(&alone, cached) == KILN_OK)
        kiln_cache_trim(cache_folder(), (int64_t)8 << 30);
}

static void drop_code(kiln_plan *plan, const char *name) {
    const char *plugin = kiln_first_source_plugin(plan->graph);
    if (plugin)
        kiln_raise(
            KILN_ERROR_UNSUPPORTED,
            "%s holds the source of the plugin \"%s\", which is code that portable-only forbids",
            name, plugin);
    plan->programs.count = 0;
}

/* An empty engine takes its plan, as far as the config allows. */
static void admit(kiln_engine *engine, const kiln_plan *plan, const kiln_config *config,
                  const char *name) {
    kiln_demand_real_results(plan, config, name);
    engine->plan = *plan;
    if (config->portable_only) drop_code(&engine->plan, name);
    kiln_note_input_files(engine, config);
}

static kiln_engine *start_plan(kiln_engine *engine, const kiln_plan *plan,
                               const kiln_config *config, const char *name) {
    admit(engine, plan, config, name);
    kiln_device *device = engine->device = kiln_open_device(engine->arena, config, false);
    const char *reason = misfit(&engine->plan, device, config);
    if (reason && config->no_rebuild)
        kiln_raise(KILN_ERROR_UNSUPPORTED,
                   "%s cannot run on %s without rebuilding, as %s; run `kiln build` on the plan "
                   "here, or drop no-rebuild",
                   name, device->id, reason);
    if (kiln_device_has(device, KILN_HAS_GENERATED_KERNELS)) {
        if (reason) rebuild_for_gpu(engine, config, name, reason);
    } else {
        if (reason) kiln_log(config, KILN_LOG_INFO, "building %s for the CPU, as %s", name, reason);
        kiln_add_program(engine, config, kiln_find_program(&engine->plan, device->target->name));
    }
    kiln_finish_engine(engine, config);
    kiln_demand_files_unchanged(&engine->plan.files);
    return kiln_engine_publish(engine);
}

kiln_status kiln_engine_load(const char *path, const kiln_config *config, kiln_engine **engine,
                             kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(engine);
    *engine = NULL;
    KILN_REQUIRE(path);
    kiln_engine *fresh = kiln_engine_create(kiln_scratch());
    *engine =
        start_plan(fresh, map_plan(fresh->arena, path), kiln_config_or_defaults(config), path);
    return kiln_guard_leave();
}

static kiln_engine *load_memory(kiln_bytes file, bool copies, const kiln_config *config) {
    kiln_engine *engine = kiln_engine_create(kiln_scratch());
    if (copies) file.data = kiln_copy(engine->arena, file.data, file.size, 1);
    return start_plan(engine, kiln_plan_read(engine->arena, file, false, "the plan"),
                      kiln_config_or_defaults(config), "the plan");
}

kiln_status kiln_engine_load_bytes(const void *data, size_t size, const kiln_config *config,
                                   kiln_engine **engine, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(engine);
    *engine = NULL;
    if (size) KILN_REQUIRE(data);
    *engine = load_memory((kiln_bytes){data, size}, true, config);
    return kiln_guard_leave();
}

kiln_status kiln_engine_load_borrowed(const void *data, size_t size, const kiln_config *config,
                                      kiln_engine **engine, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(engine);
    *engine = NULL;
    if (size) KILN_REQUIRE(data);
    *engine = load_memory((kiln_bytes){data, size}, false, config);
    return kiln_guard_leave();
}

kiln_status kiln_rebuild(const char *plan_path, const kiln_config *config, kiln_engine **engine,
                         kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(engine);
    *engine = NULL;
    KILN_REQUIRE(plan_path);
    config = kiln_config_or_defaults(config);
    if (config->inputs.count || config->outputs.count)
        kiln_raise(
            KILN_ERROR_ARGUMENT,
            "%s is a plan, whose inputs and outputs are settled; to choose others, build from the model",
            plan_path);
    kiln_engine *fresh = kiln_engine_create(kiln_scratch());
    admit(fresh, map_plan(fresh->arena, plan_path), config, plan_path);
    if (config->sparsity == KILN_SPARSITY_FORCE ||
        (config->sparsity == KILN_SPARSITY_ENABLE && !fresh->plan.graph->uses_sparsity))
        kiln_raise(KILN_ERROR_ARGUMENT,
                   "%s is a plan, whose weights are settled; for sparsity, build from the model",
                   plan_path);
    fresh->device = kiln_open_device(fresh->arena, config, true);
    kiln_add_targets(fresh, config, NULL);
    kiln_add_program(fresh, config, NULL);
    kiln_finish_engine(fresh, config);
    kiln_verify_files(&fresh->plan.files);
    *engine = kiln_engine_publish(fresh);
    return kiln_guard_leave();
}
