"""Linear layers of few rows, and packed weights: every candidate against the reference evaluation,
and the engine against NumPy's product with the dequantised weights."""

import ml_dtypes
import numpy as np
import pytest
from tactics import build_verified

import tensorkiln as kiln
from graphs import Graph, check, random, relative_error

pytestmark = pytest.mark.gpu
TYPES = {"fp32": (1, 1e-5), "fp16": (10, 2e-3), "bf16": (16, 1.5e-2)}


def packed_weights(code, filters, depth, block, zeros):
    """The operands of PackedMatMul, and the weights that they stand for."""
    rng = np.random.default_rng([filters, depth])
    bits = 4 if code.endswith("4") else 8
    raw = rng.integers(0, 2**bits, (filters, depth), np.uint8)
    if code == "e4m3":
        raw[raw & 0x7F == 0x7F] = 0
        values = raw.view(ml_dtypes.float8_e4m3fn).astype(np.float64)
    else:
        values = raw - (raw >> bits - 1) * 2.0**bits * code.startswith("int")
    shape = (filters, depth // block)
    scales = (rng.uniform(0.5, 1.5, shape) / 2**bits).astype(np.float16)
    zero = {
        None: None,
        "same": np.full((1, 1), 2 ** (bits - 1), np.uint8),
        "whole": rng.integers(0, 2**bits, shape, np.uint8),
        "real": rng.uniform(0, 2**bits, shape).astype(np.float32),
    }[zeros]
    weights = (values.reshape(*shape, block) - (0 if zero is None else zero[..., None])) * scales[
        ..., None
    ]
    codes = raw if bits == 8 else raw[:, ::2] | raw[:, 1::2] << 4
    return [codes, scales, zero], weights.reshape(filters, depth)


def verify_packed(code, block, zeros, precision, rows, filters=200, depth=640, **options):
    operands, weights = packed_weights(code, filters, depth, block or depth, zeros)
    element, error = TYPES[precision]
    g = Graph(21)
    x = g.Cast(g.input("x", [rows, depth]), to=element)
    y = g.PackedMatMul(x, *operands, domain="kiln", code=code, block=block or depth)
    model = g.model(y=g.Cast(g.Add(y, g.Cast(g.input("r", [rows, filters]), to=element)), to=1))
    engine, tactics = build_verified(model, device="cuda", **options)
    inputs = {"x": random(rows, depth), "r": random(rows, filters)}
    assert relative_error(engine.run(inputs)["y"], inputs["x"] @ weights.T + inputs["r"]) < error
    return {" ".join(word for word in t.split() if word.isalpha()) for t in tactics["verified"]}


FORMATS = [
    ("uint4", 32, "same"),
    ("uint4", 128, "whole"),
    ("uint4", 32, "real"),
    ("int4", 16, None),
    ("int4", 0, None),
    ("uint8", 64, "whole"),
    ("uint8", 0, "whole"),
    ("uint8", 32, "same"),
    ("int8", 0, None),
    ("int8", 32, None),
    ("e4m3", 0, None),
    ("e4m3", 128, None),
]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(("code", "block", "zeros"), FORMATS)
def test_every_format(code, block, zeros, precision):
    families = verify_packed(code, block, zeros, precision, 7, optimization_level=1)
    assert "streaming" in families and families & {"packed wgmma", "packed mma"}


@pytest.mark.parametrize("rows", [1, 2, 3])
@pytest.mark.parametrize(
    ("code", "block", "zeros"), [*FORMATS[:5], ("int4", 64, None), FORMATS[-2]]
)
def test_the_fewest_rows(code, block, zeros, rows):
    assert "streaming" in verify_packed(code, block, zeros, "fp16", rows, optimization_level=0)


@pytest.mark.parametrize(("code", "block", "zeros"), FORMATS[1::3])
@pytest.mark.parametrize("features", ["sm_75", "sm_80"])
def test_older_cards(code, block, zeros, features):
    families = verify_packed(code, block, zeros, "fp16", 13, max_features=features)
    assert families >= {"streaming", "packed mma"}


@pytest.mark.parametrize(("code", "block", "zeros"), FORMATS[2::3])
def test_fp32_keeps_its_precision(code, block, zeros):
    assert verify_packed(code, block, zeros, "fp32", 5) == {"plain"}


@pytest.mark.parametrize(
    ("rows", "filters", "depth"),
    [(1, 2203, 96), (2, 5, 4192), (4, 1064, 1056), (33, 131, 1120), (300, 264, 416)],
)
@pytest.mark.parametrize("code", ["uint4", "int8"])
def test_every_tiling_at_odd_sizes(code, rows, filters, depth):
    verify_packed(code, 32, "whole" if code == "uint4" else None, "fp16", rows, filters, depth)


def gated_block(rows, norm, width=520, inner=776):
    g = Graph(23)
    x = g.input("x", [rows, width])
    h = g.MatMul(x, random(width, width) / 23)
    normed = g.node(norm, h, 1 + random(width) / 9, *[random(width)] * (norm[0] == "L"))
    gate, up = (g.MatMul(normed, random(width, inner, seed=i) / 23) for i in (1, 2))
    down = g.MatMul(g.Mul(g.Mul(gate, g.Sigmoid(gate)), up), random(inner, width) / 28)
    return g.model(y=g.Add(h, down))


@pytest.mark.parametrize("norm", ["RMSNormalization", "LayerNormalization"])
@pytest.mark.parametrize(("rows", "precision"), [(1, "fp16"), (3, "bf16"), (4, "fp16")])
def test_few_rows_take_in_the_norm_and_the_gate(norm, rows, precision):
    inputs = {"x": random(rows, 520)}
    options = {"precision": precision, "verify_tactics": True, "optimization_level": 1}
    engine = check(gated_block(rows, norm), inputs, "cuda", 2 * TYPES[precision][1], **options)
    assert len(engine.describe()["kernels"]) == 3


def test_one_plan_serves_any_count_of_rows_from_one_copy_of_the_weights():
    model = gated_block("rows", "RMSNormalization")
    engine = check(model, {"x": random(1, 520)}, "cuda", 4e-3, precision="fp16")
    assert engine.describe()["weight_bytes"] < 1.02 * 2 * 520 * (520 + 3 * 776)
    exact = kiln.build(model, device="cpu")
    for rows in (2, 4, 5, 8, 9, 70):
        inputs = {"x": random(rows, 520)}
        assert relative_error(engine.run(inputs)["y"], exact.run(inputs)["y"]) < 4e-3
        assert (len([k for k in engine.profile(inputs) if k.calls]) == 3) == (rows <= 4)
