"""Lifetimes and sizes across the jumps that If and Loop become."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from graphs import Graph, check, random


def ints(*values):
    return np.array(values, np.int64)


def region(outer, name, build, inputs=()):
    """A subgraph whose nodes `build()` adds to the outer graph, and which returns its results."""
    start = len(outer.nodes)
    results = [outer.Identity(value) for value in build()]
    nodes = outer.nodes[start:]
    outer.nodes[start:] = [
        helper.make_node("Identity", ["x"], [f"{name}{i}"]) for i in range(len(nodes))
    ]
    declared = [helper.make_tensor_value_info(*entry) for entry in inputs]
    return helper.make_graph(
        nodes, name, declared, list(map(helper.make_empty_tensor_value_info, results))
    )


def loop_inputs(prefix, *shapes):
    carried = [(f"{prefix}{i}", TensorProto.FLOAT, shape) for i, shape in enumerate(shapes)]
    return [
        (f"{prefix}_turn", TensorProto.INT64, []),
        (f"{prefix}_go", TensorProto.BOOL, []),
        *carried,
    ]


@pytest.mark.parametrize("turns", [0, 1, 5])
def test_a_loop_keeps_outer_values_and_swaps_carried_ones(device, turns):
    g = Graph()
    x = g.input("x", [4, 4])
    outer = g.Softmax(g.MatMul(x, random(4, 4)))

    def body():
        mixed = g.Tanh(g.MatMul(g.Softmax(g.MatMul("c0", outer)), random(4, 4, seed=1)))
        return ["c_go", g.Transpose("c1"), "c0", g.Add(mixed, "c2"), g.Softmax(mixed)]

    body = region(g, "body", body, loop_inputs("c", [4, 4], [4, 4], [4, 4]))
    a, b, c, steps = g.Loop(
        g.input("n", [], np.int64), np.bool_(True), x, g.Neg(x), outer, body=body, outputs=4
    )
    model = g.model(a=a, b=b, c=c, **({"steps": steps} if turns else {}))
    check(model, {"x": random(4, 4), "n": np.array(turns)}, device)


def test_a_carried_value_grows_until_the_data_says_stop(device):
    g = Graph()
    x = g.input("x", [2])

    def body():
        longer = g.Concat("c0", g.Add(g.ReduceMax("c0"), 1.0), axis=0)
        return [g.Less(g.ReduceMax(longer, keepdims=0), 40.0), longer]

    body = region(g, "body", body, loop_inputs("c", [None]))
    y = g.Loop(np.int64(1000), np.bool_(True), x, body=body)
    check(g.model(y=g.Neg(y)), {"x": np.float32([0, 3])}, device)


@pytest.mark.parametrize("sign", [1, -1])
def test_branches_of_different_sizes(device, sign):
    g = Graph()
    x = g.input("x", ["n", 3])
    shared = g.Softmax(x)
    then = region(g, "then", lambda: [g.Concat(shared, x, axis=0), g.MatMul(x, random(3, 3))])
    otherwise = region(g, "else", lambda: [g.Slice(shared, ints(1), ints(3)), shared])
    positive = g.Greater(g.ReduceSum(x, keepdims=0), 0.0)
    sized, fixed = g.If(positive, then_branch=then, else_branch=otherwise, outputs=2)
    model = g.model(sized=g.Exp(sized), fixed=fixed, shared=g.Add(shared, fixed))
    check(model, {"x": sign * np.abs(random(4, 3))}, device)


@pytest.mark.parametrize("threshold", [-9.0, 0.0, 9.0])
def test_a_concat_of_early_and_late_parts(device, threshold):
    g = Graph()
    x = g.input("x", [9])
    early = g.Softmax(x)
    chosen = g.Compress(x, g.Greater(x, threshold), axis=0)
    check(g.model(y=g.Concat(g.Exp(chosen), early, chosen, axis=0)), {"x": random(9)}, device)
