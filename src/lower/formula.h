/* Shorthand over graph/build.h, so that a lowering reads like its formula. A name that ends in _k
 * takes a number as its second operand. */
#pragma once

#include "base/dtype.h"
#include "graph/build.h"

#include <math.h>

#define KILN_SHORTHAND(name, function)                                                             \
    static inline kiln_value *name(kiln_builder *b, kiln_value *x, kiln_value *y) {                \
        return kiln_binary(b, function, x, y);                                                     \
    }                                                                                              \
    static inline kiln_value *name##_k(kiln_builder *b, kiln_value *x, double k) {                 \
        return kiln_binary_scalar(b, function, x, k);                                              \
    }
KILN_SHORTHAND(add, KILN_ADD)
KILN_SHORTHAND(sub, KILN_SUB)
KILN_SHORTHAND(mul, KILN_MUL)
KILN_SHORTHAND(divide, KILN_DIV)
KILN_SHORTHAND(modulo, KILN_MOD)
KILN_SHORTHAND(power, KILN_POW)
KILN_SHORTHAND(minimum, KILN_MIN)
KILN_SHORTHAND(maximum, KILN_MAX)
KILN_SHORTHAND(equal, KILN_EQUAL)
KILN_SHORTHAND(less, KILN_LESS)
KILN_SHORTHAND(at_most, KILN_LESS_EQUAL)
KILN_SHORTHAND(both, KILN_AND)

/* SHAPE(n, c, h) is a pointer to a shape of those dimensions. */
#define SHAPE(...) (&(kiln_shape){(int)KILN_COUNT(((kiln_dim[]){__VA_ARGS__})), {__VA_ARGS__}})
#define ORDER(...) ((const int[KILN_MAX_RANK]){__VA_ARGS__})

/* A negative axis counts from the end. */
static inline kiln_dim size_of(const kiln_value *x, int axis) {
    return x->shape.dim[axis < 0 ? axis + x->shape.rank : axis];
}

static inline kiln_dim size_between(kiln_builder *b, const kiln_value *x, int first, int end) {
    return kiln_shape_product(b->graph->dims, &x->shape, first, end);
}

/* The mask of axes first..end-1. */
static inline uint32_t axes_between(int first, int end) { return (1U << end) - (1U << first); }

/* `condition` is 1 or 0. */
static inline kiln_dim choose_size(kiln_dim condition, kiln_dim if_true, kiln_dim if_false) {
    if (kiln_dim_is_constant(condition)) return kiln_dim_is(condition, 0) ? if_false : if_true;
    return kiln_dim_add(if_false, kiln_dim_mul(condition, kiln_dim_sub(if_true, if_false)));
}

static inline kiln_value *as_scalar(kiln_builder *b, kiln_value *x) {
    return kiln_reshape(b, x, &(kiln_shape){0});
}

static inline kiln_value *flatten(kiln_builder *b, kiln_value *x) {
    return kiln_reshape(b, x, SHAPE(kiln_element_count(b, x)));
}

static inline kiln_value *filled(kiln_builder *b, kiln_dtype dtype, const kiln_shape *shape,
                                 double k) {
    return kiln_broadcast(b, kiln_scalar(b, dtype, k), shape);
}

static inline kiln_value *select_k(kiln_builder *b, kiln_value *condition, kiln_value *x,
                                   double k) {
    return kiln_select(b, condition, x, kiln_scalar(b, x->dtype, k));
}

static inline kiln_value *clamp_k(kiln_builder *b, kiln_value *x, double low, double high) {
    return minimum_k(b, maximum_k(b, x, low), high);
}

static inline kiln_value *scale_k(kiln_builder *b, kiln_value *x, double k) {
    return k == 1 ? x : mul_k(b, x, k);
}

static inline kiln_value *one_minus(kiln_builder *b, kiln_value *x) {
    return sub(b, kiln_scalar(b, x->dtype, 1), x);
}

static inline kiln_value *reciprocal(kiln_builder *b, kiln_value *x) {
    return divide(b, kiln_scalar(b, x->dtype, 1), x);
}

static inline kiln_value *negation(kiln_builder *b, kiln_value *x) {
    return kiln_unary(b, KILN_NOT, x);
}

/* The float type in which a formula over `dtype` keeps its intermediate results. */
static inline kiln_dtype working_type(kiln_dtype dtype) {
    return dtype == KILN_FLOAT64 ? KILN_FLOAT64 : KILN_FLOAT32;
}

static inline kiln_value *widened(kiln_builder *b, kiln_value *x) {
    return kiln_cast(b, x, working_type(x->dtype));
}

static inline kiln_value *slice_k(kiln_builder *b, kiln_value *x, int axis, int64_t start,
                                  int64_t count) {
    return kiln_slice(b, x, axis, kiln_size(b, start), kiln_size(b, count), 1);
}

/* x[index] on one axis, which goes. */
static inline kiln_value *pick(kiln_builder *b, kiln_value *x, int axis, int64_t index) {
    return kiln_squeeze(b, slice_k(b, x, axis, index, 1), axis);
}

kiln_value *kiln_list(kiln_builder *b, kiln_dtype dtype, const void *elements, size_t count);
kiln_value *kiln_size_value(kiln_builder *b, kiln_dtype dtype, kiln_dim size);
/* x (function) size */
kiln_value *kiln_with_size(kiln_builder *b, kiln_binary_function function, kiln_value *x,
                           kiln_dim size);
/* A primitive that has one result. */
kiln_value *kiln_apply(kiln_builder *b, kiln_op op, const kiln_attrs *attrs, kiln_value *const *in,
                       size_t count);

/* The elements of `x` along one axis of a tensor whose other sizes are 1. */
kiln_value *kiln_along(kiln_builder *b, kiln_value *x, int axis, int rank);
kiln_value *kiln_iota_along(kiln_builder *b, kiln_dtype dtype, kiln_dim count, int axis, int rank);
/* Whether 0 <= x <= size - 1. */
kiln_value *kiln_is_inside(kiln_builder *b, kiln_value *x, kiln_dim size);
kiln_value *kiln_clamp_inside(kiln_builder *b, kiln_value *x, kiln_dim size);

kiln_value *kiln_move_axis(kiln_builder *b, kiln_value *x, int from, int to);
kiln_value *kiln_drop_axes(kiln_builder *b, kiln_value *x, uint32_t axes);
kiln_value *kiln_reverse(kiln_builder *b, kiln_value *x, int axis);
kiln_value *kiln_join(kiln_builder *b, kiln_value *first, kiln_value *second, int axis);
/* Pads one axis to `size`, or crops it. */
kiln_value *kiln_pad_axis(kiln_builder *b, kiln_value *x, int axis, kiln_dim before, kiln_dim size,
                          double fill);

kiln_value *kiln_arg_reduce(kiln_builder *b, kiln_value *x, int axis, bool largest, bool last);
kiln_value *kiln_cumulative(kiln_builder *b, kiln_combine combine, kiln_value *x, int axis);
/* x[R,S], indices[U], updates[U,S] */
/* For indices and divisors that the model's data gives. Returns `x`, perhaps as int64, having made
 * sure that the build or the run fails if an element breaks the rule. */
kiln_value *kiln_validated(kiln_builder *b, kiln_validity rule, kiln_value *x, kiln_dim bound);
/* A gather whose indices are validated. */
kiln_value *kiln_look_up(kiln_builder *b, kiln_value *x, kiln_value *indices, int axis);
kiln_value *kiln_scatter_rows(kiln_builder *b, kiln_combine combine, kiln_value *x,
                              kiln_value *indices, kiln_value *updates);
