/* TensorRT's layers of arithmetic, reduction and conversion. */
#include "lower/tensorrt/domain.h"

static kiln_value *lower_activation(kiln_call *c) {
    static const char *const names[] = {"Relu", "Sigmoid",     "Tanh",       "LeakyRelu",
                                        "Elu",  "Selu",        "Softsign",   "ParametricSoftplus",
                                        "Clip", "HardSigmoid", "ScaledTanh", "ThresholdedRelu"};
    enum { GELU_ERF = KILN_COUNT(names), GELU_TANH };
    kiln_value *x = kiln_input(c, 0);
    int operation = kiln_trt_enum(c, "op", 0, GELU_TANH + 1);
    if (operation >= GELU_ERF)
        return kiln_unary(c->b, operation == GELU_ERF ? KILN_GELU : KILN_GELU_TANH, x);
    kiln_floats none = {0};
    kiln_activation activation = kiln_activation_named(c, names[operation], &none, &none);
    activation.alpha = kiln_float_attribute(c, "alpha", activation.alpha);
    activation.beta = kiln_float_attribute(c, "beta", activation.beta);
    return kiln_activate(c->b, activation, x);
}

static kiln_value *lower_parametric_relu(kiln_call *c) {
    kiln_value *x = kiln_input(c, 0), *slopes = kiln_cast(c->b, kiln_input(c, 1), x->dtype);
    return ONNX(c, "PRelu", (x, slopes), DEFAULTS);
}

static kiln_value *lower_element_wise(kiln_call *c) {
    static const char *const names[] = {"Add", "Mul", "Max", "Min", "Sub",   "Div",     "Pow",
                                        NULL,  "And", "Or",  "Xor", "Equal", "Greater", "Less"};
    kiln_builder *b = c->b;
    kiln_value *x[] = {kiln_input(c, 0), kiln_input(c, 1)};
    kiln_trt_agree(b, x, 2);
    const char *name = names[kiln_trt_enum(c, "op", 0, KILN_COUNT(names))];
    if (name) return ONNX(c, name, (x[0], x[1]), DEFAULTS);
    if (kiln_dtype_is_float(x[0]->dtype)) return kiln_unary(b, KILN_FLOOR, divide(b, x[0], x[1]));
    return divide(b, sub(b, x[0], modulo(b, x[0], x[1])), x[1]);
}

static kiln_value *lower_unary(kiln_call *c) {
    static const char *const names[] = {
        "Exp",   "Log",  "Sqrt", "Reciprocal", "Abs",   "Neg",   "Sin",   "Cos",   "Tan",
        "Sinh",  "Cosh", "Asin", "Acos",       "Atan",  "Asinh", "Acosh", "Atanh", "Ceil",
        "Floor", "Erf",  "Not",  "Sign",       "Round", "IsInf", "IsNaN"};
    return ONNX(c, names[kiln_trt_enum(c, "op", 0, KILN_COUNT(names))], (kiln_input(c, 0)),
                DEFAULTS);
}

static kiln_value *lower_select(kiln_call *c) {
    kiln_value *x[] = {kiln_input(c, 1), kiln_input(c, 2)};
    kiln_trt_agree(c->b, x, 2);
    return kiln_select(c->b, kiln_input(c, 0), x[0], x[1]);
}

/* The inputs are x, shift, scale and power. */
static kiln_value *lower_scale(kiln_call *c) {
    enum { UNIFORM, CHANNEL, ELEMENTWISE };
    static const struct {
        size_t input;
        kiln_binary_function function;
        double neutral;
    } steps[] = {{2, KILN_MUL, 1}, {1, KILN_ADD, 0}, {3, KILN_POW, 1}};
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input(c, 0);
    int rank = x->shape.rank, mode = kiln_trt_enum(c, "mode", UNIFORM, ELEMENTWISE + 1);
    int first = mode == UNIFORM ? rank : kiln_trt_axis(c, "channel_axis", KILN_TRT_CHANNELS, rank);
    kiln_shape shape = {rank};
    for (int axis = 0; axis < rank; axis++)
        shape.dim[axis] = axis == first || (axis > first && mode == ELEMENTWISE) ? size_of(x, axis)
                                                                                 : kiln_size(b, 1);
    for (size_t i = 0; i < KILN_COUNT(steps); i++) {
        kiln_value *weights = kiln_trt_weights(c, steps[i].input, x);
        if (!weights) continue;
        kiln_dim count = kiln_element_count(b, weights);
        kiln_require_equal(b, count, kiln_shape_product(b->graph->dims, &shape, 0, rank),
                           "it must have as many weights as its mode needs");
        double number;
        if (kiln_value_is_uniform(weights, &number) && number == steps[i].neutral) continue;
        if (mode == CHANNEL) shape.dim[first] = count;
        x = kiln_binary(b, steps[i].function, x, kiln_reshape(b, weights, &shape));
    }
    return x;
}

