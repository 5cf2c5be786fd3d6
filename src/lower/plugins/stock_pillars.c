/* TensorRT's plugins for PointPillars. Its atomics leave pillars and boxes in any order; here they
 * come in the order of the grid, and unused places hold zeros. */
#include "lower/plugins/stock.h"

/* Writes rows[...,W] to their places in [count,W], but for those that are not `used`. */
static kiln_value *place_rows(kiln_builder *b, kiln_value *rows, kiln_value *places,
                              kiln_value *used, kiln_dim count) {
    kiln_dim width = size_of(rows, -1);
    places = flatten(b, kiln_select(b, used, places, kiln_size_value(b, places->dtype, count)));
    rows = kiln_reshape(b, rows, SHAPE(size_of(places, 0), width));
    return kiln_scatter_rows(b, KILN_COMBINE_REPLACE,
                             filled(b, rows->dtype, SHAPE(count, width), 0), places, rows);
}

/* For places[B,N] among `each` of their own frame, the places among those of all frames. */
static kiln_value *in_batch(kiln_builder *b, kiln_value *places, kiln_dim each) {
    kiln_value *frame = kiln_iota_along(b, KILN_INT32, size_of(places, 0), 0, 2);
    return add(b, places, kiln_with_size(b, KILN_MUL, frame, each));
}

/* bool [B,N]: which of `count` are among the first that input `index` gives for each frame. */
static kiln_value *among_first(kiln_call *c, size_t index, kiln_dim count) {
    kiln_value *counts = kiln_along(c->b, kiln_cast(c->b, kiln_input(c, index), KILN_INT32), 0, 2);
    return less(c->b, kiln_iota(c->b, KILN_INT32, count), counts);
}

static kiln_value *scatter_pillars(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *features = kiln_input_of_rank(c, 0, 3, 3);
    kiln_value *cells = kiln_cast(b, kiln_input_of_rank(c, 1, 3, 3), KILN_INT32);
    kiln_shape grid = kiln_shape_in(c, kiln_weights_field(c, "dense_shape", KILN_INT64, true), 1);
    if (grid.rank != 2) kiln_invalid(c, "dense_shape must have a height and a width");
    kiln_value *used = among_first(c, 2, size_of(features, 1)), *at[2];
    for (int i = 0; i < 2; i++) {
        at[i] = select_k(b, used, pick(b, cells, 2, 2 + i), 0);
        at[i] =
            kiln_cast(b, kiln_validated(b, KILN_VALID_POSITION, at[i], grid.dim[i]), KILN_INT32);
    }
    kiln_dim batch = size_of(features, 0), area = kiln_dim_mul(grid.dim[0], grid.dim[1]);
    kiln_value *places =
        in_batch(b, add(b, kiln_with_size(b, KILN_MUL, at[0], grid.dim[1]), at[1]), area);
    kiln_value *y = place_rows(b, features, places, used, kiln_dim_mul(batch, area));
    return kiln_move_axis(
        b, kiln_reshape(b, y, SHAPE(batch, grid.dim[0], grid.dim[1], size_of(features, 2))), 3, 1);
}

/* Each point's cell of the grid, row by row, or INT32_MAX if it has none. */
static kiln_value *cells_of(kiln_call *c, kiln_value *points, const float *range, const float *size,
                            double columns) {
    kiln_builder *b = c->b;
    kiln_value *inside = among_first(c, 1, size_of(points, 1)), *at[3];
    for (int i = 0; i < 3; i++) {
        kiln_value *x = pick(b, points, 2, i);
        inside = both(b, inside, negation(b, less_k(b, x, range[i])));
        inside = both(b, inside, less_k(b, x, range[3 + i]));
        at[i] = kiln_cast(b, divide_k(b, sub_k(b, x, range[i]), size[i]), KILN_INT32);
    }
    kiln_value *line = mul_k(b, at[1], columns);
    return select_k(b, inside, add(b, line, minimum_k(b, at[0], columns - 1)), INT32_MAX);
}

/* Each point of points[B,V,P,C], then its offsets from its pillar's mean and from its centre. */
static kiln_value *decorate(kiln_builder *b, kiln_value *points, kiln_value *used,
                            kiln_value *cells, const float *range, const float *size) {
    kiln_value *xyz = slice_k(b, points, 3, 0, 3), *parts[3] = {points};
    kiln_value *count = maximum_k(b, kiln_reduce(b, KILN_COMBINE_SUM, used, 1U << 2), 1);
    parts[1] = sub(b, xyz, divide(b, kiln_reduce(b, KILN_COMBINE_SUM, xyz, 1U << 2), count));
    kiln_value *centre = kiln_cast(b, slice_k(b, kiln_reverse(b, cells, 2), 2, 0, 3), KILN_FLOAT32);
    centre = add_k(b, kiln_unsqueeze(b, centre, 2), 0.5);
    centre = mul(b, centre, kiln_list(b, KILN_FLOAT32, size, 3));
    parts[2] = sub(b, xyz, add(b, centre, kiln_list(b, KILN_FLOAT32, range, 3)));
    return mul(b, kiln_concat(b, parts, 3, 3), used);
}

