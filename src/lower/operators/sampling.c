/* Operators that read an image between its pixels. Each works out, for every axis, which pixels to
 * read and with what weights; all then gather rows of channels in the same way. */
#include "lower/operators/bilinear.h"
#include "lower/operators/operators.h"

typedef struct {
    kiln_dim size;
    int count;
    kiln_value *places[4], *weights[4]; /* floats; a place may be outside if its weight is 0 */
} taps;

typedef struct {
    kiln_builder *b;
    kiln_value *rows; /* [images * pixels, channels] */
    const taps *axes;
    int axis_count;
    kiln_binary_function combine;
} sampler;

/* Every choice of a tap on each axis from `axis` on, combined. The channels become a last axis. */
static kiln_value *sample(const sampler *s, int axis, kiln_value *position, kiln_value *weight) {
    kiln_builder *b = s->b;
    if (axis == s->axis_count) {
        weight = kiln_cast(b, kiln_unsqueeze(b, weight, weight->shape.rank), s->rows->dtype);
        return mul(b, kiln_gather(b, s->rows, position, 0), weight);
    }
    const taps *t = &s->axes[axis];
    kiln_value *result = NULL, *start = kiln_with_size(b, KILN_MUL, position, t->size);
    for (int i = 0; i < t->count; i++) {
        kiln_value *place =
            add(b, start, kiln_clamp_inside(b, kiln_cast(b, t->places[i], KILN_INT32), t->size));
        kiln_value *term =
            sample(s, axis + 1, place, weight ? mul(b, weight, t->weights[i]) : t->weights[i]);
        result = result ? kiln_binary(b, s->combine, result, term) : term;
    }
    return result;
}

enum { NEAREST = 1, LINEAR = 2, CUBIC = 4 };

static taps taps_around(kiln_builder *b, kiln_value *at, kiln_dim size, int count) {
    taps t = {size, count};
    kiln_value *first = kiln_unary(b, count == NEAREST ? KILN_ROUND : KILN_FLOOR, at);
    for (int i = 0; i < count; i++) {
        t.places[i] = add_k(b, first, count == CUBIC ? i - 1 : i);
        kiln_value *distance = sub(b, t.places[i], at);
        t.weights[i] = count == NEAREST  ? kiln_scalar(b, at->dtype, 1)
                       : count == LINEAR ? kiln_linear_weight(b, distance)
                                         : kiln_cubic_weight(b, distance, -0.75);
    }
    return t;
}

static void zero_outside(kiln_builder *b, taps *t) {
    for (int i = 0; i < t->count; i++)
        t->weights[i] = select_k(b, kiln_is_inside(b, t->places[i], t->size), t->weights[i], 0);
}

/* Mirrors at the centres of the outer pixels, or else at their far edges. */
static kiln_value *reflect(kiln_builder *b, kiln_value *at, kiln_dim size, bool at_centres) {
    double edge = at_centres ? 0 : 0.5;
    kiln_value *period = kiln_size_value(
        b, at->dtype,
        kiln_dim_max(kiln_dim_times(kiln_dim_plus(size, -at_centres), 2), kiln_size(b, 1)));
    kiln_value *phase = modulo(b, add_k(b, at, edge), period);
    return sub_k(b, minimum(b, phase, sub(b, period, phase)), edge);
}

static taps grid_taps(kiln_call *c, kiln_value *unit, kiln_dim size) {
    enum { ZEROS, BORDER, REFLECTION };
    static const int tap_counts[] = {LINEAR, LINEAR, NEAREST, CUBIC, CUBIC};
    kiln_builder *b = c->b;
    int count =
        tap_counts[kiln_choice_attribute(c, "mode", "linear|bilinear|nearest|cubic|bicubic")];
    int padding = kiln_choice_attribute(c, "padding_mode", "zeros|border|reflection");
    bool corners = kiln_int_attribute(c, "align_corners", 0);
    kiln_value *at = kiln_with_size(b, KILN_MUL, add_k(b, unit, 1), kiln_dim_plus(size, -corners));
    at = mul_k(b, corners ? at : sub_k(b, at, 1), 0.5);
    if (padding == REFLECTION && count == NEAREST) at = reflect(b, at, size, corners);
    taps t = taps_around(b, at, size, count);
    if (padding == ZEROS) zero_outside(b, &t);
    for (int i = 0; padding == REFLECTION && i < count; i++)
        t.places[i] = reflect(b, t.places[i], size, corners);
    return t;
}

