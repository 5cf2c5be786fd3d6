"""What ONNX's node tests leave out, against ONNX Runtime: open sizes, old opsets, rarer attributes
and vendors' operators. Each model runs at two shapes from one engine."""

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from graphs import Graph, onnxruntime_outputs, random

SIZES = [{"n": 2, "h": 7, "w": 10}, {"n": 1, "h": 12, "w": 5}]
IMAGE = ["n", 4, "h", "w"]
TOKENS = ["n", "h", 8]
MS = {"domain": "com.microsoft"}


def compare(model, device, atol=2e-5):
    engine = kiln.build(model, device=device, optimization_level=0)
    for sizes in SIZES:
        inputs = {}
        for seed, value in enumerate(model.graph.input):
            shape = [sizes.get(d.dim_param, d.dim_value) for d in value.type.tensor_type.shape.dim]
            inputs[value.name] = random(*shape, seed=seed)
        outputs = engine.run(inputs)
        for name, expected in onnxruntime_outputs(model, inputs).items():
            np.testing.assert_allclose(
                outputs[name], expected, 1e-4, atol, strict=True, err_msg=name
            )


def check_formula(device, shape, formula, opset=19, **tolerance):
    g = Graph(opset)
    results = formula(g, g.input("x", shape))
    results = results if isinstance(results, list) else [results]
    compare(g.model(**{f"y{i}": y for i, y in enumerate(results)}), device, **tolerance)


@pytest.mark.parametrize(
    "attributes",
    [
        {"strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 0]},
        {"strides": [3, 2], "dilations": [2, 3], "pads": [5, 0, 1, 2]},
        {"strides": [4, 5], "group": 2},
        {"strides": [2, 2], "group": 4, "auto_pad": "SAME_LOWER"},
        {"pads": [2, 0, 1, 3]},
    ],
    ids=str,
)
def test_conv_transpose(device, attributes):
    bias = random(3 * attributes.get("group", 1))
    check_formula(
        device, IMAGE, lambda g, x: g.ConvTranspose(x, random(4, 3, 3, 4), bias, **attributes)
    )


@pytest.mark.parametrize("scales", [[2.0, 3.0], [0.5, 1.5], [0.7, 1.3]], ids=str)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_by_scales(device, mode, scales):
    rules = ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]

    def formula(g, x):
        return [
            g.Resize(x, None, [1, 1, *scales], mode=mode, coordinate_transformation_mode=rule)
            for rule in rules
        ]

    check_formula(device, IMAGE, formula, opset=18)


def lengths(g, x):
    """Each row's length, from 1 up."""
    return g.Cast(g.Range(1, g.Add(g.Gather(g.Shape(x), 1), 1), 1), to=6)


