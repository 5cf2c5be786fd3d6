"""How a model's inputs get their shapes, ranges and fixed values."""

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph, check, random, relative_error
from runs import agrees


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


def test_one_name_for_lengths_that_the_model_never_relates(device):
    agrees(two_inputs("n", "n"), [{"a": random(1, 2), "b": random(4, 2)}], device)


def test_one_name_for_two_lengths_each_with_its_mask(device):
    g = Graph()
    source, target = (
        g.Mul(g.input(name, ["n", "length", 4]), g.input(f"{name}_mask", ["n", "length", 1]))
        for name in ("source", "target")
    )
    y = g.MatMul(g.Softmax(g.MatMul(target, g.Transpose(source, perm=[0, 2, 1]))), source)
    inputs = {"source": random(2, 7, 4), "source_mask": random(2, 7, 1)}
    inputs |= {"target": random(2, 3, 4), "target_mask": random(2, 3, 1)}
    engine = kiln.build(g.model(y=y), device=device)
    source, target = (inputs[name] * inputs[f"{name}_mask"] for name in ("source", "target"))
    weights = np.exp(target @ source.transpose(0, 2, 1))
    wanted = weights / weights.sum(-1, keepdims=True) @ source
    assert relative_error(engine.run(inputs)["y"], wanted) < 1e-5
    assert engine.describe()["outputs"][0]["dimensions"] == ["n", "length", "4"]


def test_a_mask_that_is_longer_than_its_name_says(device):
    g = Graph()
    both = g.Concat(g.input("past", ["old"]), g.input("new", ["length"]), axis=0)
    model = g.model(y=g.Mul(both, g.input("mask", ["length"])))
    agrees(model, [{"past": random(4), "new": random(2), "mask": random(6)}], device)


def test_the_pasts_of_a_decoder_stay_one_size():
    g = Graph()
    new, mask = g.input("new", ["length"]), g.input("mask", ["total"])
    layers = [g.Concat(g.input(f"past{i}", ["old"]), new, axis=0) for i in range(40)]
    engine = kiln.build(
        g.model(**{f"y{i}": g.Mul(x, mask) for i, x in enumerate(layers)}), device="cpu"
    )
    inputs = {f"past{i}": random(4 if i < 39 else 0) for i in range(40)}
    with pytest.raises(kiln.Error, match='both are "old"'):
        engine.run({**inputs, "new": random(1), "mask": random(5)})


@pytest.mark.parametrize("ending", ["none", "scores", "sum", "first", "joined", "hits"])
def test_a_batch_with_no_range_may_be_empty(device, ending):
    g = Graph()
    y = g.Relu(g.Conv(g.input("x", ["n", 3, 6, 6]), random(4, 3, 3, 3)))
    y = {
        "none": lambda: g.MaxPool(y, kernel_shape=[2, 2]),
        "scores": lambda: g.Softmax(g.Gemm(g.Reshape(y, [-1, 64]), random(64, 5))),
        "sum": lambda: g.ReduceSum(y, [0]),
        "first": lambda: g.Slice(y, [0], [1]),
        "joined": lambda: g.Concat(y, random(1, 4, 4, 4), axis=0),
        "hits": lambda: g.NonZero(g.Greater(y, 8.0)),
    }[ending]()
    agrees(g.model(y=y), [{"x": random(n, 3, 6, 6)} for n in (0, 2, 0)], device)


@pytest.mark.parametrize("joins", [True, False])
def test_one_of_two_batches_may_be_empty(device, joins):
    g = Graph()
    a, b = (g.Conv(g.input(name, [None, 3, 5, 5]), random(4, 3, 3, 3)) for name in "ab")
    model = g.model(y=g.Concat(a, b, axis=0)) if joins else g.model(y=a, z=b)
    sizes = (0, 2), (2, 0), (0, 0), (1, 2)
    agrees(model, [{"a": random(m, 3, 5, 5), "b": random(n, 3, 5, 5)} for m, n in sizes], device)


@pytest.mark.parametrize("rows", [2, 6, "n"])
@pytest.mark.parametrize("columns", [3, -1])
def test_an_empty_batch_does_not_swallow_another_tensor(rows, columns):
    g = Graph()
    shape = g.Concat(g.Shape(g.input("z", ["k"])), np.array([columns]), axis=0)
    engine = kiln.build(g.model(y=g.Reshape(g.input("x", [rows, 3]), shape)), device="cpu")
    x = random(2 if rows == "n" else rows, 3)
    np.testing.assert_array_equal(engine.run({"x": x, "z": random(len(x))})["y"], x)
    with pytest.raises(kiln.Error):
        engine.run({"x": x, "z": random(0)})


def test_batches_that_must_match_are_still_assumed_not_to_be_empty():
    g = Graph()
    a, b = (g.Conv(g.input(name, [None, 3, 5, 5]), random(4, 3, 3, 3)) for name in "ab")
    empty = random(0, 3, 5, 5)
    engine = agrees(g.model(y=g.Add(a, b)), [{"a": empty, "b": empty}], "cpu")
    assert engine.describe()["outputs"][0]["dimensions"][0] == "max(a[0],b[0])"
