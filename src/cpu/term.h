/* Terms: what a value is at each of its positions, as pointwise functions of strided loads. A
 * movement node is pushed down into the loads' strides, and a gather into their index lookups. What
 * cannot be pushed down is first stored to workspace, by launches of its own. */
#pragma once

#include "cpu/family.h"

enum { KILN_MOST_LOOKUPS = 3 };

/* Adds `stride` times an INT64 index, counted from the end if negative and clamped to the size. */
typedef struct {
    kiln_view indices;
    kiln_dim size, stride;
} kiln_lookup;

typedef struct kiln_term {
    enum {
        KILN_TERM_LOAD,
        KILN_TERM_IOTA, /* INT64: the offset that `view`, which has no memory, gives each position
                         */
        KILN_TERM_NUMBER,
        KILN_TERM_SOURCE, /* what an anchor's kernel hands to its epilogue */
        KILN_TERM_CAST,
        KILN_TERM_NODE,
        KILN_TERM_FUSED /* `function`, for several nodes */
    } kind;
    kiln_dtype dtype;
    int weight; /* roughly, how many terms it is made of */
    int argument_count;
    const struct kiln_term *arguments[KILN_MOST_OPERANDS];
    const kiln_node *node;
    kiln_block_fn *function;
    kiln_block_constants constants;
    char number[8];
    /* If not NULL, the strides within are over this shape, which splits axes of the value's. */
    const kiln_shape *fine;
    kiln_view view; /* resident, with stride 0 on each axis of size 1 */
    int lookup_count;
    kiln_lookup lookups[KILN_MOST_LOOKUPS];
} kiln_term;

const kiln_term *kiln_term_load(kiln_cpu_maker *m, const kiln_shape *shape, kiln_view view,
                                kiln_dtype dtype);
const kiln_term *kiln_term_number(kiln_cpu_maker *m, kiln_dtype dtype, double value);
const kiln_term *kiln_term_source(kiln_cpu_maker *m, kiln_dtype dtype);
const kiln_term *kiln_term_cast(kiln_cpu_maker *m, const kiln_term *x, kiln_dtype dtype);
const kiln_term *kiln_term_binary(kiln_cpu_maker *m, kiln_binary_function function,
                                  const kiln_term *a, const kiln_term *b);

/* Of an input of the group, or of a value that its pointwise and movement nodes compute. */
const kiln_term *kiln_term_of(kiln_cpu_maker *m, const kiln_value *value);
/* Says what an anchor's result is. */
void kiln_term_define(kiln_cpu_maker *m, const kiln_value *value, const kiln_term *term);

/* Adds a launch that stores a value, converted to `dtype`. It walks the value's own sizes, which a
 * check may be all that ties to those of the destination. */
void kiln_term_store_value(kiln_cpu_maker *m, const kiln_value *value, kiln_view to,
                           kiln_dtype dtype);
/* The same for a term with no finer shape. */
void kiln_term_store(kiln_cpu_maker *m, const kiln_shape *shape, const kiln_term *term,
                     kiln_view to, kiln_dtype dtype);
/* Stores `term`, of shape `inner`, at `before` within `outer`, and `fill` around it. */
void kiln_term_store_padded(kiln_cpu_maker *m, const kiln_shape *inner, const kiln_term *term,
                            const kiln_dim *before, const kiln_shape *outer, const kiln_term *fill,
                            kiln_view to);
/* Adds the launches for those of the group's outputs that are not yet stored. */
void kiln_term_store_outputs(kiln_cpu_maker *m);

/* The value in memory as `dtype`, with the last `dense_axes` axes of `order` (NULL for row-major)
 * contiguous: where it lies already if that will do, else copied to workspace. */
kiln_view kiln_term_resident(kiln_cpu_maker *m, const kiln_value *value, kiln_dtype dtype,
                             const int *order, int dense_axes);
/* Memory laid out in that way for an anchor to write a result to: its output if that will do.
 * kiln_term_store_outputs then does whatever remains. */
kiln_view kiln_term_destination(kiln_cpu_maker *m, const kiln_value *value, kiln_dtype dtype,
                                const int *order, int dense_axes);
