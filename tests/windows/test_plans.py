"""Plans that cross between the systems, NVRTC, and the driver."""

import json
import os
import shutil

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from graphs import Graph, onnxruntime_outputs, random, relative_error
from windows.resnet import resnet50
from windows.wine import BUILT, ROOT, compile_dll, run

pytestmark = pytest.mark.windows
DIGITS = ROOT / "examples/digits/digits.onnx"
WHEELS = BUILT / "python/Lib/site-packages"

# Runs each of Linux's plans, and saves one of its own beside it.
CROSSING = """
import pathlib, sys, numpy, tensorkiln as kiln
for plan in pathlib.Path().glob("*.linux"):
    source = pathlib.Path(sys.argv[1], plan.stem)
    outputs = kiln.load(plan, device="cpu").run(dict(numpy.load(source / "inputs.npz")))
    numpy.savez(plan.with_suffix(".npz"), **outputs)
    kiln.build(source / "model.onnx", device="cpu").save(plan.with_suffix(".windows"))
"""


def test_plans_cross_both_ways(python, models, tmp_path):
    sources = [path.parent for path in models.glob("*/model.onnx")]
    assert sources
    for source in sources:
        kiln.build(source / "model.onnx", device="cpu").save(tmp_path / f"{source.name}.linux")
    python("-c", CROSSING, models, cwd=tmp_path)
    for source in sources:
        inputs, stem = dict(np.load(source / "inputs.npz")), tmp_path / source.name
        expected = kiln.load(f"{stem}.linux", device="cpu").run(inputs)
        theirs_here = kiln.load(f"{stem}.windows", device="cpu").run(inputs)
        for outputs in np.load(f"{stem}.npz"), theirs_here:
            for name, wanted in expected.items():
                np.testing.assert_array_equal(outputs[name], wanted, f"{source.name}: {name}")


def test_the_wheel_finds_nvrtc_and_builds_resnet50(python, tmp_path):
    onnx.save(resnet50(), tmp_path / "resnet50.onnx")
    flags = "--device", "cpu", "--target", "sm_90", "--precision", "fp16", "--verbose"
    built = python(
        "-m", "tensorkiln", "build", "resnet50.onnx", *flags, "-o", "r.plan", cwd=tmp_path
    )
    assert "nvrtc64_120_0.dll" in built.stdout + built.stderr
    engine, inputs = kiln.load(tmp_path / "r.plan", device="cpu"), {"image": random(1, 3, 224, 224)}
    assert "sm_90" in engine.describe()["targets"]
    expected = onnxruntime_outputs(tmp_path / "resnet50.onnx", inputs)["logits"]
    assert relative_error(engine.run(inputs)["logits"], expected) < 5e-3


@pytest.fixture
def for_hopper(kiln_exe, tmp_path):
    g = Graph()
    onnx.save(g.model(y=g.Neg(g.input("x", [1]))), tmp_path / "m.onnx")

    def build(**options):
        flags = "--device", "cpu", "--target", "sm_90", "--verbose", "-o", "m.plan"
        result = kiln_exe("build", "m.onnx", *flags, cwd=tmp_path, **options)
        return result.stdout + result.stderr

    return build


def link_nvrtc(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for library in WHEELS.glob("nvidia/cuda_nvrtc/bin/*.dll"):
        (folder / library.name).symlink_to(library)


@pytest.mark.parametrize(
    ("variable", "folder"),
    [
        ("CUDA_PATH", "bin"),
        ("CUDA_PATH", "bin/x64"),
        ("CONDA_PREFIX", "Library/bin"),
        ("WINEPATH", "."),
    ],
)
def test_nvrtc_is_found(for_hopper, tmp_path, variable, folder):
    link_nvrtc(tmp_path / "ツール キット" / folder)
    assert "ツール キット" in for_hopper(env={variable: tmp_path / "ツール キット"})


@pytest.mark.usefixtures("for_hopper")
def test_nvrtc_is_found_in_an_installed_toolkit(unzipped, tmp_path):
    """Wine sets ProgramFiles anew for a program that Linux starts."""
    link_nvrtc(tmp_path / "NVIDIA GPU Computing Toolkit/CUDA/v12.9/bin")
    lines = (
        "set ProgramFiles=%CD%",
        "set ProgramW6432=%CD%",
        "kiln build m.onnx --target sm_90 --verbose -o m.plan 2>&1",
    )
    (tmp_path / "try.bat").write_text("\r\n".join(lines))
    assert "v12.9" in run("cmd", "/c", "try.bat", cwd=tmp_path, path=[unzipped / "bin"]).stdout


def test_nothing_loads_from_the_working_folder(for_hopper, kiln_exe, tmp_path):
    link_nvrtc(tmp_path)
    shutil.copy(BUILT / "cuda_double/nvcuda.dll", tmp_path)
    assert "needs NVRTC" in for_hopper(status=1, path=[".", ""])
    refused = kiln_exe("run", "m.onnx", "--device", "cuda", status=1, cwd=tmp_path, path=["."])
    assert "no NVIDIA driver" in refused.stderr
    report = json.loads(kiln_exe("doctor", "--json", cwd=tmp_path, path=["."]).stdout)
    assert report["hardware"] == report["libraries"] == []


def test_a_plugins_dlls_come_from_beside_it(kiln_exe, tmp_path):
    needed = compile_dll("void *none(void) { return 0; }", tmp_path / "needed.dll")
    source = "void *none(void); void *kiln_plugin_at(long long index) { return none(); }"
    plugin = compile_dll(source, tmp_path / "plugins/plugin.dll", needed)
    line = "build", DIGITS, "--plugin", plugin, "-o", "d.plan"
    assert "a DLL that it needs" in kiln_exe(*line, status=1, cwd=tmp_path).stderr
    os.rename(needed, plugin.parent / needed.name)
    assert "a DLL that it needs" not in kiln_exe(*line, status=None, cwd=tmp_path).stderr
