#include "builder/compile.h"

#include "builder/end_to_end.h"
#include "builder/streams.h"
#include "passes/passes.h"
#include "schedule/compounds.h"
#include "schedule/overflow.h"

static int streams_of(const kiln_program *program) {
    uint32_t last = 0;
    KILN_EACH (launch, &program->launches)
        if (launch->stream > last && launch->stream < KILN_MOST_STREAMS) last = launch->stream;
    return (int)last + 1;
}

static kiln_program *compile(kiln_arena *arena, const kiln_graph *graph, const kiln_target *target,
                             kiln_device *device, const kiln_config *config,
                             const kiln_program *earlier) {
    config = kiln_config_or_defaults(config);
    const kiln_backend *backend =
        target->backend == KILN_BACKEND_CUDA ? &kiln_cuda_backend : &kiln_cpu_backend;
    kiln_report_progress(config, "scheduling", 0, 1);
    kiln_graph *specialized = kiln_graph_clone(arena, graph);
    kiln_spell_out_attention(specialized, target, backend->runs_whole);
    kiln_specialize(specialized, target, config);
    kiln_graph_prune(specialized);
    kiln_schedule *schedule = kiln_schedule_graph(arena, specialized, target, backend);
    if (kiln_target_has(target, KILN_HAS_NARROW_FLOATS))
        kiln_find_overflows(arena, specialized, schedule);
    kiln_add_compounds(arena, target, backend, schedule);
    kiln_tuner tuner = {kiln_arena_create(kiln_scratch()),
                        target,
                        device,
                        backend,
                        config,
                        graph->dims,
                        schedule,
                        earlier};
    /* Loading a plan and refitting one must be quick, so they time nothing. */
    if (device && config->optimization_level > 0 && !config->verify_tactics && !earlier)
        tuner.cache = kiln_timing_cache_open(tuner.arena, target, config);
    kiln_report_progress(config, "scheduling", 1, 1);
    kiln_tune(&tuner, specialized);
    int streams = earlier ? streams_of(earlier) : kiln_benchmark_network(&tuner, specialized);
    kiln_program *program = kiln_assemble(&tuner, arena, false);
    if (streams > 1) kiln_assign_streams(&tuner, program, streams);
    if (tuner.cache) kiln_timing_cache_save(tuner.cache);
    kiln_arena_destroy(tuner.arena);
    return program;
}

kiln_program *kiln_compile(kiln_arena *arena, const kiln_graph *graph, kiln_device *device,
                           const kiln_config *config, const kiln_program *earlier) {
    return compile(arena, graph, device->target, device, config, earlier);
}

kiln_program *kiln_cross_compile(kiln_arena *arena, const kiln_graph *graph,
                                 const kiln_target *target, const kiln_config *config,
                                 const kiln_program *earlier) {
    return compile(arena, graph, target, NULL, config, earlier);
}
