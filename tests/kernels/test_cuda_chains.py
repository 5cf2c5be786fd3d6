"""Two products in one kernel: every tactic, and when the tuner takes it."""

import numpy as np
import pytest
from chain_cases import CHAINS, between_bottlenecks, narrow_perceptron, window_then_pointwise
from cuda_cases import bottlenecks
from tactics import build_verified, verify

import tensorkiln as kiln
from graphs import Graph, check, onnxruntime_outputs, random, relative_error
from plans import plan_file

QUICK = {"precision": "fp16", "optimization_level": 0}


def chains_of(kernels):
    return [kernel["operations"] for kernel in kernels if kernel["tactic"].startswith("chain")]


def count_chains_for_sm_90(engine):
    choices = plan_file.parse(engine.to_bytes())[1]["sm_90"].choices
    return sum(tactic.startswith("chain") for choice in choices for tactic, *_ in choice)


@pytest.fixture(scope="module")
def wgmma():
    g = Graph()
    engine = kiln.build(g.model(y=g.Neg(g.input("x", [1]))), device="cuda")
    if engine.describe()["target"] != "sm_90":
        pytest.skip("needs wgmma")


@pytest.mark.gpu
@pytest.mark.parametrize("level", [1, pytest.param(3, marks=pytest.mark.slow)], ids=["best", "all"])
@pytest.mark.parametrize("name", CHAINS)
def test_every_tactic(wgmma, name, level):
    tried = verify(*CHAINS[name](), "cuda", "fp16", optimization_level=level)
    assert any(tactic.startswith("chain") for tactic in tried)


@pytest.mark.gpu
def test_in_bf16(wgmma):
    tried = verify(*CHAINS["last"](), "cuda", "bf16", optimization_level=0)
    assert any(tactic.startswith("chain") for tactic in tried)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_in_8_bits(wgmma, precision):
    model, inputs = bottlenecks(64) if precision == "int8" else CHAINS["perceptron"]()
    options = {"precision": precision, "calibration": [inputs], "layer_precision": f"*={precision}"}
    options |= {"device": "cuda", "optimization_level": 0}
    engine, tactics = build_verified(model, **options)
    assert any(tactic.startswith("chain") for tactic in tactics["verified"])
    simulated = kiln.build(model, simulate_quantization=True, **options)
    expected = onnxruntime_outputs(model, inputs)["y"]
    ours, theirs = (relative_error(e.run(inputs)["y"], expected) for e in (engine, simulated))
    assert ours < 1.5 * theirs


def perceptron(rows, gain=1):
    g = Graph()
    x = g.input("x", [rows, 32], np.float16)
    hidden = g.Relu(g.MatMul(x, (gain * random(32, 128) / 6).astype(np.float16), name="first"))
    return g.model(y=g.MatMul(hidden, (random(128, 24) / 11 / gain).astype(np.float16)))


RANGE = {"x": ([1, 32], [100_000, 32], [200_000, 32])}


@pytest.mark.gpu
def test_one_plan_serves_any_count_of_rows(wgmma):
    model = perceptron("rows")
    engine = kiln.build(model, device="cuda", shapes=RANGE, **QUICK)
    assert len(chains_of(engine.describe()["kernels"])) == 1
    for rows in 1, 65, 1000:
        inputs = {"x": random(rows, 32).astype(np.float16)}
        assert (
            relative_error(engine.run(inputs)["y"], onnxruntime_outputs(model, inputs)["y"]) < 3e-3
        )


@pytest.mark.gpu
def test_an_overflow_between_the_products_is_reported(wgmma):
    engine = kiln.build(perceptron("rows", gain=1000), device="cuda", shapes=RANGE, **QUICK)
    assert chains_of(engine.describe()["kernels"])
    x = random(70, 32).astype(np.float16)
    engine.run({"x": x})
    x[69] *= 500
    with pytest.raises(kiln.Error, match="overflows FP16"):
        engine.run({"x": x})


@pytest.mark.gpu
def test_a_cache_repeats_the_choice(wgmma, tmp_path):
    model, inputs = window_then_pointwise([1, 16, 9, 9], 32, 16)
    options = {"precision": "fp16", "timing_cache": tmp_path / "timings"}
    first = check(model, inputs, "cuda", 5e-3, **options)
    assert kiln.build(model, device="cuda", **options).to_bytes() == first.to_bytes()


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (lambda: between_bottlenecks([32, 256, 56, 56], 64), 1),
        (lambda: between_bottlenecks([1, 1024, 14, 14], 256), 0),
        (lambda: narrow_perceptron([32, 3136], 96, 384), 1),
    ],
    ids=["large", "small", "perceptron"],
)
def test_untimed_products_join_only_where_that_is_surely_faster(nvrtc, make, count):
    engine = kiln.build(make()[0], device="cpu", target="sm_90", **QUICK)
    assert count_chains_for_sm_90(engine) == count


def test_a_refit_keeps_the_chain_and_needs_no_compiler(nvrtc, monkeypatch):
    engine = kiln.build(perceptron(100_000), device="cpu", target="sm_90", **QUICK)
    loaded = kiln.load(engine.to_bytes(), device="cpu")
    monkeypatch.setenv("KILN_NVRTC", "/nowhere")
    assert count_chains_for_sm_90(loaded.refit(perceptron(100_000, gain=2))) == 1
