/* ONNX Runtime's own operators that exporters and converters write, for what a standard one of
 * their day could not do. */
#include "lower/operators/bilinear.h"
#include "lower/operators/operators.h"

/* The standard operator of the same name. */
static kiln_value *lower_namesake(kiln_call *c) {
    return kiln_delegate_whole(c, c->layer->type, kiln_inputs_with(c, kiln_input(c, 0)),
                               NO_ATTRIBUTES);
}

static kiln_value *lower_copy(kiln_call *c) { return kiln_input(c, 0); }

static kiln_value *lower_range(kiln_call *c) {
    kiln_value *step = kiln_scalar_input(c, 2, kiln_input(c, 0)->dtype, 1);
    return kiln_delegate(c, "Range", OPERANDS(kiln_input(c, 0), kiln_input(c, 1), step),
                         NO_ATTRIBUTES);
}

static kiln_value *lower_expand_dims(kiln_call *c) {
    kiln_value *x = kiln_input_of_rank(c, 0, 0, KILN_MAX_RANK - 1);
    return kiln_unsqueeze(
        c->b, x, kiln_checked_axis(c, kiln_fixed_int(c, kiln_input(c, 1)), x->shape.rank + 1));
}

/* Gives the values in their order of appearance, the inverse and the counts. */
static kiln_value *lower_unique(kiln_call *c) {
    kiln_value *y = kiln_delegate_whole(c, "Unique", OPERANDS(kiln_input(c, 0)),
                                        ATTRIBUTES(WITH_INTS("sorted", 0)));
    c->out[1] = c->out[2];
    c->out[2] = c->out[3];
    return y;
}

static kiln_value *lower_embedding(kiln_call *c) {
    return kiln_look_up(c->b, kiln_input(c, 0), kiln_input(c, 1), 0);
}

static kiln_value *lower_unfold(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 1, KILN_MAX_RANK - 1);
    int axis = kiln_checked_axis(c, kiln_int_attribute(c, "dim", -1), x->shape.rank);
    int64_t step = kiln_count_attribute(c, "step", 1);
    kiln_dim size = kiln_size(b, kiln_count_attribute(c, "size", 0));
    kiln_require_at_most(b, size, size_of(x, axis), "the input is too small for one window");
    kiln_dim count =
        kiln_dim_plus(kiln_dim_floor_div(kiln_dim_sub(size_of(x, axis), size), step), 1);
    kiln_value *starts = mul_k(b, kiln_iota_along(b, KILN_INT32, count, 0, 2), (double)step);
    kiln_value *y = kiln_gather(b, x, add(b, starts, kiln_iota(b, KILN_INT32, size)), axis);
    return kiln_move_axis(b, y, axis + 1, x->shape.rank);
}

static kiln_value *lower_crop_and_resize(kiln_call *c) {
    kiln_value *x = kiln_input_of_rank(c, 0, 4, 4);
    kiln_shape size = kiln_shape_in(c, kiln_input(c, 3), 1);
    if (size.rank != 2) kiln_invalid(c, "crop_size must have a height and a width");
    return kiln_crop_and_resize(c, x, kiln_input_of_rank(c, 1, 2, 2),
                                kiln_image_numbers(c->b, kiln_input(c, 2), x), size.dim,
                                kiln_choice_attribute(c, "mode", "bilinear|nearest"),
                                kiln_float_attribute(c, "extrapolation_value", 0));
}

/* The whole result, cropped by pads that the run may decide. */
static kiln_value *lower_conv_transpose(kiln_call *c) {
    kiln_value *y = kiln_delegate(
        c, "ConvTranspose", OPERANDS(kiln_input(c, 0), kiln_input(c, 1), kiln_optional_input(c, 3)),
        NO_ATTRIBUTES);
    if (!kiln_optional_input(c, 2)) return y;
    kiln_dim_span pads = kiln_sizes_in(c, kiln_input(c, 2), 0);
    int spatial = y->shape.rank - 2;
    if (pads.count != 2 * (size_t)spatial)
        kiln_invalid(c, "it needs two pads for each spatial axis");
    for (int i = 0; i < spatial; i++) {
        kiln_dim cropped = kiln_dim_add(pads.items[i], pads.items[spatial + i]);
        y = kiln_slice(c->b, y, 2 + i, pads.items[i], kiln_dim_sub(size_of(y, 2 + i), cropped), 1);
    }
    return y;
}

/* Differences rather than a product, so that near points keep their distance. */
static kiln_value *lower_distances(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *gaps = sub(b, kiln_unsqueeze(b, kiln_input_of_rank(c, 0, 2, 2), 1),
                           kiln_input_of_rank(c, 1, 2, 2));
    kiln_value *y =
        kiln_squeeze(b, kiln_reduce(b, KILN_COMBINE_SUM, mul(b, gaps, gaps), 1U << 2), 2);
    return kiln_choice_attribute(c, "metric", "sqeuclidean|euclidean") ? kiln_unary(b, KILN_SQRT, y)
                                                                       : y;
}

