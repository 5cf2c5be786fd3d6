/* Resize, one axis at a time: gathers, with weights that are computed from the output's index. */
#include "lower/operators/operators.h"

enum { NEAREST, LINEAR, CUBIC };
enum {
    HALF_PIXEL,
    ASYMMETRIC,
    PYTORCH_HALF_PIXEL,
    ALIGN_CORNERS,
    HALF_PIXEL_SYMMETRIC,
    TF_HALF_PIXEL_FOR_NN,
    TF_CROP_AND_RESIZE
};
enum { ROUND_PREFER_FLOOR, ROUND_PREFER_CEIL, FLOOR, CEIL };

typedef struct {
    int axis;
    kiln_dim from, to;
    kiln_value *scale;       /* a scalar */
    bool scale_is_ratio;     /* it is exactly to / from */
    kiln_value *start, *end; /* of the region to crop, or NULL */
} resized_axis;

typedef struct {
    kiln_call *c;
    kiln_builder *b;
    kiln_dtype dtype; /* of coordinates and weights */
    int mode, transform, rounding, count;
    resized_axis axes[KILN_MAX_RANK];
} resize;

kiln_value *kiln_linear_weight(kiln_builder *b, kiln_value *distance) {
    return maximum_k(b, one_minus(b, kiln_unary(b, KILN_ABS, distance)), 0);
}

/* Keys' kernel, in factors, so that it is exactly 0 at whole distances. */
kiln_value *kiln_cubic_weight(kiln_builder *b, kiln_value *distance, double a) {
    kiln_value *d = minimum_k(b, kiln_unary(b, KILN_ABS, distance), 2), *past_two = sub_k(b, d, 2);
    kiln_value *near = sub_k(b, mul(b, sub_k(b, mul_k(b, d, a + 2), 1), d), 1);
    kiln_value *far = mul_k(b, mul(b, past_two, past_two), a);
    kiln_value *factor = kiln_select(b, at_most_k(b, d, 1), near, far);
    return mul(b, sub_k(b, d, 1), factor);
}

static kiln_value *number(const resize *r, kiln_dim size) {
    return kiln_size_value(r->b, r->dtype, size);
}

/* Exporters join constant scales of 1 to computed ones. */
static kiln_value *element_of(kiln_builder *b, kiln_value *list, int64_t index) {
    const kiln_node *joined = kiln_made_by(list, KILN_OP_CONCAT);
    for (int64_t i = 0, start = 0; joined && i < (int64_t)joined->in_count; i++) {
        kiln_value *part = joined->in[i];
        if (!kiln_shape_is_constant(&part->shape)) break;
        int64_t end = start + kiln_dim_usual(size_of(part, 0));
        if (index < end) return pick(b, part, 0, index - start);
        start = end;
    }
    return pick(b, list, 0, index);
}

static void scale_by(resize *r, resized_axis *a, kiln_value *scales, int index) {
    kiln_builder *b = r->b;
    kiln_value *scale = kiln_cast(b, element_of(b, scales, index), KILN_FLOAT32);
    double known;
    a->scale = kiln_cast(b, scale, r->dtype);
    a->scale_is_ratio = kiln_value_is_uniform(scale, &known) && known == floor(known) &&
                        known >= 1 && known <= KILN_LARGEST_SIZE;
    a->to = a->scale_is_ratio ? kiln_dim_times(a->from, (int64_t)known)
                              : kiln_size_in(r->c, kiln_with_size(b, KILN_MUL, scale, a->from), 0);
}

static void keep_aspect_ratio(resize *r, kiln_binary_function choose) {
    kiln_builder *b = r->b;
    kiln_value *scale = r->axes[0].scale;
    for (int i = 1; i < r->count; i++) scale = kiln_binary(b, choose, scale, r->axes[i].scale);
    for (resized_axis *a = r->axes; a < r->axes + r->count; a++) {
        a->scale = scale;
        a->scale_is_ratio = false;
        a->to = kiln_size_in(r->c, add_k(b, kiln_with_size(b, KILN_MUL, scale, a->from), 0.5), 0);
    }
}

