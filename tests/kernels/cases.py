"""Small graphs of odd sizes. Each takes a graph and `x(name, *sizes)`, which makes an input whose
negative sizes are open in the dynamic tests, and returns its outputs."""

import numpy as np

from graphs import random

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def weights(*shape):
    return random(*shape) / np.float32(np.sqrt(np.prod(shape[1:])))


def ints(*values):
    return np.array(values, np.int64)


@case
def conv_with_residual(g, x):
    image = x("x", -2, 24, -9, -11)
    y = g.Conv(image, weights(24, 24, 3, 3), random(24), pads=[1, 1, 1, 1])
    return [g.Relu(g.Add(y, image))]


@case
def conv_strided_and_dilated(g, x):
    y = g.Conv(x("x", -1, 13, -15, 10), weights(21, 13, 3, 2), strides=[2, 1], dilations=[1, 2])
    return [g.Mul(y, g.Sigmoid(y))]


@case
def conv_stem_and_pool(g, x):
    y = g.Conv(x("x", -2, 3, -21, -19), weights(20, 3, 5, 5), pads=[2] * 4, strides=[2, 2])
    return [g.MaxPool(g.Relu(y), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)]


@case
def conv_depthwise_and_grouped(g, x):
    y = g.Conv(x("x", -2, 24, -7, 9), weights(24, 1, 3, 3), random(24), pads=[1] * 4, group=24)
    return [g.Conv(g.Relu(y), weights(18, 8, 3, 3), group=3, strides=[2, 2])]


@case
def conv_transposed(g, x):
    return [g.ConvTranspose(x("x", -1, 10, 5, -7), weights(10, 6, 3, 3), strides=[2, 2])]


@case
def conv_in_one_and_three_axes(g, x):
    line = g.Conv(x("line", -2, 9, -33), weights(7, 9, 5), strides=[3])
    return [line, g.Conv(x("cube", 1, 5, 4, -6, 5), weights(6, 5, 2, 3, 3), pads=[1] * 6)]


@case
def convs_into_a_concat(g, x):
    y = g.Conv(x("x", -2, 16, -5, 7), weights(32, 16, 1, 1))
    first, second = g.Split(g.Relu(y), ints(16, 16), axis=1, outputs=2)
    third = g.Add(g.Conv(second, weights(16, 16, 3, 3), pads=[1] * 4), second)
    return [g.Conv(g.Concat(first, second, third, axis=1), weights(9, 48, 1, 1))]


@case
def squeeze_and_excite(g, x):
    image = g.Relu(g.Conv(x("x", -3, 8, -5, 7), weights(40, 8, 1, 1)))
    gate = g.Sigmoid(g.Conv(g.GlobalAveragePool(image), weights(40, 40, 1, 1)))
    return [g.Conv(g.Mul(image, gate), weights(11, 40, 1, 1))]


@case
def matmul_with_gelu(g, x):
    y = g.Add(g.MatMul(x("x", -3, -19, 72), weights(45, 72).T), random(45))
    return [g.Mul(g.Mul(y, 0.5), g.Add(g.Erf(g.Div(y, 2**0.5)), 1.0))]


@case
def matmul_of_one_row(g, x):
    return [g.Gemm(x("x", -1, 131), weights(37, 131), random(37), transB=1)]


@case
def matmul_of_activations(g, x):
    right = g.Transpose(x("b", 1, 3, -13, 17), perm=[0, 1, 3, 2])
    return [g.MatMul(x("a", -2, 3, -9, 17), right)]


@case
def matmul_of_aligned_activations(g, x):
    left, right = g.MatMul(x("a", -3, 2, -70, 8), weights(24, 8).T), g.Relu(x("b", -3, 1, -70, 40))
    return [g.MatMul(g.Transpose(g.Relu(left), perm=[0, 1, 3, 2]), right)]


@case
def matmul_by_itself_and_from_the_left(g, x):
    square = x("x", 11, 11)
    return [g.MatMul(square, square), g.MatMul(weights(5, 11), x("z", 11, -7))]


