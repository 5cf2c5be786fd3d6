"""Activations, norms and attention in their many spellings, each beside a near miss."""

import math

import numpy as np
import pytest
from probing import optimized

from graphs import Graph, random

LOWEST = float(np.finfo(np.float32).min)


@pytest.fixture
def g():
    return Graph()


@pytest.fixture
def x(g):
    return g.input("x", ["n", 5, 8])


def erf_gate(g, x, root=2**0.5):
    return g.Add(g.Erf(g.Div(x, root)), 1.0)


def tanh_gate(g, x, cubic=0.044715):
    inner = g.Add(x, g.Mul(cubic, g.Pow(x, 3.0)))
    return g.Add(1.0, g.Tanh(g.Mul(math.sqrt(2 / math.pi), inner)))


def factored_tanh_gate(g, x):
    inner = g.Mul(g.Mul(x, 0.7978845608), g.Add(1.0, g.Mul(g.Mul(x, 0.044715), x)))
    return g.Add(g.Tanh(inner), 1.0)


@pytest.mark.parametrize(
    ("gate", "op"),
    [(erf_gate, "gelu"), (tanh_gate, "gelu_tanh"), (factored_tanh_gate, "gelu_tanh")],
)
@pytest.mark.parametrize("half", ["first", "middle", "last"])
def test_gelu(g, x, gate, op, half):
    def halved(value, place):
        return g.Mul(value, 0.5) if place == half else value

    y = halved(g.Mul(halved(x, "first"), halved(gate(g, x), "middle")), "last")
    assert optimized(g, y).ops == [op]


def test_other_constants_are_not_gelu(g, x):
    after = optimized(g, g.Mul(x, erf_gate(g, x, 1.41)), g.Mul(x, tanh_gate(g, x, 0.045)))
    assert not {"gelu", "gelu_tanh"} & set(after.ops)


def test_silu_and_sigmoid(g, x):
    below = g.Add(1.0, g.Exp(g.Neg(x)))
    assert optimized(g, g.Mul(g.Sigmoid(x), x), g.Div(x, below)).ops == ["silu"]
    assert optimized(g, g.Reciprocal(below)).ops == ["sigmoid"]
    assert "silu" not in optimized(g, g.Mul(x, g.Sigmoid(g.Mul(x, 1.702)))).ops


@pytest.mark.parametrize(("axes", "found"), [([1], True), ([1, 2], False)])
def test_softmax(g, x, axes, found):
    e = g.Exp(g.Sub(x, g.ReduceMax(x, axes=axes)))
    assert (optimized(g, g.Div(e, g.ReduceSum(e, axes))).ops == ["softmax"]) == found


def mean(g, x, axes=(-1,)):
    return g.ReduceMean(x, axes=list(axes))


def deviation(g, variance):
    return g.Sqrt(g.Add(variance, 1e-5))


def pytorch_norm(g, x, gamma, beta):
    d = g.Sub(x, mean(g, x))
    return g.Add(g.Mul(g.Div(d, deviation(g, mean(g, g.Pow(d, 2.0)))), gamma), beta)


def tensorflow_norm(g, x, gamma, beta):
    m = mean(g, x)
    d = g.Sub(x, m)
    scale = g.Mul(g.Reciprocal(deviation(g, mean(g, g.Mul(d, d)))), gamma)
    return g.Add(g.Mul(x, scale), g.Sub(beta, g.Mul(m, scale)))


def flax_norm(g, x, gamma, beta):
    m = mean(g, x)
    variance = g.Max(g.Sub(mean(g, g.Mul(x, x)), g.Mul(m, m)), 0.0)
    scale = g.Mul(g.Pow(g.Add(variance, 1e-5), -0.5), gamma)
    return g.Add(g.Mul(g.Sub(x, m), scale), beta)


def unbiased_norm(g, x, gamma, beta):
    d = g.Sub(x, g.Div(g.ReduceSum(x, [-1]), 8.0))
    variance = g.Div(g.ReduceSum(g.Mul(d, d), [-1]), 7.0)
    return g.Add(g.Div(g.Mul(gamma, d), deviation(g, variance)), beta)


@pytest.mark.parametrize("spell", [pytorch_norm, tensorflow_norm, flax_norm, unbiased_norm])
def test_layer_norm(g, x, spell):
    after = optimized(g, spell(g, x, random(8), random(8, seed=1)))
    assert after.ops == ["norm", "mul", "add"]
    assert "centered=1" in after.only("norm").text


