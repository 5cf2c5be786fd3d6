"""How many kernels a graph becomes, and that the answers stay right."""

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph, check, random


def ints(*values):
    return np.array(values, np.int64)


def kernels(model, device, **inputs):
    engine = check(model, inputs, device, optimization_level=0)
    return [kernel["operations"] for kernel in engine.describe()["kernels"]]


def conv(g, x, filters, channels, size=1, seed=0):
    return g.Conv(x, random(filters, channels, size, size, seed=seed) / 8, pads=[size // 2] * 4)


def between_convs(operations):
    """The kernels from the first convolution to the last, leaving out any change of layout."""
    places = [i for i, names in enumerate(operations) if "conv" in names]
    return operations[places[0] : places[-1] + 1]


def test_a_residual_joins_the_longer_branch(device):
    g = Graph()
    x = g.input("x", [2, 16, 6, 6])
    main = conv(g, g.Relu(conv(g, x, 16, 16, 3)), 24, 16)
    y = g.Relu(g.Add(main, conv(g, x, 24, 16, seed=1)))
    found = kernels(g.model(y=y), device, x=random(2, 16, 6, 6))
    assert between_convs(found) == ["conv+relu", "conv", "conv+add+relu"]


@pytest.mark.parametrize("batch", [1, 2, "n"])
def test_split_and_concat_cost_no_kernel(device, batch):
    g = Graph()
    y = g.Relu(conv(g, g.input("x", [batch, 16, 6, 6]), 32, 16))
    first, second = g.Split(y, ints(16, 16), axis=1, outputs=2)
    third = g.Add(conv(g, second, 16, 16, 3), second)
    y = conv(g, g.Concat(first, second, third, axis=1), 16, 48)
    found = kernels(g.model(y=y), device, x=random(1 if batch == 1 else 2, 16, 6, 6))
    assert between_convs(found) == ["conv+relu", "conv+add", "conv"]


def test_concats_that_share_their_parts_share_a_buffer(device):
    g = Graph()
    parts = [conv(g, g.input("x", [2, 16, 5, 5]), 16, 16)]
    for _ in range(3):
        parts.append(g.Relu(conv(g, g.Concat(*parts, axis=1), 16, 16 * len(parts), 3)))
    y = conv(g, g.Concat(*parts, axis=1), 16, 64)
    assert len(between_convs(kernels(g.model(y=y), device, x=random(2, 16, 5, 5)))) == 5


def test_a_chain_of_movement_and_arithmetic_is_one_kernel(device):
    g = Graph()
    low, high = g.Split(g.input("x", ["n", 5, 8]), ints(4, 4), axis=2, outputs=2)
    turned = g.Mul(g.Concat(g.Neg(high), low, axis=2), random(5, 8))
    y = g.Reshape(g.Transpose(g.Add(turned, "x"), perm=[1, 0, 2]), ints(5, -1))
    assert len(kernels(g.model(y=y), device, x=random(3, 5, 8))) == 1


def test_a_product_writes_its_output_through_a_reshape(device):
    g = Graph()
    y = g.Reshape(g.MatMul(g.input("x", ["n", 7, 16]), random(16, 24)), ints(0, 7, 3, 8))
    assert kernels(g.model(y=y), device, x=random(2, 7, 16)) == ["matmul"]


def test_outputs_that_alias_get_copies(device):
    g = Graph()
    x = g.input("x", ["n", 4])
    y = g.Exp(x)
    model = g.model(
        same=x, first=y, second=y, fixed=g.Identity(random(3)), part=g.Gather(y, np.int64(1))
    )
    check(model, {"x": random(3, 4)}, device)


def test_repeated_shifts_are_not_inlined_without_end(device):
    g = Graph()
    y = g.input("x", [300])
    for _ in range(40):
        y = g.Mul(g.Add(g.Slice(y, ints(1), ints(999)), g.Slice(y, ints(0), ints(-1))), 0.5)
    assert len(kernels(g.model(y=y), device, x=random(300))) <= 40


def test_a_long_chain_builds():
    g = Graph()
    y = g.input("x", [2, 3])
    for _ in range(2500):
        y = g.Transpose(g.Sin(y))
    check(g.model(y=y), {"x": random(2, 3)}, error=1e-4, optimization_level=0)


def test_a_tensor_past_the_index_limit_needs_ranges_that_say_so():
    def outer_sum(size):
        g = Graph()
        return g.model(y=g.Add(g.input("a", [size, 1]), g.input("b", [1, size]), name="outer"))

    assert kiln.build(outer_sum(50000), device="cpu").outputs["y"].shape == (50000, 50000)
    engine = kiln.build(outer_sum("n"), device="cpu")
    with pytest.raises(kiln.Error, match=r"outer.*2\^31"):
        engine.run({"a": random(50000, 1), "b": random(1, 50000)})


def test_a_sum_joins_the_branch_that_is_not_quantised(device):
    g = Graph()
    x = g.input("x", [1, 16, 6, 6])
    main = conv(g, g.Relu(conv(g, x, 16, 16, 3)), 32, 16)
    main = g.DequantizeLinear(g.QuantizeLinear(main, 0.5, np.int8(0)), 0.5, np.int8(0))
    found = kernels(
        g.model(y=g.Add(main, conv(g, x, 32, 16, seed=1))), device, x=random(1, 16, 6, 6)
    )
    assert between_convs(found) == ["conv+relu", "conv+quantize", "conv+dequantize+add"]


@pytest.mark.gpu
def test_squares_of_a_stored_value_are_left_to_their_reduction():
    g = Graph()
    x = g.Relu(conv(g, g.input("x", [2, 16, 12, 12]), 32, 16))
    y = conv(g, g.Mul(x, g.ReduceL2(x, axes=[2, 3])), 16, 32)
    found = kernels(g.model(y=y), "cuda", x=random(2, 16, 12, 12))
    assert between_convs(found)[:2] == ["conv+relu", "mul+reduce+sqrt"]


@pytest.mark.gpu
def test_a_merged_projection_needs_no_copy():
    g = Graph()
    x = g.Relu(conv(g, g.input("x", [2, 16, 6, 6]), 16, 16))
    main = conv(g, g.Relu(conv(g, x, 16, 16, 3)), 32, 16)
    y = g.Relu(g.Add(main, conv(g, x, 32, 16, seed=1)))
    found = kernels(g.model(y=y), "cuda", x=random(2, 16, 6, 6))
    assert between_convs(found) == ["conv+relu"] * 3


def test_one_value_is_both_the_image_and_the_filters(device):
    g = Graph()
    x = g.input("x", [8, 8, 3, 3])
    y = g.Relu(g.Conv(x, x, pads=[1] * 4))
    check(g.model(y=y), {"x": random(8, 8, 3, 3)}, device, optimization_level=0)
