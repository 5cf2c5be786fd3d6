"""Small layers of odd sizes that between them reach every path of the CPU's kernels."""

import functools

import numpy as np
from cuda_cases import attention, batched, case, conv, linear
from onnx import TensorProto

from graphs import Graph, random

SETS = [
    "amx",
    "avx512-bf16",
    "avx512-vnni",
    "avx512",
    "avx2-vnni",
    "avx2",
    "neon-dot",
    "neon",
    "portable",
]
# These differ from another set only in their narrow products.
EXTENSIONS = {"amx", "avx512-bf16", "avx512-vnni", "avx2-vnni", "neon-dot"}
SAME = {"pads": [1, 1, 1, 1]}
FROM_THE_CORNER = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


def single(operator, shape, *constants, opset=20, **attributes):
    g = Graph(opset)
    return case(g, y=g.node(operator, g.input("x", shape), *constants, **attributes))


def after_conv(operator, shape, *constants, **attributes):
    """The operator on a channels-last tensor."""
    g = Graph(20)
    x = g.Conv(g.input("x", shape), random(shape[1], shape[1], 1, 1))
    return case(g, y=g.node(operator, x, *constants, **attributes))


def group_norm(groups, span):
    """On a channels-last tensor, whose channels have means of their own."""
    g, channels = Graph(21), groups * span
    x = g.Conv(g.input("x", [2, 5, 9, 7]), random(channels, 5, 1, 1), 3 * random(channels))
    y = g.GroupNormalization(x, random(channels), random(channels, seed=1), num_groups=groups)
    return case(g, y=g.Conv(g.Tanh(y), random(4, channels, 1, 1) / 9))


def bottleneck():
    """A value that a convolution, a sum, a pool and a concat all read."""
    g = Graph(20)
    x = g.Relu(g.Conv(g.input("x", [1, 32, 14, 11]), random(64, 32, 1, 1) / 6, strides=[2, 2]))
    y = g.Relu(g.Conv(x, random(13, 64, 1, 1) / 8, random(13)))
    y = g.Add(g.Conv(y, random(64, 13, 3, 3) / 11, **SAME), x)
    joined = g.Concat(x, y, g.MaxPool(x, kernel_shape=[3, 3], **SAME), axis=1)
    return case(g, y=g.Sigmoid(g.Conv(joined, random(21, 192, 1, 1) / 14)))


def perceptron():
    g = Graph(20)
    x = g.LayerNormalization(g.input("x", [3, 25, 160]), random(160), random(160, seed=1))
    y = g.Gelu(g.Add(g.MatMul(x, random(160, 75) / 13), random(75)))
    return case(g, y=g.Add(g.MatMul(y, random(75, 160) / 9), x))


def packed(bits, rows, level=0, top=256):
    """Neither the input nor the scales lose anything by being rounded."""
    g, rng = Graph(), np.random.default_rng(0)
    codes, scales = rng.integers(0, top, (21, 3, 4 * bits), np.uint8), rng.integers(1, 99, (21, 3))
    x = rng.integers(-127, 128, (rows, 96)).astype(np.float32)
    x[:, ::32] = 127
    sizes = {"K": 96, "N": 21, "bits": bits, "block_size": 32, "accuracy_level": level}
    operands = g.input("x", x.shape), codes, np.float32(scales / 1024)
    return g.model(y=g.MatMulNBits(*operands, domain="com.microsoft", **sizes)), {"x": x}


def open_sizes():
    g = Graph()
    x = g.Conv(g.input("x", ["n", 3, 7, "w"]), random(24, 3, 3, 3), strides=[2, 2], **SAME)
    x = g.Add(g.Conv(g.Relu(x), random(24, 24, 3, 3) / 16, **SAME), x)
    x = g.Conv(g.Tanh(x), random(24, 1, 3, 3), group=24, **SAME)
    rows = g.Reshape(x, [0, 24, -1])
    y = g.MatMul(rows, g.Transpose(rows, perm=[0, 2, 1]))
    return g.model(y=y), {"x": random(2, 3, 7, 26)}


def variable_filters():
    g = Graph()
    return case(g, y=g.Conv(g.input("x", [2, 6, 9, 8]), g.input("filters", [70, 3, 3, 2]), group=2))


