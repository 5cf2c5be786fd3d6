"""Random operators follow their distributions, and draw anew unless a seed says otherwise."""

import numpy as np
import onnx.parser
import pytest

import tensorkiln as kiln
from graphs import Graph, random

COUNT = 40000  # without a seed, each tolerance below is six standard errors
INPUTS = {"x": np.full(COUNT, 0.25, np.float32), "logits": np.log([[1, 3, 6]], dtype=np.float32)}


def model():
    g = Graph()
    x = g.input("x", ["n"])
    return g.model(
        normal=g.RandomNormalLike(x, mean=3.0, scale=2.0),
        other=g.RandomNormalLike(x, mean=3.0, scale=2.0),
        fixed=g.RandomNormal(shape=[200, 200]),
        uniform=g.RandomUniformLike(x, low=-1.0, high=3.0),
        unit=g.RandomUniform(shape=[COUNT]),
        coin=g.Bernoulli(x),
        choice=g.Multinomial(g.input("logits", [1, 3]), sample_size=COUNT),
    )


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("seed", [1, None])
def test_they_follow_their_distributions(device, precision, seed):
    y = kiln.build(model(), device=device, precision=precision, random_seed=seed).run(INPUTS)
    moments = {
        "normal": (3, 2),
        "fixed": (0, 1),
        "uniform": (1, 4 / 12**0.5),
        "unit": (0.5, 1 / 12**0.5),
        "coin": (0.25, 3**0.5 / 4),
    }
    for name, (mean, deviation) in moments.items():
        np.testing.assert_allclose(
            [y[name].mean(), y[name].std()], [mean, deviation], atol=deviation / 30, err_msg=name
        )
    np.testing.assert_allclose(np.mean(y["fixed"] ** 4), 3, atol=0.3)
    np.testing.assert_allclose(np.bincount(y["choice"][0]) / COUNT, [0.1, 0.3, 0.6], atol=0.015)
    series = [y["normal"], np.roll(y["normal"], 1), y["other"], y["uniform"], y["coin"]]
    np.testing.assert_allclose(np.corrcoef(series), np.eye(5), atol=0.03)


def test_the_seed_alone_decides_the_noise():
    first, same, other = (
        kiln.build(model(), device="cpu", random_seed=seed).run(INPUTS)["normal"]
        for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, same)
    assert abs(np.corrcoef(first, other)[0, 1]) < 0.02


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {text}')


def assert_independent(draws):
    draws = np.reshape(draws, (-1, np.shape(draws)[-1]))
    limit = 6 / draws.shape[1] ** 0.5
    np.testing.assert_allclose(np.corrcoef(draws), np.eye(len(draws)), atol=limit)


def test_each_run_and_each_engine_draws_anew(device):
    first = kiln.build(model(), device=device)
    second = kiln.load(first.to_bytes(), device=device)
    runs = [engine.run(INPUTS) for engine in (first, first, first, first, second)]
    assert_independent([y[name].ravel() for y in runs for name in ("normal", "fixed", "coin")])


def test_a_nodes_own_seed_gives_every_engine_one_series():
    def series(seed):
        text = f"() => (float[4000] y) {{ y = RandomNormal<shape = [4000], seed = {seed}>() }}"
        engine = kiln.build(parse(text), device="cpu")
        return [engine.run({})["y"] for _ in range(2)]

    np.testing.assert_array_equal(series(1.0), series(1.0))
    assert_independent(series(1.0) + series(2.0))


NESTED = """(int64 n, bool go) => (float[n, n, 2000] y) {
    y = Loop(n, )<body = outer(int64 i, bool c) => (bool d, float[n, 2000] rows) {
        d = Identity(c)
        rows = Loop(n, )<body = inner(int64 j, bool e) => (bool f, float[2000] row) {
            f = Identity(e)
            row = If(go)<
                then_branch = a() => (float[2000] r) { r = RandomNormal<shape = [2000]>() },
                else_branch = b() => (float[2000] s) { s = RandomUniform<shape = [2000]>() }>
        }> }> }"""


@pytest.mark.parametrize("seed", [7, None])
def test_each_turn_of_a_loop_draws_anew(device, seed):
    engine = kiln.build(parse(NESTED), device=device, random_seed=seed)
    first, second, uniform = (engine.run({"n": 3, "go": go})["y"] for go in (True, True, False))
    assert first.min() < 0 < uniform.min()
    assert_independent([first, uniform] if seed else [first, second, uniform])
    assert not seed or np.array_equal(first, second)


def test_dropout_drops_only_in_training(device):
    text = """(float[n] x, float p, bool on) => (float[n] y, bool[n] kept) {
        y, kept = Dropout(x, p, on) }"""
    engine, x = kiln.build(parse(text), device=device), random(COUNT)
    for ratio, is_training in [(0.25, True), (0.25, False), (0.0, True)]:
        y = engine.run({"x": x, "p": ratio, "on": is_training})
        share = 1 - ratio * is_training
        assert abs(y["kept"].mean() - share) <= 0.06 * (1 - share)
        np.testing.assert_allclose(y["y"], x * y["kept"] / share, rtol=1e-6)


def noisy_product():
    g = Graph()
    x = g.input("x", [64, 64])
    return g.model(y=g.MatMul(g.Add(x, g.RandomNormalLike(x)), random(64, 64)))


def test_a_check_compares_the_same_noise(device, command, tmp_path):
    onnx.save(noisy_product(), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", random(64, 64))
    command("check", "model.onnx", "--device", device, "--input", "x=x.npy", cwd=tmp_path)


def test_the_guard_compares_the_same_noise():
    samples = [{"x": random(64, 64, seed=seed)} for seed in range(4)]
    options = {"precision": "int8", "calibration": samples, "tolerance": 0.1}
    engine = kiln.build(noisy_product(), device="cpu", **options)
    assert "int8" in {kernel["precision"] for kernel in engine.describe()["kernels"]}
    first, second = (engine.run(samples[0])["y"] for _ in range(2))
    assert not np.array_equal(first, second)
