"""Timing, the timing cache, and choices that depend on the shape."""

import logging
import subprocess

import onnx
import pytest

import gpu_driver
import tensorkiln as kiln
from graphs import Graph, check, random
from plans import plan_file


def network(batch=8, width=64):
    g = Graph()
    y = g.input("x", [batch, width])
    for seed in range(3):
        y = g.Relu(g.MatMul(y, random(width, width, seed=seed) / 8))
    return g.model(y=g.Softmax(y))


@pytest.fixture
def build(device, tmp_path, caplog):
    """Returns the plan, and the log's lines about candidates that were timed."""

    def run(model=None, **options):
        caplog.clear()
        settings = {"timing_cache": tmp_path / "timings", "optimization_level": 5, **options}
        with caplog.at_level(logging.DEBUG, "tensorkiln"):
            plan = kiln.build(model or network(), device=device, **settings).to_bytes()
        return plan, [line for line in caplog.messages if ", timed " in line]

    return run


def test_equal_layers_are_timed_once_and_a_cache_repeats_the_plan(build):
    first, timed = build()
    assert sum(line.startswith("matmul") and line.endswith("chosen") for line in timed) in (1, 2)
    assert build() == (first, [])


@pytest.mark.gpu
def test_early_layers_are_timed_while_later_ones_compile(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    g, widths = Graph(), [16, 24, 32, 40, 48]
    y = g.input("x", [40, 8])
    for before, width in zip([8, *widths], widths, strict=False):
        y = g.Relu(g.MatMul(y, random(before, width) / 4))
    with caplog.at_level(logging.DEBUG, "tensorkiln"):
        check(g.model(y=y), {"x": random(40, 8)}, device="cuda", optimization_level=1, threads=1)
    steps = [line for line in caplog.messages if line.endswith("chosen") or "compiled " in line]
    assert steps[0].endswith("chosen")
    assert [line.endswith("chosen") for line in steps].count(False) == 1
    assert len(steps) == 1 + len(widths)


@pytest.mark.gpu
def test_a_layer_too_large_for_l2_is_timed_on_copies_of_its_weights(caplog):
    g = Graph()
    x, weights = random(2, 4096).astype("float16"), random(4096, 16384, seed=1) / 64
    model = g.model(y=g.MatMul(g.input("x", [2, 4096], x.dtype), weights.astype(x.dtype)))
    with caplog.at_level(logging.DEBUG, "tensorkiln"):
        engine = kiln.build(model, device="cuda", timing_cache="none")
    assert sum(", timed " in line for line in caplog.messages) > 1
    assert abs(engine.run({"x": x})["y"] - x @ weights).max() < 0.01


@pytest.mark.gpu
def test_a_preference_for_shared_memory_outlasts_the_cache_the_plan_and_a_refit(tmp_path):
    """On the double all takes as long, so nothing unseats the preference."""
    count = gpu_driver.double().double_count
    model, options = network(width=16), {"device": "cuda", "timing_cache": tmp_path / "timings"}
    built, again = kiln.build(model, **options), kiln.build(model, **options)
    loaded = kiln.load(built.to_bytes(), device="cuda")
    for engine in built, again, loaded, loaded.refit(model):
        before = count(b"with the most shared memory")
        engine.run({"x": random(8, 16)})
        assert count(b"with the most shared memory") - before == len(engine.describe()["kernels"])


def test_level_zero_times_nothing(build):
    assert build(optimization_level=0)[1] == []


def test_a_cache_with_windows_line_ends_still_serves(build, tmp_path):
    first, _ = build()
    cache = tmp_path / "timings"
    cache.write_bytes(cache.read_bytes().replace(b"\n", b"\r\n"))
    assert build() == (first, [])


@pytest.mark.parametrize(
    "damage",
    [lambda text: text[:-5], lambda text: text + b"\0\xff", lambda text: text.replace(b"0", b"1")],
)
def test_a_damaged_cache_is_replaced(build, tmp_path, caplog, damage):
    build()
    cache = tmp_path / "timings"
    cache.write_bytes(damage(cache.read_bytes()))
    repaired, _ = build()
    assert "is damaged" in caplog.text
    assert build() == (repaired, [])
    assert "is damaged" not in caplog.text


def test_a_cache_cannot_name_a_tactic_of_its_own(build, tmp_path):
    build()
    header, *lines = (tmp_path / "timings").read_bytes().splitlines()
    lines = [line[16:] + b" */ MARK" for line in lines]
    lines = [b"%016x" % plan_file.hash_of(line) + line for line in lines]
    (tmp_path / "timings").write_bytes(b"\n".join([header, *lines]))
    plan, timed = build()
    assert timed and b"MARK" not in plan


def test_a_cache_that_cannot_be_written_costs_only_a_warning(build, tmp_path, caplog):
    assert build(timing_cache=tmp_path / "absent" / "timings")[1]
    assert "cannot write the timing cache" in caplog.text


def test_processes_share_a_cache(build_dir, tmp_path):
    def start(width):
        onnx.save(network(width=width), tmp_path / f"{width}.onnx")
        flags = ["--device", "cpu", "--optimization-level", "5", "--timing-cache", "timings"]
        command = [build_dir / "kiln", "build", f"{width}.onnx", "-o", f"{width}.plan", *flags]
        return subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True)

    for _ in range(2):
        for process in [start(width) for width in (32, 48, 64, 80)]:
            assert "warning" not in process.communicate(timeout=120)[1]
            assert process.returncode == 0


