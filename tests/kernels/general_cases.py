"""Graphs of odd sizes that between them reach every path of the general CUDA kernels."""

import numpy as np

from graphs import Graph, random


class Case(Graph):
    """A graph that remembers a value for each input. A size given as a string is left open."""

    def __init__(self, opset=18):
        super().__init__(opset)
        self.values = {}

    def given(self, value, shape=None):
        name = f"x{len(self.values)}"
        self.values[name] = value
        return self.input(name, shape or list(value.shape), value.dtype)

    def normal(self, *shape, dtype=np.float32):
        value = random(*map(int, shape), seed=len(self.values))
        declared = [f"size{size}" if isinstance(size, str) else size for size in shape]
        scale = 1 if np.dtype(dtype).kind == "f" else 30
        return self.given((value * scale).astype(dtype), declared)

    def image(self, *shape):
        """Channels-last in memory, as between convolutions."""
        return self.MaxPool(self.normal(*shape), kernel_shape=[1, 2], pads=[0, 0, 0, 1])

    def done(self, *outputs):
        return self.model(**{f"y{i}": y for i, y in enumerate(outputs)}), self.values


def whole(low, high, *shape):
    return np.random.default_rng(shape).integers(low, high, shape)


def pointwise(g):
    x = g.normal(3, 5, 67)
    return g.Mul(g.Tanh(g.Add(x, random(67))), g.normal(3, 1, 1)), g.Softplus(x)


def open_sizes(g):
    x = g.Add(g.normal("3", "37", 24), g.normal("3", 1, 24))
    return (g.Transpose(g.Reshape(g.Relu(x), [0, 0, 3, 8]), perm=[0, 2, 1, 3]),)


def transposes(g):
    shapes = [(2, 24, 40), (2, 49, 16), (3, 3, 64), (2, 72, 3), (2, 13, 11)]
    return [g.Transpose(g.Neg(g.normal(*shape)), perm=[0, 2, 1]) for shape in shapes]


def borders(g):
    parts = [g.Exp(g.normal(3, 7, size)) for size in (8, 5, 19)]
    padded = g.Pad(g.Concat(*parts, axis=2), [0, 1, 8, 1, -2, 3], 1.5)
    return padded, g.Abs(g.Slice(g.normal(5, 32), [-1], [-99], [1], [-1]))


def gathers(g):
    picks = g.given(whole(-9, 9, 4, 5))
    return g.Gather(g.normal(9, 24), picks), g.Gather(g.normal(3, 9), picks, axis=1)


def integers(g):
    a, b = g.normal(5, 35, dtype=np.int64), g.given(whole(1, 9, 35) * (-1) ** np.arange(35))
    small = g.normal(3, 48, dtype=np.int8)
    return g.Mod(a, b), g.Where(g.Less(a, b), g.Div(a, b), a), g.Cast(g.Neg(small), to=2)


def quantised(g):
    scale, zero = np.float32(0.0312), np.int8(3)
    q = g.QuantizeLinear(g.normal(7, 48), scale, zero)
    return (g.DequantizeLinear(g.normal(7, 48, dtype=np.int8), scale, zero), g.Abs(g.Cast(q, to=1)))


def layer_norms(g):
    shapes = [(9, 768), (37, 20), (3, 1001), (2, 20008)]
    return [
        g.LayerNormalization(
            g.Add(g.normal(*shape), 3.0), random(shape[1]), random(shape[1], seed=1)
        )
        for shape in shapes
    ]


def instance_norm(g):
    return (g.InstanceNormalization(g.image(2, 24, 13, 15), random(24), random(24, seed=1)),)


def group_norms(g):
    """Groups that are narrower than a thread's channels, wider, and out of step with them."""

    def norm(x, channels, groups):
        one, zero = np.ones(groups, np.float32), np.zeros(groups, np.float32)
        y = g.InstanceNormalization(g.Reshape(x, [0, groups, -1]), one, zero)
        return g.Add(g.Mul(g.Reshape(y, g.Shape(x)), random(channels, 1, 1)), 0.5)

    shapes = [(1, 32, 67, 61, 8), (2, 320, 9, 7, 32), (3, 21, 17, 19, 3), (1, 2112, 3, 4, 2)]
    return [norm(g.image(*shape), shape[1], groups) for *shape, groups in shapes]


def norms_far_from_zero(g):
    """A sum of squares about zero, or about the first pixel, would lose the variance."""
    x = random(1, 8, 96, 96) + 30
    x[0, 4:, 0, 0] = 3000
    image = g.MaxPool(g.given(x), kernel_shape=[1, 2], pads=[0, 0, 0, 1])
    return (g.InstanceNormalization(image, random(8), random(8, seed=1)),)


def norm_stored_transposed(g):
    y = g.LayerNormalization(g.normal(3, 52, 72), random(72), random(72, seed=1))
    return (g.MatMul(g.Transpose(y, perm=[0, 2, 1]), random(52, 24) / 7),)


