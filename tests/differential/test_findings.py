"""Faults that the tester found, with the right values."""

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph


@pytest.mark.parametrize("opset", [11, 17])
def test_hardmax_of_an_empty_axis_is_empty(device, opset):
    g = Graph(opset)
    model = g.model(y=g.Hardmax(g.input("x", [2, "n"]), axis=1))
    engine = kiln.build(model, device=device, shapes={"x": [(2, 0), (2, 3), (2, 4)]})
    assert engine.run({"x": np.zeros((2, 0), np.float32)})["y"].shape == (2, 0)
    y = engine.run({"x": np.float32([[-3, -1, -1], [-2, -5, -4]])})["y"]
    np.testing.assert_array_equal(y, [[0, 1, 0], [1, 0, 0]])
