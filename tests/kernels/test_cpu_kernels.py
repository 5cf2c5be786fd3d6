"""Every CPU tactic, on every instruction set that the processor has, against two references."""

import math

import numpy as np
import pytest
from cpu_cases import BFLOAT_CASES, CASES, EXTENSIONS, SAME, SETS, case_named, cases_for
from cuda_cases import attention, batched, conv, linear
from onnx import TensorProto
from onnx.helper import np_dtype_to_tensor_dtype

import tensorkiln as kiln
from graphs import Graph, check, onnxruntime_outputs, random, relative_error


def applied(operator, **attributes):
    g = Graph(20)
    return g.model(y=g.node(operator, g.input("x", ["n"]), **attributes))


@pytest.fixture
def isa(request, monkeypatch):
    monkeypatch.setenv("KILN_CPU_ISA", request.param)
    try:
        kiln.build(applied("Relu"), device="cpu")
    except kiln.Error as error:
        if "does not have" not in str(error):
            raise
        pytest.skip(f"the processor lacks {request.param}")


@pytest.mark.parametrize(
    ("isa", "name"), [(isa, name) for isa in SETS for name in cases_for(isa)], indirect=["isa"]
)
def test_every_tactic_is_right(isa, name):
    check(*case_named(name), verify_tactics=True)


@pytest.mark.parametrize("isa", ["amx", "avx512-bf16", "portable"], indirect=True)
@pytest.mark.parametrize("name", BFLOAT_CASES)
def test_every_tactic_is_right_in_bfloat(isa, name):
    check(*case_named(name), error=1e-2, precision="bf16", verify_tactics=True)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


erfc = np.vectorize(math.erfc)

# With each, the size below which only absolute error counts.
FUNCTIONS = {
    "Exp": (np.exp, 1e-38),
    "Log": (np.log, 1e-38),
    "Tanh": (np.tanh, 1e-38),
    "Erf": (np.vectorize(math.erf), 1e-38),
    "Sigmoid": (sigmoid, 1e-30),
    "Softplus": (lambda x: np.logaddexp(0, x), 1e-30),
    "Gelu": (lambda x: x * erfc(-x / 2**0.5) / 2, 0.3),
    "Sin": (np.sin, 1e-38),
    "Cos": (np.cos, 1e-38),
    "Atan": (np.arctan, 1e-38),
    "Floor": (np.floor, 0),
    "Ceil": (np.ceil, 0),
    "Round": (np.round, 0),
    "Sign": (np.sign, 0),
}


@pytest.mark.parametrize("isa", sorted(set(SETS) - EXTENSIONS), indirect=True)
@pytest.mark.parametrize("operator", FUNCTIONS)
def test_functions_are_within_a_few_units_of_the_last_place(isa, operator):
    function, small = FUNCTIONS[operator]
    sizes = np.concatenate([np.geomspace(1e-44, 3e38, 2001), np.arange(0, 110, 1 / 128)])
    x = np.concatenate([sizes, -sizes, [np.inf, np.nan]]).astype(np.float32)
    with np.errstate(all="ignore"):
        expected = function(x.astype(np.float64)).astype(np.float32)
    actual = kiln.build(applied(operator), device="cpu").run({"x": x})["y"]
    np.testing.assert_allclose(actual, expected, rtol=5e-7, atol=5e-7 * small)


TYPES = [np.float32, np.int64, np.int32, np.uint32, np.int8, np.uint8, np.bool_]
EDGES = [
    0,
    1,
    -1,
    31,
    32,
    127,
    128,
    -128,
    -129,
    255,
    256,
    2**31 - 1,
    -(2**31),
    2**31,
    2**40,
    -(2**63),
]


def edge_values(dtype):
    values = np.array(EDGES).astype(dtype)
    fractions = [0.9, -0.9, 2.0**31 - 128, 2.0**63, -1e30, np.inf, -np.inf, np.nan]
    return np.append(values, np.float32(fractions)) if dtype == np.float32 else values


def saturated(x, dtype):
    limits = np.iinfo(dtype)
    whole = [int(v) for v in np.nan_to_num(x)]
    return np.array([min(max(v, limits.min), limits.max) for v in whole], dtype)


