#include "graph/ops/elements.h"

#include <math.h>

#define NAME_OF(NAME, name) #name,
static const char *const names[] = {KILN_UNARY_FUNCTIONS(NAME_OF) NULL};

const char *kiln_unary_name(kiln_unary_function function) { return names[function]; }

static bool takes(kiln_unary_function function, kiln_dtype dtype) {
    if (kiln_dtype_is_float(dtype)) return function != KILN_NOT;
    if (function == KILN_NOT) return true;
    return dtype != KILN_BOOL && (function <= KILN_ROUND || function == KILN_RELU);
}

static void infer(kiln_builder *b, kiln_node *node, kiln_type *out) {
    kiln_unary_function function = node->attrs.unary.function;
    KILN_DEMAND(b, takes(function, out->dtype), "%s does not take %s; cast its input",
                names[function], kiln_dtype_name(out->dtype));
    if (function == KILN_IS_NAN || function == KILN_IS_INF) out->dtype = KILN_BOOL;
}

static bool is_identity(const kiln_node *node) {
    kiln_unary_function function = node->attrs.unary.function;
    return !kiln_dtype_is_float(node->in[0]->dtype) && function >= KILN_FLOOR &&
           function <= KILN_ROUND;
}

static double negated(double x) { return -x; }
static double sign(double x) { return isnan(x) ? x : (x > 0) - (x < 0); }
static double relu(double x) { return x < 0 ? 0 : x; }
static double sigmoid(double x) { return 1 / (1 + exp(-x)); }
static double silu(double x) { return x * sigmoid(x); }
static double gelu(double x) { return 0.5 * x * erfc(-x * M_SQRT1_2); }
static double gelu_tanh(double x) {
    return x * sigmoid(2 * sqrt(M_2_PI) * (x + 0.044715 * x * x * x));
}
static double softplus(double x) { return relu(x) + log1p(exp(-fabs(x))); }

static double (*const on_reals[])(double) = {
    [KILN_NEG] = negated,      [KILN_ABS] = fabs,    [KILN_SIGN] = sign,
    [KILN_FLOOR] = floor,      [KILN_CEIL] = ceil,   [KILN_ROUND] = nearbyint,
    [KILN_SQRT] = sqrt,        [KILN_EXP] = exp,     [KILN_LOG] = log,
    [KILN_SIN] = sin,          [KILN_COS] = cos,     [KILN_TAN] = tan,
    [KILN_ASIN] = asin,        [KILN_ACOS] = acos,   [KILN_ATAN] = atan,
    [KILN_SINH] = sinh,        [KILN_COSH] = cosh,   [KILN_TANH] = tanh,
    [KILN_ASINH] = asinh,      [KILN_ACOSH] = acosh, [KILN_ATANH] = atanh,
    [KILN_ERF] = erf,          [KILN_RELU] = relu,   [KILN_SIGMOID] = sigmoid,
    [KILN_SILU] = silu,        [KILN_GELU] = gelu,   [KILN_GELU_TANH] = gelu_tanh,
    [KILN_SOFTPLUS] = softplus};

static int64_t on_whole(kiln_unary_function function, kiln_dtype dtype, int64_t x) {
    bool negative = x < 0 && dtype != KILN_UINT64;
    int64_t opposite = (int64_t) - (uint64_t)x;
    switch (function) {
    case KILN_NEG: return opposite;
    case KILN_ABS: return negative ? opposite : x;
    case KILN_SIGN: return negative ? -1 : x != 0;
    case KILN_RELU: return negative ? 0 : x;
    case KILN_NOT: return dtype == KILN_BOOL ? !x : ~x;
    default: return x;
    }
}

static void apply(const kiln_evaluation *e, kiln_number *const *in, kiln_number *out, int count) {
    kiln_unary_function function = e->attrs->unary.function;
    bool real = kiln_dtype_is_float(e->in->dtype);
    for (int i = 0; i < count; i++) {
        kiln_number x = in[0][i];
        if (!real)
            out[i].whole = on_whole(function, e->in->dtype, x.whole);
        else if (function == KILN_IS_NAN)
            out[i].whole = isnan(x.real) != 0;
        else if (function == KILN_IS_INF)
            out[i].whole = isinf(x.real) != 0;
        else
            out[i].real = on_reals[function](x.real);
    }
}

static void evaluate(const kiln_evaluation *e) { kiln_evaluate_pointwise(e, apply); }

const kiln_primitive kiln_primitive_unary = {
    1,     1,        1,          KILN_FIELDS(KILN_CHOICE_FIELD("function", unary.function, names)),
    infer, evaluate, is_identity};
