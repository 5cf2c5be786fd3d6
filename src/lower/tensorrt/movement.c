/* TensorRT's layers that make, reshape and resample tensors. */
#include "lower/tensorrt/domain.h"

enum { STRICT_BOUNDS, WRAP, CLAMP, FILL, REFLECT, SAMPLE_MODES };

static kiln_value *required(kiln_call *c, size_t index, const char *name) {
    kiln_value *setting = kiln_trt_setting(c, index, name);
    if (!setting) kiln_invalid(c, "it has no %s", name);
    return setting;
}

/* A list of sizes as int64, led by `batch` if the batch is implicit. */
static kiln_value *with_batch(kiln_call *c, kiln_value *list, kiln_dim batch) {
    list = flatten(c->b, kiln_cast(c->b, list, KILN_INT64));
    if (!kiln_trt_batch_axes(c)) return list;
    return kiln_join(c->b, flatten(c->b, kiln_size_value(c->b, KILN_INT64, batch)), list, 0);
}

static kiln_value *lower_constant(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_shape shape = kiln_shape_in(c, with_batch(c, required(c, 1, "shape"), kiln_size(b, 1)), 0);
    kiln_value *weights = kiln_input(c, 0);
    kiln_require_equal(b, kiln_element_count(b, weights),
                       kiln_shape_product(b->graph->dims, &shape, 0, shape.rank),
                       "it must have as many weights as its shape holds");
    return kiln_reshape(b, weights, &shape);
}

static kiln_value *lower_shape(kiln_call *c) {
    kiln_trt_demand_explicit_batch(c);
    const kiln_shape *shape = &kiln_input(c, 0)->shape;
    return kiln_sizes(c->b, kiln_dtype_attribute(c, "to_type", KILN_INT64),
                      SHAPE(kiln_size(c->b, shape->rank)), shape->dim);
}

static kiln_value *lower_fill(kiln_call *c) {
    enum { LINSPACE, UNIFORM, NORMAL };
    kiln_builder *b = c->b;
    kiln_trt_demand_explicit_batch(c);
    kiln_value *sizes = required(c, 0, "shape"), *alpha = kiln_trt_setting(c, 1, "alpha");
    kiln_value *beta = kiln_trt_setting(c, 2, "beta");
    kiln_dtype result =
        kiln_dtype_attribute(c, "to_type", kiln_optional_input(c, 1) ? alpha->dtype : KILN_FLOAT32);
    kiln_dtype dtype = kiln_dtype_is_float(result) ? KILN_FLOAT32 : KILN_INT64;
    kiln_shape shape = kiln_shape_in(c, sizes, 0);
    alpha = alpha ? kiln_cast(b, as_scalar(b, alpha), dtype) : kiln_scalar(b, dtype, 0);
    beta = flatten(b, beta ? kiln_cast(b, beta, dtype) : kiln_scalar(b, dtype, 1));
    int operation = kiln_trt_enum(c, "operation", LINSPACE, NORMAL + 1);
    if (operation != LINSPACE) {
        kiln_value *noise =
            ONNX(c, operation == UNIFORM ? "RandomUniform" : "RandomNormal", (sizes), DEFAULTS);
        kiln_value *spread = as_scalar(b, operation == UNIFORM ? sub(b, beta, alpha) : beta);
        return kiln_cast(b, add(b, mul(b, noise, spread), alpha), result);
    }
    if (shape.rank && !kiln_dim_is(size_of(beta, 0), shape.rank))
        kiln_invalid(c, "its beta needs a value for each of its %d axes", shape.rank);
    kiln_value *y = alpha;
    for (int axis = 0; axis < shape.rank; axis++) {
        kiln_value *index = kiln_iota_along(b, dtype, shape.dim[axis], axis, shape.rank);
        y = add(b, y, mul(b, index, pick(b, beta, 0, axis)));
    }
    return kiln_cast(b, y, result);
}