def test_a_range_is_right_on_both_sides_of_every_threshold(device):
    model, shapes = network("n"), {"x": ((1, 64), (16, 64), (1024, 64))}
    engine = check(model, {"x": random(16, 64)}, device, shapes=shapes, timing_cache="none")
    loaded = kiln.load(engine.to_bytes(), device=device)
    assert loaded.describe()["kernels"] == engine.describe()["kernels"]
    whole = engine.run({"x": random(1024, 64)})["y"]
    for rows in (1, 2, 3, 7, 8, 9, 45, 46, 128, 362, 363):
        assert loaded.run({"x": random(1024, 64)[:rows]})["y"] == pytest.approx(
            whole[:rows], abs=1e-5
        )


@pytest.mark.gpu
def test_branches_in_lanes_give_the_same_bits_on_every_run():
    g = Graph()
    x = g.Relu(g.Conv(g.input("x", [1, 32, 20, 20]), random(32, 32, 1, 1) / 6))
    heads = []
    for head in range(4):
        y = x
        for depth in range(4):
            y = g.Relu(g.Conv(y, random(32, 32, 3, 3, seed=4 * head + depth) / 12, pads=[1] * 4))
        heads.append(y)
    model = g.model(y=g.Conv(g.Concat(*heads, axis=1), random(8, 128, 1, 1)))
    inputs = {"x": random(1, 32, 20, 20)}
    engine = check(model, inputs, "cuda", error=5e-3, precision="fp16")
    assert len({engine.run(inputs)["y"].tobytes() for _ in range(50)}) == 1


def decoder(upsamplings):
    g = Graph()
    y = g.input("x", ["n", 8, "h", "w"])
    for seed in range(upsamplings):
        y = g.Resize(y, None, [1.0, 1.0, 4.0, 4.0], mode="nearest")
        y = g.Conv(y, random(8, 8, 1, 1, seed=seed))
    return g.model(y=y)


@pytest.mark.parametrize(("upsamplings", "is_lowered"), [(1, False), (3, True)])
def test_a_guessed_size_is_lowered_where_it_would_be_costly(build, caplog, upsamplings, is_lowered):
    build(decoder(upsamplings), optimization_level=0)
    assert ("tuning for n = 1, h = " in caplog.text) == is_lowered
    assert ("[1,8,896,896]" in caplog.text) != is_lowered


def test_a_given_size_is_never_lowered(build, caplog):
    shapes = {"x": ((1, 8, 1, 1), (1, 8, 64, 64), (1, 8, 64, 64))}
    build(decoder(3), optimization_level=0, shapes=shapes)
    assert "[1,8,4096,4096]" in caplog.text


@pytest.mark.parametrize("target", ["sm_103", "sm_110", "sm_121"])
def test_every_blackwell_is_a_target(nvrtc, target):
    g = Graph()
    engine = kiln.build(g.model(y=g.Neg(g.input("x", [4]))), device="cpu", target=target)
    assert target in engine.describe()["targets"]
