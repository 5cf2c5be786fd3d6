#include "schedule/emission.h"
#include "schedule/storage.h"

job *kiln_add_job(scheduler *s, const kiln_region *region, job initial) {
    job *added = kiln_copy(s->arena, &initial, 1, sizeof initial);
    void **first = kiln_map_slot(&s->region_jobs, (const void *)&region, sizeof(void *));
    added->region = region;
    added->next = *first;
    *first = added;
    return added;
}

int kiln_job_compare(const job *a, const job *b) {
    if (a->time != b->time) return a->time < b->time ? -1 : 1;
    if (a->phase != b->phase) return a->phase < b->phase ? -1 : 1;
    return (a->position > b->position) - (a->position < b->position);
}

kiln_layout kiln_anchor_layout(const scheduler *s, const kiln_node *anchor, int operand) {
    kiln_layout layout = kiln_backend_for(s->backend, anchor)->layout(s->target, anchor, operand);
    int rank = (operand < 0 ? anchor->out[0] : anchor->in[operand])->shape.rank;
    unsigned listed = 0;
    for (int i = 0; i < rank; i++) listed |= 1u << layout.order[i];
    if (listed != (1u << rank) - 1)
        for (int i = 0; i < rank; i++) layout.order[i] = i;
    return layout;
}

kiln_schedule *kiln_schedule_graph(kiln_arena *arena, const kiln_graph *graph,
                                   const kiln_target *target, const kiln_backend *backend) {
    scheduler s = {.arena = arena, .graph = graph, .target = target, .backend = backend};
    s.region_jobs.arena = arena;
    s.out = KILN_NEW(arena, kiln_schedule, 1);
    s.storage = KILN_NEW(arena, value_storage, graph->value_count);
    kiln_find_anchors(&s);
    kiln_bind_ports(&s);
    kiln_decide_storage(&s, &graph->body);
    kiln_emit_graph(&s);
    kiln_limit_sizes(&s);
    return s.out;
}
