"""Attention over a paged cache, on both back ends, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from paged_cases import Layer
from tactics import build_verified

import tensorkiln as kiln

BF16 = ml_dtypes.bfloat16
ERRORS = {np.float64: 1e-9, np.float32: 1e-5, np.float16: 2e-3, BF16: 1.2e-2}

LAYERS = {
    "grouped": Layer(rotates=True),
    "contiguous": Layer(9, 3, slots=None),
    "bf16 128": Layer(8, 8, 128, 128, BF16),
    "window and cap": Layer(8, 4, 256, window=100, cap=5.0, scale=0.1),
    "80 in small pages": Layer(14, 7, 80, 16, window=37),
    "96 in odd pages": Layer(7, 7, 96, 5, scale=-0.2),
    "one key head": Layer(71, 1, 32),
    "40": Layer(8, 8, 40),
    "fp8": Layer(size=128, fp8=True, rotates=True),
    "fp8 bf16 48": Layer(8, 4, 48, dtype=BF16, fp8=True, window=130),
}
PLAIN_LAYERS = {
    "fp32": Layer(4, 2, dtype=np.float32, rotates=True),
    "fp32 fp8": Layer(2, 1, 20, None, np.float32, fp8=True, window=50, cap=3.0),
    "fp16 7": Layer(2, 2, 7, 3),
    "fp64": Layer(2, 1, 6, dtype=np.float64),
}


def steps(layer):
    """Sequences of (past, new) tokens and a count of padding tokens, for each way of running."""
    prompt = 4300 // layer.heads  # enough for the prefill kernel
    return {
        "one": ([(700, 1)], 0),
        "decode": ([(0, 1), (63, 1), (9, 0), (64, 1), (127, 1), (0, 0), (128, 1), (335, 1)], 2),
        "prompt among the idle": ([(0, 0)] * 10 + [(60, 21)] + [(0, 0)] * 10, 0),
        "drafts": ([(250, 7), (0, 16), (61, 5)], 1),
        "short prompt": ([(0, 110)], 0),  # its first keys leave the window within the step
        "mixed": ([(200, 1), (0, prompt // 2), (5, 0), (190, prompt // 2), (127, 2), (3, 18)], 3),
    }


def compare(layer, engine, sequences, padding=0):
    inputs, wanted = layer.case(sequences, padding)
    outputs = engine.run(inputs)
    for name in ("new_keys", "new_values"):
        np.testing.assert_array_equal(*(x[name].astype(np.float64) for x in (outputs, wanted)))
    errors = np.linalg.norm(outputs["y"].astype(np.float64) - wanted["y"], axis=2)
    np.testing.assert_array_less(
        errors, ERRORS[layer.dtype] * np.linalg.norm(wanted["y"], axis=2) + 1e-30
    )


def build(layer, device, tactic="paged", inputs=None, **options):
    engine = kiln.build(layer.model(inputs), device=device, optimization_level=0, **options)
    kernels = [k for k in engine.describe()["kernels"] if "paged_attention" in k["operations"]]
    assert [k["tactic"] for k in kernels] == [tactic]
    return engine


@pytest.mark.parametrize("name", LAYERS)
def test_every_kind_of_step(name, device):
    layer = LAYERS[name]
    engine = build(layer, device)
    for step in steps(layer).values():
        compare(layer, engine, *step)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "features"),
    [
        ("grouped", "sm_80"),
        ("96 in odd pages", "sm_80"),
        ("window and cap", "sm_75"),
        ("fp8", "sm_75"),
    ],
)
def test_with_older_instructions(name, features):
    layer = LAYERS[name]
    engine = build(layer, "cuda", max_features=features)
    for step in steps(layer).values():
        compare(layer, engine, *step)


@pytest.mark.parametrize("name", PLAIN_LAYERS)
def test_what_tensor_cores_do_not_take(name, device):
    layer = PLAIN_LAYERS[name]
    on_cpu = "reference" if layer.dtype == np.float64 else "paged"
    engine = build(layer, device, on_cpu if device == "cpu" else "plain")
    for step in ("one", "decode", "drafts"):
        compare(layer, engine, *steps(layer)[step])


@pytest.mark.parametrize("sequences", [40, 80, 150])
def test_many_sequences_of_fixed_shape(sequences, device):
    layer = Layer(size=32)
    step = [(i * 37 % 90 + 600 * (i == 5), 1) for i in range(sequences)]
    compare(layer, build(layer, device, inputs=layer.case(step)[0]), step)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layer",
    [Layer(32, 8, 128, rotates=True), Layer(16, 8), Layer(8, 8, 256, fp8=True)],
    ids=["128", "64", "fp8 256"],
)
def test_one_long_sequence(layer):
    step = [(12400, 1)]
    compare(layer, build(layer, "cuda", inputs=layer.case(step)[0]), step)


def test_an_answer_does_not_depend_on_its_neighbours(device):
    layer = Layer()
    engine = build(layer, device)
    inputs, _ = layer.case([(600, 1), (900, 1), (30, 1)])
    first = engine.run(inputs)["y"][0].copy()
    inputs["starts"][1:] = 1
    np.testing.assert_array_equal(engine.run(inputs)["y"][0], first)


@pytest.mark.parametrize("step", ["decode", "mixed"])
def test_tables_of_nonsense_stay_inside_the_tensors(step, device):
    layer = Layer(size=32)
    engine = build(layer, device)
    inputs, _ = layer.case(*steps(layer)[step])
    rng = np.random.default_rng(0)
    for most in (600, 2**31):
        tables = ("starts", "lengths", "table")
        engine.run(
            inputs | {k: rng.integers(-most, most, inputs[k].shape, np.int32) for k in tables}
        )
    compare(layer, engine, *steps(layer)[step])


def test_every_tactic(device):
    layer = Layer(rotates=True)
    _, tactics = build_verified(layer.model(layer.case([(70, 3), (9, 1)])[0]), device=device)
    assert {"paged", "plain"} <= tactics["verified"]