def test_rms_norm_of_a_product(g, x):
    x = g.Mul(x, g.input("z", [5, 8]))
    y = g.Mul(random(8), g.Mul(x, g.Div(1.0, deviation(g, mean(g, g.Pow(x, 2.0))))))
    after = optimized(g, y)
    assert after.work == ["mul", "norm", "mul"]
    assert "centered=0" in after.only("norm").text


def test_a_mean_over_other_axes_stays_outside_the_norm(g, x):
    d = g.Sub(x, mean(g, x, [1]))
    assert optimized(g, g.Div(d, deviation(g, mean(g, g.Mul(d, d))))).ops == [
        "reduce",
        "sub",
        "norm",
    ]


def test_dividing_by_the_deviation_alone_is_no_norm(g, x):
    d = g.Sub(x, mean(g, x))
    assert "norm" not in optimized(g, g.Div(x, deviation(g, mean(g, g.Mul(d, d))))).ops


def test_group_norm_keeps_its_channels_and_takes_its_epilogue(g):
    x = g.input("x", ["n", 6, 4, 5])
    ones, zeros = np.ones(2, np.float32), np.zeros(2, np.float32)
    y = g.Reshape(g.InstanceNormalization(g.Reshape(x, [0, 2, -1]), ones, zeros), g.Shape(x))
    y = g.Add(g.Mul(y, random(6, 1, 1)), random(6, 1, 1, seed=1))
    after = optimized(g, g.Mul(y, g.Sigmoid(y)))
    assert [op for op in after.ops if op != "check"] == [
        "reshape",
        "norm",
        "mul",
        "add",
        "silu",
        "reshape",
    ]
    assert after.only("norm").shape == "n, 2, 3, 4, 5"


def flip(g, x, rank=4):
    return g.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2])


def operands(g, batch=("n", 2), queries=5, keys=5):
    return (
        g.input(name, [*batch, size, 8])
        for name, size in zip("qkv", (queries, keys, keys), strict=True)
    )


def attend(g, mask=lambda scores: scores, guard=False, **sizes):
    q, k, v = operands(g, **sizes)
    p = g.Softmax(mask(g.Mul(g.MatMul(q, flip(g, k)), 0.3)))
    return g.MatMul(g.Where(g.IsNaN(p), 0.0, p) if guard else p, v)


@pytest.mark.parametrize("batch", [(), (3,), ("n", 2), (2, 3, 2)])
def test_attention_at_any_rank_with_its_scale_anywhere(g, batch):
    q, k, v = operands(g, batch, 4, 6)
    scores = g.MatMul(g.Mul(q, 0.5), flip(g, g.Div(k, 3.0), len(batch) + 2))
    after = optimized(g, g.MatMul(g.Softmax(g.Mul(scores, 1.5)), v))
    assert after.work == ["attention"]
    assert "scale=0.25 " in after.only("attention").text


@pytest.mark.parametrize("keys_last", [True, False])
def test_attention_with_values_on_the_left(g, keys_last):
    q, k, v = (g.input(name, [1, 2, 8, size]) for name, size in zip("qkv", (4, 6, 6), strict=True))
    if keys_last:
        p = flip(g, g.Softmax(g.MatMul(flip(g, q), k)))
    else:
        p = g.Softmax(g.Add(g.MatMul(flip(g, k), q), random(6, 4)), axis=2)
    assert optimized(g, g.MatMul(v, p)).work == ["attention"]


def test_softmax_over_the_queries_is_not_attention(g):
    q, k, v = operands(g)
    assert (
        "attention" not in optimized(g, g.MatMul(g.Softmax(g.MatMul(q, flip(g, k)), axis=2), v)).ops
    )


def test_probabilities_that_are_an_output_stay(g):
    q, k, v = operands(g)
    p = g.Softmax(g.MatMul(q, flip(g, k)))
    assert "attention" not in optimized(g, g.MatMul(p, v), p).ops


def test_a_mask_added_between_reshapes_and_before_a_scale(g):
    q, k, v = operands(g, (6,))
    scores = g.Add(g.Reshape(g.MatMul(q, flip(g, k, 3)), [3, 2, 5, 5]), g.input("m", [3, 1, 1, 5]))
    after = optimized(g, g.MatMul(g.Softmax(g.Mul(g.Reshape(scores, [6, 5, 5]), 0.5)), v))
    assert after.work == ["mul", "attention"]
    assert after.only("mul").shape == "3, 1, 1, 5"


PADDING = {"m": np.array([[1, 1, 1, 0, 0], [0, 0, 0, 0, 0], [0, 0, 1, 1, 1]], bool)}


