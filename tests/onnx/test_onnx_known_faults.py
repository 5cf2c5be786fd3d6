"""The smallest graphs that show faults which other inference engines have had."""

import numpy as np
import onnx
import pytest
from onnx import helper

import tensorkiln as kiln
from graphs import Graph, random

LARGEST = np.iinfo(np.int64).max


def floats(values):
    return np.array(values, np.float32)


def run(model, device, precision=None, **inputs):
    return kiln.build(model, device=device, precision=precision).run(inputs)["y"]


def test_a_spelled_out_layer_norm_does_not_overflow_fp16(device):
    g = Graph()
    x = g.input("x", [1, 4, 768])
    centered = g.Sub(x, g.ReduceMean(x, axes=[-1]))
    variance = g.ReduceMean(g.Pow(centered, 2.0), axes=[-1])
    model = g.model(y=g.Div(centered, g.Sqrt(g.Add(variance, 1e-5))))
    y = run(model, device, "fp16", x=300 * np.sign(random(1, 4, 768)))
    np.testing.assert_allclose(y.var(axis=-1), 1, rtol=1e-2)


def test_a_huge_mask_factor_survives_fp16(device):
    g = Graph()
    penalty = g.Mul(g.Sub(1.0, g.input("mask", [4])), -1e12)
    model = g.model(y=g.Softmax(g.Add(g.input("scores", [4]), penalty)))
    y = run(model, device, "fp16", scores=floats([1, 1, 5, 5]), mask=floats([1, 1, 0, 0]))
    np.testing.assert_allclose(y, [0.5, 0.5, 0, 0], atol=1e-3)


@pytest.mark.parametrize("mask_is_input", [False, True])
def test_a_fully_masked_row_is_uniform_in_fp16(device, mask_is_input):
    mask = floats([[0] * 4, [np.finfo(np.float32).min] * 4])
    g = Graph()
    scores = g.input("scores", [2, 4])
    model = g.model(y=g.Softmax(g.Add(scores, g.input("mask", [2, 4]) if mask_is_input else mask)))
    inputs = {"mask": mask} if mask_is_input else {}
    y = run(model, device, "fp16", scores=np.full((2, 4), -20, np.float32), **inputs)
    np.testing.assert_allclose(y, 0.25, atol=1e-3)


@pytest.mark.parametrize("size", [5, "n"])
@pytest.mark.parametrize(
    ("start", "end", "step", "expected"),
    [
        (-1, -LARGEST, -1, [4, 3, 2, 1, 0]),
        (-1, -LARGEST - 1, -2, [4, 2, 0]),
        (1, LARGEST, 1, [1, 2, 3, 4]),
    ],
)
def test_slices_to_the_end(device, size, start, end, step, expected):
    g = Graph()
    model = g.model(y=g.Slice(g.input("x", [size]), [start], [end], [0], [step]))
    assert run(model, device, x=floats(range(5))).tolist() == expected


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("half_pixel", [0, 1, 3, 4]),
        ("asymmetric", [0, 2, 4, 4]),
        ("align_corners", [0, 4 / 3, 8 / 3, 4]),
    ],
)
def test_resize_follows_its_coordinate_rule(device, rule, expected):
    g = Graph()
    y = g.Resize(
        g.input("x", [2]), None, None, [4], mode="linear", coordinate_transformation_mode=rule
    )
    np.testing.assert_allclose(run(g.model(y=y), device, x=floats([0, 4])), expected, rtol=1e-6)