static void scale_to(resize *r, kiln_value *list) {
    kiln_shape sizes = kiln_shape_in(r->c, list, 0);
    for (int i = 0; i < r->count; i++) {
        resized_axis *a = &r->axes[i];
        a->to = sizes.dim[i];
        a->scale = kiln_with_size(r->b, KILN_DIV, number(r, a->to), a->from);
        a->scale_is_ratio = true;
    }
    int policy =
        kiln_choice_attribute(r->c, "keep_aspect_ratio_policy", "stretch|not_larger|not_smaller");
    if (policy) keep_aspect_ratio(r, policy == 1 ? KILN_MIN : KILN_MAX);
}

static kiln_value *given(kiln_call *c, kiln_value *list, int length) {
    if (!list || kiln_dim_is(kiln_element_count(c->b, list), 0)) return NULL;
    if (!kiln_dim_is(kiln_element_count(c->b, list), length))
        kiln_invalid(c, "its scales, sizes or region do not fit its axes");
    return flatten(c->b, list);
}

static void plan_axes(resize *r, const kiln_value *x, bool legacy) {
    kiln_call *c = r->c;
    kiln_axes axes = kiln_fixed_axes(c, kiln_attribute_or_input(c, "axes", 4), x->shape.rank);
    r->count = axes.count;
    kiln_value *scales = given(c, kiln_attribute_or_input(c, "scales", legacy ? 1 : 2), r->count);
    kiln_value *sizes = given(c, kiln_optional_input(c, 3), r->count);
    kiln_value *region =
        r->transform == TF_CROP_AND_RESIZE ? given(c, kiln_input(c, 1), 2 * r->count) : NULL;
    if (!scales && !sizes) kiln_invalid(c, "it needs scales or sizes");
    for (int i = 0; i < r->count; i++) {
        resized_axis *a = &r->axes[i];
        *a = (resized_axis){axes.items[i], size_of(x, axes.items[i])};
        kiln_assume_not_empty(c, a->from);
        if (!sizes) scale_by(r, a, scales, i);
        if (!region) continue;
        a->start = kiln_cast(r->b, pick(r->b, region, 0, i), r->dtype);
        a->end = kiln_cast(r->b, pick(r->b, region, 0, r->count + i), r->dtype);
    }
    if (sizes) scale_to(r, sizes);
}

/* span / (outputs - 1), or `alone` if there is one output. */
static kiln_value *spread(const resize *r, const resized_axis *a, kiln_value *span,
                          kiln_value *alone) {
    kiln_builder *b = r->b;
    kiln_value *gaps = number(r, kiln_dim_plus(a->to, -1));
    kiln_value *coordinate = divide(b, span, maximum_k(b, gaps, 1));
    return kiln_select(b, at_most_k(b, gaps, 0), alone, coordinate);
}

static kiln_value *cropped_coordinates(const resize *r, const resized_axis *a, kiln_value *index) {
    kiln_builder *b = r->b;
    if (!a->start) kiln_invalid(r->c, "tf_crop_and_resize needs a region");
    kiln_value *last = number(r, kiln_dim_plus(a->from, -1)), *share = sub(b, a->end, a->start);
    kiln_value *span = mul(b, mul(b, index, share), last);
    kiln_value *offset = spread(r, a, span, mul_k(b, mul(b, share, last), 0.5));
    return add(b, offset, mul(b, a->start, last));
}

