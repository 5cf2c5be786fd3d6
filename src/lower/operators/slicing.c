/* Cutting, joining and padding. */
#include "lower/operators/operators.h"

#include "base/numbers.h"

/* Slice's bounds are often the largest integers, meaning "to the end". Where the length of their
 * list is open, it is taken to be `count`. */
static kiln_dim_span slice_bounds(kiln_call *c, kiln_value *list, size_t count) {
    if (!kiln_shape_is_constant(&list->shape)) {
        kiln_dim length = kiln_size(c->b, (int64_t)count);
        kiln_require_equal(c->b, kiln_element_count(c->b, list), length,
                           "its bounds must be as many as its axes, or one if it names none");
        list = kiln_reshape(c->b, list, SHAPE(length));
    }
    if (!kiln_known_sizes(c->b, list))
        list = clamp_k(c->b, list, -KILN_LARGEST_SIZE, KILN_LARGEST_SIZE);
    return kiln_sizes_in(c, list, -KILN_LARGEST_SIZE);
}

static kiln_dim place_bound(kiln_builder *b, kiln_dim bound, kiln_dim size, kiln_dim first,
                            kiln_dim last) {
    if (kiln_dim_lowest(bound) >= KILN_LARGEST_SIZE) return last;
    if (kiln_dim_highest(bound) <= -KILN_LARGEST_SIZE) return kiln_dim_min(first, last);
    bound = choose_size(kiln_dim_less(bound, kiln_size(b, 0)), kiln_dim_add(bound, size), bound);
    return kiln_dim_min(kiln_dim_max(bound, first), last);
}

static kiln_value *slice_axis(kiln_call *c, kiln_value *x, int axis, kiln_dim start, kiln_dim end,
                              kiln_dim step) {
    kiln_builder *b = c->b;
    kiln_dim zero = kiln_size(b, 0), size = size_of(x, axis);
    kiln_require_equal(b, kiln_dim_equal(step, zero), zero, "a step must not be 0");
    kiln_dim backwards = kiln_dim_less(step, zero), last = kiln_dim_sub(size, backwards);
    start = place_bound(b, start, size, zero, last);
    end = place_bound(b, end, size, kiln_dim_sub(zero, backwards), last);
    if (kiln_dim_is_constant(step)) {
        int64_t stride =
            kiln_max(kiln_min(kiln_dim_usual(step), KILN_LARGEST_SIZE), -KILN_LARGEST_SIZE);
        kiln_dim span = stride > 0 ? kiln_dim_sub(end, start) : kiln_dim_sub(start, end);
        kiln_dim count = kiln_dim_ceil_div(span, stride > 0 ? stride : -stride);
        return kiln_slice(b, x, axis, start, kiln_dim_max(count, zero), stride);
    }
    kiln_dim count = kiln_dim_sub(zero, kiln_dim_div(kiln_dim_sub(start, end), step));
    kiln_value *index =
        kiln_with_size(b, KILN_MUL, kiln_iota(b, KILN_INT64, kiln_dim_max(count, zero)), step);
    return kiln_gather(b, x, kiln_with_size(b, KILN_ADD, index, start), axis);
}

static kiln_value *lower_slice(kiln_call *c) {
    kiln_value *x = kiln_input(c, 0), *step_list = kiln_optional_input(c, 4);
    kiln_value *start_list = kiln_attribute_or_input(c, "starts", 1),
               *end_list = kiln_attribute_or_input(c, "ends", 2);
    if (!start_list || !end_list) kiln_invalid(c, "it needs starts and ends");
    kiln_ints axes = kiln_fixed_ints(c, kiln_attribute_or_input(c, "axes", 3));
    size_t count = axes.count ? axes.count : 1;
    kiln_dim_span starts = slice_bounds(c, start_list, count),
                  ends = slice_bounds(c, end_list, count);
    kiln_dim_span steps = step_list ? slice_bounds(c, step_list, count) : (kiln_dim_span){0};
    if (ends.count != starts.count || (axes.count && axes.count != starts.count) ||
        (steps.count && steps.count != starts.count))
        kiln_invalid(c, "its starts, ends, axes and steps differ in length");
    for (size_t i = 0; i < starts.count; i++) {
        int axis = kiln_checked_axis(c, axes.count ? axes.items[i] : (int64_t)i, x->shape.rank);
        x = slice_axis(c, x, axis, starts.items[i], ends.items[i],
                       steps.count ? steps.items[i] : kiln_size(c->b, 1));
    }
    return x;
}

static kiln_value *lower_split(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input(c, 0), *list = kiln_attribute_or_input(c, "split", 1);
    int axis = kiln_axis_attribute(c, 0, x->shape.rank);
    kiln_dim_span sizes = list ? kiln_sizes_in(c, list, 0) : (kiln_dim_span){0};
    if (sizes.count && sizes.count != c->out_count)
        kiln_invalid(c, "it has %zu sizes for %zu outputs", sizes.count, c->out_count);
    kiln_dim whole = size_of(x, axis), start = kiln_size(b, 0);
    kiln_dim share = kiln_dim_ceil_div(whole, (int64_t)c->out_count);
    for (size_t i = 0; i < c->out_count; i++) {
        kiln_dim size = sizes.count            ? sizes.items[i]
                        : i + 1 < c->out_count ? share
                                               : kiln_dim_sub(whole, start);
        c->out[i].tensor = kiln_slice(b, x, axis, start, size, 1);
        start = kiln_dim_add(start, size);
    }
    kiln_require_equal(b, start, whole, "the parts must add up to the whole");
    return NULL;
}

