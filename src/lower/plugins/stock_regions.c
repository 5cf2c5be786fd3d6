/* Stock plugins that pool regions of interest: upright or rotated, from one map or a pyramid. */
#include "lower/operators/bilinear.h"
#include "lower/plugins/stock.h"

/* Samples have the axes [region, bin y, bin x, sample y, sample x]. */
enum { FIRST_BIN_AXIS = 1, FIRST_SAMPLE_AXIS = 3, RANK = 5 };

/* Lengths are in pixels of the region's own map, y first. */
typedef struct {
    kiln_planes planes;
    kiln_value *start[2], *extent[2];
    kiln_value *centre[2], *angle; /* if rotated; `start` is then relative to the centre */
    int64_t bins[2], samples;      /* along each side of a bin; 0 for about one a pixel */
    bool from_edge;                /* a sample lies at the start of its share, not in the middle */
    bool takes_max;
    kiln_border border;
} regions;

static void rotate(kiln_builder *b, kiln_value *angle, kiln_value *const *centre, kiln_value **at) {
    kiln_value *cosine = kiln_unary(b, KILN_COS, angle), *sine = kiln_unary(b, KILN_SIN, angle);
    kiln_value *y = add(b, centre[0], mul(b, at[0], cosine));
    kiln_value *x = add(b, centre[1], mul(b, at[0], sine));
    at[0] = sub(b, y, mul(b, at[1], sine));
    at[1] = add(b, x, mul(b, at[1], cosine));
}

/* [region, channel, bin y, bin x] */
static kiln_value *pool(kiln_call *c, const regions *r) {
    kiln_builder *b = c->b;
    kiln_dtype dtype = r->start[0]->dtype;
    kiln_value *at[2], *exists = kiln_scalar(b, KILN_BOOL, 1), *share = kiln_scalar(b, dtype, 1);
    for (int i = 0; i < 2; i++) {
        kiln_value *bin = divide_k(b, r->extent[i], (double)r->bins[i]);
        kiln_value *count = r->samples > 0 ? kiln_scalar(b, dtype, (double)r->samples)
                                           : maximum_k(b, kiln_unary(b, KILN_CEIL, bin),
                                                       r->border == KILN_BORDER_REPEATS);
        kiln_value *most = kiln_reduce(b, KILN_COMBINE_MAX, flatten(b, count), 1);
        kiln_value *index = kiln_iota_along(b, dtype, kiln_size_in(c, maximum_k(b, most, 1), 1),
                                            FIRST_SAMPLE_AXIS + i, RANK);
        if (r->samples <= 0) exists = both(b, exists, less(b, index, count));
        count = maximum_k(b, count, 1);
        share = divide(b, share, count);
        at[i] = kiln_iota_along(b, dtype, kiln_size(b, r->bins[i]), FIRST_BIN_AXIS + i, RANK);
        at[i] = add(b, r->start[i], mul(b, at[i], bin));
        at[i] =
            add(b, at[i], divide(b, mul(b, add_k(b, index, r->from_edge ? 0 : 0.5), bin), count));
    }
    if (r->angle) rotate(b, r->angle, r->centre, at);
    uint32_t axes = axes_between(FIRST_SAMPLE_AXIS, RANK);
    kiln_value *y = kiln_sample_bilinear(b, &r->planes, at, r->border,
                                         r->takes_max ? NULL : select_k(b, exists, share, 0));
    if (r->takes_max) {
        y = select_k(b, kiln_unsqueeze(b, exists, exists->shape.rank), y, -INFINITY);
        y = kiln_reduce(b, KILN_COMBINE_MAX, y, axes);
        y = select_k(b, negation(b, equal_k(b, y, -INFINITY)), y, 0);
    } else {
        y = kiln_reduce(b, KILN_COMBINE_SUM, y, axes);
    }
    return kiln_move_axis(b, kiln_drop_axes(b, y, axes), 3, 1);
}