static kiln_value *lower_grid_sample(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 3, 5);
    int rank = x->shape.rank, spatial = rank - 2;
    kiln_value *grid = widened(b, kiln_input_of_rank(c, 1, rank, rank));
    kiln_require_equal(b, size_of(grid, -1), kiln_size(b, spatial),
                       "the grid needs a coordinate for each spatial axis");
    taps axes[3];
    for (int i = 0; i < spatial; i++)
        axes[i] = grid_taps(c, pick(b, grid, rank - 1, spatial - 1 - i), size_of(x, 2 + i));
    sampler s = {
        b, kiln_pixel_rows(b, kiln_dtype_is_float(x->dtype) ? x : kiln_cast(b, x, KILN_FLOAT64)),
        axes, spatial, KILN_ADD};
    kiln_value *y = sample(&s, 0, kiln_iota_along(b, KILN_INT32, size_of(x, 0), 0, rank - 1), NULL);
    return kiln_cast(b, kiln_move_axis(b, y, rank - 1, 1), x->dtype);
}

static kiln_value *lower_affine_grid(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *theta = kiln_input_of_rank(c, 0, 3, 3);
    kiln_shape shape = kiln_shape_in(c, kiln_input(c, 1), 0);
    int spatial = shape.rank - 2, rank = shape.rank;
    if (spatial != 2 && spatial != 3) kiln_invalid(c, "its size must have 4 or 5 elements");
    bool corners = kiln_int_attribute(c, "align_corners", 0);
    kiln_value *matrices = widened(b, theta);
    for (int i = 0; i < spatial; i++) matrices = kiln_unsqueeze(b, matrices, 1);
    kiln_value *grid = pick(b, matrices, rank, spatial);
    for (int i = 0; i < spatial; i++) {
        kiln_dim size = shape.dim[2 + i],
                 gaps = kiln_dim_max(kiln_dim_plus(size, -corners), kiln_size(b, 1));
        kiln_value *index =
            add_k(b, mul_k(b, kiln_iota_along(b, grid->dtype, size, 1 + i, rank), 2), !corners);
        kiln_value *unit = sub_k(b, kiln_with_size(b, KILN_DIV, index, gaps), 1);
        grid = add(b, grid, mul(b, pick(b, matrices, rank, spatial - 1 - i), unit));
    }
    return kiln_cast(b, grid, theta->dtype);
}

/* RoiAlign's samples have the axes [region, bin y, bin x, sample y, sample x]. */
enum { ROI_RANK = 5, FIRST_BIN_AXIS = 1, FIRST_SAMPLE_AXIS = 3 };

typedef struct {
    taps taps;
    kiln_value *sample_counts, *exists;
} roi_axis;

static roi_axis roi_axis_of(kiln_call *c, kiln_value *regions, int i, kiln_dim size) {
    kiln_builder *b = c->b;
    bool half_pixel = !strcmp(kiln_string_attribute(c, "coordinate_transformation_mode",
                                                    c->opset < 16 ? "" : "half_pixel"),
                              "half_pixel");
    int64_t bins = kiln_count_attribute(c, i ? "output_width" : "output_height", 1),
            ratio = kiln_int_attribute(c, "sampling_ratio", 0);
    regions = sub_k(b, scale_k(b, regions, kiln_float_attribute(c, "spatial_scale", 1)),
                    half_pixel ? 0.5 : 0);
    kiln_value *start = kiln_along(b, pick(b, regions, 1, 1 - i), 0, ROI_RANK);
    kiln_value *extent = sub(b, kiln_along(b, pick(b, regions, 1, 3 - i), 0, ROI_RANK), start);
    kiln_value *bin = divide_k(b, half_pixel ? extent : maximum_k(b, extent, 1), (double)bins);
    roi_axis a = {.sample_counts = ratio > 0 ? kiln_scalar(b, bin->dtype, (double)ratio)
                                             : maximum_k(b, kiln_unary(b, KILN_CEIL, bin), 0)};
    kiln_dim most = kiln_size_in(
        c, maximum_k(b, kiln_reduce(b, KILN_COMBINE_MAX, flatten(b, a.sample_counts), 1), 1), 1);

    kiln_value *index = kiln_iota_along(b, bin->dtype, most, FIRST_SAMPLE_AXIS + i, ROI_RANK);
    a.exists = less(b, index, a.sample_counts);
    a.sample_counts = maximum_k(b, a.sample_counts, 1);
    kiln_value *at =
        add(b, start,
            mul(b, kiln_iota_along(b, bin->dtype, kiln_size(b, bins), FIRST_BIN_AXIS + i, ROI_RANK),
                bin));
    at = add(b, at, divide(b, mul(b, add_k(b, index, 0.5), bin), a.sample_counts));
    kiln_value *near = kiln_is_inside(b, add_k(b, at, 1), kiln_dim_plus(size, 2));
    a.taps = taps_around(b, kiln_clamp_inside(b, at, size), size, LINEAR);
    for (int tap = 0; tap < LINEAR; tap++)
        a.taps.weights[tap] = select_k(b, near, a.taps.weights[tap], 0);
    return a;
}

