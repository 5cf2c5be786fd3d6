"""Weights of 4 and 8 bits stay packed, and give the product with the dequantised weights."""

import ml_dtypes
import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph, check, random, relative_error

MS = {"domain": "com.microsoft"}
CODES = [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8, ml_dtypes.float8_e4m3fn]


def codes(dtype, *shape, seed=0):
    if dtype is ml_dtypes.float8_e4m3fn:
        return (40 * random(*shape, seed=seed)).astype(dtype)
    limits = ml_dtypes.iinfo(dtype)
    rng = np.random.default_rng([seed, *shape])
    return rng.integers(limits.min, limits.max + 1, shape).astype(dtype)


def scales(*shape, dtype=np.float32, seed=0):
    return ((0.5 + np.abs(random(*shape, seed=seed))) / 200).astype(dtype)


def pack(fields, bits):
    each = 8 // bits
    fields = np.pad(fields, [(0, 0), (0, -fields.shape[1] % each)])
    return sum(fields[:, i::each] << i * bits for i in range(each)).astype(np.uint8)


def n_bits(g, x, n, k, block=32, bits=4, zeros=None, groups=None, bias=None, **more):
    """A MatMulNBits node, and the [k, n] weights that it stands for."""
    blocks, seed, dtype = -(-k // block), more.pop("seed", 0), more.pop("dtype", np.float32)
    q = codes(np.uint8, n, blocks * block, seed=seed) >> 8 - bits
    scale = scales(n, blocks, dtype=dtype, seed=seed) * more.pop("factor", 1)
    zero, given = np.full((n, blocks), 2 ** (bits - 1)), None
    if zeros == "whole":
        zero = codes(np.uint8, n, blocks, seed=seed + 1) >> 8 - bits
        given = pack(zero, bits)
    elif zeros == "real":
        zero = given = (zero + random(n, blocks)).astype(dtype)
    group = np.arange(k) // block if groups is None else groups
    weights = (q[:, :k].astype(np.float64) - zero[:, group]) * scale[:, group]
    operands = pack(q, bits).reshape(n, blocks, -1), scale, given, groups, bias
    return g.MatMulNBits(
        x, *operands, K=k, N=n, bits=bits, block_size=block, **more, **MS
    ), weights.T


def products(engine):
    return sum("packed_matmul" in layer["operations"] for layer in engine.describe()["kernels"])


def assert_small(engine, model):
    assert len(engine.to_bytes()) < 1.1 * model.ByteSize()


@pytest.mark.parametrize("zeros", [None, "whole", "real"])
@pytest.mark.parametrize(
    ("bits", "block", "k"), [(4, 32, 96), (4, 16, 41), (4, 128, 300), (8, 32, 70), (2, 32, 160)]
)
def test_matmul_n_bits(device, bits, block, k, zeros):
    g = Graph()
    y, weights = n_bits(g, g.input("x", [2, "s", k]), 37, k, block, bits, zeros, bias=random(37))
    model, x = g.model(y=y), random(2, 3, k)
    runs_there = bits == 4 or zeros != "real"
    engine = (
        check(model, {"x": x}, device, 1e-4) if runs_there else kiln.build(model, device=device)
    )
    assert relative_error(engine.run({"x": x})["y"], x @ weights + random(37)) < 1e-5
    assert products(engine)


@pytest.mark.parametrize("kind", ["in order", "shuffled", "uneven"])
@pytest.mark.parametrize(("block", "k"), [(32, 128), (16, 75)])
def test_permuted_groups(device, kind, block, k):
    rng, groups = np.random.default_rng(0), np.arange(k, dtype=np.int32) // block
    if kind != "in order":
        groups = rng.permutation(groups if kind == "shuffled" else groups // 3)
    g = Graph()
    y, weights = n_bits(g, g.input("x", [3, k]), 24, k, block, zeros="whole", groups=groups)
    engine, x = kiln.build(g.model(y=y), device=device), random(3, k)
    assert relative_error(engine.run({"x": x})["y"], x @ weights) < 1e-5
    assert products(engine) == 1


def test_weights_that_the_run_gives(device):
    g = Graph()
    operands = g.input("w", [5, 2, 8], np.uint8), scales(5, 2)
    y = g.MatMulNBits(g.input("x", [3, 30]), *operands, K=30, N=5, block_size=16, bits=4, **MS)
    check(g.model(y=y), {"x": random(3, 30), "w": codes(np.uint8, 5, 2, 8)}, device)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"N": 6}, "weights have 80 elements, but its attributes ask for 96"),
        ({"K": 31}, "last size must be K"),
        ({"bits": 3}, "only 2, 4 or 8 bits"),
        ({"groups": np.full(30, 2, np.int32)}, "g_idx holds 2, but there are 2 blocks"),
    ],
)
def test_bad_operands_are_named(change, message):
    g, attributes = Graph(), {"K": 30, "N": 5, "block_size": 16, "bits": 4} | change
    operands = codes(np.uint8, 5, 2, 8), scales(5, 2), None, attributes.pop("groups", None)
    y = g.MatMulNBits(g.input("x", [3, 30]), *operands, name="fc", **attributes, **MS)
    with pytest.raises(kiln.Error, match=f"fc.*{message}"):
        kiln.build(g.model(y=y), device="cpu")


