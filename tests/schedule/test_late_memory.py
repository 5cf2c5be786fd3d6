"""Tensors whose sizes the data decides share memory by lifetime, as others do."""

from pathlib import Path

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph, onnxruntime_outputs, random, relative_error

WIDTH, LAYERS = 64, 24


def chosen_rows():
    """A skip over all the layers, and past a second size, must outlive the buffers around it."""
    g = Graph(20)
    first = x = g.Compress(g.input("x", ["n", WIDTH]), g.input("keep", ["n"], np.bool_), axis=0)
    for i in range(LAYERS):
        x = g.Tanh(g.MatMul(x, random(WIDTH, WIDTH, seed=i) / 8))
    places = g.NonZero(g.Greater(g.ReduceMax(first, [1], keepdims=0), 2.0))
    picked = g.Gather(g.Add(x, first), g.Squeeze(places, [0]))
    return g.model(y=g.ReduceSum(g.Abs(picked), [1]))


def inputs(rows, every):
    return {"x": random(rows, WIDTH), "keep": np.arange(rows) % every == 0}


def peak_bytes():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10


def test_one_context_is_right_as_the_sizes_rise_and_fall():
    model = chosen_rows()
    engine = kiln.build(model, device="cpu", optimization_level=0)
    for given in (inputs(90, every) for every in (9, 1, 4, 1)):
        expected = onnxruntime_outputs(model, given)["y"]
        assert relative_error(engine.run(given)["y"], expected) < 1e-5


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux")
def test_a_chain_holds_only_a_few_of_its_tensors():
    engine = kiln.build(chosen_rows(), device="cpu", threads=1, optimization_level=0)
    given = inputs(1 << 14, 1)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = peak_bytes()
    engine.run(given)
    assert peak_bytes() - before < LAYERS / 2 * given["x"].nbytes