static kiln_value *lower_roi_align(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 4, 4),
               *regions = widened(b, kiln_input_of_rank(c, 1, 2, 2));
    bool takes_max = kiln_choice_attribute(c, "mode", "avg|max");
    roi_axis rows = roi_axis_of(c, regions, 0, size_of(x, 2)),
             columns = roi_axis_of(c, regions, 1, size_of(x, 3));
    sampler s = {b, kiln_pixel_rows(b, widened(b, x)), (taps[]){rows.taps, columns.taps}, 2,
                 takes_max ? KILN_MAX : KILN_ADD};
    kiln_value *samples =
        sample(&s, 0, kiln_along(b, kiln_image_numbers(b, kiln_input(c, 2), x), 0, ROI_RANK), NULL);
    kiln_value *exists = kiln_unsqueeze(b, both(b, rows.exists, columns.exists), ROI_RANK);
    uint32_t axes = axes_between(FIRST_SAMPLE_AXIS, ROI_RANK);
    kiln_value *y = kiln_reduce(b, takes_max ? KILN_COMBINE_MAX : KILN_COMBINE_SUM,
                                select_k(b, exists, samples, takes_max ? -INFINITY : 0), axes);
    y = takes_max ? select_k(b, negation(b, equal_k(b, y, -INFINITY)), y, 0)
                  : divide(b, y,
                           kiln_along(b, mul(b, rows.sample_counts, columns.sample_counts), 0,
                                      ROI_RANK + 1));
    return kiln_cast(b, kiln_move_axis(b, kiln_drop_axes(b, y, axes), 3, 1), x->dtype);
}

/* [regions, bins, positions]: whether each position on one axis lies in each of MaxRoiPool's bins.
 */
static kiln_value *bin_members(kiln_builder *b, kiln_value *corners, int i, int64_t bins,
                               kiln_dim size) {
    kiln_value *start = kiln_along(b, pick(b, corners, 1, 1 - i), 0, 3);
    kiln_value *extent = sub(b, kiln_along(b, pick(b, corners, 1, 3 - i), 0, 3), start);
    kiln_value *width = divide_k(b, maximum_k(b, add_k(b, extent, 1), 1), (double)bins);
    kiln_value *bin = kiln_iota_along(b, corners->dtype, kiln_size(b, bins), 1, 3);
    kiln_value *offset = sub(b, kiln_iota_along(b, corners->dtype, size, 2, 3), start);
    kiln_value *begun = at_most(b, kiln_unary(b, KILN_FLOOR, mul(b, bin, width)), offset);
    return both(b, begun, less(b, offset, mul(b, add_k(b, bin, 1), width)));
}

/* The maximum over a rectangle is taken one axis at a time. */
static kiln_value *lower_max_roi_pool(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 4, 4),
               *regions = widened(b, kiln_input_of_rank(c, 1, 2, 2));
    kiln_ints bins = kiln_ints_attribute(c, "pooled_shape");
    if (bins.count != 2) kiln_invalid(c, "pooled_shape must have two sizes");
    kiln_value *scaled =
        scale_k(b, slice_k(b, regions, 1, 1, 4), kiln_float_attribute(c, "spatial_scale", 1));
    kiln_value *corners = kiln_unary(b, KILN_FLOOR, add_k(b, kiln_unary(b, KILN_ABS, scaled), 0.5));
    corners = mul(b, corners, kiln_unary(b, KILN_SIGN, scaled));
    kiln_value *y = kiln_gather(b, x, kiln_image_numbers(b, pick(b, regions, 1, 0), x), 0);
    for (int i = 1; i >= 0; i--) {
        kiln_value *members = bin_members(b, corners, i, bins.items[i], size_of(x, 2 + i));
        members = kiln_unsqueeze(b, kiln_unsqueeze(b, members, 1), 3);
        y = kiln_reduce(b, KILN_COMBINE_MAX,
                        select_k(b, members, kiln_unsqueeze(b, y, 2), -INFINITY), 1U << 4);
        y = kiln_squeeze(b, y, 4);
    }
    return select_k(b, negation(b, equal_k(b, y, -INFINITY)), y, 0);
}