static kiln_value *symmetric_coordinates(const resize *r, const resized_axis *a,
                                         kiln_value *index) {
    kiln_builder *b = r->b;
    kiln_dtype wide = r->mode == NEAREST ? KILN_FLOAT64 : r->dtype;
    kiln_value *from = number(r, a->from), *unrounded = mul(b, a->scale, from);
    kiln_value *lost = one_minus(b, divide(b, number(r, a->to), unrounded));
    kiln_value *offset = kiln_cast(b, mul(b, mul_k(b, from, 0.5), lost), wide);
    kiln_value *centre = add_k(b, kiln_cast(b, index, wide), 0.5);
    centre = divide(b, centre, kiln_cast(b, a->scale, wide));
    return kiln_cast(b, sub_k(b, add(b, offset, centre), 0.5), r->dtype);
}

/* Where in the input each output lies. A coordinate that is whole on paper may round to either
 * side, so each formula has ONNX Runtime's types and order of operations. */
static kiln_value *coordinates(const resize *r, const resized_axis *a, kiln_value *index) {
    kiln_builder *b = r->b;
    kiln_value *zero = kiln_scalar(b, r->dtype, 0);
    if (r->transform == ASYMMETRIC) return divide(b, index, a->scale);
    if (r->transform == ALIGN_CORNERS)
        return spread(r, a, kiln_with_size(b, KILN_MUL, index, kiln_dim_plus(a->from, -1)), zero);
    if (r->transform == TF_CROP_AND_RESIZE) return cropped_coordinates(r, a, index);
    if (r->transform == HALF_PIXEL_SYMMETRIC) return symmetric_coordinates(r, a, index);
    kiln_value *centre = divide(b, add_k(b, index, 0.5), a->scale);
    if (r->transform == TF_HALF_PIXEL_FOR_NN) return centre;
    centre = sub_k(b, centre, 0.5);
    if (r->transform == HALF_PIXEL) return centre;
    return kiln_select(b, at_most_k(b, number(r, a->to), 1), zero, centre);
}

/* 1 or 0. A scale that changes no size moves nothing, as in PyTorch and ONNX Runtime. */
static kiln_dim stays_in_place(const resize *r, const resized_axis *a) {
    if (a->start) return kiln_size(r->b, 0);
    if (a->scale_is_ratio)
        return r->transform == TF_HALF_PIXEL_FOR_NN ? kiln_dim_equal(a->from, a->to)
                                                    : kiln_size(r->b, 0);
    kiln_dim same = kiln_size(r->b, 1);
    for (a = r->axes; a < r->axes + r->count; a++)
        same = kiln_dim_min(same, kiln_dim_equal(a->from, a->to));
    return same;
}

static kiln_value *fetch(const resize *r, const resized_axis *a, kiln_value *x, kiln_value *place) {
    kiln_value *index = kiln_cast(r->b, maximum_k(r->b, place, 0), KILN_INT32);
    return kiln_gather(r->b, x, kiln_with_size(r->b, KILN_MIN, index, kiln_dim_plus(a->from, -1)),
                       a->axis);
}

static kiln_value *nearest(const resize *r, const resized_axis *a, kiln_value *at) {
    static const float tie_width = 1e-6F; /* ONNX Runtime's */
    kiln_builder *b = r->b;
    if (r->rounding == CEIL) return kiln_unary(b, KILN_CEIL, at);
    kiln_value *below = kiln_unary(b, KILN_FLOOR, at);
    if (r->rounding == FLOOR) {
        if (r->c->variant || r->c->opset >= 11) return below;
        kiln_value *shrinks = less_k(b, a->scale, 1);
        return kiln_select(b, shrinks, kiln_unary(b, KILN_CEIL, at), below);
    }
    kiln_value *past_half = sub_k(b, sub(b, at, below), 0.5);
    kiln_value *stays = r->rounding == ROUND_PREFER_FLOOR ? at_most_k(b, past_half, tie_width)
                                                          : less_k(b, past_half, -tie_width);
    return kiln_select(b, stays, below, add_k(b, below, 1));
}

