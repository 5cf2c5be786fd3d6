"""kiln check, and tensorkiln.check."""

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from graphs import Graph, random


def network(gain=1.0):
    """With a large gain, "amplify" leaves FP16's range and "restore" comes back into it."""
    g = Graph()
    y = g.Relu(g.MatMul(g.input("x", [4, 32]), random(32, 32) * np.float32(gain), name="first"))
    y = g.Relu(g.MatMul(y, random(32, 32, seed=1) * np.float32(gain), name="amplify"))
    y = g.MatMul(y, random(32, 8) / np.float32(gain), name="restore")
    return g.model(y=g.LayerNormalization(y, np.ones(8, np.float32)))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_sound_model_passes(command, tmp_path, device, precision):
    onnx.save(network(), tmp_path / "model.onnx")
    result = command(
        "check", tmp_path / "model.onnx", "--device", device, "--precision", precision, "--all"
    )
    may_chain = device == "cuda" and precision == "fp16"  # which stores one tensor fewer
    counts = [3, 4] if may_chain else [4]
    assert any(f"agrees with the reference ({n} stored" in result.stdout for n in counts)


def test_a_planted_overflow_is_named(command, tmp_path, device):
    onnx.save(network(80), tmp_path / "model.onnx")
    arguments = ["check", tmp_path / "model.onnx", "--device", device, "--precision", "fp16"]
    assert 'node "amplify" (MatMul) overflows float16' in command(*arguments, status=1).stderr
    command(*arguments, "--layer-precision", "*=fp32")


@pytest.mark.parametrize("reference", ["kiln", "onnxruntime"])
def test_from_python(device, reference):
    sound = kiln.check(network(), {"x": random(4, 32)}, device=device, reference=reference)
    assert sound.fault is None
    assert [row.tensor for row in sound.tensors if row.is_output] == ["y"]
    assert 0 < max(row.error for row in sound.tensors) < 1e-5
    assert (
        kiln.check(network(80), device=device, precision="fp16", reference=reference).layer
        == "amplify"
    )


def test_the_first_tensor_past_the_error_is_named(device):
    report = kiln.check(network(), device=device, precision="bf16", max_error=1e-4)
    assert "first to differ" in report.fault
    assert report.layer == next(row.layer for row in report.tensors if row.error > 1e-4)


def test_a_model_that_gives_nan_by_itself_is_told_apart():
    g = Graph()
    y = g.Log(g.MatMul(g.input("x", [4, 8]), random(8, 8)), name="logarithm")
    report = kiln.check(g.model(y=g.MatMul(y, random(8, 2))), device="cpu")
    assert report.layer == "logarithm"
    assert "in the reference" in report.fault


def test_a_plan_is_refused_with_the_remedy(command, tmp_path):
    kiln.build(network(), device="cpu").save(tmp_path / "model.plan")
    assert "give the model" in command("check", tmp_path / "model.plan", status=1).stderr


def test_an_input_that_is_taken_as_bytes(device):
    g = Graph()
    model = g.model(y=g.Relu(g.Conv(g.input("x", [1, 3, 8, 8]), random(4, 3, 3, 3))))
    pixels = np.arange(192, dtype=np.uint8).reshape(1, 8, 8, 3)
    report = kiln.check(model, {"x": pixels}, device=device, image_input={"x": "127:0.01"})
    assert report.fault is None
    assert report.tensors[-1].error < 1e-5
