"""Seeded slices of the campaign, and tests that it would see a fault."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from child import Child, LostError
from random_cases import Case, random_case
from rounding import difference
from shrinking import shrink
from verdicts import Verdict, compare

from graphs import Graph, onnxruntime_outputs, random


def campaign(device, seeds, findings):
    """Runs it in a process of its own, since a process that has used CUDA cannot fork."""
    script = Path(__file__).with_name("campaign.py")
    options = ["--device", device, "--seeds", seeds, "--workers", "2", "--findings", findings]
    result = subprocess.run([sys.executable, script, *options], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    summary = result.stdout.splitlines()[-1]
    graphs, agreeing = map(int, re.match(r"(\d+) graphs .*: (\d+) agrees", summary).groups())
    assert agreeing >= 0.95 * graphs, summary
    return summary


def test_random_graphs_of_most_operators_agree_on_the_cpu(tmp_path):
    summary = campaign("cpu", "0:450", tmp_path)
    covered, listed = map(int, re.search(r"(\d+) of (\d+) operators", summary).groups())
    assert covered >= 0.8 * listed, summary


@pytest.mark.gpu
@pytest.mark.parametrize("first", range(0, 120, 30))
def test_random_graphs_agree_on_the_gpu(tmp_path, first):
    campaign("cuda", f"{first}:{first + 30}", tmp_path)


def test_a_seed_gives_one_case_which_can_be_saved(tmp_path):
    random_case(7).save(tmp_path)
    case, again = Case.load(tmp_path), random_case(7)
    assert (case.model, case.shapes()) == (again.model, again.shapes())
    np.testing.assert_equal(case.feeds, again.feeds)


def judged(g, y, feed, spoil):
    model = g.model(y=y)
    expected = onnxruntime_outputs(model, feed)["y"]
    return difference(model, feed, [spoil(expected.copy())], [expected])


def test_another_order_of_summing_is_rounding_but_a_small_error_is_not():
    g, x, w = Graph(), random(16, 256), random(256, 16)
    y = g.MatMul(g.input("x", x.shape), w)
    exact = (x.astype(np.float64) @ w).astype(np.float32)
    assert judged(g, y, {"x": x}, lambda _: exact) is None
    assert "differ" in judged(g, y, {"x": x}, lambda y: y * np.float32(1.0001))


def test_an_fp16_sum_must_be_exact_only_if_it_was_not_rounded():
    g, feed = Graph(), {"x": np.float16([0.015495, 0.015625])}
    y = g.Cast(g.Add(g.input("x", [2], np.float16), np.float16(0.5)), to=1)
    assert judged(g, y, feed, lambda _: np.float32([0.515495, 0.515625])) is None
    assert "y[1]" in judged(g, y, feed, lambda _: np.float32([0.515495, 0.515495]))


def test_only_a_tie_that_rounding_reaches_is_excused():
    g, feed = Graph(), {"x": np.float32([np.log(3), 1])}
    y = g.Floor(g.Exp(g.input("x", [2])))
    assert judged(g, y, feed, lambda _: np.float32([2, 2])) is None
    assert judged(g, y, feed, lambda _: np.float32([3, 2])) is None
    assert "y[1] is 3.0, not 2.0" in judged(g, y, feed, lambda _: np.float32([3, 3]))
    g = Graph()
    y = g.Floor(g.Div(g.input("x", [1]), 3.0))
    assert "is 1.0, not 2.0" in judged(g, y, {"x": np.float32([6])}, lambda y: y - 1)


def test_fp16_may_underflow_between_nodes_but_no_other_answer_passes():
    g, feed = Graph(), {"x": np.float16([-20, -2])}
    model = g.model(y=g.Ceil(g.Exp(g.input("x", [2], np.float16))))
    unrounded = [np.float16([1, 1])]
    kinds = [
        compare(model, feed, [np.float16(y)], unrounded).kind
        for y in ([1, 1], [0, 1], [0, 0], [2, 1])
    ]
    assert kinds == ["agrees", "settled", "difference", "difference"]


def test_an_empty_reduction_is_judged_as_onnx_defines_it():
    g, feed = Graph(18), {"x": np.zeros((2, 0), np.float32)}
    model = g.model(y=g.ReduceMin(g.input("x", [2, "n"]), np.int64([-1])))
    right = np.full((2, 1), np.inf, np.float32)
    kinds = [
        compare(model, feed, [y], [feed["x"]]).kind
        for y in (right, right[:1], np.zeros_like(right))
    ]
    assert kinds == ["settled", "difference", "difference"]


@pytest.mark.parametrize(
    "spoil", [lambda y: y * np.nan, lambda y: y[:1], lambda y: y.astype(np.float64)]
)
def test_nan_shapes_and_types_are_differences(spoil):
    g = Graph()
    assert judged(g, g.Tanh(g.input("x", [2])), {"x": random(2)}, spoil)


def misbehave(how):
    if how == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600 * (how == "hang"))
    return how


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("kind", "seconds"), [("crash", 60), ("hang", 0.1)])
def test_a_lost_child_is_reported_and_replaced(kind, seconds):
    child = Child(misbehave, seconds)
    with pytest.raises(LostError) as loss:
        child(kind)
    assert loss.value.kind == kind
    child.seconds = 60
    assert child("well") == "well"
    child.stop()


def test_a_fault_is_shrunk_to_the_nodes_that_cause_it():
    def judge(case):
        return Verdict("crash" if {"Sin", "Concat"} <= set(case.operators()) else "agrees")

    g = Graph()
    x = g.Abs(g.Transpose(g.input("x", ["n", 3])))
    y = g.Concat(g.Neg(g.Sin(x)), x, axis=0)
    feeds = [{"x": random(n, 3)} for n in (2, 5)]
    case, _ = shrink(Case(g.model(y=g.Exp(y), z=x), feeds), Verdict("crash"), judge, 60)
    assert (case.operators(), len(case.feeds)) == (["Sin", "Concat"], 1)
