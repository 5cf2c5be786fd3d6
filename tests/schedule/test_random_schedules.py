"""Random graphs of views, concats and anchors, which no layout or fusion may get wrong."""

import os

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph, onnxruntime_outputs, random, relative_error

SEEDS = range(int(os.environ.get("KILN_TEST_GRAPHS", "40")))


def ints(*values):
    return np.array(values, np.int64)


class Grower:
    """Adds operations on images whose batch may be open; it is axis 0 throughout."""

    def __init__(self, seed, batch):
        self.rng = np.random.default_rng(seed)
        self.g = Graph()
        self.values = [(self.g.input("x", [batch, 8, 4, 6]), (8, 4, 6))]

    def choose(self, items):
        return items[self.rng.integers(len(items))]

    def pick(self):
        return self.choose(self.values[-3:] if self.rng.random() < 0.7 else self.values)

    def weights(self, *shape):
        return (self.rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)

    def unary(self, x, shape):
        return self.g.node(self.choose(["Relu", "Tanh", "Neg", "Sigmoid"]), x), shape

    def binary(self, x, shape):
        fitting = [
            y
            for y, other in self.values
            if all(b in (1, a) for a, b in zip(shape, other, strict=True))
        ]
        return self.g.node(self.choose(["Add", "Max", "Sub"]), x, self.choose(fitting)), shape

    def conv(self, x, shape):
        filters, size = self.choose([3, 8, 16]), self.choose([1, 3])
        y = self.g.Conv(x, self.weights(filters, shape[0], size, size), pads=[size // 2] * 4)
        return y, (filters, *shape[1:])

    def matmul(self, x, shape):
        columns = self.choose([4, 6, 8])
        return self.g.MatMul(x, self.weights(columns, shape[2]).T), (*shape[:2], columns)

    def pool(self, x, shape):
        return self.g.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4), shape

    def reduce(self, x, shape):
        axis = self.choose([0, 1, 2])
        return self.g.ReduceMean(x, axes=[axis + 1]), (*shape[:axis], 1, *shape[axis + 1 :])

    def softmax(self, x, shape):
        return self.g.Softmax(x, axis=self.choose([1, 2, 3])), shape

    def transpose(self, x, shape):
        order = [int(axis) for axis in self.rng.permutation(3)]
        y = self.g.Transpose(x, perm=[0, *(axis + 1 for axis in order)])
        return y, tuple(shape[axis] for axis in order)

    def reshape(self, x, shape):
        c, h, w = shape
        new = self.choose([(c, w, h), (c * h, 1, w), (c, h * w, 1), (h, c, w), (1, c, h * w)])
        return self.g.Reshape(x, ints(0, *new)), new

    def slice(self, x, shape):
        axis = self.choose([0, 1, 2])
        size = shape[axis]
        start, end, step = self.choose(
            [(0, (size + 1) // 2, 1), (size // 2, size, 1), (0, size, 2), (size - 1, -999, -1)]
        )
        count = len(range(size)[start:end:step])
        y = self.g.Slice(x, ints(start), ints(end), ints(axis + 1), ints(step))
        return y, (*shape[:axis], count, *shape[axis + 1 :])

    def expand(self, x, shape):
        new = tuple(4 if size == 1 else size for size in shape)
        return self.g.Expand(x, ints(1, *new)), new

    def pad(self, x, shape):
        return self.g.Pad(x, ints(0, 0, 1, 0, 0, 0, 0, 1)), (shape[0], shape[1] + 1, shape[2] + 1)

    def concat(self, x, shape):
        axis = self.choose([0, 0, 1, 2])
        fitting = [v for v in self.values if all(v[1][i] == shape[i] for i in {0, 1, 2} - {axis})]
        parts = [(x, shape), *(self.choose(fitting) for _ in range(self.choose([1, 2])))]
        parts = parts[:: self.choose([1, -1])]
        total = sum(other[axis] for _, other in parts)
        y = self.g.Concat(*(part for part, _ in parts), axis=axis + 1)
        return y, (*shape[:axis], total, *shape[axis + 1 :])

    def model(self):
        steps = [self.unary, self.binary, self.conv, self.concat] * 2 + [self.binary]
        steps += [self.matmul, self.pool, self.reduce, self.softmax, self.transpose]
        steps += [self.reshape, self.slice, self.slice, self.expand, self.pad]
        while len(self.values) < 24:
            grown = self.choose(steps)(*self.pick())
            if max(grown[1]) < 100:
                self.values.append(grown)
        results = [self.values[-1], self.values[-2], self.pick(), self.choose(self.values)]
        return self.g.model(**{f"y{i}": value for i, (value, _) in enumerate(results)})


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed, device):
    batch = [1, 2, "n"][seed % 3]
    model = Grower(seed, batch).model()
    engine = kiln.build(model, device=device, optimization_level=0)
    for size in [1, 3] if batch == "n" else [batch]:
        inputs = {"x": random(size, 8, 4, 6)}
        outputs = engine.run(inputs)
        for name, wanted in onnxruntime_outputs(model, inputs).items():
            assert relative_error(outputs[name] + 1, wanted + 1) < 1e-5, name
