"""Operands whose sizes are spelt differently, so that only a check in the run makes them equal."""

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph, random


def doubled(x):
    return x.repeat(2, 2).repeat(2, 3)


@pytest.mark.parametrize("skip_first", [True, False])
def test_a_skip_connection_joins_what_was_pooled_and_upsampled(device, skip_first):
    g = Graph()
    x = g.input("x", ["n", 3, "h", "w"])
    pooled = g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    up = g.Resize(pooled, None, [1.0, 1.0, 2.0, 2.0], **nearest)
    order = 1 if skip_first else -1
    engine = kiln.build(g.model(y=g.Concat(*[x, up][::order], axis=1)), device=device)
    for n, h, w in [(1, 8, 6), (2, 2, 2), (3, 4, 10)]:
        x = random(n, 3, h, w)
        up = doubled(x.reshape(n, 3, h // 2, 2, w // 2, 2).max((3, 5)))
        wanted = np.concatenate([x, up][::order], 1)
        np.testing.assert_array_equal(engine.run({"x": x})["y"], wanted)
    with pytest.raises(kiln.Error, match=r"Concat.*must be equal"):
        engine.run({"x": random(1, 3, 5, 4)})


@pytest.mark.parametrize("rows", ["m", 4])
def test_a_concat_of_a_tile(device, rows):
    g = Graph()
    tiled = g.Tile(g.input("a", ["n", 2]), [2, 1])
    model = g.model(y=g.Concat(g.input("b", [rows, 2]), g.Neg(tiled), tiled, axis=1))
    a, b = random(2, 2), random(4, 2)
    y = kiln.build(model, device=device).run({"a": a, "b": b})["y"]
    np.testing.assert_array_equal(y, np.hstack([b, -np.tile(a, (2, 1)), np.tile(a, (2, 1))]))
