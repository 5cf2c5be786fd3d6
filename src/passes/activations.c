/* Recognises sigmoid, SiLU, GELU and softmax, however their constants are spread. */
#include "passes/match.h"
#include "passes/rule.h"

#include <math.h>

enum { TERMS = 4, DEEPEST_POLYNOMIAL = 7 };

typedef struct {
    double term[TERMS]; /* the coefficient of each power */
} polynomial;

static bool multiply(polynomial x, polynomial y, polynomial *product) {
    *product = (polynomial){0};
    for (int i = 0; i < TERMS; i++)
        for (int j = 0; j < TERMS; j++) {
            if (i + j < TERMS)
                product->term[i + j] += x.term[i] * y.term[j];
            else if (x.term[i] != 0 && y.term[j] != 0)
                return false;
        }
    return true;
}

static bool expand(const kiln_value *value, const kiln_value *x, int depth, polynomial *result) {
    *result = (polynomial){.term[1] = value == x};
    if (value == x || kiln_value_is_uniform(value, &result->term[0])) return true;
    *result = (polynomial){0};
    polynomial left, right;
    const kiln_node *node = kiln_made_by_unary(value, KILN_NEG);
    if (node)
        return depth && expand(node->in[0], x, depth - 1, &left) &&
               multiply(left, (polynomial){{-1}}, result);
    node = kiln_made_by(value, KILN_OP_BINARY);
    if (!node || !depth || !expand(node->in[0], x, depth - 1, &left) ||
        !expand(node->in[1], x, depth - 1, &right))
        return false;
    kiln_binary_function function = node->attrs.binary.function;
    if (function == KILN_MUL) return multiply(left, right, result);
    if (function == KILN_DIV)
        return node->in[1]->constant && multiply(left, (polynomial){{1 / right.term[0]}}, result);
    for (int i = 0; i < TERMS; i++)
        result->term[i] = left.term[i] + (function == KILN_ADD ? right.term[i] : -right.term[i]);
    return function == KILN_ADD || function == KILN_SUB;
}

/* Whether the value is linear * x + cubic * x^3. */
static bool is_odd_polynomial(const kiln_value *value, const kiln_value *x, double linear,
                              double cubic) {
    polynomial p;
    return expand(value, x, DEEPEST_POLYNOMIAL, &p) && p.term[0] == 0 && p.term[2] == 0 &&
           kiln_is_near(x->dtype, p.term[1], linear) && kiln_is_near(x->dtype, p.term[3], cubic);
}

/* For `factor * f(y) + offset`, with any number of steps: the node of f. */
static const kiln_node *unary_inside(const kiln_value *value, double *factor, double *offset) {
    *factor = 1;
    *offset = 0;
    for (int step = 0; step < DEEPEST_POLYNOMIAL; step++) {
        double number;
        const kiln_value *inner = kiln_beside_number(kiln_made_by_binary(value, KILN_ADD), &number);
        if (inner)
            *offset += *factor * number;
        else
            inner = kiln_unscaled(value, factor);
        if (!inner) break;
        value = inner;
    }
    return kiln_made_by(value, KILN_OP_UNARY);
}

/* For a gate that is `factor` times what an activation multiplies x by. */
static bool is_gate(const kiln_value *gate, const kiln_value *x, kiln_unary_function *activation,
                    double *factor) {
    const double root_of_2_over_pi = M_2_SQRTPI * M_SQRT1_2;
    double offset;
    const kiln_node *f = unary_inside(gate, factor, &offset);
    if (!f) return false;
    kiln_unary_function function = f->attrs.unary.function;
    if (function == KILN_SIGMOID) {
        *activation = KILN_SILU;
        return offset == 0 && is_odd_polynomial(f->in[0], x, 1, 0);
    }
    if (offset != *factor) return false;
    *factor *= 2;
    *activation = function == KILN_ERF ? KILN_GELU : KILN_GELU_TANH;
    if (function == KILN_ERF) return is_odd_polynomial(f->in[0], x, M_SQRT1_2, 0);
    return function == KILN_TANH &&
           is_odd_polynomial(f->in[0], x, root_of_2_over_pi, 0.044715 * root_of_2_over_pi);
}

/* The constants must be the usual ones but for rounding. Formula and primitive both give inf for
 * inf, and NaN for -inf. */
static kiln_value *gated_activation(kiln_builder *b, const kiln_node *node) {
    if (node->attrs.binary.function != KILN_MUL || !kiln_is_real(node->out[0]->dtype)) return NULL;
    for (int side = 0; side < 2; side++) {
        double scale = 1, factor;
        kiln_unary_function activation;
        kiln_value *x = node->in[side];
        for (int step = 0; x && step < 3; step++, x = kiln_unscaled(x, &scale))
            if (is_gate(node->in[!side], x, &activation, &factor))
                return kiln_scaled(b, kiln_unary(b, activation, x), scale * factor);
    }
    return NULL;
}

