/* ONNX Runtime's Attention and MultiHeadAttention, with their kinds of mask and of past. */
#include "lower/operators/operators.h"

/* Each row's end, and then, if there are twice as many, each row's start. */
static kiln_value *outside_bounds(kiln_builder *b, kiln_value *bounds, const kiln_value *k) {
    kiln_dim rows = size_of(k, 0), count = size_of(bounds, 0), twice = kiln_dim_times(rows, 2);
    kiln_require_equal(
        b, kiln_dim_mul(kiln_dim_sub(count, rows), kiln_dim_sub(count, twice)), kiln_size(b, 0),
        "a mask of one axis must hold an end for each row, then a start for each or for none");
    bounds = kiln_pad_axis(b, bounds, 0, kiln_size(b, 0), twice, 0);
    kiln_value *keys = kiln_iota_along(b, bounds->dtype, size_of(k, 2), 3, 4);
    kiln_value *ends = kiln_along(b, kiln_slice(b, bounds, 0, kiln_size(b, 0), rows, 1), 0, 4);
    kiln_value *late = at_most(b, ends, keys);
    if (count == rows) return late;
    kiln_value *starts = kiln_along(b, kiln_slice(b, bounds, 0, rows, rows, 1), 0, 4);
    return kiln_binary(b, KILN_OR, late, less(b, keys, starts));
}

/* A mask is bounds [B] or [2B], or flags [B,T] or [B,S,T], or a corner of flags [B,1,M,M]. */
static kiln_value *mask_bias(kiln_call *c, size_t index, const kiln_value *q, const kiln_value *k) {
    kiln_builder *b = c->b;
    kiln_value *mask = kiln_input_of_rank(c, index, 1, 4), *hidden;
    if (mask->shape.rank == 4) {
        mask = kiln_slice(b, mask, 2, kiln_dim_sub(size_of(k, 2), size_of(q, 2)), size_of(q, 2), 1);
        mask = kiln_slice(b, mask, 3, kiln_size(b, 0), size_of(k, 2), 1);
    }
    if (mask->shape.rank == 1) {
        hidden = outside_bounds(b, mask, k);
    } else {
        while (mask->shape.rank < 4) mask = kiln_unsqueeze(b, mask, 1);
        hidden = at_most_k(b, mask, 0);
    }
    return select_k(
        b, hidden,
        kiln_scalar(b, KILN_FLOAT32, kiln_float_attribute(c, "mask_filter_value", -10000)), 0);
}

/* ONNX Runtime counts a causal mask from the end of the past, and shows the last query every key.
 */
static kiln_value *causal_bias(kiln_builder *b, kiln_dim queries, kiln_dim keys, kiln_dim past) {
    kiln_value *query = kiln_iota_along(b, KILN_INT64, queries, 2, 4);
    kiln_value *last_seen = kiln_with_size(b, KILN_ADD, query, past);
    kiln_value *is_seen = at_most(b, kiln_iota_along(b, KILN_INT64, keys, 3, 4), last_seen);
    kiln_value *is_last = kiln_with_size(b, KILN_EQUAL, query, kiln_dim_plus(queries, -1));
    is_seen = kiln_binary(b, KILN_OR, is_seen, is_last);
    return select_k(b, is_seen, kiln_scalar(b, KILN_FLOAT32, 0), -INFINITY);
}

/* `heads` is q, k and v, with `past` keys from earlier steps. Inputs `mask` and `extra` are
 * optional. */
static kiln_value *attend(kiln_call *c, kiln_value *const *heads, kiln_dim past, size_t mask,
                          size_t extra) {
    kiln_builder *b = c->b;
    if (kiln_int_attribute(c, "do_rotary", 0))
        kiln_unsupported(
            c,
            "rotary embedding is not supported; use the model as it was before it was optimised");
    kiln_value *bias = kiln_optional_input(c, extra);
    if (kiln_optional_input(c, mask)) {
        kiln_value *masked = mask_bias(c, mask, heads[0], heads[1]);
        bias = bias ? add(b, masked, kiln_cast(b, bias, KILN_FLOAT32)) : masked;
    }
    bool causal = kiln_int_attribute(c, "unidirectional", 0);
    kiln_dim queries = size_of(heads[0], 2), keys = size_of(heads[1], 2);
    bool gives_scores = kiln_output_is_wanted(c, 3);
    if (causal && (gives_scores || keys != kiln_dim_add(past, queries))) {
        kiln_value *later = causal_bias(b, queries, keys, past);
        bias = bias ? add(b, later, kiln_cast(b, bias, KILN_FLOAT32)) : later;
        causal = false;
    }
    kiln_attention_attrs attrs = {kiln_attention_scale(c, heads[0]), causal, false, past};
    if (gives_scores) {
        kiln_value *scores =
            mul_k(b, kiln_matmul(b, heads[0], kiln_swap_axes(b, heads[1], 2, 3)), attrs.scale);
        c->out[3].tensor = bias ? add(b, scores, kiln_cast(b, bias, scores->dtype)) : scores;
    }
    return kiln_merge_heads(b, kiln_attend(b, heads[0], heads[1], heads[2], bias, &attrs));
}

