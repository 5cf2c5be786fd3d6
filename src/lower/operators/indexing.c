/* Gathers and scatters, through indices into the flattened tensor. */
#include "lower/operators/operators.h"

static kiln_value *from_the_start(kiln_builder *b, kiln_value *index, kiln_dim size) {
    index = kiln_cast(b, index, KILN_INT64);
    kiln_value *from_end = kiln_with_size(b, KILN_ADD, index, size);
    return kiln_select(b, less_k(b, index, 0), from_end, index);
}

/* flat * size + index, where a NULL `flat` is 0. */
static kiln_value *descend(kiln_builder *b, kiln_value *flat, kiln_dim size, kiln_value *index) {
    return flat ? add(b, kiln_with_size(b, KILN_MUL, flat, size), index) : index;
}

static kiln_value *valid_indices(kiln_builder *b, kiln_value *indices, const kiln_value *x,
                                 int axis) {
    return kiln_validated(b, KILN_VALID_INDEX, indices, size_of(x, axis));
}

static kiln_value *lower_gather(kiln_call *c) {
    kiln_value *x = kiln_input(c, 0);
    return kiln_look_up(c->b, x, kiln_input(c, 1), kiln_axis_attribute(c, 0, x->shape.rank));
}

static kiln_value *element_positions(kiln_builder *b, const kiln_value *x, kiln_value *indices,
                                     int axis) {
    kiln_value *flat = NULL;
    for (int i = 0; i < x->shape.rank; i++) {
        kiln_value *index =
            i == axis ? from_the_start(b, indices, size_of(x, i))
                      : kiln_iota_along(b, KILN_INT64, size_of(indices, i), i, x->shape.rank);
        if (i != axis)
            kiln_require_at_most(b, size_of(indices, i), size_of(x, i),
                                 "the indices must not be larger than the data");
        flat = descend(b, flat, size_of(x, i), index);
    }
    return flat;
}

kiln_value *kiln_take_along(kiln_builder *b, kiln_value *x, kiln_value *indices, int axis) {
    kiln_value *positions = element_positions(b, x, indices, axis);
    return kiln_gather(b, flatten(b, x), positions, 0);
}

static kiln_value *lower_gather_elements(kiln_call *c) {
    kiln_value *x = kiln_input(c, 0);
    int rank = x->shape.rank, axis = kiln_axis_attribute(c, 0, rank);
    kiln_value *indices = valid_indices(c->b, kiln_input_of_rank(c, 1, rank, rank), x, axis);
    return kiln_take_along(c->b, x, indices, axis);
}

/* The rows that `indices` names, in `x` with its first `*depth` axes flattened. */
static kiln_value *row_positions(kiln_call *c, const kiln_value *x, kiln_value *indices,
                                 int batch_axes, int *depth) {
    kiln_builder *b = c->b;
    int last = indices->shape.rank - 1;
    int64_t length = kiln_fixed_size(c, size_of(indices, last), "the last size of the indices");
    if (length < 1 || batch_axes + length > x->shape.rank)
        kiln_invalid(c, "the indices name %lld axes, which the data lacks", (long long)length);
    *depth = batch_axes + (int)length;
    kiln_value *flat = NULL;
    for (int axis = 0; axis < *depth; axis++) {
        kiln_dim size = size_of(x, axis);
        kiln_value *index =
            axis < batch_axes
                ? kiln_iota_along(b, KILN_INT64, size, axis, last)
                : from_the_start(
                      b, valid_indices(b, pick(b, indices, last, axis - batch_axes), x, axis),
                      size);
        flat = descend(b, flat, size, index);
    }
    return flat;
}

static kiln_value *lower_gather_nd(kiln_call *c) {
    kiln_value *x = kiln_input(c, 0), *indices = kiln_input_of_rank(c, 1, 1, KILN_MAX_RANK);
    int depth, batch_axes = kiln_checked_axis(c, kiln_int_attribute(c, "batch_dims", 0),
                                              indices->shape.rank);
    kiln_value *positions = row_positions(c, x, indices, batch_axes, &depth);
    kiln_shape rows = {1, {size_between(c->b, x, 0, depth)}};
    for (int axis = depth; axis < x->shape.rank; axis++) rows.dim[rows.rank++] = size_of(x, axis);
    return kiln_gather(c->b, kiln_reshape(c->b, x, &rows), positions, 0);
}

/* `positions` count rows of `x` with its first `depth` axes flattened. */
static kiln_value *scatter(kiln_builder *b, kiln_combine combine, kiln_value *x, int depth,
                           kiln_value *positions, kiln_value *updates) {
    kiln_dim width = size_between(b, x, depth, x->shape.rank);
    kiln_value *rows = kiln_reshape(b, x, SHAPE(size_between(b, x, 0, depth), width));
    positions = flatten(b, positions);
    updates = kiln_reshape(b, updates, SHAPE(size_of(positions, 0), width));
    return kiln_reshape(b, kiln_scatter_rows(b, combine, rows, positions, updates), &x->shape);
}

