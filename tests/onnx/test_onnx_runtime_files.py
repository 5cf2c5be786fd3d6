"""What ONNX Runtime's optimiser and quantisers leave in a file gives what it gives there."""

import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

import tensorkiln as kiln
from graphs import Graph, check, random
from nodes import assert_close, run

IMAGE = {"x": random(2, 3, 12, 12)}


def convolution(g, x, channels, filters, size=3, **settings):
    w = random(filters, channels, size, size) / (size * channels**0.5)
    return g.Conv(x, w, random(filters) / 4, pads=[size // 2] * 4, **settings)


def network():
    """Its 20 filters are padded otherwise for each size of block."""
    g = Graph()
    x = g.Relu(convolution(g, g.input("x", ["n", 3, 12, 12]), 3, 32))
    x = g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    y = g.Clip(convolution(g, x, 1, 32, group=32), 0.0, 6.0)
    y = g.Add(convolution(g, y, 16, 32, 1, group=2), x)
    y = g.Concat(y, g.AveragePool(g.Sigmoid(y), kernel_shape=[3, 3], pads=[1] * 4), axis=1)
    large = convolution(g, g.Resize(y, None, [1.0, 1, 2, 2]), 64, 20)
    return g.model(large=large, small=g.GlobalAveragePool(y))


def optimised(model, folder):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "out.onnx"), 3
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return onnx.load(folder / "out.onnx")


def test_the_optimiser_at_its_default_level(device, tmp_path):
    check(optimised(network(), tmp_path), IMAGE, device, optimization_level=0)


def test_blocked_tensors_that_broadcast(device, tmp_path):
    g = Graph()
    x = convolution(g, g.input("x", [2, 3, 12, 12]), 3, 32)
    y = convolution(g, g.Add(x, convolution(g, g.GlobalAveragePool(x), 32, 32, 1)), 32, 20)
    check(optimised(g.model(y=y), tmp_path), IMAGE, device, optimization_level=0)


def in_blocks(w, size):
    blocks = w.reshape(len(w) // size, size, w.shape[1] // size, size, -1)
    return blocks.transpose(0, 2, 4, 3, 1).reshape(w.shape)


@pytest.mark.parametrize(("size", "filters"), [(8, 24), (16, 32)])
def test_blocks_of_either_size_on_any_processor(size, filters):
    g, blocked = Graph(), {"domain": "com.microsoft.nchwc"}
    x, w = random(1, 16, 5, 5), random(filters, 16, 3, 3)
    y = g.Conv(g.ReorderInput(g.input("x", x.shape), **blocked), in_blocks(w, size), **blocked)
    model = g.model(y=g.ReorderOutput(y, channels=20, **blocked))
    assert_close(kiln.build(model, device="cpu").run({"x": x})["y"], run("cpu", "Conv", x, w[:20]))


def test_blocks_of_an_unknown_size_are_refused():
    g = Graph()
    y = g.Conv(g.input("x", [1, 16, 5, 5]), random(16, 16, 3, 3), domain="com.microsoft.nchwc")
    with pytest.raises(kiln.Error, match="ORT_ENABLE_EXTENDED"):
        kiln.build(g.model(y=y), device="cpu")


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.samples = iter([IMAGE])

    def get_next(self):
        return next(self.samples, None)


@pytest.mark.parametrize("form", list(quantization.QuantFormat), ids=str)
def test_the_quantiser_and_then_the_optimiser(device, tmp_path, form):
    """Unsigned weights, since ONNX Runtime's sums of signed ones saturate without VNNI."""
    types = dict.fromkeys(["activation_type", "weight_type"], quantization.QuantType.QUInt8)
    quantization.quantize_static(network(), tmp_path / "q.onnx", Samples(), form, **types)
    model = optimised(onnx.load(tmp_path / "q.onnx"), tmp_path)
    assert any(node.domain == "com.microsoft" for node in model.graph.node)
    check(model, IMAGE, device, error=5e-3, optimization_level=0)
