/* Questions that rules ask of values, and the small constructions that they share. */
#pragma once

#include "graph/build.h"

static inline bool kiln_is_sole(const kiln_value *value) { return value->uses <= 1; }

static inline bool kiln_same_shape(const kiln_value *x, const kiln_value *y) {
    return kiln_shape_equal(&x->shape, &y->shape);
}

/* The value's producer if it is that primitive and nothing else reads the value. */
static inline kiln_node *kiln_solely_made_by(const kiln_value *value, kiln_op op) {
    return kiln_is_sole(value) ? kiln_made_by(value, op) : NULL;
}

/* With packed weights or not. */
static inline bool kiln_is_matmul(const kiln_node *node) {
    return node->op == KILN_OP_MATMUL || node->op == KILN_OP_PACKED_MATMUL;
}

/* Whether a window of one position leaves the axis as it is. */
static inline bool kiln_window_passes_through(const kiln_window *window, int i, kiln_dim size) {
    return window->size[i] == 1 && window->stride[i] == 1 && kiln_dim_is(window->pad[i], 0) &&
           window->out[i] == size;
}

/* A matmul by one constant matrix of floats, of rows that fill tiles. A language model's may be
 * one. */
bool kiln_is_dense_layer(const kiln_node *node);

/* The value's producer if it applies that function, else NULL. */
const kiln_node *kiln_made_by_unary(const kiln_value *value, kiln_unary_function function);
const kiln_node *kiln_made_by_binary(const kiln_value *value, kiln_binary_function function);

/* FP16, BF16, FP32 or FP64. */
bool kiln_is_real(kiln_dtype dtype);
bool kiln_is_number(const kiln_value *value, double number);
/* Equal, as far as exporters and the type's rounding preserve a constant. */
bool kiln_is_near(kiln_dtype dtype, double x, double y);
int64_t kiln_usual_count(const kiln_shape *shape);

/* What a float's formula proves about it, NaN aside. */
typedef enum { KILN_ANY_SIGN, KILN_NOT_NEGATIVE, KILN_POSITIVE } kiln_sign;
kiln_sign kiln_sign_of(const kiln_value *value);

/* A constant so large that adding it rounds off much of an ordinary number. */
bool kiln_is_large_shift(const kiln_value *value);
/* The sum of two constant shifts, if adding it gives what adding them in turn does but for the last
 * bits: neither is large, and they do not cancel. Else NULL. */
kiln_value *kiln_joined_shifts(kiln_builder *b, kiln_value *first, kiln_value *second);

/* For `x op number` of x's shape, in either order if op commutes: x, with `number` set. */
kiln_value *kiln_beside_number(const kiln_node *binary, double *number);
/* Looks through one multiplication or division by a number, and multiplies `factor` by it.
 * NULL if the value is neither. */
kiln_value *kiln_unscaled(const kiln_value *value, double *factor);
/* x times a number, which is dropped if it is 1 but for rounding. */
kiln_value *kiln_scaled(kiln_builder *b, kiln_value *x, double factor);

/* The convolution, matmul, norm or reduction whose kernel could compute the value in its epilogue,
 * or could if the reshapes and transposes between them were moved. NULL if there is none. */
const kiln_node *kiln_anchor_of(const kiln_value *value, bool across_views);
/* The same for a pointwise node, however many read its result. Any other node, or NULL, is its own.
 */
const kiln_node *kiln_anchor_before(const kiln_node *node);

/* Cuts two shapes of one size into as many runs of axes with equal products as possible.
 * Run i is axes from[i]..from[i+1]-1 of one and to[i]..to[i+1]-1 of the other. */
typedef struct {
    int count;
    int from[2 * KILN_MAX_RANK + 1], to[2 * KILN_MAX_RANK + 1];
} kiln_axis_runs;
bool kiln_pair_axes(kiln_builder *b, const kiln_shape *from, const kiln_shape *to,
                    kiln_axis_runs *runs);

/* For x that broadcasts to `from`: what broadcasts to `to`, a reshape of `from`, in the same way.
 * NULL if x would have to grow past `limit` elements to fit. */
kiln_value *kiln_reshape_operand(kiln_builder *b, kiln_value *x, const kiln_shape *from,
                                 const kiln_shape *to, int64_t limit);

/* The smallest value at hand that broadcasts to x: a broadcast's source, or part of a constant. */
kiln_value *kiln_unbroadcast(kiln_builder *b, kiln_value *x);

kiln_value *kiln_moments(kiln_builder *b, kiln_value *x, uint32_t axes);
/* What the norm subtracts, or NULL if it is not centred, and what it then multiplies by. */
void kiln_statistics(kiln_builder *b, const kiln_node *norm, kiln_value *moments, kiln_dtype dtype,
                     kiln_value **mean, kiln_value **scale);
