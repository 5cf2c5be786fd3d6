/* Operators that read a shape or rearrange a whole tensor. */
#include "lower/operators/operators.h"

#include "base/numbers.h"

static kiln_value *lower_identity(kiln_call *c) {
    if (!c->in_count) kiln_invalid(c, "input 0 is missing");
    c->out[0] = c->in[0];
    return NULL;
}

static int clamped_axis(int64_t axis, int rank) {
    return (int)kiln_min(kiln_max(axis < 0 ? axis + rank : axis, 0), rank);
}

static kiln_value *lower_shape(kiln_call *c) {
    const kiln_shape *shape = &kiln_input(c, 0)->shape;
    int start = clamped_axis(kiln_int_attribute(c, "start", 0), shape->rank);
    int end = clamped_axis(kiln_int_attribute(c, "end", shape->rank), shape->rank);
    return kiln_sizes(c->b, KILN_INT64, SHAPE(kiln_size(c->b, kiln_max(end - start, 0))),
                      shape->dim + start);
}

static kiln_value *lower_size(kiln_call *c) {
    return kiln_size_value(c->b, KILN_INT64, kiln_element_count(c->b, kiln_input(c, 0)));
}

/* In Reshape, 0 copies the input's size. A size computed from shapes is taken as it stands, and the
 * rare run in which that would differ is refused. */
static kiln_dim copy_if_zero(kiln_call *c, kiln_dim size, kiln_dim original) {
    kiln_dim zero = kiln_size(c->b, 0);
    if (kiln_dim_is_constant(size) || kiln_dim_lowest(size) < 0)
        return choose_size(kiln_dim_equal(size, zero), original, size);
    if (size != original && kiln_dim_lowest(size) == 0)
        kiln_require_at_most(c->b, kiln_dim_less(zero, original), size,
                             "a computed size of 0 needs allowzero");
    return size;
}

static kiln_value *lower_reshape(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input(c, 0), *wanted = kiln_attribute_or_input(c, "shape", 1);
    kiln_shape shape = kiln_shape_in(c, wanted ? wanted : kiln_input(c, 1), -1);
    bool copies = !kiln_int_attribute(c, "allowzero", 0);
    kiln_dim one = kiln_size(b, 1), known = one, open[KILN_MAX_RANK], open_count = kiln_size(b, 0);
    for (int axis = 0; axis < shape.rank; axis++) {
        kiln_dim *size = &shape.dim[axis];
        if (copies && axis < x->shape.rank) *size = copy_if_zero(c, *size, size_of(x, axis));
        kiln_assume_not_empty(c, *size);
        open[axis] = kiln_dim_less(*size, kiln_size(b, 0));
        open_count = kiln_dim_add(open_count, open[axis]);
        /* max(size, -size) keeps the product one term where a size may turn out to be -1 */
        known = kiln_dim_mul(known, kiln_dim_max(*size, kiln_dim_times(*size, -1)));
    }
    kiln_require_at_most(b, open_count, one, "only one size may be -1");
    kiln_dim rest = kiln_dim_div(kiln_element_count(b, x), known);
    for (int axis = 0; axis < shape.rank; axis++)
        shape.dim[axis] = kiln_dim_is_constant(open[axis])
                              ? choose_size(open[axis], rest, shape.dim[axis])
                              : kiln_dim_max(shape.dim[axis], kiln_dim_mul(open[axis], rest));
    return kiln_reshape(b, x, &shape);
}

static kiln_value *lower_flatten(kiln_call *c) {
    kiln_value *x = kiln_input(c, 0);
    int rank = x->shape.rank;
    int axis = kiln_int_attribute(c, "axis", 1) == rank ? rank : kiln_axis_attribute(c, 1, rank);
    return kiln_reshape(c->b, x,
                        SHAPE(size_between(c->b, x, 0, axis), size_between(c->b, x, axis, rank)));
}

/* With no axes given, the sizes decide the rank. */
static kiln_value *without_ones(kiln_call *c, kiln_value *x) {
    uint32_t axes = 0;
    for (int axis = 0; axis < x->shape.rank; axis++) {
        kiln_dim size = size_of(x, axis);
        int goes = kiln_ask(c, kiln_dim_equal(size, kiln_size(c->b, 1)),
                            kiln_dim_usual(size) == 1 && !kiln_dim_is_late(size));
        if (goes < 0) return NULL;
        axes |= (uint32_t)goes << axis;
    }
    kiln_shape shape = {0};
    for (int axis = 0; axis < x->shape.rank; axis++)
        if (!(axes >> axis & 1)) shape.dim[shape.rank++] = size_of(x, axis);
    return kiln_reshape(c->b, x, &shape);
}

static kiln_value *lower_squeeze(kiln_call *c) {
    kiln_value *x = kiln_input(c, 0), *list = kiln_attribute_or_input(c, "axes", 1);
    if (!kiln_fixed_ints(c, list).count) return without_ones(c, x);
    kiln_axes axes = kiln_fixed_axes(c, list, x->shape.rank);
    for (int i = 0; i < axes.count; i++)
        kiln_require_equal(c->b, size_of(x, axes.items[i]), kiln_size(c->b, 1),
                           "a squeezed axis must have size 1");
    return kiln_drop_axes(c->b, x, axes.mask);
}

