#include "schedule/scheduler.h"

#include <stdlib.h>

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

void kiln_emit_step(scheduler *s, kiln_step step) {
    KILN_PUSH(s->arena, &s->out->tasks, {KILN_TASK_STEP, s->depth, NULL, step});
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
        s->region = region;
        if (at->job->kind == JOB_CONTROL)
            kiln_emit_control(s, at->job);
        else
            kiln_emit_job(s, at->job);
    }
    s->region = region;
}

static kiln_view port_view(scheduler *s, const kiln_value *value, kiln_buffer_kind kind,
                           size_t port) {
    kiln_dim count = kiln_shape_product(s->graph->dims, &value->shape, 0, value->shape.rank);
    kiln_view view = kiln_dense_view(s->graph->dims, value);
    view.buffer = KILN_NEW(s->arena, kiln_buffer, 1);
    view.buffer->kind = kind;
    view.buffer->port = (uint32_t)port;
    view.buffer->bytes = kiln_dim_times(count, (int64_t)kiln_dtype_size(value->dtype));
    return view;
}

void kiln_bind_seed(scheduler *s, const kiln_value *seed) {
    facts_of(s, seed)->view = port_view(s, seed, KILN_BUFFER_SEED, 0);
    facts_of(s, seed)->available = true;
}

static void bind_ports(scheduler *s) {
    const kiln_region *body = &s->graph->body;
    for (size_t i = 0; i < body->params.count; i++) {
        value_facts *facts = facts_of(s, body->params.items[i]);
        facts->view = port_view(s, body->params.items[i], KILN_BUFFER_INPUT, i);
        facts->available = true;
        KILN_PUSH(s->arena, &s->out->inputs, facts->view.buffer);
    }
    job *end = KILN_NEW(s->arena, job, 1);
    *end = (job){.time = ++s->position, .phase = PHASE_ANCHOR, .region = body};
    end->position = end->time;
    for (size_t i = 0; i < body->results.count; i++) {
        kiln_view view = port_view(s, body->results.items[i], KILN_BUFFER_OUTPUT, i);
        KILN_PUSH(s->arena, &s->out->outputs, view.buffer);
        kiln_deliver(s, end, body->results.items[i], &view);
    }
}

kiln_schedule *kiln_schedule_graph(kiln_arena *arena, kiln_graph *graph, const kiln_target *target,
                                   const kiln_backend *backend) {
    scheduler s = {.arena = arena, .graph = graph, .target = target, .backend = backend};
    s.region_jobs.arena = s.limits.arena = s.resident.arena = arena;
    s.out = KILN_NEW(arena, kiln_schedule, 1);
    s.facts = KILN_NEW(arena, value_facts, graph->value_count);
    kiln_find_anchors(&s, &graph->body);
    bind_ports(&s);
    kiln_decide_storage(&s, &graph->body);
    kiln_emit_region(&s, &graph->body);
    return s.out;
}
