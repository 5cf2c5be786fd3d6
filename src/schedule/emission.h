/* The third pass, which turns jobs into tasks. */
#pragma once

#include "schedule/scheduler.h"

typedef struct {
    kiln_view view;
    const kiln_region *region;
} value_copy;

/* Where the groups so far have left a value. */
typedef struct {
    bool is_written; /* at `view` */
    kiln_view view;
    KILN_LIST(value_copy) copies;
    uint32_t visit; /* the group that last gathered it */
} value_state;

typedef struct emission {
    value_state *states;
    kiln_map resident;
    uint32_t visit;
    uint32_t value_count, node_count; /* the graph's, and then those that only a group has */
    const kiln_region *region;
    int depth;
} emission;

/* emission.c */
void kiln_emit_graph(scheduler *s);
void kiln_emit_region(scheduler *s, const kiln_region *region);
void kiln_emit_step(scheduler *s, kiln_step step);

/* groups.c */
void kiln_emit_job(scheduler *s, const job *work);
void kiln_emit_copy(scheduler *s, const kiln_value *value, const kiln_view *to, kiln_origin origin);
void kiln_emit_move(scheduler *s, const kiln_operand *from, const kiln_view *to,
                    kiln_origin origin);
/* Turns a view of a constant into one of a weight buffer. */
void kiln_make_resident(scheduler *s, kiln_dtype dtype, kiln_view *view);
bool kiln_find_view(scheduler *s, const kiln_value *value, kiln_view *view);
/* The value in memory and in that layout, by way of a copy if need be. */
kiln_view kiln_view_for(scheduler *s, const kiln_value *value, const kiln_layout *layout,
                        kiln_origin origin);

/* in_place.c */
void kiln_share_buffers(scheduler *s);

/* control.c */
void kiln_emit_control(scheduler *s, const job *control);
