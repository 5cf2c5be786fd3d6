#include "engine/targets.h"

#include "builder/compile.h"
#include "cuda/driver/nvrtc.h"
#include "engine/allocator.h"
#include "runtime/plugins.h"

static const kiln_target *as_configured(kiln_arena *arena, const kiln_target *card,
                                        const kiln_config *config) {
    return config->feature_sm ? kiln_target_up_to(arena, card, config->feature_sm) : card;
}

/* Sets `*device` even if only NVRTC is missing. */
static kiln_status try_gpu(kiln_arena *arena, const kiln_config *config, bool must_compile,
                           kiln_device **device, kiln_error *why_not) {
    KILN_GUARD(why_not);
    kiln_device *gpu = *device = kiln_cuda_open(arena, config->device_ordinal);
    if (config->threads > 0) gpu->threads = config->threads;
    gpu->target = as_configured(arena, gpu->target, config);
    if (must_compile)
        gpu->target = kiln_target_for_compiler(
            arena, gpu->target, kiln_nvrtc_find(kiln_scratch(), gpu->target).version);
    return kiln_guard_leave();
}

kiln_device *kiln_open_device(kiln_arena *arena, const kiln_config *config, bool must_compile) {
    kiln_device *gpu = NULL;
    kiln_error why_not;
    if (config->device != KILN_DEVICE_CPU) {
        kiln_status status = try_gpu(arena, config, must_compile, &gpu, &why_not);
        if (status == KILN_OK) {
            kiln_log(config, KILN_LOG_INFO, "using %s (%s, %s)", gpu->id, gpu->target->processor,
                     gpu->target->name);
            return kiln_use_allocator(arena, gpu, config);
        }
        if (status != KILN_ERROR_DEVICE) kiln_raise(status, "%s", why_not.message);
        if (config->device == KILN_DEVICE_CUDA || (gpu && config->no_fallback))
            kiln_raise(status, "cannot use the GPU: %s", why_not.message);
    }
    kiln_device *cpu = kiln_cpu_open(arena, config->threads);
    if (config->device == KILN_DEVICE_CPU)
        kiln_log(config, KILN_LOG_INFO, "using the CPU (%s)", cpu->target->processor);
    else
        kiln_log(config, gpu ? KILN_LOG_WARNING : KILN_LOG_INFO, "using the CPU (%s), because %s",
                 cpu->target->processor, why_not.message);
    return kiln_use_allocator(arena, cpu, config);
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

static bool fits_shared_memory(const kiln_program *program, const kiln_target *target) {
    KILN_EACH (launch, &program->launches)
        if (launch->shared_bytes > target->shared_bytes_per_block) return false;
    return true;
}

kiln_program *kiln_program_for(const kiln_plan *plan, const kiln_target *target) {
    kiln_program *program = kiln_find_program(plan, target->name);
    for (int sm = target->sm - 1; !program && sm >= KILN_OLDEST_SM; sm--) {
        if (!kiln_target_runs_code_for(target, sm)) continue;
        program = kiln_find_program(plan, kiln_format(kiln_scratch(), "sm_%d", sm));
        if (program && !fits_shared_memory(program, target)) program = NULL;
    }
    return program;
}

/* A refit follows its earlier compiler. */
static const kiln_target *suit_compiler(kiln_arena *arena, const kiln_target *target,
                                        const kiln_config *config, const kiln_program *earlier) {
    if (!kiln_target_has(target, KILN_HAS_GENERATED_KERNELS)) return target;
    int version = earlier ? earlier->cuda_version : 0;
    if (!earlier) {
        kiln_nvrtc nvrtc = kiln_nvrtc_find(kiln_scratch(), target);
        version = nvrtc.version;
        kiln_log(config, KILN_LOG_VERBOSE, "using NVRTC %d.%d from %s", version / 1000,
                 version % 1000 / 10, nvrtc.path);
    }
    return version ? kiln_target_for_compiler(arena, target, version) : target;
}

static void keep_program(kiln_engine *engine, kiln_program *program) {
    kiln_program **slot = find_slot(&engine->plan, program->target);
    if (slot)
        *slot = program;
    else
        KILN_PUSH(engine->arena, &engine->plan.programs, program);
}

void kiln_add_program(kiln_engine *engine, const kiln_config *config, const kiln_program *earlier) {
    kiln_device *device = engine->device;
    device->target = suit_compiler(engine->arena, device->target, config, earlier);
    kiln_arena *visit = kiln_arena_create(kiln_scratch());
    device->ops->enter(device, visit);
    kiln_program *program =
        kiln_compile(engine->arena, engine->plan.graph, device, config, earlier);
    if (!kiln_cuda_has_room_for(device, program)) {
        device->target = kiln_target_with_portable_clusters(engine->arena, device->target);
        program = kiln_compile(engine->arena, engine->plan.graph, device, config, earlier);
    }
    kiln_arena_destroy(visit);
    keep_program(engine, program);
}

void kiln_finish_engine(kiln_engine *engine, const kiln_config *config) {
    kiln_engine_start(engine, kiln_program_for(&engine->plan, engine->device->target));
    kiln_bind_plugins(engine, config);
}

void kiln_add_targets(kiln_engine *engine, const kiln_config *config, const kiln_plan *earlier) {
    kiln_arena *arena = engine->arena;
    KILN_EACH (sm, &config->targets) {
        if (*sm == engine->device->target->sm) continue;
        const kiln_target *card = as_configured(arena, kiln_typical_target(arena, *sm), config);
        kiln_log(config, KILN_LOG_INFO, "building for %s from the cost model of the %s", card->name,
                 card->processor);
        const kiln_program *before = kiln_find_program(earlier, card->name);
        card = suit_compiler(arena, card, config, before);
        keep_program(engine, kiln_cross_compile(arena, engine->plan.graph, card, config, before));
    }
}
