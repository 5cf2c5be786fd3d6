"""On a GPU, a value too large for FP16 is an error wherever it can have changed an output."""

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph, onnxruntime_outputs, random

pytestmark = pytest.mark.gpu
EIGHTS = np.full((64, 64), 8, np.float32)
SMALL = np.full((64, 64), 2**-10, np.float32)


def build(model, **options):
    return kiln.build(model, device="cuda", precision="fp16", **options)


def assert_right(engine, model, inputs):
    wanted = onnxruntime_outputs(model, inputs)["y"]
    np.testing.assert_allclose(engine.run(inputs)["y"], wanted, rtol=1e-2, atol=1e-2)


def one_large(shape, value):
    """Ones, but for the last element's row."""
    x = np.ones(shape, np.float32)
    x[(-1,) * (len(shape) - 1)] = value
    return x


def two_products(between, rows=70):
    g = Graph()
    first = g.MatMul(g.input("x", [rows, 64]), EIGHTS, name="first")
    return g.model(y=g.MatMul(between(g, first), SMALL))


@pytest.mark.parametrize("rows", [1, 70, 600])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_product_that_overflows_names_its_node_and_the_remedy(rows, sign):
    model = two_products(lambda g, x: g.LeakyRelu(x, alpha=0.9), rows)
    engine = build(model, optimization_level=0)
    with pytest.raises(kiln.Error, match=r'"first".* overflows FP16.* bf16'):
        engine.run({"x": one_large((rows, 64), sign * 255)})
    assert_right(engine, model, {"x": one_large((rows, 64), sign * 127)})
    wider = kiln.build(model, device="cuda", precision="bf16", optimization_level=0)
    assert_right(wider, model, {"x": one_large((rows, 64), sign * 255)})


@pytest.mark.parametrize(
    ("between", "value"),
    [
        (lambda g, x: g.Relu(x), -255),
        (lambda g, x: g.Sigmoid(x), 255),
        (lambda g, x: g.Tanh(g.Mul(x, 0.125)), -255),
        (lambda g, x: g.Clip(x, -6.0, 6.0), 255),
    ],
)
@pytest.mark.parametrize("is_stored", [False, True])
def test_a_value_that_only_saturates_is_no_error(between, value, is_stored):
    def stored_first(g, x):
        return between(g, g.Concat(x, g.Slice(x, [3], [9]), axis=0) if is_stored else x)

    model = two_products(stored_first)
    assert_right(build(model, optimization_level=0), model, {"x": one_large((70, 64), value)})


def test_an_overflow_that_a_later_layer_hides_is_still_an_error():
    g = Graph()
    first = g.MatMul(g.input("x", [8, 64]), EIGHTS, name="first")
    model = g.model(y=g.ArgMax(g.MatMul(g.Abs(first), random(64, 64) / 64), axis=1))
    with pytest.raises(kiln.Error, match='"first"'):
        build(model, optimization_level=0).run({"x": one_large((8, 64), 255)})


@pytest.mark.parametrize(
    ("channels", "size", "groups"), [(3, 3, 1), (16, 1, 1), (16, 3, 1), (16, 3, 16)]
)
@pytest.mark.parametrize("pixel", [1e5, 6e4])
def test_convolutions_check_their_input_and_their_result(channels, size, groups, pixel):
    g = Graph()
    weights = np.full((16, channels // groups, size, size), 2, np.float32)
    y = g.Conv(g.input("x", [2, channels, 13, 12]), weights, group=groups, name="first")
    model = g.model(y=g.Conv(y, np.full((8, 16, 1, 1), 2**-8, np.float32)))
    engine = build(model, optimization_level=0)
    x = random(2, channels, 13, 12)
    assert_right(engine, model, {"x": x})
    x[1, -1, -1, -1] = pixel
    with pytest.raises(kiln.Error, match=r'"first".* overflows FP16'):
        engine.run({"x": x})


@pytest.mark.parametrize(("pixel", "is_excited"), [(6e4, False), (1e4, False), (1e4, True)])
def test_each_layer_of_a_mobile_block_is_checked(pixel, is_excited):
    """The larger pixel overflows in the first layer, and the other in the second."""
    g = Graph()
    x = g.Conv(
        g.input("x", [2, 8, 13, 12]), np.eye(8, dtype=np.float32)[..., None, None], pads=[1] * 4
    )
    x = g.Relu(g.Conv(x, np.full((16, 8, 1, 1), 2, np.float32)))
    taps = np.full((16, 1, 3, 3), 4 if pixel < 3e4 else 2**-6, np.float32)
    y = g.Relu(g.Conv(x, taps, group=16, pads=[1] * 4))
    if is_excited:
        hidden = g.Relu(g.Conv(g.GlobalAveragePool(y), SMALL[:4, :16, None, None]))
        y = g.Mul(y, g.Sigmoid(g.Conv(hidden, SMALL[:16, :4, None, None])))
    model = g.model(y=g.Conv(y, SMALL[:8, :16, None, None]))
    engine = build(model, optimization_level=0)
    assert any(kernel["tactic"].startswith("expansion") for kernel in engine.describe()["kernels"])
    x = random(2, 8, 13, 12)
    assert_right(engine, model, {"x": x})
    x[1, -1, -1, -1] = pixel
    with pytest.raises(kiln.Error, match="overflows FP16"):
        engine.run({"x": x})


def test_an_infinity_that_comes_in_goes_through():
    model = two_products(lambda g, x: g.Relu(x))
    y = build(model, optimization_level=0).run({"x": one_large((70, 64), np.inf)})["y"]
    assert np.isposinf(y[-1]).all() and (y[:-1] == 32).all()


def test_the_rows_that_pad_a_tile_are_not_judged():
    """They hold zeros, of which this epilogue makes a large number."""
    model = two_products(lambda g, x: g.Mul(g.Sub(x, np.full(64, 60, np.float32)), 2000.0), 600)
    x = np.full((600, 64), 60.5 / 512, np.float32)
    assert_right(build(model, optimization_level=0), model, {"x": x})


def test_two_masks_of_a_half_model_may_add_up_to_minus_infinity():
    g = Graph()
    x, mask = g.input("x", [40, 40], np.float16), g.input("mask", [40], np.float16)
    causal = np.triu(np.full((40, 40), -65504, np.float16), 1)
    total = g.Add(mask, causal)
    model = g.model(y=g.Softmax(g.Add(x, total)), z=g.Softmax(g.Add(g.Neg(x), total), axis=1))
    padding = np.where(np.arange(40) < 30, 0, -65504).astype(np.float16)
    assert_right(build(model), model, {"x": random(40, 40, dtype=np.float16), "mask": padding})


def test_a_cast_to_half_in_the_model_gives_infinity():
    g = Graph()
    model = g.model(y=g.Cast(g.Cast(g.input("x", [2]), to=10), to=1))
    assert build(model).run({"x": np.float32([1, 1e6])})["y"].tolist() == [1, np.inf]