static kiln_value *weight_of(const resize *r, const resized_axis *a, kiln_value *place,
                             kiln_value *distance) {
    kiln_builder *b = r->b;
    kiln_value *weight =
        r->mode == LINEAR
            ? kiln_linear_weight(b, distance)
            : kiln_cubic_weight(b, distance, kiln_float_attribute(r->c, "cubic_coeff_a", -0.75));
    if (!kiln_int_attribute(r->c, "exclude_outside", 0)) return weight;
    return select_k(b, kiln_is_inside(b, place, a->from), weight, 0);
}

static int reach_of(const resize *r) { return r->mode == LINEAR ? 1 : 2; }

static kiln_value *interpolate(const resize *r, const resized_axis *a, kiln_value *x,
                               kiln_value *at) {
    kiln_builder *b = r->b;
    kiln_value *below = kiln_unary(b, KILN_FLOOR, at), *sum = NULL, *total = NULL;
    for (int tap = 1 - reach_of(r); tap <= reach_of(r); tap++) {
        kiln_value *place = add_k(b, below, tap);
        kiln_value *weight =
            kiln_along(b, weight_of(r, a, place, sub(b, place, at)), a->axis, x->shape.rank);
        weight = kiln_cast(b, weight, x->dtype);
        kiln_value *term = mul(b, fetch(r, a, x, place), weight);
        sum = sum ? add(b, sum, term) : term;
        total = total ? add(b, total, weight) : weight;
    }
    return kiln_int_attribute(r->c, "exclude_outside", 0) ? divide(b, sum, total) : sum;
}

/* When shrinking, the filter widens, so the taps become an axis to sum over. */
static kiln_value *filter(const resize *r, const resized_axis *a, kiln_value *x, kiln_value *at) {
    kiln_builder *b = r->b;
    kiln_value *scale = minimum_k(b, a->scale, 1);
    kiln_dim stretch = a->scale_is_ratio
                           ? kiln_dim_div(kiln_dim_plus(kiln_dim_add(a->from, a->to), -1), a->to)
                           : kiln_size_in(r->c, kiln_unary(b, KILN_CEIL, reciprocal(b, scale)), 1);
    kiln_dim reach = kiln_dim_times(stretch, reach_of(r));
    at = kiln_unsqueeze(b, at, 1);
    kiln_value *taps = kiln_with_size(b, KILN_SUB, kiln_iota(b, r->dtype, kiln_dim_times(reach, 2)),
                                      kiln_dim_plus(reach, -1));
    kiln_value *place = add(b, kiln_unary(b, KILN_FLOOR, at), taps);
    kiln_value *weights = weight_of(r, a, place, mul(b, sub(b, place, at), scale));
    weights = kiln_cast(b, divide(b, weights, kiln_reduce(b, KILN_COMBINE_SUM, weights, 1U << 1)),
                        x->dtype);
    for (int axis = a->axis + 1; axis < x->shape.rank; axis++)
        weights = kiln_unsqueeze(b, weights, weights->shape.rank);
    kiln_value *terms = mul(b, fetch(r, a, x, place), weights);
    return kiln_squeeze(b, kiln_reduce(b, KILN_COMBINE_SUM, terms, 2U << a->axis), a->axis + 1);
}

static kiln_value *resize_axis(const resize *r, const resized_axis *a, kiln_value *x,
                               kiln_value **inside) {
    kiln_builder *b = r->b;
    kiln_value *index = kiln_iota(b, r->dtype, a->to), *at = coordinates(r, a, index);
    kiln_dim stays = stays_in_place(r, a);
    if (!kiln_dim_is(stays, 0))
        at = kiln_select(b, kiln_size_value(b, KILN_BOOL, stays), index, at);
    if (a->start)
        *inside =
            both(b, *inside, kiln_along(b, kiln_is_inside(b, at, a->from), a->axis, x->shape.rank));
    if (r->mode == NEAREST) return fetch(r, a, x, nearest(r, a, at));
    return kiln_int_attribute(r->c, "antialias", 0) ? filter(r, a, x, at)
                                                    : interpolate(r, a, x, at);
}