/* An input whose last axis holds the `width` numbers of a region, as one value for each. */
static void read_columns(kiln_call *c, size_t index, int width, kiln_value **columns) {
    kiln_builder *b = c->b;
    kiln_value *rows = widened(b, kiln_input_of_rank(c, index, 2, 3));
    int last = rows->shape.rank - 1;
    kiln_require_equal(b, size_of(rows, last), kiln_size(b, width),
                       "a region has the wrong count of numbers");
    for (int i = 0; i < width; i++) columns[i] = kiln_along(b, pick(b, rows, last, i), 0, RANK);
}

static kiln_values read_maps(kiln_call *c, size_t first, size_t end) {
    kiln_values maps = {0};
    for (size_t i = first; i == first || i < end; i++) {
        KILN_PUSH(c->arena, &maps, kiln_input_of_rank(c, i, 4, 4));
        kiln_assume_not_empty(c, size_of(maps.items[i - first], 0));
    }
    return maps;
}

/* How many of `count` thresholds the area passes, where each is four times the one before. */
static kiln_value *level_of(kiln_builder *b, kiln_value *area, double threshold, size_t count,
                            kiln_binary_function passes) {
    kiln_value *level = filled(b, KILN_INT32, &area->shape, 0);
    for (size_t i = 0; i < count; i++) {
        kiln_value *bound = kiln_scalar(b, area->dtype, ldexp(threshold, 2 * (int)i));
        level = add(b, level, kiln_cast(b, kiln_binary(b, passes, bound, area), KILN_INT32));
    }
    return level;
}

/* mmcv's regions are an image's number, then two corners or a centre, a size and an angle. */
enum { ROTATED = 1, PYRAMID = 2 };

/* Sets the planes, and returns the factor from the image's pixels to theirs. */
static kiln_value *choose_maps(kiln_call *c, regions *r, kiln_value *image) {
    kiln_builder *b = c->b;
    kiln_values maps = c->variant & PYRAMID ? read_maps(c, 1, c->in_count) : read_maps(c, 0, 1);
    kiln_dtype dtype = image->dtype;
    kiln_value *level = NULL,
               *scale = kiln_scalar(b, dtype, kiln_float_attribute(c, "spatial_scale", 1));
    if (c->variant & PYRAMID) {
        double side = (2 - 1e-6) * (double)kiln_count_attribute(c, "finest_scale", 56);
        level = level_of(b, mul(b, r->extent[0], r->extent[1]), side * side, maps.count - 1,
                         KILN_LESS_EQUAL);
        kiln_value *strides = kiln_list(
            b, KILN_FLOAT32, kiln_floats_field(c, "featmap_strides", maps.count), maps.count);
        scale = kiln_gather(b, reciprocal(b, kiln_cast(b, strides, dtype)), level, 0);
    }
    /* Padding among the proposals has the number -1. */
    image = kiln_image_numbers(b, maximum_k(b, image, 0), maps.items[0]);
    r->planes = kiln_planes_of(c, maps.items, maps.count, level, image);
    return scale;
}

static regions read_mmcv_regions(kiln_call *c, const char *height_name, const char *width_name) {
    kiln_builder *b = c->b;
    bool rotated = c->variant & ROTATED, pyramid = c->variant & PYRAMID;
    bool aligned = kiln_int_attribute(c, "aligned", 1);
    kiln_value *column[6];
    read_columns(c, !pyramid, 5 + rotated, column);
    regions r = {
        .bins = {kiln_count_attribute(c, height_name, 7), kiln_count_attribute(c, width_name, 7)},
        .samples =
            (int64_t)fmin(fmax(kiln_float_attribute(c, "sampling_ratio", 0), 0), KILN_LARGEST_SIZE),
        .border = KILN_BORDER_REPEATS_ONCE};
    for (int i = 0; i < 2; i++)
        r.extent[i] = rotated ? column[4 - i] : sub(b, column[4 - i], column[2 - i]);
    kiln_value *scale = choose_maps(c, &r, column[0]);
    double growth = kiln_float_attribute(c, "roi_scale_factor", -1);
    for (int i = 0; i < 2; i++) {
        kiln_value *origin = column[2 - i], *extent = r.extent[i];
        if (growth > 0 && rotated) extent = mul_k(b, extent, growth);
        if (growth > 0 && !rotated) {
            extent = sub_k(b, mul_k(b, add_k(b, extent, 1), growth), 1);
            origin = sub(b, origin, mul_k(b, sub(b, extent, r.extent[i]), 0.5));
        }
        r.start[i] = r.centre[i] = sub_k(b, mul(b, origin, scale), aligned ? 0.5 : 0);
        r.extent[i] = maximum_k(b, mul(b, extent, scale), !aligned || (rotated && pyramid));
        if (rotated) r.start[i] = mul_k(b, r.extent[i], -0.5);
    }
    if (rotated) r.angle = scale_k(b, column[5], kiln_int_attribute(c, "clockwise", 0) ? -1 : 1);
    return r;
}