def left_constant():
    g = Graph()
    return case(g, y=g.Relu(g.MatMul(random(83, 45), g.input("x", [3, 45, 2]))))


def two_outputs():
    g = Graph()
    y = g.Add(g.MatMul(g.input("x", [2, 61, 33]), random(33, 70)), g.input("row", [2, 1, 70]))
    return case(g, y=y, z=g.Transpose(g.Clip(y, -1.0, 2.0), perm=[0, 2, 1]), w=g.Sinh(g.Tanh(y)))


def movement():
    g = Graph(20)
    x = g.input("x", [2, 19, 21, 37])
    turned = g.Transpose(g.Exp(x), perm=[0, 3, 1, 2])
    padded = g.Pad(g.Abs(turned), [0, 2, -1, 1, 0, 1, 3, -2], 0.5)
    picked = g.Gather(g.Gather(padded, [[3, -1, 0], [7, 7, 2]], axis=3), [5, 1, 1, -4], axis=1)
    joined = g.Concat(g.Neg(x), g.Slice(x, [30], [3], [3], [-2]), axis=3)
    return case(
        g, picked=picked, joined=g.Reshape(g.Transpose(joined, perm=[2, 1, 0, 3]), [57, -1])
    )


def recurrent(cell, gates, batch, size, **attributes):
    g = Graph()
    x = g.input("x", [5, batch, 9])
    weights = [random(1, gates * size, 9) / 3, random(1, gates * size, size) / size**0.5]
    lengths = (np.arange(batch, dtype=np.int32) * 2 + 4) % 5 + 1
    rest = [random(1, 2 * gates * size), lengths, g.input("state", [1, batch, size])]
    if cell == "LSTM":
        rest += [g.input("memory", [1, batch, size]), random(1, 3 * size)]
    y, h = g.node(cell, x, *weights, *rest, hidden_size=size, outputs=2, **attributes)
    return case(g, y=y, h=h)


def quantised(dtype, shape, weights, operator, zero=0, **attributes):
    """Scales that are powers of two make the float arithmetic exact, and so the answer unique."""
    g = Graph(20)
    zero = np.array(zero, dtype)
    x = g.DequantizeLinear(g.QuantizeLinear(g.input("x", shape), 1 / 64, zero), 1 / 64, zero)
    numbers = np.clip(random(*weights) * 60, -128, 127).astype(np.int8)
    y = g.node(operator, x, g.DequantizeLinear(numbers, 1 / 512, np.int8(0)), **attributes)
    return case(g, y=g.DequantizeLinear(g.QuantizeLinear(y, 1 / 16, zero), 1 / 16, zero))


def quantised_block(dtype):
    g = Graph(20)

    def rounded(x, scale, zero):
        return g.DequantizeLinear(g.QuantizeLinear(x, scale, zero), scale, zero)

    def layer(x, seed):
        numbers = np.clip(random(40, 40, 1, 1, seed=seed) * 60, -128, 127).astype(np.int8)
        bias = np.round(random(40, seed=seed) * 64) / 64
        return g.Conv(x, g.DequantizeLinear(numbers, 1 / 512, np.int8(0)), bias)

    x = rounded(g.input("x", [1, 40, 7, 9]), 1 / 32, dtype(0))
    y = rounded(g.Relu(layer(x, 1)), 1 / 32, np.uint8(0))
    return case(g, y=rounded(g.Relu(g.Add(layer(y, 2), x)), 1 / 16, dtype(3)))


def quantised_pool(dtype):
    g, zero = Graph(20), np.zeros((), dtype)
    x = g.QuantizeLinear(g.input("x", [2, 21, 9, 19]), 1 / 64, zero)
    y = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], **SAME)
    return case(g, y=g.DequantizeLinear(y, 1 / 64, zero))


