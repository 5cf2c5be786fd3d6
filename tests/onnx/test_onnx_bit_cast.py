"""BitCast keeps every bit, a NaN's too."""

import ml_dtypes
import numpy as np
import pytest
from onnx.helper import np_dtype_to_tensor_dtype

import tensorkiln as kiln
from graphs import Graph, random

FLOATS = np.float16, np.float32, np.float64, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2


def bit_cast(g, x, dtype):
    return g.BitCast(x, to=np_dtype_to_tensor_dtype(np.dtype(dtype)))


def patterns(dtype):
    """Quiet and signalling NaNs of both signs, and a row of anything."""
    unsigned = np.dtype(f"u{np.dtype(dtype).itemsize}")
    bits = np.random.default_rng(0).integers(0, np.iinfo(unsigned).max, (3, 16), unsigned)
    bits[:2] |= np.array(np.inf, dtype).view(unsigned)
    return bits


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_bit_is_kept(device, dtype, precision):
    bits = patterns(dtype)
    signed, rows = np.dtype(f"i{bits.itemsize}"), np.array([2, 0])
    g = Graph(26)
    x, u = g.input("x", ["n", 16], dtype), g.input("u", ["n", 16], bits.dtype)
    made = bit_cast(g, u, dtype)
    cases = {
        "from": (bit_cast(g, x, signed), bits),
        "to": (made, bits),
        "moved from": (bit_cast(g, g.Gather(g.Transpose(x), rows), signed), bits.T[rows]),
        "moved to": (g.Transpose(g.Concat(made, x, axis=0)), np.tile(bits, (2, 1)).T),
        "there and back": (bit_cast(g, g.Where(bits % 2 == 1, made, x), signed), bits),
        "folded from": (bit_cast(g, g.Transpose(bits.view(dtype)), signed), bits.T),
        "folded to": (g.Gather(bit_cast(g, bits, dtype), rows), bits[rows]),
        "folded numbers": (bit_cast(g, bits >> 2, dtype), bits >> 2),
    }
    model = g.model(**{name: value for name, (value, _) in cases.items()})
    plan = kiln.build(model, device=device, precision=precision, optimization_level=0).to_bytes()
    outputs = kiln.load(plan, device=device).run({"x": bits.view(dtype), "u": bits})
    for name, (_, wanted) in cases.items():
        np.testing.assert_array_equal(outputs[name].view(bits.dtype), wanted, name)


def test_from_one_float_to_another(device):
    g, bits = Graph(26), patterns(np.float16)
    model = g.model(y=bit_cast(g, g.input("x", bits.shape, np.float16), ml_dtypes.bfloat16))
    y = kiln.build(model, device=device).run({"x": bits.view(np.float16)})["y"]
    np.testing.assert_array_equal(y.view(np.uint16), bits)


def test_arithmetic_round_it_stays_in_fp32(device):
    g, x = Graph(26), random(4, 8)
    bits = bit_cast(g, g.Mul(g.input("x", [4, 8]), 3.0), np.int32)
    doubled = bit_cast(g, g.Add(bits, np.int32(1 << 23)), np.float32)
    model = g.model(y=g.Neg(doubled), z=g.MatMul(doubled, random(8, 8)))
    outputs = kiln.build(model, device=device, precision="fp16").run({"x": x})
    np.testing.assert_array_equal(outputs["y"], x * np.float32(-6))
    np.testing.assert_allclose(outputs["z"], 6 * x @ random(8, 8), atol=0.05)
