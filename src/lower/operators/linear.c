/* Matrix products and determinants. */
#include "lower/operators/operators.h"

static kiln_value *lower_matmul(kiln_call *c) {
    return kiln_matmul(c->b, kiln_input(c, 0), kiln_input(c, 1));
}

kiln_value *kiln_gemm(kiln_call *c, kiln_value *x, kiln_value *y, kiln_value *bias) {
    kiln_builder *b = c->b;
    if (c->opset < 7 && x->shape.rank > 2) /* as Caffe2 did */
        x = kiln_reshape(b, x, SHAPE(size_of(x, 0), size_between(b, x, 1, x->shape.rank)));
    int rank = x->shape.rank;
    if ((c->opset < 29 ? rank != 2 : !rank) || y->shape.rank != 2)
        kiln_invalid(c, "its operands must be matrices, but have %d and %d axes", rank,
                     y->shape.rank);
    if (rank > 1 && kiln_int_attribute(c, "transA", 0))
        x = kiln_swap_axes(b, x, rank - 2, rank - 1);
    kiln_shape shape = x->shape;
    x = kiln_reshape(b, x, SHAPE(size_between(b, x, 0, rank - 1), size_of(x, -1)));
    if (kiln_int_attribute(c, "transB", 0)) y = kiln_swap_axes(b, y, 0, 1);
    shape.dim[rank - 1] = size_of(y, 1);
    kiln_value *product = scale_k(b, kiln_reshape(b, kiln_matmul(b, x, y), &shape),
                                  kiln_float_attribute(c, "alpha", 1));
    double beta = kiln_float_attribute(c, "beta", 1);
    return bias && beta != 0 ? add(b, product, scale_k(b, bias, beta)) : product;
}

static kiln_value *lower_gemm(kiln_call *c) {
    return kiln_gemm(c, kiln_input(c, 0), kiln_input(c, 1), kiln_optional_input(c, 2));
}

enum { MATRICES, UNUSED_ROWS, PRODUCT, ELIMINATION_VALUES };

/* One column of Gaussian elimination. Rows are not swapped: the pivot's row cancels itself, and the
 * sign flips for each unused row above it. */
static kiln_value *eliminate(void *user, kiln_builder *b, kiln_value *index,
                             kiln_value *const *carried, kiln_value **next) {
    (void)user;
    kiln_value *a = carried[MATRICES], *unused = carried[UNUSED_ROWS];
    kiln_value *column = kiln_unsqueeze(b, kiln_gather(b, a, index, 2), 2);
    kiln_value *best = kiln_arg_reduce(b, kiln_unary(b, KILN_ABS, column), 1, true, false);
    kiln_value *rows = kiln_iota_along(b, KILN_INT64, size_of(a, 1), 1, 3),
               *chosen = equal(b, rows, best);
    kiln_value *pivot_row = kiln_reduce(b, KILN_COMBINE_SUM, select_k(b, chosen, a, 0), 1U << 1);
    kiln_value *pivot = kiln_reduce(b, KILN_COMBINE_SUM, select_k(b, chosen, column, 0), 1U << 1);
    kiln_value *passed =
        kiln_reduce(b, KILN_COMBINE_SUM, select_k(b, less(b, rows, best), unused, 0), 1U << 1);
    kiln_value *sign = one_minus(b, mul_k(b, modulo_k(b, passed, 2), 2));
    kiln_value *divisor = select_k(b, negation(b, equal_k(b, pivot, 0)), pivot, 1);
    kiln_value *others = negation(b, chosen);
    next[MATRICES] =
        select_k(b, others, sub(b, a, mul(b, divide(b, column, divisor), pivot_row)), 0);
    next[UNUSED_ROWS] = select_k(b, others, unused, 0);
    next[PRODUCT] = mul(b, carried[PRODUCT], mul(b, pivot, sign));
    return NULL;
}

static kiln_value *lower_det(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 2, KILN_MAX_RANK), *initial[ELIMINATION_VALUES];
    kiln_shape batch = x->shape;
    batch.rank -= 2;
    kiln_dim count = size_between(b, x, 0, batch.rank), n = size_of(x, -1), one = kiln_size(b, 1);
    kiln_require_equal(b, size_of(x, -2), n, "the matrices must be square");
    initial[MATRICES] = kiln_reshape(b, kiln_cast(b, x, KILN_FLOAT64), SHAPE(count, n, n));
    initial[UNUSED_ROWS] = filled(b, KILN_FLOAT64, SHAPE(count, n, one), 1);
    initial[PRODUCT] = filled(b, KILN_FLOAT64, SHAPE(count, one, one), 1);
    kiln_loop_body body = {eliminate, .trip_limit = n, .carried_count = ELIMINATION_VALUES};
    return kiln_cast(b, kiln_reshape(b, kiln_repeat(c, &body, initial)[PRODUCT], &batch), x->dtype);
}

const kiln_operator kiln_linear_operators[] = {
    {"Det", lower_det},
    {"Gemm", lower_gemm},
    {"MatMul", lower_matmul},
    {0},
};