/* Of each element and its updates. An integer mean is rounded down. */
static kiln_value *scatter_mean(kiln_builder *b, kiln_value *x, int depth, kiln_value *positions,
                                kiln_value *updates) {
    bool is_float = kiln_dtype_is_float(x->dtype);
    kiln_dtype wide = is_float                  ? working_type(x->dtype)
                      : x->dtype == KILN_UINT64 ? KILN_UINT64
                                                : KILN_INT64;
    kiln_value *sum = scatter(b, KILN_COMBINE_SUM, kiln_cast(b, x, wide), depth, positions,
                              kiln_cast(b, updates, wide));
    kiln_value *count = scatter(b, KILN_COMBINE_SUM, filled(b, wide, &x->shape, 1), depth,
                                positions, filled(b, wide, &updates->shape, 1));
    if (!is_float) sum = sub(b, sum, modulo(b, sum, count));
    return kiln_cast(b, divide(b, sum, count), x->dtype);
}

static kiln_value *scatter_updates(kiln_call *c, int depth, kiln_value *positions) {
    static const kiln_combine combines[] = {KILN_COMBINE_REPLACE, KILN_COMBINE_SUM,
                                            KILN_COMBINE_PRODUCT, KILN_COMBINE_MIN,
                                            KILN_COMBINE_MAX};
    size_t reduction = (size_t)kiln_choice_attribute(c, "reduction", "none|add|mul|min|max|mean");
    kiln_value *x = kiln_input(c, 0), *updates = kiln_input(c, 2);
    return reduction < KILN_COUNT(combines)
               ? scatter(c->b, combines[reduction], x, depth, positions, updates)
               : scatter_mean(c->b, x, depth, positions, updates);
}

static kiln_value *lower_scatter_elements(kiln_call *c) {
    kiln_value *x = kiln_input(c, 0);
    int rank = x->shape.rank, axis = kiln_axis_attribute(c, 0, rank);
    kiln_value *indices = valid_indices(c->b, kiln_input_of_rank(c, 1, rank, rank), x, axis);
    kiln_value *positions = element_positions(c->b, x, indices, axis);
    return scatter_updates(c, rank, positions);
}

static kiln_value *lower_scatter_nd(kiln_call *c) {
    kiln_value *x = kiln_input(c, 0);
    int depth;
    kiln_value *positions =
        row_positions(c, x, kiln_input_of_rank(c, 1, 1, KILN_MAX_RANK), 0, &depth);
    return scatter_updates(c, depth, positions);
}

static kiln_value *lower_tensor_scatter(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *cache = kiln_input(c, 0), *starts = kiln_optional_input(c, 2);
    int rank = cache->shape.rank, axis = kiln_axis_attribute(c, -2, rank);
    kiln_value *update = kiln_input_of_rank(c, 1, rank, rank), *flat = NULL;
    for (int i = 0; i < axis; i++)
        flat = descend(b, flat, size_of(cache, i),
                       kiln_iota_along(b, KILN_INT64, size_of(cache, i), i, axis + 1));
    kiln_value *place = kiln_iota_along(b, KILN_INT64, size_of(update, axis), axis, axis + 1);
    if (starts) place = add(b, place, kiln_along(b, starts, 0, axis + 1));
    if (kiln_choice_attribute(c, "mode", "linear|circular"))
        place = kiln_with_size(b, KILN_MOD, place, size_of(cache, axis));
    else
        place = kiln_validated(b, KILN_VALID_POSITION, place, size_of(cache, axis));
    return scatter(b, KILN_COMBINE_REPLACE, cache, axis + 1,
                   descend(b, flat, size_of(cache, axis), place), update);
}

kiln_value *kiln_reverse_sequences(kiln_builder *b, kiln_value *x, kiln_value *lengths) {
    kiln_dim batch = size_of(x, 1);
    kiln_value *time = kiln_iota_along(b, KILN_INT64, size_of(x, 0), 0, 2);
    lengths = kiln_reshape(b, kiln_cast(b, lengths, KILN_INT64), SHAPE(batch));
    kiln_value *mirrored = sub(b, sub_k(b, lengths, 1), time);
    time = kiln_select(b, less(b, time, lengths), mirrored, time);
    kiln_value *positions = descend(b, time, batch, kiln_iota(b, KILN_INT64, batch));
    kiln_value *rows =
        kiln_reshape(b, x, SHAPE(size_between(b, x, 0, 2), size_between(b, x, 2, x->shape.rank)));
    return kiln_reshape(b, kiln_gather(b, rows, positions, 0), &x->shape);
}

static kiln_value *lower_reverse_sequence(kiln_call *c) {
    kiln_value *x = kiln_input_of_rank(c, 0, 2, KILN_MAX_RANK);
    int time_axis = kiln_checked_axis(c, kiln_int_attribute(c, "time_axis", 0), 2);
    kiln_value *lengths = kiln_validated(c->b, KILN_VALID_POSITION, kiln_input(c, 1),
                                         kiln_dim_plus(size_of(x, time_axis), 1));
    x = kiln_reverse_sequences(c->b, kiln_move_axis(c->b, x, time_axis, 0), lengths);
    return kiln_move_axis(c->b, x, 0, time_axis);
}

const kiln_operator kiln_indexing_operators[] = {
    {"Gather", lower_gather},
    {"GatherElements", lower_gather_elements},
    {"GatherND", lower_gather_nd},
    {"ReverseSequence", lower_reverse_sequence},
    {"Scatter", lower_scatter_elements},
    {"ScatterElements", lower_scatter_elements},
    {"ScatterND", lower_scatter_nd},
    {"TensorScatter", lower_tensor_scatter},
    {0},
};