/* TensorRT's permutations have room for every axis, and the entries past the rank do not count. */
static kiln_value *permute(kiln_call *c, kiln_value *x, const char *name) {
    kiln_ints given = kiln_ints_attribute(c, name);
    if (!given.count) return x;
    int batch = kiln_trt_batch_axes(c), rank = x->shape.rank - batch, order[KILN_MAX_RANK] = {0};
    uint32_t seen = 0;
    for (int i = 0; i < rank; i++) {
        int64_t from = (size_t)i < given.count ? given.items[i] : -1;
        if (from < 0 || from >= rank || seen >> from & 1)
            kiln_invalid(c, "its %s is no permutation of %d axes", name, rank);
        seen |= 1U << from;
        order[batch + i] = batch + (int)from;
    }
    return kiln_transpose(c->b, x, order);
}

static kiln_value *lower_shuffle(kiln_call *c) {
    kiln_value *x = kiln_input_of_rank(c, 0, kiln_trt_batch_axes(c), KILN_MAX_RANK);
    x = permute(c, x, "first_transpose");
    kiln_value *sizes = kiln_trt_setting(c, 1, "reshape_dims");
    if (sizes)
        x = ONNX(c, "Reshape", (x, with_batch(c, sizes, x->shape.dim[0])),
                 INT("allowzero", !kiln_int_attribute(c, "zero_is_placeholder", 1)));
    return permute(c, x, "second_transpose");
}

static kiln_value *lower_squeeze(kiln_call *c) {
    kiln_trt_demand_explicit_batch(c);
    kiln_value *x = kiln_input(c, 0), *axes = kiln_input(c, 1);
    if (!kiln_fixed_ints(c, axes).count) return x;
    return ONNX(c, c->variant ? "Unsqueeze" : "Squeeze", (x, axes), DEFAULTS);
}

static kiln_value *lower_concatenation(kiln_call *c) {
    kiln_builder *b = c->b;
    int rank = kiln_input(c, 0)->shape.rank,
        axis = kiln_trt_axis(c, "axis", KILN_TRT_CHANNELS, rank);
    kiln_value **parts = KILN_NEW(c->arena, kiln_value *, c->in_count);
    kiln_dim batch = kiln_size(b, 1);
    for (size_t i = 0; i < c->in_count; i++) {
        parts[i] = kiln_input_of_rank(c, i, rank, rank);
        if (!kiln_dim_is(size_of(parts[i], 0), 1)) batch = size_of(parts[i], 0);
    }
    for (size_t i = 0; kiln_trt_batch_axes(c) && i < c->in_count; i++) {
        kiln_shape shape = parts[i]->shape;
        shape.dim[0] = batch;
        parts[i] = kiln_broadcast(b, parts[i], &shape);
    }
    kiln_trt_agree(b, parts, c->in_count);
    return kiln_concat(b, parts, c->in_count, axis);
}

typedef struct {
    int axis, mode;
    kiln_dim start, count, stride;
} axis_cut;

static void require_inside(kiln_builder *b, const axis_cut *cut, kiln_dim size) {
    kiln_dim zero = kiln_size(b, 0), any = kiln_dim_min(cut->count, kiln_size(b, 1));
    kiln_dim last =
        kiln_dim_add(cut->start, kiln_dim_mul(kiln_dim_plus(cut->count, -1), cut->stride));
    const char *what = "the slice must lie inside its input, or have another mode";
    kiln_require_at_most(b, zero, kiln_dim_mul(any, kiln_dim_min(cut->start, last)), what);
    kiln_require_at_most(b, kiln_dim_mul(any, kiln_dim_plus(kiln_dim_max(cut->start, last), 1)),
                         size, what);
}

