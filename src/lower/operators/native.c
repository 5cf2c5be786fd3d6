/* The domain "kiln": primitives that ONNX has no operator for, as front ends add them. */
#include "lower/operators/operators.h"
#include "lower/operators/packed.h"

static size_t take_inputs(kiln_call *c, kiln_value **in, size_t least, size_t most) {
    size_t count = 0;
    for (; count < least || (count < most && kiln_optional_input(c, count)); count++)
        in[count] = kiln_input(c, count);
    return count;
}

static kiln_value *lower_packed_matmul(kiln_call *c) {
    static const kiln_dtype codes[] = {KILN_UINT4, KILN_INT4, KILN_UINT8, KILN_INT8,
                                       KILN_FLOAT8_E4M3};
    kiln_value *in[4];
    size_t count = take_inputs(c, in, 3, KILN_COUNT(in));
    kiln_attrs attrs = {
        .packed_matmul = {codes[kiln_choice_attribute(c, "code", "uint4|int4|uint8|int8|e4m3")],
                          kiln_count_attribute(c, "block", 0), kiln_may_round_input(c)}};
    return kiln_apply(c->b, KILN_OP_PACKED_MATMUL, &attrs, in, count);
}

static kiln_value *lower_paged_attention(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *in[KILN_PAGED_OPERANDS], *out[3];
    take_inputs(c, in, KILN_PAGED_OPERANDS, KILN_PAGED_OPERANDS);
    kiln_value *query = kiln_input_of_rank(c, KILN_PAGED_QUERY, 3, 3);
    kiln_attrs attrs = {.paged_attention = {kiln_attention_scale(c, query),
                                            kiln_float_attribute(c, "softcap", 0),
                                            kiln_float_attribute(c, "cache_scale", 1),
                                            kiln_int_attribute(c, "window", 0)}};
    kiln_add_node(b, KILN_OP_PAGED_ATTENTION, &attrs, in, KILN_PAGED_OPERANDS, out);
    c->out[1].tensor = out[1];
    c->out[2].tensor = out[2];
    return out[0];
}

const kiln_operator kiln_native_operators[] = {
    {"kiln.PackedMatMul", lower_packed_matmul},
    {"kiln.PagedAttention", lower_paged_attention},
    {0},
};