def padding(g):
    return g.Unsqueeze(g.input("m", ["n", 5], bool), [1, 2])


@pytest.mark.parametrize("fill", [-1e4, -1e9, LOWEST, -math.inf])
@pytest.mark.parametrize("stage", ["portable", "spelt-out"])
def test_an_expanded_padding_mask_arrives_as_one_row(g, fill, stage):
    hidden = g.Not(g.Expand(padding(g), [1, 2, 5, 5]))
    y = attend(g, lambda scores: g.Where(hidden, fill, scores), guard=True)
    after = optimized(g, y, inputs=PADDING, stage=stage)
    assert after.all("select")[0].shape == "n, 1, 1, 5"
    assert ("attention" in after.ops) == (stage == "portable")


def test_a_mild_fill_is_no_mask(g):
    y = attend(g, lambda scores: g.Where(padding(g), scores, -3.0))
    assert "attention" not in optimized(g, y, inputs=PADDING).ops


@pytest.mark.parametrize("stage", ["portable", "spelt-out"])
def test_a_triangular_constant_is_causal(g, stage):
    mask = np.triu(np.full((4, 6), LOWEST, np.float32), 3)
    y = attend(g, lambda s: g.Add(s, mask), queries=4, keys=6)
    after = optimized(g, y, stage=stage, odd=())  # later keys are not read, so their NaNs are lost
    if stage == "portable":
        assert "causal=1 causal_offset=2" in after.only("attention").text


@pytest.mark.parametrize(("fill", "causal"), [(-1e4, False), (-1e9, True), (-math.inf, True)])
def test_a_causal_select_is_a_flag_if_no_score_can_make_up_for_its_fill(g, fill, causal):
    later = np.triu(np.ones((5, 5), bool), 1)
    after = optimized(g, attend(g, lambda scores: g.Where(later, fill, scores)))
    assert f"causal={causal:d}" in after.only("attention").text


def test_a_window_is_not_causal(g):
    mask = np.tril(np.ones((5, 5), bool)) & np.triu(np.ones((5, 5), bool), -2)
    after = optimized(g, attend(g, lambda scores: g.Where(mask, scores, -math.inf)))
    assert "causal=0" in after.only("attention").text


@pytest.mark.parametrize(("fill", "causal"), [(-math.inf, True), (LOWEST, False)])
def test_causal_ranges_split_from_padding_only_if_masked_rows_stay_the_same(g, fill, causal):
    shown = g.Unsqueeze(g.input("m", ["n", "s"], bool), [1, 2])
    positions = g.Range(0, g.Gather(g.Shape("m"), 1), 1)
    earlier = g.LessOrEqual(positions, g.Unsqueeze(positions, [1]))
    bias = g.Where(g.And(earlier, shown), 0.0, fill)
    y = attend(g, lambda scores: g.Add(scores, bias), guard=True, queries="s", keys="s")
    inputs = PADDING | {name: random(3, 2, 5, 8, seed=i) for i, name in enumerate("qkv")}
    after = optimized(g, y, inputs=inputs, odd=())
    assert f"causal={causal:d}" in after.only("attention").text
    assert after.only("select").shape == ("n, 1, 1, s" if causal else "n, 1, s, s")


@pytest.mark.parametrize(("axis", "grouped"), [(2, True), (1, False)])
@pytest.mark.parametrize("stage", ["portable", "spelt-out"])
def test_repeated_keys_are_grouped(g, axis, grouped, stage):
    def repeated(name):
        x = g.Unsqueeze(g.input(name, [3, 2, 5, 8]), [axis])
        return g.Reshape(g.Expand(x, [3, 2, 2, 5, 8]), [3, 4, 5, 8])

    p = g.Softmax(g.MatMul(g.input("q", [3, 4, 6, 8]), flip(g, repeated("k"))))
    assert ("broadcast" not in optimized(g, g.MatMul(p, repeated("v")), stage=stage).ops) == grouped


@pytest.mark.parametrize(("flat", "found"), [([-1, 5], True), ([-1, 25], False)])
def test_attention_whose_scores_are_flattened_for_the_softmax(g, flat, found):
    q, k, v = (g.input(name, [2, 3, 5, 5]) for name in "qkv")
    weights = g.Reshape(g.Softmax(g.Reshape(g.MatMul(q, k), flat)), [2, 3, 5, 5])
    assert ("attention" in optimized(g, g.MatMul(weights, v)).ops) == found