@pytest.mark.parametrize("isa", sorted(set(SETS) - EXTENSIONS), indirect=True)
@pytest.mark.parametrize("source", TYPES)
def test_casts_saturate_floats_and_wrap_integers(isa, source):
    x, g = np.tile(edge_values(source), 3), Graph(20)
    g.input("x", x.shape, source)
    casts = {t.__name__: g.Cast("x", to=np_dtype_to_tensor_dtype(np.dtype(t))) for t in TYPES}
    actual = kiln.build(g.model(**casts), device="cpu").run({"x": x})
    for dtype in TYPES:
        saturates = source == np.float32 and np.issubdtype(dtype, np.integer)
        expected = saturated(x, dtype) if saturates else x.astype(dtype)
        np.testing.assert_array_equal(actual[dtype.__name__], expected, strict=True)


LOGIC = {"And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor, "Equal": np.equal}
ARITHMETIC = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Min": np.minimum,
    "Max": np.maximum,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
}


@pytest.mark.parametrize("isa", sorted(set(SETS) - EXTENSIONS), indirect=True)
@pytest.mark.parametrize("dtype", TYPES[1:])
def test_integers_wrap(isa, dtype):
    a, b = np.meshgrid(edge_values(dtype), edge_values(dtype))
    functions, g = LOGIC if dtype == np.bool_ else ARITHMETIC, Graph(20)
    operands = [g.input(name, a.shape, dtype) for name in "ab"]
    results = {operator: g.node(operator, *operands) for operator in functions}
    if dtype == np.uint32:
        results |= {side: g.BitShift("a", "b", direction=side) for side in ("LEFT", "RIGHT")}
        functions = functions | {"LEFT": np.left_shift, "RIGHT": np.right_shift}
    model = g.model(chosen=g.Where(g.Not(g.Cast("a", to=TensorProto.BOOL)), "b", "a"), **results)
    actual = kiln.build(model, device="cpu").run({"a": a, "b": b})
    np.testing.assert_array_equal(actual["chosen"], np.where(a, a, b))
    for operator, function in functions.items():
        np.testing.assert_array_equal(actual[operator], function(a, b), operator, strict=True)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("k", [0, 3, 150, 200])
def test_top_k_puts_nan_above_every_number(k, largest):
    x = np.random.default_rng(0).choice(
        np.float32([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1]), (2, 200)
    )
    g = Graph(20)
    values, places = g.TopK(g.input("x", x.shape), [k], largest=largest, outputs=2)
    actual = kiln.build(g.model(values=values, places=places), device="cpu").run({"x": x})
    ranks = np.nan_to_num(x, nan=3, posinf=2, neginf=-2)
    expected = np.argsort(-ranks if largest else ranks, kind="stable")[:, :k]
    np.testing.assert_array_equal(actual["places"], expected)
    np.testing.assert_array_equal(actual["values"], np.take_along_axis(x, expected, 1))


@pytest.mark.parametrize("queries", [1, 20])
def test_attention_passes_over_long_runs_of_masked_keys(queries):
    g = Graph(23)
    shapes = {"q": [3, 1, queries, 8], "k": [3, 1, 1300, 8], "v": [3, 1, 1300, 8]}
    inputs = {name: random(*shape, seed=ord(name)) for name, shape in shapes.items()}
    inputs["mask"] = np.zeros([3, 1, queries, 1300], np.float32)
    inputs["mask"][0, ..., :1200] = inputs["mask"][1, ..., 7:] = inputs["mask"][2] = -np.inf
    model = g.model(y=g.Attention(*(g.input(name, x.shape) for name, x in inputs.items())))
    actual = kiln.build(model, device="cpu").run(inputs)["y"]
    weights = np.exp(inputs["q"] @ inputs["k"].swapaxes(2, 3) / 8**0.5 + inputs["mask"])
    expected = weights @ inputs["v"] / np.maximum(weights.sum(3, keepdims=True), 1e-30)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_an_absent_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("KILN_CPU_ISA", "sse9")
    with pytest.raises(kiln.Error, match=r'KILN_CPU_ISA is "sse9".*portable'):
        kiln.build(applied("Relu"), device="cpu")