def test_max_pool_rounds_up(device):
    g = Graph()
    y = g.MaxPool(g.input("x", [1, 1, 6, 6]), kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
    y = run(g.model(y=y), device, x=floats(range(36)).reshape(1, 1, 6, 6))
    assert y[0, 0].tolist() == [[14, 16, 17], [26, 28, 29], [32, 34, 35]]


def test_average_pool_does_not_count_an_overhang(device):
    g = Graph(19)
    x = g.input("x", [1, 1, 9])
    y = g.AveragePool(
        x, kernel_shape=[7], strides=[3], pads=[3, 3], ceil_mode=1, count_include_pad=1
    )
    y = run(g.model(y=y), device, x=np.ones((1, 1, 9), np.float32))
    np.testing.assert_allclose(y[0, 0], [4 / 7, 1, 6 / 7, 3 / 6], rtol=1e-6)


@pytest.mark.parametrize("padding", [{"auto_pad": "SAME_UPPER"}, {"pads": [0, 1]}])
def test_conv_transpose_crops_the_right_side(device, padding):
    g = Graph()
    y = g.ConvTranspose(g.input("x", [1, 1, 3]), floats([[[1, 10, 100]]]), strides=[2], **padding)
    y = run(g.model(y=y), device, x=floats([[[1, 2, 3]]]))
    assert y.tolist() == [[[1, 10, 102, 20, 203, 30]]]


def test_a_squeeze_that_depends_on_a_size(device):
    def branch(name, *node, **attributes):
        nodes = [helper.make_node(*node, [name], **attributes)]
        return helper.make_graph(nodes, name, [], [helper.make_empty_tensor_value_info(name)])

    g = Graph(11)
    is_one = g.Equal(g.Gather(g.Shape(g.input("x", [2, "n"])), 1), 1)
    squeezed, kept = branch("a", "Squeeze", ["x"], axes=[1]), branch("b", "Identity", ["x"])
    model = g.model(y=g.If(is_one, then_branch=squeezed, else_branch=kept, name="choice"))

    engine = kiln.build(model, device=device)
    np.testing.assert_array_equal(
        engine.run({"x": random(2, 1)})["y"], random(2, 1)[:, 0], strict=True
    )
    np.testing.assert_array_equal(engine.run({"x": random(2, 3)})["y"], random(2, 3), strict=True)


def test_nonzero_as_an_output_changes_size(device):
    g = Graph()
    engine = kiln.build(g.model(y=g.NonZero(g.Greater(g.input("x", [8]), 0.0))), device=device)
    for positions in ([1, 4, 6], [], list(range(8))):
        x = floats([1 if i in positions else -1 for i in range(8)])
        assert engine.run({"x": x})["y"].tolist() == [positions]


def test_no_detections_reach_reduce_max(device):
    g = Graph(20)
    kept = g.Gather(g.input("boxes", [5, 4]), g.input("indices", ["n"], np.int64))
    model = g.model(y=g.ReduceMax(kept, keepdims=0))
    assert run(model, device, boxes=random(5, 4), indices=np.zeros(0, np.int64)) == -np.inf


def test_an_image_of_bytes(device):
    g = Graph()
    model = g.model(y=g.Mul(g.Cast(g.input("x", [1, 4, 4, 3], np.uint8), to=1), 1 / 255))
    x = np.linspace(0, 255, 48).astype(np.uint8).reshape(1, 4, 4, 3)
    np.testing.assert_allclose(run(model, device, x=x), x / 255, rtol=1e-6)


@pytest.mark.parametrize(("folder", "path"), [("sub", "model.onnx"), (".", "sub/model.onnx")])
def test_external_weights_are_beside_the_model(device, tmp_path, monkeypatch, folder, path):
    g = Graph()
    model = g.model(y=g.MatMul(g.input("x", [2, 32]), random(32, 16)))
    (tmp_path / "sub").mkdir()
    onnx.save(model, tmp_path / "sub/model.onnx", save_as_external_data=True, location="w.bin")
    monkeypatch.chdir(tmp_path / folder)
    np.testing.assert_allclose(
        run(path, device, x=random(2, 32)), random(2, 32) @ random(32, 16), atol=1e-5
    )


@pytest.mark.parametrize("quote", ["", "'"])
def test_shapes_for_names_with_colons(device, command, tmp_path, quote):
    g = Graph()
    model = g.model(
        y=g.Relu(g.input("input:0", ["a", 3])), z=g.Relu(g.input("onnx::Conv_1", ["b"]))
    )
    onnx.save(model, tmp_path / "model.onnx")
    shapes = f"--shapes={quote}input:0{quote}:2x3,{quote}onnx::Conv_1{quote}:7"
    command(
        "exec", "--onnx=model.onnx", shapes, "--saveEngine=a.plan", "--skipInference", cwd=tmp_path
    )
    shapes = ["--shape", "input:0=2x3", "--shape", "onnx::Conv_1=7"]
    command("build", "model.onnx", "-o", "b.plan", "--device", device, *shapes, cwd=tmp_path)
    for plan in ("a.plan", "b.plan"):
        inputs = kiln.load(tmp_path / plan, device=device).inputs
        assert {name: x.shape for name, x in inputs.items()} == {
            "input:0": (2, 3),
            "onnx::Conv_1": (7,),
        }


def test_a_weight_listed_as_an_input_is_a_constant(device):
    g = Graph()
    weight = g.input(g.constant(np.full((1, 1, 1, 1), 3, np.float32)), [1, 1, 1, 1])
    engine = kiln.build(g.model(y=g.Conv(g.input("x", [1, 1, 2, 2]), weight)), device=device)
    assert list(engine.inputs) == ["x"]
    np.testing.assert_array_equal(
        engine.run({"x": random(1, 1, 2, 2)})["y"], 3 * random(1, 1, 2, 2)
    )
