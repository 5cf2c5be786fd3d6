/* Operators whose data decides how much they give: a padded result, its count read back, a slice.
 */
#include "lower/operators/operators.h"

#include "base/numbers.h"

kiln_value *kiln_nonzero_positions(kiln_builder *b, kiln_value *x) {
    kiln_value *flags = flatten(b, kiln_cast(b, x, KILN_BOOL)), *out[2];
    kiln_add_node(b, KILN_OP_NONZERO, &(kiln_attrs){0}, &flags, 1, out);
    kiln_dim count = *kiln_read_sizes(
        b, out[1], 0, kiln_min(kiln_dim_highest(size_of(flags, 0)), KILN_LARGEST_SIZE));
    return kiln_slice(b, out[0], 0, kiln_size(b, 0), count, 1);
}

static kiln_value *coordinate(kiln_builder *b, kiln_value *positions, const kiln_value *x,
                              int axis) {
    kiln_value *index =
        kiln_with_size(b, KILN_DIV, positions, size_between(b, x, axis + 1, x->shape.rank));
    return axis ? kiln_with_size(b, KILN_MOD, index, size_of(x, axis)) : index;
}

static kiln_value *lower_nonzero(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input(c, 0),
               *positions = kiln_unsqueeze(b, kiln_nonzero_positions(b, x), 0),
               *rows[KILN_MAX_RANK];
    if (x->shape.rank < 2) return positions;
    for (int axis = 0; axis < x->shape.rank; axis++) rows[axis] = coordinate(b, positions, x, axis);
    return kiln_concat(b, rows, (size_t)x->shape.rank, 0);
}

/* The input and its axis, or the input flattened if the call names no axis. */
static kiln_value *along_axis_or_flat(kiln_call *c, int *axis) {
    kiln_value *x = kiln_input(c, 0);
    if (!kiln_has_attribute(c, "axis")) x = flatten(c->b, x);
    *axis = kiln_axis_attribute(c, 0, x->shape.rank);
    return x;
}

static kiln_value *lower_compress(kiln_call *c) {
    int axis;
    kiln_value *x = along_axis_or_flat(c, &axis), *flags = kiln_input_of_rank(c, 1, 1, 1);
    flags = kiln_slice(c->b, flags, 0, kiln_size(c->b, 0),
                       kiln_dim_min(size_of(flags, 0), size_of(x, axis)), 1);
    return kiln_gather(c->b, x, kiln_nonzero_positions(c->b, flags), axis);
}

static void top_k(kiln_builder *b, kiln_value *rows, kiln_dim k, bool largest, kiln_value **out) {
    kiln_add_node(b, KILN_OP_TOP_K, &(kiln_attrs){.top_k = {k, largest}}, &rows, 1, out);
}

static kiln_value *lower_top_k(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input(c, 0), *count = kiln_attribute_or_input(c, "k", 1), *out[2];
    int last = x->shape.rank - 1, axis = kiln_axis_attribute(c, -1, x->shape.rank);
    kiln_dim k = kiln_size_in(c, count ? count : kiln_input(c, 1), 0);
    x = kiln_move_axis(b, x, axis, last);
    top_k(b, kiln_reshape(b, x, SHAPE(size_between(b, x, 0, last), size_of(x, last))), k,
          kiln_int_attribute(c, "largest", 1), out);
    kiln_shape shape = x->shape;
    shape.dim[last] = k;
    for (int i = 0; i < 2; i++)
        c->out[i].tensor = kiln_move_axis(b, kiln_reshape(b, out[i], &shape), last, axis);
    return NULL;
}

static kiln_value *sorting_order(kiln_builder *b, kiln_value *keys) {
    kiln_value *out[2];
    top_k(b, kiln_unsqueeze(b, keys, 0), size_of(keys, 0), false, out);
    return flatten(b, out[1]);
}

/* Stable sorts from the last column to the first put rows in dictionary order. */
static kiln_value *sort_by_column(void *rows, kiln_builder *b, kiln_value *turn,
                                  kiln_value *const *order, kiln_value **next) {
    kiln_value *column = kiln_gather(b, kiln_reverse(b, rows, 1), turn, 1);
    *next = kiln_gather(b, *order, sorting_order(b, kiln_gather(b, column, *order, 0)), 0);
    return NULL;
}

static kiln_value *dictionary_order(kiln_call *c, kiln_value *rows) {
    if (kiln_dim_is(size_of(rows, 1), 1)) return sorting_order(c->b, flatten(c->b, rows));
    kiln_value *order = kiln_iota(c->b, KILN_INT64, size_of(rows, 0));
    return *kiln_repeat(c, &(kiln_loop_body){sort_by_column, rows, size_of(rows, 1), NULL, 1},
                        &order);
}

