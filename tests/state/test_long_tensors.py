"""Tensors of 2^31 elements or more, as long logits and page pools are."""

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph, check, random, relative_error

TOKENS, WORDS = 17_000, 128_000


def head(depth, dtype):
    g = Graph()
    x = g.input("x", ["batch", "tokens", depth], dtype)
    return g, g.MatMul(x, random(depth, WORDS, dtype=dtype))


def test_kernels_with_wide_offsets_at_small_sizes(device):
    g, logits = head(8, np.float32)
    last = g.Slice(logits, [-1], [TOKENS], [1])
    model = g.model(y=g.Tanh(g.LogSoftmax(logits)), best=g.ArgMax(logits, axis=-1), z=g.Neg(last))
    check(model, {"x": random(2, 1, 8)}, device, 1e-4, optimization_level=0)


def test_an_operator_that_cannot_take_a_long_tensor_names_the_limit():
    g = Graph()
    y = g.CumSum(g.input("x", [TOKENS, WORDS]), 1)
    with pytest.raises(kiln.Error, match=r"CumSum.*limit of 2\^31"):
        kiln.build(g.model(y=y), device="cpu")


@pytest.mark.slow
def test_rows_past_the_first_two_billion_elements_are_read(device):
    g = Graph()
    rows = g.Gather(g.input("x", ["tokens", WORDS], np.int8), g.input("at", [2], np.int64))
    engine = kiln.build(g.model(y=rows), device=device, optimization_level=0)
    x = np.zeros((TOKENS, WORDS), np.int8)
    x[-1], x[3] = 7, 5
    y = engine.run({"x": x, "at": [TOKENS - 1, 3]})["y"]
    assert np.array_equal(y, x[[-1, 3]])


@pytest.mark.slow
def test_long_logits(device):
    dtype = np.float16 if device == "cuda" else np.float32
    g, logits = head(64 if device == "cuda" else 8, dtype)
    rows, best = g.Gather(logits, [0, TOKENS - 1], axis=1), g.ReduceMax(logits, axes=[-1])
    engine = kiln.build(g.model(rows=rows, best=best), device=device)
    x = random(1, TOKENS, engine.inputs["x"].shape[-1], dtype=dtype)
    outputs = engine.run({"x": x})
    expected = np.float32(x[:, [0, -1]]) @ random(x.shape[-1], WORDS, dtype=dtype)
    assert relative_error(outputs["rows"], expected) < 1e-3
    assert relative_error(outputs["best"][0, [0, -1], 0], expected[0].max(-1)) < 1e-3


@pytest.mark.slow
@pytest.mark.gpu
def test_long_logits_through_a_nest_and_a_softmax():
    g, logits = head(64, np.float16)
    scores = g.Softmax(logits)
    torch = pytest.importorskip("torch")
    model = g.model(y=g.Concat(scores, g.Neg(logits), axis=2))
    x = torch.from_numpy(random(1, TOKENS, 64, dtype=np.float16) / 8).cuda()
    y = kiln.build(model, device="cuda").run({"x": x})["y"]
    expected = (
        x[0, -3:].float() @ torch.from_numpy(random(64, WORDS, dtype=np.float16)).float().cuda()
    )
    assert relative_error(y[0, -3:, WORDS:].cpu(), -expected.cpu()) < 1e-3
    assert relative_error(y[0, -3:, :WORDS].cpu(), expected.softmax(-1).cpu()) < 1e-2
