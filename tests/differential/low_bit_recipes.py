"""Recipes for layers of eight and four bits."""

import numpy as np
from growth import fixed, number
from layer_recipes import filters, finished, image, rows, window
from oracle import element_type
from recipe_book import recipe
from unspecified import demand


def grid(g, dtype, shape=()):
    """A scale and a zero point."""
    scale = np.full(shape, 0.125) if g.has_ties else g.positive(shape, np.float32) / 16
    zero = g.numbers.integers(-5, 6, shape) * g.between(0, 1) + 128 * (dtype == np.uint8)
    return np.asarray(scale, np.float32), np.asarray(zero, dtype)


def quantized(g, x, dtype=None):
    """x in 8 bits, with its scale and zero point."""
    steps = grid(g, dtype or g.choice([np.int8, np.uint8]))
    return g.QuantizeLinear(x, *steps), *steps


def byte_weights(g, shape):
    return g.numbers.integers(-60, 61, shape, np.int8), np.float32(0.01), np.int8(0)


@recipe(5)
def quantize(g):
    x = g.pick("f", range(1, 5))
    if g.chance(0.2):
        demand(all(each.size for each in x.arrays))
        return g.DequantizeLinear(*g.DynamicQuantizeLinear(x, outputs=3))
    if g.chance(0.15):
        steps = grid(g, np.uint8)
        return g.vendor("DequantizeLinear", g.vendor("QuantizeLinear", x, *steps), *steps)
    axis = g.axis(x)
    shape = [number(x.sizes[axis])] if g.opset >= 13 and g.chance(0.3) else []
    steps = grid(g, g.choice([np.int8, np.uint8]), shape)
    y = g.QuantizeLinear(x, *steps, axis=axis)
    return g.DequantizeLinear(y, *steps, axis=axis) if g.chance(0.8) else y


@recipe(6)
def quantized_product(g):
    is_conv = g.chance(0.5)
    x = image(g, [4]) if is_conv else rows(g)
    shape, options = filters(g, x) if is_conv else ([number(x.sizes[-1]), g.width()], {})
    operator, w = "Conv" if is_conv else "MatMul", byte_weights(g, shape)
    q = quantized(g, x)
    form, result = g.between(0, 3), grid(g, q[0].dtype)
    if form == 0:
        sums = g.node(f"{operator}Integer", q[0], w[0], q[2], w[2], **options)
        return g.Mul(g.Cast(sums, to=element_type(np.float32)), 0.001)
    if form == 1:
        return g.DequantizeLinear(g.node(f"QLinear{operator}", *q, *w, *result, **options), *result)
    y = g.node(operator, g.DequantizeLinear(*q), g.DequantizeLinear(*w), **options)
    y = finished(g, y, 1 if is_conv else -1)
    return g.DequantizeLinear(*quantized(g, y)) if g.chance(0.6) else y


@recipe(5)
def quantized_by_onnxruntime(g):
    x = g.pick("f", range(2, 5))
    q, result = quantized(g, x, np.uint8), grid(g, np.uint8)

    def other():
        return quantized(g, g.like(x.sizes, x.dtype), np.uint8)

    y = g.choice(
        [
            lambda: g.vendor("QLinearAdd", *q, *other(), *result),
            lambda: g.vendor("QLinearMul", *q, *other(), *result),
            lambda: g.vendor("QLinearConcat", *result, *q, *other(), axis=g.axis(x)),
            lambda: g.vendor("QLinearLeakyRelu", *q, *result, alpha=0.1),
            lambda: g.vendor("QLinearSigmoid", *q, *result),
            lambda: g.vendor("QLinearGlobalAveragePool", *q, *result),
            lambda: g.vendor("QLinearAveragePool", *q, *result, **window(g, x, False, False)[1]),
        ]
    )()
    return g.DequantizeLinear(y, *result)


@recipe(3)
def quantized_product_of_onnxruntime(g):
    x = rows(g, [2, 3])
    w = byte_weights(g, [number(x.sizes[-1]), g.width()])
    demand(all(each.size for each in x.arrays))
    if g.chance(0.3):
        return g.vendor("DynamicQuantizeMatMul", x, *w)
    q = quantized(g, x, np.uint8)
    if x.rank == 2 and g.chance(0.6):
        return g.vendor("QGemm", *q, *w)
    return g.vendor("MatMulIntegerToFloat", q[0], w[0], q[1], w[1], q[2], w[2])


@recipe(1)
def four_bit_weights(g):
    x, columns = rows(g, multiple=16), g.width()
    blocks = number(x.sizes[-1]) // 16
    packed = g.numbers.integers(0, 256, (columns, blocks, 8), np.uint8)
    scales = g.positive([columns * blocks], x.dtype) / 16
    return g.vendor(
        "MatMulNBits", x, packed, scales, K=16 * blocks, N=columns, bits=4, block_size=16
    )


@recipe(1)
def four_bit_table(g):
    table = g.numbers.integers(0, 256, (9, 16), np.uint8)
    indices = g.indices(g.any_sizes(g.between(1, 2)), fixed(9))
    return g.vendor(
        "GatherBlockQuantized", table, indices, g.positive([9, 2]), bits=4, block_size=16
    )
