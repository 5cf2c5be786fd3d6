/* The order in which the third pass takes jobs. */
#include "schedule/emission.h"

#include <stdlib.h>

void kiln_emit_step(scheduler *s, kiln_step step) {
    KILN_PUSH(s->arena, &s->out->tasks, {KILN_TASK_STEP, s->emission->depth, .step = step});
}

typedef struct {
    const job *job;
    size_t age;
} sorted_job;

static int by_running_order(const void *first, const void *second) {
    const sorted_job *a = first, *b = second;
    int order = kiln_job_compare(a->job, b->job);
    return order ? order : (a->age < b->age) - (a->age > b->age);
}

void kiln_emit_region(scheduler *s, const kiln_region *region) {
    KILN_LIST(sorted_job) jobs = {0};
    const job *first = kiln_map_find(&s->region_jobs, (const void *)&region, sizeof(void *));
    for (const job *at = first; at; at = at->next) KILN_PUSH(s->arena, &jobs, {at, jobs.count});
    if (jobs.count) qsort(jobs.items, jobs.count, sizeof *jobs.items, by_running_order);
    KILN_EACH (at, &jobs) {
        s->emission->region = region;
        if (at->job->kind == JOB_CONTROL)
            kiln_emit_control(s, at->job);
        else
            kiln_emit_job(s, at->job);
    }
    s->emission->region = region;
}

void kiln_emit_graph(scheduler *s) {
    emission e = {KILN_NEW(s->arena, value_state, s->graph->value_count),
                  .value_count = s->graph->value_count, .node_count = s->graph->node_count};
    e.resident.arena = s->arena;
    s->emission = &e;
    kiln_emit_region(s, &s->graph->body);
    kiln_share_buffers(s);
    s->emission = NULL;
}