@pytest.mark.parametrize(
    ("cell", "gates", "attributes"),
    [
        ("LSTM", 4, {}),
        ("LSTM", 4, {"clip": 0.5, "input_forget": 1}),
        (
            "LSTM",
            4,
            {
                "activations": ["HardSigmoid", "Softsign", "Relu"] * 2,
                "activation_alpha": [0.3, 0.1],
                "activation_beta": [0.4, 0.6],
            },
        ),
        ("GRU", 3, {}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("GRU", 3, {"clip": 0.5}),
        ("GRU", 3, {"clip": 0.5, "linear_before_reset": 1}),
        ("RNN", 1, {}),
        ("RNN", 1, {"activations": ["Relu", "Sigmoid"]}),
    ],
    ids=str,
)
def test_recurrent_cells(device, cell, gates, attributes):
    weights = [random(2, 5 * gates, 8) / 2, random(2, 5 * gates, 5) / 2, random(2, 10 * gates)]
    shared = {
        "hidden_size": 5,
        "direction": "bidirectional",
        "outputs": 2 + (cell == "LSTM"),
        **attributes,
    }

    def formula(g, x):
        return g.node(cell, x, *weights, **shared) + g.node(
            cell, x, *weights, lengths(g, x), **shared
        )

    check_formula(device, ["h", "n", 8], formula)


def as_bytes(g, x):
    return g.QuantizeLinear(x, 0.03, np.uint8(120))


def signed(*shape):
    return (20 * random(*shape)).astype(np.int8)


def boxes(g, x):
    """Regions of many sizes, some of them partly outside."""
    return g.Mul(g.Abs(g.Reshape(g.Slice(x, [0], [1], [2]), [-1, 4])), [3.0, 3.0, 9.0, 9.0])


def roi_align(g, x, **attributes):
    regions = g.CumSum(boxes(g, x), 1)
    images = g.Cast(g.Mul(g.Gather(regions, 0, axis=1), 0.0), to=7)
    return g.RoiAlign(
        x, regions, images, output_height=2, output_width=3, spatial_scale=0.5, **attributes
    )


def key_mask(g, x):
    return g.Cast(g.Greater(g.Gather(x, 0, axis=2), -0.8), to=6)


def grid(g, x):
    return g.Transpose(g.Slice(x, [0], [2], [1]), perm=[0, 2, 3, 1])


ON_IMAGES = {
    "same_conv": lambda g, x: [
        g.Conv(x, random(2, 4, 3, 4), strides=[2, 3], auto_pad=side)
        for side in ("SAME_UPPER", "SAME_LOWER")
    ],
    "max_pool": lambda g, x: g.MaxPool(
        x, kernel_shape=[3, 2], strides=[2, 3], pads=[1, 0, 1, 1], ceil_mode=1, outputs=2
    ),
    "average_pool": lambda g, x: g.AveragePool(
        x, kernel_shape=[2, 3], strides=[2, 2], auto_pad="SAME_UPPER"
    ),
    "lp_pools": lambda g, x: [g.LpPool(x, kernel_shape=[2, 2], p=3), g.GlobalLpPool(x)],
    "pads": lambda g, x: [
        g.Pad(x, [0, 0, 3, -1, 0, 0, 1, 2], mode=mode) for mode in ("constant", "edge", "reflect")
    ],
    "slices": lambda g, x: [
        g.Slice(x, [-9, 8], [6, -8], [2, 3], [2, -3]),
        g.Slice(x, [8], [11], [2]),
    ],
    "split": lambda g, x: g.Split(x, axis=2, num_outputs=3, outputs=3),
    "tile": lambda g, x: g.Tile(x, [2, 1, 3, 1]),
    "antialias": lambda g, x: [
        g.Resize(x, None, None, [4, 6], axes=[2, 3], mode=mode, antialias=1)
        for mode in ("linear", "cubic")
    ],
    "grid_sample": lambda g, x: [
        g.GridSample(x, grid(g, x), mode=mode, padding_mode=padding)
        for mode in ("bilinear", "nearest")
        for padding in ("zeros", "border", "reflection")
    ],
    "roi_align": lambda g, x: [roi_align(g, x), roi_align(g, x, mode="max", sampling_ratio=2)],
    "max_roi_pool": lambda g, x: g.MaxRoiPool(
        x, g.Pad(boxes(g, x), [0, 1, 0, 0]), pooled_shape=[2, 4], spatial_scale=0.7
    ),
    "lrn": lambda g, x: g.LRN(x, size=3, alpha=0.5),
    "einsum": lambda g, x: [
        g.Einsum(x, x, equation="...cij,...dij->...dc"),
        g.Einsum(x, random(4, 4), random(4, 1), equation="nchw,cc,ck"),
    ],
    "top_k": lambda g, x: g.TopK(x, [3], axis=2, largest=0, outputs=2),
    "unique": lambda g, x: g.Unique(g.Round(x), sorted=0, outputs=4),
    "unique_rows": lambda g, x: g.Unique(g.Reshape(g.Sign(x), [-1, 2]), axis=0, outputs=4),
    "masked_select": lambda g, x: g.GatherND(x, g.Transpose(g.NonZero(g.Greater(x, 1.0)))),
    "sequence": lambda g, x: g.ConcatFromSequence(
        g.SequenceErase(g.SplitToSequence(x, axis=1), 1), axis=-1, new_axis=1
    ),
    "fused_conv": lambda g, x: g.FusedConv(
        x,
        random(4, 4, 1, 1),
        random(4),
        x,
        activation="HardSigmoid",
        activation_params=[0.3, 0.4],
        **MS,
    ),
    "fused_matmul": lambda g, x: g.FusedMatMul(
        x, x, transA=1, transBatchA=1, transBatchB=1, alpha=0.5, **MS
    ),
    "conv_integer": lambda g, x: g.ConvInteger(
        as_bytes(g, x), signed(3, 4, 2, 2).view(np.uint8), np.uint8(120), np.uint8(7), pads=[1] * 4
    ),
    "conv_integer_in_groups": lambda g, x: [
        g.ConvInteger(
            as_bytes(g, x),
            signed(filters, 4 // groups, 3, 2).view(np.uint8),
            np.uint8(9),
            np.uint8(zero),
            group=groups,
            strides=[2, 1],
            auto_pad="SAME_LOWER",
        )
        for filters, groups, zero in [(6, 2, 200), (4, 4, 3), (5, 1, 128)]
    ],
}


def ends_and_starts(g, x):
    rows = g.Shape(x, end=1)
    return g.Concat(g.Expand(np.int32(3), rows), g.Expand(np.int32(1), rows), axis=0)


ON_TOKENS = {
    "gelus": lambda g, x: [
        g.Gelu(x, **MS),
        g.BiasGelu(x, random(8), **MS),
        g.FastGelu(x, random(8), **MS),
        g.QuickGelu(x, **MS),
    ],
    "skip_layer_norm": lambda g, x: g.SkipLayerNormalization(
        x, g.Abs(x), *random(3, 8), outputs=4, **MS
    )[::3],
    "skip_rms_norm": lambda g, x: g.SkipSimplifiedLayerNormalization(
        x, g.Abs(x), *random(2, 8), **MS
    ),
    "embed_layer_norm": lambda g, x: g.EmbedLayerNormalization(
        key_mask(g, x),
        key_mask(g, x),
        random(2, 8),
        random(12, 8),
        random(2, 8, seed=1),
        *random(2, 8, seed=2),
        key_mask(g, x),
        outputs=2,
        **MS,
    ),
    "packed_attention": lambda g, x: [
        g.Attention(x, random(8, 24) / 3, random(24), key_mask(g, x), num_heads=2, **MS),
        g.Attention(x, random(8, 24) / 3, random(24), num_heads=4, unidirectional=1, **MS),
    ],
    "multi_head_attention": lambda g, x: g.MultiHeadAttention(
        x, g.Abs(x), g.Neg(x), random(24), key_mask(g, x), num_heads=2, **MS
    ),
    "attention_between_starts_and_ends": lambda g, x: g.Attention(
        x, random(8, 24) / 3, random(24), ends_and_starts(g, x), num_heads=2, **MS
    ),
    "causal_attention_to_more_keys_than_queries": lambda g, x: [
        g.MultiHeadAttention(
            q, k := g.Concat(x, g.Abs(x), axis=1), g.Neg(k), num_heads=2, unidirectional=1, **MS
        )
        for q in (x, g.Slice(x, [0], [1], [1]))
    ],
    "fused_gemm": lambda g, x: g.FusedGemm(
        g.Flatten(x, axis=2),
        random(3, 8),
        random(3),
        transB=1,
        activation="LeakyRelu",
        activation_alpha=0.2,
        **MS,
    ),
    "matmul_integer": lambda g, x: g.MatMulInteger(
        as_bytes(g, x), signed(8, 3), np.uint8(120), signed(3)
    ),
    "dynamic_quantize_matmul": lambda g, x: g.DynamicQuantizeMatMul(
        x, signed(8, 3), [0.1, 0.2, 0.3], signed(3), random(3), **MS
    ),
    "matmul_integer_to_float": lambda g, x: g.MatMulIntegerToFloat(
        as_bytes(g, x), signed(8, 3), [0.03], [0.1], np.uint8([120]), **MS
    ),
    "qgemm": lambda g, x: g.QGemm(
        as_bytes(g, g.Flatten(x, axis=2)),
        0.03,
        np.uint8(120),
        signed(3, 8),
        [0.1, 0.2, 0.3],
        np.int8([0] * 3),
        np.int32([5, 60, -700]),
        transB=1,
        alpha=0.5,
        **MS,
    ),
    "matmul_4_bits": lambda g, x: [
        g.MatMulNBits(
            g.Tile(x, [1, 1, 5]),
            signed(3, 3, 8).view(np.uint8),
            random(3, 3) / 9,
            *zeros,
            K=40,
            N=3,
            bits=4,
            block_size=16,
            **MS,
        )
        for zeros in ([], [signed(3, 2).view(np.uint8)])
    ],
    "rotary_embedding": lambda g, x: [
        g.RotaryEmbedding(x, [2], *random(2, 16, 2), **MS),
        g.RotaryEmbedding(
            x,
            g.Cast(key_mask(g, x), to=7),
            *random(2, 16, 1),
            interleaved=1,
            num_heads=2,
            rotary_embedding_dim=2,
            **MS,
        ),
    ],
    "dft": lambda g, x: g.DFT(g.DFT(g.Unsqueeze(x, [3]), axis=1), 6, axis=2, inverse=1),
    "det": lambda g, x: g.Det(g.Div(g.MatMul(g.Slice(x, [0], [3], [1]), random(8, 3)), 3.0)),
}

IN_OLD_OPSETS = {
    "upsample_7": (7, lambda g, x: g.Upsample(x, scales=[1.0, 1.0, 2.0, 1.5], mode="linear")),
    "upsample_9": (9, lambda g, x: g.Upsample(x, [1, 1, 2.5, 2])),
    "resize_10": (
        10,
        lambda g, x: [
            g.Resize(x, [1, 1, 0.75, 2.5]),
            g.Resize(x, [1, 1, 0.75, 2.5], mode="linear"),
        ],
    ),
    "softmax_11": (11, lambda g, x: [g.Softmax(x), g.LogSoftmax(x, axis=2), g.Hardmax(x, axis=2)]),
    "attributes_9": (
        9,
        lambda g, x: [
            g.Clip(x, min=-0.5),
            g.Pad(x, pads=[0, 0, 1, 0] * 2, value=2.0),
            g.Slice(x, starts=[1], ends=[-1], axes=[3]),
            *g.TopK(x, k=2, outputs=2),
        ],
    ),
    "retired": (
        7,
        lambda g, x: [
            g.ImageScaler(x, scale=2.0, bias=[1.0, 2.0, 3.0, 4.0]),
            g.Affine(x, alpha=2.0, beta=1.0),
            g.Crop(x, border=[1, 2, 0, 1]),
            g.ScaledTanh(x, alpha=2.0, beta=0.5),
            g.ParametricSoftplus(x, alpha=2.0, beta=0.5),
        ],
    ),
}


@pytest.mark.parametrize("name", ON_IMAGES)
def test_on_images(device, name):
    check_formula(device, IMAGE, ON_IMAGES[name])


@pytest.mark.parametrize("name", ON_TOKENS)
def test_on_tokens(device, name):
    check_formula(device, TOKENS, ON_TOKENS[name])


@pytest.mark.parametrize("name", IN_OLD_OPSETS)
def test_in_old_opsets(device, name):
    opset, formula = IN_OLD_OPSETS[name]
    check_formula(device, IMAGE, formula, opset)


def test_qlinear_operators(device):
    def formula(g, x):
        q, scale = (as_bytes(g, x), 0.03, np.uint8(120)), (0.0517, np.uint8(100))
        results = [
            g.QLinearAdd(*q, *q, *scale, **MS),
            g.QLinearMul(*q, *q, *scale, **MS),
            g.QLinearSigmoid(*q, *scale, **MS),
            g.QLinearLeakyRelu(*q, *scale, alpha=0.3, **MS),
            g.QLinearGlobalAveragePool(*q, *scale, **MS),
            g.QLinearAveragePool(*q, *scale, kernel_shape=[2, 3], **MS),
            g.QLinearConcat(*scale, *q, *q, axis=1, **MS),
            g.QLinearSoftmax(*q, 1 / 256, np.uint8(0), axis=1, opset=13, **MS),
        ]
        return [g.Cast(y, to=1) for y in results]

    check_formula(device, IMAGE, formula, atol=1)


CONTROL_FLOW = {
    "a_loop_that_grows_until_its_data_stops_it": """
        go = Constant<value = bool {1}>()
        y, z = Loop("", go, x) <body = turn (int64 i, bool c, float[n, k] a)
                => (bool more, float[n, k] b, float total) {
            size = Abs(x)
            b = Concat<axis = 1>(a, size)
            total = ReduceL1<keepdims = 0>(b)
            limit = Constant<value_float = 40.0>()
            more = Less(total, limit)
        }>""",
    "branches_of_different_sizes_inside_a_scan": """
        zero = Constant<value_float = 0.0>()
        y, z = Scan(zero, x) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_input_directions = [1], scan_output_axes = [-1],
            body = step (float before, float[n] column) => (float after, float[n] shifted) {
                negative = Less(before, zero)
                part = If(negative) <
                    then_branch = a () => (float[k] two) { two = Concat<axis = 0>(column, column) },
                    else_branch = b () => (float[k] once) { once = Neg(column) }>
                total = ReduceSum<keepdims = 0>(part)
                after = Add(before, total)
                shifted = Add(column, after)
            }>""",
    "a_loop_that_collects_a_sequence": """
        empty = SequenceEmpty()
        three = Constant<value_int = 3>()
        list, z = Loop(three, "", empty) <body = turn (int64 i, bool c, seq(float[n]) old)
                => (bool more, seq(float[n]) new, float[n] column) {
            more = Identity(c)
            column = Gather<axis = 1>(x, i)
            new = SequenceInsert(old, column)
        }>
        y = ConcatFromSequence<axis = 0>(list)""",
}


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_control_flow(device, name):
    header = '<ir_version: 10, opset_import: ["": 18]> main (float[n, h] x) => (y, z)'
    compare(onnx.parser.parse_model(f"{header} {{ {CONTROL_FLOW[name]} }}"), device)
