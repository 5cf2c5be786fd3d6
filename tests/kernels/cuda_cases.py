"""Layers of odd sizes that between them reach every path of the product and attention kernels."""

import numpy as np

from graphs import Graph, random


def case(g, **outputs):
    shapes = {i.name: [d.dim_value for d in i.type.tensor_type.shape.dim] for i in g.inputs}
    return g.model(**outputs), {
        name: random(*shape, seed=len(name)) for name, shape in shapes.items()
    }


def conv(shape, filters, window, activation="Relu", residual=False, group=1, **attributes):
    """Between two pools, so that the layer reads and writes the layout that it has in a network."""
    g = Graph()
    x = g.input("x", shape)
    others = len(window) - 1
    pool = {"kernel_shape": [1] * others + [2], "pads": [0] * (2 * others + 1) + [1]}
    if shape[1] > 4:
        x = g.MaxPool(x, **pool)
    weights = random(filters, shape[1] // group, *window)
    y = g.Conv(
        x, weights / np.float32(weights[0].size ** 0.5), random(filters), group=group, **attributes
    )
    if residual:
        y = g.Add(y, x)
    y = g.Mul(y, g.Sigmoid(y)) if activation == "SiLU" else g.node(activation, y)
    return case(g, y=g.MaxPool(y, **pool))


def computed_filters(shape, filters, **attributes):
    g = Graph()
    return case(g, y=g.Conv(g.input("x", shape), g.Relu(g.input("filters", filters)), **attributes))


def gated(shape, filters):
    """Squeeze-and-excite. The gate joins the last convolution."""
    g, channels = Graph(), shape[1]
    x = g.Conv(g.input("x", shape), random(channels, 1, 3, 3) / 3, group=channels, **SAME)
    gate = g.Sigmoid(g.Conv(g.GlobalAveragePool(x), random(channels, channels, 1, 1)))
    y = g.Conv(g.Mul(gate, x), random(filters, channels, 1, 1) / 9, random(filters))
    return case(g, y=g.MaxPool(y, kernel_shape=[1, 2], pads=[0, 0, 0, 1]))


def excited(shape, hidden, window=3, depthwise=True, depth=4, **attributes):
    """A mobile network's block, whose gate has two layers. A `depth` of 8 or more is expanded."""
    g, (images, channels, *_) = Graph(), shape
    x = g.Relu(convolve(g, g.input("x", [images, depth, *shape[2:]]), depth, channels, 1))
    if depthwise:
        weights, pads = random(channels, 1, window, window) / window, [window // 2] * 4
        x = g.Relu(g.Conv(x, weights, random(channels), group=channels, pads=pads, **attributes))
    if not hidden:
        return case(g, y=convolve(g, x, channels, 24, 1, 6))
    squeezed = g.Relu(convolve(g, g.GlobalAveragePool(x), channels, hidden, 1, 2))
    gate = g.Sigmoid(convolve(g, squeezed, hidden, channels, 1, 4))
    return case(g, y=convolve(g, g.Mul(gate, x), channels, 24, 1, 6))


def block_with_shortcut(place):
    """A mobile network's block, of which the layer at that place adds its own input."""
    g = Graph()
    depth = 16 if place == 0 else 8
    x = convolve(g, g.input("x", [2, 4, 9, 9]), 4, depth, 1)
    layers = [
        lambda x: convolve(g, x, depth, 16, 1, 2),
        lambda x: g.Conv(x, random(16, 1, 3, 3) / 3, random(16), group=16, pads=[1] * 4),
        lambda x: convolve(g, x, 16, 16, 1, 4),
        lambda x: convolve(g, x, 16, 16, 1, 6),
    ]
    for i, layer in enumerate(layers):
        if i == 2:
            image, x = x, g.GlobalAveragePool(x)
        x = g.Tanh(g.Add(layer(x), x) if i == place else layer(x))
    return case(g, y=convolve(g, g.Mul(x, image), 16, 24, 1, 8))


def dense_layer(shape, filters):
    """A batch norm and ReLU after a concat join the convolution that follows."""
    g, channels = Graph(), 2 * shape[1]
    x = g.MaxPool(g.input("x", shape), kernel_shape=[1, 2], pads=[0, 0, 0, 1])
    x = g.Concat(x, g.Conv(x, random(shape[1], shape[1], 1, 1) / 4), axis=1)
    x = g.Add(g.Mul(x, random(channels, 1, 1)), random(channels, 1, 1, seed=1))
    y = g.Relu(g.Conv(g.Relu(x), random(filters, channels, 1, 1) / 9))
    return case(g, y=g.MaxPool(y, kernel_shape=[1, 2], pads=[0, 0, 0, 1]))


def linear(rows, depth, filters, residual=False, last=False):
    g = Graph(20)
    x = g.LayerNormalization(g.input("x", [*rows, depth]), random(depth))
    y = g.Add(g.MatMul(x, random(depth, filters) / np.float32(depth**0.5)), random(filters))
    y = g.Add(y, x) if residual else g.Gelu(y)
    return case(g, y=y if last else g.LayerNormalization(y, random(filters)))


def dense(g, x, depth, filters, seed=0):
    weights = random(depth, filters, seed=seed) / np.float32(depth**0.5)
    return g.Add(g.MatMul(x, weights), random(filters, seed=seed + 1))


def with_positions(sequences, tokens):
    g = Graph(20)
    y = g.Add(dense(g, g.input("x", [sequences, tokens, 264]), 264, 72), random(tokens, 72))
    return case(g, y=dense(g, g.Relu(y), 72, 8, 2))


def layer_norm(g, x, width, seed):
    return g.LayerNormalization(x, 1 + random(width, seed=seed) / 4, random(width, seed=seed + 1))


def normed_layers(rows, width, after, shows_hidden=False):
    """A norm between products: on the branch, or after the sum, where it is a residual too."""
    g = Graph(20)
    x = dense(g, g.input("x", [*rows, 40]), 40, width)
    if after:
        x = y = layer_norm(g, x, width, 2)
    else:
        y = layer_norm(g, x, width, 2)
    hidden = dense(g, y, width, 136, 4)
    y = dense(g, g.Gelu(hidden), 136, width, 6)
    y = dense(g, layer_norm(g, g.Add(y, x), width, 8), width, 72, 10)
    return case(g, y=y, **({"hidden": hidden} if shows_hidden else {}))


def gated_layer(rows, width, hidden):
    """GEGLU, after an RMS norm."""
    g = Graph(23)
    x = g.RMSNormalization(dense(g, g.input("x", [*rows, 40]), 40, width), 1 + random(width) / 4)
    value, gate = g.Split(dense(g, x, width, 2 * hidden, 2), [hidden, hidden], axis=-1, outputs=2)
    return case(g, y=dense(g, g.Mul(value, g.Gelu(gate)), hidden, 24, 4))


def modulated(images, tokens):
    """A diffusion transformer's two streams, with vectors for each image and joint attention."""
    g = Graph(23)
    vectors = dense(g, g.input("time", [images, 1, 16]), 16, 192)
    scale, shift, gate = g.Split(vectors, [64] * 3, axis=2, outputs=3)
    x = dense(g, g.input("x", [images, tokens, 40]), 40, 64)
    y = g.Add(g.Mul(g.LayerNormalization(x, np.ones(64, np.float32)), g.Add(scale, 1.0)), shift)
    streams = [y, g.input("text", [images, 35, 64])]

    def heads(stream, seed):
        split = g.Reshape(dense(g, stream, 64, 64, seed), [images, -1, 2, 32])
        return g.Transpose(split, perm=[0, 2, 1, 3])

    y = g.Attention(
        *(
            g.Concat(*(heads(s, 2 * i + 7 * j) for j, s in enumerate(streams)), axis=2)
            for i in range(3)
        )
    )
    y = g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [images, -1, 64])
    y = dense(g, g.Slice(y, [0], [tokens], [1]), 64, 64, 20)
    return case(g, y=g.LayerNormalization(g.Add(g.Mul(y, gate), x), random(64)))


def convolve(g, x, channels, filters, size=3, seed=0):
    weights = random(filters, channels, size, size, seed=seed) / np.float32(size * channels**0.5)
    return g.Conv(x, weights, random(filters, seed=seed + 1), pads=[size // 2] * 4)


def group_normed(shape, filters, groups):
    """A diffusion model's residual block, with a vector for each image between its convolutions."""
    g, (images, channels, *_) = Graph(21), shape

    def activated(x, width, seed):
        gamma, beta = 1 + random(width, seed=seed) / 4, random(width, seed=seed + 1)
        y = g.GroupNormalization(x, gamma, beta, num_groups=groups)
        return g.Mul(y, g.Sigmoid(y))

    x = convolve(g, g.input("x", [images, 8, *shape[2:]]), 8, channels, 1)
    y = convolve(g, activated(x, channels, 0), channels, filters)
    y = g.Add(y, convolve(g, g.input("time", [images, 8, 1, 1]), 8, filters, 1))
    y = g.Add(convolve(g, activated(y, filters, 2), filters, channels, seed=2), x)
    return case(g, y=g.MaxPool(y, kernel_shape=[1, 2], pads=[0, 0, 0, 1]))


def upsampled(shape, filters):
    g = Graph()
    x = convolve(g, g.input("x", [shape[0], 8, *shape[2:]]), 8, shape[1], 1)
    x = g.Resize(x, None, np.float32([1, 1, 2, 2]), mode="nearest")
    y = g.Relu(convolve(g, x, shape[1], filters))
    return case(g, y=g.MaxPool(y, kernel_shape=[1, 2], pads=[0, 0, 0, 1]))


def bottlenecks(width=48):
    """Residual blocks, which stay in 8 bits from layer to layer."""
    g = Graph()

    def layer(x, channels, filters, size, seed):
        weights = random(filters, channels, size, size, seed=seed) / np.float32(
            size * channels**0.5
        )
        return g.Conv(x, weights, random(filters) / 4, pads=[size // 2] * 4)

    x = g.Relu(layer(g.input("x", [3, width, 17, 19]), width, width, 1, 0))
    for block in (1, 2):
        x = g.Relu(
            g.Add(layer(g.Relu(layer(x, width, width, 3, block)), width, width, 1, block), x)
        )
    return case(g, y=layer(x, width, width, 1, 3))


def detector(size=(70, 82)):
    """Narrow layers with SiLU, a split block, pools, and two levels of scores in one output."""
    g, seeds = Graph(), iter(range(0, 99, 2))

    def layer(x, channels, filters, window, stride=1, group=1):
        weights = random(filters, channels // group, window, window, seed=next(seeds))
        weights *= np.float32(1.5 / weights[0].size ** 0.5)
        options = {"pads": [window // 2] * 4, "strides": [stride] * 2, "group": group}
        y = g.Conv(x, weights, random(filters) / 4, **options)
        return g.Mul(y, g.Sigmoid(y))

    x = layer(layer(g.input("x", [2, 3, *size]), 3, 16, 3, 2), 16, 32, 3, 2)
    kept, mixed = g.Split(layer(x, 32, 32, 1), [16, 16], axis=1, outputs=2)
    added = g.Add(layer(layer(mixed, 16, 8, 3), 8, 16, 3), mixed)
    fine = layer(g.Concat(kept, mixed, added, axis=1), 48, 80, 1)
    coarse = g.MaxPool(layer(fine, 80, 32, 3, 2), kernel_shape=[5, 5], pads=[2] * 4)
    levels = [
        convolve(g, layer(fine, 80, 80, 3, group=80), 80, 24, 1),
        convolve(g, coarse, 32, 24, 1),
    ]
    return case(g, y=g.Sigmoid(g.Concat(*(g.Reshape(y, [2, 24, -1]) for y in levels), axis=2)))


def separable(shape, filters, window=(3, 3), **attributes):
    g, channels = Graph(), shape[1]
    x = convolve(g, g.input("x", [shape[0], 64, *shape[2:]]), 64, channels, 1)
    y = g.Conv(x, random(channels, 1, *window) / 3, random(channels), group=channels, **attributes)
    y = convolve(g, g.Clip(y, 0.0, 6.0), channels, filters, 1, 2)
    y = g.Add(y, x) if filters == channels else g.Mul(y, g.Sigmoid(y))
    return case(g, y=g.MaxPool(y, kernel_shape=[1, 2], pads=[0, 0, 0, 1]))


def pooled_stem(shape, filters, window, margins, **pool):
    g = Graph()
    weights = random(filters, shape[1], *window) / np.float32((shape[1] * np.prod(window)) ** 0.5)
    y = g.Relu(g.Conv(g.input("x", shape), weights, random(filters), strides=[2, 2], pads=margins))
    y = g.MaxPool(y, kernel_shape=[3, 3], strides=[2, 2], **pool)
    return case(g, y=convolve(g, y, filters, 16, 1))


def perceptron():
    g = Graph(20)
    x = g.LayerNormalization(g.input("x", [2, 75, 208]), random(208))
    y = g.Gelu(g.Add(g.MatMul(x, random(208, 336) / 14), random(336)))
    y = g.Add(g.MatMul(y, random(336, 208) / 18), x)
    return case(g, y=g.LayerNormalization(y, random(208)))


def beyond_l2(layers):
    """Equal layers, large enough that they walk their tiles in alternate directions."""
    g = Graph()
    x = g.input("x", [(1 << 18) + 5, 64])
    for layer in range(layers):
        x = g.Relu(g.MatMul(x, random(64, 64, seed=layer) / 6))
    return case(g, y=x)


def batched(first, second, swap=False):
    g = Graph()
    a, b = g.Relu(g.input("a", first)), g.Relu(g.input("second", second))
    return case(g, y=g.MatMul(a, g.Transpose(b, perm=[0, 1, 3, 2]) if swap else b))


def batched_across():
    """Memory runs along the rows of one operand and the columns of the other; three batch axes."""
    g = Graph()
    x = g.Relu(g.MatMul(g.input("x", [2, 3, 2, 90, 16]), random(16, 160) / 4))
    a, b = g.Split(x, [72, 88], axis=4, outputs=2)
    return case(g, y=g.Add(g.MatMul(g.Transpose(a, perm=[0, 1, 2, 4, 3]), b), random(88)))


def batched_backwards():
    """Both operands are views whose batches run backwards, and so do the second's columns."""
    g = Graph()
    a = g.Slice(g.Softmax(g.input("a", [3, 40, 64])), [-1], [-9], [0], [-1])
    b = g.Slice(g.Softmax(g.input("second", [3, 24, 64])), [-1, -1], [-99, -99], [0, 1], [-1, -1])
    return case(g, y=g.MatMul(a, g.Transpose(b, perm=[0, 2, 1])))


def attention(queries, keys, size, value_size=None, heads=(3, 3), bias=None, causal=False):
    """`bias` is an input's shape, or a constant."""
    g = Graph(23)
    q = g.input("q", [2, heads[0], queries, size])
    k = g.input("keys", [2, heads[1], keys, size])
    v = g.input("values", [2, heads[1], keys, value_size or size])
    mask = g.input("the_bias", bias) if isinstance(bias, list) else bias
    return case(g, y=g.Attention(q, k, v, mask, is_causal=int(causal)))


def self_attention(
    batch, tokens, heads, size, depth=96, bias=None, norm=True, order="bthd", **options
):
    """One product gives q, k and v. `order` is that of its axes: sequences or tokens may come
    first, and each head may have its three side by side. `bias` is an input's shape."""
    g, sizes = Graph(23), {"b": batch, "t": tokens, "3": 3, "h": heads, "d": size}
    order = order if "3" in order else order.replace("h", "3h")
    x = g.input("x", [*(sizes[axis] for axis in order[:2]), 40 if norm else depth])
    if norm:
        x = layer_norm(g, dense(g, x, 40, depth), depth, 2)
    y = g.Reshape(dense(g, x, depth, 3 * heads * size, 4), [0, 0, *(sizes[a] for a in order[2:])])
    y = g.Transpose(y, perm=[order.index(axis) for axis in "3bhtd"])
    q, k, v = (g.Squeeze(part, [0]) for part in g.Split(y, num_outputs=3, outputs=3))
    return case(g, y=g.Attention(q, k, v, bias and g.input("the_bias", bias), **options))


SAME = {"pads": [1, 1, 1, 1]}
PRODUCTS = {
    "one_row": lambda: linear([1], 1100, 37, last=True),
    "few_rows": lambda: linear([1, 7], 52, 200),
    "long_depth": lambda: linear([3, 23], 1480, 72),
    "residual": lambda: linear([2, 75], 328, 328, residual=True),
    "many_tiles": lambda: linear([2, 4801], 264, 264, residual=True),
    "positions": lambda: with_positions(7, 23),
    "norm_on_branch": lambda: normed_layers([2, 75], 96, after=False),
    "norm_after_sum": lambda: normed_layers([3, 3003], 352, after=True),
    "wide_norm": lambda: normed_layers([3, 1709], 512, after=True),
    "gated_layer": lambda: gated_layer([2, 2203], 288, 200),
    "modulated": lambda: modulated(2, 576),
    "group_normed": lambda: group_normed([3, 72, 104, 120], 96, 4),
    "upsampled": lambda: upsampled([2, 136, 37, 48], 264),
    "excited": lambda: excited([3, 72, 29, 31], 6, strides=[2, 2]),
    "excited_wide": lambda: excited([2, 1152, 7, 7], 44, window=5),
    "excited_alone": lambda: excited([3, 264, 9, 9], 66, depthwise=False),
    "expanded": lambda: excited([3, 120, 45, 37], 0, window=5, depth=24, strides=[2, 2]),
    "expanded_and_excited": lambda: excited([2, 480, 14, 13], 20, depth=80),
    "odd_filters": lambda: linear([333], 77, 131, last=True),
    "batched": lambda: batched([2, 3, 45, 70], [2, 1, 70, 51]),
    "batched_swapped": lambda: batched([2, 3, 45, 72], [2, 3, 67, 72], swap=True),
    "batched_aligned": lambda: batched([2, 3, 150, 136], [2, 1, 136, 200]),
    "batched_deep": lambda: batched([1, 2, 70, 520], [2, 2, 264, 520], swap=True),
    "batched_across": batched_across,
    "batched_backwards": batched_backwards,
    "pointwise": lambda: conv([3, 24, 101, 103], 144, [1, 1], "SiLU"),
    "five_slabs": lambda: conv([9, 64, 79, 81], 80, [1, 1]),
    "deep_3x3": lambda: conv([1, 208, 7, 9], 208, [3, 3], residual=True, **SAME),
    "narrow_3x3": lambda: conv([5, 16, 83, 91], 16, [3, 3], "SiLU", residual=True, **SAME),
    "medium_3x3": lambda: conv([3, 32, 67, 93], 80, [3, 3], **SAME),
    "uneven_window": lambda: conv(
        [2, 40, 19, 23], 56, [2, 5], pads=[1, 3, 0, 1], strides=[2, 1], dilations=[3, 1]
    ),
    "dilated": lambda: conv([2, 64, 19, 23], 32, [3, 2], pads=[2, 0, 1, 3], dilations=[2, 3]),
    "sound": lambda: conv([2, 32, 1301], 32, [7], residual=True, pads=[9, 9], dilations=[3]),
    "few_lines": lambda: conv([2, 72, 3, 150], 19, [1, 4], pads=[1, 2, 0, 0]),
    "large_window": lambda: conv([2, 32, 21, 27], 3, [9, 9], pads=[4] * 4),
    "volume": lambda: conv([2, 24, 5, 9, 11], 24, [3, 3, 3], residual=True, pads=[1] * 6),
    "uneven_volume": lambda: conv(
        [2, 72, 7, 6, 9],
        40,
        [2, 1, 3],
        pads=[2, 0, 1, 0, 1, 2],
        strides=[2, 1, 3],
        dilations=[3, 1, 1],
    ),
    "grey_volume": lambda: conv([1, 1, 6, 7, 9], 16, [3, 2, 3], strides=[2, 1, 1]),
    "computed_filters": lambda: computed_filters([2, 19, 9, 11], [21, 19, 2, 3], pads=[1, 0, 0, 2]),
    "computed_volume": lambda: computed_filters([1, 8, 4, 5, 6], [9, 8, 3, 2, 2]),
    "gated": lambda: gated([7, 200, 5, 7], 40),
    "gated_narrow": lambda: gated([3, 32, 37, 41], 19),
    "dense_layer": lambda: dense_layer([2, 40, 9, 11], 128),
    "grouped": lambda: conv([2, 72, 13, 11], 72, [3, 3], group=3, **SAME),
    "short_last_group": lambda: conv([1, 48, 9, 11], 48, [3, 3], group=3, **SAME),
    "depthwise": lambda: conv([3, 40, 15, 13], 40, [3, 3], "SiLU", group=40, **SAME),
    "depthwise_strided": lambda: conv(
        [2, 22, 15, 18], 22, [5, 5], group=22, strides=[2, 2], pads=[1, 2, 2, 1]
    ),
    "stem": lambda: conv([2, 3, 61, 68], 64, [7, 7], strides=[2, 2], pads=[3, 3, 3, 3]),
    "pooled_stem": lambda: pooled_stem([2, 3, 61, 130], 64, [7, 7], [3] * 4, **SAME),
    "uneven_pooled_stem": lambda: pooled_stem([1, 1, 44, 47], 83, [2, 3], [0] * 4, ceil_mode=1),
    "even_pooled_stem": lambda: pooled_stem([1, 4, 23, 29], 24, [8, 4], [2, 1, 3, 2]),
    "narrow_strided": lambda: conv([3, 24, 37, 45], 13, [3, 3], strides=[2, 2], **SAME),
    "separable": lambda: separable([3, 80, 21, 35], 80, **SAME),
    "separable_widening": lambda: separable([2, 48, 23, 41], 70, strides=[2, 2], **SAME),
    "separable_narrowing": lambda: separable([1, 112, 13, 20], 64, (2, 4), dilations=[2, 3]),
    "grey_stem": lambda: conv([3, 1, 29, 31], 20, [3, 4], "SiLU", **SAME),
}

ATTENTIONS = {
    "plain": lambda: attention(77, 197, 64),
    "long": lambda: attention(420, 530, 64, heads=(2, 1)),
    "long_and_causal": lambda: attention(290, 290, 32, heads=(1, 1), causal=True),
    "long_and_odd": lambda: attention(200, 300, 72, 40),
    "long_and_wide": lambda: attention(150, 260, 160, 200, heads=(1, 1)),
    "key_bias": lambda: attention(50, 130, 32, 64, bias=[2, 1, 1, 130]),
    "full_bias": lambda: attention(49, 49, 40, bias=[1, 3, 49, 49]),
    "causal": lambda: attention(100, 100, 128, heads=(4, 2), causal=True),
    "causal_runs": lambda: attention(330, 330, 16, causal=True),
    "aligned_bias": lambda: attention(70, 168, 80, bias=[2, 1, 70, 168]),
    "constant_bias": lambda: attention(70, 133, 32, bias=random(1, 3, 70, 133)),
}

SELF_ATTENTIONS = {
    "whole_tiles": lambda: self_attention(3, 128, 2, 64, depth=288, bias=[3, 1, 1, 128]),
    "in_eights": lambda: self_attention(3, 197, 2, 64, depth=256, order="tbhd"),
    "windows": lambda: self_attention(7, 49, 4, 32, bias=[1, 4, 49, 49]),
    "causal": lambda: self_attention(5, 77, 1, 64, norm=False, depth=72, is_causal=1),
    "short": lambda: self_attention(13, 21, 4, 16, bias=[13, 4, 1, 21], order="bth3d"),
    "wide_heads": lambda: self_attention(2, 100, 3, 80, depth=264, norm=False),
    "odd_heads": lambda: self_attention(2, 150, 2, 48, bias=[2, 1, 1, 150]),
}
