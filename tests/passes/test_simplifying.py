"""Rules for views, broadcasts, algebra, indices and windows, each beside a near miss."""

import numpy as np
import pytest
from probing import optimized

from graphs import Graph, random


def start(*shape, dtype=np.float32, opset=17):
    g = Graph(opset)
    return g, g.input("x", list(shape), dtype)


def cut(g, x, first, end, axis, step=1):
    return g.Slice(x, [first], [end], [axis], [step])


def size_of(g, x, axis):
    return g.Gather(g.Shape(x), axis)


def test_reshapes_merge():
    g, x = start("n", 6, 4)
    assert optimized(g, g.Reshape(g.Reshape(x, [0, 24]), [0, 2, 12])).ops == ["reshape"]


@pytest.mark.parametrize(("second", "ops"), [([2, 0, 1], []), ([1, 0, 2], ["transpose"])])
def test_transposes_merge(second, ops):
    g, x = start(2, 3, 4)
    assert optimized(g, g.Transpose(g.Transpose(x, perm=[1, 2, 0]), perm=second)).ops == ops


@pytest.mark.parametrize(("size", "op"), [(1, "reshape"), (2, "transpose")])
def test_moving_an_axis_of_one_is_a_reshape(size, op):
    g, x = start(size, 3, 4)
    assert optimized(g, g.Transpose(x, perm=[1, 0, 2])).ops == [op]


def test_reshapes_around_a_transpose_cancel():
    g, x = start(2, 3, 4, 5)
    y = g.Reshape(g.Transpose(g.Reshape(x, [6, 4, 5]), perm=[0, 2, 1]), [2, 3, 5, 4])
    assert optimized(g, y).ops == ["transpose"]


def test_transposes_around_a_reshape_merge():
    g, x = start(6, 4)
    y = g.Transpose(g.Reshape(g.Transpose(x), [4, 2, 3]), perm=[1, 2, 0])
    assert optimized(g, y).ops == ["reshape"]


def test_a_channel_shuffle_stays():
    g, x = start(6, 5)
    y = g.Reshape(g.Transpose(g.Reshape(x, [2, 3, 5]), perm=[1, 0, 2]), [6, 5])
    assert optimized(g, y).ops == ["reshape", "transpose", "reshape"]


def test_slices_merge():
    g, x = start(20, 4)
    assert optimized(g, cut(g, cut(g, x, 17, 1, 0, -2), 1, 7, 0, 3)).ops == ["slice"]


@pytest.mark.parametrize(("first", "ops"), [(5, ["slice"]), (3, ["concat", "slice"])])
def test_a_slice_within_one_part_skips_the_concat(first, ops):
    g, x = start(2, 4)
    assert optimized(g, cut(g, g.Concat(x, g.input("z", [2, 4]), axis=1), first, 7, 1)).ops == ops


@pytest.mark.parametrize(("order", "slices"), [((0, 1), 0), ((1, 0), 2)])
def test_a_concat_mends_a_split(order, slices):
    g, x = start(2, 6)
    halves = g.Split(x, axis=1, outputs=2)
    inner = g.Concat(*(halves[i] for i in order), axis=1)
    after = optimized(g, g.Concat(inner, g.input("z", [2, 1]), axis=1))
    assert after.ops == ["slice"] * slices + ["concat"]


def test_a_gemm_keeps_its_leading_axes():
    g, x = start("n", 5, 8)
    y = g.Gemm(g.Reshape(x, [-1, 8]), random(6, 8), random(6), transB=1)
    assert optimized(g, g.Relu(g.Reshape(y, [-1, 5, 6]))).ops == ["matmul", "add", "relu"]


def test_work_is_done_before_a_broadcast():
    g, x = start("n", 1, 4)
    wide = g.Transpose(g.Expand(x, [1, 50, 4]), perm=[0, 2, 1])
    after = optimized(g, g.Exp(cut(g, g.Mul(wide, np.full((4, 50), 2, np.float32)), 0, 9, 2)))
    assert after.only("exp").shape == "n, 4, 1"
    assert after.ops[-1] == "broadcast"


def test_a_size_that_may_be_one_keeps_its_broadcast():
    g, x = start("n")
    y = g.Neg(g.Expand(x, g.Shape(g.input("z", ["m"]))))
    assert optimized(g, y, inputs={"x": random(1)}).outputs["y0"].shape == (3,)


@pytest.mark.parametrize(
    ("power", "work"),
    [(2, ["mul"]), (3, ["mul"] * 2), (0.5, ["sqrt"]), (-0.5, ["sqrt", "div"]), (2.5, ["pow"])],
)
def test_small_powers(power, work):
    g, x = start(8)
    assert optimized(g, g.Pow(g.Abs(x), float(power))).work == ["abs", *work]
    assert ("pow" in optimized(g, g.Pow(x, float(power))).work) == ("pow" in work)


def test_neutral_operands_go():
    g, x = start(2, 3)
    y = g.Neg(g.Neg(g.Sub(g.Mul(1.0, x), np.zeros(3, np.float32))))
    assert optimized(g, g.Where(True, g.Max(y, 0.0), x)).ops == ["relu"]


