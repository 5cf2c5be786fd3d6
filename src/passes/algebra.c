/* Gives pointwise arithmetic one spelling. */
#include "base/dtype.h"
#include "passes/match.h"
#include "passes/rule.h"

#include <math.h>

static kiln_value *constant_on_the_right(kiln_builder *b, const kiln_node *node) {
    kiln_binary_function function = node->attrs.binary.function;
    bool commutes = function == KILN_ADD || function == KILN_MUL || function == KILN_MIN ||
                    function == KILN_MAX || function == KILN_AND || function == KILN_OR ||
                    function == KILN_XOR || function == KILN_EQUAL;
    if (!commutes || !node->in[0]->constant || node->in[1]->constant) return NULL;
    return kiln_binary(b, function, node->in[1], node->in[0]);
}

static kiln_value *neutral_operand(kiln_builder *b, const kiln_node *node) {
    (void)b;
    kiln_value *x = node->in[0], *y = node->in[1];
    double number;
    if (!kiln_value_is_uniform(y, &number)) return NULL;
    switch (node->attrs.binary.function) {
    case KILN_ADD:
    case KILN_SUB: return number == 0 ? x : NULL;
    case KILN_MUL:
    case KILN_DIV:
    case KILN_POW: return number == 1 ? x : NULL;
    case KILN_MIN: return number == INFINITY ? x : NULL;
    case KILN_MAX: return number == -INFINITY ? x : NULL;
    case KILN_AND: return x->dtype != KILN_BOOL ? NULL : number != 0 ? x : y;
    case KILN_OR: return x->dtype != KILN_BOOL ? NULL : number != 0 ? y : x;
    default: return NULL;
    }
}

static kiln_value *small_power(kiln_builder *b, const kiln_node *node) {
    kiln_value *x = node->in[0];
    double power;
    if (node->attrs.binary.function != KILN_POW || !kiln_is_real(x->dtype) ||
        !kiln_value_is_uniform(node->in[1], &power))
        return NULL;
    if (power == 2) return kiln_binary(b, KILN_MUL, x, x);
    if (power == 3) return kiln_binary(b, KILN_MUL, kiln_binary(b, KILN_MUL, x, x), x);
    if (power == 0.5) return kiln_unary(b, KILN_SQRT, x);
    if (power != -0.5 && power != -1) return NULL;
    kiln_value *divisor = power == -1 ? x : kiln_unary(b, KILN_SQRT, x);
    return kiln_binary(b, KILN_DIV, kiln_scalar(b, x->dtype, 1), divisor);
}

static kiln_value *subtract_constant(kiln_builder *b, const kiln_node *node) {
    if (node->attrs.binary.function != KILN_SUB || !node->in[1]->constant ||
        !kiln_is_real(node->in[1]->dtype))
        return NULL;
    return kiln_binary(b, KILN_ADD, node->in[0], kiln_unary(b, KILN_NEG, node->in[1]));
}

static bool has_reciprocals(const kiln_value *constant) {
    int64_t count = kiln_usual_count(&constant->shape);
    for (int64_t i = 0; i < count; i++) {
        double size = fabs(kiln_load_float(constant->dtype, constant->constant->data, i));
        if (!(size > 1e-30 && size < 1e30)) return false;
    }
    return true;
}

/* A reciprocal may cost the last bit, which floor(index / 49) would notice. A sum of products has
 * no exact last bit to lose. */
static kiln_value *divide_by_constant(kiln_builder *b, const kiln_node *node) {
    kiln_value *x = node->in[0], *divisor = node->in[1];
    if (node->attrs.binary.function != KILN_DIV || !divisor->constant || x->dtype != KILN_FLOAT32 ||
        !has_reciprocals(divisor))
        return NULL;
    double number;
    int exponent;
    bool exact = kiln_value_is_uniform(divisor, &number) && fabs(frexp(number, &exponent)) == 0.5;
    const kiln_node *anchor = kiln_anchor_of(x, true);
    if (!exact && (!anchor || anchor->op == KILN_OP_REDUCE)) return NULL;
    kiln_value *reciprocal = kiln_binary(b, KILN_DIV, kiln_scalar(b, x->dtype, 1), divisor);
    return kiln_binary(b, KILN_MUL, x, reciprocal);
}

static kiln_value *max_with_zero(kiln_builder *b, const kiln_node *node) {
    if (node->attrs.binary.function != KILN_MAX || !kiln_is_real(node->in[0]->dtype) ||
        !kiln_is_number(node->in[1], 0))
        return NULL;
    return kiln_unary(b, KILN_RELU, node->in[0]);
}

static kiln_value *repeated_unary(kiln_builder *b, const kiln_node *node) {
    (void)b;
    kiln_unary_function function = node->attrs.unary.function;
    const kiln_node *inner = kiln_made_by_unary(node->in[0], function);
    if (!inner) return NULL;
    if (function == KILN_NOT || function == KILN_NEG) return inner->in[0];
    return function == KILN_RELU || function == KILN_ABS ? node->in[0] : NULL;
}

static kiln_value *decided_select(kiln_builder *b, const kiln_node *node) {
    (void)b;
    double condition;
    if (node->in[1] == node->in[2]) return node->in[1];
    if (!kiln_value_is_uniform(node->in[0], &condition)) return NULL;
    return node->in[condition != 0 ? 1 : 2];
}

static kiln_value *select_by_negation(kiln_builder *b, const kiln_node *node) {
    const kiln_node *negation = kiln_made_by_unary(node->in[0], KILN_NOT);
    return negation ? kiln_select(b, negation->in[0], node->in[2], node->in[1]) : NULL;
}

static bool holds_every_value(kiln_dtype wide, kiln_dtype narrow) {
    if (narrow == KILN_BOOL) return true;
    if (kiln_dtype_is_float(narrow) || kiln_dtype_is_float(wide))
        return kiln_is_real(wide) && kiln_dtype_size(wide) > kiln_dtype_size(narrow);
    return kiln_dtype_lowest(wide) <= kiln_dtype_lowest(narrow) &&
           kiln_dtype_highest(wide) >= kiln_dtype_highest(narrow);
}

static kiln_value *merge_casts(kiln_builder *b, const kiln_node *node) {
    const kiln_node *inner = kiln_made_by(node->in[0], KILN_OP_CAST);
    if (!inner) return NULL;
    kiln_dtype from = inner->in[0]->dtype, through = node->in[0]->dtype, to = node->out[0]->dtype;
    /* On the way to an integer type, floats saturate where integers wrap. */
    bool same_rule = kiln_dtype_is_float(from) == kiln_dtype_is_float(through) ||
                     kiln_dtype_is_float(to) || to == KILN_BOOL || to == from;
    return same_rule && holds_every_value(through, from) ? kiln_cast(b, inner->in[0], to) : NULL;
}

const kiln_rule kiln_algebra_rules[] = {
    {"constant-on-the-right", KILN_OP_BINARY, constant_on_the_right},
    {"neutral-operand", KILN_OP_BINARY, neutral_operand},
    {"small-power", KILN_OP_BINARY, small_power},
    {"subtract-constant", KILN_OP_BINARY, subtract_constant},
    {"divide-by-constant", KILN_OP_BINARY, divide_by_constant},
    {"max-with-zero", KILN_OP_BINARY, max_with_zero},
    {"repeated-unary", KILN_OP_UNARY, repeated_unary},
    {"decided-select", KILN_OP_SELECT, decided_select},
    {"select-by-negation", KILN_OP_SELECT, select_by_negation},
    {0}};

const kiln_rule kiln_cast_rules[] = {{"merge-casts", KILN_OP_CAST, merge_casts}, {0}};
