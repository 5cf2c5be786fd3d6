/* Engines to and from plans. */
#include "cuda/driver/nvrtc.h"
#include "engine/targets.h"
#include "runtime/plugins.h"

#include <inttypes.h>

kiln_status kiln_engine_save(const kiln_engine *engine, const char *path, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(engine);
    KILN_REQUIRE(path);
    kiln_pieces pieces = kiln_plan_write(kiln_scratch(), &engine->plan);
    kiln_file_write(path, pieces.items, pieces.count, true);
    return kiln_guard_leave();
}

kiln_status kiln_engine_save_bytes(const kiln_engine *engine, void *data, size_t *size,
                                   kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(engine);
    KILN_REQUIRE(size);
    kiln_pieces pieces = kiln_plan_write(kiln_scratch(), &engine->plan);
    size_t capacity = *size;
    *size = 0;
    KILN_EACH (piece, &pieces) *size += piece->size;
    char *cursor = capacity >= *size ? data : NULL;
    KILN_EACH (piece, &pieces) {
        if (cursor && piece->size) cursor = mempcpy(cursor, piece->data, piece->size);
        if (piece->release) kiln_file_release_pages(piece->data, piece->size);
    }
    return kiln_guard_leave();
}

static kiln_status recognize(const char *path, bool *is_plan) {
    KILN_GUARD(NULL);
    *is_plan = kiln_plan_recognize(kiln_file_map(kiln_scratch(), path));
    return kiln_guard_leave();
}

int32_t kiln_is_plan(const char *path) {
    bool is_plan = false;
    if (path) recognize(path, &is_plan);
    return is_plan;
}

static kiln_status find_compiler(const kiln_device *device, kiln_error *error) {
    KILN_GUARD(error);
    kiln_nvrtc_find(kiln_scratch(), device);
    return kiln_guard_leave();
}

/* Why the plan's program for the device cannot be used; NULL if it can. */
static const char *misfit(const kiln_plan *plan, kiln_device *device, const kiln_config *config) {
    const kiln_program *program = kiln_find_program(plan, device->target);
    /* Code for an older card is slower than a rebuild's, so it serves only in place of one. */
    if (!program && device->is_cuda && (config->no_rebuild || find_compiler(device, NULL)))
        program = kiln_program_for(plan, device);
    if (config->portable_only) return "its code is not to be trusted (portable-only)";
    if (!program && plan->unreadable_targets && device->is_cuda)
        return "its GPU code comes from another release of Kiln";
    if (!program) return kiln_format(kiln_scratch(), "it was not built for %s", device->target);
    if (device->is_cuda && program->cuda_version / 1000 > device->driver_version / 1000)
        return kiln_format(kiln_scratch(), "its code is for CUDA %d, and the driver for CUDA %d",
                           program->cuda_version / 1000, device->driver_version / 1000);
    if (device->is_cuda && !kiln_cuda_runs_clusters(device, program))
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
                       engine->plan.identity, device->target, device->feature_sm, kiln_version());
}

static kiln_status adopt_cached_plan(kiln_engine *engine, const char *path) {
    KILN_GUARD(NULL);
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    const kiln_plan *plan = kiln_plan_read(arena, kiln_file_map(arena, path), true, path);
    if (misfit(plan, engine->device, kiln_config_or_defaults(NULL)))
        kiln_raise(KILN_ERROR_PLAN, "the cached plan is for another driver");
    kiln_arena_adopt(engine->arena, arena);
    engine->plan = *plan;
    return kiln_guard_leave();
}

