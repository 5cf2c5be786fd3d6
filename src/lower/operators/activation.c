/* Activations that are formulas over the pointwise primitives. */
#include "base/ascii.h"
#include "lower/operators/operators.h"

#include <float.h>

enum {
    RELU,
    TANH,
    SIGMOID,
    SOFTPLUS,
    SOFTSIGN,
    MISH,
    HARD_SWISH,
    LEAKY_RELU,
    THRESHOLDED_RELU,
    ELU,
    CELU,
    SWISH,
    SELU,
    HARD_SIGMOID,
    AFFINE,
    SCALED_TANH,
    PARAMETRIC_SOFTPLUS,
    CLIP,
    SHRINK
};

static const struct {
    const char *name, *alpha_name, *beta_name;
    float alpha, beta;
} activations[] = {
    [RELU] = {"Relu"},
    [TANH] = {"Tanh"},
    [SIGMOID] = {"Sigmoid"},
    [SOFTPLUS] = {"Softplus"},
    [SOFTSIGN] = {"Softsign"},
    [MISH] = {"Mish"},
    [HARD_SWISH] = {"HardSwish"},
    [LEAKY_RELU] = {"LeakyRelu", "alpha", NULL, 0.01F},
    [THRESHOLDED_RELU] = {"ThresholdedRelu", "alpha", NULL, 1},
    [ELU] = {"Elu", "alpha", NULL, 1},
    [CELU] = {"Celu", "alpha", NULL, 1},
    [SWISH] = {"Swish", "alpha", NULL, 1},
    [SELU] = {"Selu", "alpha", "gamma", 1.67326319F, 1.05070102F},
    [HARD_SIGMOID] = {"HardSigmoid", "alpha", "beta", 0.2F, 0.5F},
    [AFFINE] = {"Affine", "alpha", "beta", 1, 0},
    [SCALED_TANH] = {"ScaledTanh", "alpha", "beta", 1, 1},
    [PARAMETRIC_SOFTPLUS] = {"ParametricSoftplus", "alpha", "beta", 1, 1},
    [CLIP] = {"Clip", "min", "max", -FLT_MAX, FLT_MAX},
    [SHRINK] = {"Shrink", "lambd", "bias", 0.5F, 0},
};

static kiln_value *where_negative(kiln_builder *b, kiln_value *x, kiln_value *instead) {
    return kiln_select(b, less_k(b, x, 0), instead, x);
}

static kiln_value *elu(kiln_builder *b, kiln_value *x, double alpha, double steepness) {
    kiln_value *curve = sub_k(b, kiln_unary(b, KILN_EXP, scale_k(b, x, steepness)), 1);
    return where_negative(b, x, scale_k(b, curve, alpha));
}

static kiln_value *hard_sigmoid(kiln_builder *b, kiln_value *x, double alpha, double beta) {
    return clamp_k(b, add_k(b, mul_k(b, x, alpha), beta), 0, 1);
}

static kiln_value *swish(kiln_builder *b, kiln_value *x, double alpha) {
    if (alpha == 1) return kiln_unary(b, KILN_SILU, x);
    return mul(b, x, kiln_unary(b, KILN_SIGMOID, mul_k(b, x, alpha)));
}

static kiln_value *above(kiln_builder *b, kiln_value *x, double threshold) {
    return less(b, kiln_scalar(b, x->dtype, threshold), x);
}

static kiln_value *shrink(kiln_builder *b, kiln_value *input, double threshold, double bias) {
    kiln_value *x = widened(b, input);
    kiln_value *y = sub_k(b, x, bias), *is_low = less_k(b, x, -threshold);
    y = select_k(b, above(b, x, threshold), y, 0);
    return kiln_cast(b, kiln_select(b, is_low, add_k(b, x, bias), y), input->dtype);
}

