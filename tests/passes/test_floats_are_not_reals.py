"""Rewrites and kernels on exact multiples, ties, infinities and NaN, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from probing import probe

import tensorkiln as kiln
from graphs import Graph, onnxruntime_outputs, random

INF, NAN = np.inf, np.nan
LOWEST = float(np.finfo(np.float32).min)
MAGIC = 1.5 * 2**23
DIVISORS = np.float32([41, 47, 55, 61])
WHOLE = {"x": np.arange(4000, dtype=np.float32)[:, None]}


def agree(g, y, inputs, device, error=0.0, **options):
    """Infinities and NaNs must lie in the same places."""
    model = g.model(y=y)
    engine = kiln.build(model, device=device, optimization_level=0, **options)
    expected = onnxruntime_outputs(model, inputs)["y"].astype(np.float64)
    np.testing.assert_allclose(engine.run(inputs)["y"].astype(np.float64), expected, error, error)
    return engine


def quotient(g):
    return g.Div(g.MatMul(g.input("x", ["n", 1]), np.ones((1, 4), np.float32)), DIVISORS)


def branch(g, x):
    """A subgraph that gives x."""
    name = f"inner{len(g.nodes)}_{len(g.constants)}"
    g.constant(0)
    results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None)]
    return helper.make_graph([helper.make_node("Abs", [x], [name])], name, [], results)


def through_if(g, q):
    condition = g.Less(g.Size("x"), 10**6)
    return g.Floor(g.If(condition, then_branch=branch(g, q), else_branch=branch(g, q)))


def round_a_loop(g, q):
    """Only the second turn floors what the first was given."""
    body = helper.make_graph(
        [
            helper.make_node("Identity", ["go"], ["on"]),
            helper.make_node("Floor", ["b"], ["next_a"]),
            helper.make_node("Identity", ["a"], ["next_b"]),
        ],
        "body",
        [
            helper.make_tensor_value_info("i", TensorProto.INT64, []),
            helper.make_tensor_value_info("go", TensorProto.BOOL, []),
            *(helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in "ab"),
        ],
        [
            helper.make_tensor_value_info("on", TensorProto.BOOL, []),
            *(helper.make_tensor_value_info(f"next_{n}", TensorProto.FLOAT, None) for n in "ab"),
        ],
    )
    zeros = g.Expand(0.0, g.Concat(g.Shape("x", end=1), [4], axis=0))
    return g.Loop(2, True, q, zeros, body=body, outputs=2)[0]


READERS = {
    "floor": lambda g, q: g.Floor(q),
    "ceil": lambda g, q: g.Ceil(q),
    "round": lambda g, q: g.Round(g.Mul(q, 0.5)),
    "sign": lambda g, q: g.Sign(g.Sub(q, 1.0)),
    "mod": lambda g, q: g.Mod(q, 1.0, fmod=1),
    "equal": lambda g, q: g.Equal(q, 1.0),
    "less": lambda g, q: g.Less(q, 1.0),
    "where": lambda g, q: g.Where(g.Less(q, 1.0), 0.0, 5.0),
    "cast": lambda g, q: g.Cast(q, to=TensorProto.INT32),
    "quantize": lambda g, q: g.QuantizeLinear(q, 2.0, np.int8(0)),
    "argmax": lambda g, q: g.ArgMax(g.Min(q, 1.0), axis=0),
    "magic": lambda g, q: g.Sub(g.Add(g.Mul(q, 0.5), MAGIC), MAGIC),
    "pole": lambda g, q: g.IsInf(g.Reciprocal(g.Sub(q, 1.0))),
    "root": lambda g, q: g.IsNaN(g.Sqrt(g.Sub(q, 1.0))),
    "log": lambda g, q: g.IsInf(g.Log(g.Sub(q, 1.0))),
    "tanh": lambda g, q: g.Less(g.Tanh(g.Sub(q, 1.0)), 0.0),
    "moved": lambda g, q: g.Floor(g.Concat(g.Transpose(g.Relu(q)), g.Transpose("x"), axis=0)),
    "largest": lambda g, q: g.Floor(g.ReduceMax(q, axes=[1])),
    "if": through_if,
    "loop": round_a_loop,
}


@pytest.mark.parametrize("reader", READERS)
def test_exact_quotients_stay_exact(device, reader):
    g = Graph()
    agree(g, READERS[reader](g, quotient(g)), WHOLE, device)


@pytest.mark.parametrize(
    "activate",
    [
        lambda g, x: g.LeakyRelu(x),
        lambda g, x: g.Selu(x),
        lambda g, x: g.PRelu(x, random(4)),
        lambda g, x: g.Where(g.Greater(x, 20.0), x, g.Softplus(x)),
        lambda g, x: g.Softsign(x),
        lambda g, x: g.Floor(g.MatMul(x, random(4, 4))),
    ],
)
def test_a_smooth_reader_lets_the_scale_into_the_weights(activate):
    g = Graph()
    assert "fold-scale" in probe(g.model(y=activate(g, quotient(g)))).rules


@pytest.mark.parametrize("shift", [MAGIC, 1.5 * 2**15, 1.0])
@pytest.mark.parametrize("scale", [1.0, 2.0])
def test_shifts_that_cancel_still_round(device, shift, scale):
    g = Graph()
    weights = np.float32([[1, 2], [1, -1], [4, 1]])
    y = g.Mul(g.MatMul(g.input("x", [64, 3]), weights), scale)
    x = (np.round(random(64, 3) * 32) * (shift * 2.0**-26 / 1.5 if shift > 1 else 2.0**-28)).astype(
        "f"
    )
    agree(g, g.Sub(g.Add(y, shift), shift), {"x": x}, device)


def test_a_product_is_rounded_before_it_is_compared(device):
    g = Graph()
    x, z = g.input("x", [999]), g.input("z", [999])
    difference = g.Sub(g.Mul(x, x), z)
    agree(g, g.Sqrt(difference), {"x": random(999), "z": random(999) ** 2}, device)


def test_weights_are_not_scaled_out_of_range(device):
    g = Graph()
    y = g.Mul(g.MatMul(g.input("x", [2, 8]), np.full((8, 8), 1e36, np.float32)), 1e4)
    agree(g, y, {"x": np.full((2, 8), 1e-30, np.float32)}, device, 1e-6)


FORMULAS = {
    "root": lambda g, x: g.Pow(x, 0.5),
    "inverse_root": lambda g, x: g.Pow(x, -0.5),
    "inverse": lambda g, x: g.Pow(x, -1.0),
    "cube": lambda g, x: g.Pow(x, 3.0),
    "plus_zero": lambda g, x: g.Reciprocal(g.Add(x, 0.0)),
    "times_zero": lambda g, x: g.Mul(x, 0.0),
    "less_itself": lambda g, x: g.Sub(x, x),
    "relu": lambda g, x: g.Max(x, 0.0),
    "scaled_and_back": lambda g, x: g.Mul(g.Mul(g.Abs(x), 2.0**100), 2.0**-100),
    "sigmoid": lambda g, x: g.Reciprocal(g.Add(g.Exp(g.Neg(x)), 1.0)),
    "silu": lambda g, x: g.Mul(x, g.Reciprocal(g.Add(g.Exp(g.Neg(x)), 1.0))),
    "gelu": lambda g, x: g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0)), 0.5),
    "unshifted_softmax": lambda g, x: g.Div(e := g.Exp(x), g.ReduceSum(e, [1])),
    "softmax": lambda g, x: g.Div(
        e := g.Exp(g.Sub(x, g.ReduceMax(x, axes=[1]))), g.ReduceSum(e, [1])
    ),
    "rms_norm": lambda g, x: g.Div(x, g.Sqrt(g.ReduceMean(g.Mul(x, x), axes=[1]))),
    "layer_norm": lambda g, x: g.Div(
        d := g.Sub(x, g.ReduceMean(x, axes=[1])), g.Sqrt(g.ReduceMean(g.Mul(d, d), axes=[1]))
    ),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_formulas_at_the_ends_of_the_range(device, name):
    g = Graph()
    x = np.float32([[INF, 1], [-INF, 1], [NAN, 1], [0, -0.0], [200, -200], [-200, -200], [1e12, 3]])
    agree(g, FORMULAS[name](g, g.input("x", x.shape)), {"x": x}, device, 1e-6)


def test_a_norm_that_is_floored(device):
    g = Graph()
    x = np.arange(1, 200, dtype=np.float32)[:, None] * np.float32([1, -1])
    agree(g, g.Floor(FORMULAS["layer_norm"](g, g.input("x", x.shape))), {"x": x}, device)


def test_a_convolution_of_whole_numbers_that_is_floored(device):
    g = Graph()
    y = g.Conv(g.input("x", [1, 32, 24, 24]), np.round(random(32, 32, 3, 3) * 2), pads=[1] * 4)
    agree(g, g.Floor(y), {"x": np.round(random(1, 32, 24, 24) * 4)}, device)


def spoilt(*shape):
    x = random(*shape)
    x.reshape(-1)[np.random.default_rng(0).integers(x.size, size=9)] = [INF, -INF, NAN] * 3
    return x


@pytest.mark.parametrize("epilogue", [lambda g, y: y, lambda g, y: g.Tanh(y)])
@pytest.mark.parametrize(("size", "dilation", "groups"), [(3, 1, 1), (3, 2, 2), (5, 1, 1)])
def test_winograd_keeps_a_nan_to_its_own_windows(size, dilation, groups, epilogue):
    g, shape = Graph(), [2, 64, 37, 35]
    weights = random(80, 64 // groups, size, size) / 16
    window = {"pads": [2, 1, 0, 2], "dilations": [dilation] * 2, "group": groups}
    y = epilogue(g, g.Conv(g.input("x", shape), weights, random(80), **window))
    engine = agree(g, y, {"x": spoilt(*shape)}, "cpu", 1e-4)
    assert any(k["tactic"].startswith("winograd") for k in engine.describe()["kernels"])


@pytest.mark.parametrize(
    ("size", "stride", "dilation", "pad"),
    [(3, 2, 1, 1), (4, 2, 1, 1), (1, 2, 1, 0), (3, 1, 2, 0), (3, 3, 2, 4), (5, 3, 1, 4)],
)
@pytest.mark.parametrize("groups", [1, 2])
def test_a_transposed_convolution_has_no_zero_taps(device, size, stride, dilation, pad, groups):
    g = Graph()
    window = {"strides": [stride] * 2, "dilations": [dilation] * 2, "pads": [pad] * 4}
    x, weights = g.input("x", ["n", 4, "h", 9]), random(4, 3, size, size)
    y = g.ConvTranspose(x, weights, random(3 * groups), group=groups, **window)
    agree(g, y, {"x": spoilt(2, 4, 11, 9)}, device, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "features"), [("fp32", "sm_80"), ("fp16", "sm_80"), ("fp16", "sm_90")]
)
@pytest.mark.parametrize(
    ("channels", "filters", "groups", "image"),
    [(4, 4, 16, [9, 11]), (1, 2, 20, [41, 43]), (24, 32, 2, [9, 11]), (2, 8, 6, [3, 5, 6])],
)
def test_a_nan_stays_in_its_own_group(precision, features, channels, filters, groups, image):
    g, shape = Graph(), [2, channels * groups, *image]
    weights = random(filters * groups, channels, *[3] * len(image)) / 8
    y = g.Conv(g.input("x", shape), weights, group=groups, pads=[1] * 2 * len(image))
    options = {"precision": precision, "max_features": features}
    engine = agree(g, y, {"x": spoilt(*shape)}, "cuda", 1e-2, **options)
    assert any("mma" in k["tactic"] for k in engine.describe()["kernels"])


@pytest.fixture(
    params=[
        ("cpu", {}),
        pytest.param(("cuda", {}), marks=pytest.mark.gpu),
        pytest.param(("cuda", {"precision": "fp16"}), marks=pytest.mark.gpu),
        pytest.param(
            ("cuda", {"precision": "fp16", "max_features": "sm_80"}), marks=pytest.mark.gpu
        ),
    ],
    ids=["cpu", "cuda-fp32", "cuda-fp16", "cuda-mma"],
)
def attend(request):
    """Checks attention whose scores go through `mask`. Its operands are exact in FP16."""
    device, options = request.param

    def check(mask, queries=20, keys=20, guard=False, edit=lambda inputs: None, **extra):
        g = Graph()
        sizes = {"q": queries, "k": keys, "v": keys}
        inputs = {
            name: np.round(random(2, 2, size, 16, seed=ord(name)) * 4) / 8
            for name, size in sizes.items()
        } | extra
        edit(inputs)
        for name, x in inputs.items():
            g.input(name, x.shape, x.dtype)
        p = g.Softmax(mask(g, g.MatMul("q", g.Transpose("k", perm=[0, 1, 3, 2]))))
        y = g.MatMul(g.Where(g.IsNaN(p), 0.0, p) if guard else p, "v")
        engine = agree(g, y, inputs, device, 3e-3, **options)
        if device == "cpu" or options:
            assert any(k["tactic"].startswith("attention") for k in engine.describe()["kernels"])

    return check


def spoil_keys(where):
    def edit(inputs):
        inputs["k"][:, 0, where, 0], inputs["k"][:, 1, where, 1] = NAN, INF

    return edit


@pytest.mark.parametrize("fill", [-1e4, LOWEST, -INF])
@pytest.mark.parametrize(("queries", "keys"), [(1, 20), (20, 300)])
def test_a_masked_key_may_hold_anything(attend, fill, queries, keys):
    shown = np.ones((2, 1, 1, keys), bool)
    shown[..., 3::7] = False
    edit = spoil_keys(slice(3, None, 7))
    attend(lambda g, s: g.Where("m", s, fill), queries, keys, edit=edit, m=shown)


def test_an_added_mask_hides_no_nan(attend):
    bias = np.where(np.arange(20) == 3, np.float32(-1e4), np.float32(0))
    shown = np.arange(20) != 5
    attend(lambda g, s: g.Where("m", g.Add(s, bias), -1e4), edit=spoil_keys(3), m=shown)


LATER = np.triu(np.ones((20, 20), bool), 1)
LEFT_PADDED = np.arange(20) >= np.reshape([3, 20], (2, 1, 1, 1))


@pytest.mark.parametrize("fill", [-1e4, -1e9, LOWEST])
def test_rows_that_are_all_hidden_are_weighed_by_their_fills(attend, fill):
    causal = LATER * np.float32(fill)
    attend(lambda g, s: g.Where("m", g.Add(s, causal), fill), m=LEFT_PADDED)


def test_padding_added_after_a_causal_fill(attend):
    padding = ~LEFT_PADDED * np.float32(LOWEST)
    attend(lambda g, s: g.Add(g.Where(LATER, LOWEST, s), "m"), m=padding)


def test_causal_and_padding_fills_together(attend):
    def mask(g, s):
        return g.Where("m", g.Where(LATER, -INF, s), -INF)

    attend(mask, guard=True, edit=spoil_keys(1), m=LEFT_PADDED)


@pytest.mark.parametrize("adds", [False, True])
def test_a_score_can_make_up_for_a_shallow_causal_fill(attend, adds):
    def edit(inputs):
        inputs["q"][..., 0] = 128
        inputs["k"][..., 0] = np.where(np.arange(20) < 5, -128, 0)

    causal = LATER * np.float32(-1e4)
    attend(lambda g, s: g.Add(s, causal) if adds else g.Where(LATER, -1e4, s), edit=edit)


@pytest.mark.parametrize("queries", [1, 20])
def test_a_guard_against_nan_covers_any_cause(attend, queries):
    attend(lambda g, s: s, queries, guard=True, edit=spoil_keys(3))