@pytest.mark.parametrize(("divisor", "op"), [(8.0, "mul"), (41.0, "div")])
def test_division_stays_where_the_last_bit_matters(divisor, op):
    g, x = start(4)
    inputs = {"x": np.arange(4, dtype=np.float32) * divisor}
    assert optimized(g, g.Floor(g.Div(x, divisor)), inputs=inputs, error=0).work == [op, "floor"]


@pytest.mark.parametrize(("through", "casts"), [(11, 0), (10, 2), (6, 2)])
def test_only_a_lossless_cast_is_skipped(through, casts):
    g, x = start(8)
    y = g.Cast(g.Cast(x, to=through), to=1)
    assert optimized(g, y, error=1e-3).ops == ["cast"] * casts


@pytest.mark.parametrize(("least", "tested"), [(0, False), (1, True)])
def test_a_provable_comparison_is_dropped(least, tested):
    g, x = start("n")
    seen = g.GreaterOrEqual(g.Range(0, size_of(g, x, 0), 1), least)
    assert ("select" in optimized(g, g.Where(seen, x, 7.0)).ops) == tested


@pytest.mark.parametrize(
    ("indices", "work"),
    [
        (2, []),
        (-1, []),
        ([1, 3, 5], []),
        ([[4, 3], [2, 1]], []),
        ([1, 2, 4], ["gather"]),
        ([-1, 0], ["gather"]),
    ],
)
def test_evenly_spaced_indices_are_a_slice(indices, work):
    g, x = start("n", 6)
    assert optimized(g, g.Gather(x, indices, axis=1)).work == work


@pytest.mark.parametrize(("indices", "work"), [([0, 0, 1, 1], []), ([0, 1, 1, 1], ["gather"])])
def test_each_index_in_turn_repeated_is_a_broadcast(indices, work):
    g, x = start("n", 2, 3)
    assert optimized(g, g.Gather(x, indices, axis=1)).work == work


def test_a_gather_by_a_range_of_open_length_is_a_view():
    g, x = start("n", 6)
    assert optimized(g, g.Gather(x, g.Range(0, size_of(g, x, 0), 1))).work == []


@pytest.mark.parametrize(
    ("pads", "fill", "work"),
    [
        ([0, 0, 1, 0, 0, 0, 2, 1], 0.0, ["conv"]),
        ([0, 0, 1, 0, 0, 0, 2, 1], 1.0, ["pad", "conv"]),
        ([0, 0, 1, 0, 0, 0, 0, -1], 0.0, ["pad", "conv"]),
    ],
)
def test_zero_padding_joins_a_convolution(pads, fill, work):
    g, x = start(1, 2, 6, 7)
    y = g.Conv(g.Pad(x, pads, fill), random(4, 2, 3, 3), pads=[1, 1, 1, 1], strides=[2, 1])
    assert optimized(g, y).work == work


@pytest.mark.parametrize(
    ("pool", "before", "fill", "joins"),
    [
        ("AveragePool", "Neg", 0.0, True),
        ("MaxPool", "Neg", -np.inf, True),
        ("MaxPool", "Relu", 0.0, True),
        ("MaxPool", "Neg", 0.0, False),
    ],
)
def test_padding_joins_a_pool_that_cannot_tell(pool, before, fill, joins):
    g, x = start(1, 2, 6, 7)
    padded = g.Pad(g.node(before, x), [0, 0, 1, 1, 0, 0, 1, 1], fill)
    after = optimized(g, g.node(pool, padded, kernel_shape=[3, 3], strides=[2, 2]))
    assert ("pad" not in after.ops) == joins


@pytest.mark.parametrize(("height", "op"), [(5, "reduce"), (4, "pool")])
def test_a_pool_of_the_whole_image_is_a_reduction(height, op):
    g, x = start(2, 3, 5, 6)
    assert optimized(g, g.AveragePool(x, kernel_shape=[height, 6])).ops == [op]


@pytest.mark.parametrize(("filters", "work"), [(1, ["mul", "reduce"]), (2, ["conv"])])
def test_one_pointwise_filter_is_a_weighted_sum(filters, work):
    g = Graph()
    x, weights = g.input("x", [1, 16, 4, 5], np.float16), random(filters, 16, 1, 1)
    assert optimized(g, g.Conv(x, weights.astype(np.float16)), error=2e-3).work == work
    g, x = start(1, 16, 4, 5)
    assert optimized(g, g.Conv(x, random(filters, 16, 1, 1))).work == work


@pytest.mark.parametrize(("axis", "shape"), [(1, "2, 1, 8"), (2, "2, 7, 8")])
def test_only_the_rows_that_are_kept_are_computed(axis, shape):
    g, x = start(2, 7, 8)
    stream = g.Add(x, g.MatMul(x, random(8, 8)))
    hidden = g.Relu(g.MatMul(g.LayerNormalization(stream, random(8)), random(8, 8, seed=1)))
    after = optimized(g, g.Gather(g.Add(stream, hidden), 3, axis=axis))
    assert [node.shape for node in after.all("matmul")] == [shape] * 2


@pytest.mark.parametrize(
    ("columns", "op"), [([1, 2], "concat"), ([0], "concat"), ([0, 3], "scatter")]
)
def test_assigning_to_a_slice_is_a_concat(columns, op):
    g, x = start(3, 5, 2)
    places = [[[row, column] for column in columns] for row in range(3)]
    assert optimized(g, g.ScatterND(x, places, g.input("z", [3, len(columns), 2]))).work == [op]