/* How many keys came before: all of `past`[B,H,T,D], or as many as that input says if it is a
 * buffer of a fixed capacity. */
static kiln_dim past_length(kiln_call *c, const kiln_value *past, size_t index) {
    if (!past) return kiln_size(c->b, 0);
    kiln_value *length = kiln_optional_input(c, index);
    if (!length && kiln_int_attribute(c, "past_present_share_buffer", 0))
        kiln_invalid(c, "a shared past buffer needs past_sequence_length");
    return length ? kiln_size_in(c, length, 0) : size_of(past, -2);
}

/* Appends the new keys or values to the first `length` of the past. Returns the present, which
 * keeps the rest of a buffer. */
static kiln_value *append(kiln_builder *b, kiln_value *past, kiln_dim length, kiln_value **heads) {
    if (!past) return *heads;
    if (length == size_of(past, 2)) return *heads = kiln_join(b, past, *heads, 2);
    kiln_dim total = kiln_dim_add(length, size_of(*heads, 2));
    kiln_require_at_most(b, total, size_of(past, 2),
                         "the past buffer must have room for the new keys");
    *heads = kiln_join(b, kiln_slice(b, past, 2, kiln_size(b, 0), length, 1), *heads, 2);
    return kiln_join(b, *heads,
                     kiln_slice(b, past, 2, total, kiln_dim_sub(size_of(past, 2), total), 1), 2);
}

/* Projects x[B,S,C] by w to the three parts. The others are the places of optional inputs. */
static kiln_value *project_and_attend(kiln_call *c, kiln_value *x, kiln_value *w, size_t mask,
                                      size_t past_index, size_t extra, size_t length_index) {
    enum { BIAS = 2 };
    kiln_builder *b = c->b;
    kiln_value *packed = kiln_matmul(b, x, w), *heads[3], *present[3];
    if (kiln_optional_input(c, BIAS)) packed = add(b, packed, kiln_input(c, BIAS));
    kiln_value *past =
        kiln_optional_input(c, past_index) ? kiln_input_of_rank(c, past_index, 5, 5) : NULL;
    kiln_ints widths = kiln_ints_attribute(c, "qkv_hidden_sizes");
    kiln_dim start = kiln_size(b, 0), length = past_length(c, past, length_index);
    for (int i = 0; i < 3; i++) {
        kiln_dim width = widths.count == 3 ? kiln_size(b, widths.items[i])
                                           : kiln_dim_floor_div(size_of(packed, 2), 3);
        heads[i] = kiln_split_heads(b, kiln_slice(b, packed, 2, start, width, 1),
                                    kiln_count_attribute(c, "num_heads", 0));
        present[i] = append(b, i && past ? pick(b, past, 0, i - 1) : NULL, length, &heads[i]);
        start = kiln_dim_add(start, width);
    }
    if (kiln_output_is_wanted(c, 1)) {
        kiln_value *keys = kiln_unsqueeze(b, present[1], 0);
        c->out[1].tensor = kiln_join(b, keys, kiln_unsqueeze(b, present[2], 0), 0);
    }
    return attend(c, heads, length, mask, extra);
}

static kiln_value *lower_packed_attention(kiln_call *c) {
    enum { INPUT, WEIGHTS, MASK = 3, PAST, EXTRA, PAST_LENGTH };
    return project_and_attend(c, kiln_input_of_rank(c, INPUT, 3, 3),
                              kiln_input_of_rank(c, WEIGHTS, 2, 2), MASK, PAST, EXTRA, PAST_LENGTH);
}

static kiln_value *lower_quantized_attention(kiln_call *c) {
    enum { SCALES = 3, MASK = 5, ZEROS, PAST = 8, NONE };
    kiln_value *operands[2];
    for (size_t i = 0; i < 2; i++) {
        kiln_value *q = kiln_input_of_rank(c, i, 3 - (int)i, 3 - (int)i),
                   *scale = kiln_input(c, SCALES + i);
        kiln_value *zero = kiln_optional_input(c, ZEROS + i);
        if (!zero) zero = kiln_scalar(c->b, q->dtype, 0);
        operands[i] =
            kiln_dequantize(c->b, q, kiln_cast(c->b, scale, KILN_FLOAT32), zero, scale->dtype);
    }
    return project_and_attend(c, operands[0], operands[1], MASK, PAST, NONE, NONE);
}

/* The query, key or value as [B,S,H*D], or as heads [B,H,S,D] if it was cached so. An input of
 * five axes, [B,S,H,parts,D], holds its own part and those after it. */
