/* The fused operators that ONNX Runtime's optimiser leaves in a model, taken apart again. */
#include "lower/operators/operators.h"

static kiln_value *plus_optional(kiln_call *c, kiln_value *x, size_t index) {
    kiln_value *term = kiln_optional_input(c, index);
    return term ? add(c->b, x, term) : x;
}

static kiln_value *lower_bias_gelu(kiln_call *c) {
    return kiln_unary(c->b, c->variant, plus_optional(c, kiln_input(c, 0), 1));
}

static double epsilon_of(kiln_call *c) { return kiln_float_attribute(c, "epsilon", 1e-12F); }

static kiln_value *lower_skip_layer_norm(kiln_call *c) {
    bool centered = c->variant;
    kiln_value *x = plus_optional(c, kiln_input_of_rank(c, 0, 1, KILN_MAX_RANK), centered ? 4 : 3);
    kiln_value *sum = c->out[3].tensor = add(c->b, x, kiln_input(c, 1));
    return kiln_layer_norm(c->b, sum, sum->shape.rank - 1, epsilon_of(c), centered,
                           kiln_input(c, 2), centered ? kiln_optional_input(c, 3) : NULL);
}

static kiln_value *lower_embed_layer_norm(kiln_call *c) {
    enum { WORD_IDS, SEGMENT_IDS, WORDS, POSITIONS, SEGMENTS, SCALE, BIAS, MASK, POSITION_IDS };
    kiln_builder *b = c->b;
    kiln_value *ids = kiln_input_of_rank(c, WORD_IDS, 2, 2), *mask = kiln_optional_input(c, MASK);
    kiln_value *sum = kiln_look_up(b, kiln_input(c, WORDS), ids, 0),
               *places = kiln_optional_input(c, POSITION_IDS);
    kiln_value *table = kiln_input(c, POSITIONS);
    sum = add(b, sum,
              places ? kiln_look_up(b, table, places, 0)
                     : kiln_slice(b, table, 0, kiln_size(b, 0), size_of(ids, 1), 1));
    if (kiln_optional_input(c, SEGMENT_IDS))
        sum = add(b, sum, kiln_look_up(b, kiln_input(c, SEGMENTS), kiln_input(c, SEGMENT_IDS), 0));
    c->out[1].tensor = mask ? flatten(b, kiln_reduce(b, KILN_COMBINE_SUM,
                                                     kiln_input_of_rank(c, MASK, 2, 2), 1U << 1))
                            : filled(b, KILN_INT32, SHAPE(size_of(ids, 0)), 0);
    c->out[2].tensor = sum;
    return kiln_layer_norm(b, sum, sum->shape.rank - 1, epsilon_of(c), true, kiln_input(c, SCALE),
                           kiln_input(c, BIAS));
}

static kiln_value *activate(kiln_call *c, kiln_value *x, kiln_floats alphas, kiln_floats betas) {
    const char *name = kiln_string_attribute(c, "activation", "");
    return *name ? kiln_activate(c->b, kiln_activation_named(c, name, &alphas, &betas), x) : x;
}

static kiln_value *lower_fused_conv(kiln_call *c) {
    kiln_value *y = kiln_convolve(c, kiln_input(c, 0), kiln_input(c, 1), kiln_optional_input(c, 2));
    kiln_floats parameters = kiln_floats_attribute(c, "activation_params"), second = {0};
    if (parameters.count > 1) second = (kiln_floats){1, parameters.items + 1};
    return activate(c, plus_optional(c, y, 3), parameters, second);
}

static kiln_value *lower_fused_gemm(kiln_call *c) {
    kiln_value *y = kiln_gemm(c, kiln_input(c, 0), kiln_input(c, 1), kiln_optional_input(c, 2));
    const char *second =
        kiln_has_attribute(c, "activation_gamma") ? "activation_gamma" : "activation_beta";
    return activate(c, y, kiln_floats_attribute(c, "activation_alpha"),
                    kiln_floats_attribute(c, second));
}

static kiln_value *matmul_operand(kiln_call *c, size_t index, const char *transposed,
                                  const char *batch_transposed) {
    kiln_value *x = kiln_input(c, index);
    int rank = x->shape.rank;
    if (rank > 2 && kiln_int_attribute(c, batch_transposed, 0))
        x = kiln_move_axis(c->b, x, 0, rank - 2);
    return rank > 1 && kiln_int_attribute(c, transposed, 0)
               ? kiln_swap_axes(c->b, x, rank - 2, rank - 1)
               : x;
}

static kiln_value *lower_fused_matmul(kiln_call *c) {
    kiln_value *x = matmul_operand(c, 0, "transA", "transBatchA"),
               *y = matmul_operand(c, 1, "transB", "transBatchB");
    return scale_k(c->b, kiln_matmul(c->b, x, y), kiln_float_attribute(c, "alpha", 1));
}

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

