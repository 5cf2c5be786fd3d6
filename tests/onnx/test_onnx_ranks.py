"""Ranks that the run decides: one plan serves every batch size and count of hits."""

import contextlib
import itertools

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph, onnxruntime_outputs, random
from runs import agrees, parsed

SQUEEZE_FIRST = """
  size = Shape<end = 1>(x)
  single = Equal(size, one)
  s = If(single) <then_branch = a () => (float[4] p) { p = Squeeze(x, zero) },
                  else_branch = b () => (float[n,4] q) { q = Identity(x) }>
"""
INTS = {"one": [1], "zero": [0], "last": [-1]}


def batches(*rest, sizes=(1, 3, 2, 1)):
    return [{"x": random(n, *rest)} for n in sizes]


def test_a_squeeze_at_the_end_costs_no_kernel(device):
    def model(squeezes):
        g = Graph()
        y = g.GlobalAveragePool(g.Conv(g.input("x", ["n", 3, 6, 6]), random(5, 3, 3, 3)))
        return g.model(y=g.Squeeze(y) if squeezes else g.Flatten(y))

    engine = agrees(model(True), batches(3, 6, 6), device)
    assert engine.outputs["y"].shape == (-1, 5)
    plain = kiln.build(model(False), device=device)
    assert len(engine.describe()["kernels"]) == len(plain.describe()["kernels"])


def test_every_mix_of_ones(device):
    g = Graph()
    x = g.input("x", ["a", "b", "c"])
    model = g.model(y=g.Squeeze(g.Neg(x)), z=g.Shape(g.Squeeze(x)), total=g.ReduceSum(x))
    shapes = itertools.product((1, 2), (1, 3), (0, 1, 4))
    agrees(model, [{"x": random(*shape)} for shape in shapes], device)


def test_the_layers_after_a_squeeze_follow_its_rank(device):
    g = Graph()
    x = g.Squeeze(g.input("x", ["n", 1, 4]))
    y = g.Softmax(g.MatMul(g.Relu(x), random(4, 3)), axis=0)
    agrees(g.model(y=y, turned=g.Transpose(y)), batches(1, 4), device)


def test_blocks_that_each_squeeze_keep_their_sizes_known(device):
    g = Graph()
    x = g.input("x", ["n", "t", 4])
    for seed in range(6):
        filtered = g.Conv(g.Unsqueeze(x, [1]), random(1, 1, 3, 1, seed=seed), pads=[1, 0, 1, 0])
        x = g.Add(x, g.Squeeze(filtered))
    runs = [{"x": random(n, t, 4)} for n, t in ((2, 5), (1, 7), (3, 1), (1, 1))]
    engine = agrees(g.model(y=x), runs, device)
    engine.run(runs[0], {"y": np.empty((2, 5, 4), np.float32)})


def test_what_does_not_depend_on_a_squeeze_is_built_once():
    g = Graph()
    x = g.input("x", ["n", 4])
    squeezed = g.Squeeze(x)
    product = g.MatMul(x, random(4, 4), name="apart")
    engine = agrees(g.model(y=g.Add(g.Softmax(squeezed), product)), batches(4), "cpu")
    assert sum("apart" in kernel["name"] for kernel in engine.describe()["kernels"]) == 1


@pytest.mark.parametrize("reshapes", [True, False])
def test_any_count_of_hits(device, reshapes):
    g = Graph()
    hits = g.Squeeze(g.Transpose(g.NonZero(g.Greater(g.input("scores", [8]), 0.0))))
    rows = g.Gather(g.input("boxes", [8, 4]), hits)
    model = g.model(y=g.Reshape(rows, [-1, 4]) if reshapes else rows, hits=hits)
    runs = [
        {"scores": np.float32(np.arange(8) < count), "boxes": random(8, 4)}
        for count in (3, 0, 1, 8, 1)
    ]
    agrees(model, runs, device)


@pytest.mark.parametrize(
    "rest",
    [
        "sum = ReduceSum(s, last) y = Reshape(sum, last)",
        "y = Tanh(s)",
        "sizes = Shape(s) e = Exp(x) y = Reshape(e, sizes)",
    ],
)
def test_pytorchs_if_for_a_squeeze(device, rest):
    model = parsed(f"g (float[n,4] x) => (float[] y) {{ {SQUEEZE_FIRST} {rest} }}", **INTS)
    agrees(model, batches(4), device)


def test_data_chooses_between_ranks(device):
    model = parsed(
        """g (bool flat, float[2,3] x) => (float[] y) {
          s = If(flat) <then_branch = a () => (float[] p) { p = Reshape(x, last) },
                        else_branch = b () => (float[] q) { q = Neg(x) }>
          y = Softmax(s)
        }""",
        **INTS,
    )
    agrees(model, [{"flat": np.array(f), "x": random(2, 3)} for f in (True, False, True)], device)


