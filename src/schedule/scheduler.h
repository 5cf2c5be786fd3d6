/* What the scheduler's three passes share.
 *
 * 1. Forwards (anchors.c): each anchor starts a job, and pointwise nodes join it as its epilogue.
 * 2. Backwards (storage.c, placement.c): with all its readers known, each other value is stored or
 *    left for them to compute. Outputs and concats place values in their own buffers.
 * 3. Forwards (groups.c, control.c): each job gathers the nodes between its outputs and stored
 *    values, and its outputs get the strides that suit most of their readers. */
#pragma once

#include "base/map.h"
#include "schedule/schedule.h"
#include "schedule/view.h"

/* Jobs run by rising time, then phase, then position of their node. */
typedef enum { PHASE_NEST, PHASE_ANCHOR, PHASE_CHECK } job_phase;

/* A group or a host step to be. */
typedef struct job {
    enum { JOB_ANCHOR, JOB_NEST, JOB_COPY, JOB_CONTROL } kind;
    uint32_t time, position, block;
    job_phase phase;
    const kiln_region *region;
    kiln_node *node; /* the anchor or the control node */
    kiln_values outputs;
    kiln_view destination; /* of a copy */
    kiln_origin origin;
    size_t size; /* nodes inlined so far */

    kiln_group draft; /* an anchor and its epilogue, for the back end to judge */
    kiln_layout result_layout;
    uint32_t prologues; /* a bit for each operand */
    bool is_read;       /* by a node outside it, so that it can no longer be put off */
    struct job *next;   /* in its region */
} job;

/* A job wants `top`, which is the value or a view of it, in memory. */
typedef struct {
    const job *job;
    const kiln_value *top;
    kiln_layout layout;
} demand;

/* A job that could compute the value for itself. */
typedef struct {
    job *job;
    enum { READ_IN_NEST, READ_IN_PROLOGUE, READ_IN_EPILOGUE } role;
    uint64_t path;      /* tells apart the ways in which the job indexes it; 0 for its own index */
    double evaluations; /* of elements, at the usual shapes */
    const demand *stored; /* what it asks of the value if that is stored after all, or NULL */
} reader;

typedef struct {
    kiln_view view;
    const kiln_region *region;
} value_copy;

typedef struct {
    const kiln_region *region;
    uint32_t position, block; /* a block ends where the host sets symbols */
    job *member_of;           /* the anchor's or control node's job that makes it */
    const job *after;         /* the latest such job that it depends on */
    kiln_value *base;         /* itself, or what it is a view of */
    int view_depth;
    uint32_t anchors_before; /* on the longest path to it, its own among them */
    bool has_private_base;   /* no other value reads the base, and none of the views broadcasts */
    bool from_constants;
    bool is_inline;       /* a softmax that is computed like a pointwise node */
    bool is_wanted_whole; /* by something other than a reduction or the pointwise work before it */
    double work, reads;   /* to compute it: operations for one element, and elements read in all */

    KILN_LIST(demand) demands;
    KILN_LIST(reader) readers;
    bool stored, placed, available; /* `view` is valid once it is placed or available */
    kiln_view view;
    KILN_LIST(value_copy) copies;
    uint32_t visit; /* the group that last gathered it */
} value_facts;

typedef struct {
    kiln_arena *arena;
    kiln_graph *graph;
    const kiln_target *target;
    const kiln_backend *backend;
    kiln_schedule *out;
    value_facts *facts;
    kiln_map region_jobs, limits, resident;
    uint32_t position, block, visit;
    const kiln_region *region; /* being emitted */
    int depth;
} scheduler;

static inline value_facts *facts_of(const scheduler *s, const kiln_value *value) {
    return &s->facts[value->id];
}

/* Whether nests and prologues can hold the node. */
static inline bool is_computed(const scheduler *s, const kiln_node *node) {
    return kiln_op_is_pointwise(node->op) || kiln_op_is_movement(node->op) ||
           (node->op == KILN_OP_SOFTMAX && facts_of(s, node->out[0])->is_inline);
}

/* Whether the value is made by a pointwise or movement node that no anchor has taken. */
static inline bool is_loose(const scheduler *s, const kiln_value *value) {
    return value->producer && !facts_of(s, value)->member_of;
}

/* A conversion to a wider type is better done by its readers: the narrow value is less to store. */
static inline bool widens(const kiln_value *value) {
    const kiln_node *node = value->producer;
    return node && (node->op == KILN_OP_CAST || node->op == KILN_OP_DEQUANTIZE) &&
           kiln_dtype_size(node->in[0]->dtype) < kiln_dtype_size(value->dtype);
}

/* Costs are counted in arithmetic operations on one element. */
enum { ACCESS_COST = 8 };
static inline double launch_cost(const scheduler *s) { return s->target->costs.launch_operations; }

/* schedule.c */
job *kiln_add_job(scheduler *s, const kiln_region *region, job initial);
int kiln_job_compare(const job *a, const job *b);
kiln_layout kiln_anchor_layout(const scheduler *s, const kiln_node *anchor, int operand);
void kiln_emit_region(scheduler *s, const kiln_region *region);
void kiln_bind_seed(scheduler *s, const kiln_value *seed);
void kiln_emit_step(scheduler *s, kiln_step step);

/* anchors.c */
void kiln_find_anchors(scheduler *s, const kiln_region *region);

/* scaling.c */
typedef struct {
    const kiln_value *source, *vectors[KILN_MAX_SCALING_VECTORS];
    int vector_count;
} scaling;
bool kiln_find_scaling(const scheduler *s, const kiln_node *anchor, scaling *found);

/* storage.c */
void kiln_decide_storage(scheduler *s, const kiln_region *region);
void kiln_add_demand(scheduler *s, const job *by, const kiln_value *value, kiln_layout layout);
void kiln_add_reader(scheduler *s, const kiln_value *value, reader read);

/* placement.c */
/* Has the value written at `destination`, by its producer or else by a copy, before `by` runs. */
void kiln_deliver(scheduler *s, const job *by, kiln_value *value, const kiln_view *destination);
/* Delivers the parts into one buffer, unless one nest would do better. */
bool kiln_elide_concat(scheduler *s, const kiln_node *concat, const job *by, bool needed);
/* Whether some strides for the base of the demand's value would meet it. */
bool kiln_demand_reaches_base(const scheduler *s, const demand *wanted);
/* A new buffer, laid out for the value's demands; `writer` must be met, and `usual` wins a tie. */
kiln_view kiln_allocate(scheduler *s, const kiln_value *value, const kiln_layout *writer,
                        const kiln_layout *usual);
void kiln_give_buffer(scheduler *s, const kiln_value *value, kiln_view *view);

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

/* control.c */
void kiln_prepare_control(scheduler *s, const job *control);
void kiln_emit_control(scheduler *s, const job *control);