/* PyTorch lets a tensor of shape [0] be joined to one of any shape. */
static kiln_value *lower_concat(kiln_call *c) {
    kiln_values parts = {0};
    for (size_t i = 0; i < c->in_count; i++) {
        kiln_value *part = kiln_input(c, i);
        if (part->shape.rank != 1 || !kiln_dim_is(size_of(part, 0), 0))
            KILN_PUSH(c->arena, &parts, part);
    }
    if (!parts.count) return kiln_input(c, 0);
    return kiln_concat(c->b, parts.items, parts.count,
                       kiln_axis_attribute(c, 1, parts.items[0]->shape.rank));
}

enum { PAD_CONSTANT, PAD_EDGE, PAD_REFLECT, PAD_WRAP };

static kiln_value *pad_from_inside(kiln_builder *b, kiln_value *x, int axis, kiln_dim before,
                                   kiln_dim after, int mode) {
    kiln_dim size = size_of(x, axis), zero = kiln_size(b, 0);
    kiln_dim cut_before = kiln_dim_min(before, zero), cut_after = kiln_dim_min(after, zero);
    kiln_dim count = kiln_dim_add(size, kiln_dim_add(before, after));
    size = kiln_dim_add(size, kiln_dim_add(cut_before, cut_after));
    x = kiln_slice(b, x, axis, kiln_dim_sub(zero, cut_before), size, 1);
    kiln_value *index =
        kiln_with_size(b, KILN_SUB, kiln_iota(b, KILN_INT32, count), kiln_dim_max(before, zero));
    if (mode == PAD_EDGE) index = kiln_clamp_inside(b, index, size);
    if (mode == PAD_WRAP) index = kiln_with_size(b, KILN_MOD, index, size);
    if (mode == PAD_REFLECT) {
        kiln_value *period = kiln_size_value(
            b, KILN_INT32,
            kiln_dim_max(kiln_dim_times(kiln_dim_plus(size, -1), 2), kiln_size(b, 1)));
        index = modulo(b, index, period);
        index = minimum(b, index, sub(b, period, index));
    }
    return kiln_gather(b, x, index, axis);
}

static kiln_value *lower_pad(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input(c, 0),
               *list = kiln_attribute_or_input(c, c->opset < 2 ? "paddings" : "pads", 1);
    kiln_axes axes = kiln_fixed_axes(c, kiln_optional_input(c, 3), x->shape.rank);
    kiln_dim_span pads = kiln_sizes_in(c, list ? list : kiln_input(c, 1), -KILN_LARGEST_SIZE);
    if (pads.count != 2 * (size_t)axes.count)
        kiln_invalid(c, "it has %zu pads for %d axes", pads.count, axes.count);
    kiln_dim before[KILN_MAX_RANK], after[KILN_MAX_RANK];
    for (int axis = 0; axis < KILN_MAX_RANK; axis++) before[axis] = after[axis] = kiln_size(b, 0);
    for (int i = 0; i < axes.count; i++) {
        before[axes.items[i]] = pads.items[i];
        after[axes.items[i]] = pads.items[axes.count + i];
    }
    int mode = kiln_choice_attribute(c, "mode", "constant|edge|reflect|wrap");
    if (mode == PAD_CONSTANT)
        return kiln_pad(b, x, before, after,
                        kiln_scalar_input(c, 2, x->dtype, kiln_float_attribute(c, "value", 0)));
    for (int axis = 0; axis < x->shape.rank; axis++)
        if (!kiln_dim_is(before[axis], 0) || !kiln_dim_is(after[axis], 0))
            x = pad_from_inside(b, x, axis, before[axis], after[axis], mode);
    return x;
}

static kiln_value *lower_center_crop_pad(kiln_call *c) {
    kiln_value *x = kiln_input(c, 0);
    kiln_axes axes = kiln_fixed_axes(c, kiln_attribute_or_input(c, "axes", 2), x->shape.rank);
    kiln_shape sizes = kiln_shape_in(c, kiln_input(c, 1), 0);
    if (sizes.rank != axes.count)
        kiln_invalid(c, "it has %d sizes for %d axes", sizes.rank, axes.count);
    for (int i = 0; i < axes.count; i++) {
        kiln_dim growth = kiln_dim_sub(sizes.dim[i], size_of(x, axes.items[i]));
        kiln_dim shrinks = kiln_dim_less(growth, kiln_size(c->b, 0));
        x = kiln_pad_axis(c->b, x, axes.items[i],
                          kiln_dim_floor_div(kiln_dim_add(growth, shrinks), 2), sizes.dim[i], 0);
    }
    return x;
}

/* `border` is left, top, right, bottom; `scale` is the height and width to keep. */
static kiln_value *lower_crop(kiln_call *c) {
    kiln_value *x = kiln_input_of_rank(c, 0, 4, 4);
    kiln_ints border = kiln_ints_attribute(c, "border"), kept = kiln_ints_attribute(c, "scale");
    if (border.count != 4 || (kept.count && kept.count != 2))
        kiln_invalid(c, "it needs four borders, and two sizes or none");
    for (int i = 0; i < 2; i++) {
        kiln_dim start = kiln_size(c->b, border.items[1 - i]);
        kiln_dim inside = kiln_dim_sub(kiln_dim_sub(size_of(x, 2 + i), start),
                                       kiln_size(c->b, border.items[3 - i]));
        x = kiln_slice(c->b, x, 2 + i, start, kept.count ? kiln_size(c->b, kept.items[i]) : inside,
                       1);
    }
    return x;
}

const kiln_operator kiln_slicing_operators[] = {
    {"CenterCropPad", lower_center_crop_pad},
    {"Concat", lower_concat},
    {"Crop", lower_crop},
    {"DynamicSlice", lower_slice},
    {"Pad", lower_pad},
    {"Slice", lower_slice},
    {"Split", lower_split},
    {0},
};
