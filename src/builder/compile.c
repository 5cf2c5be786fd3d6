#include "builder/compile.h"

#include "builder/tuner.h"
#include "passes/passes.h"

kiln_program *kiln_compile(kiln_arena *arena, const kiln_graph *graph, kiln_device *device,
                           const kiln_config *config, const kiln_program *earlier) {
    config = kiln_config_or_defaults(config);
    const kiln_backend *backend = device->is_cuda ? &kiln_cuda_backend : &kiln_cpu_backend;
    kiln_graph *specialized = kiln_graph_clone(arena, graph);
    kiln_specialize(specialized, device);
    kiln_graph_prune(specialized);
    kiln_tuner tuner = {kiln_arena_create(kiln_scratch()),
                        device,
                        backend,
                        config,
                        graph->dims,
                        kiln_schedule_graph(arena, specialized, device, backend),
                        earlier};
    tuner.points = kiln_tuning_points(tuner.arena, specialized);
    /* Loading a plan and refitting one must be quick, so they time nothing. */
    if (device->ops && config->optimization_level > 0 && !config->verify_tactics && !earlier)
        tuner.cache = kiln_timing_cache_open(tuner.arena, device, config);
    kiln_tune(&tuner);
    kiln_program *program = kiln_assemble(&tuner, arena);
    if (tuner.cache) kiln_timing_cache_save(tuner.cache);
    kiln_arena_destroy(tuner.arena);
    return program;
}