/* One column of Gauss-Jordan elimination on [matrices, n, 2n], with the largest pivot. */
static kiln_value *eliminate(void *user, kiln_builder *b, kiln_value *index,
                             kiln_value *const *carried, kiln_value **next) {
    (void)user;
    kiln_value *a = carried[0], *rows = kiln_iota_along(b, KILN_INT64, size_of(a, 1), 1, 3);
    kiln_value *sizes = kiln_unary(b, KILN_ABS, kiln_unsqueeze(b, kiln_gather(b, a, index, 2), 2));
    kiln_value *best =
        kiln_arg_reduce(b, select_k(b, at_most(b, index, rows), sizes, -1), 1, true, false);
    kiln_value *is_best = equal(b, rows, best);
    kiln_value *pivot = kiln_reduce(b, KILN_COMBINE_SUM, select_k(b, is_best, a, 0), 1U << 1);
    pivot = divide(b, pivot, kiln_unsqueeze(b, kiln_gather(b, pivot, index, 2), 2));
    a = kiln_select(b, is_best, kiln_unsqueeze(b, kiln_gather(b, a, index, 1), 1), a);
    a = sub(b, a, mul(b, kiln_unsqueeze(b, kiln_gather(b, a, index, 2), 2), pivot));
    next[0] = kiln_select(b, equal(b, rows, index), pivot, a);
    return NULL;
}

static kiln_value *lower_inverse(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 2, KILN_MAX_RANK);
    kiln_dim n = size_of(x, -1);
    kiln_require_equal(b, size_of(x, -2), n, "the matrices must be square");
    const kiln_shape *shape = SHAPE(size_between(b, x, 0, x->shape.rank - 2), n, n);
    kiln_value *index = kiln_iota(b, KILN_INT64, n);
    kiln_value *unit = kiln_cast(b, equal(b, kiln_unsqueeze(b, index, 1), index), KILN_FLOAT64);
    kiln_value *a = kiln_reshape(b, kiln_cast(b, x, KILN_FLOAT64), shape);
    a = kiln_join(b, a, kiln_broadcast(b, unit, shape), 2);
    a = *kiln_repeat(c, &(kiln_loop_body){eliminate, .trip_limit = n, .carried_count = 1}, &a);
    return kiln_cast(b, kiln_reshape(b, kiln_slice(b, a, 2, n, n, 1), &x->shape), x->dtype);
}

static kiln_value *lower_complex_product(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 1, KILN_MAX_RANK),
               *y = kiln_input_of_rank(c, 1, 1, KILN_MAX_RANK);
    int last = y->shape.rank - 1;
    kiln_value *straight = mul(b, x, slice_k(b, y, last, 0, 1));
    kiln_value *signs =
        kiln_list(b, KILN_FLOAT32, c->variant ? (float[]){1, -1} : (float[]){-1, 1}, 2);
    kiln_value *crossed = kiln_reverse(b, x, x->shape.rank - 1);
    crossed = mul(b, crossed, kiln_cast(b, signs, x->dtype));
    return add(b, straight, mul(b, crossed, slice_k(b, y, last, 1, 1)));
}

/* Over the last "signal_ndim" axes, of which only the very last is one-sided. */
static kiln_value *lower_real_fft(kiln_call *c) {
    kiln_builder *b = c->b;
    bool inverse = c->variant;
    int64_t count = kiln_count_attribute(c, "signal_ndim", 1);
    kiln_value *x = kiln_input_of_rank(c, 0, 1, KILN_MAX_RANK - !inverse);
    if (kiln_int_attribute(c, "normalized", 0) || !kiln_int_attribute(c, "onesided", 1))
        kiln_unsupported(c, "it must be one-sided and not normalised");
    if (!inverse) x = kiln_unsqueeze(b, x, x->shape.rank);
    for (int64_t i = 0; i < count; i++) {
        int64_t back = inverse ? count - 1 - i : i;
        x = kiln_delegate(c, "DFT", OPERANDS(x),
                          ATTRIBUTES(WITH_INTS("axis", -2 - back), WITH_INTS("inverse", inverse),
                                     WITH_INTS("onesided", !back)));
    }
    return inverse ? kiln_squeeze(b, x, x->shape.rank - 1) : x;
}

const kiln_operator kiln_contributed_operators[] = {
    {"MemcpyFromHost", lower_copy},
    {"MemcpyToHost", lower_copy},
    {"com.microsoft.CDist", lower_distances},
    {"com.microsoft.CausalConvWithState", lower_namesake},
    {"com.microsoft.ComplexMul", lower_complex_product, false},
    {"com.microsoft.ComplexMulConj", lower_complex_product, true},
    {"com.microsoft.ConvTransposeWithDynamicPads", lower_conv_transpose},
    {"com.microsoft.CropAndResize", lower_crop_and_resize},
    {"com.microsoft.ExpandDims", lower_expand_dims},
    {"com.microsoft.GatherND", lower_namesake},
    {"com.microsoft.GridSample", lower_namesake},
    {"com.microsoft.Inverse", lower_inverse},
    {"com.microsoft.Irfft", lower_real_fft, true},
    {"com.microsoft.LinearAttention", lower_namesake},
    {"com.microsoft.Pad", lower_namesake},
    {"com.microsoft.Range", lower_range},
    {"com.microsoft.Rfft", lower_real_fft, false},
    {"com.microsoft.TorchEmbedding", lower_embedding},
    {"com.microsoft.Trilu", lower_namesake},
    {"com.microsoft.UnfoldTensor", lower_unfold},
    {"com.microsoft.Unique", lower_unique},
    {0},
};
