/* What ONNX Runtime's transformer tools write around attention: position biases, and sequences
 * that are packed without their padding. */
#include "lower/operators/operators.h"

/* T5's buckets of distance. The table lies as [heads, buckets], whatever its shape says. */
static kiln_value *lower_position_bias(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *table = kiln_input_of_rank(c, 0, 2, 2);
    bool both_ways = kiln_int_attribute(c, "is_bidirectional", 0);
    int64_t buckets = kiln_fixed_size(c, size_of(table, 0), "the count of buckets") >> both_ways;
    double exact = floor((double)buckets / 2),
           farthest = (double)kiln_count_attribute(c, "max_distance", 0);
    kiln_dim queries = kiln_size_in(c, kiln_input(c, 1), 0),
             keys = kiln_size_in(c, kiln_input(c, 2), 0);
    kiln_value *behind = kiln_iota_along(b, KILN_FLOAT64, queries, 0, 2);
    behind = sub(b, behind, kiln_iota(b, KILN_FLOAT64, keys));
    kiln_value *distance = both_ways ? kiln_unary(b, KILN_ABS, behind) : maximum_k(b, behind, 0);
    kiln_value *far = kiln_unary(b, KILN_LOG, divide_k(b, maximum_k(b, distance, exact), exact));
    /* A distance on the very edge of a bucket belongs to it. */
    far = add_k(b, mul_k(b, far, ((double)buckets - exact) / log(farthest / exact)), exact + 1e-9);
    far = minimum_k(b, far, (double)buckets - 1);
    kiln_value *bucket =
        kiln_cast(b, kiln_select(b, less_k(b, distance, exact), distance, far), KILN_INT32);
    if (both_ways)
        bucket = add(b, bucket,
                     mul_k(b, kiln_cast(b, less_k(b, behind, 0), KILN_INT32), (double)buckets));
    return kiln_gather(
        b, kiln_reshape(b, table, SHAPE(kiln_size(b, 1), size_of(table, 1), size_of(table, 0))),
        bucket, 2);
}

/* offsets[B,S] lists the padded places of the tokens, and then those of the padding. */
static kiln_value *restore_padding(kiln_call *c, kiln_value *x, size_t offsets_index) {
    kiln_builder *b = c->b;
    kiln_value *offsets = kiln_input_of_rank(c, offsets_index, 2, 2);
    kiln_dim all = kiln_element_count(b, offsets), width = size_between(b, x, 1, x->shape.rank);
    kiln_shape shape = {kiln_checked_rank(c, x->shape.rank + 1),
                        {size_of(offsets, 0), size_of(offsets, 1)}};
    for (int axis = 1; axis < x->shape.rank; axis++) shape.dim[1 + axis] = size_of(x, axis);
    kiln_value *places = kiln_slice(b, flatten(b, offsets), 0, kiln_size(b, 0), size_of(x, 0), 1);
    places = kiln_validated(b, KILN_VALID_POSITION, places, all);
    x = kiln_reshape(b, x, SHAPE(size_of(x, 0), width));
    return kiln_reshape(b,
                        kiln_scatter_rows(b, KILN_COMBINE_REPLACE,
                                          filled(b, x->dtype, SHAPE(all, width), 0), places, x),
                        &shape);
}

static kiln_value *remove_padding(kiln_builder *b, kiln_value *x, kiln_value *offsets,
                                  kiln_dim count) {
    kiln_value *places = kiln_slice(b, flatten(b, offsets), 0, kiln_size(b, 0), count, 1);
    return kiln_gather(b, kiln_reshape(b, x, SHAPE(size_between(b, x, 0, 2), size_of(x, 2))),
                       places, 0);
}

static kiln_value *lower_restore_padding(kiln_call *c) {
    return restore_padding(c, kiln_input_of_rank(c, 0, 2, 2), 1);
}

static kiln_value *lower_remove_padding(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 3, 3), *counts = kiln_input_of_rank(c, 1, 1, 1),
               *sorted[2];
    kiln_dim all = size_between(b, x, 0, 2);
    kiln_value *column = kiln_unsqueeze(b, counts, 1);
    kiln_value *is_padding = at_most(b, column, kiln_iota(b, counts->dtype, size_of(x, 1)));
    is_padding = kiln_reshape(b, kiln_cast(b, is_padding, KILN_INT32), SHAPE(kiln_size(b, 1), all));
    kiln_add_node(b, KILN_OP_TOP_K, &(kiln_attrs){.top_k = {all, false}}, &is_padding, 1, sorted);
    c->out[1].tensor =
        kiln_reshape(b, kiln_cast(b, sorted[1], KILN_INT32), SHAPE(size_of(x, 0), size_of(x, 1)));
    c->out[2].tensor = kiln_pad_axis(b, kiln_cumulative(b, KILN_COMBINE_SUM, counts, 0), 0,
                                     kiln_size(b, 1), kiln_dim_plus(size_of(counts, 0), 1), 0);
    c->out[3].tensor = kiln_reduce(b, KILN_COMBINE_MAX, counts, 1);
    return remove_padding(b, x, sorted[1],
                          kiln_size_in(c, kiln_reduce(b, KILN_COMBINE_SUM, counts, 1), 0));
}

