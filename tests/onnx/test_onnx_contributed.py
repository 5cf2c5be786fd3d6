"""ONNX Runtime's own operators: against it, or against NumPy where it has no kernel for the CPU."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

from graphs import Graph, check, random
from nodes import assert_close, in_onnxruntime, one_node, run, uniform

X, IMAGES = random(2, 5, 8), random(2, 6, 7, 4)
BYTES = uniform(0, 255, 2, 6, 7, 4).astype(np.uint8)
STEP, ZERO = np.array(0.03, np.float32), np.array(120, np.uint8)
IDS = np.int32([[1, 4, 2], [0, 3, 3]])


def table(*shape):
    return uniform(0, 255, *shape).astype(np.uint8)


def bnb4(kind):
    settings = {"K": 18, "N": 5, "block_size": 16, "quant_type": kind}
    return "MatMulBnb4", [random(3, 18), table(45), random(6)], settings


WITH_KERNELS = [
    ("GridSample", [IMAGES, uniform(-1, 1, 2, 3, 3, 2)], {"mode": "bicubic"}),
    ("Trilu", [X, np.array(1)], {"upper": 0}),
    ("GatherND", [X, np.int32([[1, 2], [0, 4]])], {}),
    ("Range", [np.array(2), np.array(7)], {}),
    ("Pad", [X, np.int64([0, 1, 2, 0, 2, 1])], {"mode": "reflect"}),
    ("Unique", [np.float32([2, 1, 1, 3, 4, 3])], {"outputs": 3}),
    ("UnfoldTensor", [IMAGES], {"dim": 1, "size": 3, "step": 2}),
    ("CDist", [X[0], X[1, :3]], {"metric": "euclidean"}),
    ("Inverse", [random(3, 4, 4) * (1 - np.eye(4, dtype=np.float32))], {}),
    (
        "ConvTransposeWithDynamicPads",
        [IMAGES, random(6, 2, 3, 3), np.int64([1, 0, 2, 1]), random(2)],
        {"strides": [2, 2], "output_padding": [1, 0]},
    ),
    ("TransposeMatMul", [X, X], {"transA": 1, "alpha": 0.5}),
    ("MatMulInteger16", [(99 * X).astype(np.int16)[0], (99 * X[1].T).astype(np.int16)], {}),
    bnb4(0),
    bnb4(1),
    ("NhwcMaxPool", [BYTES], {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 1]}),
    ("QLinearGlobalAveragePool", [BYTES, STEP, ZERO, STEP / 3.1, ZERO], {"channels_last": 1}),
    (
        "QLinearAveragePool",
        [BYTES, STEP, ZERO, STEP / 1.13, ZERO],
        {"channels_last": 1, "kernel_shape": [3, 3]},
    ),
    (
        "QLinearConv",
        [BYTES, STEP, ZERO, table(3, 4, 3, 3), STEP, ZERO, STEP * 40, ZERO],
        {"channels_last": 1},
    ),
    (
        "QLinearWhere",
        [BYTES > 99, BYTES, STEP, ZERO, BYTES[::-1], STEP * 1.7, ZERO, STEP * 1.31, ZERO],
        {},
    ),
    (
        "QEmbedLayerNormalization",
        [
            IDS,
            IDS % 2,
            table(5, 8),
            table(4, 8),
            table(2, 8),
            table(8),
            table(8)[::-1],
            np.int32([[1, 1, 0], [1, 0, 0]]),
            *[STEP] * 5,
            *[ZERO] * 5,
        ],
        {"outputs": 2},
    ),
    (
        "CausalConvWithState",
        [X, random(5, 1, 3), random(5), random(2, 5, 2)],
        {"activation": "silu", "outputs": 2},
    ),
    (
        "LinearAttention",
        [
            X / 4,
            X[::-1] / 4,
            X,
            random(2, 2, 4, 4),
            -uniform(0, 1, 2, 5, 2),
            uniform(0, 1, 2, 5, 2),
        ],
        {"q_num_heads": 2, "kv_num_heads": 2, "outputs": 2},
    ),
    ("GatedAdd", [X, X[::-1], random(2, 5, 1)], {}),
    ("ScaledSiLU", [X], {"alpha": 0.3}),
    ("GatedRMSNorm", [X, random(4), X[::-1]], {"epsilon": 0.1}),
]


@pytest.mark.parametrize(
    ("operator", "inputs", "settings"), WITH_KERNELS, ids=[case[0] for case in WITH_KERNELS]
)
def test_against_onnx_runtime(device, operator, inputs, settings):
    if operator == "ScaledSiLU":
        pytest.importorskip("onnxruntime", "1.32")
    call = f"com.microsoft.{operator}", *map(np.asarray, inputs)
    actual, expected = run(device, *call, **settings), in_onnxruntime(*call, **settings)
    for y, wanted in (
        zip(actual, expected, strict=True) if "outputs" in settings else [(actual, expected)]
    ):
        assert y.dtype == wanted.dtype
        assert_close(y, wanted)


def own(device, operator, *inputs, **settings):
    return run(device, f"com.microsoft.{operator}", *inputs, **settings)


def test_fusions_with_a_bias(device):
    bias, w = random(8), random(8, 3)
    assert_close(own(device, "BiasAdd", X, bias, X), 2 * X + bias)
    assert_close(own(device, "BiasDropout", X, bias, X), 2 * X + bias)
    gate = in_onnxruntime("com.microsoft.Gelu", (X + bias)[..., 4:])
    assert_close(own(device, "BiasSplitGelu", X, bias), (X + bias)[..., :4] * gate)
    assert_close(
        own(device, "GemmFastGelu", X, w, bias[:3]),
        in_onnxruntime("com.microsoft.FastGelu", X @ w, bias[:3]),
    )
    for inner, mask in enumerate([random(1, 5, 8), random(2, 1, 8)]):
        y = own(device, "BiasSoftmax", X, mask, axis=2, is_inner_broadcast=inner)
        assert_close(y, in_onnxruntime("Softmax", X + mask))


def test_the_statistics_of_a_skip_layer_norm(device):
    _, mean, inverse = own(device, "SkipLayerNormalization", X, X, random(8), outputs=3)
    assert_close(mean, 2 * X.mean(2, keepdims=True))
    assert_close(inverse, 0.5 / X.std(2, keepdims=True))


def test_the_layers_of_a_diffusion_model(device):
    scale, shift, skip, w = random(4), random(4, seed=1), random(2, 4), random(5, 3, 2, 4)

    def group_norm(x):
        groups = x.reshape(2, -1, 2, 2)
        groups = (groups - groups.mean((1, 3), keepdims=True)) / groups.std((1, 3), keepdims=True)
        return groups.reshape(x.shape) * scale + shift

    y = group_norm(IMAGES)
    assert_close(
        own(device, "GroupNorm", IMAGES, scale, shift, groups=2, activation=1), y / (1 + np.exp(-y))
    )
    first = IMAGES.transpose(0, 3, 1, 2)
    assert_close(
        own(device, "GroupNorm", first, scale, shift, groups=2, activation=0, channels_last=0),
        y.transpose(0, 3, 1, 2),
    )
    y, total = own(
        device,
        "SkipGroupNorm",
        IMAGES,
        scale,
        shift,
        skip,
        shift,
        groups=2,
        activation=0,
        outputs=2,
    )
    assert_close(total, IMAGES + skip[:, None, None] + shift)
    assert_close(y, group_norm(total))
    y = in_onnxruntime("Conv", first, w.transpose(0, 3, 1, 2), strides=[2, 1]).transpose(0, 2, 3, 1)
    assert_close(own(device, "NhwcConv", IMAGES, w, strides=[2, 1]), y)
    assert_close(
        own(
            device,
            "NhwcFusedConv",
            IMAGES,
            w.transpose(0, 3, 1, 2),
            None,
            y,
            strides=[2, 1],
            activation="Relu",
        ),
        2 * y.clip(0),
    )


def test_attention_of_packed_heads(device):
    packed = random(2, 5, 2, 3, 4)
    q, k, v = (packed[:, :, :, i].reshape(2, 5, 8) for i in range(3))
    expected = in_onnxruntime("com.microsoft.MultiHeadAttention", q, k, v, num_heads=2)
    assert_close(own(device, "MultiHeadAttention", packed, num_heads=2), expected)
    assert_close(own(device, "MultiHeadAttention", q, packed[:, :, :, 1:], num_heads=2), expected)


def test_attention_with_a_corner_of_a_larger_mask(device):
    w, bias, mask = random(8, 24), random(24), np.tril(np.ones((2, 1, 9, 9), np.int32))
    expected = in_onnxruntime("com.microsoft.Attention", X, w, bias, num_heads=2, unidirectional=1)
    assert_close(own(device, "Attention", X, w, bias, mask, num_heads=2), expected)


def test_sequences_without_their_padding(device):
    counts, w, bias = np.int32([3, 4]), random(8, 24), random(24)
    used = np.arange(5) < counts[:, None]
    packed, offsets, totals, longest = own(device, "RemovePadding", X, counts, outputs=4)
    assert_close(packed, X[used])
    assert (offsets.ravel().tolist(), totals.tolist(), longest.tolist()) == (
        [0, 1, 2, 5, 6, 7, 8, 3, 4, 9],
        [0, 3, 7],
        [4],
    )
    assert_close(own(device, "RestorePadding", packed, offsets), X * used[..., None])
    expected = in_onnxruntime("com.microsoft.Attention", X, w, bias, counts, num_heads=2)[used]
    assert_close(
        own(device, "PackedAttention", packed, w, bias, offsets, totals, num_heads=2), expected
    )
    parts = np.split(packed @ w, 3, 1)
    assert_close(
        own(device, "PackedMultiHeadAttention", *parts, bias, offsets, totals, num_heads=2),
        expected,
    )


@pytest.mark.parametrize("both_ways", [0, 1])
def test_relative_position_bias(device, both_ways):
    by_head, (i, j), count = random(3, 16), np.indices((40, 40)), 16 >> both_ways
    distance, exact = abs(i - j) if both_ways else (i - j).clip(0), count // 2
    far = exact + np.log2(np.maximum(distance / exact, 1)) / np.log2(32 / exact) * exact
    buckets = np.where(distance < exact, distance, far.clip(0, count - 1)).astype(
        int
    ) + both_ways * count * (j > i)
    y = own(
        device,
        "RelativePositionBias",
        by_head.reshape(16, 3),
        np.int64([40]),
        np.int64([40]),
        max_distance=32,
        is_bidirectional=both_ways,
    )
    assert_close(y, by_head[None][:, :, buckets])


def test_gated_relative_position_bias(device):
    bias, positions, w, factor = random(8), random(1, 2, 5, 5), random(4, 6), random(1, 2, 1, 1)
    logits = (X + bias).reshape(2, 5, 2, 4).swapaxes(1, 2) @ w + bias[:6]
    u, r = np.split(1 / (1 + np.exp(-logits.reshape(2, 2, 5, 2, 3).sum(4))), 2, 3)
    y = own(
        device, "GatedRelativePositionBias", X, bias, positions, w, bias[:6], factor, num_heads=2
    )
    assert_close(y, (u * (r * factor - 1) + 2) * positions)


def test_complex_numbers(device):
    def parts(z):
        return np.stack([z.real, z.imag], -1).astype(np.float32)

    z = np.fft.rfft2(X)
    assert_close(own(device, "Rfft", X, signal_ndim=2), parts(z))
    assert_close(own(device, "Irfft", parts(z), signal_ndim=2), X)
    assert_close(own(device, "ComplexMul", parts(z), parts(z[0])), parts(z * z[0]))
    assert_close(own(device, "ComplexMulConj", parts(z), parts(z[0])), parts(z * z[0].conj()))


def test_small_operators(device):
    assert_close(own(device, "TorchEmbedding", X[0], IDS.astype(np.int64)), X[0][IDS])
    assert_close(run(device, "MemcpyToHost", X), X)
    g = Graph()
    y = g.ExpandDims(g.input("x", X.shape), np.int32(-2), domain="com.microsoft")
    check(g.model(y=y), {"x": X}, device)
    y = own(device, "QLinearReduceMean", BYTES, STEP, ZERO, STEP, ZERO, axes=[2], keepdims=0)
    assert_close(y, BYTES.mean(2).round())
    a, b = (x.astype(ml_dtypes.float8_e4m3fn) for x in X)
    y = own(device, "GemmFloat8", a, b, None, STEP, STEP * 99, transB=1, activation="RELU")
    assert_close(y, (a.astype(float) @ b.astype(float).T * STEP * STEP * 99).clip(0))


@pytest.mark.parametrize("beams", [False, True])
def test_a_step_of_a_decoder_with_a_shared_buffer(device, beams):
    q, k, v = (random(4, 1, 64, seed=i) for i in range(3))
    keys, values, length = random(4, 2, 6, 32), random(4, 2, 6, 32, seed=1), np.int32([3])
    search = (np.int32([2]), np.int32(random(2, 2, 6) > 0)) if beams else (None, None)
    inputs = q, k, v, None, None, keys, values, length, *search, random(192)
    call = "com.microsoft.DecoderMaskedMultiHeadAttention", *inputs
    settings = {"num_heads": 2, "past_present_share_buffer": 1, "outputs": 3}
    actual, expected = run(device, *call, **settings), in_onnxruntime(*call, **settings)
    assert_close(actual[0], expected[0])
    for present, wanted, past in zip(actual[1:], expected[1:], (keys, values), strict=True):
        assert_close(present, np.concatenate([wanted[:, :, :4], past[:, :, 4:]], 2))


def test_attention_with_a_shared_buffer(device):
    w, bias, past = random(8, 24), random(24), random(2, 2, 2, 9, 4)
    settings = {"num_heads": 2, "unidirectional": 1, "outputs": 2}
    expected, present = in_onnxruntime(
        "com.microsoft.Attention", X, w, bias, None, past[:, :, :, :3], **settings
    )
    y, buffer = own(
        device,
        "Attention",
        X,
        w,
        bias,
        None,
        past,
        None,
        np.int32([3]),
        past_present_share_buffer=1,
        **settings,
    )
    assert_close(y, expected)
    assert_close(buffer, np.concatenate([present, past[:, :, :, 8:]], 3))


def test_the_scores_of_cross_attention(device):
    inputs = X, random(2, 7, 8), random(2, 7, 8, seed=1)
    model, feeds = one_node("com.microsoft.MultiHeadAttention", inputs, outputs=4, num_heads=2)
    scores = helper.make_tensor_value_info(model.graph.node[0].output[3], TensorProto.FLOAT, None)
    model.graph.value_info.append(scores)
    check(model, feeds, device, optimization_level=0)