static kiln_value *attention_part(kiln_call *c, size_t part) {
    for (size_t i = 0; i < 2 && i <= part; i++) {
        kiln_value *x = kiln_input_of_rank(c, i, 3, 5);
        if (x->shape.rank < 5) continue;
        x = pick(c->b, x, 3, (int64_t)(part - i));
        return kiln_reshape(c->b, x,
                            SHAPE(size_of(x, 0), size_of(x, 1), size_between(c->b, x, 2, 4)));
    }
    return kiln_input_of_rank(c, part, 3, part ? 4 : 3);
}

/* In a beam search, sources[batch,beams,T] says which beam wrote each earlier key. */
static kiln_value *follow_beams(kiln_builder *b, kiln_value *x, kiln_value *sources,
                                kiln_dim length) {
    kiln_dim beams = size_of(sources, 1), rows = size_of(x, 0), total = size_of(x, 2),
             one = kiln_size(b, 1);
    sources = kiln_slice(b, sources, 2, kiln_size(b, 0), length, 1);
    sources = kiln_cast(b, kiln_validated(b, KILN_VALID_POSITION, sources, beams), KILN_INT64);
    kiln_value *row = kiln_iota_along(b, KILN_INT64, rows, 0, 4);
    kiln_value *first = sub(b, row, kiln_with_size(b, KILN_MOD, row, beams));
    sources = add(b, first, kiln_reshape(b, sources, SHAPE(rows, one, length, one)));
    sources = kiln_join(
        b, sources, kiln_broadcast(b, row, SHAPE(rows, one, kiln_dim_sub(total, length), one)), 2);
    return kiln_take_along(b, x, kiln_broadcast(b, sources, &x->shape), 0);
}

static kiln_value *lower_multi_head_attention(kiln_call *c) {
    enum { BIAS = 3, MASK, EXTRA, PAST_KEY, PAST_VALUE, PAST_LENGTH, BEAM_SOURCES };
    kiln_builder *b = c->b;
    kiln_value *heads[3], *past[2] = {0}, *bias = kiln_optional_input(c, BIAS);
    kiln_dim start = kiln_size(b, 0);
    for (size_t i = 0; i < 3; i++) {
        kiln_value *x = heads[i] = attention_part(c, i);
        if (x->shape.rank == 4) continue;
        if (bias) x = add(b, x, kiln_slice(b, bias, 0, start, size_of(x, 2), 1));
        start = kiln_dim_add(start, size_of(x, 2));
        heads[i] = kiln_split_heads(b, x, kiln_count_attribute(c, "num_heads", 0));
    }
    for (size_t i = 0; i < 2 && kiln_optional_input(c, PAST_KEY); i++)
        past[i] = kiln_input_of_rank(c, PAST_KEY + i, 4, 4);
    kiln_dim length = past_length(c, past[0], PAST_LENGTH);
    for (size_t i = 1; i < 3; i++) {
        kiln_dim own =
            kiln_optional_input(c, PAST_LENGTH) ? length : past_length(c, past[i - 1], PAST_LENGTH);
        c->out[i].tensor = append(b, past[i - 1], own, &heads[i]);
        if (past[0] && kiln_optional_input(c, BEAM_SOURCES))
            heads[i] = follow_beams(b, heads[i], kiln_input_of_rank(c, BEAM_SOURCES, 3, 3), length);
    }
    return attend(c, heads, length, MASK, EXTRA);
}

/* The same for one step of a decoder, with its inputs in another order. */
static kiln_value *lower_decoder_attention(kiln_call *c) {
    static const size_t order[] = {0, 1, 2, 10, 3, 4, 5, 6, 7, 9};
    kiln_value *in[KILN_COUNT(order)];
    for (size_t i = 0; i < KILN_COUNT(order); i++) in[i] = kiln_optional_input(c, order[i]);
    if (!in[1]) {
        kiln_value *packed = kiln_input_of_rank(c, 0, 3, 3);
        kiln_dim width = kiln_dim_floor_div(size_of(packed, 2), 3);
        for (int i = 0; i < 3; i++)
            in[i] = kiln_slice(c->b, packed, 2, kiln_dim_times(width, i), width, 1);
    }
    return kiln_delegate_whole(c, "com.microsoft.MultiHeadAttention",
                               (kiln_operand_list){KILN_COUNT(order), in}, NO_ATTRIBUTES);
}

const kiln_operator kiln_fused_attention_operators[] = {
    {"com.microsoft.Attention", lower_packed_attention},
    {"com.microsoft.DecoderMaskedMultiHeadAttention", lower_decoder_attention},
    {"com.microsoft.MultiHeadAttention", lower_multi_head_attention},
    {"com.microsoft.QAttention", lower_quantized_attention},
    {0},
};
