/* The graph: primitives in SSA form, in nested regions, with symbolic shapes. */
#pragma once

#include "config/range.h"
#include "graph/ops.h"
#include "graph/state.h"

typedef struct kiln_node kiln_node;
typedef struct kiln_region kiln_region;

/* One of the user's layers. */
typedef struct {
    const char *name, *type;
} kiln_source;

/* The user's layers that a node stands for, most telling first. Immutable. */
typedef struct {
    size_t count;
    const kiln_source *const *items;
} kiln_origin;

/* A constant's dense elements, outside the graph's arena so that dead ones can be dropped. */
typedef struct kiln_blob {
    const void *data; /* may be unaligned if mapped */
    size_t size;
    bool mapped;       /* part of a mapped file, whose pages may be released */
    kiln_arena *owner; /* NULL if borrowed */
} kiln_blob;

/* For after a pass over all its elements, so that a large file is never resident whole. */
void kiln_blob_release_pages(const kiln_blob *blob);

/* What hangs on a value's last bit, through the pointwise and movement nodes that follow it. */
typedef enum {
    KILN_SMOOTH,   /* only the last bits of other values */
    KILN_DELICATE, /* a pole, the edge of a domain, or a jump after steps that are inexact anyway */
    KILN_DECISIVE  /* a comparison, a rounding or a remainder */
} kiln_sensitivity;

typedef struct kiln_value {
    uint32_t id; /* below graph->value_count, for side tables */
    kiln_dtype dtype;
    kiln_shape shape;
    kiln_node *producer; /* NULL for a constant or a region's parameter */
    kiln_blob *constant;
    const char *name;             /* the user's, or NULL */
    uint32_t uses;                /* as of the last kiln_graph_prune; a region's result counts */
    kiln_sensitivity sensitivity; /* as of the last kiln_find_sensitivity */
} kiln_value;

typedef KILN_LIST(kiln_value *) kiln_values;
typedef KILN_LIST(kiln_node *) kiln_nodes;

struct kiln_node {
    uint32_t id; /* below graph->node_count */
    kiln_op op;
    kiln_attrs attrs;
    size_t in_count, out_count;
    kiln_value **in, **out;
    kiln_region *regions[2];
    kiln_origin origin;
};

struct kiln_region {
    kiln_values params, results;
    kiln_nodes nodes; /* in an order that can run */
    kiln_region *parent;
};

typedef struct {
    const char *name;
    KILN_LIST(kiln_range) ranges; /* one for each profile; none if any size may run */
    kiln_blob *fixed;             /* the value that the build assumed; each run verifies it */
    const kiln_tensor *fallback;  /* an input's default. Such inputs come after all others */
    uint32_t flags;               /* its part in a sequence */
    kiln_dim present; /* 1 or 0 if it is optional, else NULL; for an input, a bare symbol */
    kiln_dim rank;    /* of an output, if the run decides it; any axes before those have size 1 */
} kiln_port;

typedef struct {
    const char *key, *value;
} kiln_metadata;

/* Each size of an input is a constant or a bare symbol, which inputs may share. */
typedef struct kiln_graph {
    kiln_arena *arena;
    kiln_dims *dims;
    kiln_region body;
    KILN_LIST(kiln_port) inputs, outputs; /* for body.params and body.results */
    KILN_LIST(kiln_state) states;
    KILN_LIST(kiln_metadata) metadata;
    KILN_LIST(const kiln_source *) sources; /* every layer of the model, folded away or not */
    uint32_t value_count, node_count;
    int rewrite_count; /* so far, where the config limits them */
    size_t fold_limit; /* unless 0, folding makes no constant of more bytes than this */
    bool is_clone;
    bool uses_sparsity; /* passes keep the 2:4 pattern of weights, and kernels may rely on it */
    struct kiln_graph_tables *tables;
} kiln_graph;

kiln_graph *kiln_graph_create(kiln_arena *arena);

/* A copy to rewrite for one target. It borrows the original's dimensions, names and constants. */
kiln_graph *kiln_graph_clone(kiln_arena *arena, const kiln_graph *graph);

/* Removes dead nodes, frees dead constants that the graph owns, recounts uses and renumbers. */
void kiln_graph_prune(kiln_graph *graph);

void kiln_graph_verify(const kiln_graph *graph);
void kiln_graph_print(kiln_text *text, const kiln_graph *graph);
/* A node's primitive and attributes, with no names: equal text means equal behaviour. */
void kiln_attrs_print(kiln_text *text, const kiln_node *node);

kiln_origin kiln_origin_join(kiln_arena *arena, kiln_origin first, kiln_origin second);
/* Such as: node "fc1" (Gemm) */
const char *kiln_origin_describe(kiln_arena *arena, kiln_origin origin);

/* The value's producer if it is that primitive, else NULL. */
static inline kiln_node *kiln_made_by(const kiln_value *value, kiln_op op) {
    return value->producer && value->producer->op == op ? value->producer : NULL;
}

static inline bool kiln_may_round_to_fp8(const kiln_node *node) {
    return node->op == KILN_OP_PACKED_MATMUL && node->attrs.packed_matmul.rounds_input &&
           node->attrs.packed_matmul.code == KILN_FLOAT8_E4M3;
}

/* Whether the value is a constant whose elements are all one number, and that number. */
bool kiln_value_is_uniform(const kiln_value *value, double *number);
/* The largest finite magnitude among a constant's elements. */
double kiln_largest_magnitude(const kiln_value *constant);

/* The reference evaluation: the constant folder, and the oracle for every kernel. Tensors are dense
 * and on the host; `out` is allocated, with its shapes set. Not for control flow or read_sizes. */
void kiln_node_evaluate(const kiln_node *node, const int64_t *symbols, const kiln_tensor *in,
                        kiln_tensor *out);
/* The same, with working space that is left in `arena`. */
void kiln_node_evaluate_in(kiln_arena *arena, const kiln_node *node, const int64_t *symbols,
                           const kiln_tensor *in, kiln_tensor *out);

/* Runs a whole graph by the reference evaluation, allocating the outputs in `arena`. `watch`, if
 * not NULL, sees each value as it is made. */
typedef void kiln_watch_fn(void *user, const kiln_value *value, const kiln_tensor *tensor);
void kiln_graph_evaluate(kiln_arena *arena, const kiln_graph *graph, const kiln_tensor *inputs,
                         kiln_tensor *outputs, kiln_watch_fn *watch, void *user);