/* Sorting the points by cell puts each pillar's together. */
static kiln_value *generate_voxels(kiln_call *c) {
    kiln_builder *b = c->b;
    const float *range = kiln_floats_field(c, "point_cloud_range", 6),
                *size = kiln_floats_field(c, "voxel_size", 3);
    double columns = round((range[3] - range[0]) / size[0]);
    if (!(columns >= 1 && columns * fmax(1, ceil((range[4] - range[1]) / size[1])) < INT32_MAX))
        kiln_invalid(c, "point_cloud_range and voxel_size must make a grid of 1 to 2^31 cells");
    kiln_dim pillars = kiln_size(b, kiln_count_attribute(c, "max_voxels", 0));
    kiln_dim slots = kiln_size(b, kiln_count_attribute(c, "max_num_points_per_voxel", 0));
    kiln_value *points = kiln_cast(b, kiln_input_of_rank(c, 0, 3, 3), KILN_FLOAT32), *sorted[2];
    kiln_dim batch = size_of(points, 0), count = size_of(points, 1),
             all = kiln_dim_mul(batch, pillars);
    kiln_value *cell = cells_of(c, points, range, size, columns);
    kiln_add_node(b, KILN_OP_TOP_K, &(kiln_attrs){.top_k = {count, false}}, &cell, 1, sorted);
    cell = sorted[0];
    kiln_value *valid = less_k(b, cell, INT32_MAX), *index = kiln_iota(b, KILN_INT32, count);
    kiln_value *is_first =
        both(b, valid, less(b, kiln_pad_axis(b, cell, 1, kiln_size(b, 1), count, -1), cell));
    kiln_value *firsts = kiln_cast(b, is_first, KILN_INT32);
    kiln_value *pillar = sub_k(b, kiln_cumulative(b, KILN_COMBINE_SUM, firsts, 1), 1);
    kiln_value *slot =
        sub(b, index, kiln_cumulative(b, KILN_COMBINE_MAX, mul(b, firsts, index), 1));
    valid = both(b, valid, kiln_with_size(b, KILN_LESS, pillar, pillars));
    pillar = in_batch(b, pillar, pillars);

    cell = kiln_unsqueeze(b, cell, 2);
    kiln_value *row = divide_k(b, cell, columns),
               *cells = kiln_join(b, row, modulo_k(b, cell, columns), 2);
    cells = kiln_pad_axis(b, cells, 2, kiln_size(b, 2), kiln_size(b, 4), 0);
    cells = place_rows(b, cells, pillar, both(b, valid, is_first), all);
    c->out[1].tensor = cells = kiln_reshape(b, cells, SHAPE(batch, pillars, kiln_size(b, 4)));
    c->out[2].tensor = kiln_with_size(
        b, KILN_MIN, flatten(b, kiln_reduce(b, KILN_COMBINE_SUM, firsts, 1U << 1)), pillars);

    kiln_dim width = size_of(points, 2), marked = kiln_dim_plus(width, 1);
    points = kiln_reshape(b, points, SHAPE(kiln_dim_mul(batch, count), width));
    points = kiln_gather(b, points, in_batch(b, kiln_cast(b, sorted[1], KILN_INT32), count), 0);
    points = kiln_pad_axis(b, points, 2, kiln_size(b, 0), marked, 1); /* a 1 marks a used slot */
    valid = both(b, valid, kiln_with_size(b, KILN_LESS, slot, slots));
    slot = add(b, kiln_with_size(b, KILN_MUL, pillar, slots), slot);
    points = kiln_reshape(b, place_rows(b, points, slot, valid, kiln_dim_mul(all, slots)),
                          SHAPE(batch, pillars, slots, marked));
    kiln_value *used = kiln_slice(b, points, 3, width, kiln_size(b, 1), 1);
    points =
        decorate(b, kiln_slice(b, points, 3, kiln_size(b, 0), width, 1), used, cells, range, size);
    return slice_k(b, points, 3, 0, kiln_count_attribute(c, "voxel_feature_num", 10));
}

/* An input [B,H,W,A*K] as [B,H,W,A,K]. */
static kiln_value *by_anchor(kiln_call *c, size_t index, kiln_dim anchors) {
    kiln_value *x = kiln_cast(c->b, kiln_input_of_rank(c, index, 4, 4), KILN_FLOAT32);
    return kiln_reshape(c->b, x,
                        SHAPE(size_of(x, 0), size_of(x, 1), size_of(x, 2), anchors,
                              kiln_dim_div(size_of(x, 3), anchors)));
}