static kiln_value *mmcv_roi_align(kiln_call *c) {
    regions r = read_mmcv_regions(c, "output_height", "output_width");
    r.takes_max =
        !kiln_int_attribute(c, "pool_mode", 1) || kiln_choice_attribute(c, "mode", "avg|max");
    return pool(c, &r);
}

/* Each bin moves by a share of the region's size. */
static kiln_value *deform_roi_pool(kiln_call *c) {
    kiln_builder *b = c->b;
    regions r = read_mmcv_regions(c, "pooled_height", "pooled_width");
    kiln_value *offsets = kiln_optional_input(c, 2);
    for (int i = 0; i < 2 && offsets && offsets->shape.rank == 4; i++) {
        kiln_value *move = kiln_cast(b, pick(b, offsets, 1, 1 - i), r.start[i]->dtype);
        move = mul(b, kiln_unsqueeze(b, kiln_unsqueeze(b, move, 3), 4), r.extent[i]);
        r.start[i] = add(b, r.start[i], mul_k(b, move, kiln_float_attribute(c, "gamma", 0.1F)));
    }
    return pool(c, &r);
}

/* Adds to each pixel the features at the centre of its box, and perhaps at the corners. */
static kiln_value *rotated_feature_align(kiln_call *c) {
    static const float corners[2][5] = {{0, .5F, .5F, -.5F, -.5F}, {0, .5F, -.5F, -.5F, .5F}};
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 4, 4), *boxes = kiln_input_of_rank(c, 1, 4, 4);
    int64_t points = kiln_int_attribute(c, "points", 1);
    if (points != 1 && points != 5) kiln_invalid(c, "it must have 1 or 5 points");
    boxes = kiln_cast(b, boxes, KILN_FLOAT32);
    kiln_value *scaled = mul_k(b, boxes, kiln_float_attribute(c, "spatial_scale", 0.125)), *at[2],
               *centre[2];
    for (int i = 0; i < 2; i++) {
        centre[i] = slice_k(b, scaled, 3, i, 1);
        at[i] = slice_k(b, scaled, 3, 3 - i, 1);
        at[i] = mul(b, at[i], kiln_list(b, KILN_FLOAT32, corners[i], (size_t)points));
    }
    rotate(b, kiln_unary(b, KILN_NEG, slice_k(b, boxes, 3, 4, 1)), centre, at);
    kiln_planes planes =
        kiln_planes_of(c, &x, 1, NULL, kiln_iota_along(b, KILN_INT32, size_of(x, 0), 0, 4));
    kiln_value *y = kiln_sample_bilinear(b, &planes, at, KILN_BORDER_REPEATS_ONCE, NULL);
    y = kiln_squeeze(b, kiln_reduce(b, KILN_COMBINE_SUM, y, 1U << 3), 3);
    return add(b, x, kiln_move_axis(b, y, 3, 1));
}

/* The integral of a pixel's linear weight up to that distance from it. */
static kiln_value *weight_below(kiln_builder *b, kiln_value *distance) {
    distance = clamp_k(b, distance, -1, 1);
    kiln_value *slope = one_minus(b, mul_k(b, kiln_unary(b, KILN_ABS, distance), 0.5));
    return mul(b, distance, slope);
}

