"""Recipes for layers: products, windows, norms, attention and recurrences."""

import math

import numpy as np
from growth import fixed, is_fixed, number
from movement_recipes import joined
from recipe_book import recipe
from unspecified import demand


def image(g, ranks=(3, 4, 4, 4, 5)):
    return g.pick("f", ranks, lambda x: is_fixed(x.sizes[1]) and 0 < x.sizes[1][0] <= 128)


def rows(g, ranks=range(2, 5), multiple=1):
    def suits(x):
        return is_fixed(x.sizes[-1]) and x.sizes[-1][0] and x.sizes[-1][0] % multiple == 0

    return g.pick("f", ranks, suits)


def divisor(g, n):
    return g.choice([d for d in range(1, n + 1) if n % d == 0])


def finished(g, y, axis):
    """Sometimes with what usually follows a product."""
    if g.chance(0.3):
        shape = [number(y.sizes[axis])] + [1] * (y.rank - 1 - axis % y.rank)
        y = g.node(g.choice(["Add", "Mul", "Sub", "Div"]), y, g.positive(shape, y.dtype))
    if g.chance(0.2):
        y = g.Add(y, g.like(y.sizes, y.dtype))
    return g.Relu(y) if g.chance(0.25) else y


# Products


@recipe(12)
def dense(g):
    x = rows(g, range(1, 5))
    depth = number(x.sizes[-1])
    return [
        finished(g, g.MatMul(x, g.weights([depth, g.width()], x.dtype, depth)), -1)
        for _ in range(g.choice([1, 1, 1, 2, 3]))
    ]


@recipe(8)
def matmul(g):
    x = g.pick("fi", range(1, 5))
    batch = [g.choice([size, size, fixed(1)]) for size in x.sizes[g.between(0, 1) : -2]]
    if g.chance(0.1):
        return g.MatMul(x, g.like(x.sizes[-1:], x.dtype))
    if x.rank > 1 and g.chance(0.3):
        return g.MatMul(g.like([*batch, g.any_size(), x.sizes[-2]], x.dtype), x)
    if x.rank > 1 and g.chance(0.3):
        other = g.like(x.sizes, x.dtype)
        if g.chance(0.3):
            return g.vendor("FusedMatMul", x, other, transB=1, alpha=0.5)
        return g.MatMul(x, g.Transpose(other, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2]))
    return g.MatMul(x, g.like([*batch, x.sizes[-1], g.any_size()], x.dtype))


@recipe(5)
def gemm(g):
    x, columns, flip_a, flip_b = g.pick("f", [2]), g.any_size(), *g.several(2, 0, 1)
    w = g.like([x.sizes[1 - flip_a], columns][:: 1 - 2 * flip_b], x.dtype)
    bias = g.like(g.choice([[], [columns], [x.sizes[flip_a], columns]]), x.dtype)
    options = {"transA": flip_a, "transB": flip_b, "alpha": g.maybe(0.5), "beta": g.maybe(2.0)}
    if g.chance(0.2):
        return g.vendor("FusedGemm", x, w, bias, activation="Relu", **options)
    return g.Gemm(x, w, g.maybe(bias, 0.8), **options)


@recipe(4)
def einsum(g):
    x = g.pick("f", range(1, 5))
    sizes = dict(zip("abcd", x.sizes, strict=False))
    terms, operands = ["".join(sizes)], [x]
    if g.chance(0.8):
        sizes["e"] = g.any_size()
        terms.append("".join(g.random.sample(list(sizes), g.between(1, len(sizes)))))
        operands.append(g.like([sizes[letter] for letter in terms[1]], x.dtype))
    letters = sorted(set("".join(terms)))
    result = "".join(g.random.sample(letters, g.between(0, len(letters))))
    return g.Einsum(*operands, equation=f"{','.join(terms)}->{result}")


@recipe(1)
def determinant(g):
    return g.Det(g.like([*g.any_sizes(g.between(0, 1)), *[fixed(g.between(1, 4))] * 2], g.float))


# Windows


