/* Adds nodes to a graph. Each call infers shapes, records as checks what it cannot prove, folds
 * constants and arithmetic on sizes, drops identities, and reuses an equal node, so its result may
 * be an existing value. Bad operands raise an error that names the builder's origin.
 * C leaves argument order open: make at most one node among a call's arguments. */
#pragma once

#include "graph/graph.h"

typedef struct {
    kiln_graph *graph;
    kiln_region *region;
    kiln_origin origin;
} kiln_builder;

_Noreturn void kiln_reject(const kiln_builder *b, kiln_status code, const char *format, ...)
    KILN_PRINTF(3, 4);

/* Any primitive but if and loop; its results are written to `out`. */
void kiln_add_node(kiln_builder *b, kiln_op op, const kiln_attrs *attrs, kiln_value *const *in,
                   size_t in_count, kiln_value **out);

/* Sizes */
kiln_dim kiln_size(kiln_builder *b, int64_t value);
kiln_shape kiln_shape_of_ints(kiln_builder *b, int rank, const int64_t *sizes);
kiln_dim kiln_element_count(kiln_builder *b, const kiln_value *x);
void kiln_require_equal(kiln_builder *b, kiln_dim x, kiln_dim y, const char *what);
void kiln_require_at_most(kiln_builder *b, kiln_dim x, kiln_dim y, const char *what);
/* An integer or bool tensor's elements, if they are known without running; else NULL. */
const kiln_dim *kiln_known_sizes(kiln_builder *b, const kiln_value *x);
/* The same, but reading them back at run time if need be, as late symbols from min to max. */
const kiln_dim *kiln_read_sizes(kiln_builder *b, kiln_value *x, int64_t min, int64_t max);

/* Sources */
kiln_value *kiln_parameter(kiln_builder *b, kiln_dtype dtype, const kiln_shape *shape);
kiln_value *kiln_constant(kiln_builder *b, const kiln_tensor *tensor); /* copies the data */
/* The data must outlive the graph. */
kiln_value *kiln_borrowed_constant(kiln_builder *b, const kiln_tensor *tensor, bool mapped);
kiln_value *kiln_scalar(kiln_builder *b, kiln_dtype dtype, double value);
kiln_value *kiln_sizes(kiln_builder *b, kiln_dtype dtype, const kiln_shape *shape,
                       const kiln_dim *values);
kiln_value *kiln_iota(kiln_builder *b, kiln_dtype dtype, kiln_dim count);

/* Pointwise; operands broadcast as in NumPy */
kiln_value *kiln_unary(kiln_builder *b, kiln_unary_function function, kiln_value *x);
kiln_value *kiln_binary(kiln_builder *b, kiln_binary_function function, kiln_value *x,
                        kiln_value *y);
kiln_value *kiln_binary_scalar(kiln_builder *b, kiln_binary_function function, kiln_value *x,
                               double y);
kiln_value *kiln_select(kiln_builder *b, kiln_value *condition, kiln_value *x, kiln_value *y);
kiln_value *kiln_cast(kiln_builder *b, kiln_value *x, kiln_dtype dtype);
kiln_value *kiln_bitcast(kiln_builder *b, kiln_value *x, kiln_dtype dtype);
kiln_value *kiln_quantize(kiln_builder *b, kiln_value *x, kiln_value *scale, kiln_value *zero);
kiln_value *kiln_dequantize(kiln_builder *b, kiln_value *q, kiln_value *scale, kiln_value *zero,
                            kiln_dtype dtype);

/* Movement */
kiln_value *kiln_reshape(kiln_builder *b, kiln_value *x, const kiln_shape *shape);
kiln_value *kiln_unsqueeze(kiln_builder *b, kiln_value *x, int axis);
kiln_value *kiln_squeeze(kiln_builder *b, kiln_value *x, int axis);
kiln_value *kiln_transpose(kiln_builder *b, kiln_value *x, const int *from);
kiln_value *kiln_swap_axes(kiln_builder *b, kiln_value *x, int first, int second);
/* Adds leading axes as needed. */
kiln_value *kiln_broadcast(kiln_builder *b, kiln_value *x, const kiln_shape *shape);
/* The shape that two shapes broadcast to. */
kiln_shape kiln_broadcast_shapes(kiln_builder *b, const kiln_shape *x, const kiln_shape *y);
kiln_value *kiln_slice(kiln_builder *b, kiln_value *x, int axis, kiln_dim start, kiln_dim count,
                       int64_t step);
kiln_value *kiln_pad(kiln_builder *b, kiln_value *x, const kiln_dim *before, const kiln_dim *after,
                     kiln_value *fill);
kiln_value *kiln_concat(kiln_builder *b, kiln_value *const *parts, size_t count, int axis);
kiln_value *kiln_gather(kiln_builder *b, kiln_value *x, kiln_value *indices, int axis);

/* The commonest of the rest; others go through kiln_add_node */
kiln_value *kiln_reduce(kiln_builder *b, kiln_combine combine, kiln_value *x, uint32_t axes);
kiln_value *kiln_matmul(kiln_builder *b, kiln_value *x, kiln_value *y); /* as NumPy's */
/* These two also take one spatial axis. */
kiln_value *kiln_conv(kiln_builder *b, kiln_value *x, kiln_value *w, const kiln_conv_attrs *attrs);
kiln_value *kiln_pool(kiln_builder *b, kiln_value *x, const kiln_pool_attrs *attrs);
kiln_value *kiln_softmax(kiln_builder *b, kiln_value *x, int axis, bool log);
kiln_value *kiln_norm(kiln_builder *b, kiln_value *x, uint32_t axes, double epsilon, bool centered);

/* Control flow. Fill a region through a copy of the builder that points to it, then close it with
 * kiln_if or kiln_loop, which write the node's results to `out`. */
kiln_region *kiln_region_create(kiln_builder *b);
void kiln_if(kiln_builder *b, kiln_value *condition, kiln_region *then_region,
             kiln_region *else_region, kiln_value **out);
void kiln_loop(kiln_builder *b, const kiln_control_attrs *attrs, kiln_value *condition,
               kiln_value *const *carried, kiln_region *body, kiln_value **out);

/* Rebuilds every region in order, then prunes; returns how many nodes `rule` replaced. The rule
 * sees each old node with `in`, its operands as already rebuilt, and a builder with its origin. It
 * fills `out` and returns true, or returns false to have the node added again over `in`.
 * Until the prune, a rebuilt or replacing value has the name and `uses` of the old one. */
typedef bool kiln_rule_fn(void *user, kiln_builder *b, const kiln_node *node, kiln_value *const *in,
                          kiln_value **out);
size_t kiln_graph_rewrite(kiln_graph *graph, kiln_rule_fn *rule, void *user);
