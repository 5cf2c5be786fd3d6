"""An index out of range, or an integer divided by zero, is an error that names the node."""

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph, check, onnxruntime_outputs, random

ROWS = 6
TABLE = random(ROWS, 8)
GATES = np.full((1, 8, 8), 1 / 64, np.float32)
BOXES = np.tile(np.float32([0, 0, 1, 1]), (8, 1))
ERROR_DATA = 10


def wide(g, i):
    return g.Cast(i, to=7)


def row(g, i):
    return g.Unsqueeze(i, [0])


def pairs(g, i):
    """Row 0, and column i."""
    return g.Pad(g.Unsqueeze(wide(g, i), [1]), [0, 1, 0, 0])


def sequences(g, x):
    return g.Expand(g.Unsqueeze(x, [1]), [ROWS, 8, 8])


# Each uses x[ROWS, 8] and eight indices; then come the first and the last index that it takes.
USERS = {
    "Gather": (lambda g, x, i: g.Gather(x, i, name="it"), -ROWS, ROWS - 1),
    "embedding": (
        lambda g, x, i: g.MatMul(g.Gather(TABLE, i, name="it"), g.Transpose(x)),
        -ROWS,
        ROWS - 1,
    ),
    "summed": (
        lambda g, x, i: g.ReduceSum(g.Gather(x, i, axis=1, name="it"), [1]),
        -8,
        7,
    ),
    "GatherElements": (lambda g, x, i: g.GatherElements(x, row(g, i), axis=1, name="it"), -8, 7),
    "GatherND": (lambda g, x, i: g.GatherND(x, pairs(g, i), name="it"), -8, 7),
    "ScatterElements": (
        lambda g, x, i: g.ScatterElements(
            x, row(g, i), TABLE[:1], axis=1, reduction="add", name="it"
        ),
        -8,
        7,
    ),
    "ScatterND": (
        lambda g, x, i: g.ScatterND(x, pairs(g, i), TABLE[0], reduction="max", name="it"),
        -8,
        7,
    ),
    "RoiAlign": (
        lambda g, x, i: g.RoiAlign(
            g.Reshape(x, [ROWS, 2, 2, 2]), BOXES, wide(g, i), sampling_ratio=1, name="it"
        ),
        0,
        ROWS - 1,
    ),
    "MaxUnpool": (
        lambda g, x, i: g.MaxUnpool(
            g.Reshape(g.Expand(g.ReduceMax(x), [1, 8]), [1, 1, 2, 4]),
            g.Reshape(wide(g, i), [1, 1, 2, 4]),
            kernel_shape=[1, 1],
            name="it",
        ),
        0,
        7,
    ),
    "ReverseSequence": (
        lambda g, x, i: g.ReverseSequence(sequences(g, x), wide(g, i), name="it"),
        0,
        ROWS,
    ),
    "loss": (
        lambda g, x, i: g.NegativeLogLikelihoodLoss(
            g.Transpose(x), wide(g, i), reduction="none", ignore_index=-100, name="it"
        ),
        -ROWS,
        ROWS - 1,
    ),
}


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("user", USERS)
def test_the_ends_of_the_range_run_and_what_lies_past_them_is_refused(device, user, dtype):
    define, first, last = USERS[user]
    g = Graph(18)
    model = g.model(y=define(g, g.input("x", [ROWS, 8]), g.input("i", [8], dtype)))
    engine = kiln.build(model, device=device, optimization_level=0)
    good = {"x": TABLE, "i": np.array([first, last, 1, 2, 3, 1, 2, 3], dtype)}
    limits = np.iinfo(dtype)
    wrapping = [2**32 + 1] if dtype == np.int64 else []
    for bad in [first - 1, last + 1, limits.min, limits.max, *wrapping]:
        indices = good["i"].copy()
        indices[5] = bad
        with pytest.raises(kiln.Error, match=f'node "it".* {bad} .* {first} to {last};') as failure:
            engine.run({"x": TABLE, "i": indices})
        assert failure.value.code == ERROR_DATA
    np.testing.assert_allclose(
        engine.run(good)["y"], onnxruntime_outputs(model, good)["y"], atol=1e-5
    )


def test_a_recurrent_length_past_the_sequence_is_refused(device):
    g = Graph()
    x, lengths = g.input("x", [2, 8, 8]), g.input("n", [8], np.int32)
    model = g.model(y=g.RNN(x, GATES, GATES, None, lengths, hidden_size=8, name="rnn"))
    engine = check(model, {"x": random(2, 8, 8), "n": np.full(8, 2, np.int32)}, device)
    with pytest.raises(kiln.Error, match=r'"rnn".* 3 .* 0 to 2'):
        engine.run({"x": random(2, 8, 8), "n": np.full(8, 3, np.int32)})