/* The exact mean of the interpolated image over each bin, one axis at a time. */
static kiln_value *precise_roi_pool(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 4, 4), *column[5], *weights[2];
    double scale = kiln_float_attribute(c, "spatial_scale", 1);
    read_columns(c, 1, 5, column);
    for (int i = 0; i < 2; i++) {
        int64_t bins = kiln_count_attribute(c, i ? "pooled_width" : "pooled_height", 7);
        kiln_value *start = kiln_along(b, mul_k(b, column[2 - i], scale), 0, 4);
        kiln_value *bin = kiln_along(b, sub(b, column[4 - i], column[2 - i]), 0, 4);
        bin = mul_k(b, maximum_k(b, bin, 0), scale / (double)bins);
        start = add(b, start,
                    mul(b, bin, kiln_iota_along(b, bin->dtype, kiln_size(b, bins), 2 + i, 4)));
        start = sub(b, start, kiln_iota_along(b, bin->dtype, size_of(x, 2 + i), 3 - i, 4));
        kiln_value *share = weight_below(b, add(b, start, bin));
        share = divide(b, sub(b, share, weight_below(b, start)), maximum_k(b, bin, 1e-30));
        weights[i] = kiln_cast(b, share, x->dtype);
    }
    x = kiln_gather(b, x, kiln_image_numbers(b, flatten(b, column[0]), x), 0);
    return kiln_matmul(b, kiln_matmul(b, weights[0], x), weights[1]);
}

/* The largest of a few samples along each side of each box: top, left, bottom and right, which each
 * have a quarter of the channels. Samples have the axes [image, box, side, sample]. */
static kiln_value *border_align(kiln_call *c) {
    static const int32_t ends[2][2][4] = {{{1, 1, 3, 3}, {1, 3, 3, 1}},
                                          {{0, 0, 2, 2}, {2, 0, 0, 2}}};
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 4, 4),
               *boxes = widened(b, kiln_input_of_rank(c, 1, 3, 3)), *at[2];
    int64_t steps = kiln_count_attribute(c, "pool_size", 0);
    kiln_dim batch = size_of(x, 0), sides = kiln_dim_times(batch, 4), one = kiln_size(b, 1);
    kiln_require_equal(b, size_of(boxes, 2), kiln_size(b, 4), "a box must have 4 numbers");
    x = kiln_reshape(
        b, x, SHAPE(sides, kiln_dim_floor_div(size_of(x, 1), 4), size_of(x, 2), size_of(x, 3)));
    kiln_value *share =
        divide_k(b, kiln_iota(b, boxes->dtype, kiln_size(b, steps + 1)), (double)steps);
    for (int i = 0; i < 2; i++) {
        kiln_value *end[2];
        for (int j = 0; j < 2; j++)
            end[j] = kiln_unsqueeze(
                b, kiln_gather(b, boxes, kiln_list(b, KILN_INT32, ends[i][j], 4), 2), 3);
        at[i] = add(b, end[0], mul(b, sub(b, end[1], end[0]), share));
    }
    kiln_value *side =
        kiln_reshape(b, kiln_iota(b, KILN_INT32, sides), SHAPE(batch, one, kiln_size(b, 4), one));
    kiln_planes planes = kiln_planes_of(c, &x, 1, NULL, side);
    kiln_value *y = kiln_sample_bilinear(b, &planes, at, KILN_BORDER_REPEATS_ONCE, NULL);
    return kiln_move_axis(b, kiln_squeeze(b, kiln_reduce(b, KILN_COMBINE_MAX, y, 1U << 3), 3), 3,
                          1);
}

static kiln_value *roi_align(kiln_call *c) {
    const char *rule = kiln_int_attribute(c, "coordinate_transformation_mode", 1)
                           ? "half_pixel"
                           : "output_half_pixel";
    const char *mode = kiln_int_attribute(c, "mode", 1) ? "avg" : "max";
    return kiln_delegate(
        c, "RoiAlign", kiln_inputs_with(c, kiln_input(c, 0)),
        ATTRIBUTES(WITH_TEXT("coordinate_transformation_mode", rule), WITH_TEXT("mode", mode)));
}