static kiln_value *lower_unsqueeze(kiln_call *c) {
    kiln_value *x = kiln_input(c, 0), *list = kiln_attribute_or_input(c, "axes", 1);
    size_t count = kiln_fixed_ints(c, list ? list : kiln_input(c, 1)).count;
    if (!count) return x;
    kiln_shape shape = {kiln_checked_rank(c, x->shape.rank + (int64_t)count)};
    kiln_axes axes = kiln_fixed_axes(c, list, shape.rank);
    if ((size_t)axes.count != count) kiln_invalid(c, "an axis is given twice");
    for (int axis = 0, from = 0; axis < shape.rank; axis++)
        shape.dim[axis] = axes.mask >> axis & 1 ? kiln_size(c->b, 1) : size_of(x, from++);
    return kiln_reshape(c->b, x, &shape);
}

static kiln_value *lower_transpose(kiln_call *c) {
    kiln_value *x = kiln_input(c, 0), *order = kiln_attribute_or_input(c, "perm", 1);
    int rank = x->shape.rank;
    kiln_axes axes = kiln_fixed_axes(c, order, rank);
    if (axes.count != rank) kiln_invalid(c, "\"perm\" must name each of the %d axes once", rank);
    for (int axis = 0; !order && axis < rank; axis++) axes.items[axis] = rank - 1 - axis;
    return kiln_transpose(c->b, x, axes.items);
}

static kiln_value *lower_expand(kiln_call *c) {
    kiln_value *x = kiln_input(c, 0);
    kiln_shape shape = kiln_shape_in(c, kiln_input(c, 1), 0);
    shape = kiln_broadcast_shapes(c->b, &x->shape, &shape);
    return kiln_broadcast(c->b, x, &shape);
}

static kiln_value *tile_axis(kiln_builder *b, kiln_value *x, int axis, kiln_dim times) {
    kiln_shape tiled = x->shape;
    tiled.dim[axis] = kiln_dim_mul(size_of(x, axis), times);
    if (kiln_dim_is(size_of(x, axis), 1)) return kiln_broadcast(b, x, &tiled);
    x = kiln_unsqueeze(b, x, axis);
    kiln_shape copies = x->shape;
    copies.dim[axis] = times;
    return kiln_reshape(b, kiln_broadcast(b, x, &copies), &tiled);
}

static kiln_value *lower_tile(kiln_call *c) {
    kiln_value *x = kiln_input(c, 0);
    kiln_shape repeats = kiln_shape_in(c, kiln_input(c, 1), 0);
    if (repeats.rank != x->shape.rank)
        kiln_invalid(c, "it needs a count of repeats for each of the %d axes", x->shape.rank);
    for (int axis = 0; axis < repeats.rank; axis++)
        if (!kiln_dim_is(repeats.dim[axis], 1)) x = tile_axis(c->b, x, axis, repeats.dim[axis]);
    return x;
}

static kiln_value *lower_depth_to_space(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 4, 4);
    kiln_dim block = kiln_size(b, kiln_count_attribute(c, "blocksize", 0));
    kiln_dim n = size_of(x, 0), h = size_of(x, 2), w = size_of(x, 3);
    kiln_dim depth = kiln_dim_div(size_of(x, 1), kiln_dim_mul(block, block));
    if (kiln_choice_attribute(c, "mode", "DCR|CRD"))
        x = kiln_transpose(b, kiln_reshape(b, x, SHAPE(n, depth, block, block, h, w)),
                           ORDER(0, 1, 4, 2, 5, 3));
    else
        x = kiln_transpose(b, kiln_reshape(b, x, SHAPE(n, block, block, depth, h, w)),
                           ORDER(0, 3, 4, 1, 5, 2));
    return kiln_reshape(b, x, SHAPE(n, depth, kiln_dim_mul(h, block), kiln_dim_mul(w, block)));
}

static kiln_value *lower_space_to_depth(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 4, 4);
    kiln_dim block = kiln_size(b, kiln_count_attribute(c, "blocksize", 0));
    kiln_dim n = size_of(x, 0), depth = size_of(x, 1);
    kiln_dim h = kiln_dim_div(size_of(x, 2), block), w = kiln_dim_div(size_of(x, 3), block);
    bool depth_first = kiln_choice_attribute(c, "mode", "DCR|CRD");
    x = kiln_reshape(b, x, SHAPE(n, depth, h, block, w, block));
    x = kiln_transpose(b, x, depth_first ? ORDER(0, 1, 3, 5, 2, 4) : ORDER(0, 3, 5, 1, 2, 4));
    return kiln_reshape(b, x, SHAPE(n, size_between(b, x, 1, 4), h, w));
}

const kiln_operator kiln_shape_operators[] = {
    {"DepthToSpace", lower_depth_to_space},
    {"Expand", lower_expand},
    {"Flatten", lower_flatten},
    {"Identity", lower_identity},
    {"Reshape", lower_reshape},
    {"Shape", lower_shape},
    {"Size", lower_size},
    {"SpaceToDepth", lower_space_to_depth},
    {"Squeeze", lower_squeeze},
    {"Tile", lower_tile},
    {"Transpose", lower_transpose},
    {"Unsqueeze", lower_unsqueeze},
    {0},
};
