"""Channels that are far larger than the rest, as in trained transformers."""

import numpy as np

import tensorkiln as kiln
from graphs import Graph, onnxruntime_outputs, random, relative_error

WIDTH = 256
SAMPLES = [{"x": random(4, 64, WIDTH, seed=seed)} for seed in range(2)]
UNSEEN = {"x": random(4, 64, WIDTH, seed=9)}


def block():
    """Two layers after a norm with two huge channels. The norm's result is also a residual."""
    gamma, up = np.ones(WIDTH, np.float32), random(WIDTH, WIDTH) / 16
    gamma[[3, 200]] = 100
    up[[3, 200]] /= 100
    g = Graph(20)
    x = g.LayerNormalization(g.input("x", ["n", 64, WIDTH]), gamma)
    hidden = g.Gelu(g.MatMul(g.Transpose(x, perm=[1, 0, 2]), up, name="up"))
    return g.model(y=g.MatMul(hidden, random(WIDTH, WIDTH, seed=1) / 16, name="down"), skip=x)


MODEL = block()


def build(device="cpu", **options):
    return kiln.build(MODEL, device=device, precision="int8", optimization_level=0, **options)


def error(engine):
    return relative_error(engine.run(UNSEEN)["y"], onnxruntime_outputs(MODEL, UNSEEN)["y"])


def test_large_channels_leave_the_others_their_steps(device):
    shapes = {"x": ((1, 64, WIDTH), (1024, 64, WIDTH), (1024, 64, WIDTH))}
    engine = build(device, calibration=SAMPLES, shapes=shapes, layer_precision={"up": "int8"})
    rows = engine.profile(UNSEEN)
    assert sum("int8" in row.precision and "matmul" in row.operations for row in rows) == 2
    assert next(row.operations for row in rows if "norm" in row.operations).endswith("quantize")
    assert error(engine) < 0.07


def test_a_cache_keeps_them_and_works_without_them(tmp_path):
    path = tmp_path / "ranges.cache"
    engine = build(calibration=SAMPLES, calibration_cache=path)
    assert 0.01 < error(engine) < 0.07
    expected = engine.run(UNSEEN)["y"]
    np.testing.assert_array_equal(build(calibration_cache=path).run(UNSEEN)["y"], expected)
    lines = path.read_text().splitlines()
    assert any("(channel 200): " in line for line in lines)
    path.write_text("\n".join(line for line in lines if "channel" not in line))
    assert 0.3 < error(build(calibration_cache=path)) < 1


def test_a_few_rows_are_not_taken_for_a_pattern(tmp_path):
    build(calibration=SAMPLES[:1], calibration_cache=tmp_path / "ranges.cache")
    assert "channel" not in (tmp_path / "ranges.cache").read_text()
