/* Quantised operators. A QLinear operator is its float namesake between dequantize and quantize,
 * which is the form that the passes turn into 8-bit kernels. */
#include "base/numbers.h"
#include "graph/packed_weights.h"
#include "lower/operators/operators.h"
#include "lower/operators/packed.h"

static kiln_value *repeated(kiln_builder *b, kiln_value *parameter, const kiln_value *x, int axis,
                            int64_t block) {
    kiln_value *index = kiln_iota(b, KILN_INT64, size_of(x, axis));
    return kiln_gather(b, parameter, divide_k(b, index, (double)block), axis);
}

static bool is_single(kiln_builder *b, const kiln_value *x) {
    return kiln_dim_is(kiln_element_count(b, x), 1);
}

/* A scale or zero point, shaped to broadcast against `x`: for all of it, an axis, or blocks. */
static kiln_value *spread(kiln_call *c, kiln_value *parameter, const kiln_value *x, int64_t axis) {
    kiln_builder *b = c->b;
    if (is_single(b, parameter)) return as_scalar(b, parameter);
    int along = kiln_checked_axis(c, axis, x->shape.rank);
    if (kiln_int_attribute(c, "block_size", 0))
        return repeated(b, parameter, x, along, kiln_count_attribute(c, "block_size", 0));
    return parameter->shape.rank == 1 ? kiln_along(b, parameter, along, x->shape.rank) : parameter;
}

static kiln_value *scale_of(kiln_call *c, size_t index, const kiln_value *x, int64_t axis) {
    return spread(c, kiln_cast(c->b, kiln_input(c, index), KILN_FLOAT32), x, axis);
}

static kiln_value *zero_of(kiln_call *c, size_t index, const kiln_value *x, int64_t axis,
                           kiln_dtype dtype) {
    kiln_value *zero = kiln_optional_input(c, index);
    return zero ? spread(c, zero, x, axis) : kiln_scalar(c->b, dtype, 0);
}

/* The input at `index`, with the scale and zero point that follow it. */
static kiln_value *dequantized(kiln_call *c, size_t index, int64_t axis, kiln_dtype dtype) {
    kiln_value *q = kiln_input(c, index), *scale = scale_of(c, index + 1, q, axis);
    return kiln_dequantize(c->b, q, scale, zero_of(c, index + 2, q, axis, q->dtype), dtype);
}

/* By the scale at `index` and the zero point after it. */
static kiln_value *quantized(kiln_call *c, kiln_value *x, size_t index, int64_t axis,
                             kiln_dtype dtype) {
    kiln_value *scale = scale_of(c, index, x, axis);
    return kiln_quantize(c->b, x, scale, zero_of(c, index + 1, x, axis, dtype));
}

static kiln_value *lower_quantize(kiln_call *c) {
    kiln_value *x = kiln_input(c, 0);
    if (!kiln_dtype_is_float(x->dtype)) x = widened(c->b, x);
    kiln_value *q = quantized(c, x, 1, kiln_int_attribute(c, "axis", 1),
                              kiln_dtype_attribute(c, "output_dtype", KILN_UINT8));
    if (kiln_dtype_is_float(q->dtype) && !kiln_int_attribute(c, "saturate", 1))
        kiln_unsupported(c, "quantising to an 8-bit float must saturate");
    return q;
}

/* Where it can be, a block is an axis of its own, so that no scale is held more than once. */
kiln_value *kiln_dequantize_blocks(kiln_call *c, kiln_value *q, kiln_value *scale, kiln_value *zero,
                                   int axis, int64_t block, kiln_dtype dtype) {
    kiln_builder *b = c->b;
    kiln_dim size = size_of(q, axis);
    int rank = q->shape.rank;
    bool splits = rank < KILN_MAX_RANK && kiln_dim_is_constant(size) && !kiln_dim_is(size, 0);
    kiln_value *by[] = {kiln_cast(b, scale, KILN_FLOAT32), zero};
    if (!zero) by[1] = kiln_scalar(b, q->dtype, 0);
    for (int i = 0; i < 2; i++) {
        if (is_single(b, by[i]))
            by[i] = as_scalar(b, by[i]);
        else if (by[i]->shape.rank != rank)
            kiln_invalid(c, "scales and zero points by block must have %d axes", rank);
        else
            by[i] =
                splits ? kiln_unsqueeze(b, by[i], axis + 1) : repeated(b, by[i], q, axis, block);
    }
    if (!splits) return kiln_dequantize(b, q, by[0], by[1], dtype);
    block = kiln_min(block, kiln_dim_usual(size));
    kiln_dim blocks = kiln_dim_ceil_div(size, block), start = kiln_size(b, 0);
    q = kiln_pad_axis(b, q, axis, start, kiln_dim_times(blocks, block), 0);
    kiln_shape split = {rank + 1};
    for (int i = 0; i <= rank; i++) split.dim[i] = size_of(q, i - (i > axis));
    split.dim[axis] = blocks;
    split.dim[axis + 1] = kiln_size(b, block);
    kiln_value *x = kiln_dequantize(b, kiln_reshape(b, q, &split), by[0], by[1], dtype);
    return kiln_slice(b, kiln_reshape(b, x, &q->shape), axis, start, size, 1);
}

