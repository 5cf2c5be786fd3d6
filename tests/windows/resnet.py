"""ResNet-50 with made-up weights, which repeat, so that its plan compresses well."""

import numpy as np

from graphs import Graph, random


def resnet50():
    g = Graph()

    def weight(*shape, gain=2.0):
        pattern = random(1021, seed=len(g.nodes))  # a prime, so that no two rows are alike
        scale = np.sqrt(gain / np.prod(shape[1:]))
        return (np.resize(pattern - pattern.mean(), shape) * scale).astype(np.float32)

    def conv(x, before, after, side, stride=1, gain=2.0):
        bias = 0.1 * random(after, seed=len(g.nodes))
        kernel = weight(after, before, side, side, gain=gain)
        return g.Conv(x, kernel, bias, strides=[stride] * 2, pads=[side // 2] * 4)

    x = g.Relu(conv(g.input("image", [1, 3, 224, 224]), 3, 64, 7, 2))
    x, channels = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            y = g.Relu(conv(g.Relu(conv(x, channels, width, 1)), width, width, 3, stride))
            y = conv(y, width, 4 * width, 1, gain=0.25)
            shortcut = x if block else conv(x, channels, 4 * width, 1, stride, gain=1.0)
            x, channels = g.Relu(g.Add(y, shortcut)), 4 * width
    pooled = g.Flatten(g.GlobalAveragePool(x))
    return g.model(logits=g.Gemm(pooled, weight(1000, channels), transB=1))
