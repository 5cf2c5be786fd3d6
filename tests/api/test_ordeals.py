"""Runs the ordeals of ordeals.c on a network with convolutions, attention and a loop."""

import numpy as np
import onnx
import pytest

import sanitizers
from graphs import Graph, onnxruntime_outputs, random

LOOP_BODY = """turn (int64 i, bool going, float[n, 32] a) => (bool again, float[n, 32] b) {
    again = Identity(going)
    b = Tanh(a)
}"""


def weights(*shape, seed=0):
    return random(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape) / 32))


@pytest.fixture
def folder(tmp_path):
    g = Graph()
    x = g.Relu(g.Conv(g.input("x", ["n", 8, 20, 20]), weights(32, 8, 3, 3), pads=[1] * 4))
    x = g.Add(x, g.Conv(x, weights(32, 1, 3, 3), group=32, pads=[1] * 4))
    x = g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    keys = g.Reshape(x, [0, 32, 100])
    x = g.LayerNormalization(g.Transpose(keys, perm=[0, 2, 1]), random(32) / 4)
    x = g.MatMul(g.Softmax(g.MatMul(x, keys)), x)
    x = g.ReduceMean(x, axes=[1], keepdims=0)
    x = g.Loop(3, True, x, body=onnx.parser.parse_graph(LOOP_BODY))
    model = g.model(y=g.TopK(g.MatMul(x, weights(32, 50)), [10], outputs=2)[0])
    images = random(4, 8, 20, 20)
    images.tofile(tmp_path / "x.bin")
    onnxruntime_outputs(model, {"x": images})["y"].tofile(tmp_path / "y.bin")
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="model.data")
    return tmp_path


def undergo(build_dir, *arguments):
    result = sanitizers.run(build_dir / "api_ordeals", *map(str, arguments))
    assert result.returncode == 0, result.stderr[-8000:]


def test_eight_threads_run_while_two_build(build_dir, folder, device):
    undergo(build_dir, "eight_run_while_two_build", folder, device, 100)


@pytest.mark.slow
@sanitizers.needs_clang
def test_threads_do_not_race(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    undergo(
        sanitizers.build("threads", "api_ordeals"), "eight_run_while_two_build", folder, "cpu", 4
    )


def test_any_allocation_may_fail(build_dir, folder):
    undergo(build_dir, "any_allocation_may_fail", folder, "cpu", 1)
    assert not list(folder.glob(".*"))


def test_full_host_memory_is_survived(build_dir, folder):
    undergo(build_dir, "the_device_fills_up", folder, "cpu", 1)


@pytest.mark.gpu
@pytest.mark.slow
def test_a_full_gpu_is_survived(build_dir, folder):
    """Nothing else may use the GPU meanwhile."""
    undergo(build_dir, "the_device_fills_up", folder, "cuda", 1)
