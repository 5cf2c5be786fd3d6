/* The Q/DQ nodes that NVIDIA's exporters write for types that their opset lacked. */
#include "lower/plugins/stock.h"

/* A list of scales runs along axis 0 by default. Any other shape implies blocks along one axis. */
static kiln_value *convert(kiln_call *c, const char *type, kiln_value *x, kiln_dtype result) {
    kiln_value *scale = kiln_input(c, 1);
    int64_t axis = kiln_int_attribute(c, "axis", 0), block = 0;
    for (int i = 0; x->shape.rank > 1 && scale->shape.rank == x->shape.rank && i < x->shape.rank;
         i++) {
        if (size_of(scale, i) == size_of(x, i) || kiln_dim_is(size_of(scale, i), 1)) continue;
        if (block) kiln_invalid(c, "its scales have blocks along more than one axis");
        axis = i;
        block =
            kiln_fixed_size(c, kiln_dim_div(size_of(x, i), size_of(scale, i)), "a block's size");
        block = kiln_int_attribute(c, "block_size", block);
    }
    return kiln_delegate(c, type, OPERANDS(x, scale),
                         ATTRIBUTES(WITH_INTS("axis", axis), WITH_INTS("block_size", block),
                                    WITH_INTS("output_dtype", result)));
}

static kiln_value *quantize(kiln_call *c) {
    return convert(c, "QuantizeLinear", kiln_input(c, 0), (kiln_dtype)c->variant);
}

static kiln_value *dequantize(kiln_call *c) {
    kiln_value *q = kiln_input(c, 0);
    if (c->variant == KILN_FLOAT8_E4M3 && q->dtype != KILN_FLOAT8_E4M3)
        kiln_invalid(c, "its input is %s rather than FP8", kiln_dtype_name(q->dtype));
    return convert(c, "DequantizeLinear", q, kiln_input(c, 1)->dtype);
}

const kiln_operator kiln_stock_quantization[] = {
    {"TRT_FP8DequantizeLinear", dequantize, KILN_FLOAT8_E4M3},
    {"TRT_FP8QuantizeLinear", quantize, KILN_FLOAT8_E4M3},
    {"TRT_INT4DequantizeLinear", dequantize, KILN_INT4},
    {"TRT_INT4QuantizeLinear", quantize, KILN_INT4},
    {0},
};