kiln_value *kiln_activate(kiln_builder *b, kiln_activation activation, kiln_value *x) {
    double alpha = activation.alpha, beta = activation.beta;
    switch (activation.kind) {
    case RELU: return kiln_unary(b, KILN_RELU, x);
    case TANH: return kiln_unary(b, KILN_TANH, x);
    case SIGMOID: return kiln_unary(b, KILN_SIGMOID, x);
    case SOFTPLUS: return kiln_unary(b, KILN_SOFTPLUS, x);
    case SOFTSIGN: return divide(b, x, add_k(b, kiln_unary(b, KILN_ABS, x), 1));
    case MISH: return mul(b, x, kiln_unary(b, KILN_TANH, kiln_unary(b, KILN_SOFTPLUS, x)));
    case HARD_SWISH: return mul(b, x, hard_sigmoid(b, x, 1.0 / 6, 0.5));
    case LEAKY_RELU: return where_negative(b, x, mul_k(b, x, alpha));
    case THRESHOLDED_RELU: return select_k(b, above(b, x, alpha), x, 0);
    case ELU: return elu(b, x, alpha, 1);
    case CELU: return kiln_cast(b, elu(b, widened(b, x), alpha, 1 / alpha), x->dtype);
    case SWISH: return swish(b, x, alpha);
    case SELU: return mul_k(b, elu(b, x, alpha, 1), beta);
    case HARD_SIGMOID: return hard_sigmoid(b, x, alpha, beta);
    case AFFINE: return add_k(b, mul_k(b, x, alpha), beta);
    case SCALED_TANH: return mul_k(b, kiln_unary(b, KILN_TANH, mul_k(b, x, beta)), alpha);
    case PARAMETRIC_SOFTPLUS:
        return mul_k(b, kiln_unary(b, KILN_SOFTPLUS, mul_k(b, x, beta)), alpha);
    case CLIP: return clamp_k(b, x, alpha, beta);
    default: return shrink(b, x, alpha, beta);
    }
}

kiln_floats kiln_floats_attribute(kiln_call *c, const char *name) {
    const kiln_attribute *found = kiln_attribute_of(c, name, KILN_ATTRIBUTE_FLOATS);
    return found ? (kiln_floats){found->count, found->values} : (kiln_floats){0};
}

static double take_parameter(kiln_floats *list, double fallback) {
    if (!list->count) return fallback;
    list->count--;
    return *list->items++;
}

kiln_activation kiln_activation_named(kiln_call *c, const char *name, kiln_floats *alphas,
                                      kiln_floats *betas) {
    for (int kind = 0; kind < (int)KILN_COUNT(activations); kind++) {
        if (!kiln_is_same_word(name, activations[kind].name)) continue;
        kiln_activation found = {kind};
        if (activations[kind].alpha_name)
            found.alpha = take_parameter(alphas, activations[kind].alpha);
        if (activations[kind].beta_name) found.beta = take_parameter(betas, activations[kind].beta);
        return found;
    }
    kiln_unsupported(c, "the activation \"%s\" is not supported", name);
}

static kiln_value *lower_activation(kiln_call *c) {
    int kind = c->variant;
    kiln_activation activation = {kind};
    if (activations[kind].alpha_name)
        activation.alpha =
            kiln_float_attribute(c, activations[kind].alpha_name, activations[kind].alpha);
    if (activations[kind].beta_name)
        activation.beta =
            kiln_float_attribute(c, activations[kind].beta_name, activations[kind].beta);
    return kiln_activate(c->b, activation, kiln_input(c, 0));
}

static kiln_value *bound(kiln_call *c, kiln_value *x, kiln_binary_function function,
                         const char *name, size_t index) {
    kiln_value *limit = kiln_attribute_or_input(c, name, index);
    if (!limit || kiln_dim_is(kiln_element_count(c->b, limit), 0)) return x;
    return kiln_binary(c->b, function, x, kiln_cast(c->b, as_scalar(c->b, limit), x->dtype));
}

static kiln_value *lower_clip(kiln_call *c) {
    return bound(c, bound(c, kiln_input(c, 0), KILN_MAX, "min", 1), KILN_MIN, "max", 2);
}

