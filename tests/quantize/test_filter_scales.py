"""Filters' scales, chosen so that their rounding does not shift the results."""

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph, onnxruntime_outputs, random

WIDTH = 96
LEVELS = 2 * np.abs(random(WIDTH, seed=5))


def convolution(group=1, small=1):
    g = Graph()
    sizes = np.where(np.arange(WIDTH) % 2, small, 1).astype(np.float32)
    copy = np.diag(sizes)[..., None, None]
    x = g.Relu(g.Conv(g.input("x", [1, WIDTH, 32, 32]), copy))
    weights = random(72, WIDTH // group, 3, 3) / sizes[: WIDTH // group, None, None]
    return (
        g.model(y=g.Conv(x, weights, group=group, name="layer")),
        LEVELS[:, None, None],
        (0, 2, 3),
    )


def product(large=1):
    g = Graph()
    sizes = np.where(np.arange(WIDTH) % 32, 1, large).astype(np.float32)
    x = g.Mul(g.input("x", [1024, WIDTH]), sizes)
    return (
        g.model(y=g.MatMul(g.Abs(x), random(WIDTH, 72) / sizes[:, None], name="layer")),
        LEVELS,
        0,
    )


def sample(model, levels, seed):
    shape = [size.dim_value for size in model.graph.input[0].type.tensor_type.shape.dim]
    return {"x": random(*shape, seed=seed) / 4 + levels}


def build(model, cache, **options):
    pins = {"layer": "int8"}
    return kiln.build(
        model,
        device="cpu",
        layer_precision=pins,
        calibration_cache=cache,
        optimization_level=0,
        **options,
    )


@pytest.mark.parametrize(
    "layer",
    [
        convolution,
        lambda: convolution(group=2),
        lambda: convolution(small=1 / 16),
        product,
        lambda: product(30),
    ],
    ids=["conv", "grouped", "with gains", "matmul", "with outliers"],
)
def test_rounded_weights_keep_the_mean_of_each_result(layer, tmp_path):
    (model, levels, axes), cache = layer(), tmp_path / "cache"
    unseen = sample(model, levels, 1)
    expected = onnxruntime_outputs(model, unseen)["y"]

    def shift(engine):
        return np.linalg.norm((engine.run(unseen)["y"] - expected).mean(axes))

    chosen = shift(build(model, cache, calibration=[sample(model, levels, 0)], threads=2))
    assert shift(build(model, cache, threads=1)) == chosen
    lines = cache.read_text().splitlines()
    cache.write_text("\n".join(line for line in lines if "(moments" not in line))
    assert chosen < shift(build(model, cache)) / 2.5


@pytest.mark.parametrize("digits", ["", "3f803f80", "7fc07f80" * WIDTH], ids=["none", "few", "nan"])
def test_moments_that_cannot_be_used_are_passed_over(digits, tmp_path):
    (model, levels, _), cache = product(), tmp_path / "cache"
    x = sample(model, levels, 0)
    build(model, cache, calibration=[x])
    ranges, marked, _ = cache.read_text().partition("(moments ")
    cache.write_text(f"{ranges}{marked}{digits}): 00000000\n")
    actual = build(model, cache).run(x)["y"]
    cache.write_text(ranges.rpartition("\n")[0])
    np.testing.assert_array_equal(actual, build(model, cache).run(x)["y"])
