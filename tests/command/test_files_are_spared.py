"""No output replaces an input, and no cache replaces a stranger's file."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from graphs import Graph, random

PLUGIN = Path(__file__).parents[2] / "examples/plugin/gate.cu"
QUICK = "--warmUp=0 --duration=0"
FOREIGN = b"\0\1 stands in for TensorRT's timing cache"
X = random(1, 64)


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    g = Graph()
    weights = random(64, 64)
    weights[0] = 0
    model = g.model(y=g.MatMul(g.input("x", [1, 64]), weights))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data")
    Path("samples").mkdir()
    for name in ("x.npy", "y.npy", "samples/0.npy"):
        np.save(name, X)
    X.tofile("x.raw")
    options = {"precision": "int8", "calibration": "samples", "calibration_cache": "scales"}
    kiln.build("m.onnx", device="cpu", optimization_level=0, **options).save("m.plan")
    shutil.copy(PLUGIN, "gate.cu")
    Path("trt.cache").write_bytes(FOREIGN)
    Path("soft").symlink_to("m.data")
    Path("hard").hardlink_to("m.data")
    Path("here").symlink_to(".")
    Path("out").mkdir()
    Path("out/y.npy").symlink_to("../m.data")


def contents():
    return {path: path.read_bytes() for path in Path().glob("**/*") if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        *(f"build m.onnx -o {x}" for x in ("m.data", "soft", "hard", "here/out/../m.onnx")),
        "build m.onnx -o gate.cu --plugin gate.cu",
        "build m.plan -o gate.cu --plugin gate.cu",
        "build m.onnx -o m.data --refit m.plan",
        "build m.onnx -o samples/0.npy --precision int8 --calibration samples",
        "build m.onnx -o scales --precision int8 --calibration-cache scales",
        "build m.onnx -o trt.cache --timing-cache trt.cache",
        "build m.onnx -o new --timing-cache here/new",
        "run m.plan --input y.npy --output-dir here",
        "run m.onnx --input x.npy --output-dir out",
        "bench m.onnx --trace m.data",
        "bench m.plan --input x.npy --trace x.npy",
        "inspect m.onnx --html soft",
        "inspect m.plan --input x.npy --html x.npy",
        "exec --onnx=m.onnx --saveEngine=m.data",
        "exec --onnx=m.onnx --saveEngine=scales --int8 --calib=scales",
        "exec --onnx=m.onnx --saveEngine=trt.cache --timingCacheFile=trt.cache",
        "exec --onnx=m.onnx --saveEngine=gate.cu --plugins=gate.cu",
        "exec --onnx=m.onnx --saveEngine=x.raw --loadInputs=x:x.raw",
        "exec --onnx=m.onnx --saveEngine=new --exportTimes=./new",
        "exec --loadEngine=m.plan --refitFromOnnx=m.onnx --saveEngine=hard",
        *(
            f"exec {source} --export{what}={victim}"
            for what in ("Times", "Output", "Profile", "LayerInfo")
            for source, victim in [("--onnx=m.onnx", "m.data"), ("--loadEngine=m.plan", "m.plan")]
        ),
    ],
)
def test_an_output_never_replaces_an_input(command, line):
    before = contents()
    result = command(*line.split(), status=1 if line.startswith("exec") else 2)
    assert "would overwrite" in result.stderr
    assert contents() == before


@pytest.mark.parametrize(
    "line",
    [
        "build m.plan -o m.plan --device cpu",
        "build m.onnx -o m.plan --refit m.plan --calibration-cache scales --device cpu",
        f"exec --onnx=m.onnx --exportTimes=/dev/null --exportOutput=/dev/null {QUICK}",
        "run m.plan --input x.npy --output-dir . --device cpu",
    ],
)
def test_what_loses_nothing_is_allowed(command, line):
    command(*line.split())
    assert kiln.load("m.plan", device="cpu").run({"x": X})["y"].shape == (1, 64)


def test_a_dump_may_be_loaded_and_dumped_again(command):
    line = f"exec --onnx=m.onnx --dumpRawBindingsToFile {QUICK}".split()
    command(*line)
    before = contents()
    command(*line, "--loadInputs=x:x.input.1.64.float32.raw")
    assert contents()[Path("x.input.1.64.float32.raw")] == before[Path("x.input.1.64.float32.raw")]
    shutil.copy("x.raw", "y.output.1.64.float32.raw")
    result = command(*line, "--loadInputs=x:y.output.1.64.float32.raw", status=1)
    assert "would overwrite" in result.stderr


@pytest.mark.parametrize("victim", ["trt.cache", "m.onnx", "soft", "scales", "m.plan"])
@pytest.mark.parametrize(
    "line",
    [
        "build m.onnx -o new --timing-cache={}",
        "exec --onnx=m.onnx --saveEngine=new --skipInference --timingCacheFile={}",
    ],
)
def test_a_timing_cache_leaves_a_strangers_file_and_the_build_goes_on(command, line, victim):
    before = contents()
    result = command(*line.format(victim).split())
    assert f"{victim} is not a Kiln timing cache" in result.stdout + result.stderr
    after = contents()
    assert after.pop(Path("new")).startswith(b"KILNPLAN")
    assert after == before


@pytest.mark.parametrize("victim", ["trt.cache", "m.onnx", "m.data", "samples/0.npy"])
def test_a_calibration_cache_leaves_a_strangers_file(victim):
    before = contents()
    with pytest.raises(kiln.Error, match="not a calibration cache"):
        kiln.build("m.onnx", precision="int8", calibration="samples", calibration_cache=victim)
    assert contents() == before


def test_a_file_that_appears_during_the_build_is_spared():
    def samples():
        Path("late").write_bytes(FOREIGN)
        yield X

    with pytest.raises(kiln.Error, match="not a calibration cache"):
        kiln.build("m.onnx", precision="int8", calibration=samples(), calibration_cache="late")
    assert Path("late").read_bytes() == FOREIGN


@pytest.mark.parametrize(
    "victim", ["m.onnx", "m.data", "soft", "hard", "gate.cu", "samples/0.npy", "new", "trt.cache"]
)
def test_the_library_refuses_to_save_over_an_input(tmp_path, monkeypatch, victim):
    options = {"calibration": "samples", "calibration_cache": "new", "timing_cache": "trt.cache"}
    engine = kiln.build("m.onnx", device="cpu", precision="int8", plugin="gate.cu", **options)
    before = contents()
    with monkeypatch.context() as patch:
        patch.chdir("out")
        with pytest.raises(kiln.Error, match="would overwrite"):
            engine.save(tmp_path / victim)
    assert contents() == before
