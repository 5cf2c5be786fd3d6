"""The kernels that join an image network's layers, and those that keep it in 8 bits."""

import numpy as np
import pytest
from cuda_cases import case, convolve, detector, perceptron
from tactics import build_verified

import tensorkiln as kiln
from graphs import Graph, onnxruntime_outputs, random, relative_error

UNTIMED = {"optimization_level": 0}
INVENTED = {"calibration_method": "invent", "timing_only": True}


@pytest.fixture
def slow_memory(monkeypatch):
    """With this, 8 bits and fusions pay in small layers as they do in large ones."""
    monkeypatch.setenv("KILN_COSTS", "bytes_per_us=3e3")


def build_with(family, model):
    engine = kiln.build(model, device="cuda", precision="fp16", **UNTIMED)
    built = engine.describe()
    if not any(kernel["tactic"].startswith(family) for kernel in built["kernels"]):
        assert built["target"] != "sm_90"
        pytest.skip(f"no {family} on this card")
    return engine


def assert_alike(engine, model, x):
    got, wanted = engine.run({"x": x})["y"], onnxruntime_outputs(model, {"x": x})["y"]
    np.testing.assert_allclose(got, wanted, rtol=1e-2, atol=1e-2)


def stem_and_pool():
    g = Graph()
    weights = abs(random(64, 3, 7, 7)) / 8 + 0.01
    y = g.Conv(g.input("x", [24, 3, 60, 112]), weights, strides=[2, 2], pads=[3] * 4, name="stem")
    y = g.MaxPool(g.Relu(y), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    return g.model(y=g.ReduceMax(y, axes=[0, 1]))


@pytest.mark.gpu
def test_a_pooled_stem_keeps_an_infinity_to_its_windows_and_reports_an_overflow(slow_memory):
    model, x = stem_and_pool(), random(24, 3, 60, 112)
    engine = build_with("pooled_stem", model)
    for place in range(4):
        x[place, 1, 15 * place, 26 + place] = np.inf
    assert_alike(engine, model, x)
    with pytest.raises(kiln.Error, match=r'"stem".* overflows FP16'):
        engine.run({"x": np.full_like(x, 6e4)})


def depthwise_and_pointwise():
    g = Graph()
    x = g.MaxPool(g.input("x", [2, 64, 19, 21]), kernel_shape=[1, 2], pads=[0, 0, 0, 1])
    y = g.Conv(x, abs(random(64, 1, 3, 3)) + 0.2, group=64, pads=[1] * 4)
    y = g.Conv(g.Relu(y), random(48, 64, 1, 1) / 64)
    return g.model(y=g.MaxPool(y, kernel_shape=[1, 2]))


@pytest.mark.gpu
def test_a_separable_layer_keeps_an_infinity_to_its_channel_and_reports_an_overflow(slow_memory):
    model, x = depthwise_and_pointwise(), random(2, 64, 19, 21)
    engine = build_with("separable", model)
    x[1, 37, 7, 9:12] = -np.inf
    assert_alike(engine, model, x)
    x[0, 5, -3:, -3:] = 6e4
    with pytest.raises(kiln.Error, match="overflows FP16"):
        engine.run({"x": x})


@pytest.mark.gpu
@pytest.mark.parametrize("features", ["sm_80", "sm_90"])
def test_every_tactic_of_a_detector_in_8_bits(slow_memory, features):
    model, inputs = detector()
    options = {
        "device": "cuda",
        "precision": "int8",
        "calibration": [inputs],
        "max_features": features,
    }
    engine = kiln.build(model, verify_tactics=True, optimization_level=1, **options)
    operations = [kernel["operations"] for kernel in engine.describe()["kernels"]]
    assert all(each.endswith("quantize") for each in operations[:2])
    assert "conv+add+silu+dequantize+add+quantize" in operations  # too narrow for 8 bits itself
    assert sum(each.startswith("conv") and each.endswith("sigmoid") for each in operations) == 2
    simulated = kiln.build(model, simulate_quantization=True, **UNTIMED, **options)
    expected = onnxruntime_outputs(model, inputs)["y"]
    errors = [relative_error(e.run(inputs)["y"], expected) for e in (engine, simulated)]
    assert errors[0] < 1.5 * errors[1]


@pytest.mark.gpu
def test_a_separable_layer_stays_in_floats_and_writes_codes(slow_memory):
    g = Graph()
    x = g.Relu(convolve(g, g.input("x", [2, 64, 19, 21]), 64, 64, 1))
    x = g.Relu(g.Conv(x, random(64, 1, 3, 3) / 3, group=64, pads=[1] * 4))
    model, inputs = case(g, y=convolve(g, g.Relu(convolve(g, x, 64, 80, 1, 2)), 80, 32, 3, 4))
    options = {"device": "cuda", "precision": "int8", "calibration": [inputs], **UNTIMED}
    engine = kiln.build(model, **options)
    joined = [k for k in engine.describe()["kernels"] if k["tactic"].startswith("separable")]
    if engine.describe()["target"] != "sm_75":
        assert [kernel["operations"].endswith("quantize") for kernel in joined] == [True]
    simulated = kiln.build(model, simulate_quantization=True, **options)
    expected = onnxruntime_outputs(model, inputs)["y"]
    errors = [relative_error(e.run(inputs)["y"], expected) for e in (engine, simulated)]
    assert errors[0] < 1.5 * errors[1] < 0.05


@pytest.mark.gpu
def test_residuals_of_many_tiles_come_a_tile_ahead():
    g = Graph()
    x = g.input("x", [1, 64, 157, 181])
    y = g.Relu(g.Add(convolve(g, x, 64, 256, 1), g.Relu(convolve(g, x, 64, 256, 1, 2))))
    model, inputs = case(g, y=convolve(g, y, 256, 16, 1, 4))
    options = {"precision": "int8", "calibration": [inputs], "layer_precision": "*=int8"}
    engine, tactics = build_verified(model, device="cuda", optimization_level=2, **options)
    if engine.describe()["target"] == "sm_90":
        assert any(tactic.endswith("buffered") for tactic in tactics["verified"])
    got, wanted = engine.run(inputs)["y"], onnxruntime_outputs(model, inputs)["y"]
    assert np.linalg.norm(got - wanted, axis=1).max() < 0.3 * np.linalg.norm(wanted, axis=1).mean()


@pytest.mark.gpu
@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(7), np.uint8(8), np.int8(-3)])
def test_ties_go_to_even_before_the_zero_point_is_added(zero):
    g = Graph(21)
    x = g.MatMul(g.input("x", [80, 32], np.float16), np.eye(32, dtype=np.float16))
    model = g.model(y=g.QuantizeLinear(x, np.float16(0.5), zero))
    x = (np.arange(80 * 32) / 4 - 300).astype(np.float16).reshape(80, 32)
    limits = np.iinfo(zero.dtype)
    wanted = np.clip(np.rint(2.0 * x) + int(zero), limits.min, limits.max)
    got = kiln.build(model, device="cuda", **UNTIMED).run({"x": x})["y"]
    np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_8_bit_products_with_a_16_bit_residual_are_staged(nvrtc, tmp_path, monkeypatch, precision):
    """The other epilogue takes twice as long."""
    monkeypatch.setenv("KILN_DUMP_KERNELS", str(tmp_path))
    options = {"precision": precision, "layer_precision": f"MatMul*={precision}"}
    kiln.build(perceptron()[0], device="cpu", target="sm_90", **UNTIMED, **INVENTED, **options)
    sources = "".join(path.read_text() for path in tmp_path.glob("*.cu"))
    assert "HAS_RESIDUAL 1" in sources
    assert "STAGED 0" not in sources


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_layers_that_differ_in_their_scales_share_a_kernel(nvrtc, tmp_path, monkeypatch, target):
    def count_modules(layers):
        monkeypatch.setenv("KILN_DUMP_KERNELS", str(tmp_path / str(layers)))
        g = Graph(21)
        x = g.input("x", [8192, 128])
        for layer in range(layers):
            step = np.float32(0.03 + 0.002 * layer), np.int8(0)
            weights = (40 * random(128, 128, seed=layer)).clip(-127, 127).astype(np.int8)
            x = g.DequantizeLinear(g.QuantizeLinear(x, *step), *step)
            x = g.Relu(g.MatMul(x, g.DequantizeLinear(weights, np.float32(0.003))))
            x = g.LayerNormalization(x, random(128, seed=layer)) if layer % 2 else x
        kiln.build(g.model(y=x), device="cpu", target=target, precision="fp16", **UNTIMED)
        return len(list((tmp_path / str(layers)).glob("*.cu")))

    assert count_modules(9) == count_modules(5) > 0
