"""Plans that move between devices, and are refreshed, refitted and saved under duress."""

import logging
import signal
import subprocess

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from graphs import Graph, onnxruntime_outputs, random, relative_error

INPUTS = {"x": random(2, 8, 9, 9)}


def network(seed=0):
    g = Graph()
    x = g.input("x", [2, 8, 9, 9])
    y = g.Relu(g.Conv(x, random(16, 8, 3, 3, seed=seed), random(16, seed=seed), pads=[1] * 4))
    return g.model(y=g.MatMul(g.Flatten(g.GlobalAveragePool(y)), random(16, 300, seed=seed)))


def assert_right(engine):
    expected = onnxruntime_outputs(network(), INPUTS)["y"]
    assert relative_error(engine.run(INPUTS)["y"], expected) < 1e-5


@pytest.fixture
def cpu_plan(tmp_path):
    kiln.build(network(), device="cpu").save(tmp_path / "cpu.plan")
    return tmp_path / "cpu.plan"


def test_targets_are_added_and_kept(cpu_plan, nvrtc):
    kiln.build(cpu_plan, device="cpu", target="sm_90").save(cpu_plan)
    kiln.build(cpu_plan, device="cpu", target="sm_75").save(cpu_plan)
    engine = kiln.load(cpu_plan, device="cpu", no_rebuild=True)
    assert sorted(engine.describe()["targets"]) == ["cpu", "sm_75", "sm_90"]
    assert_right(engine)
    assert kiln.load(cpu_plan, device="cpu", portable_only=True).describe()["targets"] == ["cpu"]


def test_a_target_without_nvrtc_names_the_setting(monkeypatch):
    monkeypatch.setenv("KILN_NVRTC", "/nowhere")
    with pytest.raises(kiln.Error, match=r"sm_86 needs NVRTC.*KILN_NVRTC"):
        kiln.build(network(), device="cpu", target="sm_86")


def test_a_refit_needs_no_compiler_and_equals_a_fresh_build(device, monkeypatch):
    earlier = kiln.load(
        kiln.build(network(1), device=device, optimization_level=0).to_bytes(), device=device
    )
    fresh = kiln.build(network(), device=device, optimization_level=0)
    monkeypatch.setenv("KILN_NVRTC", "/nowhere")
    refitted = earlier.refit(network())
    assert refitted.device == earlier.device
    np.testing.assert_array_equal(refitted.run(INPUTS)["y"], fresh.run(INPUTS)["y"])


def test_a_refit_keeps_shapes_precision_and_targets(nvrtc, monkeypatch):
    def product(seed):
        g = Graph()
        return g.model(y=g.MatMul(g.input("x", ["n", 32]), random(32, 32, seed=seed)))

    options = {"precision": "fp16", "shapes": {"x": ([1, 32], [4, 32], [8, 32])}, "target": "sm_80"}
    earlier = kiln.load(kiln.build(product(1), device="cpu", **options).to_bytes(), device="cpu")
    fresh = kiln.build(product(2), device="cpu", **options)
    monkeypatch.setenv("KILN_NVRTC", "/nowhere")
    assert earlier.refit(product(2)).to_bytes() == fresh.to_bytes()


def test_a_refit_refuses_another_network():
    g = Graph()
    other = g.model(y=g.Relu(g.input("x", [2, 8, 9, 9])))
    with pytest.raises(kiln.Error, match=r"differs .* by more than its weights"):
        kiln.build(network(), device="cpu").refit(other)


@pytest.mark.parametrize("killed", [False, True])
def test_an_interrupted_save_leaves_the_old_plan(build_dir, cpu_plan, tmp_path, killed):
    resource = pytest.importorskip("resource")

    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if killed else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    onnx.save(network(1), tmp_path / "new.onnx")
    old = cpu_plan.read_bytes()
    command = [build_dir / "kiln", "build", tmp_path / "new.onnx", "-o", cpu_plan, "--device=cpu"]
    result = subprocess.run(
        command, preexec_fn=limit_file_size, capture_output=True, text=True, check=False
    )
    assert result.returncode == (-signal.SIGXFSZ if killed else 1), result.stderr
    assert killed or "cannot write" in result.stderr
    assert cpu_plan.read_bytes() == old
    assert killed or len(list(tmp_path.iterdir())) == 2


@pytest.mark.gpu
def test_a_gpu_plan_runs_on_the_cpu_and_without_nvrtc(monkeypatch):
    plan = kiln.build(network(), device="cuda").to_bytes()
    monkeypatch.setenv("KILN_NVRTC", "/nowhere")
    assert_right(kiln.load(plan, device="cuda", no_rebuild=True))
    assert_right(kiln.load(plan, device="cpu"))


@pytest.mark.gpu
def test_a_plan_for_an_absent_card_runs_on_it(cpu_plan, monkeypatch):
    target = kiln.build(cpu_plan, device="cuda", optimization_level=0).describe()["target"]
    plan = kiln.build(network(), device="cpu", target=target).to_bytes()
    monkeypatch.setenv("KILN_NVRTC", "/nowhere")
    assert_right(kiln.load(plan, device="cuda", no_rebuild=True))


@pytest.mark.gpu
def test_a_cpu_plan_is_rebuilt_once(cpu_plan, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.WARNING)
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    with pytest.raises(kiln.Error, match="without rebuilding"):
        kiln.load(cpu_plan, device="cuda", no_rebuild=True)
    with monkeypatch.context() as patch:
        patch.setenv("KILN_NVRTC", "/nowhere")
        with pytest.raises(kiln.Error, match=r"must be rebuilt.*NVRTC"):
            kiln.load(cpu_plan)

    def rebuilds():
        caplog.clear()
        assert_right(kiln.load(cpu_plan, device="cuda"))
        return "rebuilding" in caplog.text

    assert [rebuilds(), rebuilds()] == [True, False]
    (cached,) = (tmp_path / "cache/plans").iterdir()
    cached.write_bytes(cached.read_bytes()[:-99])
    assert [rebuilds(), rebuilds()] == [True, False]
