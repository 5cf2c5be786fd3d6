"""What a target makes of quantised layers, by the reference evaluation."""

import numpy as np
import onnx
import pytest
from probing import assert_close, optimized, probe, random_inputs

from graphs import Graph, check, random, relative_error


def conv(g, x, channels=64, filters=64, size=3, **attributes):
    depth = channels // attributes.get("group", 1)
    weights = random(filters, depth, size, size, seed=len(g.nodes)) / size / depth**0.5
    return g.Conv(x, weights, random(filters) / 4, pads=[size // 2] * 4, **attributes)


def calibrated(model, stage, precision="int8", **options):
    """The model at a stage, after checking it against its own floats and the portable graph."""
    inputs = random_inputs(model, 1)
    portable = probe(model, "portable", inputs, precision=precision, **options)
    after = probe(model, stage, inputs, precision=precision, **options)
    floats = probe(model, "lowered", inputs).outputs["y"]
    simulated = relative_error(portable.outputs["y"], floats)
    assert relative_error(after.outputs["y"], floats) <= 1.2 * simulated < 0.1
    return after


def types(probed, op):
    return [node.dtype for node in probed.all(op)]


def test_a_network_stays_in_eight_bits_between_its_layers():
    g = Graph()
    x = g.MaxPool(
        g.Relu(conv(g, g.input("x", [1, 3, 12, 12]), 3)), kernel_shape=[2, 2], strides=[2, 2]
    )
    block = g.Relu(g.Add(conv(g, g.Relu(conv(g, x))), x))
    after = calibrated(g.model(y=conv(g, g.Concat(x, block, axis=1), 128)), "cpu")
    assert types(after, "conv") == ["float32", "int32", "int32", "int32"]
    assert types(after, "pool") == types(after, "concat") == ["uint8"]
    assert after.ops.count("quantize") == 3
    assert after.ops.count("dequantize") == 1  # the residual


@pytest.mark.parametrize(("stage", "dtype"), [("cpu", "int32"), ("sm_90", "float32")])
@pytest.mark.parametrize(("group", "pinned"), [(2, {}), (64, {"layer_precision": "Conv*=int8"})])
def test_grouped_and_depthwise_layers_have_eight_bits_on_a_cpu(stage, dtype, group, pinned):
    g = Graph()
    x = g.Relu(conv(g, g.input("x", [1, 64, 7, 7]), size=1))
    x = g.Relu(conv(g, x, group=group))
    after = calibrated(g.model(y=conv(g, x, size=1)), stage, **pinned)
    assert types(after, "conv")[1] == dtype


def test_layers_that_would_not_gain_stay_in_floats():
    g = Graph()
    x = g.Relu(conv(g, g.input("x", [1, 64, 6, 6]), group=64))
    gated = g.Mul(x, g.Sigmoid(g.GlobalAveragePool(x)))
    model = g.model(y=conv(g, gated, 64, 16, 1))
    assert "quantize" in probe(model, "portable", random_inputs(model), precision="int8").ops
    assert "quantize" not in calibrated(model, "sm_90").ops
    assert types(calibrated(model, "sm_90", layer_precision="Conv5=int8"), "conv")[1] == "int32"


@pytest.mark.parametrize(
    ("stage", "used"), [("sm_90", True), ("sm_89", True), ("sm_80", False), ("cpu", False)]
)
def test_fp8_is_used_where_there_are_instructions_for_it(stage, used):
    g = Graph()
    x = g.LayerNormalization(g.input("x", [1, 2048]), random(2048))
    after = calibrated(g.model(y=g.MatMul(x, random(2048, 2048))), stage, "fp16+fp8")
    assert ("float8" in after.only("matmul").text) == used


def test_residuals_and_gates_between_eight_bit_layers_are_stored_in_sixteen_bits():
    g = Graph()
    x = g.input("x", [4, 64])
    for block in range(3):
        normal = g.LayerNormalization(x, random(64))
        gate, value = (g.MatMul(normal, random(64, 64, seed=2 * block + i) / 8) for i in (0, 1))
        x = g.Add(g.MatMul(g.Mul(g.Relu(gate), value), random(64, 64, seed=9 + block) / 32), x)
    model = g.model(y=g.MatMul(x, random(64, 64)))
    after = calibrated(model, "sm_90", "fp16+fp8", layer_precision="MatMul*=fp8")
    gates, residuals = 3, 2
    assert types(after, "cast").count("float32") == gates + residuals


def through(g, x, scale, zero):
    return g.DequantizeLinear(g.QuantizeLinear(x, scale, zero), scale, zero)


def stored(g, shape, axis, dtype=np.int8, zero=0):
    weights = np.clip(random(*shape) * 30 + zero, np.iinfo(dtype).min, np.iinfo(dtype).max)
    scales = (abs(random(shape[axis])) + 1) / 1000
    return g.DequantizeLinear(
        weights.astype(dtype), scales, np.full(shape[axis], zero, dtype), axis=axis
    )


ZERO_POINTS = [np.int8(0), np.int8(-128), np.int8(-20), np.uint8(0), np.uint8(128), np.uint8(7)]


@pytest.mark.parametrize("zero", ZERO_POINTS, ids=lambda zero: f"{zero.dtype}:{zero}")
def test_a_models_own_scales_run_as_integers(device, zero):
    g = Graph()
    x = g.MaxPool(through(g, g.input("x", [2, 16, 6, 6]), 0.03, zero), kernel_shape=[2, 2])
    y = g.Conv(x, stored(g, (32, 16, 3, 3), 0), random(32), pads=[1] * 4, strides=[2, 1])
    rows = g.Flatten(through(g, g.Relu(y), 0.05, zero))
    y = g.Gemm(rows, stored(g, (16, 480), 0, np.uint8, 128), transB=1)
    after = optimized(g, y, stage="sm_90" if device == "cuda" else "cpu", error=2e-3)
    assert types(after, "conv") == types(after, "matmul") == ["int32"]
    model = g.model(y=y)
    check(model, random_inputs(model), device, 2e-3)


@pytest.mark.parametrize(("stage", "widened"), [("sm_89", 0), ("sm_80", 2)])
def test_a_models_own_fp8_goes_from_layer_to_layer(stage, widened):
    g = Graph(21)
    zero = np.zeros((), onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.FLOAT8E4M3FN))
    x = g.input("x", [32, 64])
    for seed in range(2):
        weights = through(g, g.constant(random(64, 64, seed=seed)), 0.01, zero)
        x = g.Relu(g.MatMul(through(g, x, 0.1, zero), weights))
    assert optimized(g, x, stage=stage).ops.count("dequantize") == widened


def test_weights_too_wide_for_int8_stay_in_floats():
    g = Graph()
    weights = g.DequantizeLinear(np.arange(256, dtype=np.uint8).reshape(16, 16), 0.01, np.uint8(10))
    after = optimized(
        g, g.MatMul(through(g, g.input("x", [2, 16]), 0.03, np.int8(0)), weights), stage="cpu"
    )
    assert after.ops == ["quantize", "dequantize", "matmul"]


def test_forced_layers_give_the_numbers_of_their_simulation():
    g = Graph()
    model = g.model(y=g.Tanh(conv(g, g.input("x", [1, 16, 5, 5]), 16, 16)))
    options = {"inputs": random_inputs(model), "precision": "int8", "layer_precision": "*=int8"}
    after = probe(model, "cpu", **options)
    assert types(after, "conv") == ["int32"]
    assert_close(after.outputs, probe(model, "portable", **options).outputs, 1e-6)


@pytest.mark.parametrize(
    ("size", "stage", "dtype"),
    [(1, "portable", "uint8"), (3, "portable", "int8"), (3, "cpu", "uint8")],
)
def test_silu_spends_codes_below_its_minimum_only_where_a_gpu_would_pad_it(size, stage, dtype):
    g = Graph()
    x = conv(g, g.input("x", [1, 3, 8, 8]), 3)
    after = calibrated(g.model(y=conv(g, g.Mul(x, g.Sigmoid(x)), size=size)), stage)
    assert types(after, "quantize")[0] == dtype
    assert stage != "cpu" or after.ops[-4:] == ["conv", "cast", "mul", "add"]


def test_a_residual_and_a_concat_after_silu_keep_one_unsigned_grid_on_a_cpu():
    g = Graph()

    def layer(x, channels=64):
        x = conv(g, x, channels)
        return g.Mul(x, g.Sigmoid(x))

    x = layer(g.input("x", [1, 3, 12, 12]), 3)
    after = calibrated(g.model(y=layer(g.Concat(x, g.Add(layer(x), x), axis=1), 128)), "cpu")
    assert types(after, "quantize") == ["uint8"] * 2
    assert types(after, "concat") == ["uint8"]


@pytest.mark.parametrize(("stage", "widened"), [("sm_90", 1), ("cpu", 0)])
def test_a_gpu_averages_a_layers_result_from_eight_bits(stage, widened):
    g = Graph()
    x = g.Relu(conv(g, g.input("x", [1, 3, 6, 6]), 3))
    model = g.model(y=g.GlobalAveragePool(g.Relu(conv(g, x))))
    assert calibrated(model, stage, layer_precision="Conv2=int8").ops.count("dequantize") == widened
    assert "quantize" not in calibrated(model, "sm_90").ops


@pytest.mark.parametrize(("least", "shared"), [(0.1, True), (1e-3, False)])
def test_fp8_filters_share_a_scale_unless_they_differ_widely(least, shared):
    g = Graph()
    weights = random(64, 64) * np.geomspace(least, 1, 64, dtype=np.float32)
    model = g.model(y=g.MatMul(g.input("x", [8, 64]), weights))
    after = calibrated(model, "sm_90", "fp32+fp8", layer_precision="*=fp8")
    assert ("[1, 64]" not in after.only("mul").text) == shared


def test_a_layer_left_in_floats_gets_its_large_channels_back():
    g = Graph()
    x = g.Mul(g.input("x", [512, 32]), np.where(np.arange(32) == 5, 100, 1).astype(np.float32))
    model = g.model(y=g.MatMul(x, random(32, 16)))
    inputs = random_inputs(model)
    portable = probe(model, "portable", inputs, precision="int8")
    assert "float32[1, 32]" in portable.all("quantize")[0].text
    after = probe(model, "sm_90", inputs, precision="int8")
    assert after.ops == ["mul", "matmul"]
    assert_close(after.outputs, probe(model, "lowered", inputs).outputs, 1e-6)


@pytest.fixture
def slow_memory(monkeypatch):
    """With this, 8 bits pay in small layers as they do in large ones."""
    monkeypatch.setenv("KILN_COSTS", "bytes_per_us=3e3")


def silu(g, x):
    return g.Mul(x, g.Sigmoid(x))


@pytest.mark.parametrize(("activate", "folded"), [(lambda g, x: g.Relu(x), True), (silu, False)])
def test_a_gpu_folds_the_next_scale_into_a_layer_unless_its_activation_bends(activate, folded):
    g = Graph()
    x = g.Relu(conv(g, g.input("x", [1, 3, 6, 6]), 3))
    model = g.model(y=conv(g, activate(g, g.Add(conv(g, x), x))))
    after = calibrated(model, "sm_90", layer_precision="Conv*=int8")
    assert ("fold-output-scale" in after.rules) == folded


@pytest.mark.parametrize(("stage", "layers"), [("sm_90", 4), ("cpu", 5)])
def test_a_projection_joins_the_last_layer_of_its_block_on_a_gpu(slow_memory, stage, layers):
    g = Graph()
    x = g.Relu(conv(g, g.input("x", [1, 3, 16, 16]), 3, 32))
    y = g.Relu(g.Mul(conv(g, x, 32, 32), 8.0))
    y = g.Add(g.Mul(conv(g, y, 32, 64, 1), 0.125), conv(g, x, 32, 64, 1))
    after = calibrated(g.model(y=conv(g, g.Relu(y))), stage)
    assert types(after, "conv") == ["float32"] + ["int32"] * (layers - 1)


def test_a_layer_too_narrow_for_eight_bits_takes_its_residual_in_them(slow_memory):
    g = Graph()
    x = silu(g, conv(g, g.input("x", [1, 3, 16, 16]), 3, 16))
    y = g.Add(silu(g, conv(g, silu(g, conv(g, x, 16, 8)), 8, 16)), x)
    after = calibrated(g.model(y=conv(g, g.Concat(x, y, axis=1), 32)), "sm_90", "fp16+int8")
    assert types(after, "conv") == ["float16", "int32", "float16", "int32"]
    assert after.ops.count("quantize") == 2
    assert after.ops.count("dequantize") == 1