static kiln_value *lower_dequantize(kiln_call *c) {
    kiln_value *q = kiln_input(c, 0), *scale = kiln_input(c, 1);
    kiln_dtype dtype = kiln_dtype_attribute(c, "output_dtype", scale->dtype);
    int64_t axis = kiln_int_attribute(c, "axis", 1);
    if (!kiln_int_attribute(c, "block_size", 0) || is_single(c->b, scale))
        return dequantized(c, 0, axis, dtype);
    return kiln_dequantize_blocks(c, q, scale, kiln_optional_input(c, 2),
                                  kiln_checked_axis(c, axis, q->shape.rank),
                                  kiln_count_attribute(c, "block_size", 0), dtype);
}

/* Fills the quantised tensor, its scale and its zero point. */
static void quantize_to_fit(kiln_builder *b, kiln_value *x, kiln_lowered *out) {
    kiln_value *all = flatten(b, kiln_cast(b, x, KILN_FLOAT32));
    kiln_value *low = minimum_k(b, as_scalar(b, kiln_reduce(b, KILN_COMBINE_MIN, all, 1)), 0);
    kiln_value *high = maximum_k(b, as_scalar(b, kiln_reduce(b, KILN_COMBINE_MAX, all, 1)), 0);
    kiln_value *any = less(b, low, high);
    kiln_value *scale = out[1].tensor = select_k(b, any, divide_k(b, sub(b, high, low), 255), 1);
    kiln_value *zero = kiln_unary(b, KILN_ROUND, kiln_unary(b, KILN_NEG, divide(b, low, scale)));
    out[2].tensor = kiln_cast(b, zero, KILN_UINT8);
    out[0].tensor = kiln_quantize(b, x, scale, out[2].tensor);
}

static kiln_value *lower_dynamic_quantize(kiln_call *c) {
    quantize_to_fit(c->b, kiln_input(c, 0), c->out);
    return NULL;
}

/* An integer bias counts in units of the two operands' scales, which are inputs 1 and 4. */
static kiln_value *dequantized_bias(kiln_call *c, size_t index) {
    kiln_builder *b = c->b;
    kiln_value *bias = kiln_optional_input(c, index);
    if (!bias) return NULL;
    kiln_value *unit = kiln_cast(b, mul(b, kiln_input(c, 1), kiln_input(c, 4)), KILN_FLOAT32);
    return mul(b, kiln_cast(b, bias, KILN_FLOAT32), unit);
}

static kiln_value *lower_qlinear_conv(kiln_call *c) {
    kiln_value *x = dequantized(c, 0, 1, KILN_FLOAT32), *w = dequantized(c, 3, 0, KILN_FLOAT32);
    return quantized(c, kiln_convolve(c, x, w, dequantized_bias(c, 8)), 6, 1,
                     kiln_input(c, 0)->dtype);
}

static kiln_value *lower_qlinear_matmul(kiln_call *c) {
    kiln_value *x = dequantized(c, 0, -2, KILN_FLOAT32), *y = dequantized(c, 3, -1, KILN_FLOAT32);
    return quantized(c, kiln_matmul(c->b, x, y), 6, -2, kiln_input(c, 0)->dtype);
}

static kiln_value *lower_qgemm(kiln_call *c) {
    kiln_value *x = dequantized(c, 0, 0, KILN_FLOAT32),
               *y = dequantized(c, 3, !kiln_int_attribute(c, "transB", 0), KILN_FLOAT32);
    kiln_value *bias = dequantized_bias(c, 6);
    y = kiln_gemm(c, x, y, bias ? scale_k(c->b, bias, kiln_float_attribute(c, "alpha", 1)) : NULL);
    return kiln_optional_input(c, 7) ? quantized(c, y, 7, 0, kiln_input(c, 0)->dtype) : y;
}