static void rebuild_for_gpu(kiln_engine *engine, const kiln_config *config, const char *name,
                            const char *reason) {
    /* A stranger's plan could forge the checksum that names another's place in the cache. */
    const char *cached = config->portable_only ? NULL : cached_plan_path(engine);
    if (cached && adopt_cached_plan(engine, cached) == KILN_OK) {
        kiln_log(config, KILN_LOG_INFO, "%s was rebuilt for %s earlier; using %s", name,
                 engine->device->target, cached);
        return;
    }
    kiln_error error;
    if (find_compiler(engine->device, &error))
        kiln_raise(error.code, "%s must be rebuilt for this GPU, as %s; %s", name, reason,
                   error.message);
    kiln_log(config, KILN_LOG_WARNING, "rebuilding %s for the %s, as %s%s", name,
             engine->device->name, reason, cached ? "; the result will be cached" : "");
    kiln_add_program(engine, engine->device, config, NULL);
    kiln_program *rebuilt = kiln_find_program(&engine->plan, engine->device->target);
    kiln_plan alone = engine->plan;
    alone.programs.items = &rebuilt;
    alone.programs.count = 1;
    if (!cached) return;
    kiln_pieces pieces = kiln_plan_write(kiln_scratch(), &alone);
    if (kiln_cache_write(cached, pieces.items, pieces.count))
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

static kiln_engine *start_plan(kiln_engine *engine, const kiln_config *config, const char *name) {
    if (config->portable_only) drop_code(&engine->plan, name);
    kiln_device *device = engine->device = kiln_open_device(engine->arena, config, false);
    const char *reason = misfit(&engine->plan, device, config);
    if (reason && config->no_rebuild)
        kiln_raise(KILN_ERROR_UNSUPPORTED,
                   "%s cannot run on %s without rebuilding, as %s; run `kiln build` on the plan "
                   "here, or drop no-rebuild",
                   name, device->id, reason);
    if (device->is_cuda) {
        if (reason) rebuild_for_gpu(engine, config, name, reason);
    } else {
        if (reason) kiln_log(config, KILN_LOG_INFO, "building %s for the CPU, as %s", name, reason);
        kiln_add_program(engine, device, config, kiln_find_program(&engine->plan, device->target));
    }
    return kiln_finish_engine(engine, config);
}

static kiln_engine *read_plan_file(const char *path) {
    kiln_engine *engine = kiln_engine_create(kiln_scratch());
    kiln_mapped_files files = {0};
    kiln_bytes file = kiln_file_map_listed(engine->arena, path, &files);
    engine->plan = *kiln_plan_read(engine->arena, file, true, path);
    engine->plan.files = files;
    return engine;
}

kiln_status kiln_engine_load(const char *path, const kiln_config *config, kiln_engine **engine,
                             kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(engine);
    *engine = NULL;
    KILN_REQUIRE(path);
    *engine = start_plan(read_plan_file(path), kiln_config_or_defaults(config), path);
    return kiln_guard_leave();
}

kiln_status kiln_engine_load_bytes(const void *data, size_t size, const kiln_config *config,
                                   kiln_engine **engine, kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(engine);
    *engine = NULL;
    if (size) KILN_REQUIRE(data);
    kiln_engine *fresh = kiln_engine_create(kiln_scratch());
    kiln_bytes file = {kiln_copy(fresh->arena, data, size, 1), size};
    fresh->plan = *kiln_plan_read(fresh->arena, file, false, "the plan");
    *engine = start_plan(fresh, kiln_config_or_defaults(config), "the plan");
    return kiln_guard_leave();
}

kiln_status kiln_rebuild(const char *plan_path, const kiln_config *config, kiln_engine **engine,
                         kiln_error *error) {
    KILN_GUARD(error);
    KILN_REQUIRE(engine);
    *engine = NULL;
    KILN_REQUIRE(plan_path);
    config = kiln_config_or_defaults(config);
    kiln_engine *fresh = read_plan_file(plan_path);
    if (config->portable_only) drop_code(&fresh->plan, plan_path);
    fresh->device = kiln_open_device(fresh->arena, config, true);
    kiln_add_targets(fresh, config, NULL);
    kiln_add_program(fresh, fresh->device, config, NULL);
    *engine = kiln_finish_engine(fresh, config);
    return kiln_guard_leave();
}
