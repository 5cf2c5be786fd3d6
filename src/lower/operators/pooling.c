/* Pooling. */
#include "lower/operators/operators.h"

static kiln_pool_attrs pool_of(kiln_call *c, const kiln_value *x, kiln_combine combine) {
    kiln_ints kernel = kiln_ints_attribute(c, "kernel_shape");
    if ((int64_t)kernel.count != x->shape.rank - 2)
        kiln_invalid(c, "kernel_shape has %zu sizes for an input of %d axes", kernel.count,
                     x->shape.rank);
    kiln_padded_window padded = kiln_window_of(c, x->shape.dim + 2, kernel);
    kiln_pool_attrs pool = {padded.window, combine};
    bool counts_pads = kiln_int_attribute(c, "count_include_pad", 0);
    for (int i = 0; i < pool.window.rank; i++) {
        pool.counted_before[i] = counts_pads ? pool.window.pad[i] : kiln_size(c->b, 0);
        pool.counted_after[i] = counts_pads ? padded.pad_after[i] : kiln_size(c->b, 0);
    }
    return pool;
}

kiln_value *kiln_average_pool(kiln_call *c, kiln_value *x) {
    kiln_pool_attrs pool = pool_of(c, x, KILN_COMBINE_MEAN);
    return kiln_pool(c->b, x, &pool);
}

static kiln_value *lower_average_pool(kiln_call *c) {
    return kiln_average_pool(c, kiln_input(c, 0));
}

/* For each flat position of a row-major image, its position in column-major order. */
static kiln_value *column_major_positions(kiln_builder *b, const kiln_value *x) {
    kiln_shape reversed = {x->shape.rank - 2};
    int order[KILN_MAX_RANK] = {0};
    for (int i = 0; i < reversed.rank; i++) {
        reversed.dim[i] = size_of(x, -1 - i);
        order[i] = reversed.rank - 1 - i;
    }
    kiln_value *positions = kiln_iota(b, KILN_INT64, size_between(b, x, 2, x->shape.rank));
    return flatten(b, kiln_transpose(b, kiln_reshape(b, positions, &reversed), order));
}

static kiln_value *positions_of_maxima(kiln_call *c, kiln_value *x, const kiln_window *window) {
    kiln_builder *b = c->b;
    kiln_dim planes = size_between(b, x, 0, 2), area = size_between(b, x, 2, x->shape.rank);
    kiln_value *positions = kiln_window_positions(b, window, x->shape.dim + 2);
    kiln_value *inside = kiln_with_size(b, KILN_LESS, positions, area);
    kiln_value *taps =
        kiln_gather(b, kiln_reshape(b, widened(b, x), SHAPE(planes, area)), positions, 1);
    kiln_value *best = kiln_arg_reduce(b, select_k(b, inside, taps, -INFINITY), 2, true, false);
    best = kiln_take_along(b, kiln_broadcast(b, positions, &taps->shape), best, 2);
    if (kiln_int_attribute(c, "storage_order", 0))
        best = kiln_gather(b, column_major_positions(b, x), best, 0);
    return add(b, best,
               kiln_with_size(b, KILN_MUL, kiln_iota_along(b, KILN_INT64, planes, 0, 3), area));
}

static kiln_value *lower_max_pool(kiln_call *c) {
    kiln_value *x = kiln_input(c, 0);
    kiln_pool_attrs pool = pool_of(c, x, KILN_COMBINE_MAX);
    kiln_value *y = kiln_pool(c->b, x, &pool);
    if (kiln_output_is_wanted(c, 1))
        c->out[1].tensor = kiln_reshape(c->b, positions_of_maxima(c, x, &pool.window), &y->shape);
    return y;
}

static kiln_value *lower_max_unpool(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input(c, 0), *wanted = kiln_optional_input(c, 2);
    kiln_padded_window padded = kiln_window_attributes(c, kiln_ints_attribute(c, "kernel_shape"));
    const kiln_window *window = &padded.window;
    kiln_shape shape = kiln_input_of_rank(c, 0, window->rank + 2, window->rank + 2)->shape;
    for (int i = 0; i < window->rank; i++) {
        kiln_dim full =
            kiln_dim_plus(kiln_dim_times(kiln_dim_plus(size_of(x, 2 + i), -1), window->stride[i]),
                          window->size[i]);
        shape.dim[2 + i] = kiln_dim_sub(full, kiln_dim_add(window->pad[i], padded.pad_after[i]));
    }
    /* MaxPool numbered the positions in its own input, which output_shape describes. */
    if (wanted) shape = kiln_shape_in(c, wanted, 0);
    if (shape.rank != x->shape.rank)
        kiln_invalid(c, "output_shape must have %d sizes", x->shape.rank);
    kiln_value *zeros = kiln_unsqueeze(b, flatten(b, filled(b, x->dtype, &shape, 0)), 1);
    kiln_value *positions =
        kiln_validated(b, KILN_VALID_POSITION, flatten(b, kiln_input(c, 1)), size_of(zeros, 0));
    kiln_value *y = kiln_scatter_rows(b, KILN_COMBINE_REPLACE, zeros, positions,
                                      kiln_unsqueeze(b, flatten(b, x), 1));
    return kiln_reshape(b, y, &shape);
}

static kiln_value *pool_globally(kiln_call *c, kiln_value *x, kiln_combine combine) {
    int rank = kiln_input_of_rank(c, 0, 2, KILN_MAX_RANK)->shape.rank;
    return rank > 2 ? kiln_reduce(c->b, combine, x, axes_between(2, rank)) : x;
}

static kiln_value *lower_global_pool(kiln_call *c) {
    return pool_globally(c, kiln_input(c, 0), c->variant);
}

static kiln_value *lower_lp_pool(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input(c, 0);
    double p = kiln_float_attribute(c, "p", 2);
    kiln_value *powers = power_k(b, kiln_unary(b, KILN_ABS, widened(b, x)), p);
    kiln_pool_attrs pool = c->variant ? (kiln_pool_attrs){0} : pool_of(c, x, KILN_COMBINE_SUM);
    kiln_value *sums =
        c->variant ? pool_globally(c, powers, KILN_COMBINE_SUM) : kiln_pool(b, powers, &pool);
    return kiln_cast(b, power_k(b, sums, 1 / p), x->dtype);
}

const kiln_operator kiln_pooling_operators[] = {
    {"AveragePool", lower_average_pool},
    {"GlobalAveragePool", lower_global_pool, KILN_COMBINE_MEAN},
    {"GlobalLpPool", lower_lp_pool, true},
    {"GlobalMaxPool", lower_global_pool, KILN_COMBINE_MAX},
    {"LpPool", lower_lp_pool, false},
    {"MaxPool", lower_max_pool},
    {"MaxUnpool", lower_max_unpool},
    {0},
};