static kiln_value *lower_matrix_multiply(kiln_call *c) {
    enum { NONE, TRANSPOSE, VECTOR };
    kiln_builder *b = c->b;
    kiln_value *x[2];
    int operations[] = {kiln_trt_enum(c, "op0", NONE, VECTOR + 1),
                        kiln_trt_enum(c, "op1", NONE, VECTOR + 1)};
    for (int i = 0; i < 2; i++) {
        int lowest = kiln_trt_batch_axes(c) + (operations[i] == VECTOR ? 1 : 2);
        x[i] = kiln_input_of_rank(c, i, lowest, KILN_MAX_RANK);
        int last = x[i]->shape.rank - 1;
        if (operations[i] == TRANSPOSE) x[i] = kiln_swap_axes(b, x[i], last - 1, last);
        if (operations[i] == VECTOR) x[i] = kiln_unsqueeze(b, x[i], last + i);
    }
    kiln_trt_agree(b, x, 2);
    kiln_value *y = ONNX(c, "MatMul", (x[0], x[1]), DEFAULTS);
    uint32_t vectors = (operations[0] == VECTOR) | (operations[1] == VECTOR) << 1;
    return kiln_drop_axes(b, y, vectors << (y->shape.rank - 2));
}

static kiln_value *lower_einsum(kiln_call *c) {
    kiln_trt_demand_explicit_batch(c);
    kiln_value **x = KILN_NEW(c->arena, kiln_value *, c->in_count + 1);
    for (size_t i = 0; i == 0 || i < c->in_count; i++) x[i] = kiln_input(c, i);
    kiln_trt_agree(c->b, x, c->in_count);
    const char *equation = kiln_string_attribute(c, "equation", "");
    return kiln_trt_lower_as(c, "Einsum", (kiln_operand_list){c->in_count, x},
                             (kiln_attribute[]){STRING("equation", equation), {0}})
        ->tensor;
}

static kiln_value *lower_softmax(kiln_call *c) {
    kiln_value *x = kiln_input(c, 0);
    int axis = kiln_int_attribute(c, "axes", 0)
                   ? kiln_trt_one_axis(c, x->shape.rank)
                   : kiln_trt_axis(c, "axis", KILN_TRT_CHANNELS, x->shape.rank);
    return kiln_softmax(c->b, x, axis, false);
}

static kiln_value *lower_ragged_softmax(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_value *x = kiln_input_of_rank(c, 0, 2, KILN_MAX_RANK);
    int rank = x->shape.rank;
    kiln_value *bounds = kiln_cast(b, kiln_input_of_rank(c, 1, rank, rank), KILN_INT32);
    kiln_value *inside =
        less(b, kiln_iota_along(b, KILN_INT32, size_of(x, -1), rank - 1, rank), bounds);
    return select_k(b, inside, kiln_softmax(b, select_k(b, inside, x, -INFINITY), rank - 1, false),
                    0);
}

static kiln_value *lower_reduce(kiln_call *c) {
    static const char *const names[] = {"ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin",
                                        "ReduceMean"};
    kiln_value *x = kiln_input(c, 0);
    uint32_t mask = kiln_trt_axes(c, x->shape.rank);
    int64_t axes[KILN_MAX_RANK];
    size_t count = 0;
    for (int axis = 0; axis < x->shape.rank; axis++)
        if (mask >> axis & 1) axes[count++] = axis;
    return ONNX(c, names[kiln_trt_enum(c, "op", 0, KILN_COUNT(names))], (x),
                INTS("axes", count, axes), INT("keepdims", kiln_int_attribute(c, "keep_dims", 1)));
}

static kiln_value *lower_cumulative(kiln_call *c) {
    kiln_trt_demand_explicit_batch(c);
    kiln_trt_enum(c, "op", 0, 1);
    return ONNX(c, "CumSum", (kiln_input(c, 0), kiln_input(c, 1)),
                INT("exclusive", kiln_int_attribute(c, "exclusive", 0)),
                INT("reverse", kiln_int_attribute(c, "reverse", 0)));
}