static kiln_value *sample(kiln_builder *b, kiln_value *x, const axis_cut *cut, kiln_value *fill) {
    kiln_dim size = size_of(x, cut->axis);
    kiln_value *index = kiln_iota(b, KILN_INT64, cut->count), *place;
    index =
        kiln_with_size(b, KILN_ADD, kiln_with_size(b, KILN_MUL, index, cut->stride), cut->start);
    if (cut->mode == WRAP) {
        place = kiln_with_size(b, KILN_MOD, index, size);
    } else if (cut->mode == REFLECT) {
        kiln_dim period = kiln_dim_max(kiln_dim_times(kiln_dim_plus(size, -1), 2), kiln_size(b, 1));
        place = kiln_with_size(b, KILN_MOD, index, period);
        place = minimum(b, place, sub(b, kiln_size_value(b, KILN_INT64, period), place));
    } else {
        place = kiln_clamp_inside(b, index, size);
    }
    kiln_value *y = kiln_gather(b, x, place, cut->axis);
    if (cut->mode != FILL) return y;
    kiln_value *inside = kiln_along(b, kiln_is_inside(b, index, size), cut->axis, x->shape.rank);
    return kiln_select(b, inside, y, fill);
}

static kiln_value *cut_axis(kiln_builder *b, kiln_value *x, const axis_cut *cut, kiln_value *fill) {
    kiln_dim zero = kiln_size(b, 0), size = size_of(x, cut->axis);
    kiln_dim past = kiln_dim_sub(kiln_dim_add(cut->start, cut->count), size);
    bool is_dense = kiln_dim_is(cut->stride, 1);
    bool is_inside =
        is_dense && kiln_dim_is_at_most(zero, cut->start) && kiln_dim_is_at_most(past, zero);
    if (cut->mode == STRICT_BOUNDS || is_inside) {
        require_inside(b, cut, size);
        if (kiln_dim_is_constant(cut->stride) && !kiln_dim_is(cut->stride, 0))
            return kiln_slice(b, x, cut->axis, cut->start, cut->count, kiln_dim_usual(cut->stride));
    }
    if (cut->mode != FILL || !is_dense || !kiln_dim_is_at_most(cut->start, zero) ||
        !kiln_dim_is_at_most(zero, past))
        return sample(b, x, cut, fill);
    kiln_dim before[KILN_MAX_RANK], after[KILN_MAX_RANK];
    for (int axis = 0; axis < x->shape.rank; axis++) before[axis] = after[axis] = zero;
    before[cut->axis] = kiln_dim_sub(zero, cut->start);
    after[cut->axis] = past;
    return kiln_pad(b, x, before, after, fill);
}

/* The inputs are x, start, shape, stride, the fill value and axes. */
static kiln_value *lower_slice(kiln_call *c) {
    kiln_value *x = kiln_input(c, 0), *axis_list = kiln_trt_setting(c, 5, "axes");
    int batch = kiln_trt_batch_axes(c), rank = x->shape.rank - batch;
    int mode = kiln_trt_enum(c, "mode", STRICT_BOUNDS, SAMPLE_MODES);
    if (kiln_optional_input(c, 4) && mode != FILL)
        kiln_invalid(c, "a fill value needs the mode FILL");
    kiln_value *fill = kiln_scalar_input(c, 4, x->dtype, 0);
    kiln_ints axes = kiln_fixed_ints(c, axis_list);
    kiln_dim_span starts = kiln_sizes_in(c, required(c, 1, "start"), -KILN_LARGEST_SIZE);
    kiln_dim_span counts = kiln_sizes_in(c, required(c, 2, "shape"), 0);
    kiln_dim_span strides = kiln_sizes_in(c, required(c, 3, "stride"), -KILN_LARGEST_SIZE);
    size_t count = axis_list ? axes.count : (size_t)rank;
    if (starts.count != count || counts.count != count || strides.count != count)
        kiln_invalid(c, "its start, shape and stride must each have %zu values", count);
    for (size_t i = 0; i < count; i++) {
        int axis = batch + kiln_checked_axis(c, axis_list ? axes.items[i] : (int64_t)i, rank);
        x = cut_axis(c->b, x,
                     &(axis_cut){axis, mode, starts.items[i], counts.items[i], strides.items[i]},
                     fill);
    }
    return x;
}

