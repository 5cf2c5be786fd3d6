"""Against the driver's double, which refuses whatever the version that it reports lacks."""

import json
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from graphs import Graph, onnxruntime_outputs, random, relative_error
from plans import plan_file

DOUBLE = Path(__file__).parents[1] / "cuda_double/run"
X = random(64, 64)


def product():
    g = Graph()
    return g.model(y=g.Softmax(g.MatMul(g.input("x", [64, 64]), random(64, 64) / 8)))


@pytest.fixture
def kiln_with(build_dir, tmp_path, monkeypatch):
    if not (build_dir / "cuda_double/libcuda.so.1").exists():
        pytest.skip("needs the CUDA double: build the target cuda_double")
    monkeypatch.chdir(tmp_path)
    onnx.save(product(), "model.onnx")
    np.save("x.npy", X)

    def run(driver, arguments, status=0, sm=90):
        settings = [f"KILN_DOUBLE_DRIVER={driver}", f"KILN_DOUBLE_SM={sm}", "KILN_CACHE_DIR=cache"]
        command = [DOUBLE, "env", *settings, build_dir / "kiln", *arguments.split()]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
        assert result.returncode == status, result.stderr
        return result

    return run


BUILD = "build model.onnx -o model.plan --device cuda --precision fp16 --optimization-level 0"
RUN = "run model.plan --device cuda --optimization-level 0 --input x=x.npy --output-dir out"


def assert_right():
    assert (
        relative_error(np.load("out/y.npy"), onnxruntime_outputs(product(), {"x": X})["y"]) < 5e-3
    )


@pytest.mark.parametrize("driver", [11080, 12020])
def test_an_old_driver_builds_and_runs(kiln_with, driver):
    kiln_with(driver, BUILD)
    kiln_with(driver, RUN)
    assert_right()
    kernels = json.loads(kiln_with(driver, "inspect model.plan --json").stdout)["kernels"]
    assert driver >= 12000 or not any("wgmma" in kernel["tactic"] for kernel in kernels)


def test_code_that_is_too_new_for_the_driver_is_rebuilt_once(kiln_with):
    kiln_with(13000, BUILD)
    assert "for CUDA 13, and the driver for CUDA 12" in kiln_with(12020, RUN).stderr
    assert "rebuilding" not in kiln_with(12020, RUN).stderr
    assert_right()


def test_code_with_large_clusters_is_rebuilt_for_a_smaller_card(kiln_with, monkeypatch):
    g, x = Graph(), random(3, 1, 8)
    w, r = random(1, 2048, 8), random(1, 2048, 512) / 23
    model = g.model(y=g.LSTM(g.input("x", x.shape), w, r, hidden_size=512))
    onnx.save(model, "model.onnx")
    np.save("x.npy", x)
    kiln_with(13000, BUILD)
    assert "cluster=16" in kiln_with(13000, "inspect model.plan --json").stdout
    monkeypatch.setenv("KILN_DOUBLE_MULTIPROCESSORS", "78")
    assert "a card with more multiprocessors" in kiln_with(13000, RUN).stderr
    assert relative_error(np.load("out/y.npy"), onnxruntime_outputs(model, {"x": x})["y"]) < 5e-3


def test_a_smaller_card_builds_with_smaller_clusters(kiln_with, monkeypatch):
    g = Graph()
    w, r = random(1, 2048, 8), random(1, 2048, 512) / 23
    onnx.save(g.model(y=g.LSTM(g.input("x", [3, 1, 8]), w, r, hidden_size=512)), "model.onnx")
    monkeypatch.setenv("KILN_DOUBLE_MULTIPROCESSORS", "78")
    kiln_with(13000, BUILD)
    assert "cluster=8" in kiln_with(13000, "inspect model.plan --json").stdout


def test_without_a_compiler_a_card_runs_code_for_an_earlier_minor_version(kiln_with):
    kiln_with(13000, BUILD, sm=86)
    kiln_with(13000, f"{RUN} --no-rebuild", sm=89)
    assert_right()
    for sm in (80, 87, 90):
        assert "not built for" in kiln_with(13000, f"{RUN} --no-rebuild", status=1, sm=sm).stderr
    assert "rebuilding" in kiln_with(13000, RUN, sm=89).stderr


def test_timing_gives_way_on_a_card_that_only_the_engine_fits(kiln_with, monkeypatch):
    g = Graph()
    y = g.input("x", [1 << 15, 64])
    for seed in range(3):
        y = g.MatMul(g.Relu(y), random(64, 64, seed=seed))
    onnx.save(g.model(y=y), "model.onnx")
    monkeypatch.setenv("KILN_DOUBLE_MEGABYTES", "2")
    said = kiln_with(13000, "build model.onnx -o model.plan --device cuda", sm=86).stdout
    assert "to time its kernels" in said
    assert "to time the whole network" in said


def test_a_count_of_streams_from_the_first_release_is_recalled(kiln_with):
    g = Graph()
    x = g.input("x", [4, 8])
    onnx.save(g.model(a=g.Softmax(x), b=g.LogSoftmax(x), c=g.ReduceMax(x)), "model.onnx")
    build = "build model.onnx -o model.plan --device cuda --timing-cache timings --verbose"
    assert "timed the whole program" in kiln_with(13000, build).stdout
    assert "timed the whole program" not in kiln_with(13000, build).stdout
    *layers, network = Path("timings").read_bytes().splitlines()
    old = network[16:34] + b"0 2 lanes"
    Path("timings").write_bytes(b"\n".join([*layers, b"%016x" % plan_file.hash_of(old) + old]))
    assert "timed the whole program" not in kiln_with(13000, build).stdout


def test_code_from_another_release_is_rebuilt_once(kiln_with):
    kiln_with(13000, BUILD)
    plan = Path("model.plan")
    plan.write_bytes(plan_file.from_another_release(plan.read_bytes()))
    assert "another release" in kiln_with(13000, f"{RUN} --no-rebuild", status=1).stderr
    assert "rebuilding" in kiln_with(13000, RUN).stderr
    second = kiln_with(13000, RUN)
    assert "rebuilding" not in second.stderr
    assert "was rebuilt for sm_90 earlier" in second.stdout
    assert_right()


@pytest.mark.parametrize(
    ("driver", "sm", "remedy"),
    [(11040, 80, "driver 520"), (13000, 70, "sm_75"), (13000, 0, "CUDA_VISIBLE_DEVICES")],
)
def test_an_unusable_gpu_is_explained(kiln_with, driver, sm, remedy):
    assert remedy in kiln_with(driver, BUILD, status=1, sm=sm).stderr
    assert remedy in kiln_with(driver, "build model.onnx -o model.plan", sm=sm).stdout