def norm_read_transposed(g):
    y = g.LayerNormalization(g.Transpose(g.normal(3, 72, 52), perm=[0, 2, 1]), random(72))
    return (g.MatMul(y, random(72, 24) / 8),)


def softmaxes(g):
    strided = g.Softmax(g.normal(2, 16, 4, 50), axis=1)
    return strided, g.LogSoftmax(g.normal(3, 333)), g.Softmax(g.normal("5", "700"))


def expectations(g):
    """Sums weighted by a short softmax, as in the heads of detectors."""

    def expectation(x, bins):
        weights = np.arange(bins, dtype=np.float32).reshape(bins, 1, 1)
        return g.ReduceSum(g.Mul(g.Softmax(x, axis=1), weights), [1])

    head = g.Transpose(g.Reshape(g.image(2, 64, 5, 7), [2, 4, 16, 35]), perm=[0, 2, 1, 3])
    return expectation(head, 16), expectation(g.normal("3", 17, 4, 9), 17)


def image_means(g):
    shapes = [(1, 32, 57, 55), (3, 44, 7, 7)]
    return [g.Sigmoid(g.GlobalAveragePool(g.image(*shape))) for shape in shapes]


def reductions(g):
    return (
        g.ReduceMax(g.normal(5, 7, 9), [0, 2]),
        g.ReduceProd(g.normal(11, 6), [1]),
        g.ReduceMin(g.normal(40, 33, dtype=np.int32), [0]),
        g.ReduceSum(g.Abs(g.normal(300001))),
        g.ReduceSum(g.normal("70", 8, dtype=np.float64), [0]),
    )


def arg_reductions(g):
    ties = g.given(whole(0, 9, 12, 300).astype(np.float32))
    return g.ArgMax(ties, axis=1), g.ArgMin(ties, axis=0, select_last_index=1)


def pools(g):
    x = g.image(2, 20, 13, 11)
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}
    return (
        g.MaxPool(x, **window),
        g.MaxPool(x, kernel_shape=[5, 5], pads=[2] * 4),
        g.AveragePool(x, kernel_shape=[2, 4], strides=[1, 2], pads=[1, 1, 0, 2]),
        g.MaxPool(x, kernel_shape=[9, 9]),
        g.AveragePool(x, ceil_mode=1, **window),
        g.MaxPool(x, kernel_shape=[2, 3], dilations=[3, 2], pads=[1, 1, 0, 2]),
        g.AveragePool(
            g.normal(1, 3, 5, 6, 7), kernel_shape=[2, 3, 2], pads=[1] * 6, count_include_pad=1
        ),
    )


def odd_products(g):
    volume = g.Conv(
        g.normal(1, 4, 5, 6, 7), random(6, 2, 2, 3, 2), group=2, pads=[1, 0, 1, 0, 1, 1]
    )
    doubles = g.MatMul(
        g.normal(2, 1, 5, 131, dtype=np.float64), g.normal(3, 131, 7, dtype=np.float64)
    )
    return volume, doubles, g.MatMul(g.normal(5, 9, dtype=np.int64), g.normal(9, 3, dtype=np.int64))


def running_totals(g):
    return (
        g.CumSum(g.normal(2, 2501), np.int64(1)),
        g.CumSum(g.normal(41, 6, dtype=np.int64), np.int64(0), reverse=1, exclusive=1),
    )


def top_k(g):
    ties = g.given(whole(-50, 50, 2, 17001).astype(np.float32), [2, "length"])
    wide = g.normal(3, 77, dtype=np.int64)
    return *g.TopK(ties, [300], outputs=2), *g.TopK(wide, [77], largest=0, outputs=2)


def scatters(g):
    few = g.ScatterND(g.normal(9, 16), g.given(np.array([[7], [-1], [2]])), g.normal(3, 16))
    many = g.given(whole(-50, 50, 2100, 1))
    return few, g.ScatterND(g.normal(50, 3), many, g.normal(2100, 3), reduction="add")


def nonzeros(g):
    return g.NonZero(g.given(whole(0, 3, 70001) == 0)), g.NonZero(g.given(whole(0, 2, 3, 5) == 0))


def suppression(g):
    corners = random(2, 600, 2) * 4
    boxes = g.given(np.concatenate([corners, corners + 2 + random(2, 600, 2, seed=1)], axis=2))
    return (g.NonMaxSuppression(boxes, g.normal(2, 3, 600), [150], [0.3], [-0.5]),)


def crowded_suppression(g):
    """Chains of boxes in which each is spared only because its neighbour was dropped."""
    left = np.arange(700, dtype=np.float32) * 0.4
    boxes = g.given(np.stack([0 * left, left, 0 * left + 1, left + 1], axis=1)[None])
    scores = g.given(np.stack([-left, left, random(700)])[None])
    return [g.NonMaxSuppression(boxes, scores, [limit], [0.3]) for limit in (37, 1000)]