static kiln_value *lower_qlinear_binary(kiln_call *c) {
    kiln_value *x = dequantized(c, 0, 0, KILN_FLOAT32), *y = dequantized(c, 3, 0, KILN_FLOAT32);
    return quantized(c, kiln_binary(c->b, c->variant, x, y), 6, 0, kiln_input(c, 0)->dtype);
}

enum { SIGMOID, LEAKY_RELU, SOFTMAX, MEAN, AVERAGE_POOL, GLOBAL_AVERAGE_POOL };

static kiln_value *float_unary(kiln_call *c, kiln_value *x) {
    kiln_builder *b = c->b;
    kiln_floats alpha = kiln_floats_attribute(c, "alpha");
    switch (c->variant) {
    case SIGMOID: return kiln_unary(b, KILN_SIGMOID, x);
    case LEAKY_RELU:
        return kiln_activate(b, kiln_activation_named(c, "LeakyRelu", &alpha, &alpha), x);
    case SOFTMAX: {
        int axis = kiln_axis_attribute(c, -1, x->shape.rank);
        if (kiln_int_attribute(c, "opset", 13) >= 13) return kiln_softmax(b, x, axis, false);
        kiln_value *rows = kiln_reshape(
            b, x, SHAPE(size_between(b, x, 0, axis), size_between(b, x, axis, x->shape.rank)));
        return kiln_reshape(b, kiln_softmax(b, rows, 1, false), &x->shape);
    }
    case MEAN: return kiln_delegate(c, "ReduceMean", OPERANDS(x), NO_ATTRIBUTES);
    case AVERAGE_POOL: return kiln_average_pool(c, x);
    default:
        return kiln_reduce(b, KILN_COMBINE_MEAN, x,
                           axes_between(2, kiln_input_of_rank(c, 0, 3, KILN_MAX_RANK)->shape.rank));
    }
}

static kiln_value *lower_qlinear_unary(kiln_call *c) {
    if (kiln_int_attribute(c, "channels_last", 0))
        return kiln_with_channels_first(
            c, kiln_qualified_type(c->arena, c->layer->domain, c->layer->type),
            kiln_inputs_with(c, kiln_input(c, 0)));
    return quantized(c, float_unary(c, dequantized(c, 0, 0, KILN_FLOAT32)), 3, 0,
                     kiln_input(c, 0)->dtype);
}

static kiln_value *lower_qlinear_concat(kiln_call *c) {
    kiln_values parts = {0};
    int axis = kiln_axis_attribute(c, 0, kiln_input(c, 2)->shape.rank);
    for (size_t i = 2; i < c->in_count; i += 3)
        KILN_PUSH(c->arena, &parts, dequantized(c, i, 0, KILN_FLOAT32));
    return quantized(c, kiln_concat(c->b, parts.items, parts.count, axis), 0, 0,
                     kiln_input(c, 2)->dtype);
}

static kiln_value *lower_qlinear_where(kiln_call *c) {
    kiln_value *x = dequantized(c, 1, 0, KILN_FLOAT32), *y = dequantized(c, 4, 0, KILN_FLOAT32);
    return quantized(c, kiln_select(c->b, kiln_input(c, 0), x, y), 7, 0, kiln_input(c, 1)->dtype);
}

/* EmbedLayerNormalization's inputs, then a scale for each of its five weights, then their zeros. */
static kiln_value *lower_quantized_embedding(kiln_call *c) {
    enum { FIRST_WEIGHT = 2, WEIGHTS = 5, COUNT = 8 };
    kiln_value *in[COUNT];
    for (size_t i = 0; i < COUNT; i++) in[i] = kiln_optional_input(c, i);
    for (size_t i = 0; i < WEIGHTS; i++) {
        kiln_value *q = in[FIRST_WEIGHT + i];
        if (!q) continue;
        kiln_value *scale = scale_of(c, COUNT + i, q, 0);
        in[FIRST_WEIGHT + i] = kiln_dequantize(
            c->b, q, scale, zero_of(c, COUNT + WEIGHTS + i, q, 0, q->dtype), KILN_FLOAT32);
    }
    return kiln_delegate_whole(c, "com.microsoft.EmbedLayerNormalization",
                               (kiln_operand_list){COUNT, in}, NO_ATTRIBUTES);
}

