"""Scales into weights, pointwise nodes into epilogues, siblings into one layer, and the targets."""

import numpy as np
import pytest
from probing import optimized

from graphs import Graph, random


def conv(g, x, filters=8, channels=4, size=3, seed=0, **attributes):
    weights, bias = random(filters, channels, size, size, seed=seed), random(filters, seed=seed)
    return g.Conv(x, weights, bias, pads=[size // 2] * 4, **attributes)


def linear(g, x, width=8, depth=8, seed=0):
    return g.Add(g.MatMul(x, random(depth, width, seed=seed)), random(width, seed=seed))


def batch_norm(g, x, channels=8):
    gamma, beta, mean, variance = (random(channels, seed=seed) for seed in range(1, 5))
    return g.BatchNormalization(x, gamma, beta, mean, abs(variance) + 0.1)


@pytest.fixture
def g():
    return Graph()


@pytest.fixture
def image(g):
    return g.input("x", ["n", 4, 6, 6])


@pytest.fixture
def tokens(g):
    return g.input("x", ["n", 5, 8])


def test_batch_norm_folds_into_a_convolution(g, image):
    assert optimized(g, g.Relu(batch_norm(g, conv(g, image)))).ops == ["conv", "add", "relu"]


def test_a_result_with_another_reader_is_not_scaled(g, image):
    y = conv(g, image)
    after = optimized(g, batch_norm(g, y), y)
    assert after.ops.count("conv") == 1
    assert "mul" in after.ops


@pytest.mark.parametrize(
    ("scale", "folds"),
    [
        (random(8), True),
        (random(5, 1), False),
        (random(8) * 1e-6, False),
        (np.float32(np.inf), False),
    ],
)
def test_a_moderate_scale_of_columns_folds_into_a_matmul(g, tokens, scale, folds):
    assert ("mul" not in optimized(g, g.Mul(scale, linear(g, tokens))).ops) == folds


def test_a_division_folds_through_views(g, tokens):
    heads = g.Transpose(g.Reshape(linear(g, tokens), [0, 5, 2, 4]), perm=[0, 2, 1, 3])
    after = optimized(g, g.Tanh(g.Div(heads, 3.0)))
    assert after.ops == ["matmul", "add", "tanh", "reshape", "transpose"]


def test_a_mask_is_not_regrouped(g, tokens):
    y = g.Add(g.Add(tokens, 1e8), -1e8)
    assert optimized(g, y, error=0).work == ["add", "add"]


def test_a_residual_joins_the_epilogue_across_a_transpose(g, image):
    y = linear(g, g.Transpose(image, perm=[0, 2, 3, 1]), 4, 4)
    after = optimized(g, g.Add(image, g.Transpose(y, perm=[0, 3, 1, 2])))
    assert after.ops == ["transpose", "matmul", "add", "add", "transpose"]


def test_nothing_passes_a_view_that_has_another_reader(g, tokens):
    y = g.Transpose(linear(g, tokens), perm=[0, 2, 1])
    assert optimized(g, g.Relu(y), y).ops == ["matmul", "add", "transpose", "relu"]


def test_positions_are_added_before_the_class_token_joins(g):
    patches = g.Conv(g.input("x", [1, 3, 8, 8]), random(8, 3, 4, 4), random(8), strides=[4, 4])
    rows = g.Transpose(g.Reshape(patches, [1, 8, 4]), perm=[0, 2, 1])
    y = g.Add(g.Concat(random(1, 1, 8), rows, axis=1), random(1, 5, 8))
    assert optimized(g, y).work == ["conv", "add", "concat"]
    assert optimized(g, y, stage="sm_90").ops[-3:] == ["matmul", "add", "concat"]


@pytest.mark.parametrize(("stride", "op"), [(4, "matmul"), (2, "conv")])
def test_only_patches_that_do_not_overlap_become_rows(g, stride, op):
    y = g.Conv(g.input("x", ["n", 3, "h", 9]), random(8, 3, 4, 4), strides=[stride] * 2)
    assert optimized(g, y, stage="sm_90", inputs={"x": random(2, 3, 14, 9)}).work == [op]


def test_an_activation_goes_before_a_concat_of_layers(g, image):
    y = g.Relu(g.Concat(conv(g, image), conv(g, image, size=1), axis=1))
    assert optimized(g, y).ops[-1] == "concat"


def test_sibling_matmuls_merge(g, tokens):
    parts = [linear(g, tokens, 8), g.MatMul(tokens, random(8, 16)), linear(g, tokens, 8, seed=1)]
    after = optimized(g, *(g.Softmax(y) for y in parts))
    assert after.only("matmul").shape == "n, 5, 32"
    assert after.ops.count("add") == 1


@pytest.mark.parametrize(
    ("activation", "size", "convs"), [("Relu", 3, 1), ("Tanh", 3, 2), ("Relu", 1, 2)]
)
def test_sibling_convolutions_merge_if_alike(g, image, activation, size, convs):
    pair = g.Relu(conv(g, image)), g.node(activation, conv(g, image, 16, size=size))
    assert optimized(g, *(g.GlobalMaxPool(y) for y in pair)).ops.count("conv") == convs


def test_a_sibling_that_ends_a_concat_stays_in_it(g, image):
    deep = conv(g, g.Relu(conv(g, image, size=1)), channels=8)
    y = g.Concat(deep, g.Relu(conv(g, image, 16, size=1)), axis=1)
    after = optimized(g, g.GlobalMaxPool(y))
    assert after.ops.count("conv") == 2
    assert after.only("concat").shape == "n, 32, 6, 6"


def test_siblings_of_different_precisions_stay_apart(g, tokens):
    first = g.MatMul(tokens, random(8, 8), name="first")
    results = g.Softmax(first), g.Softmax(g.MatMul(tokens, random(8, 16)))
    after = optimized(g, *results, precision="fp16", layer_precision="first=fp32", error=5e-3)
    assert [node.dtype for node in after.all("matmul")] == ["float32", "float16"]


def test_the_cpu_computes_in_fp32_and_leaves_large_weights_to_packing(g):
    y = g.Relu(g.MatMul(g.input("x", [1, 512]), random(512, 1024)))
    after = optimized(g, y, stage="cpu", precision="fp16", error=1e-3)
    assert after.only("matmul").dtype == after.only("relu").dtype == "float32"
    assert any("float16[512, 1024]" in node.text for node in after.all("cast"))


@pytest.mark.parametrize(
    ("filters", "stride", "reused", "convolutions"),
    [(32, 1, False, 1), (16, 1, False, 2), (32, 2, False, 2), (32, 1, True, 2)],
)
def test_a_gpu_merges_a_projection_with_the_layer_that_it_joins(
    filters, stride, reused, convolutions
):
    g = Graph()
    main = g.Conv(g.input("a", [2, 8, 5, 5]), random(filters, 8, 1, 1), random(filters))
    x = g.input("x", [2, 16, 5 * stride, 5 * stride])
    projection = g.Conv(x, random(filters, 16, 1, 1), random(filters, seed=1), strides=[stride] * 2)
    y = g.Relu(g.Add(main, projection))
    after = optimized(g, g.Mul(y, projection) if reused else y, stage="sm_90")
    assert after.ops.count("conv") == convolutions
