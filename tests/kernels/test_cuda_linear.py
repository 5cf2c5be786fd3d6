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
    y = g.Cast(g.Add(y, g.Cast(g.input("r", [rows, filters]), to=element)), to=1)
    # With a second reader, the cast forms no compound, which would leave some families out.
    model = g.model(y=y, negated=g.Cast(g.Neg(x), to=1))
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
    families = verify_packed(code, block, zeros, precision, 11, optimization_level=1)
    assert "streaming" in families
    assert "packed mma" in families or families >= {"packed wgmma", "pipelined"}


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
    assert verify_packed(code, block, zeros, "fp32", 5) == {"plain", "loops"}


@pytest.mark.parametrize(
    ("rows", "filters", "depth"),
    [(1, 2203, 96), (2, 5, 4192), (4, 1064, 1056), (33, 131, 1120), (300, 264, 416)],
)
@pytest.mark.parametrize("code", ["uint4", "int8"])
def test_every_tiling_at_odd_sizes(code, rows, filters, depth):
    verify_packed(code, 32, "whole" if code == "uint4" else None, "fp16", rows, filters, depth)


def fp8_product(g, x, filters, depth, *, has_one_scale=False, level=4):
    (codes, scales, _), weights = packed_weights("e4m3", filters, depth, depth, None)
    if has_one_scale:
        weights, scales = weights / scales * scales[0], scales[:1]
    attributes = {"code": "e4m3", "block": depth, "accuracy_level": level}
    return g.PackedMatMul(x, codes, scales, domain="kiln", **attributes), weights


def rounded_to_fp8(x):
    scales = np.maximum(np.abs(x).max(axis=-1, keepdims=True) / np.float32(448), 1e-30)
    return (x / scales).astype(ml_dtypes.float8_e4m3fn).astype(np.float64) * scales


def on_sm_90(model, **options):
    engine = kiln.build(model, device="cuda", **options)
    if "sm_90" not in engine.describe()["target"]:
        pytest.skip("these kernels are for sm_90")
    return engine


@pytest.mark.parametrize(
    ("rows", "filters", "depth", "precision"),
    [(9, 131, 1120, "fp16"), (33, 264, 544, "bf16"), (300, 520, 288, "bf16")],
)
def test_every_fp8_tiling(rows, filters, depth, precision):
    g, element = Graph(21), TYPES[precision][0]
    y, _ = fp8_product(g, g.Cast(g.input("x", [rows, depth]), to=element), filters, depth)
    on_sm_90(
        g.model(y=g.Cast(g.Add(y, g.Cast(g.input("r", [rows, filters]), to=element)), to=1)),
        verify_tactics=True,
        optimization_level=2,
    )


@pytest.mark.parametrize("has_one_scale", [False, True])
def test_each_row_is_rounded_to_fp8_with_a_scale_of_its_own(has_one_scale):
    g = Graph(21)
    x = g.Cast(g.input("x", ["rows", 1024]), to=16)
    y, weights = fp8_product(g, x, 2040, 1024, has_one_scale=has_one_scale)
    engine = on_sm_90(
        g.model(y=g.Cast(y, to=1)), shapes={"rows": (40, 40, 300)}, optimization_level=0
    )
    for rows in (40, 290):
        x = random(rows, 1024).astype(ml_dtypes.bfloat16).astype(np.float32)
        x[:, 0] = 251 / 32  # the largest, and a prime, so that nothing lands on a tie
        x = np.ldexp(x, np.linspace(-60, 60, rows, dtype=np.int32)[:, None])
        x[0], x[1, 5], x[2, 1000] = 0, np.nan, np.inf
        y, wanted = engine.run({"x": x})["y"], rounded_to_fp8(x[3:]) @ weights.T
        assert not y[0].any() and not np.isfinite(y[1:3]).any()
        # Without the rounding this would be 0.026.
        assert max(map(relative_error, y[3:], wanted)) < 0.005


@pytest.mark.parametrize(
    ("level", "options", "is_rounded"),
    [
        (0, {"precision": "fp16"}, False),
        (0, {"precision": "int8"}, False),
        (0, {"precision": "fp8"}, True),
        (4, {"precision": "fp16"}, True),
        (4, {"precision": "fp16", "layer_precision": {"*": "fp16"}}, False),
    ],
)
def test_an_input_is_rounded_to_fp8_only_when_asked(level, options, is_rounded):
    g = Graph(21)
    y, _ = fp8_product(g, g.input("x", [1024, 1024]), 2048, 1024, level=level)
    engine = on_sm_90(g.model(y=y), optimization_level=0, **options)
    assert any("fp8" in k["tactic"] for k in engine.describe()["kernels"]) == is_rounded


@pytest.mark.parametrize(
    ("code", "block", "zeros", "norm", "rows"),
    [
        ("uint4", 32, "whole", "RMSNormalization", 20),
        ("int8", 128, None, "LayerNormalization", 50),
        ("e4m3", 0, None, "RMSNormalization", 150),
    ],
)
def test_packed_weights_take_in_the_norm_and_the_gate(code, block, zeros, norm, rows):
    g, x, gains = Graph(23), random(rows, 384) + 1, 1 + random(384) / 9
    normed = g.node(norm, g.input("x", x.shape), gains)
    operands, weights = packed_weights(code, 400, 384, block or 384, zeros)
    form = {"domain": "kiln", "code": code, "block": block or 384, "accuracy_level": 4}
    gate, up = (
        g.PackedMatMul(normed, *(w if w is None else w[half] for w in operands), **form)
        for half in (slice(200), slice(200, None))
    )
    engine = on_sm_90(
        g.model(y=g.Mul(g.Relu(gate), up)),
        precision="fp16",
        verify_tactics=True,
        optimization_level=2,
    )
    assert len(engine.describe()["kernels"]) == 1
    h = x - x.mean(axis=1, keepdims=True) * (norm[0] == "L")
    h = h / np.sqrt((h * h).mean(axis=1, keepdims=True)) * gains
    y = (rounded_to_fp8(h) if code == "e4m3" else h) @ weights.T
    wanted = np.maximum(y[:, :200], 0) * y[:, 200:]
    assert relative_error(engine.run({"x": x})["y"], wanted) < (0.015 if code == "e4m3" else 4e-3)


@pytest.mark.parametrize(("precision", "is_gated"), [("fp16", True), ("bf16", False)])
def test_large_plain_weights_are_pipelined(precision, is_gated):
    """A result in FP32 has its filters packed in another order."""
    g, filters = Graph(23), 2064 if is_gated else 4112
    x = g.input("x", ["rows", 1032])
    h = g.RMSNormalization(x, 1 + random(1032) / 9) if is_gated else x
    y = g.MatMul(h, random(1032, filters) / 32)
    if is_gated:
        y = g.Mul(g.Relu(y), g.MatMul(h, random(1032, filters, seed=1) / 32))
    options = {"precision": precision, "optimization_level": 0, "shapes": {"rows": (9, 20, 70)}}
    inputs = {"x": random(20, 1032)}
    engine = check(g.model(y=y), inputs, "cuda", 2 * TYPES[precision][1], **options)
    if "sm_90" in engine.describe()["target"]:
        assert any("pipelined" in k["tactic"] for k in engine.describe()["kernels"])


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
