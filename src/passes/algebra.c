/* Gives pointwise arithmetic one spelling. */
#include "base/dtype.h"
#include "passes/match.h"
#include "passes/rule.h"

#include <math.h>

/* These commute for every number: MIN and MAX pass NaN on from either side. */
static kiln_value *constant_on_the_right(kiln_builder *b, const kiln_node *node) {
    kiln_binary_function function = node->attrs.binary.function;
    bool commutes = function == KILN_ADD || function == KILN_MUL || function == KILN_MIN ||
                    function == KILN_MAX || function == KILN_AND || function == KILN_OR ||
                    function == KILN_XOR || function == KILN_EQUAL;
    if (!commutes || !node->in[0]->constant || node->in[1]->constant) return NULL;
    return kiln_binary(b, function, node->in[1], node->in[0]);
}

/* Only where every x comes back as it was, so not x * 0, x - x or x / x. */
static kiln_value *neutral_operand(kiln_builder *b, const kiln_node *node) {
    (void)b;
    kiln_value *x = node->in[0], *y = node->in[1];
    double number;
    if (!kiln_value_is_uniform(y, &number)) return NULL;
    switch (node->attrs.binary.function) {
    case KILN_ADD: return number == 0 && (signbit(number) || !kiln_is_real(x->dtype)) ? x : NULL;
    case KILN_SUB: return number == 0 && !signbit(number) ? x : NULL;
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

/* -0 + 0 is 0, which a division can tell from -0. */
static kiln_value *add_zero(kiln_builder *b, const kiln_node *node) {
    (void)b;
    bool adds_zero = node->attrs.binary.function == KILN_ADD && kiln_is_number(node->in[1], 0);
    return adds_zero ? node->in[0] : NULL;
}

/* Such as a variance that is the mean square less the squared mean, which rounding can leave a
 * little below zero, but never at -inf. */
static bool is_bounded_below(const kiln_value *x) {
    double epsilon;
    const kiln_value *inner = kiln_beside_number(kiln_made_by_binary(x, KILN_ADD), &epsilon);
    if (inner && isfinite(epsilon)) x = inner;
    const kiln_node *difference = kiln_made_by_binary(x, KILN_SUB);
    const kiln_node *square = difference ? kiln_made_by_binary(difference->in[1], KILN_MUL) : NULL;
    if (square && square->in[0] == square->in[1] && kiln_made_by(square->in[0], KILN_OP_REDUCE))
        x = difference->in[0];
    return kiln_sign_of(x) != KILN_ANY_SIGN;
}

/* A power takes -inf for inf and -0 for 0, and a square root does not. */
static kiln_value *as_base_of_root(kiln_builder *b, kiln_value *x) {
    kiln_value *is_infinite = kiln_unary(b, KILN_IS_INF, x);
    kiln_value *infinity = kiln_scalar(b, x->dtype, INFINITY);
    return kiln_select(b, is_infinite, infinity, kiln_binary_scalar(b, KILN_ADD, x, 0));
}

/* A power's last bit differs from library to library, and these are exact wherever it is. */
static kiln_value *small_power(kiln_builder *b, const kiln_node *node) {
    kiln_value *x = node->in[0];
    double power;
    if (node->attrs.binary.function != KILN_POW || !kiln_is_real(x->dtype) ||
        !kiln_value_is_uniform(node->in[1], &power))
        return NULL;
    if (power == 2) return kiln_binary(b, KILN_MUL, x, x);
    if (power == 3) return kiln_binary(b, KILN_MUL, kiln_binary(b, KILN_MUL, x, x), x);
    if (fabs(power) == 0.5 && !is_bounded_below(x)) x = as_base_of_root(b, x);
    if (power == 0.5) return kiln_unary(b, KILN_SQRT, x);
    if (power != -0.5 && power != -1) return NULL;
    kiln_value *divisor = power == -1 ? x : kiln_unary(b, KILN_SQRT, x);
    return kiln_binary(b, KILN_DIV, kiln_scalar(b, x->dtype, 1), divisor);
}

/* Negation is exact. */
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

static kiln_value *times_reciprocal(kiln_builder *b, const kiln_node *node) {
    kiln_value *x = node->in[0], *divisor = node->in[1];
    if (x->dtype != KILN_FLOAT32 || !has_reciprocals(divisor)) return NULL;
    kiln_value *reciprocal = kiln_binary(b, KILN_DIV, kiln_scalar(b, x->dtype, 1), divisor);
    return kiln_binary(b, KILN_MUL, x, reciprocal);
}

/* Its reciprocal is exact, if in range. */
static kiln_value *divide_by_power_of_two(kiln_builder *b, const kiln_node *node) {
    double number;
    int exponent;
    if (node->attrs.binary.function != KILN_DIV || !kiln_value_is_uniform(node->in[1], &number))
        return NULL;
    return fabs(frexp(number, &exponent)) == 0.5 ? times_reciprocal(b, node) : NULL;
}

/* Any other reciprocal may cost the last bit. That is worth it only after a product or a norm,
 * whose constants can then take it in. */
static kiln_value *divide_by_constant(kiln_builder *b, const kiln_node *node) {
    if (node->attrs.binary.function != KILN_DIV || !node->in[1]->constant) return NULL;
    const kiln_node *anchor = kiln_anchor_of(node->in[0], true);
    return anchor && anchor->op != KILN_OP_REDUCE ? times_reciprocal(b, node) : NULL;
}

/* Both pass NaN on. */
static kiln_value *max_with_zero(kiln_builder *b, const kiln_node *node) {
    if (node->attrs.binary.function != KILN_MAX || !kiln_is_real(node->in[0]->dtype) ||
        !kiln_is_number(node->in[1], 0))
        return NULL;
    return kiln_unary(b, KILN_RELU, node->in[0]);
}

/* Each is its own inverse, or changes nothing the second time. */
static kiln_value *repeated_unary(kiln_builder *b, const kiln_node *node) {
    (void)b;
    kiln_unary_function function = node->attrs.unary.function;
    const kiln_node *inner = kiln_made_by_unary(node->in[0], function);
    if (!inner) return NULL;
    if (function == KILN_NOT || function == KILN_NEG) return inner->in[0];
    return function == KILN_RELU || function == KILN_ABS ? node->in[0] : NULL;
}

/* A select does no arithmetic, so the branch that it drops cannot matter. */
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

/* The first cast must lose nothing, so that a rounding which the model asks for stays. */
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
    {"add-zero", KILN_OP_BINARY, add_zero, KILN_RULE_REGROUPS},
    {"small-power", KILN_OP_BINARY, small_power},
    {"subtract-constant", KILN_OP_BINARY, subtract_constant},
    {"divide-by-power-of-two", KILN_OP_BINARY, divide_by_power_of_two},
    {"divide-by-constant", KILN_OP_BINARY, divide_by_constant, KILN_RULE_REGROUPS},
    {"max-with-zero", KILN_OP_BINARY, max_with_zero},
    {"repeated-unary", KILN_OP_UNARY, repeated_unary},
    {"decided-select", KILN_OP_SELECT, decided_select},
    {"select-by-negation", KILN_OP_SELECT, select_by_negation},
    {0}};

const kiln_rule kiln_cast_rules[] = {{"merge-casts", KILN_OP_CAST, merge_casts}, {0}};
