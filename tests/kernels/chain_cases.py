"""Pairs of products that one kernel can run."""

import numpy as np
from cuda_cases import case, convolve, dense, layer_norm

from graphs import Graph, random


def silu(g, x):
    return g.Mul(x, g.Sigmoid(x))


def pooled(g, x):
    """So that the layers read and write the layout that they have in a network."""
    return g.MaxPool(x, kernel_shape=[1, 2], pads=[0, 0, 0, 1])


def between_bottlenecks(shape, width):
    """One block's last layer, whose sum is stored too, and the next block's first."""
    g, wide = Graph(), shape[1]
    x = g.Relu(pooled(g, convolve(g, g.input("x", [shape[0], 8, *shape[2:]]), 8, wide, 1)))
    y = g.Relu(pooled(g, convolve(g, g.input("narrow", [shape[0], 8, *shape[2:]]), 8, width, 1)))
    x = g.Relu(g.Add(convolve(g, y, width, wide, 1, seed=2), x))
    y = g.Relu(convolve(g, x, wide, width, 1, seed=4))
    return case(g, y=pooled(g, y), sum=pooled(g, x))


def window_then_pointwise(shape, middle, filters, stride=1, is_last=False):
    g, channels = Graph(), shape[1]
    x = pooled(g, g.input("x", shape))
    weights = random(middle, channels, 3, 3) / np.float32(3 * channels**0.5)
    y = silu(g, g.Conv(x, weights, random(middle), pads=[1] * 4, strides=[stride] * 2))
    y = convolve(g, y, middle, filters, 1, seed=2)
    if (stride, filters) == (1, channels):
        y = g.Add(y, x)
    return case(g, y=y if is_last else pooled(g, silu(g, y)))


def narrow_perceptron(rows, width, hidden, is_gated=False):
    """Between two norms, whose work joins it."""
    g = Graph(20)
    x = dense(g, g.input("x", [*rows, 40]), 40, width)
    normed = layer_norm(g, x, width, 2)
    y = g.Gelu(dense(g, normed, width, hidden, 4))
    if is_gated:
        y = g.Mul(y, dense(g, normed, width, hidden, 12))
    y = g.Add(dense(g, y, hidden, width, 6), x)
    return case(g, y=dense(g, layer_norm(g, y, width, 8), width, 72, 10))


CHAINS = {
    "bottlenecks": lambda: between_bottlenecks([3, 256, 17, 19], 64),
    "many_bottlenecks": lambda: between_bottlenecks([3, 128, 75, 77], 32),
    "strided": lambda: window_then_pointwise([3, 16, 141, 139], 32, 40, stride=2),
    "patches": lambda: window_then_pointwise([5, 64, 45, 43], 80, 64),
    "last": lambda: window_then_pointwise([2, 24, 13, 11], 48, 21, is_last=True),
    "perceptron": lambda: narrow_perceptron([3, 75], 96, 384),
    "long_perceptron": lambda: narrow_perceptron([3, 6001], 64, 128),
    "gated": lambda: narrow_perceptron([2, 75], 64, 192, is_gated=True),
}
