"""ONNX Runtime's operators for decoders and for quantised models, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph, check, onnxruntime_outputs, random

MS = {"domain": "com.microsoft"}
HEADS, GROUPS, WIDTH = 4, 2, 16


def whole(dtype, low, high, *shape):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def group_query(packed=False, **attributes):
    g = Graph()
    counts = [HEADS + 2 * GROUPS] if packed else [HEADS, GROUPS, GROUPS]
    parts = [g.input(f"x{i}", ["n", "length", x * WIDTH]) for i, x in enumerate(counts)]
    past = [g.input(f"past{i}", ["n", GROUPS, "past", WIDTH]) for i in range(2)]
    lengths = g.input("last", ["n"], np.int32), g.input("total", [], np.int32)
    angles = random(32, WIDTH // 2)
    tables = (np.cos(angles), np.sin(angles)) if "do_rotary" in attributes else ()
    operands = *[*parts, None, None][:3], *past, *lengths, *tables
    y, keys, values = g.GroupQueryAttention(
        *operands, num_heads=HEADS, kv_num_heads=GROUPS, outputs=3, **attributes, **MS
    )
    return g.model(y=y, keys=keys, values=values), counts


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"packed": True, "do_rotary": 1, "scale": 0.4},
        {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 3},
        {"softcap": 1.5},
    ],
    ids=str,
)
def test_group_query_attention(device, attributes):
    model, counts = group_query(**attributes)
    engine = kiln.build(model, device=device, optimization_level=0)
    # A prompt, its continuation, a step of rows with unequal pasts, and a past with room to spare.
    for length, past, last in [(5, 0, [4, 4]), (3, 5, [7]), (1, 6, [6, 2]), (1, 12, [4, 7])]:
        inputs = {
            f"x{i}": random(len(last), length, x * WIDTH, seed=i) for i, x in enumerate(counts)
        }
        inputs |= {f"past{i}": random(len(last), GROUPS, past, WIDTH, seed=i) for i in range(2)}
        inputs |= {"last": np.array(last, np.int32), "total": np.array(max(last) + 1, np.int32)}
        outputs = engine.run(inputs)
        for name, expected in onnxruntime_outputs(model, inputs).items():
            np.testing.assert_allclose(outputs[name], expected, 0, 2e-5, err_msg=name, strict=True)


def test_attention_sinks_are_refused():
    with pytest.raises(kiln.Error, match=r"GroupQueryAttention.*no sinks"):
        kiln.build(group_query(smooth_softmax=1)[0], device="cpu")


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bits"), [(np.uint8, 4), (np.uint8, 8), (ml_dtypes.int4, 4), (ml_dtypes.uint4, 4)]
)
def test_gather_block_quantized(device, dtype, bits, has_zeros):
    limits, per_element = ml_dtypes.iinfo(dtype), 8 // bits if dtype is np.uint8 else 1
    table, zeros = (whole(dtype, limits.min, limits.max, 9, x // per_element) for x in (64, 4))
    g = Graph(opset=21)
    operands = table, g.input("ids", ["n", 3], np.int64), random(9, 4), *[zeros] * has_zeros
    y = g.GatherBlockQuantized(*operands, bits=bits, block_size=16, **MS)
    check(g.model(y=y), {"ids": np.array([[8, 0, 3], [-1, 3, 5]])}, device)


@pytest.mark.parametrize("per_gate", [False, True])
def test_dynamic_quantize_lstm(device, per_gate):
    g = Graph()
    shape = (2, 24) if per_gate else (2,)
    scale, zero = 0.003 + np.abs(random(*shape)) / 1000, np.zeros(shape, np.int8)
    w, r = whole(np.int8, -63, 64, 2, 5, 24), whole(np.int8, -63, 64, 2, 6, 24)
    operands = g.input("x", [7, 3, 5]), w, r, random(2, 48), *[None] * 4, scale, zero, scale, zero
    y = g.DynamicQuantizeLSTM(*operands, hidden_size=6, direction="bidirectional", **MS)
    # ONNX Runtime also rounds the activations to 8 bits.
    check(g.model(y=y), {"x": random(7, 3, 5)}, device, error=5e-3)


def test_quantized_attention(device):
    g = Graph()
    x, mask = g.input("x", [2, 5, 8], np.uint8), g.input("mask", [2], np.int32)
    weights, scales = whole(np.int8, -63, 64, 8, 24), 0.003 + np.abs(random(24)) / 1000
    y = g.QAttention(x, weights, random(24), 0.02, scales, mask, np.uint8(120), num_heads=2, **MS)
    check(g.model(y=y), {"x": whole(np.uint8, 0, 256, 2, 5, 8), "mask": np.int32([5, 3])}, device)