/* TensorRT's regions are [batch, count, 4], with as many for each image. */
static kiln_value *image_of_each(kiln_builder *b, const kiln_value *boxes, const kiln_value *map) {
    kiln_require_equal(b, size_of(boxes, 0), size_of(map, 0),
                       "there must be regions for each image");
    kiln_value *image = kiln_iota_along(b, KILN_INT32, size_of(boxes, 0), 0, 2);
    return flatten(b, kiln_broadcast(b, image, SHAPE(size_of(boxes, 0), size_of(boxes, 1))));
}

static kiln_value *by_image(kiln_builder *b, kiln_value *y, const kiln_value *boxes) {
    return kiln_reshape(
        b, y,
        SHAPE(size_of(boxes, 0), size_of(boxes, 1), size_of(y, 1), size_of(y, 2), size_of(y, 3)));
}

static kiln_value *crop_and_resize(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 4, 4), *boxes = kiln_input_of_rank(c, 1, 3, 4);
    kiln_dim size[] = {kiln_size(b, kiln_count_attribute(c, "crop_height", 0)),
                       kiln_size(b, kiln_count_attribute(c, "crop_width", 0))};
    kiln_value *rows = kiln_reshape(b, boxes, SHAPE(size_between(b, boxes, 0, 2), kiln_size(b, 4)));
    return by_image(b, kiln_crop_and_resize(c, x, rows, image_of_each(b, boxes, x), size, false, 0),
                    boxes);
}

/* The last two numbers of the field. */
static void read_image_size(kiln_call *c, double *size) {
    kiln_ints list = kiln_ints_attribute(c, "image_size");
    if (list.count == 1) kiln_invalid(c, "image_size must have a height and a width");
    for (size_t i = 0; list.count && i < 2; i++) size[i] = (double)list.items[list.count - 2 + i];
    if (size[0] < 1 || size[1] < 1) kiln_invalid(c, "image_size must be positive");
}

/* Sets the planes, and returns each region's level. */
static kiln_value *choose_level(kiln_call *c, regions *r, kiln_value *area, double threshold) {
    kiln_builder *b = c->b;
    kiln_values maps = read_maps(c, 1, c->in_count);
    kiln_value *level = level_of(b, area, threshold, maps.count - 1, KILN_LESS);
    kiln_value *image = image_of_each(b, kiln_input_of_rank(c, 0, 3, 3), maps.items[0]);
    r->planes = kiln_planes_of(c, maps.items, maps.count, level, kiln_along(b, image, 0, RANK));
    return level;
}

static kiln_value *pyramid_roi_align(kiln_call *c) {
    enum { ALIGN_CORNERS = -1, ASYMMETRIC, OUTPUT_HALF_PIXEL, HALF_PIXEL };
    kiln_builder *b = c->b;
    bool legacy = kiln_int_attribute(c, "legacy", 0);
    bool y_first = legacy || kiln_int_attribute(c, "roi_coords_swap", 0);
    bool absolute = !legacy && kiln_int_attribute(c, "roi_coords_absolute", 1);
    bool inclusive = !legacy && kiln_int_attribute(c, "roi_coords_plusone", 0);
    int64_t rule =
        legacy ? ALIGN_CORNERS : kiln_int_attribute(c, "roi_coords_transform", HALF_PIXEL);
    if (rule < ALIGN_CORNERS || rule > HALF_PIXEL)
        kiln_invalid(c, "roi_coords_transform must be from -1 to 2");
    int64_t bins = kiln_count_attribute(c, "pooled_size", 7);
    regions r = {.bins = {bins, bins},
                 .samples = legacy ? 1 : kiln_int_attribute(c, "sampling_ratio", 0),
                 .from_edge = rule <= ASYMMETRIC,
                 .border = KILN_BORDER_REPEATS};
    double image[2] = {1024, 1024}, side = (double)kiln_count_attribute(c, "fpn_scale", 224);
    if (!legacy) read_image_size(c, image);
    kiln_value *column[4], *area = NULL, *end[2];
    read_columns(c, 0, 4, column);
    for (int i = 0; i < 2; i++) {
        kiln_value *one = column[y_first ? i : 1 - i], *other = column[y_first ? 2 + i : 3 - i];
        double whole = absolute ? image[i] : 1;
        r.start[i] = divide_k(b, clamp_k(b, minimum(b, one, other), 0, whole), whole);
        end[i] = divide_k(b, clamp_k(b, maximum(b, one, other), 0, whole), whole);
        kiln_value *length = add_k(b, sub(b, end[i], r.start[i]), inclusive / image[i]);
        area = area ? mul(b, area, length) : length;
    }
    choose_level(c, &r, area, (legacy ? 224 * 224 / 8.0 : side * side / 4) / (image[0] * image[1]));
    for (int i = 0; i < 2; i++) {
        kiln_value *size =
            kiln_cast(b, sub_k(b, r.planes.size[i], rule == ALIGN_CORNERS), area->dtype);
        r.start[i] = mul(b, r.start[i], size);
        r.extent[i] = sub(b, mul(b, end[i], size), r.start[i]);
        if (rule == ALIGN_CORNERS && bins > 1)
            r.extent[i] = mul_k(b, r.extent[i], (double)bins / (double)(bins - 1));
        if (rule == HALF_PIXEL) r.start[i] = sub_k(b, r.start[i], 0.5);
    }
    return by_image(b, pool(c, &r), kiln_input(c, 0));
}

