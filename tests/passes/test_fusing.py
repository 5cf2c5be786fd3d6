"""Norms, gates, upsampling and concats in the forms that a product's kernel takes in."""

import numpy as np
import pytest
from probing import assert_close, optimized, probe

from graphs import Graph, onnxruntime_outputs, random

HALF = {"precision": "fp16", "error": 4e-3}


def dense(g, x, depth=32, filters=32, seed=0):
    weights = random(depth, filters, seed=seed) / np.float32(depth**0.5)
    return g.Add(g.MatMul(x, weights), random(filters, seed=seed + 1))


def conv(g, x, channels, filters, size=3, seed=0):
    weights = random(filters, channels, size, size, seed=seed) / np.float32(size * channels**0.5)
    return g.Conv(x, weights, random(filters, seed=seed + 1), pads=[size // 2] * 4)


def norm(g, x):
    return g.LayerNormalization(x, 1 + random(32, seed=5) / 4, random(32, seed=6))


@pytest.fixture
def g():
    return Graph(23)


@pytest.fixture
def stream(g):
    return dense(g, g.input("x", [2, 35, 32]))


def test_gamma_and_beta_fold_into_the_next_layer(g, stream):
    y = g.Add(dense(g, norm(g, stream), seed=2), stream)
    work = [op for op in optimized(g, y, **HALF).work if op != "cast"]
    assert work == ["matmul", "add", "norm", "matmul", "add", "add"]


@pytest.mark.parametrize("kind", ["branch", "after_sum", "rms"])
def test_a_norm_between_layers_becomes_moments(g, stream, kind):
    y = g.RMSNormalization(stream, 1 + random(32) / 4) if kind == "rms" else norm(g, stream)
    residual = y if kind == "after_sum" else stream
    y = g.Add(dense(g, g.Relu(dense(g, y, seed=2)), seed=4), residual)
    after = optimized(g, y, stage="sm_90", **HALF)
    assert "norm" not in after.ops
    assert after.ops.count("moments") == 1
    assert after.ops.count("statistic") == (2 if kind == "after_sum" else 1)


@pytest.mark.parametrize("reason", ["fp32", "older_card", "is_an_output", "is_compared"])
def test_other_norms_stay(g, stream, reason):
    y = norm(g, stream)
    sums = g.MatMul(y, random(32, 32))
    outputs = {"y": g.Floor(sums) if reason == "is_compared" else sums}
    if reason == "is_an_output":
        outputs["normalised"] = y
    stage = "sm_80" if reason == "older_card" else "sm_90"
    precision = "fp32" if reason == "fp32" else "fp16"
    assert "norm" in probe(g.model(**outputs), stage, precision=precision).ops


@pytest.mark.parametrize(("gamma", "beta"), [(1e5, 1), (1e-5, 1), (1, 900)])
def test_weights_that_would_leave_fp16s_range_stay(g, stream, gamma, beta):
    y = g.LayerNormalization(stream, gamma * (1 + random(32) / 4), beta * random(32))
    after = probe(g.model(y=dense(g, y, seed=2)), "sm_90", precision="fp16")
    assert "norm" in after.ops
    assert "fold-norm-weights" not in after.rules


def test_a_norm_stays_where_its_layers_weights_are_not_centred(g, stream):
    y = g.MatMul(g.LayerNormalization(stream, np.ones(32, np.float32)), random(32, 32))
    pinned = probe(g.model(y=y), "sm_90", precision="fp16", layer_precision="MatMul*=fp16")
    assert "norm" in pinned.ops
    assert "norm" not in probe(g.model(y=y), "sm_90", precision="fp16").ops


def test_a_mean_far_from_zero_costs_little_more_than_its_rounding(g, stream):
    y = g.MatMul(norm(g, g.Add(stream, 20.0)), 1 + random(32, 32))
    assert "norm" not in optimized(g, y, stage="sm_90", precision="fp16", error=1e-2).ops


@pytest.mark.parametrize("epsilon", [1e-5, 1e-12])
def test_a_row_of_equal_numbers_normalises_to_beta(g, epsilon):
    x = g.Add(g.MatMul(g.input("x", [70, 32]), random(32, 32)), np.full(32, 3.1, np.float32))
    beta, weights = random(32, seed=6), random(32, 32, seed=7)
    y = g.MatMul(g.LayerNormalization(x, 1 + random(32) / 4, beta, epsilon=epsilon), weights)
    after = probe(g.model(y=y), "sm_90", {"x": np.zeros((70, 32), np.float32)}, precision="fp16")
    assert "norm" not in after.ops
    assert abs(after.outputs["y"] - beta @ weights).max() < 0.02


def test_weights_that_one_row_may_read_are_not_copied(g):
    y = dense(g, norm(g, dense(g, g.input("x", ["tokens", 32]))), seed=2)
    assert "mul" in probe(g.model(y=y), precision="fp16").ops


@pytest.mark.parametrize("gate_first", [False, True])
def test_a_gated_layer_becomes_two(g, stream, gate_first):
    halves = g.Split(dense(g, stream, 32, 48, 2), [24, 24], axis=-1, outputs=2)
    value, gate = halves[::-1] if gate_first else halves
    after = optimized(g, g.Mul(value, g.Gelu(gate)), **HALF)
    work = [op for op in after.ops if op != "cast"]
    assert work[2:] == ["matmul", "add", "gelu", "matmul", "add", "mul"]


def test_modulation_needs_no_kernel_for_its_one(g, stream):
    scale, shift = g.Split(dense(g, g.input("t", [2, 1, 32]), 32, 64), [32, 32], axis=2, outputs=2)
    y = g.Mul(g.LayerNormalization(stream, np.ones(32, np.float32)), g.Add(scale, 1.0))
    after = optimized(g, g.Add(y, shift), stage="sm_80")
    assert [node.shape for node in after.all("add")].count("2, 1, 32") == 0


def test_two_streams_are_joined_before_they_are_split(g):
    streams = [g.input("x", [2, 40, 32]), g.input("text", [2, 33, 32])]

    def heads(x, seed):
        return g.Transpose(g.Reshape(dense(g, x, seed=seed), [2, -1, 2, 16]), perm=[0, 2, 1, 3])

    q, k, v = (
        g.Concat(*(heads(x, 2 * i + 7 * j) for j, x in enumerate(streams)), axis=2)
        for i in range(3)
    )
    after = optimized(g, g.Attention(q, k, v), stage="sm_90", odd=())
    assert after.only("concat").shape == "2, 73, 96"


@pytest.mark.parametrize("flatten_first", [False, True])
def test_tokens_come_from_a_matmul(g, flatten_first):
    image = conv(g, g.input("x", [2, 16, 5, 7]), 16, 32, 1)
    if flatten_first:
        tokens = g.Transpose(g.Reshape(image, [2, 32, 35]), perm=[0, 2, 1])
    else:
        tokens = g.Reshape(g.Transpose(image, perm=[0, 2, 3, 1]), [2, 35, 32])
    after = optimized(g, g.Add(dense(g, norm(g, tokens)), tokens), stage="sm_90", **HALF)
    assert not {"conv", "norm"} & set(after.ops)


def large_image_is_right(g, y, error, **options):
    model = g.model(y=y)
    inputs = {"x": random(*(size.dim_value for size in g.inputs[0].type.tensor_type.shape.dim))}
    after = probe(model, "sm_90", inputs, **options)
    assert_close(after.outputs, onnxruntime_outputs(model, inputs), error)
    return after


def test_a_convolution_of_doubled_pixels_becomes_four(g):
    x = g.Resize(g.input("x", [1, 256, 31, 33]), None, np.float32([1, 1, 2, 2]), mode="nearest")
    after = large_image_is_right(g, g.Relu(conv(g, x, 256, 464)), 1e-5)
    assert after.ops.count("conv") == 4
    assert {node.shape for node in after.all("relu")} == {"1, 464, 31, 33"}


@pytest.mark.parametrize("groups", [2, 8])
def test_a_norm_of_large_images_becomes_a_scale_and_a_shift(groups):
    g = Graph(21)
    x = conv(g, g.input("x", [2, 1, 360, 368]), 1, 8, 1)
    y = g.GroupNormalization(x, 1 + random(8) / 4, random(8, seed=1), num_groups=groups)
    after = large_image_is_right(g, conv(g, g.Relu(y), 8, 1), 4e-3, precision="fp16")
    assert "norm" not in after.ops
    assert after.only("moments").shape == f"2, {groups}, 2"
