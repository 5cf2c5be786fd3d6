#include "engine/targets.h"

#include "builder/compile.h"
#include "cuda/driver/nvrtc.h"
#include "runtime/plugins.h"

static kiln_device *apply_limits(kiln_device *device, const kiln_config *config) {
    if (config->threads > 0) device->threads = config->threads;
    if (config->feature_sm && config->feature_sm < device->feature_sm)
        device->feature_sm = config->feature_sm;
    return device;
}

/* Sets `*device` even if only NVRTC is missing. */
static kiln_status try_gpu(kiln_arena *arena, const kiln_config *config, bool must_compile,
                           kiln_device **device, kiln_error *why_not) {
    KILN_GUARD(why_not);
    *device = apply_limits(kiln_cuda_open(arena, config->device_ordinal), config);
    if (must_compile) kiln_nvrtc_find(kiln_scratch(), *device);
    return kiln_guard_leave();
}

kiln_device *kiln_open_device(kiln_arena *arena, const kiln_config *config, bool must_compile) {
    kiln_device *gpu = NULL;
    kiln_error why_not;
    if (config->device != KILN_DEVICE_CPU) {
        kiln_status status = try_gpu(arena, config, must_compile, &gpu, &why_not);
        if (status == KILN_OK) {
            kiln_log(config, KILN_LOG_INFO, "using %s (%s, %s)", gpu->id, gpu->name, gpu->target);
            return gpu;
        }
        if (status != KILN_ERROR_DEVICE) kiln_raise(status, "%s", why_not.message);
        if (config->device == KILN_DEVICE_CUDA)
            kiln_raise(status, "cannot use the GPU: %s", why_not.message);
    }
    kiln_device *cpu = kiln_cpu_open(arena, config->threads);
    if (config->device == KILN_DEVICE_CPU)
        kiln_log(config, KILN_LOG_INFO, "using the CPU (%s)", cpu->name);
    else
        kiln_log(config, gpu ? KILN_LOG_WARNING : KILN_LOG_INFO, "using the CPU (%s), because %s",
                 cpu->name, why_not.message);
    return cpu;
}

static kiln_program **find_slot(const kiln_plan *plan, const char *target) {
    KILN_EACH (program, &plan->programs)
        if (!strcmp((*program)->target, target)) return program;
    return NULL;
}

kiln_program *kiln_find_program(const kiln_plan *plan, const char *target) {
    kiln_program **slot = plan ? find_slot(plan, target) : NULL;
    return slot ? *slot : NULL;
}

/* Code runs on later minor versions of its architecture, except to or from a Jetson. */
kiln_program *kiln_program_for(const kiln_plan *plan, const kiln_device *device) {
    enum { JETSON_ORIN = 87 };
    kiln_program *program = kiln_find_program(plan, device->target);
    for (int sm = device->sm - 1; !program && sm / 10 == device->sm / 10 && sm > 0; sm--) {
        if (sm == JETSON_ORIN || device->sm == JETSON_ORIN) continue;
        program = kiln_find_program(plan, kiln_format(kiln_scratch(), "sm_%d", sm));
        for (size_t i = 0; program && i < program->launches.count; i++)
            if (program->launches.items[i].shared_bytes > device->shared_bytes_per_block)
                program = NULL;
    }
    return program;
}

/* The instructions of sm_90 need CUDA 12.1, and the FP8 products of sm_89 need 12.4. A refit
 * follows its earlier compiler. */
static void suit_compiler(kiln_device *card, const kiln_config *config,
                          const kiln_program *earlier) {
    int version = earlier ? earlier->cuda_version : 0;
    if (!earlier) {
        kiln_nvrtc nvrtc = kiln_nvrtc_find(kiln_scratch(), card);
        version = nvrtc.version;
        kiln_log(config, KILN_LOG_VERBOSE, "using NVRTC %d.%d from %s", version / 1000,
                 version % 1000 / 10, nvrtc.path);
    }
    if (version && version < 12010 && card->feature_sm > 89) card->feature_sm = 89;
    if (version && version < 12040 && card->feature_sm == 89) card->feature_sm = 86;
    card->compiler_is_old = version && version < 12040;
}

kiln_program *kiln_add_program(kiln_engine *engine, kiln_device *device, const kiln_config *config,
                               const kiln_program *earlier) {
    if (device->is_cuda) suit_compiler(device, config, earlier);
    kiln_arena *visit = kiln_arena_create(kiln_scratch());
    if (device->ops) device->ops->enter(device, visit);
    kiln_program *program =
        kiln_compile(engine->arena, engine->plan.graph, device, config, earlier);
    if (device->ops && !kiln_cuda_runs_clusters(device, program)) {
        device->largest_cluster = KILN_PORTABLE_CLUSTER;
        program = kiln_compile(engine->arena, engine->plan.graph, device, config, earlier);
    }
    kiln_arena_destroy(visit);
    kiln_program **slot = find_slot(&engine->plan, device->target);
    if (slot)
        *slot = program;
    else
        KILN_PUSH(engine->arena, &engine->plan.programs, program);
    return program;
}

void kiln_finish_engine(kiln_engine *engine, const kiln_config *config) {
    kiln_engine_start(engine, kiln_program_for(&engine->plan, engine->device));
    kiln_bind_plugins(engine, config);
}

void kiln_add_targets(kiln_engine *engine, const kiln_config *config, const kiln_plan *earlier) {
    KILN_EACH (sm, &config->targets) {
        if (*sm == engine->device->sm) continue;
        kiln_device *card = apply_limits(kiln_cuda_absent(engine->arena, *sm), config);
        kiln_log(config, KILN_LOG_INFO, "building for %s from the cost model of the %s",
                 card->target, card->name);
        kiln_add_program(engine, card, config, kiln_find_program(earlier, card->target));
    }
}