/* Whether each row differs from the one before it. */
static kiln_value *starts_of_runs(kiln_builder *b, kiln_value *rows) {
    kiln_value *index = kiln_iota(b, KILN_INT64, size_of(rows, 0));
    kiln_value *differs = negation(b, equal(b, rows, kiln_gather(b, rows, sub_k(b, index, 1), 0)));
    kiln_value *any = kiln_reduce(b, KILN_COMBINE_MAX, kiln_cast(b, differs, KILN_INT32), 1U << 1);
    any = kiln_cast(b, flatten(b, any), KILN_BOOL);
    return kiln_binary(b, KILN_OR, any, equal_k(b, index, 0));
}

static kiln_value *lower_unique(kiln_call *c) {
    kiln_builder *b = c->b;
    int axis;
    kiln_value *x = along_axis_or_flat(c, &axis), *rows = kiln_move_axis(b, x, axis, 0);
    kiln_dim count = size_of(x, axis);
    rows = kiln_reshape(b, rows, SHAPE(count, size_between(b, rows, 1, rows->shape.rank)));
    kiln_value *order = dictionary_order(c, rows),
               *is_start = starts_of_runs(b, kiln_gather(b, rows, order, 0));
    kiln_value *starts = kiln_nonzero_positions(b, is_start),
               *firsts = kiln_gather(b, order, starts, 0);
    kiln_value *runs =
        sub_k(b, kiln_cumulative(b, KILN_COMBINE_SUM, kiln_cast(b, is_start, KILN_INT64), 0), 1);
    kiln_value *inverse = kiln_gather(b, runs, sorting_order(b, order), 0);
    kiln_dim before = kiln_size(b, -1), after = kiln_size(b, 1);
    kiln_value *end = kiln_size_value(b, KILN_INT64, count);
    kiln_value *counts = sub(b, kiln_pad(b, starts, &before, &after, end), starts);
    if (!kiln_int_attribute(c, "sorted", 1)) {
        kiln_value *appearance = sorting_order(b, firsts);
        firsts = kiln_gather(b, firsts, appearance, 0);
        counts = kiln_gather(b, counts, appearance, 0);
        inverse = kiln_gather(b, sorting_order(b, appearance), inverse, 0);
    }
    c->out[1].tensor = firsts;
    c->out[2].tensor = inverse;
    c->out[3].tensor = counts;
    return kiln_gather(b, x, firsts, axis);
}

/* The lower corner of each box, then the upper. */
static kiln_value *corners_of(kiln_call *c, kiln_value *boxes) {
    kiln_builder *b = c->b;
    kiln_value *first = slice_k(b, boxes, 2, 0, 2), *second = slice_k(b, boxes, 2, 2, 2);
    bool centered = kiln_int_attribute(c, "center_point_box", 0);
    if (centered) second = mul_k(b, second, 0.5);
    kiln_value *lower = kiln_binary(b, centered ? KILN_SUB : KILN_MIN, first, second);
    return kiln_join(b, lower, kiln_binary(b, centered ? KILN_ADD : KILN_MAX, first, second), 2);
}

kiln_value *kiln_selected_boxes(kiln_builder *b, kiln_value *kept) {
    kiln_value *columns[3];
    kiln_value *positions =
        kiln_unsqueeze(b, kiln_nonzero_positions(b, negation(b, less_k(b, kept, 0))), 1);
    columns[0] = coordinate(b, positions, kept, 0);
    columns[1] = coordinate(b, positions, kept, 1);
    columns[2] = kiln_gather(b, flatten(b, kept), positions, 0);
    return kiln_concat(b, columns, 3, 1);
}

static kiln_value *lower_nms(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *in[4];
    in[0] = corners_of(c, widened(b, kiln_input_of_rank(c, 0, 3, 3)));
    in[1] = widened(b, kiln_input_of_rank(c, 1, 3, 3));
    in[2] = kiln_scalar_input(c, 3, KILN_FLOAT32, 0);
    in[3] = kiln_scalar_input(c, 4, KILN_FLOAT32, -INFINITY);
    kiln_dim limit = kiln_size_in(
        c, clamp_k(b, kiln_scalar_input(c, 2, KILN_INT64, 0), 0, KILN_LARGEST_SIZE), 0);
    kiln_value *kept = kiln_apply(
        b, KILN_OP_NMS, &(kiln_attrs){.nms = {kiln_dim_min(limit, size_of(in[0], 1))}}, in, 4);
    return kiln_selected_boxes(b, kept);
}

const kiln_operator kiln_selection_operators[] = {
    {"Compress", lower_compress}, {"NonMaxSuppression", lower_nms}, {"NonZero", lower_nonzero},
    {"TopK", lower_top_k},        {"Unique", lower_unique},         {0},
};
