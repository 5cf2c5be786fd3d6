"""Random layers and chains of movements, for the corners that no list of cases thinks of."""

import numpy as np
import pytest
from random_layers import LAYERS, image_norm, seeds
from test_cpu_kernels import isa  # noqa: F401

from graphs import Graph, check, random

SEEDS = seeds(60)


def moved(g, x, shape, dice):
    """One random node after `x`, and its shape."""
    axis = int(dice.integers(len(shape)))
    size, result = shape[axis], list(shape)
    kind = dice.integers(10)
    if kind == 0:
        order = dice.permutation(len(shape)).tolist()
        return g.Transpose(x, perm=order), [shape[i] for i in order]
    if kind == 1 and axis:
        result[axis - 1 : axis + 1] = [shape[axis - 1] * size]
        return g.Reshape(x, result), result
    if kind == 2 and len(shape) < 6:
        result.insert(axis, int(dice.integers(1, 4)))
        return g.Expand(g.Unsqueeze(x, [axis]), result), result
    if kind == 3:
        step = int(dice.choice([-2, -1, 1, 3]))
        start = int(dice.integers(size))
        result[axis] = len(range(size)[start::step])
        return g.Slice(x, [start], [step * 10**6], [axis], [step]), result
    if kind == 4:
        pads = [int(dice.integers(-(size > 2), 4)) for _ in range(2)]
        result[axis] += sum(pads)
        return g.Pad(x, pads, 0.25, [axis]), result
    if kind == 5:
        result[axis] *= 2
        return g.Concat(g.Abs(x), x, axis=axis), result
    if kind == 6:
        result[axis] = int(dice.integers(1, 20))
        return g.Gather(x, dice.integers(-size, size, result[axis]), axis=axis), result
    if kind == 7 and len(shape) < 6:
        factor = next((f for f in (3, 2, 5) if size % f == 0), 1)
        result[axis : axis + 1] = [size // factor, factor]
        return g.Reshape(x, result), result
    if kind == 8:
        operator = dice.choice(["Softmax", "ReduceMax", "ReduceMean"])
        if operator == "Softmax":
            return g.Softmax(x, axis=axis), result
        return g.Sub(x, g.node(operator, x, [axis])), result
    other = [s if dice.random() < 0.6 else 1 for s in shape]
    return g.Max(g.Add(g.Mul(x, random(*other)), 0.5), -1.0), result


@pytest.mark.parametrize("seed", SEEDS)
def test_chains_of_movements(seed):
    dice = np.random.default_rng(seed)
    shape = dice.choice([1, 2, 3, 6, 17, 40], dice.integers(1, 4)).tolist()
    g = Graph(20)
    inputs = {"x": random(*shape)}
    x = g.input("x", ["n", *shape[1:]] if seed % 3 == 0 else shape)
    outputs = {}
    for step in range(8):
        if np.prod(shape) < 20000:
            x, shape = moved(g, x, shape, dice)
        if step == 7 or dice.random() < 0.15:
            outputs[f"y{step}"] = x
    check(g.model(**outputs), inputs)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("layer", [name for name in LAYERS if name != "image_norm"])
def test_layers(layer, seed):
    check(*LAYERS[layer](seed), verify_tactics=True)


@pytest.mark.parametrize("isa", ["amx"], indirect=True)
@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("seed", seeds(20))
@pytest.mark.parametrize("layer", ["convolution", "lopsided_convolution", "matmul", "attention"])
def test_layers_in_bfloat(layer, seed):
    check(*LAYERS[layer](seed), error=2e-2, precision="bf16", verify_tactics=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_image_norms(seed):
    """Only a GPU has a kernel for large images. Open sizes would be verified at a large guess."""
    model, inputs = image_norm(seed, sides=(5, 36))
    shape = inputs["x"].shape
    ranges = {"shapes": {"x": ((1, 2, 1, 1), shape, shape)}} if seed % 2 else {}
    check(model, inputs, verify_tactics=True, **ranges)