static kiln_value *lower_gemm_float8(kiln_call *c) {
    enum { BIAS = 2, SCALES, RESULT_SCALE = 5 };
    kiln_builder *b = c->b;
    kiln_value *operands[2], *bias = kiln_optional_input(c, BIAS);
    for (size_t i = 0; i < 2; i++) {
        kiln_value *x = kiln_input(c, i),
                   *scale = kiln_scalar_input(c, SCALES + i, KILN_FLOAT32, 1);
        operands[i] = kiln_dtype_size(x->dtype) > 1
                          ? mul(b, kiln_cast(b, x, KILN_FLOAT32), scale)
                          : kiln_dequantize(b, x, scale, kiln_scalar(b, x->dtype, 0), KILN_FLOAT32);
    }
    bias = bias && kiln_has_attribute(c, "beta") ? kiln_cast(b, bias, KILN_FLOAT32) : NULL;
    kiln_value *y = kiln_gemm(c, operands[0], operands[1], bias);
    int activation = kiln_choice_attribute(c, "activation", "NONE|RELU|GELU");
    if (activation) y = kiln_unary(b, activation == 1 ? KILN_RELU : KILN_GELU_TANH, y);
    y = mul(b, y, kiln_scalar_input(c, RESULT_SCALE, KILN_FLOAT32, 1));
    return kiln_cast(b, y, kiln_dtype_attribute(c, "dtype", KILN_FLOAT32));
}

static kiln_value *lower_matmul_int16(kiln_call *c) {
    kiln_builder *b = c->b;
    bool is_unsigned =
        kiln_input(c, 0)->dtype == KILN_UINT16 && kiln_input(c, 1)->dtype == KILN_UINT16;
    kiln_dtype dtype = is_unsigned ? KILN_UINT32 : KILN_INT32;
    kiln_value *x = kiln_cast(b, kiln_input(c, 0), dtype);
    return kiln_matmul(b, x, kiln_cast(b, kiln_input(c, 1), dtype));
}

static kiln_value *as_signed(kiln_builder *b, kiln_value *x) {
    return x->dtype == KILN_UINT8 ? kiln_cast(b, kiln_binary_scalar(b, KILN_XOR, x, 128), KILN_INT8)
                                  : x;
}

/* (x - x0)(y - y0) = xy - x0 sum(y) - (sum(x) - k x0) y0, so the product itself stays in 8 bits. */
static kiln_value *integer_product(kiln_builder *b, kiln_value *x, kiln_value *x_zero,
                                   kiln_value *y, kiln_value *y_zero) {
    bool x_is_vector = x->shape.rank == 1, y_is_vector = y->shape.rank == 1;
    x = as_signed(b, x_is_vector ? kiln_unsqueeze(b, x, 0) : x);
    y = as_signed(b, y_is_vector ? kiln_unsqueeze(b, y, 1) : y);
    x_zero = kiln_cast(b, as_signed(b, x_zero), KILN_INT32);
    y_zero = kiln_cast(b, as_signed(b, y_zero), KILN_INT32);
    kiln_value *product = kiln_matmul(b, x, y);
    kiln_value *columns =
        kiln_reduce(b, KILN_COMBINE_SUM, kiln_cast(b, y, KILN_INT32), 1U << (y->shape.rank - 2));
    product = sub(b, product, mul(b, x_zero, columns));
    double uniform;
    if (!kiln_value_is_uniform(y_zero, &uniform) || uniform != 0) {
        kiln_value *rows = kiln_reduce(b, KILN_COMBINE_SUM, kiln_cast(b, x, KILN_INT32),
                                       1U << (x->shape.rank - 1));
        rows = sub(b, rows, kiln_with_size(b, KILN_MUL, x_zero, size_of(x, -1)));
        product = sub(b, product, mul(b, rows, y_zero));
    }
    int last = product->shape.rank - 1;
    return kiln_drop_axes(b, product,
                          (uint32_t)x_is_vector << (last - 1) | (uint32_t)y_is_vector << last);
}

/* The sum of the inputs under each filter's window, as a convolution with ones for each group. */
static kiln_value *window_sums(kiln_builder *b, kiln_value *x, const kiln_value *w,
                               const kiln_conv_attrs *attrs) {
    kiln_shape shape = w->shape;
    shape.dim[0] = kiln_size(b, attrs->groups);
    kiln_value *sums = kiln_conv(b, x, filled(b, KILN_INT8, &shape, 1), attrs);
    if (attrs->groups == 1) return sums;
    kiln_value *group = kiln_with_size(b, KILN_DIV, kiln_iota(b, KILN_INT64, size_of(w, 0)),
                                       kiln_dim_floor_div(size_of(w, 0), attrs->groups));
    return kiln_gather(b, sums, group, 1);
}