static kiln_value *lower_normalization(kiln_call *c) {
    kiln_builder *b = c->b;
    kiln_trt_demand_explicit_batch(c);
    kiln_value *x = kiln_input(c, 0), *scale = kiln_cast(b, kiln_input(c, 1), x->dtype);
    kiln_value *bias = kiln_cast(b, kiln_input(c, 2), x->dtype);
    uint32_t axes = kiln_trt_axes(c, x->shape.rank);
    double epsilon = kiln_float_attribute(c, "epsilon", 1e-5F);
    int64_t groups = kiln_count_attribute(c, "num_groups", 1);
    if (groups == 1) return add(b, mul(b, kiln_norm(b, x, axes, epsilon, true), scale), bias);

    if (x->shape.rank < 3 || (axes | 2) != axes_between(1, x->shape.rank))
        kiln_invalid(c, "with groups, its axes must be all those after the channels");
    kiln_value *factors[] = {scale, bias};
    for (int i = 0; i < 2; i++) { /* one for each group, or for each channel */
        kiln_value *column = kiln_unsqueeze(b, flatten(b, factors[i]), 1);
        kiln_dim count = size_of(column, 0);
        factors[i] =
            flatten(b, kiln_broadcast(b, column, SHAPE(count, kiln_dim_div(size_of(x, 1), count))));
    }
    return ONNX(c, "GroupNormalization", (x, factors[0], factors[1]), INT("num_groups", groups),
                FLOAT("epsilon", epsilon));
}

/* A scale of the input's rank has a value for each block along the one axis where they differ. */
static kiln_value *lower_quantization(kiln_call *c) {
    kiln_builder *b = c->b;
    bool quantizes = c->variant;
    kiln_value *x = kiln_input(c, 0), *scale = kiln_input(c, 1), *zero = kiln_optional_input(c, 2);
    kiln_dtype dtype = kiln_dtype_attribute(c, "to_type", quantizes ? KILN_INT8 : KILN_FLOAT32);
    int64_t axis = 0, block = 0;
    if (kiln_dim_is(kiln_element_count(b, scale), 1)) {
        scale = as_scalar(b, scale);
    } else if (scale->shape.rank == 1 + kiln_trt_batch_axes(c)) {
        scale = flatten(b, scale);
        axis = kiln_trt_axis(c, "axis", 0, x->shape.rank);
    } else {
        kiln_input_of_rank(c, 1, x->shape.rank, x->shape.rank);
        while (axis + 1 < x->shape.rank && size_of(x, (int)axis) == size_of(scale, (int)axis))
            axis++;
        block = kiln_fixed_size(c, kiln_dim_div(size_of(x, (int)axis), size_of(scale, (int)axis)),
                                "the size of a block");
    }
    if (zero)
        zero = kiln_cast(b, kiln_reshape(b, zero, &scale->shape), quantizes ? dtype : x->dtype);
    return ONNX(c, quantizes ? "QuantizeLinear" : "DequantizeLinear", (x, scale, zero),
                INT("axis", axis), INT("block_size", block), INT("output_dtype", dtype));
}

static kiln_value *lower_cast(kiln_call *c) {
    kiln_value *x = kiln_input(c, 0);
    return kiln_cast(c->b, x, kiln_dtype_attribute(c, "to_type", x->dtype));
}

const kiln_operator kiln_trt_math_operators[] = {
    {"trt.Activation", lower_activation},
    {"trt.Cast", lower_cast},
    {"trt.Cumulative", lower_cumulative},
    {"trt.Dequantize", lower_quantization, false},
    {"trt.Einsum", lower_einsum},
    {"trt.ElementWise", lower_element_wise},
    {"trt.Identity", lower_cast},
    {"trt.MatrixMultiply", lower_matrix_multiply},
    {"trt.Normalization", lower_normalization},
    {"trt.ParametricReLU", lower_parametric_relu},
    {"trt.Quantize", lower_quantization, true},
    {"trt.RaggedSoftmax", lower_ragged_softmax},
    {"trt.Reduce", lower_reduce},
    {"trt.Scale", lower_scale},
    {"trt.Select", lower_select},
    {"trt.Softmax", lower_softmax},
    {"trt.Unary", lower_unary},
    {0},
};
