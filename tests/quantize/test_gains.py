"""Channels between convolutions that are far smaller than the rest."""

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph, onnxruntime_outputs, random, relative_error

WIDTH = 32
SHAPE = (2, WIDTH, 8, 8)
SAMPLES = [{"x": random(*SHAPE, seed=seed)} for seed in range(16)]
UNSEEN = {"x": random(*SHAPE, seed=99)}
SIZES = np.where(np.arange(WIDTH) % 2, 1 / 64, 1).astype(np.float32)[:, None, None]


def layer(g, x, takes=1, makes=1):
    weights = (
        random(WIDTH, WIDTH, 1, 1, seed=len(g.nodes)) / 6 / takes * np.reshape(makes, (-1, 1, 1, 1))
    )
    return g.Conv(
        x, weights.astype(np.float32), (random(WIDTH) / 4 * np.ravel(makes)).astype(np.float32)
    )


def network(spy=None):
    """A residual block and a pool, with small channels throughout. `spy` also reads them."""
    g = Graph()
    trunk = g.Relu(layer(g, g.input("x", SHAPE), makes=SIZES))
    inner = g.Relu(layer(g, trunk, SIZES, SIZES[::-1]))
    x = g.Relu(g.Add(layer(g, inner, SIZES[::-1], SIZES), trunk))
    y = layer(g, g.MaxPool(x, kernel_shape=[2, 2]), SIZES)
    return g.model(y=y, **({"spied": spy(g, trunk)} if spy else {}))


def build(model, device="cpu", precision="int8", **options):
    pins = {"Conv*": "int8"}
    return kiln.build(
        model,
        device=device,
        precision=precision,
        layer_precision=pins,
        optimization_level=0,
        **options,
    )


def errors(engine, model):
    actual, expected = engine.run(UNSEEN), onnxruntime_outputs(model, UNSEEN)
    return {name: relative_error(actual[name], expected[name]) for name in expected}


@pytest.mark.parametrize("precision", ["fp32+int8", "fp16+int8"])
def test_small_channels_get_more_steps_at_no_cost(device, precision, tmp_path):
    model, path = network(), tmp_path / "cache"
    gained = build(model, device, precision, calibration=SAMPLES, calibration_cache=path)
    lines = path.read_text().splitlines()
    path.write_text("\n".join(line for line in lines if "channel" not in line))
    plain = build(model, device, precision, calibration_cache=path)
    assert errors(gained, model)["y"] < errors(plain, model)["y"] / 4
    kernels = [[row.operations for row in engine.profile(UNSEEN)] for engine in (gained, plain)]
    assert kernels[0] == kernels[1]


def branch(g, x):
    sides = Graph(), Graph()
    bodies = [
        side.model(z=side.node(operator, x)).graph
        for side, operator in zip(sides, ("Relu", "Neg"), strict=True)
    ]
    return g.If(
        g.Greater(g.ReduceMax("x", keepdims=0), 0.0), then_branch=bodies[0], else_branch=bodies[1]
    )


@pytest.mark.parametrize(
    "spy",
    [
        lambda g, x: x,
        lambda g, x: g.Tanh(x),
        lambda g, x: g.Mul(x, x),
        lambda g, x: g.Add(x, "x"),
        lambda g, x: g.Conv(x, random(WIDTH, 1, 3, 3), group=WIDTH),
        branch,
    ],
    ids=["output", "tanh", "square", "input", "depthwise", "branch"],
)
def test_a_reader_that_could_tell_sees_the_true_values(spy):
    model = network(spy)
    actual = build(model, calibration=SAMPLES).run(UNSEEN)["spied"]
    expected = onnxruntime_outputs(model, UNSEEN)["spied"]
    assert relative_error(actual, expected) < 0.03
    assert relative_error(actual[:, 1::2], expected[:, 1::2]) < 0.5


def test_a_channel_that_the_samples_never_woke_keeps_the_whole_range():
    g = Graph()
    copy = np.eye(WIDTH, dtype=np.float32)[..., None, None]
    model = g.model(y=layer(g, g.Relu(g.Conv(g.input("x", SHAPE), copy))))
    asleep = [sample["x"] * (SIZES == 1) for sample in SAMPLES]
    assert errors(build(model, calibration=asleep), model)["y"] < 0.03


def test_check_does_not_compare_a_tensor_with_gains():
    pins = {"Conv*": "int8", "Conv2": "fp32"}
    report = kiln.check(
        network(), UNSEEN, device="cpu", calibration=SAMPLES, layer_precision=pins, max_error=0.5
    )
    assert not report.fault
    assert max(row.error for row in report.tensors) < 0.5