def test_a_rank_that_comes_out_of_a_branch_or_a_function(device):
    model = parsed(
        """g (bool negates, float[n,4] x) => (float[] y, float[] z) {
          y = If(negates) <then_branch = a () => (float[] p) { m = Neg(x) p = Squeeze(m) },
                           else_branch = b () => (float[] q) { q = Squeeze(x) }>
          z = local.Tight(x)
        }
        <domain: "local", opset_import: ["": 18]>
        Tight (a) => (b) { s = Squeeze(a) b = Abs(s) }"""
    )
    runs = [{"negates": np.array(f), "x": random(n, 4)} for f in (True, False) for n in (1, 3)]
    agrees(model, runs, device)


def test_a_rank_that_data_decides_comes_out_of_functions_and_settled_branches(device):
    model = parsed(
        """g (float[4] x, float[4] w) => (float[] y, float[] z) {
          always = Equal(one, one)
          y, z = If(always) <
            then_branch = a () => (float[] p, float[] q) { p = local.Hits(x) q = local.Hits(w) },
            else_branch = b () => (float[] r, float[] s) { r = Neg(x) s = Neg(w) }>
        }
        <domain: "local", opset_import: ["": 18]>
        Hits (a) => (b) { n = NonZero(a) s = Squeeze(n) b = Cast<to = 1>(s) }""",
        one=[1],
    )
    values = np.float32([[0, 0, 5, 0], [1, 0, 2, 3], [0, 0, 0, 0]])
    agrees(model, [{"x": x, "w": w} for x in values for w in values], device)


def test_a_squeeze_inside_a_loop(device):
    model = parsed(
        """g (float[n,4] x) => (float[] y) {
          y = Loop(turns, , x) <body = f (int64 i, bool on, float[] a) => (bool o, float[] b) {
            o = Identity(on) s = Squeeze(a) t = Softmax<axis = 0>(s) b = Add(a, t) }>
        }""",
        turns=3,
    )
    agrees(model, batches(4), device)


def test_a_rank_that_cannot_run_is_refused_only_when_it_comes(device):
    g = Graph()
    model = g.model(y=g.Gemm(g.Squeeze(g.input("x", ["n", 4, 1])), random(4, 3), name="head"))
    engine = agrees(model, batches(4, 1, sizes=(2, 5)), device)
    with pytest.raises(kiln.Error, match=r'cannot run.*"head"'):
        engine.run({"x": random(1, 4, 1)})


def test_many_squeezes_of_many_open_sizes_stay_within_bounds():
    g = Graph()
    parts = [g.Squeeze(g.input(f"x{i}", [None] * 4)) for i in range(6)]
    model = g.model(y=g.Sum(*parts))
    agrees(model, [{f"x{i}": random(1, 3, 2, 2, seed=i) for i in range(6)}], "cpu")


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_lower_precision_on_both_sides(device, precision):
    g = Graph()
    x = g.Squeeze(g.MatMul(g.input("x", ["n", 1, 32]), random(32, 32)))
    model = g.model(y=g.MatMul(g.Relu(x), random(32, 16)))
    runs = batches(1, 32)
    agrees(model, runs, device, 0.05, precision=precision, calibration=runs)


def grown(seed):
    """Random layers, each of which takes any rank, among squeezes of open sizes."""
    choose, g = np.random.default_rng(seed).integers, Graph()
    values = [g.input("x", ["a", "b", 2]), g.input("w", ["c", 1, 2])]
    layers = [
        lambda x, y: g.Squeeze(x),
        lambda x, y: g.Squeeze(x),
        lambda x, y: g.Tanh(x),
        lambda x, y: g.Transpose(x),
        lambda x, y: g.Unsqueeze(x, [-1]),
        lambda x, y: g.Mul(x, g.ReduceSum(y, keepdims=0)),
        lambda x, y: g.Reshape(x, [-1]),
        lambda x, y: g.Concat(g.Reshape(x, [-1]), g.Cast(g.Shape(y), to=1), axis=0),
        lambda x, y: g.Softmax(g.Unsqueeze(x, [0])),
        lambda x, y: g.Expand(g.ReduceSum(x, keepdims=0), g.Shape(y)),
        lambda x, y: g.Add(x, y),
        lambda x, y: g.Compress(x, g.Greater(g.Reshape(x, [-1]), 0.5)),
    ]
    for _ in range(8):
        recent = values[-1 - choose(2)]
        values.append(layers[choose(len(layers))](recent, values[choose(len(values))]))
    return g.model(y=values[-1], z=values[-3])


@pytest.mark.parametrize("seed", range(12))
def test_random_layers_among_squeezes(seed):
    model, runs = grown(seed), []
    for a, b, c in itertools.product((1, 2), (1, 3), (1, 2)):
        inputs = {"x": random(a, b, 2), "w": random(c, 1, 2, seed=1)}
        with contextlib.suppress(Exception):  # its sizes do not broadcast
            onnxruntime_outputs(model, inputs)
            runs.append(inputs)
    if runs:
        agrees(model, runs, "cpu", 1e-4, optimization_level=0)
