/* Compiles each source once in a build, and hands the code to every module that has it. */
#include "base/machine.h"
#include "builder/tuner.h"

typedef struct {
    kiln_tuner *tuner;
    kiln_module *const *modules;
    size_t count, served;
    KILN_LIST(kiln_module *) fresh;
    size_t *needs; /* for each module that is new, how many fresh ones must be ready */
    kiln_meanwhile meanwhile;
} batch;

static void serve(batch *work, size_t ready) {
    for (; work->served < work->count && work->needs[work->served] <= ready; work->served++) {
        kiln_module *module = work->modules[work->served];
        if (module->code.data) continue;
        bool prefers_shared = module->prefers_shared;
        *module = *(kiln_module *)kiln_map_get(&work->tuner->compiled, module->source);
        module->prefers_shared = prefers_shared;
    }
}

static void tick(void *user, size_t done, size_t ready) {
    batch *work = user;
    const kiln_meanwhile *meanwhile = &work->meanwhile;
    serve(work, ready);
    do
        kiln_report_progress(work->tuner->config, "compiling kernels", (int64_t)done,
                             (int64_t)work->fresh.count);
    while (done < work->fresh.count && meanwhile->step &&
           meanwhile->step(meanwhile->user, work->served));
}

void kiln_compile_modules(kiln_tuner *tuner, kiln_module *const *modules, size_t count,
                          kiln_meanwhile meanwhile) {
    if (!tuner->backend->compile) return;
    kiln_arena *arena = tuner->arena;
    batch work = {tuner, modules, count, .needs = KILN_NEW(arena, size_t, count),
                  .meanwhile = meanwhile};
    for (size_t i = 0; i < count; i++) {
        const char *source = modules[i]->source;
        if (modules[i]->code.data || kiln_map_get(&tuner->compiled, source)) continue;
        kiln_module *module = KILN_NEW(arena, kiln_module, 1);
        module->source = kiln_string(arena, source, strlen(source));
        kiln_map_put(&tuner->compiled, source, module);
        KILN_PUSH(arena, &work.fresh, module);
        work.needs[i] = work.fresh.count;
    }
    if (work.fresh.count) {
        double start = kiln_seconds();
        kiln_report_progress(tuner->config, "compiling kernels", 0, (int64_t)work.fresh.count);
        tuner->cuda_version =
            tuner->backend->compile(tuner->target, tuner->config->threads, arena, work.fresh.items,
                                    work.fresh.count, tick, &work);
        kiln_log(tuner->config, KILN_LOG_VERBOSE, "compiled %zu kernels in %.2f s",
                 work.fresh.count, kiln_seconds() - start);
    }
    serve(&work, work.fresh.count);
}