/* Scales only decide the sizes: coordinates follow from the ratio of those. */
static kiln_value *resized_shape(kiln_call *c, const kiln_value *x) {
    kiln_builder *b = c->b;
    kiln_floats scales = kiln_floats_attribute(c, "scales");
    int batch = kiln_trt_batch_axes(c);
    if (kiln_optional_input(c, 1) || !scales.count)
        return with_batch(c, required(c, 1, "shape"), size_of(x, 0));
    if ((int64_t)scales.count != x->shape.rank - batch)
        kiln_invalid(c, "it needs a scale for each of its %d axes", x->shape.rank - batch);
    kiln_shape shape = x->shape;
    for (size_t i = 0; i < scales.count; i++) {
        kiln_dim *size = &shape.dim[batch + i];
        double scale = scales.items[i], sixty_fourths = scale * 64;
        if (!(scale > 0 && scale < 1 << 16)) kiln_invalid(c, "a scale cannot be %g", scale);
        *size = sixty_fourths == floor(sixty_fourths)
                    ? kiln_dim_floor_div(kiln_dim_times(*size, (int64_t)sixty_fourths), 64)
                    : kiln_size_in(c, mul_k(b, kiln_size_value(b, KILN_FLOAT32, *size), scale), 0);
    }
    return kiln_sizes(b, KILN_INT64, SHAPE(kiln_size(b, shape.rank)), shape.dim);
}

static const char *const interpolations[] = {"nearest", "linear", "cubic"};

static kiln_value *lower_resize(kiln_call *c) {
    enum { ALIGN_CORNERS, ASYMMETRIC, HALF_PIXEL, FLOOR = 2 };
    static const char *const transformations[] = {"align_corners", "asymmetric", "half_pixel",
                                                  "pytorch_half_pixel"};
    static const char *const roundings[] = {"round_prefer_ceil", "round_prefer_floor", "floor",
                                            "ceil"};
    kiln_value *x = kiln_input_of_rank(c, 0, 1, KILN_MAX_RANK);
    int transformation = kiln_trt_enum(c, "coordinate_transformation", ASYMMETRIC, HALF_PIXEL + 1);
    if (transformation == HALF_PIXEL)
        transformation += kiln_trt_enum(c, "selector_for_single_pixel", 0, 2);
    const char *mode =
        interpolations[kiln_trt_enum(c, "resize_mode", 0, KILN_COUNT(interpolations))];
    const char *rounding =
        roundings[kiln_trt_enum(c, "nearest_rounding", FLOOR, KILN_COUNT(roundings))];
    return ONNX(c, "Resize", (x, NULL, NULL, resized_shape(c, x)), STRING("mode", mode),
                STRING("coordinate_transformation_mode", transformations[transformation]),
                STRING("nearest_mode", rounding),
                FLOAT("cubic_coeff_a", kiln_float_attribute(c, "cubic_coeff", -0.75)),
                INT("exclude_outside", kiln_int_attribute(c, "exclude_outside", 0)));
}

static kiln_value *lower_grid_sample(kiln_call *c) {
    static const char *const paddings[] = {
        [CLAMP] = "border", [FILL] = "zeros", [REFLECT] = "reflection"};
    const char *padding = paddings[kiln_trt_enum(c, "sample_mode", FILL, SAMPLE_MODES)];
    if (!padding) kiln_invalid(c, "its sample mode must be FILL, CLAMP or REFLECT");
    const char *mode =
        interpolations[kiln_trt_enum(c, "interpolation_mode", 1, KILN_COUNT(interpolations))];
    return ONNX(c, "GridSample", (kiln_input(c, 0), kiln_input(c, 1)), STRING("mode", mode),
                STRING("padding_mode", padding),
                INT("align_corners", kiln_int_attribute(c, "align_corners", 0)));
}

const kiln_operator kiln_trt_movement_operators[] = {
    {"trt.Concatenation", lower_concatenation},
    {"trt.Constant", lower_constant},
    {"trt.Fill", lower_fill},
    {"trt.GridSample", lower_grid_sample},
    {"trt.Resize", lower_resize},
    {"trt.Shape", lower_shape},
    {"trt.Shuffle", lower_shuffle},
    {"trt.Slice", lower_slice},
    {"trt.Squeeze", lower_squeeze, false},
    {"trt.Unsqueeze", lower_squeeze, true},
    {0},
};