def dequantized(g, dtype, shape, axis, block, has_zeros=False, real=np.float32):
    """A DequantizeLinear of weights by tensor (no axis), by channel (no block) or by block."""
    q, sizes = codes(dtype, *shape), list(shape)
    if axis is not None:
        sizes[axis] = -(-shape[axis] // block) if block else shape[axis]
    sizes = () if axis is None else sizes if block else [shape[axis]]
    scale = scales(*sizes, dtype=real)
    zero = codes(dtype, *sizes, seed=1) if has_zeros else None

    def spread(x):
        if block:
            return np.repeat(x, block, axis)[: shape[0], : shape[1]].astype(np.float64)
        return (x if axis is None else np.expand_dims(x, 1 - axis)).astype(np.float64)

    weights = (q.astype(np.float64) - (spread(zero) if has_zeros else 0)) * spread(scale)
    return g.DequantizeLinear(q, scale, zero, axis=axis or 0, block_size=block), weights


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize("form", ["matmul", "gemm"])
@pytest.mark.parametrize(
    ("k", "block", "has_zeros"),
    [(128, 32, True), (101, 16, False), (192, 96, True), (77, 0, True), (96, None, False)],
)
def test_weight_only_dequantize(device, dtype, form, k, block, has_zeros):
    g, turned = Graph(21), form == "gemm"
    axis = None if block is None else int(bool(block) == turned)
    has_zeros &= dtype is not ml_dtypes.float8_e4m3fn
    w, weights = dequantized(g, dtype, (67, k) if turned else (k, 67), axis, block or 0, has_zeros)
    x, bias = g.input("x", ["n", k]), random(67)
    y = g.Gemm(x, w, bias, transB=1) if turned else g.Add(g.MatMul(x, w), bias)
    engine, x = check(g.model(y=y), {"x": random(5, k)}, device), random(40, k)
    expected = x @ (weights.T if turned else weights) + bias
    assert relative_error(engine.run({"x": x})["y"], expected) < 1e-5
    assert products(engine)


def test_blocks_spelt_as_rows_of_another_shape(device):
    g = Graph(21)
    w, _ = dequantized(g, ml_dtypes.int4, (192, 32), 0, 0)
    y = g.MatMul(g.input("x", [3, 128]), g.Transpose(g.Reshape(w, [48, 128])))
    assert products(check(g.model(y=y), {"x": random(3, 128)}, device))


@pytest.mark.parametrize(("axis", "block"), [(0, 0), (1, 16), (0, 10)])
def test_scales_that_cannot_be_packed(device, axis, block):
    g = Graph(21)
    w, _ = dequantized(g, np.int8, (70, 64), axis, block, True)
    engine = check(g.model(y=g.MatMul(g.input("x", [3, 70]), w)), {"x": random(3, 70)}, device)
    assert not products(engine)


@pytest.mark.parametrize("dtype", CODES)
def test_many_rows_of_fp32(device, dtype):
    g = Graph(21)
    w, _ = dequantized(g, dtype, (512, 96), 0, 64, dtype is not ml_dtypes.float8_e4m3fn)
    model = g.model(y=g.MatMul(g.input("x", [2, 17, 512]), w))
    engine = check(model, {"x": random(2, 17, 512)}, device)
    assert engine.describe()["weight_bytes"] < 1.2 * model.ByteSize()


def test_quantized_activations_keep_their_eight_bit_product(device):
    g, grid = Graph(21), (0.03, np.int8(0))
    x = g.DequantizeLinear(g.QuantizeLinear(g.input("x", [16, 128]), *grid), *grid)
    y = g.MatMul(x, dequantized(g, np.int8, (128, 64), 1, 0)[0])
    engine = check(g.model(y=y), {"x": random(16, 128)}, device)
    assert not products(engine)
    assert "int8" in [layer["precision"] for layer in engine.describe()["kernels"]]


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize("look_up", ["Gather", "GatherBlockQuantized"])
def test_a_tied_table_is_held_once(dtype, look_up):
    if look_up != "Gather" and dtype not in CODES[:2]:
        pytest.skip("ONNX Runtime has no such operator")
    g = Graph(21)
    table, weights = dequantized(g, dtype, (1000, 512), 1, 32, real=np.float16)
    ids = g.input("ids", [1, "s"], np.int64)
    q, scale = g.nodes[0].input[:2]
    rows = (
        g.Gather(table, ids)
        if look_up == "Gather"
        else g.GatherBlockQuantized(q, ids, scale, block_size=32, **MS)
    )
    model = g.model(y=g.MatMul(rows, g.Transpose(table)))
    engine, ids = kiln.build(model, device="cpu"), np.array([[999, 0, -7]])
    assert relative_error(engine.run({"ids": ids})["y"], weights[ids] @ weights.T) < 1e-3
    assert_small(engine, model)


def test_a_table_tied_to_matmul_n_bits(device):
    g, q, scale = Graph(21), codes(np.uint8, 1000, 16, 16), scales(1000, 16)
    q, scale = g.constant(q), g.constant(scale)
    operands = g.Reshape(q, [1000, 256]), g.input("ids", [1, 3], np.int64), scale
    rows = g.GatherBlockQuantized(*operands, bits=4, block_size=32, **MS)
    model = g.model(y=g.MatMulNBits(rows, q, scale, K=512, N=1000, bits=4, block_size=32, **MS))
    engine = check(model, {"ids": np.array([[999, 0, 5]])}, device)
    if device == "cpu":
        assert_small(engine, model)
    else:
        assert engine.describe()["weight_bytes"] < 1.1 * model.ByteSize()


@pytest.mark.parametrize(("precision", "error"), [("fp16", 2e-3), ("bf16", 1.5e-2)])
@pytest.mark.parametrize("factor", [1, 1e-6, 1e7])
def test_scales_past_the_range_of_a_lower_precision(device, precision, error, factor):
    g = Graph()
    y, weights = n_bits(g, g.input("x", [4, 128]), 48, 128, zeros="whole", factor=factor)
    engine, x = kiln.build(g.model(y=y), device=device, precision=precision), random(4, 128)
    assert relative_error(engine.run({"x": x})["y"], x @ weights) < error
    if device != "cpu" and (factor == 1 or precision == "bf16"):
        assert any(layer["precision"].endswith("16") for layer in engine.describe()["kernels"])


@pytest.mark.parametrize("zeros", [None, "whole"])
def test_queries_keys_and_values_merge_and_a_gated_pair_does_not(device, zeros):
    g = Graph()
    x = g.input("x", [1, 3, 64])
    q, k, v, gate, up = (
        n_bits(g, x, n, 64, zeros=zeros, seed=seed, bias=random(n) if seed < 2 else None)[0]
        for seed, n in enumerate([64, 16, 16, 40, 40])
    )
    heads = {name: g.Softmax(y) for name, y in zip("qkv", (g.Mul(q, 0.125), k, v), strict=True)}
    model = g.model(**heads, y=g.Mul(g.Mul(gate, g.Sigmoid(gate)), up))
    engine = check(model, {"x": random(1, 3, 64)}, device, 1e-4)
    assert products(engine) == 3


def test_only_the_rows_that_are_kept_are_computed(device):
    g = Graph()
    y, _ = n_bits(g, g.input("x", [2, 9, 64]), 40, 64, zeros="whole", bias=random(40))
    engine = check(g.model(y=g.Slice(y, [-1], [9], [1])), {"x": random(2, 9, 64)}, device, 1e-4)
    assert sum(layer["flops"] for layer in engine.describe()["kernels"]) < 2 * 2 * 2 * 64 * 40