/* A mask is bounds [B] or [2B], or flags [B,T] or [B,S,T]. */
static kiln_value *mask_bias(kiln_call *c, size_t index, const kiln_value *k) {
    kiln_builder *b = c->b;
    kiln_value *mask = kiln_input_of_rank(c, index, 1, 3), *hidden;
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
    if (kiln_int_attribute(c, "do_rotary", 0) ||
        kiln_int_attribute(c, "past_present_share_buffer", 0))
        kiln_unsupported(
            c,
            "rotary embedding and a shared past buffer are not supported; use the model as it was before it was optimised");
    kiln_value *bias = kiln_optional_input(c, extra);
    if (kiln_optional_input(c, mask)) {
        kiln_value *masked = mask_bias(c, mask, heads[1]);
        bias = bias ? add(b, masked, kiln_cast(b, bias, KILN_FLOAT32)) : masked;
    }
    bool causal = kiln_int_attribute(c, "unidirectional", 0);
    kiln_dim queries = size_of(heads[0], 2), keys = size_of(heads[1], 2);
    if (causal && keys != kiln_dim_add(past, queries)) {
        kiln_value *later = causal_bias(b, queries, keys, past);
        bias = bias ? add(b, later, kiln_cast(b, bias, KILN_FLOAT32)) : later;
        causal = false;
    }
    kiln_attention_attrs attrs = {kiln_attention_scale(c, heads[0]), causal, false, past};
    return kiln_merge_heads(b, kiln_attend(b, heads[0], heads[1], heads[2], bias, &attrs));
}

/* Projects x[B,S,C] by w to the three parts. The others are the places of optional inputs. */
static kiln_value *project_and_attend(kiln_call *c, kiln_value *x, kiln_value *w, size_t mask,
                                      size_t past_index, size_t extra) {
    enum { BIAS = 2 };
    kiln_builder *b = c->b;
    kiln_value *packed = plus_optional(c, kiln_matmul(b, x, w), BIAS), *heads[3];
    kiln_value *past =
        kiln_optional_input(c, past_index) ? kiln_input_of_rank(c, past_index, 5, 5) : NULL;
    kiln_ints widths = kiln_ints_attribute(c, "qkv_hidden_sizes");
    kiln_dim start = kiln_size(b, 0);
    for (int i = 0; i < 3; i++) {
        kiln_dim width = widths.count == 3 ? kiln_size(b, widths.items[i])
                                           : kiln_dim_floor_div(size_of(packed, 2), 3);
        heads[i] = kiln_split_heads(b, kiln_slice(b, packed, 2, start, width, 1),
                                    kiln_count_attribute(c, "num_heads", 0));
        if (i && past) heads[i] = kiln_join(b, pick(b, past, 0, i - 1), heads[i], 2);
        start = kiln_dim_add(start, width);
    }
    if (kiln_output_is_wanted(c, 1)) {
        kiln_value *keys = kiln_unsqueeze(b, heads[1], 0);
        c->out[1].tensor = kiln_join(b, keys, kiln_unsqueeze(b, heads[2], 0), 0);
    }
    return attend(c, heads, past ? size_of(past, 3) : kiln_size(b, 0), mask, extra);
}

static kiln_value *lower_packed_attention(kiln_call *c) {
    enum { INPUT, WEIGHTS, MASK = 3, PAST, EXTRA };
    return project_and_attend(c, kiln_input_of_rank(c, INPUT, 3, 3),
                              kiln_input_of_rank(c, WEIGHTS, 2, 2), MASK, PAST, EXTRA);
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
    return project_and_attend(c, operands[0], operands[1], MASK, PAST, NONE);
}

static kiln_value *lower_multi_head_attention(kiln_call *c) {
    enum { BIAS = 3, MASK, EXTRA, PAST_KEY, PAST_VALUE, PAST_LENGTH };
    kiln_builder *b = c->b;
    if (kiln_optional_input(c, PAST_LENGTH))
        kiln_unsupported(c, "a shared past buffer is not supported");
    kiln_value *heads[3], *bias = kiln_optional_input(c, BIAS);
    kiln_dim start = kiln_size(b, 0);
    for (size_t i = 0; i < 3; i++) {
        kiln_value *x = heads[i] = kiln_input_of_rank(c, i, 3, i ? 4 : 3);
        if (x->shape.rank == 4) continue;
        if (bias) x = add(b, x, kiln_slice(b, bias, 0, start, size_of(x, 2), 1));
        start = kiln_dim_add(start, size_of(x, 2));
        heads[i] = kiln_split_heads(b, x, kiln_count_attribute(c, "num_heads", 0));
    }
    for (size_t i = 1; i < 3; i++) {
        kiln_value *past = kiln_optional_input(c, PAST_KEY + i - 1);
        c->out[i].tensor = heads[i] = past ? kiln_join(b, past, heads[i], 2) : heads[i];
    }
    kiln_value *past = kiln_optional_input(c, PAST_KEY);
    return attend(c, heads, past ? size_of(past, 2) : kiln_size(b, 0), MASK, EXTRA);
}

const kiln_operator kiln_fused_operators[] = {
    {"com.microsoft.Attention", lower_packed_attention},
    {"com.microsoft.BiasGelu", lower_bias_gelu, KILN_GELU},
    {"com.microsoft.EmbedLayerNormalization", lower_embed_layer_norm},
    {"com.microsoft.FastGelu", lower_bias_gelu, KILN_GELU_TANH},
    {"com.microsoft.FusedConv", lower_fused_conv},
    {"com.microsoft.FusedGemm", lower_fused_gemm},
    {"com.microsoft.FusedMatMul", lower_fused_matmul},
    {"com.microsoft.MultiHeadAttention", lower_multi_head_attention},
    {"com.microsoft.QAttention", lower_quantized_attention},
    {"com.microsoft.SkipLayerNormalization", lower_skip_layer_norm, true},
    {"com.microsoft.SkipSimplifiedLayerNormalization", lower_skip_layer_norm, false},
    {0},
};