/* [taps, outputs]: where the window would read on one axis with no offsets. */
static kiln_value *regular_places(kiln_builder *b, const kiln_window *window, int i,
                                  kiln_dtype dtype) {
    int rank = window->rank;
    kiln_shape all = {2 * rank};
    for (int j = 0; j < rank; j++) {
        all.dim[j] = kiln_size(b, window->size[j]);
        all.dim[rank + j] = window->out[j];
    }
    kiln_value *tap =
        mul_k(b, kiln_iota_along(b, dtype, all.dim[i], i, all.rank), (double)window->dilation[i]);
    kiln_value *start = mul_k(b, kiln_iota_along(b, dtype, window->out[i], rank + i, all.rank),
                              (double)window->stride[i]);
    kiln_value *at =
        kiln_broadcast(b, kiln_with_size(b, KILN_SUB, add(b, start, tap), window->pad[i]), &all);
    return kiln_reshape(b, at,
                        SHAPE(size_between(b, at, 0, rank), size_between(b, at, rank, all.rank)));
}

/* [N * offset groups, taps, outputs, channels in a group] */
static kiln_value *deformed_patches(kiln_call *c, kiln_value *x, const kiln_window *window,
                                    kiln_dim offset_groups) {
    kiln_builder *b = c->b;
    kiln_value *offsets = widened(b, kiln_input(c, 2)), *mask = kiln_optional_input(c, 4),
               *at = NULL;
    kiln_shape grouped = x->shape;
    kiln_dim images = grouped.dim[0] = kiln_dim_mul(size_of(x, 0), offset_groups);
    grouped.dim[1] = kiln_dim_div(size_of(x, 1), offset_groups);
    taps axes[3];
    for (int i = 0; i < window->rank; i++) {
        at = regular_places(b, window, i, offsets->dtype);
        offsets = kiln_reshape(
            b, offsets, SHAPE(images, size_of(at, 0), kiln_size(b, window->rank), size_of(at, 1)));
        at = add(b, at, pick(b, offsets, 2, i));
        axes[i] = taps_around(b, at, size_of(x, 2 + i), LINEAR);
        zero_outside(b, &axes[i]);
    }
    if (mask) mask = kiln_reshape(b, widened(b, mask), &axes[0].places[0]->shape);
    sampler s = {b, kiln_pixel_rows(b, kiln_reshape(b, x, &grouped)), axes, window->rank, KILN_ADD};
    return sample(&s, 0, kiln_iota_along(b, KILN_INT32, images, 0, 3), mask);
}

static kiln_value *lower_deform_conv(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 3, 5), *bias = kiln_optional_input(c, 3);
    kiln_value *w = kiln_input_of_rank(c, 1, x->shape.rank, x->shape.rank);
    kiln_window window = kiln_window_of(c, x->shape.dim + 2, kiln_kernel_of(c, w)).window;
    kiln_dim groups = kiln_size(b, kiln_count_attribute(c, "group", 1)),
             inner = size_between(b, w, 1, w->shape.rank);
    kiln_value *patches =
        deformed_patches(c, x, &window, kiln_size(b, kiln_count_attribute(c, "offset_group", 1)));
    patches = kiln_reshape(b, kiln_move_axis(b, patches, 3, 1),
                           SHAPE(size_of(x, 0), groups, inner, size_of(patches, 2)));
    kiln_value *y = kiln_matmul(
        b, kiln_reshape(b, w, SHAPE(groups, kiln_dim_div(size_of(w, 0), groups), inner)), patches);
    kiln_shape shape = {x->shape.rank, {size_of(x, 0), size_of(w, 0)}};
    for (int i = 0; i < window.rank; i++) shape.dim[2 + i] = window.out[i];
    y = kiln_reshape(b, y, &shape);
    return bias ? add(b, y, kiln_along(b, bias, 1, shape.rank)) : y;
}

const kiln_operator kiln_sampling_operators[] = {
    {"AffineGrid", lower_affine_grid}, {"DeformConv", lower_deform_conv},
    {"GridSample", lower_grid_sample}, {"MaxRoiPool", lower_max_roi_pool},
    {"RoiAlign", lower_roi_align},     {0},
};
