"""Packed weights on every instruction set, against NumPy's product with the dequantised weights."""

import ml_dtypes
import numpy as np
import pytest
from cpu_cases import SETS
from test_cpu_kernels import isa  # noqa: F401
from test_cuda_linear import FORMATS, packed_weights

import tensorkiln as kiln
from graphs import Graph, random, relative_error

every_set = pytest.mark.parametrize("isa", SETS, indirect=True)
ROWS = [1, 2, 3, 4, 5, 6, 7, 8, 9, 17, 40, 301]
# Rounding to 8 bits errs by 0.5% on average, and zero points off centre make a row's errors alike.
ERRORS = {0: 3e-6, 4: 1.5e-2}


def product(code, block, zeros, level, filters=75, depth=384, scale=np.float16, after=None):
    (codes, scales, zero), weights = packed_weights(code, filters, depth, block or depth, zeros)
    held = scales.astype(scale)
    weights *= np.repeat(held.astype(np.float64) / scales, block or depth, 1)
    g, attributes = Graph(21), {"code": code, "block": block or depth, "accuracy_level": level}
    x = g.input("x", ["n", depth])
    y = g.PackedMatMul(x, codes, held, zero, name="fc", domain="kiln", **attributes)
    return g.model(y=after(g, y) if after else y), weights.T


def build(model, tactics=("packed",), **options):
    engine = kiln.build(model, device="cpu", **options)
    assert any(kernel["tactic"].startswith(tactics) for kernel in engine.describe()["kernels"])
    return engine


@every_set
@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("level", ERRORS)
@pytest.mark.parametrize(("code", "block", "zeros"), FORMATS)
def test_every_format_and_count_of_rows(code, block, zeros, level):
    scale = [np.float16, np.float32, ml_dtypes.bfloat16][FORMATS.index((code, block, zeros)) % 3]
    model, weights = product(code, block, zeros, level, scale=scale)
    engine = build(model, threads=1)
    for rows in ROWS:
        x = random(rows, 384)
        assert relative_error(engine.run({"x": x})["y"], x @ weights) < ERRORS[level], rows


EPILOGUES = {
    "in registers": (
        lambda g, y: g.Relu(g.Add(g.Add(y, random(530)), g.input("r", ["n", 530]))),
        lambda y, r: np.maximum(y + random(530) + r, 0),
    ),
    "in a nest": (
        lambda g, y: g.Mul(g.Abs(g.Add(y, random(530))), g.input("r", ["n", 530])),
        lambda y, r: np.abs(y + random(530)) * r,
    ),
}


@every_set
@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("level", ERRORS)
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_deep_products_with_epilogues_on_any_threads(epilogue, level):
    after, reference = EPILOGUES[epilogue]
    model, weights = product("uint4", 128, "whole", level, 530, 1152, after=after)
    engines = [build(model, threads=threads) for threads in (1, 3)]
    for rows in (0, 1, 11, 300):
        inputs = {"x": random(rows, 1152), "r": random(rows, 530)}
        one, three = (engine.run(inputs)["y"] for engine in engines)
        assert relative_error(one, reference(inputs["x"] @ weights, inputs["r"])) < ERRORS[level]
        np.testing.assert_array_equal(one, three)


@every_set
@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("level", ERRORS)
@pytest.mark.parametrize("code", ["uint4", "int8"])
def test_extremes_do_not_saturate_and_a_nan_keeps_to_its_row(code, level):
    codes = np.full((9, 32 if code == "uint4" else 64), 255 if code == "uint4" else 128, np.uint8)
    g, attributes = Graph(21), {"code": code, "block": 64, "accuracy_level": level}
    operands = g.input("x", ["n", 64]), codes, np.ones((1, 1), np.float32)
    engine = build(g.model(y=g.PackedMatMul(*operands, domain="kiln", **attributes)))
    for repeats in (1, 7):
        x = np.float32([1, -1, 0, 2**-70, 2**70, 1] * repeats)[:, None].repeat(64, 1)
        x[5, 37] = np.nan
        expected = x.sum(1, keepdims=True).repeat(9, 1) * (15 if code == "uint4" else -128)
        np.testing.assert_allclose(engine.run({"x": x})["y"], expected, 1e-6)