@case
def attention_with_a_mask(g, x):
    def heads(value, order):
        return g.Transpose(g.Reshape(value, ints(0, 0, 2, 32)), perm=order)

    q, k, v = g.Split(x("x", -2, -21, 192), ints(64, 64, 64), axis=2, outputs=3)
    scores = g.Mul(g.MatMul(heads(q, [0, 2, 1, 3]), heads(k, [0, 2, 3, 1])), 32**-0.5)
    scores = g.Softmax(g.Add(scores, x("mask", -2, 1, 1, -21)), axis=-1)
    y = g.Transpose(g.MatMul(scores, heads(v, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
    return [g.Reshape(y, ints(0, 0, 64))]


@case
def attention_with_a_computed_bias(g, x):
    q, k = x("q", -2, 2, -19, 16), x("k", -2, 2, -83, 16)
    bias = g.MatMul(g.Mul(q, 0.125), g.Transpose(x("places", 1, 1, -83, 16), perm=[0, 1, 3, 2]))
    scores = g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), 0.25)
    return [g.MatMul(g.Softmax(g.Add(scores, bias), axis=-1), k)]


@case
def norms(g, x):
    total = g.Add(x("x", -3, -5, 77), x("z", -3, -5, 77))
    image = g.InstanceNormalization(x("image", -2, 6, -7, 9), random(6), random(6))
    return [g.LayerNormalization(total, random(77), random(77)), total, image]


@case
def group_norm(g, x):
    """As PyTorch exports it, between layers that keep channels last."""
    image = g.MaxPool(x("x", -2, 20, -23, 19), kernel_shape=[1, 2], pads=[0, 0, 0, 1])
    grouped = g.InstanceNormalization(g.Reshape(image, ints(0, 4, -1)), random(4), random(4))
    y = g.Mul(g.Reshape(grouped, g.Shape(image)), random(20, 1, 1))
    return [g.MaxPool(g.Mul(y, g.Sigmoid(y)), kernel_shape=[2, 1])]


@case
def softmaxes(g, x):
    return [g.Softmax(x("x", -3, 16, -35), axis=1), g.LogSoftmax(x("z", 2, -1031), axis=-1)]


@case
def reductions(g, x):
    value = x("x", -3, 37, -21)
    return [
        g.ReduceSum(g.Abs(value), ints(0, 2)),
        g.Sqrt(g.ReduceMean(g.Mul(value, value), axes=[1])),
        g.ReduceMax(value, keepdims=0),
        g.ArgMax(value, axis=1),
    ]


@case
def pools(g, x):
    image = x("x", -2, 11, -9, 10)
    mean = g.AveragePool(image, kernel_shape=[3, 2], pads=[1, 0, 1, 1], strides=[2, 2])
    return [mean, g.MaxPool(image, kernel_shape=[2, 3], dilations=[2, 1], ceil_mode=1)]


@case
def pointwise_with_broadcasts(g, x):
    y = g.Add(g.Mul(x("x", -3, 5, -23), x("row", -23)), x("column", 5, 1))
    return [g.Where(g.Less(x("z", -3, 1, -23), 0.0), g.Tanh(y), g.Exp(g.Neg(g.Abs(y))))]


@case
def movement(g, x):
    value = x("x", -2, 6, -5, 9)
    backwards = g.Slice(value, ints(-1), ints(-100), ints(3), ints(-2))
    padded = g.Pad(backwards, ints(0, 1, 0, 2, 0, 0, 0, 1), 0.5)
    turned = g.Reshape(g.Transpose(value, perm=[0, 3, 1, 2]), ints(0, 18, -1))
    return [padded, turned, g.Concat(g.Neg(backwards), value, axis=3)]


@case
def resizes(g, x):
    image, scales = x("x", -1, 5, -4, 7), np.float32([1, 1, 2, 2])
    return [g.Resize(image, None, scales, mode=mode) for mode in ("nearest", "linear")]


@case
def gather_and_scatter(g, x):
    value, places = x("x", 9, -13), ints(7, 0, 3)
    rows = g.Gather(value, places)
    return [
        g.Gather(random(9, 21), g.ArgMax(value)),
        g.ScatterND(value, ints(1, 8, 2)[:, None], rows),
    ]


@case
def scans_and_sorts(g, x):
    value = x("x", -3, -67)
    return [g.CumSum(value, np.int64(1)), g.TopK(value, ints(5), outputs=2)[0]]


@case
def recurrent_cells(g, x):
    steps = x("x", -5, -3, 7)
    lstm = g.LSTM(steps, weights(44, 7)[None], weights(44, 11)[None], hidden_size=11)
    return [lstm, g.GRU(steps, weights(33, 7)[None], weights(33, 11)[None], hidden_size=11)]


@case
def wide_recurrent_cell(g, x):
    return [
        g.GRU(x("x", -3, -2, 7), weights(432, 7)[None], weights(432, 144)[None], hidden_size=144)
    ]


@case
def quantized_conv(g, x):
    def rounded(value, scale):
        return g.DequantizeLinear(g.QuantizeLinear(value, scale, np.int8(0)), scale, np.int8(0))

    filters = np.clip(random(19, 32, 3, 3) * 40, -127, 127).astype(np.int8)
    filters = g.DequantizeLinear(filters, 0.002, np.int8(0))
    return [g.Relu(g.Conv(rounded(x("x", -2, 32, -7, 6), 0.25), filters, pads=[1] * 4))]


def make(name, graph, dynamic):
    """The case's model, its inputs, and a range for each input that has an open size."""
    inputs, ranges = {}, {}

    def x(input_name, *sizes):
        usual = [abs(size) for size in sizes]
        # Values on a coarse grid are the same in every precision, and so are their comparisons.
        inputs[input_name] = np.round(random(*usual, seed=len(inputs)) * 4) / 4
        if dynamic and min(sizes) < 0:
            low = [size if size > 0 else max(-size - 2, 1) for size in sizes]
            ranges[input_name] = (low, usual, [size if size > 0 else 3 - size for size in sizes])
        return graph.input(input_name, [f"n{-s}" if dynamic and s < 0 else abs(s) for s in sizes])

    outputs = CASES[name](graph, x)
    return graph.model(**{f"y{i}": output for i, output in enumerate(outputs)}), inputs, ranges
