#include "builder/compile.h"

#include "builder/end_to_end.h"
#include "builder/streams.h"
#include "passes/passes.h"
#include "schedule/compounds.h"
#include "schedule/joins.h"
#include "schedule/overflow.h"
#include "schedule/projections.h"
#include "schedule/sparsity.h"

static int streams_of(const kiln_program *program) {
    uint32_t last = 0;
    KILN_EACH (launch, &program->launches)
        if (launch->stream > last && launch->stream < KILN_MOST_STREAMS) last = launch->stream;
    return (int)last + 1;
}

/* Whether the node stands for a norm of rows, and its group is not one that does that quickly. */
static bool is_stranded(const kiln_target *target, const kiln_backend *backend,
                        const kiln_group *group, const kiln_node *node) {
    if (group->fusion == KILN_FUSION_PROJECTED) return false;
    if (node->op == KILN_OP_MOMENTS)
        return group->fusion != KILN_FUSION_PAIR &&
               node->out[0]->shape.rank == node->in[0]->shape.rank;
    return node->op == KILN_OP_STATISTIC && node->out[0]->dtype != KILN_FLOAT32 &&
           !backend->runs_quickly(target, group);
}

/* Only a schedule shows whether a norm's neighbours can do its work. Where they cannot, it is kept,
 * and all is done again, in the end with every norm. */
static kiln_schedule *make_schedule(kiln_arena *arena, const kiln_graph *graph,
                                    const kiln_target *target, const kiln_backend *backend,
                                    const kiln_config *config, kiln_graph **specialized) {
    int tries = kiln_target_has(target, KILN_HAS_WGMMA) ? 3 : 0;
    for (kiln_sources kept = {0};; tries--) {
        kiln_arena *attempt = kiln_arena_create(arena);
        kiln_graph *own = *specialized = kiln_graph_clone(attempt, graph);
        kiln_spell_out_attention(own, target, backend->runs_whole);
        kiln_specialize(own, target, config);
        kiln_graph_prune(own);
        if (tries > 0) kiln_dissolve_row_norms(own, config, &kept);
        kiln_schedule *schedule = kiln_schedule_graph(attempt, own, target, backend);
        if (kiln_target_has(target, KILN_HAS_NARROW_FLOATS))
            kiln_find_overflows(attempt, own, schedule);
        kiln_add_compounds(attempt, target, backend, schedule);
        kiln_join_groups(attempt, target, backend, schedule);
        kiln_join_projections(attempt, target, backend, schedule);
        size_t known = kept.count;
        KILN_EACH (task, &schedule->tasks)
            for (size_t i = 0; task->group && i < task->group->nodes.count; i++) {
                const kiln_node *node = task->group->nodes.items[i];
                if (is_stranded(target, backend, task->group, node))
                    KILN_PUSH(arena, &kept, node->origin.items[0]);
            }
        if (kept.count == known) return schedule;
        kiln_arena_destroy(attempt);
    }
}

static kiln_program *compile(kiln_arena *arena, const kiln_graph *graph, const kiln_target *target,
                             kiln_device *device, const kiln_config *config,
                             const kiln_program *earlier) {
    config = kiln_config_or_defaults(config);
    const kiln_backend *backend =
        target->backend == KILN_BACKEND_CUDA ? &kiln_cuda_backend : &kiln_cpu_backend;
    kiln_report_progress(config, "scheduling", 0, 1);
    kiln_graph *specialized;
    kiln_schedule *schedule = make_schedule(arena, graph, target, backend, config, &specialized);
    if (graph->uses_sparsity && kiln_target_has(target, KILN_HAS_WGMMA))
        kiln_find_sparse_weights(schedule);
    kiln_offer_chains(arena, target, backend, schedule);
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
