"""Faults that the tester found, with the right values."""

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph
from runs import agrees, parsed


@pytest.mark.parametrize("opset", [11, 17])
def test_hardmax_of_an_empty_axis_is_empty(device, opset):
    g = Graph(opset)
    model = g.model(y=g.Hardmax(g.input("x", [2, "n"]), axis=1))
    engine = kiln.build(model, device=device, shapes={"x": [(2, 0), (2, 3), (2, 4)]})
    assert engine.run({"x": np.zeros((2, 0), np.float32)})["y"].shape == (2, 0)
    y = engine.run({"x": np.float32([[-3, -1, -1], [-2, -5, -4]])})["y"]
    np.testing.assert_array_equal(y, [[0, 1, 0], [1, 0, 0]])


@pytest.mark.parametrize("axis", [2, 3])
def test_the_average_of_a_window_that_holds_only_padding_is_zero(device, axis):
    g = Graph(19)
    window = {"kernel_shape": [2, 2], "dilations": [2, 2], "pads": [1] * 4}
    model = g.model(y=g.AveragePool(g.input("x", [1, 1, "h", "w"]), **window))
    x = np.float32([1, 2, 3]).reshape(1, 1, 3, 1).swapaxes(2, axis).copy()
    y = kiln.build(model, device=device, optimization_level=0).run({"x": x})["y"]
    np.testing.assert_array_equal(y, np.zeros_like(x), strict=True)


def test_a_loop_stacks_a_size_that_its_body_reads_and_lessens(device):
    model = parsed(
        """g (int64 turns, float[6] x) => (float[] y) {
          y = Loop(turns, "") <body = f (int64 i, bool on) => (bool o, float[] b) {
            o = Identity(on) c = Cast<to = 1>(i) s = Mul(x, c) t = Add(s, x)
            n = NonZero(t) h = Cast<to = 1>(n) b = Pad(h, crop) }>
        }""",
        crop=[0, -1, 0, -1],
    )
    rows = np.float32([[1, 0, 2, 3, 0, 4], [1, 2, 3, 4, 5, 0]])
    agrees(model, [{"turns": np.array(2), "x": x} for x in rows], device)


def test_a_blackman_window_has_a_square_root(device):
    g = Graph()
    model = g.model(y=g.Sqrt(g.BlackmanWindow(g.input("size", [], np.int64), periodic=0)))
    y = kiln.build(model, device=device).run({"size": np.array(9)})["y"]
    np.testing.assert_allclose(y[1:-1] ** 2, np.blackman(9)[1:-1], 1e-6)
    assert y[0] == y[-1] == 0
