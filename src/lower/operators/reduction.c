/* Reductions and running totals. */
#include "lower/operators/operators.h"

enum { L1 = KILN_COMBINE_REPLACE + 1, L2, LOG_SUM, LOG_SUM_EXP, SUM_SQUARE };

static kiln_value *combine(kiln_builder *b, kiln_combine how, kiln_value *x, uint32_t axes) {
    return axes ? kiln_reduce(b, how, x, axes) : x;
}

static kiln_value *sum(kiln_builder *b, kiln_value *x, uint32_t axes) {
    return combine(b, KILN_COMBINE_SUM, x, axes);
}

static kiln_value *log_sum_exp(kiln_builder *b, kiln_value *x, uint32_t axes) {
    kiln_value *top = combine(b, KILN_COMBINE_MAX, x, axes);
    top = select_k(b, negation(b, kiln_unary(b, KILN_IS_INF, top)), top, 0);
    kiln_value *total = sum(b, kiln_unary(b, KILN_EXP, sub(b, x, top)), axes);
    return add(b, kiln_unary(b, KILN_LOG, total), top);
}

static kiln_value *reduce(kiln_builder *b, int variant, kiln_value *x, uint32_t axes) {
    if (variant == L2 || variant == LOG_SUM || variant == LOG_SUM_EXP)
        x = kiln_dtype_is_float(x->dtype) ? widened(b, x) : kiln_cast(b, x, KILN_FLOAT64);
    if (x->dtype == KILN_BOOL) x = kiln_cast(b, x, KILN_UINT8);
    switch (variant) {
    case L1: return sum(b, kiln_unary(b, KILN_ABS, x), axes);
    case L2: return kiln_unary(b, KILN_SQRT, sum(b, mul(b, x, x), axes));
    case LOG_SUM: return kiln_unary(b, KILN_LOG, sum(b, x, axes));
    case LOG_SUM_EXP: return log_sum_exp(b, x, axes);
    case SUM_SQUARE: return sum(b, mul(b, x, x), axes);
    default: return combine(b, variant, x, axes);
    }
}

static kiln_value *keep_or_drop(kiln_call *c, kiln_value *y, uint32_t axes) {
    return kiln_int_attribute(c, "keepdims", 1) ? y : kiln_drop_axes(c->b, y, axes);
}

static kiln_value *lower_reduce(kiln_call *c) {
    kiln_value *x = kiln_input(c, 0), *list = kiln_attribute_or_input(c, "axes", 1);
    bool none = !kiln_fixed_ints(c, list).count && kiln_int_attribute(c, "noop_with_empty_axes", 0);
    uint32_t axes = none ? 0 : kiln_fixed_axes(c, list, x->shape.rank).mask;
    return keep_or_drop(c, kiln_cast(c->b, reduce(c->b, c->variant, x, axes), x->dtype), axes);
}

static kiln_value *lower_arg_reduce(kiln_call *c) {
    kiln_value *x = kiln_input(c, 0);
    int axis = kiln_axis_attribute(c, 0, x->shape.rank);
    bool last = kiln_int_attribute(c, "select_last_index", 0);
    return keep_or_drop(c, kiln_arg_reduce(c->b, x, axis, c->variant, last), 1U << axis);
}

static kiln_value *lower_cumulative(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input(c, 0);
    int axis = kiln_checked_axis(c, kiln_fixed_int(c, kiln_input(c, 1)), x->shape.rank);
    bool reverse = kiln_int_attribute(c, "reverse", 0);
    if (reverse) x = kiln_reverse(b, x, axis);
    if (kiln_int_attribute(c, "exclusive", 0))
        x = kiln_pad_axis(b, x, axis, kiln_size(b, 1), size_of(x, axis),
                          c->variant == KILN_COMBINE_PRODUCT);
    x = kiln_cumulative(b, c->variant, x, axis);
    return reverse ? kiln_reverse(b, x, axis) : x;
}

const kiln_operator kiln_reduction_operators[] = {
    {"ArgMax", lower_arg_reduce, true},
    {"ArgMin", lower_arg_reduce, false},
    {"CumProd", lower_cumulative, KILN_COMBINE_PRODUCT},
    {"CumSum", lower_cumulative, KILN_COMBINE_SUM},
    {"ReduceL1", lower_reduce, L1},
    {"ReduceL2", lower_reduce, L2},
    {"ReduceLogSum", lower_reduce, LOG_SUM},
    {"ReduceLogSumExp", lower_reduce, LOG_SUM_EXP},
    {"ReduceMax", lower_reduce, KILN_COMBINE_MAX},
    {"ReduceMean", lower_reduce, KILN_COMBINE_MEAN},
    {"ReduceMin", lower_reduce, KILN_COMBINE_MIN},
    {"ReduceProd", lower_reduce, KILN_COMBINE_PRODUCT},
    {"ReduceSum", lower_reduce, KILN_COMBINE_SUM},
    {"ReduceSumSquare", lower_reduce, SUM_SQUARE},
    {0},
};
