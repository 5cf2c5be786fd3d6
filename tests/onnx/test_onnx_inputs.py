"""How a model's inputs get their shapes, ranges and fixed values."""

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph, check, random


def two_inputs(first, second):
    g = Graph()
    return g.model(y=g.Concat(g.input("a", [first, 2]), g.input("b", [second, 2]), axis=0))


def test_a_range_reaches_every_size_of_its_name():
    engine = kiln.build(two_inputs("n", "n"), device="cpu", shapes={"b": (3, 2)})
    assert engine.inputs["a"].shape == (3, 2)


@pytest.mark.parametrize("name", ["?", "None", "-1", None])
def test_sizes_with_no_real_name_are_independent(name):
    check(two_inputs(name, name), {"a": random(1, 2), "b": random(4, 2)})


def test_one_name_with_two_ranges_is_two_sizes():
    shapes = {"a": (1, 2), "b": [(1, 2), (2, 2), (8, 2)]}
    check(two_inputs("n", "n"), {"a": random(1, 2), "b": random(4, 2)}, shapes=shapes)


def test_a_size_with_no_range_may_be_empty(device):
    g = Graph()
    model = g.model(y=g.Relu(g.MatMul(g.input("x", ["n", 4]), random(4, 3))))
    assert check(model, {"x": random(0, 4)}, device).run({"x": random(2, 4)})["y"].shape == (2, 3)


def test_a_shape_outside_every_profile_is_refused_with_the_range(device):
    g = Graph()
    model = g.model(y=g.Softmax(g.input("x", ["n"])))
    profiles = [{"x": [(1,), (2,), (4,)]}, {"x": [(16,), (20,), (32,)]}]
    engine = check(model, {"x": random(17)}, device, shapes=profiles)
    assert engine.run({"x": random(3)})["y"].shape == (3,)
    for size in (8, 33):
        with pytest.raises(kiln.Error, match=r'"x".*32'):
            engine.run({"x": random(size)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"c": (1, 2)}}, 'no input "c"; its inputs are "a", "b"'),
        ({"shapes": {"a": (1, 2, 3)}}, '"a" has 2 axes'),
        ({"shapes": {"a": (1, 3)}}, 'fixes axis 1 of input "a" at 2'),
        ({"fix_input": {"a": "1,2,3"}}, '"a" has 2 elements, but 3'),
        ({"fix_input": {"a": "1,two"}}, "not a list of float32 values"),
    ],
)
def test_options_that_do_not_fit_the_model(options, message):
    with pytest.raises(kiln.Error, match=message):
        kiln.build(two_inputs("n", "m"), device="cpu", **options)


def test_an_input_that_decides_an_axis_is_named_then_verified(device):
    g = Graph()
    model = g.model(y=g.ReduceSum(g.input("x", [2, 3]), g.Neg(g.input("k", [1], np.int64))))
    with pytest.raises(kiln.Error, match="--fix-input k="):
        kiln.build(model, device=device)
    engine = check(model, {"x": random(2, 3), "k": np.array([1])}, device, fix_input={"k": [1]})
    with pytest.raises(kiln.Error, match='"k"'):
        engine.run({"x": random(2, 3), "k": np.array([2])})


def test_a_shape_tensor_as_an_input(device):
    g = Graph()
    model = g.model(y=g.Reshape(g.input("x", [2, 3, 4]), g.input("shape", [2], np.int64)))
    engine = kiln.build(model, device=device)
    for shape, expected in (([6, 4], (6, 4)), ([0, -1], (2, 12)), ([-1, 1], (24, 1))):
        y = engine.run({"x": random(2, 3, 4), "shape": np.array(shape)})["y"]
        np.testing.assert_array_equal(y, random(2, 3, 4).reshape(expected))
    with pytest.raises(kiln.Error, match="Reshape0"):
        engine.run({"x": random(2, 3, 4), "shape": np.array([5, 5])})


def test_float_arithmetic_on_sizes_is_known_before_running():
    g = Graph()
    x = g.input("x", [1, 1, "h", "w"])
    scaled = g.Floor(g.Div(g.Mul(g.Cast(g.Shape(x, start=2), to=1), 1.5), 7.0))
    model = g.model(y=g.Resize(x, None, None, g.Concat([1, 1], g.Cast(scaled, to=7), axis=0)))
    engine = check(model, {"x": random(1, 1, 14, 33)})
    with pytest.raises(kiln.Error, match=r"1.+1.+3.+7"):
        engine.run({"x": random(1, 1, 14, 33)}, {"y": np.empty((1, 1, 7, 3), np.float32)})
