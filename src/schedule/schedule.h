/* Graph to groups: what is fused, what is stored and where, and in what order it all runs. */
#pragma once

#include "schedule/backend.h"

typedef struct {
    enum {
        KILN_TASK_GROUP,
        KILN_TASK_STEP, /* a JUMP names a label; a RESERVE of an arena buffer begins its life */
        KILN_TASK_LABEL /* numbered by step.first */
    } kind;
    int depth; /* how many regions enclose it */
    kiln_group *group;
    kiln_step step; /* its origin is also a group's */
} kiln_task;

typedef struct {
    KILN_LIST(kiln_task) tasks;
    KILN_LIST(kiln_step) shape_checks;
    KILN_LIST(kiln_buffer *) inputs, outputs;
    uint32_t label_count;
} kiln_schedule;

/* The graph must be pruned. The schedule refers to its nodes, and adds symbols to its sizes. */
kiln_schedule *kiln_schedule_graph(kiln_arena *arena, const kiln_graph *graph,
                                   const kiln_target *target, const kiln_backend *backend);
