"""Layers of random geometry. Each function takes a seed, and returns a model and its inputs."""

import os

import numpy as np

from graphs import Graph, random


def seeds(usual):
    return range(int(os.environ.get("KILN_TEST_SEEDS", usual)))


def convolution(seed):
    dice = np.random.default_rng(seed)
    rank = int(dice.choice([1, 2, 2, 3]))
    groups = int(dice.choice([1, 1, 1, 2, 19]))
    channels, filters = dice.choice([1, 3, 8, 33] if groups < 3 else [1, 1, 1, 2], 2).tolist()
    window = dice.choice([1, 2, 3, 3, 5][: 7 - rank], rank).tolist()
    strides, dilations = dice.choice([1, 1, 2], (2, rank)).tolist()
    if seed % 5 == 0:
        window, strides, dilations = [3] * rank, [1] * rank, [1] * rank
    sizes = [
        (taps - 1) * dilation + int(dice.integers(1, 40 // rank**2 + 4))
        for taps, dilation in zip(window, dilations, strict=True)
    ]
    pads = [int(dice.integers(taps)) for taps in window * 2]
    shape = [int(dice.integers(1, 3)), channels * groups, *sizes]
    g = Graph(20)
    x = g.input("x", shape)
    if seed % 2:
        x = g.Conv(x, random(shape[1], shape[1], *[1] * rank))
    geometry = {"strides": strides, "dilations": dilations, "pads": pads}
    weights, bias = random(filters * groups, channels, *window), random(filters * groups)
    y = g.Conv(x, weights, bias, group=groups, **geometry)
    y = g.node(dice.choice(["Relu", "Identity", "HardSwish"]), y)
    pooled = g.AveragePool(x, kernel_shape=window, strides=strides, pads=pads)
    return g.model(y=y, pooled=pooled), {"x": random(*shape)}


def lopsided_convolution(seed):
    """One axis has a stride, dilation, padding or window past what tensor maps can describe."""
    dice = np.random.default_rng(seed)
    rank = int(dice.choice([1, 2, 2, 3]))
    window, strides, dilations = dice.choice([1, 1, 3], rank), *np.ones((2, rank), int)
    pads, axis = np.zeros((2, rank), int), dice.integers(rank)
    for kind in dice.permutation(4)[: dice.integers(1, 3)]:
        if kind == 0:
            strides[axis] = dice.choice([7, 8, 9, 33])
        elif kind == 1:
            window[axis], dilations[axis] = 3, dice.choice([8, 16, 64, 129])
        elif kind == 2:
            pads[:, axis] = dice.choice([0, 15, 17, 127, 129], 2)
        else:
            window[axis], dilations[axis] = dice.choice([16, 17, 33]), 1
    sizes = np.maximum(1, (window - 1) * dilations + 1 - pads.sum(0)) + strides * 2
    channels, filters, groups = [(16, 16, 1), (64, 24, 1), (3, 16, 1), (1, 1, 16)][dice.integers(4)]
    shape = [2, channels * groups, *sizes.tolist()]
    g = Graph()
    x = g.input("x", shape)
    if channels > 3 or groups > 1:
        x = g.Conv(x, random(shape[1], shape[1], *[1] * rank))
    geometry = {"strides": strides, "dilations": dilations, "pads": pads.ravel()}
    weights = random(filters * groups, channels, *window.tolist())
    y = g.Conv(x, weights, group=groups, **{key: v.tolist() for key, v in geometry.items()})
    after = random(16, filters * groups, *[1] * rank)
    return g.model(y=g.Conv(g.Relu(y), after)), {"x": random(*shape)}


def matmul(seed):
    dice = np.random.default_rng(seed)
    rows, depth, columns = dice.choice([1, 2, 7, 16, 33, 70], 3).tolist()
    g, inputs, operands = Graph(), {}, []
    for name, shape in (("a", [rows, depth]), ("b", [depth, columns])):
        shape[:0] = [size if dice.random() < 0.5 else 1 for size in (2, 3)]
        order = dice.permutation(4) if dice.random() < 0.5 else np.arange(4)
        operand = random(*np.take(shape, np.argsort(order)), seed=len(operands))
        if seed % 3 != len(operands):
            inputs[name], operand = operand, g.input(name, operand.shape)
        operands.append(g.Transpose(operand, perm=order.tolist()))
    addend = random(*[size if dice.random() < 0.5 else 1 for size in (rows, columns)])
    y = g.Transpose(g.Add(g.MatMul(*operands), addend), perm=dice.permutation(4).tolist())
    return g.model(y=y), inputs


def attention(seed):
    dice = np.random.default_rng(seed)
    queries, keys = dice.choice([1, 17, 64, 130, 264, 410], 2).tolist()
    size, value_size = dice.choice([8, 32, 40, 64, 112], 2).tolist()
    inputs = {
        "q": random(2, 4, queries, size),
        "k": random(2, 2, keys, size, seed=1),
        "v": random(2, 2, keys, value_size, seed=2),
    }
    sizes = [whole if dice.random() < 0.7 else 1 for whole in (2, 4)]
    bias = [None, "bias", random(*sizes, queries, keys)][dice.integers(3)]
    if isinstance(bias, str):
        inputs["bias"] = random(*sizes, queries, keys)
    g = Graph(23)
    for name, value in inputs.items():
        g.input(name, value.shape)
    return g.model(y=g.Attention("q", "k", "v", bias, is_causal=int(dice.integers(2)))), inputs


def recurrence(seed):
    dice = np.random.default_rng(seed)
    operator, gates = [("LSTM", 4), ("GRU", 3), ("RNN", 1)][dice.integers(3)]
    direction = dice.choice(["forward", "reverse", "bidirectional"])
    ways = 2 if direction == "bidirectional" else 1
    hidden, batch = int(dice.choice([1, 5, 32, 47, 96, 130])), int(dice.choice([1, 2, 5, 11]))
    steps, width = dice.integers(1, 6, 2).tolist()
    inputs = {"x": random(steps, batch, width), "start": random(ways, batch, hidden, seed=1)}
    g = Graph()
    x = g.input("x", ["steps" if seed % 2 else steps, batch, width])
    w, r = random(ways, gates * hidden, width), random(ways, gates * hidden, hidden) / hidden**0.5
    lengths = dice.integers(1, steps + 1, batch, np.int32) if dice.random() < 0.5 else None
    if lengths is not None and seed % 2:  # constants would refuse the guess of one step
        inputs["lengths"], lengths = lengths, g.input("lengths", [batch], np.int32)
    rest = random(ways, 2 * gates * hidden), lengths, g.input("start", [ways, batch, hidden])
    form = {"linear_before_reset": int(dice.integers(2))} if operator == "GRU" else {}
    y, last = g.node(
        operator, x, w, r, *rest, hidden_size=hidden, direction=direction, outputs=2, **form
    )
    return g.model(y=y, last=last), inputs


def suppression(seed):
    dice = np.random.default_rng(seed)
    batch, classes = dice.integers(1, 4, 2).tolist()
    count = int(dice.choice([1, 31, 33, 700, 2049, 4500]))
    corners = random(batch, count, 2) * np.float32(dice.choice([0.5, 3, 20]))
    inputs = {
        "boxes": np.concatenate([corners, corners + 2], axis=2),
        "scores": random(batch, classes, count, seed=seed),
    }
    g = Graph()
    boxes = g.input("boxes", [batch, "count" if seed % 2 else count, 4])
    scores = g.input("scores", [batch, classes, "count" if seed % 2 else count])
    limit, overlap = int(dice.choice([1, 32, 100, 5000])), float(dice.choice([0.0, 0.3, 0.7]))
    floor = [None, [-1.0], [1.5], [9.0]][dice.integers(4)]
    return g.model(y=g.NonMaxSuppression(boxes, scores, [limit], [overlap], floor)), inputs


def image_norm(seed, sides=(20, 70)):
    dice = np.random.default_rng(seed)
    groups, each = int(dice.choice([1, 2, 8, 32])), int(dice.choice([1, 2, 3, 4, 10]))
    channels = groups * each
    shape = [int(dice.integers(1, 4)), 2, *dice.integers(*sides, 2).tolist()]
    g = Graph(21)
    x = g.input("x", ["n", 2, "h", "w"] if seed % 2 else shape)
    x = g.Conv(x, random(channels, 2, 1, 1), random(channels))
    y = g.GroupNormalization(x, random(channels, seed=1), random(channels), num_groups=groups)
    return g.model(y=g.Mul(y, g.Sigmoid(y))), {"x": random(*shape)}


LAYERS = {
    f.__name__: f
    for f in (
        convolution,
        lopsided_convolution,
        matmul,
        attention,
        recurrence,
        suppression,
        image_norm,
    )
}