static kiln_value *lower_prelu(kiln_call *c) {
    kiln_value *x = kiln_input(c, 0), *slope = kiln_input(c, 1);
    if (c->opset < 7 && slope->shape.rank == 1 && x->shape.rank > 1)
        slope = kiln_along(c->b, slope, 1, x->shape.rank);
    return where_negative(c->b, x, mul(c->b, x, slope));
}

static kiln_value *lower_gelu(kiln_call *c) {
    bool approximate = kiln_choice_attribute(c, "approximate", "none|tanh");
    return kiln_unary(c->b, approximate ? KILN_GELU_TANH : KILN_GELU, kiln_input(c, 0));
}

static kiln_value *lower_quick_gelu(kiln_call *c) {
    return swish(c->b, kiln_input(c, 0), kiln_float_attribute(c, "alpha", 1.702F));
}

static kiln_value *lower_swiglu(kiln_call *c) {
    kiln_value *gate = swish(c->b, kiln_input(c, 0), kiln_float_attribute(c, "alpha", 1));
    return mul(c->b, gate, kiln_input(c, 1));
}

static kiln_value *hardmax(kiln_builder *b, kiln_value *x, int axis) {
    /* An empty axis has no maximum, but gives an empty result all the same. */
    kiln_dim searched = kiln_dim_max(size_of(x, axis), kiln_size(b, 1));
    kiln_value *rows = kiln_pad_axis(b, x, axis, kiln_size(b, 0), searched, 0);
    kiln_value *best = kiln_arg_reduce(b, rows, axis, true, false);
    kiln_value *places = kiln_iota_along(b, KILN_INT64, size_of(x, axis), axis, x->shape.rank);
    return kiln_cast(b, equal(b, places, best), x->dtype);
}

enum { SOFTMAX, LOG_SOFTMAX, HARDMAX };

/* Before opset 13, the axes from `axis` on count as one. */
static kiln_value *lower_softmax(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input(c, 0), *rows = x;
    int rank = x->shape.rank,
        axis = kiln_axis_attribute(c, c->opset < 13 && rank > 1 ? 1 : -1, rank);
    if (c->opset < 13) {
        kiln_shape shape = x->shape;
        shape.rank = axis + 1;
        shape.dim[axis] = size_between(b, x, axis, rank);
        rows = kiln_reshape(b, x, &shape);
    }
    rows = c->variant == HARDMAX ? hardmax(b, rows, axis)
                                 : kiln_softmax(b, rows, axis, c->variant == LOG_SOFTMAX);
    return kiln_reshape(b, rows, &x->shape);
}

const kiln_operator kiln_activation_operators[] = {
    {"Affine", lower_activation, AFFINE},
    {"Celu", lower_activation, CELU},
    {"Clip", lower_clip},
    {"Elu", lower_activation, ELU},
    {"Gelu", lower_gelu},
    {"HardSigmoid", lower_activation, HARD_SIGMOID},
    {"HardSwish", lower_activation, HARD_SWISH},
    {"Hardmax", lower_softmax, HARDMAX},
    {"LeakyRelu", lower_activation, LEAKY_RELU},
    {"LogSoftmax", lower_softmax, LOG_SOFTMAX},
    {"Mish", lower_activation, MISH},
    {"PRelu", lower_prelu},
    {"ParametricSoftplus", lower_activation, PARAMETRIC_SOFTPLUS},
    {"Relu", lower_activation, RELU},
    {"ScaledTanh", lower_activation, SCALED_TANH},
    {"Selu", lower_activation, SELU},
    {"Shrink", lower_activation, SHRINK},
    {"Sigmoid", lower_activation, SIGMOID},
    {"Softmax", lower_softmax, SOFTMAX},
    {"Softplus", lower_activation, SOFTPLUS},
    {"Softsign", lower_activation, SOFTSIGN},
    {"SwiGLU", lower_swiglu},
    {"Swish", lower_activation, SWISH},
    {"Tanh", lower_activation, TANH},
    {"ThresholdedRelu", lower_activation, THRESHOLDED_RELU},
    {"com.microsoft.Gelu", lower_gelu},
    {"com.microsoft.QuickGelu", lower_quick_gelu},
    {0},
};
