"""Every CPU tactic, on every instruction set that the processor has, against two references."""

import math

import numpy as np
import pytest
from cpu_cases import BFLOAT_CASES, CASES, EXTENSIONS, SAME, SETS, case_named, cases_for
from cuda_cases import attention, conv, linear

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


@pytest.mark.parametrize("isa", ["avx512-bf16", "portable"], indirect=True)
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


def test_an_absent_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("KILN_CPU_ISA", "sse9")
    with pytest.raises(kiln.Error, match=r'KILN_CPU_ISA is "sse9".*portable'):
        kiln.build(applied("Relu"), device="cpu")


SHARED = {
    "linear": lambda: linear([2, 150], 328, 328, residual=True),
    "conv": lambda: conv([1, 48, 37, 41], 144, [3, 3], "SiLU", **SAME),
    "depthwise": lambda: conv([2, 96, 37, 41], 96, [3, 3], group=96, **SAME),
    "attention": lambda: attention(130, 530, 32),
}


@pytest.mark.parametrize("name", SHARED)
def test_bits_do_not_depend_on_the_thread_count(name):
    model, inputs = SHARED[name]()
    engine = check(model, inputs, threads=1)
    for threads in (2, 3, 16):
        shared = kiln.load(engine.to_bytes(), device="cpu", threads=threads)
        np.testing.assert_array_equal(shared.run(inputs)["y"], engine.run(inputs)["y"])


def test_one_engine_serves_every_size():
    model, _ = CASES["open_sizes"]()
    engine = kiln.build(model, device="cpu")
    for shape in [(1, 3, 7, 1), (3, 3, 7, 40), (1, 3, 7, 17), (1, 3, 7, 1)]:
        inputs = {"x": random(*shape)}
        expected = onnxruntime_outputs(model, inputs)["y"]
        assert relative_error(engine.run(inputs)["y"], expected) < 1e-5
