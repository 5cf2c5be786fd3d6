"""Stopping after a given rewrite, and rules that need many rounds."""

import logging
import re

import numpy as np
import pytest
from probing import probe

import tensorkiln as kiln
from graphs import Graph, check, random


def block():
    g = Graph()
    x = g.input("x", [2, 5, 8])
    d = g.Sub(x, g.ReduceMean(x, axes=[2]))
    x = g.Div(d, g.Sqrt(g.Add(g.ReduceMean(g.Pow(d, 2.0), axes=[2]), 1e-5)))
    q, k, v = (g.MatMul(x, random(8, 8, seed=i)) for i in range(3))
    y = g.MatMul(g.Softmax(g.MatMul(q, g.Transpose(k, perm=[0, 2, 1]))), v)
    y = g.Div(g.MatMul(y, random(8, 4)), 3.0)
    y = g.Reshape(g.Mul(y, g.Sigmoid(y)), [1, 2, 5, 4])
    return g.model(y=g.Conv(y, random(4, 1, 3, 3), group=2))


def test_a_build_stops_after_any_rewrite_and_is_still_right(caplog):
    def rewrites(limit):
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "tensorkiln"):
            check(block(), {"x": random(2, 5, 8)}, optimization_level=0, stop_after_rewrite=limit)
        return [line for line in caplog.messages if line.startswith("rewrite ")]

    every = rewrites(10**6)
    rules = [
        re.fullmatch(rf'rewrite {n}: ([\w-]+), at node ".+', line)[1]
        for n, line in enumerate(every, 1)
    ]
    assert {"spelt-out-norm", "fold-scale", "merge-siblings", "repeat-channels"} <= set(rules)
    for limit in range(len(every)):
        assert rewrites(limit) == every[:limit]


def test_no_rewrite_leaves_the_graph_as_lowered():
    assert probe(block(), stop_after_rewrite=0).work == probe(block(), "lowered").work


def test_a_limit_must_be_a_count():
    with pytest.raises(kiln.Error, match="stop-after-rewrite"):
        kiln.build(block(), stop_after_rewrite=-1)


def one_row_of_a_chain(length):
    """The slice moves back over a few dozen layers in each round."""
    g = Graph()
    x, weights = g.input("x", [4, 2]), g.constant(np.float32([[0, 1], [1, 0]]))
    for _ in range(length):
        x = g.MatMul(x, weights)
    return g.model(y=g.Slice(x, [0], [1], [0]))


def test_rules_go_on_for_as_long_as_they_get_somewhere():
    assert {node.shape for node in probe(one_row_of_a_chain(1000)).all("matmul")} == {"1, 2"}


@pytest.mark.slow
def test_rules_that_do_not_end_are_reported(caplog):
    check(one_row_of_a_chain(6400), {"x": random(4, 2)}, optimization_level=0)
    assert 'the rule "compute-only-kept-rows" still applies after 256 rounds' in caplog.text
