"""Choosing other inputs and outputs among a model's tensors."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from graphs import random
from runs import parsed

W, X = random(4, 3), random(2, 4)
HIDDEN = np.maximum(X @ W, 0)


def model(first="Identity"):
    whole = parsed(
        f"""g (float[n,4] x, float[n,3] skip) => (float[n,3] y) {{
          start = {first}(x)
          product = MatMul(start, w)
          hidden = Relu(product)
          left, right = Split<axis = 1>(hidden, parts)
          joined = Concat<axis = 1>(right, left)
          y = Add(joined, skip)
        }}""",
        w=W,
        parts=[1, 2],
    )
    whole.graph.node[2].name = "activation"
    return whole


def test_other_outputs(device):
    engine = kiln.build(model(), device=device, outputs=["hidden", "product:float16"])
    assert list(engine.inputs) == ["x"]
    results = engine.run({"x": X})
    assert (list(results), results["product"].dtype) == (["hidden", "product"], np.float16)
    np.testing.assert_allclose(results["hidden"], HIDDEN, 1e-5)


def test_other_inputs_keep_their_open_sizes(device):
    engine = kiln.build(model(), device=device, inputs="hidden")
    assert engine.inputs == {"hidden": (np.float32, (-1, 3)), "skip": (np.float32, (-1, 3))}
    y = engine.run({"hidden": HIDDEN, "skip": HIDDEN})["y"]
    np.testing.assert_allclose(y, np.roll(HIDDEN, -1, 1) + HIDDEN)


def test_one_of_a_nodes_outputs_as_an_input(device):
    engine = kiln.build(model(), device=device, inputs=["left"], outputs=["joined"])
    joined = engine.run({"left": X[:, :1], "x": X})["joined"]
    np.testing.assert_allclose(joined, np.hstack([HIDDEN[:, 1:], X[:, :1]]), 1e-5)


@pytest.mark.parametrize("shapes", [{"x": (5, 4)}, {"hidden": (5, 3)}])
def test_a_shape_on_either_side_of_the_cut(shapes):
    engine = kiln.build(model(), device="cpu", inputs="hidden", outputs="left", shapes=shapes)
    assert (list(engine.inputs), engine.outputs["left"].shape) == (["hidden"], (5, 1))


def test_cutting_off_a_node_that_is_not_supported():
    options = {"device": "cpu", "outputs": "hidden"}
    with pytest.raises(kiln.Error, match=r"--inputs start:float32 --shape start=(?s:.*)Mystery"):
        kiln.build(model("Mystery"), inputs="start", **options)
    engine = kiln.build(
        model("Mystery"), inputs="start:float32", shapes={"start": (2, 4)}, **options
    )
    np.testing.assert_allclose(engine.run({"start": X})["hidden"], HIDDEN, 1e-5)


def test_names_with_commas_and_colons():
    whole = model()
    for node in whole.graph.node:
        for names in (node.input, node.output):
            names[:] = [{"hidden": "a,b", "left": "left:0"}.get(name, name) for name in names]
    engine = kiln.build(whole, device="cpu", outputs=["a,b", "left:0, right"])
    assert list(engine.outputs) == ["a,b", "left:0", "right"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": "hiden"}, '--outputs: the model has no tensor "hiden"'),
        ({"inputs": "activation"}, 'is a node.*its output "hidden"'),
        ({"outputs": "hidden:float"}, 'no tensor "hidden:float"'),
    ],
)
def test_a_wrong_name_is_refused(options, message):
    with pytest.raises(kiln.Error, match=message):
        kiln.build(model(), device="cpu", **options)


def test_a_plan_cannot_be_cut(tmp_path):
    kiln.build(model(), device="cpu").save(tmp_path / "model.plan")
    with pytest.raises(kiln.Error, match="from the model"):
        kiln.build(tmp_path / "model.plan", device="cpu", outputs="hidden")


def test_from_the_command(tmp_path):
    onnx.save(model(), tmp_path / "model.onnx")
    line = "build model.onnx -o cut.plan --device cpu --inputs product --outputs left,right"
    subprocess.run([sys.executable, "-m", "tensorkiln", *line.split()], cwd=tmp_path, check=True)
    results = kiln.load(tmp_path / "cut.plan", device="cpu").run({"product": X @ W})
    np.testing.assert_array_equal(np.hstack(list(results.values())), HIDDEN)