def indices():
    g = Graph(20)
    x = g.input("x", [6, 37])
    best = g.ArgMax(g.Round(x), axis=1, keepdims=0, select_last_index=1)
    worst = g.ArgMin(x, axis=0, keepdims=0)
    rows = g.Where(g.Less(worst, 3), g.Mod(g.Sub(worst, 9), 4), g.Div(worst, -2))
    moved = g.ScatterND(x, [[4], [-1], [4]], g.Gather(x, [0, 1, 2]), reduction="add")
    return case(g, best=best, y=g.ScatterElements(moved, g.Unsqueeze(rows, [0]), random(1, 37)))


def nearest():
    g = Graph(20)
    x = g.Conv(g.input("x", [2, 19, 5, 7]), random(19, 19, 1, 1))
    y = g.Add(g.Resize(x, None, [1.0, 1.0, 2.0, 3.0]), g.input("skip", [2, 1, 10, 21]))
    return case(g, y=g.MaxPool(g.HardSwish(y), kernel_shape=[2, 2]))


def masked_attention():
    """With a number for each key, and keys that lie in columns."""
    g = Graph(20)
    scores = g.MatMul(g.input("q", [2, 3, 70, 5]), g.input("k", [2, 3, 5, 33]))
    weights = g.Softmax(g.Add(g.Mul(scores, 0.4), g.input("mask", [2, 1, 1, 33])))
    return case(g, y=g.MatMul(weights, g.input("v", [2, 3, 33, 9])))


def fused_runs():
    """Each run of nodes that has a loop of its own, and near misses."""
    g = Graph(20)
    x, z, row = g.Mul(g.input("x", [3, 29]), 4.0), g.input("z", [3, 29]), random(29)
    gate = g.Clip(g.Add(x, 3.0), 0.0, 6.0)
    return case(
        g,
        swish=g.HardSwish(x),
        scaled=g.Mul(g.Mul(gate, x), 0.25),
        divided=g.Div(g.Mul(x, g.Clip(g.Add(x, 2.0), 0.0, 5.0)), 6.0),
        inverted=g.Div(6.0, g.Mul(z, g.Clip(z, 1.0, 2.0))),
        other_gate=g.Mul(z, g.HardSigmoid(x)),
        leaky=g.PRelu(x, row),
        other_leak=g.Where(g.Less(z, 0.0), g.Mul(x, row), x),
        higher_leak=g.Where(g.Less(z, 0.5), g.Mul(z, row), z),
        blend=g.Add(g.Mul(x, row), g.Mul(z, random(3, 1))),
        centered=g.Mul(g.Sub(z, row), x),
        rectified=g.Relu(g.Add(g.Mul(z, row), x)),
    )


def integers():
    g = Graph(20)
    a, b = (g.Cast(g.Mul(g.input(name, [3, 29]), 3.0), to=TensorProto.INT32) for name in "ab")
    wide = g.Cast(a, to=TensorProto.INT64)
    results = [
        g.node(operator, a, b) for operator in ("Min", "Max", "Equal", "Less", "LessOrEqual")
    ]
    return case(
        g,
        negated=g.Neg(wide),
        odd=g.Or(g.IsNaN(g.Log("a")), g.IsInf(g.Exp(g.Mul("b", 90.0)))),
        size=g.Abs(wide),
        **{f"y{i}": y for i, y in enumerate(results)},
    )


def best_few(k, largest):
    """Rounding makes ties, which go to the earlier element."""
    g = Graph(20)
    x = g.Round(g.Mul(g.input("x", [3, 301]), 20.0))
    values, places = g.TopK(x, [k], largest=largest, outputs=2)
    return case(g, values=values, places=places)


def dynamic_product():
    """Weights with a zero point need the sum of each row of the input."""
    g = Graph(20)
    x, _, zero = g.DynamicQuantizeLinear(g.input("x", [19, 83]), outputs=3)
    weights = np.clip(random(83, 21) * 30 + 64, 0, 127).astype(np.uint8)
    return case(g, y=g.MatMulInteger(x, weights, zero, np.uint8(61)))


def norms():
    g = Graph(23)
    x = g.input("x", [2, 5, 7, 43])
    rms = g.RMSNormalization(x, random(7, 43), axis=2)
    layer = g.LayerNormalization(x, random(43), random(43, seed=1))
    by_row = g.Mul(g.LayerNormalization(g.Abs(x), np.ones(43, np.float32)), random(7, 1))
    return case(g, rms=rms, layer=layer, after=g.Tanh(layer), by_row=by_row)


