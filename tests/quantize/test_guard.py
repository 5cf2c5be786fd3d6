"""The accuracy guard."""

import re

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph, onnxruntime_outputs, random, relative_error

WIDTH = 256
SAMPLES = [{"x": random(64, WIDTH, seed=seed)} for seed in range(3)]
UNSEEN = {"x": random(64, WIDTH, seed=9)}


def chain(adjust):
    """Six layers that keep their input's size, unless `adjust(weights)` changes that."""
    weights = [random(WIDTH, WIDTH, seed=i) * (2 / WIDTH) ** 0.5 for i in range(6)]
    adjust(weights)
    g = Graph()
    x = g.input("x", ["n", WIDTH])
    for i, matrix in enumerate(weights):
        x = g.Relu(g.MatMul(x, matrix, name=f"fc{i}"))
    return g.model(y=x)


def guarded(model, device, precision, tolerance, **options):
    """The error on new inputs, and the report."""
    shapes = {"x": ((1, WIDTH), (16384, WIDTH), (16384, WIDTH))}
    engine = kiln.build(
        model,
        device=device,
        precision=precision,
        shapes=shapes,
        calibration=iter(SAMPLES),
        tolerance=tolerance,
        optimization_level=0,
        **options,
    )
    error = relative_error(engine.run(UNSEEN)["y"], onnxruntime_outputs(model, UNSEEN)["y"])
    return error, kiln.load(engine.to_bytes(), device=device).describe()["metadata"][
        "kiln.accuracy"
    ]


def raised(report):
    return dict(re.findall(r'raised "(.*)" to (\w+)', report))


def overflow(weights):
    weights[1] *= 300
    weights[2] *= 300
    weights[3] /= 300
    weights[4] /= 300


def outlier(weights):
    weights[2][:, 0] *= 300
    weights[3][0] /= 300


def assert_only_the_overflow_is_wide(report):
    """fc2's results overflow. fc3 must take them in FP32; fc2 may hand over its own FP32 sums."""
    assert (
        {"fc3"} <= {name for name, to in raised(report).items() if to == "fp32"} <= {"fc2", "fc3"}
    )


def test_an_overflow_is_repaired_by_raising_the_layer_and_its_reader(device):
    error, report = guarded(chain(overflow), device, "fp16", 0.01)
    assert error < 0.01
    assert_only_the_overflow_is_wide(report)
    assert "overflows" in report


def test_an_overflow_before_a_norm_is_found_though_no_layer_overflows_alone():
    g = Graph()
    x = g.input("x", ["n", WIDTH])
    for i, size in enumerate((1, 300, 1)):
        weights = random(WIDTH, WIDTH, seed=i) / 16 * size
        y = g.MatMul(g.Relu(g.MatMul(x, weights)), weights.T, name=f"down{i}")
        x = g.LayerNormalization(g.Add(x, y), np.ones(WIDTH, np.float32))
    error, report = guarded(g.model(y=x), "cpu", "fp16", 0.01)
    assert error < 0.01
    assert report.splitlines()[:-1] == ['raised "down1" to fp32: in fp16 it overflows']


def test_the_one_layer_that_int8_spoils_is_raised(device):
    error, report = guarded(chain(outlier), device, "int8", 0.04)
    assert 0.005 < error < 0.05
    assert list(raised(report)) == ["fc3"]


def deep(spoilt):
    """Residual blocks. In those that are `spoilt`, one channel is too large for INT8."""
    g = Graph()
    x = g.input("x", [32, 32])
    for i in range(48):
        up, down = random(32, 48, seed=i) / 6, random(48, 32, seed=i) / 150
        if i in spoilt:
            up[:, 0] *= 3000
            down[0] /= 3000
        x = g.Add(x, g.MatMul(g.Relu(g.MatMul(x, up)), down, name=f"down{i}"))
    return g.model(y=x)


@pytest.mark.parametrize(("spoilt", "tolerance"), [([5, 37], 0.012), (range(48), 0.006)])
def test_a_deep_network_takes_few_trials_and_reports_each(spoilt, tolerance):
    steps = []
    engine = kiln.build(
        deep(spoilt),
        device="cpu",
        precision="int8",
        calibration=[{"x": random(32, 32, seed=seed)} for seed in range(2)],
        tolerance=tolerance,
        optimization_level=0,
        progress=lambda *step: steps.append(step),
    )
    report = engine.describe()["metadata"]["kiln.accuracy"]
    assert set(raised(report)) == {f"down{i}" for i in spoilt}
    done = [done for stage, done, _ in steps if stage == "guarding accuracy"]
    assert done == list(range(len(done)))
    assert len(done) < 65


def test_both_steps_are_taken_where_both_are_needed(device):
    error, report = guarded(chain(overflow), device, "fp16+int8", 0.012)
    assert 0.003 < error < 0.015
    assert_only_the_overflow_is_wide(report)
    assert "fp16" in raised(report).values()


def test_layers_that_only_another_device_would_round_are_guarded():
    """The CPU runs an FP8 plan in floats, but a GPU may open it."""
    error, report = guarded(chain(lambda weights: None), "cpu", "fp8", 0.06)
    assert error < 1e-5
    assert 0 < len(raised(report)) < 6
    assert 0.03 < float(re.search(r'on "y" is ([\d.]+)', report)[1]) <= 0.06


def test_nothing_is_raised_within_the_tolerance():
    _, report = guarded(chain(lambda weights: None), "cpu", "fp16", "1%")
    assert not raised(report)
    assert "within the tolerance of 0.01" in report


def test_failure_says_how_near_it_came():
    with pytest.raises(
        kiln.Error, match=r'cannot meet the tolerance of 1e-05.*"y" is still 0\.0\d'
    ):
        guarded(chain(lambda weights: None), "cpu", "int8", 1e-5, layer_precision={"fc4": "int8"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": 0.01}, "needs sample inputs"),
        ({"tolerance": -1, "calibration": SAMPLES}, "above 0"),
        ({"tolerance": np.nan, "calibration": SAMPLES}, "above 0"),
    ],
)
def test_a_tolerance_that_cannot_be_used_is_refused(options, message):
    with pytest.raises(kiln.Error, match=message):
        kiln.build(chain(lambda weights: None), device="cpu", precision="fp16", **options)