/* From the running total that begins with 0. */
static kiln_value *token_counts(kiln_call *c, size_t index) {
    kiln_builder *b = c->b;
    kiln_value *totals = kiln_input_of_rank(c, index, 1, 1);
    kiln_dim count = kiln_dim_plus(size_of(totals, 0), -1);
    kiln_value *ends = kiln_slice(b, totals, 0, kiln_size(b, 1), count, 1);
    return sub(b, ends, kiln_slice(b, totals, 0, kiln_size(b, 0), count, 1));
}

static kiln_value *lower_packed_attention(kiln_call *c) {
    enum { INPUT, WEIGHTS, BIAS, OFFSETS, TOTALS, EXTRA };
    kiln_value *x = kiln_input_of_rank(c, INPUT, 2, 2), *counts = token_counts(c, TOTALS);
    kiln_value *y = kiln_delegate(c, "com.microsoft.Attention",
                                  OPERANDS(restore_padding(c, x, OFFSETS), kiln_input(c, WEIGHTS),
                                           kiln_optional_input(c, BIAS), counts, NULL,
                                           kiln_optional_input(c, EXTRA)),
                                  NO_ATTRIBUTES);
    return remove_padding(c->b, y, kiln_input(c, OFFSETS), size_of(x, 0));
}

static kiln_value *lower_packed_multi_head_attention(kiln_call *c) {
    enum { BIAS = 3, OFFSETS, TOTALS, EXTRA };
    kiln_value *parts[3] = {0}, *counts = token_counts(c, TOTALS);
    for (size_t i = 0; i < 3; i++)
        if (!i || kiln_optional_input(c, i))
            parts[i] = restore_padding(c, kiln_input_of_rank(c, i, 2, 4), OFFSETS);
    kiln_value *y =
        kiln_delegate(c, "com.microsoft.MultiHeadAttention",
                      OPERANDS(parts[0], parts[1], parts[2], kiln_optional_input(c, BIAS), counts,
                               kiln_optional_input(c, EXTRA)),
                      NO_ATTRIBUTES);
    return remove_padding(c->b, y, kiln_input(c, OFFSETS), size_of(kiln_input(c, 0), 0));
}

/* WavLM's: two gates that the query decides scale the bias of each of its rows. */
static kiln_value *lower_gated_position_bias(kiln_call *c) {
    enum { QUERY, QUERY_BIAS, POSITIONS, WEIGHTS, BIAS, FACTOR, OFFSETS };
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, QUERY, 2, 3);
    if (x->shape.rank == 2) x = restore_padding(c, x, OFFSETS);
    x = kiln_split_heads(b, add(b, x, kiln_input(c, QUERY_BIAS)),
                         kiln_count_attribute(c, "num_heads", 0));
    x = add(b, kiln_matmul(b, x, kiln_input_of_rank(c, WEIGHTS, 2, 2)),
            kiln_input_of_rank(c, BIAS, 1, 1));
    x = kiln_reshape(b, x,
                     SHAPE(size_of(x, 0), size_of(x, 1), size_of(x, 2), kiln_size(b, 2),
                           kiln_dim_floor_div(size_of(x, 3), 2)));
    x = kiln_unary(b, KILN_SIGMOID, kiln_reduce(b, KILN_COMBINE_SUM, x, 1U << 4));
    kiln_value *gate = sub_k(b, mul(b, pick(b, x, 3, 1), kiln_input(c, FACTOR)), 1);
    return mul(b, add_k(b, mul(b, pick(b, x, 3, 0), gate), 2), kiln_input(c, POSITIONS));
}

const kiln_operator kiln_transformer_operators[] = {
    {"com.microsoft.GatedRelativePositionBias", lower_gated_position_bias},
    {"com.microsoft.PackedAttention", lower_packed_attention},
    {"com.microsoft.PackedMultiHeadAttention", lower_packed_multi_head_attention},
    {"com.microsoft.RelativePositionBias", lower_position_bias},
    {"com.microsoft.RemovePadding", lower_remove_padding},
    {"com.microsoft.RestorePadding", lower_restore_padding},
    {0},
};