CASES = {
    "one_row": lambda: linear([1], 1100, 37, last=True),
    "long_depth": lambda: linear([3, 23], 900, 72),
    "many_rows": lambda: linear([2, 301], 40, 40, residual=True),
    "large_weights": lambda: linear([13], 300, 300, residual=True),
    "batched": lambda: batched([2, 3, 15, 70], [2, 1, 70, 71]),
    "batched_swapped": lambda: batched([2, 3, 15, 22], [2, 3, 67, 22], swap=True),
    "variable_rows": lambda: batched([9, 22], [22, 32]),
    "few_rows": lambda: batched([2, 3, 2, 43], [2, 1, 43, 531]),
    "few_rows_swapped": lambda: batched([1, 3, 1, 43], [1, 3, 37, 43], swap=True),
    "few_columns": lambda: batched([2, 37, 43], [1, 43, 3]),
    "one_by_one": lambda: batched([5, 1, 19], [5, 19, 1]),
    "left_constant": left_constant,
    "two_outputs": two_outputs,
    "pointwise_conv": lambda: conv([2, 24, 17, 13], 83, [1, 1], "SiLU"),
    "deep_3x3": lambda: conv([1, 100, 7, 9], 100, [3, 3], residual=True, **SAME),
    "wide_3x3": lambda: conv([2, 12, 23, 45], 12, [3, 3], "SiLU", residual=True, **SAME),
    "dilated_3x3": lambda: conv(
        [2, 19, 17, 25], 19, [3, 3], residual=True, dilations=[2, 2], pads=[2] * 4
    ),
    "dilated_gated_3x3": lambda: conv(
        [2, 12, 31, 37], 21, [3, 3], "SiLU", dilations=[3, 3], pads=[3, 1, 0, 2]
    ),
    "sparse_5x5": lambda: conv([1, 9, 3, 11], 9, [5, 5], dilations=[4, 4], pads=[8] * 4),
    "unpadded_3x3": lambda: conv([1, 17, 19, 21], 35, [3, 3]),
    "uneven_window": lambda: conv(
        [2, 9, 19, 23], 20, [2, 5], pads=[1, 3, 0, 1], strides=[2, 1], dilations=[3, 2]
    ),
    "grouped": lambda: conv([2, 36, 13, 11], 48, [3, 3], group=6, **SAME),
    "grouped_3x3": lambda: conv([2, 57, 13, 18], 57, [3, 3], residual=True, group=3, **SAME),
    "wide_groups": lambda: conv([1, 16, 13, 18], 140, [3, 3], "SiLU", group=2, **SAME),
    "window_5x5": lambda: conv([1, 11, 12, 15], 29, [5, 5], "SiLU", pads=[2, 1, 2, 2]),
    "narrow_conv": lambda: conv([2, 11, 9, 13], 13, [3, 2]),
    "stem": lambda: conv([2, 3, 31, 38], 24, [7, 7], strides=[2, 2], pads=[3, 3, 3, 3]),
    "bottleneck": bottleneck,
    "strided": lambda: conv([3, 64, 9, 14], 37, [3, 3], "SiLU", strides=[2, 2], **SAME),
    "perceptron": perceptron,
    "wide_attention": lambda: attention(270, 290, 70, 35, heads=(1, 1), causal=True),
    "conv_1d": lambda: single("Conv", [2, 1, 700], random(18, 1, 256), strides=[64]),
    "conv_3d": lambda: single("Conv", [1, 5, 4, 6, 7], random(7, 5, 2, 3, 3), pads=[1] * 6),
    "variable_filters": variable_filters,
    "open_sizes": open_sizes,
    **{
        f"depthwise_{taps}_by_{stride}": lambda taps=taps, stride=stride: conv(
            [2, 22, 9, 41],
            22,
            [taps] * 2,
            "SiLU",
            group=22,
            strides=[stride] * 2,
            pads=[1, 2, 2, 1],
        )
        for taps, stride in [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (4, 3)]
    },
    "depthwise_walked": lambda: conv([2, 48, 7, 91], 48, [3, 3], group=48, pads=[2, 0, 1, 3]),
    "depthwise_walked_gated": lambda: conv(
        [1, 272, 9, 5], 272, [3, 3], "SiLU", group=272, strides=[2, 1], dilations=[2, 1], **SAME
    ),
    "depthwise_walked_column": lambda: conv([1, 16, 6, 1], 16, [3, 3], group=16, **SAME),
    "depthwise_deep": lambda: conv([1, 300, 5, 19], 300, [3, 3], residual=True, group=300, **SAME),
    "average_pool": lambda: single(
        "AveragePool", [2, 19, 11, 30], kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1, **SAME
    ),
    "counted_pool": lambda: single(
        "AveragePool", [1, 5, 4, 5, 6], kernel_shape=[2, 3, 2], pads=[1] * 6, count_include_pad=1
    ),
    "global_pool": lambda: after_conv("GlobalAveragePool", [2, 115, 17, 18]),
    "column_maxima": lambda: single("ReduceMax", [2, 3, 131, 37], [2]),
    "wide_column_sums": lambda: single("ReduceSum", [131, 2051], [0]),
    "row_maxima": lambda: single("ReduceMax", [5, 7, 211], [2]),
    "scattered_sums": lambda: single("ReduceSum", [5, 7, 9, 11], [0, 2]),
    "column_products": lambda: single("ReduceProd", [3, 4, 50], [1]),
    "instance_norm": lambda: after_conv(
        "InstanceNormalization", [2, 21, 9, 7], random(21), random(21)
    ),
    "narrow_groups_norm": lambda: group_norm(23, 5),
    "wide_groups_norm": lambda: group_norm(3, 70),
    "inner_softmax": lambda: single("Softmax", [5, 7, 83]),
    "outer_softmax": lambda: single("LogSoftmax", [5, 7, 83], axis=1),
    "attention": lambda: attention(27, 77, 24),
    "long_attention": lambda: attention(7, 600, 8, 70, bias=[2, 1, 7, 600]),
    "masked_attention": masked_attention,
    "many_queries": lambda: attention(800, 140, 4, heads=(1, 1), causal=True),
    "causal_attention": lambda: attention(50, 50, 16, heads=(4, 2), bias=[50, 50], causal=True),
    "decoder_step": lambda: attention(1, 1100, 24, 19, heads=(4, 2), bias=[2, 1, 1, 1100]),
    "few_queries": lambda: attention(2, 37, 40, causal=True),
    "rnn": lambda: recurrent("RNN", 1, 30, 21),
    "lstm": lambda: recurrent("LSTM", 4, 3, 37),
    "gru": lambda: recurrent("GRU", 3, 2, 35),
    "linear_gru": lambda: recurrent("GRU", 3, 9, 8, linear_before_reset=1),
    "fused_runs": fused_runs,
    "integers": integers,
    "norms": norms,
    "movement": movement,
    "indices": indices,
    "nearest": nearest,
    "planes": lambda: single("Transpose", [2, 41, 3], perm=[0, 2, 1]),
    "short_softmax": lambda: single("Softmax", [3, 41, 2]),
    "int8_block": lambda: quantised_block(np.int8),
    "uint8_block": lambda: quantised_block(np.uint8),
    "resize": lambda: after_conv("Resize", [1, 19, 7, 9], None, [1, 1, 2.5, 1.7], mode="linear"),
    "depth_to_space": lambda: after_conv("DepthToSpace", [1, 18, 17, 19], blocksize=3, mode="CRD"),
    "pixel_shuffle": lambda: single(
        "ConvTranspose", [1, 5, 9, 11], random(5, 19, 2, 2), strides=[2, 2]
    ),
    "picked_columns": lambda: single("Gather", [37, 50], np.arange(203) * 7 % 100 - 50, axis=1),
    "four_planes": lambda: single("DepthToSpace", [1, 32, 5, 19], blocksize=4, mode="CRD"),
    "planar_repeat": lambda: single(
        "Resize", [1, 2, 5, 37], None, [1.0, 1, 2, 3], mode="nearest", **FROM_THE_CORNER
    ),
    "planar_resize": lambda: single("Resize", [1, 3, 7, 45], None, [1, 1, 2, 2.7], mode="linear"),
    "planar_shrink": lambda: single("Resize", [1, 3, 9, 150], None, [1, 1, 1, 0.5], mode="linear"),
    "mirrored_border": lambda: single("Pad", [3, 9, 41], [0, 2, 3, 0, 1, 5], mode="reflect"),
    "partly_near_picks": lambda: single(
        "Gather", [7, 99], [*range(20, 37), 98, 0, *range(60, 10, -1), -1], axis=1
    ),
    "depthwise_multiplier": lambda: single(
        "Conv", [2, 11, 9, 10], random(33, 1, 3, 3), random(33), group=11, strides=[1, 2], **SAME
    ),
    "running_sum": lambda: after_conv("CumSum", [1, 8, 7, 300], 2),
    "running_row_sum": lambda: single("CumSum", [3, 300], 1),
    "largest_few": lambda: best_few(7, largest=1),
    "smallest_all": lambda: best_few(301, largest=0),
    "smallest_one": lambda: best_few(1, largest=0),
    **{f"{t.__name__}_pooled": functools.partial(quantised_pool, t) for t in (np.int8, np.uint8)},
    "uint8_dynamic": dynamic_product,
    **{
        f"packed_{bits}_{rows}": functools.partial(packed, bits, rows)
        for bits in (4, 8)
        for rows in (3, 19)
    },
    **{f"packed_{bits}_by_int8": functools.partial(packed, bits, 11, 4) for bits in (4, 8)},
    "packed_6_by_int8": functools.partial(packed, 8, 11, 4, top=64),
    "row_log_softmax": lambda: single("LogSoftmax", [37, 11]),
    **{
        f"{np.dtype(dtype)}_{name}": lambda dtype=dtype, layer=layer, more=more: quantised(
            dtype, *layer, **more
        )
        for dtype in (np.int8, np.uint8)
        for name, layer, more in [
            ("conv", ([2, 32, 9, 11], [70, 32, 3, 3], "Conv"), SAME),
            ("odd_conv", ([1, 18, 9, 11], [20, 9, 3, 3], "Conv"), {"group": 2, **SAME}),
            *[
                (
                    f"depthwise_{taps}_by_{stride}",
                    ([2, 43, 7, 41], [43, 1, taps, taps], "Conv"),
                    {"group": 43, "strides": [stride] * 2, "pads": [1, 2, 2, 1]},
                )
                for taps, stride in [(3, 1), (3, 2), (5, 1), (4, 3)]
            ],
            ("grouped", ([1, 72, 9, 11], [57, 24, 3, 3], "Conv"), {"group": 3, **SAME}),
            (
                "padded_by_zero_point",
                ([2, 128, 9, 11], [35, 128, 3, 3], "Conv"),
                {"zero": 37, **SAME},
            ),
            (
                "odd_padded_by_zero_point",
                ([2, 18, 9, 12], [20, 9, 3, 4], "Conv"),
                {
                    "zero": 101,
                    "group": 2,
                    "strides": [2, 3],
                    "dilations": [2, 1],
                    "pads": [3, 0, 1, 2],
                },
            ),
            (
                "3d_padded_by_zero_point",
                ([1, 12, 3, 5, 7], [9, 12, 3, 1, 3], "Conv"),
                {"zero": 9, "pads": [1] * 6},
            ),
            ("matmul", ([3, 11, 67], [67, 45], "MatMul"), {}),
        ]
    },
}
BFLOAT_CASES = [
    *(
        "one_row",
        "long_depth",
        "many_rows",
        "two_outputs",
        "pointwise_conv",
        "deep_3x3",
        "wide_3x3",
    ),
    *("dilated_gated_3x3", "uneven_window", "grouped", "stem", "conv_1d", "conv_3d", "open_sizes"),
    *("depthwise_3_by_2", "depthwise_5_by_1", "nearest", "bottleneck", "strided", "perceptron"),
    *("attention", "long_attention", "masked_attention", "causal_attention", "wide_attention"),
]


def cases_for(isa):
    return [name for name in CASES if isa not in EXTENSIONS or "int8" in name]


@functools.cache
def case_named(name):
    return CASES[name]()