/* How many times the axis repeats each element, or 0 if that is not what it does. */
static int64_t repeats_of(const resize *r, const resized_axis *a) {
    if (!a->scale_is_ratio || a->start) return 0;
    if (a->to == a->from) return 1;
    bool rounds_down = r->transform == ASYMMETRIC || r->transform == TF_HALF_PIXEL_FOR_NN;
    bool repeats =
        rounds_down ? r->rounding == FLOOR : r->transform != ALIGN_CORNERS && r->rounding < FLOOR;
    int64_t times = kiln_dim_usual(kiln_dim_div(a->to, a->from));
    return r->mode == NEAREST && repeats && kiln_dim_times(a->from, times) == a->to ? times : 0;
}

/* Upsampling by whole factors is a broadcast, which needs no indices. NULL if it is not that. */
static kiln_value *repeat_elements(const resize *r, kiln_value *x) {
    int64_t times[KILN_MAX_RANK] = {1, 1, 1, 1, 1, 1, 1, 1};
    int rank = x->shape.rank;
    for (const resized_axis *a = r->axes; a < r->axes + r->count; a++) {
        times[a->axis] = repeats_of(r, a);
        rank += times[a->axis] > 1;
        if (!times[a->axis] || rank > KILN_MAX_RANK) return NULL;
    }
    kiln_shape single = {rank}, copies = {rank}, result = x->shape;
    for (int axis = 0, at = 0; axis < x->shape.rank; axis++, at++) {
        single.dim[at] = copies.dim[at] = size_of(x, axis);
        if (times[axis] == 1) continue;
        single.dim[++at] = kiln_size(r->b, 1);
        copies.dim[at] = kiln_size(r->b, times[axis]);
        result.dim[axis] = kiln_dim_times(size_of(x, axis), times[axis]);
    }
    return kiln_reshape(r->b, kiln_broadcast(r->b, kiln_reshape(r->b, x, &single), &copies),
                        &result);
}

static kiln_value *lower_resize(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 1, KILN_MAX_RANK);
    bool legacy = c->variant || c->opset < 11;
    resize r = {c,
                b,
                working_type(x->dtype),
                kiln_choice_attribute(c, "mode", "nearest|linear|cubic|bilinear"),
                ASYMMETRIC,
                FLOOR};
    if (r.mode > CUBIC) r.mode = LINEAR;
    if (!legacy) {
        r.transform = kiln_choice_attribute(
            c, "coordinate_transformation_mode",
            "half_pixel|asymmetric|pytorch_half_pixel|align_corners|half_pixel_symmetric|tf_half_pixel_for_nn|tf_crop_and_resize");
        r.rounding = kiln_choice_attribute(c, "nearest_mode",
                                           "round_prefer_floor|round_prefer_ceil|floor|ceil");
    }
    plan_axes(&r, x, legacy);
    kiln_value *y = repeat_elements(&r, x);
    if (y) return y;

    bool rounds = r.mode != NEAREST && !kiln_dtype_is_float(x->dtype);
    kiln_value *inside = kiln_scalar(b, KILN_BOOL, 1);
    y = rounds ? widened(b, x) : x;
    for (const resized_axis *a = r.axes; a < r.axes + r.count; a++)
        if (repeats_of(&r, a) != 1) y = resize_axis(&r, a, y, &inside);
    if (r.transform == TF_CROP_AND_RESIZE)
        y = select_k(b, inside, y, kiln_float_attribute(c, "extrapolation_value", 0));
    return rounds ? kiln_cast(b, kiln_unary(b, KILN_ROUND, y), x->dtype) : y;
}

const kiln_operator kiln_resize_operators[] = {
    {"Resize", lower_resize, false},
    {"Upsample", lower_resize, true},
    {0},
};
