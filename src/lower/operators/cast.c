/* Conversions between element types, by value and by bit pattern. */
#include "lower/operators/operators.h"

static kiln_value *convert(kiln_call *c, kiln_value *x, kiln_dtype to) {
    bool to_float8 = to == KILN_FLOAT8_E4M3 || to == KILN_FLOAT8_E5M2;
    if (to_float8 && !kiln_int_attribute(c, "saturate", 1))
        kiln_unsupported(c, "a cast to an 8-bit float must saturate");
    if (kiln_dtype_is_float(x->dtype) && (to == KILN_INT4 || to == KILN_UINT4)) {
        /* Out of range it is undefined, and ONNX's reference gives 0. */
        kiln_value *whole = kiln_cast(c->b, x, KILN_INT32);
        kiln_value *fits =
            kiln_is_inside(c->b, sub_k(c->b, whole, kiln_dtype_lowest(to)), kiln_size(c->b, 16));
        x = select_k(c->b, fits, whole, 0);
    }
    return kiln_cast(c->b, x, to);
}

static kiln_value *lower_cast(kiln_call *c) {
    return convert(c, kiln_input(c, 0), kiln_dtype_attribute(c, "to", 0));
}

static kiln_value *lower_cast_like(kiln_call *c) {
    return convert(c, kiln_input(c, 0), kiln_input(c, 1)->dtype);
}

/* No primitive sees a float's bits, so they are worked out from its value, exactly, in FP64.
 * All NaNs become the one quiet NaN. */
typedef struct {
    int exponent_bits, fraction_bits;
} float_format;

static float_format format_of(kiln_call *c, kiln_dtype dtype) {
    switch (dtype) {
    case KILN_FLOAT16: return (float_format){5, 10};
    case KILN_BFLOAT16: return (float_format){8, 7};
    case KILN_FLOAT32: return (float_format){8, 23};
    case KILN_FLOAT64: return (float_format){11, 52};
    default: kiln_unsupported(c, "the bits of %s are not supported", kiln_dtype_name(dtype));
    }
}

static int top_exponent(float_format format) { return (1 << format.exponent_bits) - 1; }

/* The value of the last fraction bit, for each exponent field. */
static kiln_value *unit_at(kiln_call *c, float_format format, kiln_value *exponent) {
    int count = top_exponent(format) + 1, bias = top_exponent(format) / 2;
    double *units = KILN_NEW(c->arena, double, count);
    for (int i = 0; i < count; i++) units[i] = ldexp(1, (i ? i : 1) - bias - format.fraction_bits);
    return kiln_gather(c->b, kiln_list(c->b, KILN_FLOAT64, units, (size_t)count), exponent, 0);
}

static kiln_value *bit_field(kiln_builder *b, kiln_value *bits, int first, int count) {
    return both_k(b, kiln_binary_scalar(b, KILN_SHIFT_RIGHT, bits, first), ldexp(1, count) - 1);
}

static kiln_value *from_bits(kiln_call *c, kiln_value *bits, float_format format) {
    kiln_builder *b = c->b;
    kiln_value *fraction = bit_field(b, bits, 0, format.fraction_bits);
    kiln_value *exponent = bit_field(b, bits, format.fraction_bits, format.exponent_bits);
    kiln_value *sign = bit_field(b, bits, format.fraction_bits + format.exponent_bits, 1);
    kiln_value *leading = mul_k(b, minimum_k(b, exponent, 1), ldexp(1, format.fraction_bits));
    kiln_value *units = kiln_cast(b, add(b, fraction, leading), KILN_FLOAT64);
    kiln_value *finite = mul(b, units, unit_at(c, format, exponent));
    kiln_value *infinity = kiln_scalar(b, KILN_FLOAT64, INFINITY);
    kiln_value *special = select_k(b, equal_k(b, fraction, 0), infinity, NAN);
    kiln_value *size = kiln_select(b, less_k(b, exponent, top_exponent(format)), finite, special);
    return mul(b, size, kiln_cast(b, one_minus(b, mul_k(b, sign, 2)), KILN_FLOAT64));
}

static kiln_value *to_bits(kiln_call *c, kiln_value *x, float_format format) {
    kiln_builder *b = c->b;
    double one = ldexp(1, format.fraction_bits);
    int top = top_exponent(format), bias = top / 2;
    kiln_value *size = kiln_unary(b, KILN_ABS, x);
    /* The rounded logarithm is the exponent or one more. */
    kiln_value *guess = add_k(b, mul_k(b, kiln_unary(b, KILN_LOG, size), M_LOG2E), bias + 0.5);
    kiln_value *exponent = clamp_k(b, kiln_cast(b, guess, KILN_INT64), 1, top - 1);
    kiln_value *too_high = less_k(b, divide(b, size, unit_at(c, format, exponent)), one);
    exponent = maximum_k(b, sub(b, exponent, kiln_cast(b, too_high, KILN_INT64)), 1);
    kiln_value *units = kiln_cast(b, divide(b, size, unit_at(c, format, exponent)), KILN_INT64);
    kiln_value *bits = add(b, minimum_k(b, units, 2 * one), mul_k(b, sub_k(b, exponent, 1), one));
    bits = select_k(b, equal(b, x, x), bits, (top + 0.5) * one);
    kiln_value *negative = kiln_cast(b, less_k(b, add(b, x, reciprocal(b, x)), 0), KILN_INT64);
    kiln_value *sign = kiln_binary_scalar(b, KILN_SHIFT_LEFT, negative,
                                          format.fraction_bits + format.exponent_bits);
    return kiln_binary(b, KILN_OR, bits, sign);
}

static kiln_value *lower_bit_cast(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input(c, 0);
    kiln_dtype from = x->dtype, to = kiln_dtype_attribute(c, "to", 0);
    if (kiln_dtype_size(from) != kiln_dtype_size(to))
        kiln_invalid(c, "%s and %s differ in width", kiln_dtype_name(from), kiln_dtype_name(to));
    if (from == to) return x;
    if (kiln_dtype_is_float(from))
        x = to_bits(c, kiln_cast(b, x, KILN_FLOAT64), format_of(c, from));
    if (kiln_dtype_is_float(to)) x = from_bits(c, kiln_cast(b, x, KILN_INT64), format_of(c, to));
    return kiln_cast(b, x, to);
}

const kiln_operator kiln_cast_operators[] = {
    {"BitCast", lower_bit_cast},
    {"Cast", lower_cast},
    {"CastLike", lower_cast_like},
    {0},
};
