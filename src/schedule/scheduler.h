/* What the scheduler's three passes share.
 *
 * 1. Forwards (anchors.c): each anchor starts a job, and pointwise nodes join it as its epilogue.
 * 2. Backwards (storage.h): with all its readers known, each other value is stored or left for them
 *    to compute. Outputs and concats place values in their own buffers.
 * 3. Forwards (emission.h): each job gathers the nodes between its outputs and stored values, and
 *    its outputs get the strides that suit most of their readers.
 *
 * The first two each fill a table by value, which later passes only read. None edits the graph. */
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
    const kiln_node *node; /* the anchor or the control node */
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

/* What the first pass finds. */
typedef struct {
    const kiln_region *region;
    uint32_t position, block; /* a block ends where the host sets symbols */
    job *member_of;           /* the anchor's or control node's job that makes it */
    kiln_value *base;         /* itself, or what it is a view of */
    bool has_private_base;    /* no other value reads the base, and none of the views broadcasts */
    bool from_constants;
    bool is_inline;     /* a softmax that is computed like a pointwise node */
    double work, reads; /* to compute it: operations for one element, and elements read in all */
} value_facts;

/* What the second pass decides. */
typedef struct {
    KILN_LIST(demand) demands;
    KILN_LIST(reader) readers;
    bool stored; /* a job has it as an output */
    bool placed; /* it must be written at `view` */
    bool given;  /* it lies at `view` with no job of its own, as an input or a concat's parts do */
    kiln_view view;
} value_storage;

typedef struct {
    kiln_arena *arena;
    const kiln_graph *graph;
    const kiln_target *target;
    const kiln_backend *backend;
    kiln_schedule *out;
    kiln_map region_jobs;
    const value_facts *facts;
    value_storage *storage;
    struct anchor_search *search; /* the first pass's own */
    struct emission *emission;    /* the third's */
} scheduler;

static inline const value_facts *facts_of(const scheduler *s, const kiln_value *value) {
    return &s->facts[value->id];
}

static inline const value_storage *storage_of(const scheduler *s, const kiln_value *value) {
    return &s->storage[value->id];
}

static inline bool is_wanted(const scheduler *s, const kiln_value *value) {
    return storage_of(s, value)->demands.count || storage_of(s, value)->readers.count;
}

/* Whether the host knows the elements without reading the device's memory. */
static inline bool is_known_to_host(const scheduler *s, const kiln_value *value) {
    const kiln_value *base = facts_of(s, value)->base;
    return (base->constant || kiln_made_by(base, KILN_OP_SIZES)) &&
           (value == base ||
            kiln_dim_is(kiln_shape_product(s->graph->dims, &base->shape, 0, base->shape.rank), 1));
}

/* Whether nests and prologues can hold the node. */
static inline bool is_computed(const scheduler *s, const kiln_node *node) {
    return kiln_op_is_pointwise(node->op) || kiln_op_is_movement(node->op) ||
           node->op == KILN_OP_STATISTIC ||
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

static inline bool updates(const job *anchor, int operand) {
    for (size_t i = 0; anchor->draft.is_in_place && i < anchor->node->out_count; i++)
        if (kiln_updated_operand(anchor->node, i) == operand) return true;
    return false;
}

/* Costs are counted in arithmetic operations on one element. */
enum { ACCESS_COST = 8 };
static inline double launch_cost(const scheduler *s) { return s->target->costs.launch_operations; }

/* schedule.c */
job *kiln_add_job(scheduler *s, const kiln_region *region, job initial);
int kiln_job_compare(const job *a, const job *b);
kiln_layout kiln_anchor_layout(const scheduler *s, const kiln_node *anchor, int operand);

/* anchors.c */
void kiln_find_anchors(scheduler *s);

/* in_place.c */
bool kiln_works_in_place(const scheduler *s, const kiln_node *anchor);

/* limits.c */
void kiln_limit_sizes(scheduler *s);

/* scaling.c */
typedef struct {
    const kiln_value *source, *vectors[KILN_MAX_SCALING_VECTORS];
    int vector_count;
} scaling;
bool kiln_find_scaling(const scheduler *s, const kiln_node *anchor, scaling *found);

/* placement.c */
/* A new buffer, laid out for the value's demands; `writer` must be met, and `usual` wins a tie. */
kiln_view kiln_allocate(scheduler *s, const kiln_value *value, const kiln_layout *writer,
                        const kiln_layout *usual);
void kiln_give_buffer(scheduler *s, const kiln_value *value, kiln_view *view);
kiln_view kiln_dense_storage(scheduler *s, const kiln_value *value);
