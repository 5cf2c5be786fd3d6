"""Windows' paths, and its files that are in use."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from graphs import Graph, random
from windows.wine import windows_path

pytestmark = pytest.mark.windows
X, W = random(2, 300), random(300, 4)


def save_model(folder, location="w.data", output="y"):
    g = Graph()
    model = g.model(**{output: g.MatMul(g.input("x", [2, 300]), W)})
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="w.data")
    model.graph.initializer[0].external_data[0].value = location
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    np.save(folder / "x.npy", X)


@pytest.fixture
def share(tmp_path):
    """Wine finds a server's shares, and drives, among its dosdevices."""
    server = Path(os.environ["WINEPREFIX"], "dosdevices/unc") / f"server{os.getpid()}"
    server.parent.mkdir(exist_ok=True)
    server.symlink_to(tmp_path.parent)
    yield f"\\\\{server.name}\\{tmp_path.name}"
    server.unlink()


@pytest.mark.parametrize("start", ["drive", "slashes", "prefix", "share", "relative"])
@pytest.mark.parametrize(
    "name", ["模型 и 🔥", "/".join(["long" * 30] * 3)], ids=["letters", "long"]
)
def test_a_model_builds_and_runs_wherever_it_lies(kiln_exe, tmp_path, share, start, name):
    save_model(tmp_path / name)
    drive = windows_path(tmp_path)
    top = {"prefix": f"\\\\?\\{drive}", "share": share, "relative": "."}.get(start, drive)
    folder = "\\".join([top, *name.split("/"), ""])
    folder = folder.replace("\\", "/") if start == "slashes" else folder
    for _ in "new", "replaced":
        kiln_exe("build", f"{folder}m.onnx", "-o", f"{folder}m.plan", cwd=tmp_path)
    kiln_exe(
        "run",
        f"{folder}m.plan",
        "--input",
        f"{folder}x.npy",
        "--output-dir",
        f"{folder}out",
        cwd=tmp_path,
    )
    np.testing.assert_allclose(np.load(tmp_path / name / "out/y.npy"), X @ W, atol=1e-4)


@pytest.mark.parametrize(
    "location",
    [
        "{drive}\\w.data",
        "Z:w.data",
        "..\\w.data",
        "\\\\?\\{drive}\\w.data",
        "{share}\\w.data",
        "w.data:stream",
        "NUL",
        "sub/con.data",
        ".. /w.data",
    ],
)
def test_external_data_stays_in_the_models_folder(kiln_exe, tmp_path, share, location):
    save_model(tmp_path)
    save_model(tmp_path / "inner", location.format(drive=windows_path(tmp_path), share=share))
    refusal = kiln_exe("build", "inner\\m.onnx", "-o", "m.plan", cwd=tmp_path, status=1).stderr
    assert "outside the model's folder" in refusal


@pytest.mark.parametrize(("output", "file"), [("..\\a:0", ".._a_0.npy"), ("nul", "_nul.npy")])
def test_an_outputs_name_becomes_a_plain_file(kiln_exe, tmp_path, output, file):
    save_model(tmp_path, output=output)
    kiln_exe("run", "m.onnx", "--input", "x.npy", "--output-dir", "out", cwd=tmp_path)
    assert [path.name for path in (tmp_path / "out").iterdir()] == [file]


SAVING_OVER = """
import subprocess, sys, numpy, tensorkiln as kiln
inputs = {"x": numpy.load("x.npy")}
kiln.build("m.onnx").save("m.plan")
in_use = kiln.load("m.plan")
before = in_use.run(inputs)["y"]
subprocess.check_call([sys.executable, *"-m tensorkiln build other/m.onnx -o m.plan".split()])
assert list(kiln.load("m.plan").run(inputs)) == ["z"]
in_use.save("m.plan")
assert (kiln.load("m.plan").run(inputs)["y"] == before).all()
assert (in_use.run(inputs)["y"] == before).all()
"""


def test_a_plan_is_saved_over_one_in_use(python, tmp_path):
    save_model(tmp_path)
    save_model(tmp_path / "other", output="z")
    python("-c", SAVING_OVER, cwd=tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {
        "m.onnx",
        "w.data",
        "x.npy",
        "other",
        "m.plan",
    }


def test_caches_lie_in_the_local_application_data(python, tmp_path):
    save_model(tmp_path)
    program = """
import os, tensorkiln
del os.environ["KILN_CACHE_DIR"]
os.environ["LOCALAPPDATA"] = os.path.abspath("données")
tensorkiln.build("m.onnx", target="sm_90")
"""
    python("-c", program, cwd=tmp_path)
    assert list(tmp_path.glob("données/tensorkiln/cubins*/*"))
