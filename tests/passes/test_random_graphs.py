"""Random graphs with an open size: the passes and the engine against the reference evaluation and
ONNX Runtime. Each step reads any earlier value, so that values are shared as in real networks."""

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from probing import probe

import tensorkiln as kiln
from graphs import Graph, onnxruntime_outputs, random

OPEN = "n"


class Grower:
    """A value is a name and a shape, in which at most one size is OPEN."""

    def __init__(self, draw):
        self.draw, self.g = draw, Graph(17)
        shape = [OPEN, *draw(st.lists(st.sampled_from([1, 2, 4, 6, 8]), min_size=1, max_size=3))]
        self.values = [(self.g.input("x", shape), shape)]

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def weights(self, *shape):
        return random(*shape, seed=len(self.g.nodes))

    def operand_for(self, shape):
        """Another value of the shape, or a constant that broadcasts to it."""
        twins = [name for name, other in self.values if other == shape]
        if twins and self.pick(True, False):
            return self.pick(*twins)
        sizes = [1 if size == OPEN else self.pick(1, size) for size in shape]
        return self.pick(self.weights(*sizes), np.float32(0.5), np.float32(1), np.float32(0))

    def fixed_axis(self, shape):
        return self.pick(*(axis for axis, size in enumerate(shape) if size != OPEN))

    def unary(self, x, shape):
        return self.g.node(self.pick("Relu", "Tanh", "Sigmoid", "Neg", "Erf", "Abs"), x), shape

    def binary(self, x, shape):
        pair = [x, self.operand_for(shape)][:: self.pick(1, -1)]
        return self.g.node(self.pick("Add", "Mul", "Sub", "Max"), *pair), shape

    def divide(self, x, shape):
        return self.g.Div(x, self.pick(2.0, 3.0)), shape

    def gate(self, x, shape):
        return self.g.Mul(x, self.g.Sigmoid(x)), shape

    def select(self, x, shape):
        mask = self.weights(*(1 if size == OPEN else self.pick(1, size) for size in shape)) > 0
        return self.g.Where(mask, x, self.operand_for(shape)), shape

    def transpose(self, x, shape):
        order = self.draw(st.permutations(range(len(shape))))
        return self.g.Transpose(x, perm=order), [shape[axis] for axis in order]

    def reshape(self, x, shape):
        axis = self.fixed_axis(shape)
        before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]
        if after and after[0] != OPEN and (len(shape) > 4 or self.pick(True, False)):
            shape = [*before, size * after[0], *after[1:]]
        elif len(shape) < 5:
            part = self.pick(*(d for d in (1, 2, 3, 4) if size % d == 0))
            shape = [*before, part, size // part, *after]
        return self.g.Reshape(x, [-1 if size == OPEN else size for size in shape]), shape

    def resized(self, shape, axis, size):
        return [*shape[:axis], size, *shape[axis + 1 :]]

    def slice(self, x, shape):
        axis = self.fixed_axis(shape)
        first, step = self.draw(st.integers(0, shape[axis] - 1)), self.pick(1, 1, 2, -1)
        kept = range(shape[axis])[first::step][: self.pick(1, 2, 99)]
        end = kept[-1] + step if kept[-1] + step >= 0 else -999
        return self.g.Slice(x, [first], [end], [axis], [step]), self.resized(shape, axis, len(kept))

    def gather(self, x, shape):
        axis = self.fixed_axis(shape)
        indices = self.draw(
            st.lists(st.integers(-shape[axis], shape[axis] - 1), min_size=1, max_size=3)
        )
        return self.g.Gather(x, indices, axis=axis), self.resized(shape, axis, len(indices))

    def concat(self, x, shape):
        axis = self.fixed_axis(shape)
        rest = self.resized(shape, axis, 0)
        other, its = self.pick(
            *(
                v
                for v in self.values
                if len(v[1]) == len(shape)
                and v[1][axis] != OPEN
                and self.resized(v[1], axis, 0) == rest
            )
        )
        return self.g.Concat(other, x, axis=axis), self.resized(
            shape, axis, shape[axis] + its[axis]
        )

    def expand(self, x, shape):
        wide = [self.pick(1, 3) if size == 1 else 1 for size in shape]
        return self.g.Expand(x, wide), [
            w if s == 1 else s for s, w in zip(shape, wide, strict=True)
        ]

    def pad(self, x, shape):
        axis, pads = self.fixed_axis(shape), [0] * 2 * len(shape)
        pads[axis], pads[axis + len(shape)] = self.pick(0, 1), self.pick(0, 2)
        return self.g.Pad(x, pads, self.pick(0.0, 1.0)), self.resized(
            shape, axis, shape[axis] + sum(pads)
        )

    def reduce(self, x, shape):
        axis = self.fixed_axis(shape)
        return self.g.node(self.pick("ReduceMean", "ReduceMax"), x, axes=[axis]), self.resized(
            shape, axis, 1
        )

    def softmax(self, x, shape):
        return self.g.Softmax(x, axis=self.draw(st.integers(0, len(shape) - 1))), shape

    def norm(self, x, shape):
        g, axes = self.g, [self.fixed_axis(shape)]
        d = g.Sub(x, g.ReduceMean(x, axes=axes)) if self.pick(True, False) else x
        return g.Div(d, g.Sqrt(g.Add(g.ReduceMean(g.Pow(d, 2.0), axes=axes), 0.1))), shape

    def linear(self, x, shape):
        if shape[-1] == OPEN:
            return self.transpose(x, shape)
        width = self.pick(3, 8, 8)
        y = self.g.MatMul(x, self.weights(shape[-1], width) / shape[-1] ** 0.5)
        return self.g.Add(y, self.weights(width)), [*shape[:-1], width]

    def window(self, x, shape):
        if len(shape) != 4 or OPEN in shape[1:]:
            return self.reshape(x, shape)
        size, filters = self.pick(1, 3), self.pick(0, 1, 8, 8)
        window = {"kernel_shape": [size] * 2, "pads": [size // 2] * 4}
        if not filters:
            return self.g.node(self.pick("MaxPool", "AveragePool"), x, **window), shape
        weights = self.weights(filters, shape[1], size, size) / size / shape[1] ** 0.5
        return self.g.Conv(x, weights, self.weights(filters), **window), self.resized(
            shape, 1, filters
        )

    def attention(self, x, shape):
        g, rank = self.g, len(shape)
        k, v = (self.pick(*(name for name, other in self.values if other == shape)) for _ in "kv")
        scores = g.MatMul(x, g.Transpose(k, perm=[*range(rank - 2), rank - 1, rank - 2]))
        bias = self.operand_for([*shape[:-1], shape[-2]])
        return g.MatMul(g.Softmax(g.Add(g.Mul(scores, 0.1), bias)), v), shape

    STEPS = (unary, binary, binary, divide, gate, select, transpose, transpose, reshape, reshape,
             slice, gather, concat, expand, pad, reduce, softmax, norm, linear, linear, window,
             window, attention)  # fmt: skip

    def grow(self):
        source = self.values[-1] if self.pick(True, True, True, False) else self.pick(*self.values)
        self.values.append(self.pick(*self.STEPS)(self, *source))


@st.composite
def models(draw):
    grower = Grower(draw)
    for _ in range(draw(st.integers(4, 16))):
        grower.grow()
    model = grower.g.model(y=grower.values[-1][0], z=grower.pick(*grower.values[1:])[0])
    return model, grower.values[0][1][1:]


def assert_agree(actual, expected, tolerance):
    for name, wanted in expected.items():
        peak = max(1, abs(wanted).max())
        np.testing.assert_allclose(actual[name], wanted, rtol=0, atol=tolerance * peak, strict=True)


def seeded(count):
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


@seeded(250)
@given(models(), st.sampled_from([1, 2, 5]), st.sampled_from(["portable", "sm_90"]))
def test_the_passes_keep_a_graphs_meaning(case, size, stage):
    model, sizes = case
    inputs = {"x": random(size, *sizes)}
    expected = probe(model, "lowered", inputs).outputs
    assert_agree(expected, onnxruntime_outputs(model, inputs), 1e-4)
    assert_agree(probe(model, stage, inputs).outputs, expected, 1e-4)


def test_one_engine_agrees_at_several_sizes(device):
    @seeded(150 if device == "cpu" else 25)
    @given(models(), st.sampled_from([("fp32", 1e-4), ("fp32", 1e-4), ("fp16", 3e-2)]))
    def run(case, precision):
        model, sizes = case
        engine = kiln.build(model, device=device, precision=precision[0], optimization_level=0)
        for size in (3, 1):
            inputs = {"x": random(size, *sizes)}
            outputs = engine.run(inputs)
            assert_agree(outputs, probe(model, "lowered", inputs).outputs, precision[1])
            assert_agree(outputs, onnxruntime_outputs(model, inputs), precision[1])

    run()
