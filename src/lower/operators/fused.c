/* The fused operators that ONNX Runtime's optimiser leaves in a model, taken apart again. */
#include "lower/operators/operators.h"

static kiln_value *plus_optional(kiln_call *c, kiln_value *x, size_t index) {
    kiln_value *term = kiln_optional_input(c, index);
    return term ? add(c->b, x, term) : x;
}

static kiln_value *lower_bias_gelu(kiln_call *c) {
    return kiln_unary(c->b, c->variant, plus_optional(c, kiln_input(c, 0), 1));
}

static kiln_value *lower_gemm_gelu(kiln_call *c) {
    kiln_value *y = kiln_matmul(c->b, kiln_input(c, 0), kiln_input(c, 1));
    return kiln_unary(c->b, KILN_GELU_TANH, plus_optional(c, y, 2));
}

static kiln_value *lower_bias_add(kiln_call *c) {
    return plus_optional(c, plus_optional(c, kiln_input(c, 0), 1), 2);
}

static kiln_value *lower_bias_dropout(kiln_call *c) {
    kiln_value *x = plus_optional(c, kiln_input(c, 0), 1);
    x = kiln_delegate_whole(c, "Dropout",
                            OPERANDS(x, kiln_optional_input(c, 3), kiln_optional_input(c, 4)),
                            NO_ATTRIBUTES);
    return plus_optional(c, x, 2);
}

static kiln_value *lower_bias_split_gelu(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = plus_optional(c, kiln_input_of_rank(c, 0, 1, KILN_MAX_RANK), 1);
    int last = x->shape.rank - 1;
    kiln_dim half = kiln_dim_floor_div(size_of(x, last), 2);
    kiln_value *gate = kiln_unary(b, KILN_GELU, kiln_slice(b, x, last, half, half, 1));
    return mul(b, kiln_slice(b, x, last, kiln_size(b, 0), half, 1), gate);
}

/* The axes from `axis` on are one. Each row of the bias serves neighbouring rows, or every so many.
 */
static kiln_value *lower_bias_softmax(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input(c, 0), *bias = kiln_input(c, 1);
    int axis = kiln_axis_attribute(c, 1, x->shape.rank);
    bool inner = kiln_int_attribute(c, "is_inner_broadcast", 0);
    kiln_dim width = size_between(b, x, axis, x->shape.rank), one = kiln_size(b, 1);
    kiln_dim rows = kiln_dim_div(kiln_element_count(b, bias), width);
    kiln_dim repeats = kiln_dim_div(size_between(b, x, 0, axis), rows);
    bias = kiln_reshape(b, bias, inner ? SHAPE(rows, one, width) : SHAPE(one, rows, width));
    kiln_value *y =
        kiln_reshape(b, x, inner ? SHAPE(rows, repeats, width) : SHAPE(repeats, rows, width));
    return kiln_reshape(b, kiln_softmax(b, add(b, y, bias), 2, false), &x->shape);
}

static kiln_value *lower_gated_add(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *gate = kiln_input(c, 2);
    if (kiln_optional_input(c, 3))
        gate = kiln_unary(b, KILN_SIGMOID, kiln_matmul(b, gate, kiln_input(c, 3)));
    return add(b, kiln_input(c, 0), mul(b, kiln_input(c, 1), gate));
}

static kiln_value *lower_scaled_silu(kiln_call *c) {
    kiln_value *x = kiln_input(c, 0);
    kiln_value *scale = kiln_scalar_input(c, 1, x->dtype, kiln_float_attribute(c, "alpha", 1));
    return kiln_unary(c->b, KILN_SILU, mul(c->b, x, scale));
}

/* Each run of as many elements as the scale has is normalised alone. */
static kiln_value *lower_gated_rms_norm(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input(c, 0), *scale = widened(b, kiln_input_of_rank(c, 1, 1, 1));
    kiln_dim width = size_of(scale, 0);
    kiln_value *y =
        kiln_reshape(b, widened(b, x), SHAPE(kiln_dim_div(kiln_element_count(b, x), width), width));
    y = kiln_layer_norm(b, y, 1, kiln_float_attribute(c, "epsilon", 1e-5F), false, scale, NULL);
    bool squashes = kiln_choice_attribute(c, "activation", "silu|swish|sigmoid") == 2;
    kiln_value *gate =
        kiln_unary(b, squashes ? KILN_SIGMOID : KILN_SILU, widened(b, kiln_input(c, 2)));
    return kiln_cast(b, mul(b, kiln_reshape(b, y, &x->shape), gate), x->dtype);
}

static double epsilon_of(kiln_call *c) { return kiln_float_attribute(c, "epsilon", 1e-12F); }

static kiln_value *lower_skip_layer_norm(kiln_call *c) {
    bool centered = c->variant;
    kiln_value *x = plus_optional(c, kiln_input_of_rank(c, 0, 1, KILN_MAX_RANK), centered ? 4 : 3);
    kiln_value *sum = c->out[3].tensor = add(c->b, x, kiln_input(c, 1));
    if (kiln_output_is_wanted(c, 1) || kiln_output_is_wanted(c, 2)) {
        kiln_builder *b = c->b;
        uint32_t last = 1U << (sum->shape.rank - 1);
        kiln_value *wide = kiln_cast(b, sum, KILN_FLOAT32);
        c->out[1].tensor = kiln_reduce(b, KILN_COMBINE_MEAN, wide, last);
        if (centered) wide = sub(b, wide, c->out[1].tensor);
        kiln_value *variance = kiln_reduce(b, KILN_COMBINE_MEAN, mul(b, wide, wide), last);
        c->out[2].tensor =
            reciprocal(b, kiln_unary(b, KILN_SQRT, add_k(b, variance, epsilon_of(c))));
    }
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

const kiln_operator kiln_fused_operators[] = {
    {"com.microsoft.BiasAdd", lower_bias_add},
    {"com.microsoft.BiasDropout", lower_bias_dropout},
    {"com.microsoft.BiasGelu", lower_bias_gelu, KILN_GELU},
    {"com.microsoft.BiasSoftmax", lower_bias_softmax},
    {"com.microsoft.BiasSplitGelu", lower_bias_split_gelu},
    {"com.microsoft.EmbedLayerNormalization", lower_embed_layer_norm},
    {"com.microsoft.FastGelu", lower_bias_gelu, KILN_GELU_TANH},
    {"com.microsoft.FusedConv", lower_fused_conv},
    {"com.microsoft.FusedGemm", lower_fused_gemm},
    {"com.microsoft.FusedMatMul", lower_fused_matmul},
    {"com.microsoft.GatedAdd", lower_gated_add},
    {"com.microsoft.GatedRMSNorm", lower_gated_rms_norm},
    {"com.microsoft.GemmFastGelu", lower_gemm_gelu},
    {"com.microsoft.ScaledSiLU", lower_scaled_silu},
    {"com.microsoft.SkipLayerNormalization", lower_skip_layer_norm, true},
    {"com.microsoft.SkipSimplifiedLayerNormalization", lower_skip_layer_norm, false},
    {"com.microsoft.TransposeMatMul", lower_fused_matmul},
    {0},
};
