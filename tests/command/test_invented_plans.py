"""A plan whose ranges or weights were invented serves for timing, and for nothing else."""

import pickle

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
import tensorkiln.trt as trt
from command.test_exec import PROTOTXT, QUICK
from graphs import Graph, random

REMEDIES = {
    "ranges.plan": "invented 8-bit ranges.*--calibration",
    "weights.plan": "invented weights.*--weights",
}


@pytest.fixture(scope="module")
def files(tmp_path_factory, command):
    folder = tmp_path_factory.mktemp("invented")
    g = Graph()
    onnx.save(
        g.model(y=g.Conv(g.input("x", [1, 32, 8, 8]), random(32, 32, 3, 3))), folder / "m.onnx"
    )
    (folder / "deploy.prototxt").write_text(PROTOTXT)
    for line in (
        "--onnx=m.onnx --int8 --saveEngine=ranges.plan",
        "--deploy=deploy.prototxt --saveEngine=weights.plan",
    ):
        command("exec", *line.split(), "--skipInference", cwd=folder)
    np.save(folder / "x.npy", random(1, 32, 8, 8))
    return folder


@pytest.mark.parametrize("plan", REMEDIES)
def test_it_can_be_timed(command, files, plan):
    for line in (["exec", f"--loadEngine={plan}", *QUICK], ["bench", plan, "--seconds=0"]):
        result = command(*line, cwd=files)
        assert "its speed is real, but its outputs are not" in result.stdout + result.stderr


@pytest.mark.parametrize(
    "line",
    [
        "run ranges.plan --input x.npy",
        "inspect ranges.plan",
        "build ranges.plan -o new.plan",
        "build m.onnx --refit ranges.plan -o new.plan --calibration x.npy",
    ],
)
def test_other_commands_refuse_it(command, files, line):
    assert "invented 8-bit ranges" in command(*line.split(), status=1, cwd=files).stderr
    assert not (files / "new.plan").exists()


@pytest.mark.parametrize("plan", REMEDIES)
def test_the_library_refuses_it(files, plan):
    path = files / plan
    timed = kiln.load(path, timing_only=True)
    for attempt in (
        lambda: kiln.load(path),
        lambda: kiln.load(path, portable_only=True),
        lambda: kiln.load(path.read_bytes()),
        lambda: kiln.load(bytearray(path.read_bytes())),
        lambda: kiln.build(path),
        lambda: timed.refit(files / "m.onnx"),
        lambda: pickle.loads(pickle.dumps(timed)),
        lambda: kiln.load(kiln.build(path, timing_only=True).to_bytes()),
    ):
        with pytest.raises(kiln.Error, match=REMEDIES[plan]):
            attempt()


def test_tensorrts_runtime_refuses_it(files, capfd):
    runtime = trt.Runtime(trt.Logger())
    assert runtime.deserialize_cuda_engine((files / "ranges.plan").read_bytes()) is None
    assert "invented 8-bit ranges" in "".join(capfd.readouterr())


def test_samples_make_the_ranges_real(files):
    options = {"precision": "int8", "calibration_method": "invent", "calibration": files / "x.npy"}
    assert kiln.load(kiln.build(files / "m.onnx", **options).to_bytes()).inputs