SHARED = {
    "linear": lambda: linear([2, 150], 328, 328, residual=True),
    "conv": lambda: conv([1, 48, 37, 41], 144, [3, 3], "SiLU", **SAME),
    "depthwise": lambda: conv([2, 96, 37, 41], 96, [3, 3], group=96, **SAME),
    "few_lines": lambda: conv([1, 700, 3, 30], 700, [5, 5], group=700, pads=[2] * 4),
    "global_pool": CASES["global_pool"],
    "attention": lambda: attention(130, 530, 32),
    "decoder_step": lambda: attention(1, 700, 64),
    "thin_product": lambda: batched([1, 1, 2, 300], [1, 1, 555, 300], swap=True),
}


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-5), ("bf16", 1e-2)])
@pytest.mark.parametrize("name", SHARED)
def test_bits_do_not_depend_on_the_thread_count(name, precision, error):
    model, inputs = SHARED[name]()
    engine = check(model, inputs, error=error, precision=precision, threads=1)
    for threads in (2, 3, 16):
        shared = kiln.load(engine.to_bytes(), device="cpu", threads=threads)
        np.testing.assert_array_equal(shared.run(inputs)["y"], engine.run(inputs)["y"])


@pytest.mark.parametrize("isa", ["amx"], indirect=True)
@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("name", ["perceptron", "bottleneck", "wide_attention", "int8_conv"])
def test_the_matrix_unit_takes_narrow_products(name):
    options = {"device": "cpu", "precision": "bf16", "optimization_level": 0}
    kernels = kiln.build(case_named(name)[0], **options).describe()["kernels"]
    assert any(kernel["tactic"].startswith("amx") for kernel in kernels)


def test_one_engine_serves_every_size():
    model, _ = CASES["open_sizes"]()
    engine = kiln.build(model, device="cpu")
    for shape in [(1, 3, 7, 1), (3, 3, 7, 40), (1, 3, 7, 17), (1, 3, 7, 1)]:
        inputs = {"x": random(*shape)}
        expected = onnxruntime_outputs(model, inputs)["y"]
        assert relative_error(engine.run(inputs)["y"], expected) < 1e-5


@pytest.mark.parametrize("source", ["input", "reshaped", "joined"])
@pytest.mark.parametrize("zero", [np.uint8(37), np.int8(-90)])
def test_a_convolution_pads_with_a_zero_point_as_it_reads(source, zero):
    g = Graph(20)
    x = g.QuantizeLinear(g.input("x", ["n", 32, "h", "w"]), 1 / 64, zero)
    if source == "reshaped":
        x = g.Reshape(g.Transpose(g.Reshape(x, [0, 4, 8, -1]), perm=[0, 2, 1, 3]), g.Shape("x"))
    if source == "joined":
        x = g.Concat(x, x, axis=2)
    weights = g.DequantizeLinear((random(24, 32, 3, 3) * 30).astype(np.int8), 1 / 512, np.int8(0))
    model = g.model(y=g.Conv(g.DequantizeLinear(x, 1 / 64, zero), weights, strides=[2, 1], **SAME))
    shapes = {"x": ((1, 32, 1, 1), (2, 32, 9, 9), (2, 32, 12, 12))}
    for shape in (1, 32, 1, 2), (2, 32, 10, 7):
        inputs = {"x": random(*shape)}
        rows = check(model, inputs, shapes=shapes, optimization_level=0).profile(inputs)
        (padding,) = (row for row in rows if "pad" in row.operations)
        assert "conv" in padding.operations
        assert padding.tactic != "plain"


def test_a_products_sums_overflow_in_a_models_own_cast_to_fp16():
    g = Graph()
    sums = g.MatMul(g.input("x", [2, 64]), np.full((64, 32), 2000, np.float32))
    model = g.model(y=g.Cast(g.Cast(sums, to=TensorProto.FLOAT16), to=TensorProto.FLOAT))
    x = np.repeat(np.float32([[1], [0.25]]), 64, axis=1)
    y = kiln.build(model, device="cpu").run({"x": x})["y"]
    np.testing.assert_array_equal(y[:, 0], [np.inf, 32000])