/* The half that is left over from `x * (1 + erf(x / sqrt(2))) * 0.5`. Doubling and halving are
 * exact. */
static kiln_value *cancel_scales(kiln_builder *b, const kiln_node *node) {
    (void)b;
    double factor = 1;
    kiln_value now = *node->out[0];
    now.producer = (kiln_node *)node;
    const kiln_value *inner = kiln_unscaled(&now, &factor);
    kiln_value *x = inner && factor == 0.5 ? kiln_unscaled(inner, &factor) : NULL;
    if (!x || factor != 1) return NULL;
    return kiln_made_by_unary(x, KILN_GELU) || kiln_made_by_unary(x, KILN_GELU_TANH) ? x : NULL;
}

/* Where exp overflows, formula and primitive both give 0. */
static kiln_value *spelt_out_sigmoid(kiln_builder *b, const kiln_node *node) {
    if (node->attrs.binary.function != KILN_DIV) return NULL;
    double factor, offset;
    const kiln_node *exp = unary_inside(node->in[1], &factor, &offset);
    if (!exp || exp->attrs.unary.function != KILN_EXP || factor != 1 || offset != 1) return NULL;
    double sign = 1;
    const kiln_node *negation = kiln_made_by_unary(exp->in[0], KILN_NEG);
    kiln_value *x = negation ? negation->in[0] : kiln_unscaled(exp->in[0], &sign);
    if (!negation && sign != -1) return NULL;
    if (node->in[0] == x) return kiln_unary(b, KILN_SILU, x);
    return kiln_is_number(node->in[0], 1) ? kiln_unary(b, KILN_SIGMOID, x) : NULL;
}

static bool reduces(const kiln_value *value, kiln_combine combine, const kiln_value *x, int *axis) {
    const kiln_node *reduce = kiln_made_by(value, KILN_OP_REDUCE);
    if (!reduce || reduce->attrs.reduce.combine != combine || reduce->in[0] != x ||
        __builtin_popcount(reduce->attrs.reduce.axes) != 1)
        return false;
    *axis = __builtin_ctz(reduce->attrs.reduce.axes);
    return true;
}

/* For x - max(x) along the axis: x. */
static kiln_value *unshifted(const kiln_value *value, int axis) {
    const kiln_node *shift = kiln_made_by_binary(value, KILN_SUB);
    int own;
    return shift && reduces(shift->in[1], KILN_COMBINE_MAX, shift->in[0], &own) && own == axis
               ? shift->in[0]
               : NULL;
}

/* The model must subtract the maximum, as the primitive does. Without that it gives NaN for scores
 * above 89, or all below -104. */
static kiln_value *spelt_out_softmax(kiln_builder *b, const kiln_node *node) {
    const kiln_node *exp = kiln_made_by_unary(node->in[0], KILN_EXP);
    int axis;
    if (node->attrs.binary.function != KILN_DIV || !exp ||
        !reduces(node->in[1], KILN_COMBINE_SUM, node->in[0], &axis))
        return NULL;
    kiln_value *x = unshifted(exp->in[0], axis);
    return x ? kiln_softmax(b, x, axis, false) : NULL;
}

/* The primitive makes this very subtraction. */
static kiln_value *softmax_ignores_shift(kiln_builder *b, const kiln_node *node) {
    kiln_value *x = unshifted(node->in[0], node->attrs.softmax.axis);
    return x ? kiln_redo_over(b, node, x) : NULL;
}

/* TensorFlow, and ONNX before opset 13, flatten the leading axes first. The rows are the same. */
static kiln_value *softmax_before_flattening(kiln_builder *b, const kiln_node *node) {
    const kiln_node *flatten = kiln_solely_made_by(node->in[0], KILN_OP_RESHAPE);
    if (!flatten) return NULL;
    const kiln_shape *from = &flatten->in[0]->shape, *to = &node->in[0]->shape;
    if (from->rank <= to->rank || node->attrs.softmax.axis != to->rank - 1 ||
        from->dim[from->rank - 1] != to->dim[to->rank - 1])
        return NULL;
    kiln_value *y = kiln_softmax(b, flatten->in[0], from->rank - 1, node->attrs.softmax.log);
    return kiln_redo_over(b, flatten, y);
}

const kiln_rule kiln_activation_rules[] = {
    {"gated-activation", KILN_OP_BINARY, gated_activation, KILN_RULE_RECOGNISES},
    {"cancel-scales", KILN_OP_BINARY, cancel_scales},
    {"spelt-out-sigmoid", KILN_OP_BINARY, spelt_out_sigmoid, KILN_RULE_RECOGNISES},
    {"spelt-out-softmax", KILN_OP_BINARY, spelt_out_softmax, KILN_RULE_RECOGNISES},
    {"softmax-ignores-shift", KILN_OP_SOFTMAX, softmax_ignores_shift},
    {"softmax-before-flattening", KILN_OP_SOFTMAX, softmax_before_flattening},
    {0}};
