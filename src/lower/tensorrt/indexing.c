/* TensorRT's layers that take or give indices. */
#include "lower/tensorrt/domain.h"

static kiln_value *as_indices(kiln_call *c, kiln_value *x) {
    return kiln_cast(c->b, x, kiln_dtype_attribute(c, "indices_type", KILN_INT32));
}

/* The index counted from the start, or 0 with `*inside` cleared if it is out of range. */
static kiln_value *placed(kiln_builder *b, kiln_value *index, kiln_dim size, kiln_value **inside) {
    kiln_value *from_end = kiln_with_size(b, KILN_ADD, index, size);
    index = kiln_select(b, less_k(b, index, 0), from_end, index);
    kiln_value *fits = kiln_is_inside(b, index, size);
    *inside = *inside ? both(b, *inside, fits) : fits;
    return select_k(b, fits, index, 0);
}

/* `inside` has the axes of `y` but for the last `trailing`, or the last of those. */
static kiln_value *zero_outside(kiln_builder *b, kiln_value *y, kiln_value *inside, int trailing) {
    double all;
    if (kiln_value_is_uniform(inside, &all) && all) return y;
    while (trailing--) inside = kiln_unsqueeze(b, inside, inside->shape.rank);
    return select_k(b, inside, y, 0);
}

/* Takes rows of `x` with its first `depth` axes flattened. The first `shared` of those are the
 * indices' too, and `coordinates` holds an index for each of the others. */
static kiln_value *gather_rows(kiln_call *c, kiln_value *x, int shared, int depth,
                               kiln_value *const *coordinates) {
    kiln_builder *b = c->b;
    int rank = coordinates[0]->shape.rank;
    kiln_value *flat = kiln_scalar(b, KILN_INT64, 0), *inside = NULL;
    for (int axis = 0; axis < depth; axis++) {
        kiln_dim size = size_of(x, axis);
        kiln_value *index = axis < shared ? kiln_iota_along(b, KILN_INT64, size, axis, rank)
                                          : placed(b, coordinates[axis - shared], size, &inside);
        flat = add(b, kiln_with_size(b, KILN_MUL, flat, size), index);
    }
    kiln_shape rows = {1, {size_between(b, x, 0, depth)}};
    for (int axis = depth; axis < x->shape.rank; axis++) rows.dim[rows.rank++] = size_of(x, axis);
    return zero_outside(b, kiln_gather(b, kiln_reshape(b, x, &rows), flat, 0), inside,
                        rows.rank - 1);
}

/* An index out of range gives zero. */
static kiln_value *lower_gather(kiln_call *c) {
    enum { DEFAULT, ELEMENT, ND };
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input(c, 0), *indices = kiln_cast(b, kiln_input(c, 1), KILN_INT64);
    kiln_value *coordinates[KILN_MAX_RANK], *inside = NULL;
    int rank = x->shape.rank, mode = kiln_trt_enum(c, "mode", DEFAULT, ND + 1);
    int shared =
        kiln_trt_enum(c, "num_elementwise_dims", 0, KILN_MAX_RANK) + kiln_trt_batch_axes(c);
    int last = kiln_input_of_rank(c, 1, shared + (mode == ND), KILN_MAX_RANK)->shape.rank - 1;
    if (mode == ND) {
        int64_t length = kiln_fixed_size(c, size_of(indices, last), "the last size of the indices");
        if (length < 1 || shared + length > rank)
            kiln_invalid(c, "the indices name %lld axes, which the data lacks", (long long)length);
        for (int i = 0; i < length; i++) coordinates[i] = pick(b, indices, last, i);
        return gather_rows(c, x, shared, shared + (int)length, coordinates);
    }
    int axis = kiln_trt_axis(c, "axis", 0, rank);
    if (mode == ELEMENT) {
        kiln_trt_demand_explicit_batch(c);
        kiln_input_of_rank(c, 1, rank, rank);
        indices = placed(b, indices, size_of(x, axis), &inside);
        return zero_outside(b, kiln_take_along(b, x, indices, axis), inside, 0);
    }
    if (!shared) {
        indices = placed(b, indices, size_of(x, axis), &inside);
        return zero_outside(b, kiln_gather(b, x, indices, axis), inside, rank - 1 - axis);
    }
    if (axis < shared) kiln_invalid(c, "its axis is among its elementwise axes");
    kiln_value *y =
        gather_rows(c, kiln_move_axis(b, x, axis, shared), shared, shared + 1, &indices);
    for (int i = 0; i < axis - shared; i++) y = kiln_move_axis(b, y, last + 1 + i, shared + i);
    return y;
}