/* As integer_product, once the input is padded with its zero point. */
static kiln_value *lower_conv_integer(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 3, 5);
    int rank = x->shape.rank;
    kiln_value *w = kiln_input_of_rank(c, 1, rank, rank);
    kiln_value *x_zero = as_signed(b, kiln_scalar_input(c, 2, x->dtype, 0));
    kiln_value *w_zero = kiln_cast(b, as_signed(b, zero_of(c, 3, w, 0, w->dtype)), KILN_INT32);
    kiln_assume_not_empty(c, size_of(x, 0));
    kiln_padded_window padded = kiln_window_of(c, x->shape.dim + 2, kiln_kernel_of(c, w));
    kiln_conv_attrs attrs = {padded.window, kiln_count_attribute(c, "group", 1)};
    kiln_dim zero = kiln_size(b, 0), before[KILN_MAX_RANK] = {zero, zero},
             after[KILN_MAX_RANK] = {zero, zero};
    for (int i = 0; i < rank - 2; i++) {
        before[2 + i] = padded.window.pad[i];
        after[2 + i] = padded.pad_after[i];
        attrs.window.pad[i] = zero;
    }
    x = kiln_pad(b, as_signed(b, x), before, after, x_zero);
    w = as_signed(b, w);
    x_zero = kiln_cast(b, x_zero, KILN_INT32);
    kiln_value *y = kiln_conv(b, x, w, &attrs);
    kiln_value *filters = kiln_reduce(
        b, KILN_COMBINE_SUM, sub(b, kiln_cast(b, w, KILN_INT32), w_zero), axes_between(1, rank));
    y = sub(b, y, mul(b, x_zero, kiln_along(b, filters, 1, rank)));
    double uniform;
    if (kiln_value_is_uniform(w_zero, &uniform) && uniform == 0) return y;
    w_zero = kiln_along(b, w_zero, 1, rank);
    return sub(b, y, mul(b, window_sums(b, x, w, &attrs), w_zero));
}

static kiln_value *matmul_integer(kiln_call *c, size_t zeros) {
    kiln_value *x = kiln_input_of_rank(c, 0, 1, KILN_MAX_RANK),
               *y = kiln_input_of_rank(c, 1, 1, KILN_MAX_RANK);
    kiln_value *x_zero = zero_of(c, zeros, x, -2, x->dtype);
    return integer_product(c->b, x, x_zero, y, zero_of(c, zeros + 1, y, -1, y->dtype));
}

static kiln_value *lower_matmul_integer(kiln_call *c) { return matmul_integer(c, 2); }

static kiln_value *scaled_product(kiln_call *c, kiln_value *product, kiln_value *unit,
                                  size_t bias) {
    kiln_value *y = mul(c->b, kiln_cast(c->b, product, unit->dtype), unit);
    return kiln_optional_input(c, bias) ? add(c->b, y, kiln_input(c, bias)) : y;
}

static kiln_value *lower_matmul_integer_to_float(kiln_call *c) {
    kiln_value *product = matmul_integer(c, 4);
    return scaled_product(c, product, mul(c->b, kiln_input(c, 2), kiln_input(c, 3)), 6);
}

static kiln_value *lower_dynamic_quantize_matmul(kiln_call *c) {
    kiln_lowered x[3];
    quantize_to_fit(c->b, kiln_input_of_rank(c, 0, 1, KILN_MAX_RANK), x);
    kiln_value *y = kiln_input_of_rank(c, 1, 1, KILN_MAX_RANK);
    kiln_value *product =
        integer_product(c->b, x[0].tensor, x[2].tensor, y, zero_of(c, 3, y, -1, y->dtype));
    return scaled_product(c, product, mul(c->b, x[1].tensor, kiln_input(c, 2)), 4);
}

/* bitsandbytes' weights: codes of 4 bits, the first in a byte's high half, in blocks that each have
 * a scale. They are expanded to floats. */
