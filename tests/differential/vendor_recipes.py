"""ONNX Runtime's own operators, where it has a kernel for the CPU."""

import numpy as np
from growth import fixed, is_fixed, number
from recipe_book import recipe


def floats(g, ranks, where=lambda x: True):
    return g.pick("f", ranks, lambda x: x.dtype == np.float32 and where(x))


def is_filled(x):
    return all(map(min, x.sizes))


def random_bytes(g, sizes):
    return g.input(sizes, lambda shape, _: g.numbers.integers(0, 256, shape, np.uint8))


@recipe(6)
def vendors_movement(g):
    x = floats(g, range(2, 5), is_filled)
    axis, rows = g.between(0, x.rank - 1), [g.any_size(), fixed(1)]
    return g.choice(
        [
            lambda: g.vendor("ExpandDims", x, np.int32(g.between(-x.rank - 1, x.rank))),
            lambda: g.vendor("Trilu", x, np.int64(g.between(-2, 2)), upper=g.between(0, 1)),
            lambda: g.vendor("Pad", x, g.several(2 * x.rank, 0, 2), mode="edge"),
            lambda: g.vendor("GatherND", x, g.indices(rows, x.sizes[0], negative=False)),
            lambda: g.vendor("Range", np.int64(1), g.Size(x), np.int64(g.between(1, 3))),
            lambda: g.vendor("Unique", g.Floor(g.Reshape(g.fresh(rows), [-1])), outputs=3),
            lambda: g.vendor(
                "UnfoldTensor",
                x,
                dim=axis,
                size=g.between(1, min(x.sizes[axis])),
                step=g.between(1, 2),
            ),
        ]
    )()


@recipe(4)
def vendors_product(g):
    x = floats(g, [2], lambda x: is_filled(x) and is_fixed(x.sizes[1]))
    depth, filters = number(x.sizes[1]), g.width()
    w = g.weights([filters, depth], np.float32, depth)

    def four_bits():
        codes = g.numbers.integers(0, 256, (filters * depth + 1) // 2, np.uint8)
        scales = g.positive([(filters * depth + 15) // 16], np.float32)
        sizes = {"K": depth, "N": filters, "block_size": 16}
        return g.vendor("MatMulBnb4", x, codes, scales, quant_type=g.between(0, 1), **sizes)

    return g.choice(
        [
            lambda: g.vendor("TransposeMatMul", x, w, transB=1, alpha=0.5),
            lambda: g.vendor("CDist", x, g.Add(w, np.float32(9)), metric="sqeuclidean"),
            lambda: g.vendor(
                "MatMulInteger16", g.fresh(x.sizes, np.int16), g.data([depth, filters], np.int16)
            ),
            four_bits,
        ]
    )()


@recipe(4)
def vendors_gate(g):
    x = floats(g, [3], lambda x: is_filled(x) and is_fixed(x.sizes[2]))
    other, gains = g.like(x.sizes, x.dtype), g.positive([number(x.sizes[2])], x.dtype)
    return g.choice(
        [
            lambda: g.vendor("ScaledSiLU", x, alpha=0.3),
            lambda: g.vendor("GatedAdd", x, other, g.like([*x.sizes[:2], fixed(1)], x.dtype)),
            lambda: g.vendor("GatedRMSNorm", x, gains, other, epsilon=0.1),
            lambda: g.vendor("Inverse", g.Add(g.Sigmoid(square(g, x)), 9 * np.eye(3, dtype="f"))),
        ]
    )()


def square(g, x):
    return g.like([x.sizes[0], fixed(3), fixed(3)], x.dtype)


@recipe(5)
def vendors_window(g):
    x = floats(g, [4], lambda x: is_filled(x) and is_fixed(x.sizes[1]))
    channels = number(x.sizes[1])

    def causal():
        line, taps = g.Reshape(x, [0, 0, -1]), g.between(2, 4)
        w = g.weights([channels, 1, taps], x.dtype, taps)
        return g.vendor("CausalConvWithState", line, w, activation="silu", outputs=2)

    def sampled():
        grid = g.like([x.sizes[0], g.any_size(), fixed(2), fixed(2)], x.dtype)
        return g.vendor("GridSample", x, g.Tanh(grid), padding_mode="border")

    def transposed():
        w, pads = g.weights([channels, 2, 3, 3], x.dtype, 9 * channels), g.several(4, 0, 1)
        return g.vendor("ConvTransposeWithDynamicPads", x, w, pads, strides=[2, 2])

    def pooled():
        window = {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": g.several(2, 1, 2)}
        return g.vendor("NhwcMaxPool", random_bytes(g, x.sizes), **window)

    def cropped():
        corners = g.numbers.uniform(0.05, 0.95, (2, 4)).astype(np.float32)
        return g.vendor("CropAndResize", x, corners, np.zeros(2, np.int32), np.int32([2, 3]))

    return g.choice([causal, sampled, transposed, pooled, cropped])()


@recipe(3)
def vendors_attention(g):
    batch, tokens, heads = g.any_size(), g.any_size(), g.between(1, 2)
    q, k, v = (g.Mul(g.fresh([batch, tokens, fixed(4 * heads)], np.float32), 0.25) for _ in "qkv")
    settings = {"q_num_heads": heads, "kv_num_heads": heads, "update_rule": "linear"}
    return g.vendor("LinearAttention", q, k, v, outputs=2, **settings)


@recipe(3)
def vendors_choice_of_bytes(g):
    x = random_bytes(g, g.any_sizes(g.between(1, 4)))
    step, zero = np.float32(g.random.uniform(0.01, 0.04)), np.uint8(g.between(100, 150))
    other = g.fresh(x.sizes, np.uint8), np.float32(step * 1.7123), zero
    result = np.float32(step * 1.3141), zero
    return g.vendor("QLinearWhere", g.like(x.sizes, np.bool_), x, step, zero, *other, *result)


@recipe(4)
def retired_or_rare(g):
    x = floats(g, [4], is_filled)
    return g.choice(
        [
            lambda: g.Celu(x, alpha=0.7),
            lambda: g.ConstantFill(x, value=1.5),
            lambda: g.Softsign(x),
            lambda: g.Crop(g.Pad(x, pads=[0, 0, 1, 1, 0, 0, 1, 1]), border=g.several(4, 0, 1)),
        ]
    )()