def sparse_suppression(g):
    """Two rounds of merging, over tiles in which the threshold leaves many, few or no boxes."""
    corners, scores = random(1, 17000, 2) * 9, random(1, 3, 17000) - np.float32([[[0], [0], [9]]])
    scores[0, 0, 2048:4096], scores[0, 1, 4000:6200] = -9, random(2200, seed=1) + 9
    boxes = g.given(np.concatenate([corners, corners + 2], axis=2))
    return (g.NonMaxSuppression(boxes, g.given(scores), [400], [0.3], [2.0]),)


def recurrences(g):
    def layer(operator, gates, hidden, **attributes):
        w, r = random(1, gates * hidden, 5), random(1, gates * hidden, hidden) / np.float32(hidden)
        bias, lengths = random(1, 2 * gates * hidden), np.int32([3, 2])
        x = g.normal(3, 2, 5)
        return g.node(operator, x, w, r, bias, lengths, hidden_size=hidden, outputs=2, **attributes)

    reset_last = layer("GRU", 3, 12, linear_before_reset=1)
    return *layer("LSTM", 4, 68), *layer("GRU", 3, 67), *reset_last, *layer("RNN", 1, 7)


def wide_recurrence(g):
    """Weights in registers, in shared memory and beyond both; a last cluster that is part full."""
    hidden, batch = 250, 5
    w, r = random(1, 4 * hidden, 5), random(1, 4 * hidden, hidden) / 16
    start = [g.normal(1, batch, hidden) for _ in "hc"]
    rest = random(1, 8 * hidden), np.int32([4, 1, 3, 4, 2]), *start, random(1, 3 * hidden)
    return g.LSTM(g.normal(4, batch, 5), w, r, *rest, hidden_size=hidden, outputs=3)


ANY_PRECISION = [
    pointwise,
    open_sizes,
    transposes,
    borders,
    gathers,
    layer_norms,
    instance_norm,
    group_norms,
    norm_stored_transposed,
    norm_read_transposed,
    softmaxes,
    expectations,
    image_means,
    pools,
    recurrences,
]
EXACT_ONLY = [
    integers,
    quantised,
    reductions,
    arg_reductions,
    odd_products,
    running_totals,
    top_k,
    scatters,
    nonzeros,
    suppression,
    crowded_suppression,
    sparse_suppression,
    norms_far_from_zero,
    wide_recurrence,
]


def build(*cases):
    g = Case()
    return g.done(*(output for case in cases for output in case(g)))


def random_movements(seed, chains=6):
    """Chains of reshapes, transposes, slices, pads, concats, gathers and broadcasts."""
    rng, g = np.random.default_rng(seed), Case()
    dtype = rng.choice([np.float16, np.float32, np.int32])

    def step(x, shape):
        axis, kind, shape = int(rng.integers(len(shape))), rng.integers(7), list(shape)
        size = shape[axis]
        if kind == 0:
            order = rng.permutation(len(shape)).tolist()
            return g.Transpose(x, perm=order), [shape[i] for i in order]
        if kind == 1:
            total = int(np.prod(shape))
            last = int(rng.choice([d for d in range(1, 65) if total % d == 0]))
            first = int(rng.choice([d for d in range(1, 9) if total // last % d == 0]))
            shape = [first, total // last // first, last]
            return g.Reshape(x, shape), shape
        if kind == 2:
            start, stride = int(rng.choice([0, 1, 4, 8])) % size, int(rng.choice([1, 1, 2, -1]))
            start = start if stride > 0 else size - 1 - start
            shape[axis] = len(range(size)[start::stride])
            return g.Slice(x, [start], [stride * 2**40], [axis], [stride]), shape
        if kind == 3:
            pads = rng.choice([0, 1, 4, 8], 2)
            shape[axis] += int(pads.sum())
            return g.Pad(g.Cast(x, to=1), pads, 2.0, [axis]), shape
        if kind == 4:
            shape[axis] *= 2
            return g.Concat(x, g.Neg(x), axis=axis), shape
        if kind == 5:
            shape[axis] = int(rng.choice([3, 8]))
            return g.Gather(x, g.given(rng.integers(-size, size, shape[axis])), axis=axis), shape
        other = [1 if rng.integers(2) else size for size in shape]
        return g.Add(g.Cast(x, to=1), g.normal(*other)), shape

    def chain():
        shape = rng.choice([1, 2, 3, 4, 7, 8, 12, 16, 24], 3).tolist()
        declared = [str(size) if rng.integers(5) == 0 else size for size in shape]
        x = g.Abs(g.normal(*declared, dtype=dtype))
        for _ in range(5):
            x, shape = step(x, shape)
        return g.Neg(x)

    return g.done(*(chain() for _ in range(chains)))