static kiln_value *lower_scatter(kiln_call *c) {
    kiln_trt_demand_explicit_batch(c);
    kiln_value *x = kiln_input(c, 0), *updates = kiln_cast(c->b, kiln_input(c, 2), x->dtype);
    return ONNX(c, kiln_trt_enum(c, "mode", 0, 2) ? "ScatterND" : "ScatterElements",
                (x, kiln_input(c, 1), updates), INT("axis", kiln_int_attribute(c, "axis", 0)));
}

/* The inputs are indices, values and depth. */
static kiln_value *lower_one_hot(kiln_call *c) {
    kiln_trt_demand_explicit_batch(c);
    return ONNX(c, "OneHot", (kiln_input(c, 0), kiln_input(c, 2), kiln_input(c, 1)),
                INT("axis", kiln_int_attribute(c, "axis", -1)));
}

static kiln_value *lower_reverse_sequence(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_trt_demand_explicit_batch(c);
    kiln_value *x = kiln_input_of_rank(c, 0, 2, KILN_MAX_RANK);
    int time = kiln_trt_axis(c, "sequence_axis", 0, x->shape.rank);
    int batch = kiln_trt_axis(c, "batch_axis", 1, x->shape.rank);
    if (time == batch) kiln_invalid(c, "its batch and sequence axes must differ");
    batch += batch < time;
    x = kiln_move_axis(b, kiln_move_axis(b, x, time, 0), batch, 1);
    x = kiln_reverse_sequences(b, x, kiln_input(c, 1));
    return kiln_move_axis(b, kiln_move_axis(b, x, 1, batch), 0, time);
}

static const kiln_lowered *top_k(kiln_call *c, kiln_value *x, kiln_value *k, int axis,
                                 bool largest) {
    return ONNX_ALL(c, "TopK", (x, k), INT("axis", axis), INT("largest", largest));
}

static kiln_value *lower_top_k(kiln_call *c) {
    kiln_value *x = kiln_input(c, 0), *k = kiln_trt_setting(c, 1, "k");
    const kiln_lowered *best =
        top_k(c, x, k, kiln_trt_one_axis(c, x->shape.rank), !kiln_trt_enum(c, "op", 0, 2));
    c->out[1].tensor = as_indices(c, best[1].tensor);
    return best[0].tensor;
}

static kiln_value *lower_non_zero(kiln_call *c) {
    kiln_trt_demand_explicit_batch(c);
    return as_indices(c, ONNX(c, "NonZero", (kiln_input(c, 0)), DEFAULTS));
}

/* scores[B,N,C], with -inf for all but the `limit` best of each image. */
static kiln_value *best_candidates(kiln_call *c, kiln_value *scores, int64_t limit) {
    kiln_builder *b = c->b;
    kiln_dim batch = size_of(scores, 0), count = size_between(b, scores, 1, 3);
    if (kiln_dim_highest(count) <= limit) return scores;
    kiln_dim k = kiln_dim_min(count, kiln_size(b, limit));
    kiln_value *rows = kiln_reshape(b, scores, SHAPE(batch, count));
    kiln_value *best = top_k(c, rows, kiln_size_value(b, KILN_INT64, k), 1, true)->tensor;
    kiln_value *lowest = kiln_unsqueeze(b, kiln_reduce(b, KILN_COMBINE_MIN, best, 1U << 1), 2);
    return select_k(b, at_most(b, lowest, scores), scores, -INFINITY);
}