def window(g, x, dilated=True, automatic=True):
    """A kernel's shape, and attributes with which it fits in every run."""
    count = x.rank - 2
    demand(count > 0)
    kernel = [g.choice([1, 2, 3, 3, 3, 5])] * count if g.chance(0.7) else g.several(count, 1, 3)
    options = {"strides": g.maybe(g.several(count, 1, 2), 0.4), "kernel_shape": kernel}
    if automatic and g.chance(0.15):
        demand(all(min(size) >= k for size, k in zip(x.sizes[2:], kernel, strict=True)))
        return kernel, options | {"auto_pad": g.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    dilations = g.several(count, 1, 2) if dilated and g.chance(0.2) else [1] * count
    pads = (
        [k // 2 for k in kernel * 2] if g.chance(0.6) else [g.between(0, k - 1) for k in kernel * 2]
    )
    for i, size in enumerate(x.sizes[2:]):
        demand(min(size) and min(size) + pads[i] + pads[i + count] > (kernel[i] - 1) * dilations[i])
    return kernel, options | {"pads": pads, "dilations": dilations if max(dilations) > 1 else None}


def filters(g, x):
    """The shape of a convolution's weights, and its attributes."""
    channels = number(x.sizes[1])
    groups = g.choice([1, 1, 1, channels, divisor(g, channels)])
    kernel, options = window(g, x)
    count = g.width() if groups == 1 else groups * g.choice([1, 1, 2])
    return [count, channels // groups, *kernel], options | {"group": groups}


def batch_norm(g, x):
    vectors = [g.data([number(x.sizes[1])], x.dtype) for _ in range(3)]
    return g.BatchNormalization(x, *vectors, g.positive(vectors[0].shape, x.dtype))


@recipe(22)
def convolution(g):
    x, results = image(g), []
    shape, options = filters(g, x)
    for _ in range(g.choice([1, 1, 1, 2])):
        w, bias = g.weights(shape, x.dtype, math.prod(shape[1:])), g.weights(shape[:1], x.dtype)
        if g.chance(0.05):
            return g.vendor("FusedConv", x, w, bias, activation="Relu", **options)
        y = g.Conv(x, w, g.maybe(bias), **options)
        results.append(finished(g, batch_norm(g, y) if g.chance(0.2) else y, 1))
    return results


@recipe(6)
def transposed_convolution(g):
    x = image(g)
    count, channels = x.rank - 2, number(x.sizes[1])
    groups = g.choice([1, 1, divisor(g, channels)])
    kernel, strides = g.several(count, 1, 4), g.several(count, 1, 3)
    shape = [channels, g.between(1, 4), *kernel]
    return g.ConvTranspose(
        x,
        g.weights(shape, x.dtype, channels),
        g.maybe(g.data([shape[1] * groups], x.dtype)),
        group=groups,
        strides=strides,
        pads=g.maybe([g.between(0, k // 2) for k in kernel * 2]),
        dilations=g.maybe(g.several(count, 1, 2), 0.2),
        output_padding=g.maybe([g.between(0, stride - 1) for stride in strides], 0.3),
    )


@recipe(2)
def deformable_convolution(g):
    x = image(g, [4])
    demand(all(map(min, x.sizes[2:])))
    shape = [g.between(1, 4), number(x.sizes[1]), 3, 3]
    offsets, mask = (g.like([x.sizes[0], fixed(n), *x.sizes[2:]], x.dtype) for n in (18, 9))
    return g.DeformConv(x, g.data(shape, x.dtype), offsets, None, g.maybe(mask), pads=[1] * 4)


@recipe(12)
def pool(g):
    x, operator = g.pick("f", (3, 4, 4, 5)), g.choice(["Max", "Max", "Average", "Average", "Lp"])
    _, options = window(g, x, dilated=operator == "Max" or g.opset >= 19)
    if "pads" in options:
        options["ceil_mode"] = g.maybe(1, 0.3)
    outputs = 2 if operator == "Max" and g.chance(0.15) else 1
    options |= {"count_include_pad": g.between(0, 1), "p": g.between(1, 3)}
    return g.node(f"{operator}Pool", x, outputs=outputs, **options)


@recipe(4)
def global_pool(g):
    x = g.pick("f", (3, 4, 4, 5))
    y = g.node(f"Global{g.choice(['Average', 'Average', 'Max', 'Lp'])}Pool", x)
    return g.Mul(x, g.Sigmoid(y)) if g.chance(0.4) else y


@recipe(1)
def unpool(g):
    options = {"kernel_shape": [2, 2], "strides": [2, 2]}
    x = g.pick("f", [4], lambda x: all(n and n % 2 == 0 for size in x.sizes[2:] for n in size))
    return g.MaxUnpool(*g.MaxPool(x, outputs=2, **options), **options)


@recipe(1)
def columns_to_image(g):
    height, width = g.several(2, 2, 5)
    sizes = [g.any_size(), fixed(4 * g.between(1, 3)), fixed((height - 1) * (width - 1))]
    return g.Col2Im(g.like(sizes, g.float), [height, width], [2, 2])


# Resampling

COORDINATES = ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]


def resized(
    g, x, scales=None, sizes=None, modes=("nearest", "nearest", "linear", "linear", "cubic")
):
    mode = g.choice(modes)
    if g.opset < 11:
        demand(scales is not None and mode != "cubic")
        return g.node("Resize" if g.opset == 10 else "Upsample", x, scales, mode=mode)
    nothing = np.float32([]) if g.opset < 13 else None
    return g.Resize(
        x,
        nothing,
        nothing if scales is None else scales,
        sizes,
        mode=mode,
        coordinate_transformation_mode=g.choice(
            COORDINATES + ["half_pixel_symmetric"] * (g.opset >= 19)
        ),
        antialias=g.maybe(int(mode != "nearest"), 0.15),
        nearest_mode=g.choice(
            ["floor", "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
        ),
        exclude_outside=g.maybe(int(mode == "cubic"), 0.3),
    )


def picture(g):
    return g.pick("f", [4], lambda x: all(map(min, x.sizes[1:])))


@recipe(8)
def resize(g):
    x = picture(g)
    if g.chance(0.6):
        scales = [2, 2] if g.chance(0.4) else [g.choice([0.5, 1, 1.5, 2, 3, 0.75]) for _ in "hw"]
        demand(all(min(size) * scale >= 1 for size, scale in zip(x.sizes[2:], scales, strict=True)))
        return resized(g, x, scales=np.float32([1, 1, *scales]))
    other = picture(g)
    sizes = [g.size_of(other, axis) if g.chance(0.7) else g.between(1, 9) for axis in (2, 3)]
    return resized(g, x, sizes=g.listed([g.size_of(x, 0), g.size_of(x, 1), *sizes]))


@recipe(5)
def skip_connection(g):
    x = g.pick("f", [4], lambda x: all(n and n % 2 == 0 for size in x.sizes[2:] for n in size))
    y = g.node(g.choice(["MaxPool", "AveragePool"]), x, kernel_shape=[2, 2], strides=[2, 2])
    y = resized(g, y, scales=np.float32([1, 1, 2, 2]))
    g.pool.append(x)
    return g.Add(x, y) if g.chance(0.3) else joined(g, y, 1)


@recipe(3)
def grid_sample(g):
    x = picture(g)
    if g.opset >= 20 and g.chance(0.4):
        theta = g.like([x.sizes[0], fixed(2), fixed(3)], x.dtype)
        grid = g.AffineGrid(theta, g.Shape(x), align_corners=g.between(0, 1))
    else:
        grid = g.like([x.sizes[0], *g.any_sizes(2), fixed(2)], x.dtype)
    modes = ["linear", "cubic"] if g.opset >= 20 else ["bilinear", "bicubic"]
    return g.GridSample(
        x,
        grid,
        mode=g.choice([*modes, "nearest"]),
        padding_mode=g.choice(["zeros", "border", "reflection"]),
        align_corners=g.between(0, 1),
    )


@recipe(2)
def regions(g):
    def boxes(shape, _):
        corner = g.numbers.uniform(0, 4, (shape[0], 2))
        both = [np.zeros((shape[0], shape[1] - 4)), corner, corner + g.positive(corner.shape) * 2]
        return np.hstack(both).astype(x.dtype)

    x, count, (height, width) = picture(g), g.any_size(), g.several(2, 1, 3)
    demand(min(x.sizes[0]))
    if g.chance(0.3):
        return g.MaxRoiPool(x, g.given([count, fixed(5)], boxes), pooled_shape=[height, width])
    return g.RoiAlign(
        x,
        g.given([count, fixed(4)], boxes),
        g.indices([count], x.sizes[0], negative=False),
        output_height=height,
        output_width=width,
        sampling_ratio=g.between(0, 2),
        spatial_scale=g.choice([1.0, 0.5]),
    )


# Norms


@recipe(10)
def image_norm(g):
    x = image(g)
    channels = number(x.sizes[1])
    scale, bias = g.weights([channels], x.dtype), g.weights([channels], x.dtype)
    return g.choice(
        [
            lambda: batch_norm(g, x),
            lambda: g.InstanceNormalization(x, scale, bias),
            lambda: g.GroupNormalization(x, scale, bias, num_groups=divisor(g, channels)),
            lambda: g.LRN(x, size=g.choice([1, 3, 5]), alpha=0.1),
            lambda: g.MeanVarianceNormalization(x, axes=[0, *range(2, x.rank)]),
            lambda: (
                g.ImageScaler(x, scale=0.5, bias=g.data([channels], np.float32))
                if x.rank == 4
                else batch_norm(g, x)
            ),
        ]
    )()


@recipe(8)
def row_norm(g):
    x = g.pick("f", range(1, 5))
    axis = g.choice([-1, -1, g.axis(x)])
    scale, bias = g.like(x.sizes[axis:], x.dtype), g.like(x.sizes[axis:], x.dtype)
    return g.choice(
        [
            lambda: g.LayerNormalization(x, scale, g.maybe(bias), axis=axis),
            lambda: g.RMSNormalization(x, scale, axis=axis),
            lambda: g.SimplifiedLayerNormalization(x, scale, axis=axis, epsilon=1e-5),
            lambda: g.LpNormalization(x, axis=axis, p=g.between(1, 2)),
        ]
    )()


@recipe(3)
def fused_by_onnxruntime(g):
    x = rows(g, [3])
    skip, scale, bias = g.like(x.sizes, x.dtype), *(g.like(x.sizes[-1:], x.dtype) for _ in "sb")
    return g.choice(
        [
            lambda: g.vendor("SkipLayerNormalization", x, skip, scale, bias, epsilon=1e-5),
            lambda: g.vendor("SkipSimplifiedLayerNormalization", x, skip, scale, epsilon=1e-5),
            lambda: g.vendor("BiasGelu", x, bias),
        ]
    )()


@recipe(1)
def embedding(g):
    sizes, width = g.any_sizes(2), g.width()
    ids = g.indices(sizes, fixed(9), negative=False, dtype=np.int32)
    words, places = g.data([9, width]), g.data([max(sizes[1]) + 1, width])
    operands = ids, None, words, places, None, g.data([width]), g.data([width])
    return g.vendor("EmbedLayerNormalization", *operands, epsilon=1e-5, outputs=2)[0]


@recipe(6)
def spelt_out(g):
    """As exporters write them, for the passes that recognise them; some are near misses."""
    x, kind = g.pick("f", range(1, 5)), g.choice(["layer", "rms", "gelu", "swish", "softmax"])
    axes = [g.choice([x.rank - 1, g.axis(x)])]
    if kind == "gelu":
        gate = g.Add(g.Erf(g.Div(x, g.choice([2**0.5, 2**0.5, 1.4]))), 1.0)
        return g.Mul(g.Mul(x, gate), 0.5)
    if kind == "swish":
        return g.Mul(x, g.Sigmoid(x) if g.chance(0.5) else g.Div(g.Relu(g.Add(x, 3.0)), 6.0))
    if kind == "softmax":
        powers = g.Exp(g.Sub(x, g.ReduceMax(x, axes=axes)))
        return g.Div(powers, g.ReduceSum(powers, axes=axes if g.chance(0.8) else g.axes(x)))
    if kind == "layer":
        x = g.Sub(x, g.ReduceMean(x, axes=axes if g.chance(0.8) else g.axes(x)))
    variance = g.ReduceMean(g.Pow(x, 2.0) if g.chance(0.5) else g.Mul(x, x), axes=axes)
    y = g.Div(x, g.Sqrt(g.Add(variance, 1e-3)))
    return g.Add(g.Mul(y, g.partner(y)), g.partner(y)) if g.chance(0.6) else y


# Attention


def keys_and_values(g, q, heads):
    sizes = [q.sizes[0], heads, g.choice([q.sizes[2], g.any_size()]), q.sizes[3]]
    demand(min(sizes[2]))
    return g.like(sizes, q.dtype), g.like(sizes, q.dtype)


def mask_for(g, q, k):
    """Hides no query's first key."""

    def make(shape, _):
        return g.data(shape, bool) | (np.arange(shape[-1]) == 0)

    return g.given([q.sizes[2], k.sizes[2]], make)


@recipe(5)
def attention_spelt_out(g):
    q = rows(g, [4])
    k, v = keys_and_values(g, q, g.choice([q.sizes[1], q.sizes[1], fixed(1)]))
    scores = g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2]))
    scores = g.Mul(scores, 0.25) if g.chance(0.5) else g.Div(scores, 3.0)
    if g.chance(0.3):
        scores = g.Add(scores, g.partner(scores))
    elif g.chance(0.4):
        scores = g.Where(mask_for(g, q, k), scores, g.choice([-1e4, -100.0, -2.0]))
    return g.MatMul(g.Softmax(scores, axis=3), v)


@recipe(4)
def attention(g):
    q = rows(g, [4])
    k, v = keys_and_values(g, q, fixed(divisor(g, number(q.sizes[1]))))
    mask = mask_for(g, q, k) if g.chance(0.5) else g.like([q.sizes[2], k.sizes[2]], q.dtype)
    options = {"is_causal": g.between(0, 1), "scale": g.maybe(0.3), "softcap": g.maybe(2.0, 0.2)}
    if g.chance(0.3):
        past = keys_and_values(g, q, k.sizes[1])
        return g.Attention(q, k, v, None, *past, outputs=3, **options)
    return g.Attention(q, k, v, g.maybe(mask), **options)


@recipe(3)
def attention_of_onnxruntime(g):
    x = rows(g, [3], multiple=2)
    width = number(x.sizes[2])
    heads, causal = divisor(g, width), g.between(0, 1)
    if g.chance(0.5):
        weights, bias = g.data([width, 3 * width], x.dtype, 0.25), g.data([3 * width], x.dtype)
        return g.vendor("Attention", x, weights, bias, num_heads=heads, unidirectional=causal)
    k, v = g.like(x.sizes, x.dtype), g.like(x.sizes, x.dtype)
    return g.vendor("MultiHeadAttention", x, k, v, num_heads=heads, unidirectional=causal)


@recipe(1)
def grouped_query_attention(g):
    batch, length = g.any_sizes(2)
    demand(min(batch) and min(length))
    q, k, v = (g.like([batch, length, fixed(16 * heads)], g.float) for heads in (4, 2, 2))
    last = g.input([batch], lambda shape, run: np.full(shape, length[run] - 1, np.int32))
    total = g.input([], lambda _, run: np.int32(length[run]))
    operands = q, k, v, None, None, last, total
    return g.vendor("GroupQueryAttention", *operands, num_heads=4, kv_num_heads=2, outputs=3)[0]


@recipe(2)
def rotary(g):
    x, interleaved = rows(g, [4], multiple=2), g.between(0, 1)
    length = max(x.sizes[2]) + 2
    cos, sin = (g.data([length, number(x.sizes[3]) // 2], x.dtype) for _ in "cs")
    places = g.indices([x.sizes[0], x.sizes[2]], fixed(length), negative=False)
    if g.opset >= 23:
        return g.RotaryEmbedding(x, cos, sin, places, interleaved=interleaved)
    return g.vendor("RotaryEmbedding", x, places, cos, sin, interleaved=interleaved)


@recipe(5)
def recurrent(g):
    x, (operator, gates) = rows(g, [3]), g.choice([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
    direction = g.choice(["forward", "reverse", "bidirectional"])
    count, hidden, depth = 1 + (direction == "bidirectional"), g.width(), number(x.sizes[2])
    demand(all(map(min, x.sizes)))

    def lengths(shape, run):
        most = min(x.sizes[0]) if run is None else x.sizes[0][run]
        return g.numbers.integers(1, most + 1, shape, np.int32)

    return g.node(
        operator,
        x,
        g.weights([count, gates * hidden, depth], x.dtype, 4 * depth),
        g.weights([count, gates * hidden, hidden], x.dtype, 4 * hidden),
        g.maybe(g.data([count, 2 * gates * hidden], x.dtype)),
        g.maybe(g.given([x.sizes[1]], lengths), 0.3),
        g.maybe(g.like([fixed(count), x.sizes[1], fixed(hidden)], x.dtype)),
        hidden_size=hidden,
        direction=direction,
        clip=g.maybe(1.5, 0.1),
        linear_before_reset=g.between(0, 1),
        outputs=g.between(1, 2 + (operator == "LSTM")),
    )


# Signals


@recipe(2)
def fourier(g):
    x = g.pick("f", [2, 3], lambda x: all(map(min, x.sizes)))
    if x.rank == 2 or x.sizes[2] != fixed(2):
        x = g.Unsqueeze(x, axes=[-1])
    is_real = x.sizes[-1] == fixed(1)
    if x.rank == 3 and g.chance(0.5):
        length = g.between(1, min(x.sizes[1]))
        step, taper = np.array(g.between(1, 3)), g.positive([length], x.dtype)
        return g.STFT(x, step, taper, np.array(length), onesided=int(is_real and g.chance(0.5)))
    inverse = g.between(0, 1)
    return g.DFT(
        x, axis=1, inverse=inverse, onesided=int(is_real and not inverse and g.chance(0.5))
    )


@recipe(2)
def taper(g):
    x = g.anything()
    length = g.Add(g.Squeeze(g.size_of(x, 0), axes=[0]), np.array(2))
    kind = g.choice(["Hann", "Hamming", "Blackman"])
    return g.node(f"{kind}Window", length, periodic=g.between(0, 1))


@recipe(1)
def mel_weights(g):
    counts = np.array(g.between(2, 6)), np.array(g.choice([16, 32])), np.array(8000)
    return g.MelWeightMatrix(*counts, np.float32(0), np.float32(g.choice([3000, 4000])))
