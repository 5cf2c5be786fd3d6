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

static kiln_value *lower_bit_cast(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input(c, 0);
    kiln_dtype from = x->dtype, to = kiln_dtype_attribute(c, "to", 0);
    if (kiln_dtype_size(from) != kiln_dtype_size(to))
        kiln_invalid(c, "%s and %s differ in width", kiln_dtype_name(from), kiln_dtype_name(to));
    if (from == to) return x;
    static const kiln_dtype of_size[] = {
        [1] = KILN_UINT8, [2] = KILN_UINT16, [4] = KILN_UINT32, [8] = KILN_UINT64};
    kiln_dtype bits = of_size[kiln_dtype_size(to)];
    x = kiln_dtype_is_float(from) ? kiln_bitcast(b, x, bits) : kiln_cast(b, x, bits);
    return kiln_dtype_is_float(to) ? kiln_bitcast(b, x, to) : kiln_cast(b, x, to);
}

const kiln_operator kiln_cast_operators[] = {
    {"BitCast", lower_bit_cast},
    {"Cast", lower_cast},
    {"CastLike", lower_cast_like},
    {0},
};
