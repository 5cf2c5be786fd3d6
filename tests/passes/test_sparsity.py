"""The option `sparsity`, as far as it needs no GPU."""

import logging

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph, check, onnxruntime_outputs, random, relative_error, two_of_four
from plans.plan_file import split

X = {"x": random(2, 8, 5, 5)}


def network(prune):
    g, codes = Graph(), (random(12, 16) * 30).astype(np.int8)
    y = g.Conv(g.input("x", [2, 8, 5, 5]), prune(random(4, 8, 3, 3), 1))
    y = g.Conv(y, random(4, 2, 1, 1), group=2)
    y = g.Gemm(g.Flatten(y), prune(random(16, 36), 1), transB=1)
    codes[:, 1::4] = 127 - np.arange(12)[:, None] // 3  # no ties for the second place
    codes[:, 2::4] = -120
    y = g.Gemm(y, g.DequantizeLinear(prune(codes, 1), 0.01, np.int8(0)), transB=1)
    return g.model(y=g.MatMul(g.MatMul(y, prune(random(12, 6), 0)), random(6, 3)))


def test_force_keeps_the_two_largest_of_four_and_says_so(caplog):
    whole = network(lambda weights, _: weights)
    check(whole, X, sparsity="enable")
    with caplog.at_level(logging.WARNING):
        engine = kiln.build(whole, device="cpu", sparsity="force")
    assert "4 layers" in caplog.text
    wanted = onnxruntime_outputs(network(two_of_four), X)["y"]
    assert relative_error(engine.run(X)["y"], wanted) < 1e-5


def test_a_norm_does_not_fill_in_sparse_weights():
    g = Graph()
    x = g.MatMul(g.input("x", [64, 8]), random(8, 64))
    x = g.LayerNormalization(x, 1 + random(64) / 4, random(64, seed=1))
    model = g.model(y=g.MatMul(x, two_of_four(random(64, 256), 0)))
    for mode, is_kept in [("enable", True), ("disable", False)]:
        engine = check(model, {"x": random(64, 8)}, error=3e-3, precision="fp16", sparsity=mode)
        weights = np.frombuffer(split(engine.to_bytes())[1].data, np.uint16)
        assert (np.sum(weights & 0x7FFF == 0) >= 64 * 128) == is_kept


def test_what_is_refused(tmp_path):
    model = network(two_of_four)
    with pytest.raises(kiln.Error, match="disable, enable or force"):
        kiln.build(model, device="cpu", sparsity="on")
    kiln.build(model, device="cpu").save(tmp_path / "dense.plan")
    with pytest.raises(kiln.Error, match="build from the model"):
        kiln.build(tmp_path / "dense.plan", device="cpu", sparsity="enable")
