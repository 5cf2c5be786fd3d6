"""Wide recurrent layers on tensor cores."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tactics import verify

import tensorkiln as kiln
from graphs import Graph, random, relative_error

pytestmark = pytest.mark.gpu

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(cell, hidden, batch, steps=4, computed=False, **attributes):
    """Rows of uneven lengths, from a given state. `computed` makes the weights an input."""
    g, rows = Graph(), GATES[cell] * hidden
    inputs = {"x": random(steps, batch, 9), "h": random(1, batch, hidden) / 2}
    r = random(1, rows, hidden) / hidden**0.5
    if computed:
        inputs["r"], r = r, "r"
    lengths = (steps - np.arange(batch) % steps).astype(np.int32)
    operands = ["x", random(1, rows, 9) / 3, r, random(1, 2 * rows) / 2, lengths, "h"]
    if cell == "LSTM":
        inputs["c"] = random(1, batch, hidden, seed=1)
        operands += ["c", random(1, 3 * hidden) / 2]
    for name, value in inputs.items():
        g.input(name, value.shape)
    count = 2 + (cell == "LSTM")
    results = g.node(cell, *operands, hidden_size=hidden, outputs=count, **attributes)
    return g.model(**dict(zip(["y", "last_h", "last_c"], results, strict=False))), inputs


LAYERS = {
    "odd_width": lambda: layer("LSTM", 250, 5),
    "many_rows": lambda: layer("LSTM", 136, 35),
    "beyond_the_chip": lambda: layer("LSTM", 1024, 2, steps=3),
    "reset_first": lambda: layer("GRU", 200, 9),
    "reset_last": lambda: layer("GRU", 512, 1, linear_before_reset=1),
    "computed_weights": lambda: layer("RNN", 333, 3, computed=True),
}


def uses_tensor_cores(tactics):
    return any(tactic.startswith("recurrent mma") for tactic in tactics)


@pytest.mark.parametrize("name", LAYERS)
def test_the_best_tactics(name):
    assert uses_tensor_cores(verify(*LAYERS[name](), "cuda", "fp16", optimization_level=2))


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_every_tactic(name):
    assert uses_tensor_cores(verify(*LAYERS[name](), "cuda", "fp16"))


@pytest.mark.parametrize(("precision", "features"), [("fp16", "sm_75"), ("bf16", "sm_80")])
@pytest.mark.parametrize("name", ["odd_width", "reset_first"])
def test_without_clusters(name, precision, features):
    options = {"max_features": features, "optimization_level": 1}
    assert uses_tensor_cores(verify(*LAYERS[name](), "cuda", precision, **options))


def spread_engine(model, **options):
    engine = kiln.build(model, device="cuda", precision="fp16", optimization_level=0, **options)
    assert any(kernel["tactic"].endswith("spread") for kernel in engine.describe()["kernels"])
    return engine


@pytest.mark.parametrize("features", ["sm_75", "sm_90"])
@pytest.mark.parametrize(("cell", "hidden", "batch"), [("LSTM", 1024, 70), ("GRU", 1210, 3)])
def test_weights_spread_over_the_card(cell, hidden, batch, features, tmp_path):
    """The first has more rows than are resident at once. The second exchanges twice in a step."""
    model, inputs = layer(cell, hidden, batch, steps=9)
    engine = spread_engine(model, max_features=features)
    actual, expected = engine.run(inputs), kiln.build(model, device="cpu").run(inputs)
    assert all(relative_error(actual[name], expected[name]) < 2e-3 for name in expected)
    engine.save(tmp_path / "model.plan")
    loaded = kiln.load(tmp_path / "model.plan", device="cuda", no_rebuild=True)
    np.testing.assert_array_equal(loaded.run(inputs)["y"], actual["y"])


def test_layers_that_each_want_the_whole_card_run_on_several_streams():
    model, inputs = layer("LSTM", 1024, 32, steps=20)
    engine = spread_engine(model)
    alone = engine.run(inputs)["y"]
    with ThreadPoolExecutor(4) as pool:
        for outputs in pool.map(engine.run, [inputs] * 24):
            np.testing.assert_array_equal(outputs["y"], alone)


def test_rounding_does_not_build_up_over_the_steps():
    """The CPU has the same rounded weights, and computes all in FP32."""
    model, inputs = layer("LSTM", 144, 1, steps=300)
    options = {"precision": "fp16", "optimization_level": 0}
    actual, expected = (kiln.build(model, device=d, **options).run(inputs) for d in ("cuda", "cpu"))
    assert all(relative_error(actual[name], expected[name]) < 1e-3 for name in expected)


@pytest.mark.parametrize(
    ("hidden", "steps", "expected"), [(128, 4, "float32"), (144, 1, "float32"), (144, 4, "float16")]
)
def test_narrow_layers_and_single_steps_stay_in_fp32(hidden, steps, expected):
    model, _ = layer("LSTM", hidden, 1, steps)
    engine = kiln.build(model, device="cuda", precision="fp16", optimization_level=0)
    kernels = [k for k in engine.describe()["kernels"] if "recurrent" in k["operations"]]
    assert [kernel["precision"] for kernel in kernels] == [expected]
