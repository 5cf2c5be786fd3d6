/* Arithmetic, comparison and logic. */
#include "lower/operators/operators.h"

static kiln_value *lower_unary(kiln_call *c) {
    return kiln_unary(c->b, c->variant, kiln_input(c, 0));
}

/* Before opset 7, `axis` says where the second operand's axes begin among the first's. */
static kiln_value *second_operand(kiln_call *c) {
    kiln_value *x = kiln_input(c, 0), *y = kiln_input(c, 1);
    if (c->opset >= 7 || !kiln_has_attribute(c, "axis")) return y;
    int rank = x->shape.rank - kiln_axis_attribute(c, 0, x->shape.rank);
    while (y->shape.rank < rank) y = kiln_unsqueeze(c->b, y, y->shape.rank);
    return y;
}

static kiln_value *lower_binary(kiln_call *c) {
    return kiln_binary(c->b, c->variant, kiln_input(c, 0), second_operand(c));
}

static kiln_value *as_divisor(kiln_builder *b, kiln_value *y) {
    return kiln_cast(b, kiln_validated(b, KILN_VALID_DIVISOR, y, kiln_size(b, 0)), y->dtype);
}

static kiln_value *lower_div(kiln_call *c) {
    return kiln_binary(c->b, KILN_DIV, kiln_input(c, 0), as_divisor(c->b, second_operand(c)));
}

static kiln_value *lower_mirrored(kiln_call *c) {
    return kiln_binary(c->b, c->variant, second_operand(c), kiln_input(c, 0));
}

static kiln_value *lower_variadic(kiln_call *c) {
    kiln_value *result = kiln_input(c, 0);
    for (size_t i = 1; i < c->in_count; i++)
        result = kiln_binary(c->b, c->variant, result, kiln_input(c, i));
    return result;
}

static kiln_value *lower_mean(kiln_call *c) {
    return divide_k(c->b, lower_variadic(c), (double)c->in_count);
}

static kiln_value *lower_pow(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input(c, 0), *y = second_operand(c);
    bool fractional = !kiln_dtype_is_float(x->dtype) && kiln_dtype_is_float(y->dtype);
    kiln_value *base = fractional ? kiln_cast(b, x, KILN_FLOAT64) : x;
    kiln_value *result = power(b, base, kiln_cast(b, y, base->dtype));
    /* A whole power may be computed a hair below the integer that it is. */
    if (fractional) result = mul_k(b, result, 1 + 0x1p-50);
    return kiln_cast(b, result, x->dtype);
}

static kiln_value *lower_mod(kiln_call *c) {
    kiln_binary_function function = kiln_int_attribute(c, "fmod", 0) ? KILN_REM : KILN_MOD;
    return kiln_binary(c->b, function, kiln_input(c, 0), as_divisor(c->b, kiln_input(c, 1)));
}

static kiln_value *lower_bit_shift(kiln_call *c) {
    bool right = kiln_choice_attribute(c, "direction", "LEFT|RIGHT");
    return kiln_binary(c->b, right ? KILN_SHIFT_RIGHT : KILN_SHIFT_LEFT, kiln_input(c, 0),
                       kiln_input(c, 1));
}

static kiln_value *lower_reciprocal(kiln_call *c) { return reciprocal(c->b, kiln_input(c, 0)); }

static kiln_value *lower_is_inf(kiln_call *c) {
    kiln_value *x = kiln_input(c, 0);
    bool positive = kiln_int_attribute(c, "detect_positive", 1);
    bool negative = kiln_int_attribute(c, "detect_negative", 1);
    if (positive && negative) return kiln_unary(c->b, KILN_IS_INF, x);
    if (!positive && !negative) return filled(c->b, KILN_BOOL, &x->shape, 0);
    return equal_k(c->b, widened(c->b, x), positive ? INFINITY : -INFINITY);
}

static kiln_value *lower_where(kiln_call *c) {
    return kiln_select(c->b, kiln_input(c, 0), kiln_input(c, 1), kiln_input(c, 2));
}

static kiln_value *lower_scale(kiln_call *c) {
    return scale_k(c->b, kiln_input(c, 0), kiln_float_attribute(c, "scale", 1));
}

static kiln_value *lower_image_scaler(kiln_call *c) {
    kiln_value *y = lower_scale(c), *bias = kiln_attribute_or_input(c, "bias", 1);
    if (!bias) return y;
    return add(c->b, y, kiln_along(c->b, kiln_cast(c->b, bias, y->dtype), 1, y->shape.rank));
}

const kiln_operator kiln_arithmetic_operators[] = {
    {"Abs", lower_unary, KILN_ABS},
    {"Acos", lower_unary, KILN_ACOS},
    {"Acosh", lower_unary, KILN_ACOSH},
    {"Add", lower_binary, KILN_ADD},
    {"And", lower_binary, KILN_AND},
    {"Asin", lower_unary, KILN_ASIN},
    {"Asinh", lower_unary, KILN_ASINH},
    {"Atan", lower_unary, KILN_ATAN},
    {"Atanh", lower_unary, KILN_ATANH},
    {"BitShift", lower_bit_shift},
    {"BitwiseAnd", lower_binary, KILN_AND},
    {"BitwiseNot", lower_unary, KILN_NOT},
    {"BitwiseOr", lower_binary, KILN_OR},
    {"BitwiseXor", lower_binary, KILN_XOR},
    {"Ceil", lower_unary, KILN_CEIL},
    {"Cos", lower_unary, KILN_COS},
    {"Cosh", lower_unary, KILN_COSH},
    {"Div", lower_div},
    {"Equal", lower_binary, KILN_EQUAL},
    {"Erf", lower_unary, KILN_ERF},
    {"Exp", lower_unary, KILN_EXP},
    {"Floor", lower_unary, KILN_FLOOR},
    {"Greater", lower_mirrored, KILN_LESS},
    {"GreaterOrEqual", lower_mirrored, KILN_LESS_EQUAL},
    {"ImageScaler", lower_image_scaler},
    {"IsInf", lower_is_inf},
    {"IsNaN", lower_unary, KILN_IS_NAN},
    {"Less", lower_binary, KILN_LESS},
    {"LessOrEqual", lower_binary, KILN_LESS_EQUAL},
    {"Log", lower_unary, KILN_LOG},
    {"Max", lower_variadic, KILN_MAX},
    {"Mean", lower_mean, KILN_ADD},
    {"Min", lower_variadic, KILN_MIN},
    {"Mod", lower_mod},
    {"Mul", lower_binary, KILN_MUL},
    {"Neg", lower_unary, KILN_NEG},
    {"Not", lower_unary, KILN_NOT},
    {"Or", lower_binary, KILN_OR},
    {"Pow", lower_pow},
    {"Reciprocal", lower_reciprocal},
    {"Round", lower_unary, KILN_ROUND},
    {"Scale", lower_scale},
    {"Sign", lower_unary, KILN_SIGN},
    {"Sin", lower_unary, KILN_SIN},
    {"Sinh", lower_unary, KILN_SINH},
    {"Sqrt", lower_unary, KILN_SQRT},
    {"Sub", lower_binary, KILN_SUB},
    {"Sum", lower_variadic, KILN_ADD},
    {"Tan", lower_unary, KILN_TAN},
    {"Where", lower_where},
    {"Xor", lower_binary, KILN_XOR},
    {0},
};
