/* Graph to groups: what is fused, what is stored and where, and in what order it all runs. */
#pragma once

#include "schedule/backend.h"

typedef struct {
    enum { KILN_TASK_GROUP, KILN_TASK_STEP, KILN_TASK_JUMP, KILN_TASK_LABEL } kind;
    int depth;         /* how many regions enclose it */
    kiln_group *group; /* NULL for the other kinds */
    /* Non-zero for an optional fusion, which the tuner either drops or takes in place of that many
     * tasks before it. Other such fusions among those do not count. */
    size_t replaces;
    union {
        kiln_origin origin; /* of a group */
        kiln_step step;     /* a RESERVE of an arena buffer begins its life */
        struct {
            uint32_t label;
            kiln_dim unless; /* a jump is taken if this is 0 */
        };
    };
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