def test_an_ignored_label_may_be_anything(device):
    g = Graph()
    scores, labels = g.input("x", [3, 4]), g.input("i", [3], np.int64)
    loss = g.SoftmaxCrossEntropyLoss(scores, labels, random(4) ** 2, ignore_index=-100)
    check(g.model(y=loss), {"x": random(3, 4), "i": np.array([1, -100, 3])}, device)


def test_more_positions_than_the_table_has_are_refused(device):
    g = Graph()
    x = g.input("x", ["n", 8])
    places = g.Range(0, g.Gather(g.Shape(x), 0), 1)
    model = g.model(y=g.Add(x, g.Gather(TABLE, places, name="positions")))
    engine = check(model, {"x": random(ROWS, 8)}, device)
    with pytest.raises(kiln.Error, match=r'"positions".* out of range'):
        engine.run({"x": random(ROWS + 1, 8)})


def test_a_constant_index_is_refused_by_the_build_or_with_the_shapes(device):
    def model(size):
        g = Graph()
        return g.model(y=g.Gather(g.input("x", [size]), [0, 7], name="pick"))

    with pytest.raises(kiln.Error, match=r'"pick".* 7 .* -3 to 2'):
        kiln.build(model(3), device=device)
    engine = check(model("n"), {"x": random(8)}, device)
    with pytest.raises(kiln.Error, match=r'"pick".* out of range'):
        engine.run({"x": random(7)})


@pytest.mark.parametrize("operator", ["SequenceAt", "SequenceErase", "SequenceInsert"])
def test_a_position_outside_a_sequence_is_refused(device, operator):
    g = Graph()
    x, k = g.input("x", [3]), g.input("k", [], np.int64)
    extra = [np.float32([9])] if operator == "SequenceInsert" else []
    y = g.node(operator, g.SplitToSequence(x), *extra, k, name="it")
    y = y if operator == "SequenceAt" else g.ConcatFromSequence(y, axis=0)
    engine = check(g.model(y=y), {"x": random(3), "k": np.array(-3)}, device)
    for bad in (4, -4):
        with pytest.raises(kiln.Error, match=r'"it".* out of range'):
            engine.run({"x": random(3), "k": np.array(bad)})


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.int64, np.uint64])
@pytest.mark.parametrize("operator", ["Div", "Mod"])
def test_an_integer_divided_by_zero_is_refused(device, operator, dtype):
    g = Graph()
    model = g.model(
        y=g.node(operator, g.input("a", [3, 500], dtype), g.input("b", [500], dtype), name="it")
    )
    inputs = {"a": np.full((3, 500), 77, dtype), "b": np.full(500, np.iinfo(dtype).max, dtype)}
    inputs["b"][:9] = 5
    engine = check(model, inputs, device)
    inputs["b"][499] = 0
    with pytest.raises(kiln.Error, match=r'"it".* divided by zero'):
        engine.run(inputs)


def test_a_bad_index_is_reported_rather_than_the_bad_size_that_follows(device):
    g = Graph()
    x, i = g.input("x", [4]), g.input("i", [1], np.int64)
    model = g.model(y=g.Reshape(x, g.Gather([4, 3], i, name="cause")))
    engine = check(model, {"x": random(4), "i": np.array([0])}, device)
    with pytest.raises(kiln.Error, match=r'^node "cause"'):
        engine.run({"x": random(4), "i": np.array([2])})
    np.testing.assert_array_equal(engine.run({"x": random(4), "i": np.array([0])})["y"], random(4))


def test_a_saved_plan_keeps_its_checks(device, tmp_path):
    g = Graph()
    model = g.model(y=g.Gather(TABLE, g.input("i", ["n"], np.int64), name="tokens"))
    kiln.build(model, device=device).save(tmp_path / "plan")
    with pytest.raises(kiln.Error, match=r'"tokens".* 1000 .* -6 to 5'):
        kiln.load(tmp_path / "plan", device=device).run({"i": np.array([0, 1000])})


def test_operators_that_define_a_result_for_any_place_give_it(device):
    g = Graph(19)
    x, i, f = g.input("x", [8, 1, 4, 4]), g.input("i", [4], np.int64), g.input("f", [8])
    grid = g.Expand(g.Reshape(f, [1, 2, 2, 2]), [8, 2, 2, 2])
    model = g.model(sampled=g.GridSample(x, grid, mode="nearest"), hot=g.OneHot(i, 3, [0.0, 1.0]))
    places = np.float32([np.nan, 0, np.inf, -np.inf, 3e38, -3e9, 2**31, 0])
    inputs = {"x": np.ones((8, 1, 4, 4), np.float32), "i": np.array([1, -1, 3, -4]), "f": places}
    y = kiln.build(model, device=device, optimization_level=0).run(inputs)
    np.testing.assert_array_equal(y["hot"], [[0, 1, 0], [0, 0, 1], [0, 0, 0], [0, 0, 0]])
    assert 0 <= y["sampled"].min() <= y["sampled"].max() <= 1