static kiln_value *heading(kiln_call *c, kiln_value *angle, kiln_value *directions) {
    kiln_builder *b = c->b;
    double period = 2 * M_PI / (double)kiln_count_attribute(c, "num_dir_bins", 2);
    double offset = kiln_float_attribute(c, "dir_offset", 0);
    kiln_value *turns = add_k(b, divide_k(b, sub_k(b, angle, offset), period),
                              kiln_float_attribute(c, "dir_limit_offset", 0));
    turns = kiln_unary(b, KILN_FLOOR, turns);
    turns =
        sub(b, kiln_cast(b, kiln_arg_reduce(b, directions, 4, true, true), KILN_FLOAT32), turns);
    return add(b, angle, mul_k(b, turns, period));
}

/* Gives a box's centre, size and heading, then its class and score. */
static kiln_value *decode_boxes(kiln_call *c) {
    kiln_builder *b = c->b;
    const float *range = kiln_floats_field(c, "point_cloud_range", 6);
    kiln_value *anchors = kiln_weights_field(c, "anchors", KILN_FLOAT32, true), *parts[7];
    kiln_dim count = kiln_dim_floor_div(size_of(anchors, 0), 4);
    anchors = kiln_reshape(b, anchors, SHAPE(count, kiln_size(b, 4)));
    kiln_value *logits = by_anchor(c, 0, count), *codes = by_anchor(c, 1, count);
    kiln_value *ground = slice_k(b, anchors, 1, 0, 2), *height = slice_k(b, anchors, 1, 2, 1);
    kiln_value *diagonal =
        kiln_unary(b, KILN_SQRT, kiln_reduce(b, KILN_COMBINE_SUM, mul(b, ground, ground), 1U << 1));
    for (int i = 0; i < 2; i++) {
        kiln_dim size = size_of(codes, 2 - i);
        kiln_value *at =
            mul_k(b, kiln_iota_along(b, KILN_FLOAT32, size, 2 - i, 5), range[3 + i] - range[i]);
        at = add_k(
            b,
            kiln_with_size(b, KILN_DIV, at, kiln_dim_max(kiln_dim_plus(size, -1), kiln_size(b, 1))),
            range[i]);
        parts[i] = add(b, mul(b, slice_k(b, codes, 4, i, 1), diagonal), at);
    }
    kiln_value *bottom = kiln_weights_field(c, "anchor_bottom_height", KILN_FLOAT32, true);
    bottom =
        kiln_look_up(b, bottom, divide_k(b, kiln_iota_along(b, KILN_INT64, count, 0, 2), 2), 0);
    parts[2] = add(b, mul(b, add_k(b, slice_k(b, codes, 4, 2, 1), 0.5), height), bottom);
    parts[3] = kiln_unary(b, KILN_EXP, slice_k(b, codes, 4, 3, 3));
    parts[3] = mul(b, parts[3], slice_k(b, anchors, 1, 0, 3));
    parts[4] = slice_k(b, codes, 4, 6, 1);
    parts[4] = add(b, parts[4], slice_k(b, anchors, 1, 3, 1));
    parts[4] = heading(c, parts[4], by_anchor(c, 2, count));
    parts[5] = kiln_cast(b, kiln_arg_reduce(b, logits, 4, true, false), KILN_FLOAT32);
    parts[6] = kiln_unary(b, KILN_SIGMOID, kiln_reduce(b, KILN_COMBINE_MAX, logits, 1U << 4));

    kiln_dim batch = size_of(codes, 0), each = size_between(b, codes, 1, 4);
    kiln_value *used = kiln_reshape(b, parts[6], SHAPE(batch, each));
    used =
        at_most(b, kiln_scalar(b, KILN_FLOAT32, kiln_float_attribute(c, "score_thresh", 0)), used);
    kiln_value *ones = kiln_cast(b, used, KILN_INT32);
    c->out[1].tensor = flatten(b, kiln_reduce(b, KILN_COMBINE_SUM, ones, 1U << 1));
    kiln_value *places =
        in_batch(b, sub_k(b, kiln_cumulative(b, KILN_COMBINE_SUM, ones, 1), 1), each);
    kiln_value *boxes =
        place_rows(b, kiln_concat(b, parts, 7, 4), places, used, kiln_dim_mul(batch, each));
    return kiln_reshape(b, boxes, SHAPE(batch, each, size_of(boxes, 1)));
}

const kiln_operator kiln_stock_pillars[] = {
    {"DecodeBbox3DPlugin", decode_boxes},
    {"PillarScatterPlugin", scatter_pillars},
    {"VoxelGeneratorPlugin", generate_voxels},
    {0},
};
