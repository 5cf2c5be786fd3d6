"""What opset 29 changed in older operators, against formulas in NumPy."""

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph, random


def run(device, formula, x, opset=29):
    g = Graph(opset)
    results = formula(g, g.input("x", list(x.shape), x.dtype))
    results = results if isinstance(results, list) else [results]
    model = g.model(**{f"y{i}": y for i, y in enumerate(results)})
    return list(kiln.build(model, device=device, optimization_level=0).run({"x": x}).values())


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, 1e-4, 1e-5)


@pytest.mark.parametrize(("opset", "warns"), [(29, False), (30, True)])
def test_only_an_unknown_opset_draws_a_warning(caplog, opset, warns):
    run("cpu", lambda g, x: g.Neg(x), random(2), opset)
    assert ("the newest that Kiln knows" in caplog.text) == warns


@pytest.mark.parametrize(
    ("opset", "attributes", "alpha"),
    [(28, {}, 25 / 46), (29, {}, 0.54), (29, {"alpha": 0.75, "beta": 0.25}, 0.75)],
)
def test_hamming_window(device, opset, attributes, alpha):
    x = np.ones(8, np.float32)
    (y,) = run(device, lambda g, x: g.Mul(x, g.HammingWindow(np.int64(8), **attributes)), x, opset)
    assert_close(y, alpha - (1 - alpha) * np.cos(np.arange(8) * np.pi / 4))


def test_the_epsilon_of_mean_variance_normalization(device):
    x = random(3, 5)
    (y,) = run(device, lambda g, x: g.MeanVarianceNormalization(x, axes=[1], epsilon=0.5), x)
    assert_close(y, (x - x.mean(1, keepdims=True)) / (x.std(1, keepdims=True) + 0.5))


@pytest.mark.parametrize("shape", [(4,), (4, 4), (2, 3, 4, 4)])
@pytest.mark.parametrize("transposed", [0, 1])
def test_gemm_of_any_rank(device, shape, transposed):
    x, w, bias = random(*shape), random(4, 5), random(5)
    (y,) = run(device, lambda g, x: g.Gemm(x, w, bias, transA=transposed, alpha=2.0), x)
    assert_close(y, 2 * (x.swapaxes(-1, -2) if transposed and x.ndim > 1 else x) @ w + bias)


@pytest.mark.parametrize(
    ("dtype", "expected"), [(np.float32, [110, -2.5, 7]), (np.int8, [110, -3, 7])]
)
def test_a_scatter_takes_the_mean(device, dtype, expected):
    places, updates = np.int32([0, 1, -3]), np.array([110, -4, 120], dtype)
    results = run(
        device,
        lambda g, x: [
            g.ScatterElements(x, places, updates, reduction="mean"),
            g.ScatterND(x, places[:, None], updates, reduction="mean"),
        ],
        np.array([100, -1, 7], dtype),
    )
    for y in results:
        np.testing.assert_array_equal(y, np.array(expected, dtype), strict=True)


def test_a_dilated_causal_convolution(device):
    x, w = random(1, 2, 7), random(2, 1, 3)
    y, state = run(device, lambda g, x: g.CausalConvWithState(x, w, dilation=2, outputs=2), x)
    padded = np.pad(x, [(0, 0), (0, 0), (4, 0)])
    assert_close(y, sum(w[:, :, tap] * padded[..., 2 * tap :][..., :7] for tap in range(3)))
    assert_close(state, x[..., 3:])


def test_linear_attention_with_more_value_heads_gives_every_state(device):
    q, k, v = random(1, 3, 2 * 4), random(1, 3, 2 * 4, seed=1), random(1, 3, 6 * 5)
    attributes = {"q_num_heads": 2, "kv_num_heads": 2, "v_num_heads": 6, "update_rule": "linear"}
    y, last, states = run(
        device, lambda g, x: g.LinearAttention(x, k, v, outputs=3, **attributes), q
    )
    q, k = (x.reshape(1, 3, 2, 4).repeat(3, 2) for x in (q, k))
    expected = np.einsum("bthk,bthv->bthkv", k, v.reshape(1, 3, 6, 5)).cumsum(1)
    assert_close(states, expected)
    assert_close(last, expected[:, -1])
    assert_close(y, np.einsum("bthk,bthkv->bthv", q, expected).reshape(1, 3, 30) / 2)
