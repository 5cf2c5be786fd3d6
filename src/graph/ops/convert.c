/* Cast, bitcast, quantize and dequantize. */
#include "graph/ops/elements.h"

#include <math.h>
#include <string.h>

static void infer_cast(kiln_builder *b, kiln_node *node, kiln_type *out) {
    (void)b;
    out->dtype = node->attrs.cast.dtype;
}

static void evaluate_cast(const kiln_evaluation *e) {
    kiln_convert(e->out->dtype, e->out->data, e->in->dtype, e->in->data, kiln_tensor_count(e->out));
}

const kiln_primitive kiln_primitive_cast = {
    1,
    1,
    1,
    KILN_FIELDS(KILN_FIELD("dtype", cast.dtype, DTYPE, SINGLE)),
    infer_cast,
    evaluate_cast,
    kiln_identity_if_same_type};

static void infer_bitcast(kiln_builder *b, kiln_node *node, kiln_type *out) {
    kiln_dtype from = out->dtype, to = out->dtype = node->attrs.bitcast.dtype;
    kiln_dtype integer = kiln_dtype_is_float(to) ? from : to;
    KILN_DEMAND(b,
                kiln_dtype_is_float(from) != kiln_dtype_is_float(to) &&
                    kiln_dtype_size(from) == kiln_dtype_size(to) &&
                    kiln_dtype_highest(integer) >= INT8_MAX,
                "a bitcast is between a float and an integer of its width");
}

static void evaluate_bitcast(const kiln_evaluation *e) {
    size_t count = (size_t)kiln_tensor_count(e->out);
    memcpy(e->out->data, e->in->data, count * kiln_dtype_size(e->out->dtype));
}

const kiln_primitive kiln_primitive_bitcast = {
    1,
    1,
    1,
    KILN_FIELDS(KILN_FIELD("dtype", bitcast.dtype, DTYPE, SINGLE)),
    infer_bitcast,
    evaluate_bitcast};

static kiln_shape align_scale_and_zero(kiln_builder *b, kiln_node *node) {
    kiln_dtype quantized = node->in[2]->dtype;
    kiln_demand_dtype(b, node->in[1], KILN_FLOAT32, "the scale");
    KILN_DEMAND(b,
                quantized != KILN_BOOL &&
                    kiln_dtype_size(quantized) <= (kiln_dtype_is_float(quantized) ? 1U : 4U),
                "%s is not a quantised type", kiln_dtype_name(quantized));
    return kiln_align_operands(b, node);
}

static void infer_quantize(kiln_builder *b, kiln_node *node, kiln_type *out) {
    kiln_demand_float(b, node->in[0], "quantize");
    out->dtype = node->in[2]->dtype;
    out->shape = align_scale_and_zero(b, node);
}

static void quantize(const kiln_evaluation *e, kiln_number *const *in, kiln_number *out,
                     int count) {
    kiln_dtype dtype = e->out->dtype;
    bool real = kiln_dtype_is_float(dtype);
    double lowest = kiln_dtype_lowest(dtype), highest = kiln_dtype_highest(dtype);
    for (int i = 0; i < count; i++) {
        float ratio = (float)in[0][i].real / (float)in[1][i].real;
        if (real) {
            out[i].real = ratio + in[2][i].real;
            continue;
        }
        double level = rintf(ratio) + (double)in[2][i].whole;
        level = level < lowest ? lowest : level > highest ? highest : level;
        out[i].whole = isnan(level) ? 0 : (int64_t)level;
    }
}

static void evaluate_quantize(const kiln_evaluation *e) { kiln_evaluate_pointwise(e, quantize); }

const kiln_primitive kiln_primitive_quantize = {
    3,
    3,
    1,
    KILN_FIELDS(KILN_FIELD("optional", quantize.optional, BOOL, SINGLE)),
    infer_quantize,
    evaluate_quantize};

static void infer_dequantize(kiln_builder *b, kiln_node *node, kiln_type *out) {
    kiln_demand_dtype(b, node->in[2], node->in[0]->dtype, "the zero point");
    out->dtype = node->attrs.dequantize.dtype;
    KILN_DEMAND(b, kiln_dtype_is_float(out->dtype), "dequantize cannot give %s",
                kiln_dtype_name(out->dtype));
    out->shape = align_scale_and_zero(b, node);
}

static void dequantize(const kiln_evaluation *e, kiln_number *const *in, kiln_number *out,
                       int count) {
    bool real = kiln_dtype_is_float(e->in->dtype);
    for (int i = 0; i < count; i++) {
        double level =
            real ? in[0][i].real - in[2][i].real : (double)(in[0][i].whole - in[2][i].whole);
        out[i].real = (float)level * (float)in[1][i].real;
    }
}

static void evaluate_dequantize(const kiln_evaluation *e) {
    kiln_evaluate_pointwise(e, dequantize);
}

const kiln_primitive kiln_primitive_dequantize = {
    3,
    3,
    1,
    KILN_FIELDS(KILN_FIELD("dtype", dequantize.dtype, DTYPE, SINGLE)),
    infer_dequantize,
    evaluate_dequantize};