/* The maps have strides of 4, 8 and so on. A region that is empty or leaves the image gives zeros.
 */
static kiln_value *multilevel_crop_and_resize(kiln_call *c) {
    kiln_builder *b = c->b;
    int64_t bins = kiln_count_attribute(c, "pooled_size", 7);
    regions r = {.bins = {bins, bins}, .samples = 1, .border = KILN_BORDER_REPEATS};
    double image[2] = {832, 1344};
    read_image_size(c, image);
    kiln_value *column[4], *valid = kiln_scalar(b, KILN_BOOL, 1);
    read_columns(c, 0, 4, column);
    for (int i = 0; i < 2; i++) {
        r.extent[i] = sub(b, column[2 + i], column[i]);
        valid = both(b, valid, less(b, column[i], column[2 + i]));
        valid = both(b, valid, negation(b, less_k(b, column[i], 0)));
        valid = both(b, valid, at_most_k(b, column[2 + i], image[i]));
    }
    kiln_value *level = choose_level(c, &r, mul(b, r.extent[0], r.extent[1]), 224 * 224 / 4.0);
    kiln_value *stride = kiln_binary(b, KILN_SHIFT_LEFT, kiln_scalar(b, KILN_INT32, 4), level);
    stride = kiln_cast(b, stride, column[0]->dtype);
    for (int i = 0; i < 2; i++) {
        r.start[i] = divide(b, column[i], stride);
        r.extent[i] = divide(b, r.extent[i], stride);
    }
    kiln_value *y = pool(c, &r);
    return by_image(b, select_k(b, kiln_along(b, valid, 0, 4), y, 0), kiln_input(c, 0));
}

const kiln_operator kiln_stock_regions[] = {
    {"CropAndResize", crop_and_resize},
    {"CropAndResizeDynamic", crop_and_resize},
    {"MMCVBorderAlign", border_align},
    {"MMCVDeformRoIPool", deform_roi_pool},
    {"MMCVMultiLevelRoiAlign", mmcv_roi_align, PYRAMID},
    {"MMCVMultiLevelRotatedRoiAlign", mmcv_roi_align, PYRAMID | ROTATED},
    {"MMCVRoIAlignRotated", mmcv_roi_align, ROTATED},
    {"MMCVRoiAlign", mmcv_roi_align},
    {"MMCVRotatedFeatureAlign", rotated_feature_align},
    {"MultilevelCropAndResize_TRT", multilevel_crop_and_resize},
    {"PyramidROIAlign_TRT", pyramid_roi_align},
    {"ROIAlign_TRT", roi_align},
    {"mmcv.PrRoIPool", precise_roi_pool},
    {0},
};