@every_set
@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("block", [16, 32])
@pytest.mark.parametrize(
    ("code", "low", "high"),
    [("int8", -32, 31), ("uint8", 0, 63), ("int8", -33, 32), ("uint8", 0, 64)],
)
def test_bytes_of_six_bits_and_just_over_are_exact(code, low, high, block):
    dice = np.random.default_rng(0)
    codes = dice.integers(low + 1, high, (37, 192))
    codes[-2], codes[-1] = low, high
    scales, zeros = (dice.integers(1, 9, (37, 192 // block)).astype(np.float16) for _ in range(2))
    g, attributes = Graph(21), {"code": code, "block": block, "accuracy_level": 4}
    operands = g.input("x", ["n", 192]), codes.astype(np.uint8), scales, zeros
    engine = build(g.model(y=g.PackedMatMul(*operands, domain="kiln", **attributes)))
    weights = (codes - zeros.repeat(block, 1)) * scales.repeat(block, 1)
    for rows in (2, 5, 11):
        x = dice.integers(-127, 128, (rows, 192)).astype(np.float32)
        x[:, ::16], x[0], x[1] = 127, 127, -127
        assert relative_error(engine.run({"x": x})["y"], x @ weights.T) < 1e-6


@pytest.mark.parametrize("isa", sorted(set(SETS) - {"neon", "portable"}), indirect=True)
@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(("code", "low", "block"), [("int8", -32, 16), ("uint8", 0, 128)])
def test_bytes_of_six_bits_are_held_in_six(code, low, block):
    dice = np.random.default_rng(0)
    codes = dice.integers(low, low + 64, (253, 1152))
    scales = dice.uniform(0.5, 2, (253, 1152 // block)).astype(np.float16)
    g, attributes = Graph(21), {"code": code, "block": block, "accuracy_level": 4}
    operands = g.input("x", ["n", 1152]), codes.astype(np.uint8), scales
    engine = build(g.model(y=g.PackedMatMul(*operands, domain="kiln", **attributes)))
    assert engine.describe()["weight_bytes"] < 0.78 * codes.size + scales.nbytes
    for rows in (1, 9, 45):
        x = random(rows, 1152)
        expected = x @ (codes * scales.repeat(block, 1).astype(np.float64)).T
        assert relative_error(engine.run({"x": x})["y"], expected) < ERRORS[4]


@every_set
@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize(("dtype", "element"), [(np.float16, 10), (ml_dtypes.bfloat16, 16)])
def test_weights_of_16_bits_are_read_as_they_are(dtype, element, turned):
    g, w = Graph(21), (random(608, 450) * np.logspace(-7, 0, 450)).astype(dtype)
    x = g.Cast(g.input("x", ["n", 608]), to=element)
    y = g.Gemm(x, w.T.copy(), transB=1) if turned else g.MatMul(x, w)
    engine = build(g.model(y=g.Cast(y, to=1)), ("packed", "amx"))
    assert engine.describe()["weight_bytes"] < 1.3 * w.nbytes
    for rows in ROWS:
        x = random(rows, 608).astype(dtype).astype(np.float32)
        expected = x @ w.astype(np.float64)
        error = np.abs(engine.run({"x": x})["y"] - expected) / np.logspace(-7, 0, 450)
        assert error[:, 225:].max() < 130 * float(ml_dtypes.finfo(dtype).eps), rows
        assert error.max() < 1, rows


@pytest.mark.parametrize("isa", ["avx2", "neon-dot"], indirect=True)
@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(
    ("level", "options", "rounds"),
    [
        (0, {}, False),
        (3, {}, False),
        (4, {}, True),
        (0, {"precision": "int8"}, True),
        (0, {"layer_precision": {"fc": "int8"}}, True),
        (4, {"layer_precision": {"fc": "fp32"}}, False),
    ],
)
def test_the_input_is_rounded_only_where_that_is_allowed(level, options, rounds):
    model, weights = product("uint4", 32, "same", level)
    x = random(3, 384)
    y = build(model, verify_tactics=True, **options).run({"x": x})["y"]
    assert (relative_error(y, x @ weights) > 1e-4) == rounds