static kiln_value *lower_matmul_bnb4(kiln_call *c) {
    static const float levels[2][16] = {
        {0, 1.F / 192, 2.F / 3, 1, 1.F / 3, .5F, 1.F / 6, .25F, 0, -1.F / 192, -2.F / 3, -1,
         -1.F / 3, -.5F, -1.F / 6, -.25F},
        {-1, -.69619280F, -.52507305F, -.39491749F, -.28444138F, -.18477343F, -.09105004F, 0,
         .07958030F, .16093020F, .24611230F, .33791524F, .44070983F, .56261700F, .72295684F, 1}};
    kiln_builder *b = c->b;
    int64_t type = kiln_int_attribute(c, "quant_type", 1),
            block = kiln_count_attribute(c, "block_size", 0);
    if (type != 0 && type != 1) kiln_invalid(c, "quant_type must be 0 for FP4 or 1 for NF4");
    if (!kiln_int_attribute(c, "transB", 1)) kiln_unsupported(c, "only training has transB of 0");
    kiln_dim n = kiln_size(b, kiln_count_attribute(c, "N", 0)),
             k = kiln_size(b, kiln_count_attribute(c, "K", 0));
    kiln_value *x = kiln_input(c, 0), *scales = kiln_along(b, kiln_input(c, 2), 0, 2);
    kiln_value *codes =
        kiln_unpack_fields(b, kiln_along(b, kiln_input(c, 1), 0, 2), kiln_size(b, 2), 4);
    codes = kiln_cast(b, flatten(b, kiln_reverse(b, codes, 1)), KILN_INT32);
    kiln_dim blocks = kiln_dim_ceil_div(kiln_dim_mul(n, k), block);
    codes = kiln_pad_axis(b, codes, 0, kiln_size(b, 0), kiln_dim_times(blocks, block), 0);
    kiln_value *w = kiln_cast(b, kiln_list(b, KILN_FLOAT32, levels[type], 16), scales->dtype);
    w = mul(b, kiln_gather(b, w, kiln_reshape(b, codes, SHAPE(blocks, kiln_size(b, block))), 0),
            scales);
    w = kiln_reshape(b, kiln_slice(b, flatten(b, w), 0, kiln_size(b, 0), kiln_dim_mul(n, k), 1),
                     SHAPE(n, k));
    return kiln_matmul(b, x, kiln_swap_axes(b, w, 0, 1));
}

const kiln_operator kiln_quantization_operators[] = {
    {"ConvInteger", lower_conv_integer},
    {"DequantizeLinear", lower_dequantize},
    {"DynamicQuantizeLinear", lower_dynamic_quantize},
    {"MatMulInteger", lower_matmul_integer},
    {"QLinearConv", lower_qlinear_conv},
    {"QLinearMatMul", lower_qlinear_matmul},
    {"QuantizeLinear", lower_quantize},
    {"com.microsoft.DequantizeLinear", lower_dequantize},
    {"com.microsoft.DynamicQuantizeMatMul", lower_dynamic_quantize_matmul},
    {"com.microsoft.GatherBlockQuantized", kiln_lower_gather_block_quantized},
    {"com.microsoft.GemmFloat8", lower_gemm_float8},
    {"com.microsoft.MatMulBnb4", lower_matmul_bnb4},
    {"com.microsoft.MatMulInteger16", lower_matmul_int16},
    {"com.microsoft.MatMulIntegerToFloat", lower_matmul_integer_to_float},
    {"com.microsoft.MatMulNBits", kiln_lower_matmul_n_bits},
    {"com.microsoft.QEmbedLayerNormalization", lower_quantized_embedding},
    {"com.microsoft.QGemm", lower_qgemm},
    {"com.microsoft.QLinearAdd", lower_qlinear_binary, KILN_ADD},
    {"com.microsoft.QLinearAveragePool", lower_qlinear_unary, AVERAGE_POOL},
    {"com.microsoft.QLinearConcat", lower_qlinear_concat},
    {"com.microsoft.QLinearGlobalAveragePool", lower_qlinear_unary, GLOBAL_AVERAGE_POOL},
    {"com.microsoft.QLinearLeakyRelu", lower_qlinear_unary, LEAKY_RELU},
    {"com.microsoft.QLinearMul", lower_qlinear_binary, KILN_MUL},
    {"com.microsoft.QLinearReduceMean", lower_qlinear_unary, MEAN},
    {"com.microsoft.QLinearSigmoid", lower_qlinear_unary, SIGMOID},
    {"com.microsoft.QLinearSoftmax", lower_qlinear_unary, SOFTMAX},
    {"com.microsoft.QLinearWhere", lower_qlinear_where},
    {"com.microsoft.QuantizeLinear", lower_quantize},
    {0},
};