/* int64 [B,C,L]: the boxes that survive in each class, padded with -1. */
static kiln_value *suppress(kiln_call *c, kiln_value *scores) {
    kiln_builder *b = c->b;
    kiln_value *boxes = widened(b, kiln_input_of_rank(c, 0, 3, 4));
    kiln_dim batch = size_of(scores, 0), classes = size_of(scores, 1), count = size_of(scores, 2);
    if (boxes->shape.rank == 4) {
        kiln_dim sets = kiln_dim_mul(batch, classes), four = kiln_size(b, 4);
        boxes =
            kiln_broadcast(b, kiln_swap_axes(b, boxes, 1, 2), SHAPE(batch, classes, count, four));
        boxes = kiln_reshape(b, boxes, SHAPE(sets, count, four));
        scores = kiln_reshape(b, scores, SHAPE(sets, kiln_size(b, 1), count));
    }
    kiln_value *first = slice_k(b, boxes, 2, 0, 2), *second = slice_k(b, boxes, 2, 2, 2);
    bool centered = kiln_trt_enum(c, "bounding_box_format", 0, 2);
    if (centered) second = mul_k(b, second, 0.5);
    kiln_value *lower = kiln_binary(b, centered ? KILN_SUB : KILN_MIN, first, second), *in[4];
    in[0] = kiln_join(b, lower, kiln_binary(b, centered ? KILN_ADD : KILN_MAX, first, second), 2);
    in[1] = scores;
    in[2] = kiln_scalar_input(c, 3, KILN_FLOAT32, 0);
    in[3] = kiln_scalar_input(c, 4, KILN_FLOAT32, 0);
    kiln_value *most = clamp_k(b, kiln_scalar_input(c, 2, KILN_INT64, 0), 0, KILN_LARGEST_SIZE);
    kiln_dim limit = kiln_dim_min(kiln_size_in(c, most, 0), count);
    kiln_value *kept = kiln_apply(b, KILN_OP_NMS, &(kiln_attrs){.nms = {limit}}, in, 4);
    return kiln_reshape(b, kept, SHAPE(batch, classes, limit));
}

/* Gives rows of (image, class, box), by image and then by falling score; and their count. */
static kiln_value *lower_nms(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_trt_demand_explicit_batch(c);
    kiln_value *scores = widened(b, kiln_input_of_rank(c, 1, 3, 3)), *columns[3];
    scores = best_candidates(c, scores, kiln_count_attribute(c, "topk_box_limit", 5000));
    scores = kiln_swap_axes(b, scores, 1, 2);
    kiln_value *kept = suppress(c, scores), *is_kept = negation(b, less_k(b, kept, 0));
    scores = select_k(b, is_kept, kiln_take_along(b, scores, maximum_k(b, kept, 0), 2), -INFINITY);

    kiln_dim each = size_of(kept, 2), places = size_between(b, kept, 1, 3);
    const kiln_shape *rows = SHAPE(size_of(kept, 0), places);
    scores = kiln_reshape(b, scores, rows);
    kiln_value *order = top_k(c, scores, kiln_size_value(b, KILN_INT64, places), 1, true)[1].tensor;
    kept = flatten(b, kiln_take_along(b, kiln_reshape(b, kept, rows), order, 1));
    kiln_value *found =
        kiln_unsqueeze(b, kiln_nonzero_positions(b, negation(b, less_k(b, kept, 0))), 1);
    columns[0] = kiln_with_size(b, KILN_DIV, found, places);
    columns[1] = kiln_with_size(b, KILN_DIV, kiln_gather(b, flatten(b, order), found, 0), each);
    columns[2] = kiln_gather(b, kept, found, 0);
    c->out[1].tensor = kiln_size_value(b, KILN_INT32, size_of(found, 0));
    return as_indices(c, kiln_concat(b, columns, 3, 1));
}

const kiln_operator kiln_trt_indexing_operators[] = {
    {"trt.Gather", lower_gather},
    {"trt.NMS", lower_nms},
    {"trt.NonZero", lower_non_zero},
    {"trt.OneHot", lower_one_hot},
    {"trt.ReverseSequence", lower_reverse_sequence},
    {"trt.Scatter", lower_scatter},
    {"trt.TopK", lower_top_k},
    {0},
};
