"""The example plugins: a library built against an installed Kiln, and a CUDA source file."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph, random, relative_error

EXAMPLE = Path(__file__).parents[2] / "examples/plugin"
GATE = EXAMPLE / "gate.cu"


@pytest.fixture(scope="module")
def library(build_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    shutil.copytree(EXAMPLE, folder / "source")
    for arguments in (
        ["--install", build_dir, "--prefix", folder / "kiln"],
        ["-S", folder / "source", "-B", folder / "build", f"-DCMAKE_PREFIX_PATH={folder / 'kiln'}"],
        ["--build", folder / "build"],
    ):
        subprocess.run(["cmake", *arguments], check=True)
    return folder / "build/librepeat_rows.so"


def repeating(**attributes):
    g = Graph()
    before = g.Transpose(g.Relu(g.input("x", [5, "n"])))
    rows = g.RepeatRows(before, name="stack", domain="example", **attributes)
    return g.model(y=g.MatMul(rows, random(5, 4)))


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-6), ("fp16", 2e-3)])
def test_a_library_runs_through_a_saved_plan(library, device, precision, error):
    options = {"device": device, "plugin": library}
    plan = kiln.build(repeating(times=3), precision=precision, **options).to_bytes()
    engine = kiln.load(plan, **options)
    for columns in (7, 7, 7, 1):
        x = random(5, columns)
        expected = np.tile(x.T.clip(0), (3, 1)) @ random(5, 4)
        assert relative_error(engine.run({"x": x})["y"], expected) < error
    assert any("stack" in row.name and row.microseconds for row in engine.profile({"x": x}))
    with pytest.raises(kiln.Error, match=r'"stack".* needs the plugin "RepeatRows"'):
        kiln.load(plan, device=device)


def test_a_node_is_matched_by_version_and_namespace(library):
    kiln.build(repeating(plugin_version="1", plugin_namespace=""), device="cpu", plugin=library)
    for attributes in ({"plugin_version": "2"}, {"plugin_namespace": "other"}):
        with pytest.raises(kiln.Error, match="unsupported node"):
            kiln.build(repeating(**attributes), device="cpu", plugin=library)


def test_a_refusal_names_the_node(library):
    with pytest.raises(kiln.Error, match=r'"stack".*times must be 1 or more'):
        kiln.build(repeating(times=0), device="cpu", plugin=library)


def test_what_is_no_plugin_is_named(tmp_path):
    with pytest.raises(kiln.Error, match="does not define kiln_plugin_at"):
        kiln.build(repeating(), device="cpu", plugin=np._core._multiarray_umath.__file__)
    with pytest.raises(kiln.Error, match=r"absent\.so"):
        kiln.build(repeating(), device="cpu", plugin=tmp_path / "absent.so")


def gating():
    g = Graph()
    return g.model(y=g.Neg(g.Gate(g.input("x", ["n", 6]), slope=1.702, domain="example")))


def test_a_source_plugin_is_marked_and_needs_a_gpu(tmp_path, nvrtc):
    as_windows_saves_it = tmp_path / "GATE.CU"
    as_windows_saves_it.write_text(GATE.read_text(), encoding="utf-8-sig", newline="\r\n")
    engine = kiln.build(gating(), device="cpu", target="sm_90", plugin=as_windows_saves_it)
    assert engine.describe()["holds_plugin_source"]
    with pytest.raises(kiln.Error, match="cannot run on cpu"):
        engine.run({"x": random(2, 6)})
    with pytest.raises(kiln.Error, match='"Gate" is CUDA source, so it needs a GPU'):
        kiln.load(engine.to_bytes(), device="cpu")
    with pytest.raises(kiln.Error, match="portable-only"):
        kiln.load(engine.to_bytes(), portable_only=True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("input0[1]/2", "input0[2]", r"gate.cu:4: the input has no such axis"),
        ("attribute float", "attribute int", r"gate.cu:3: .* of another type"),
        ("// kiln: operator Gate", "", "operator NAME"),
        ("expf(", "missing(", r'(?s)Gate.*\(10\).*"missing"'),
    ],
)
def test_a_fault_in_a_source_plugin_is_placed(tmp_path, nvrtc, old, new, message):
    (tmp_path / "gate.cu").write_text(GATE.read_text().replace(old, new))
    with pytest.raises(kiln.Error, match=message):
        kiln.build(gating(), device="cpu", target="sm_90", plugin=tmp_path / "gate.cu")


@pytest.mark.gpu
def test_a_source_plugin_travels_in_its_plan():
    engine = kiln.load(kiln.build(gating(), device="cuda", plugin=GATE).to_bytes(), device="cuda")
    for rows in (1, 333):
        x = random(rows, 6)
        expected = -x[:, :3] / (1 + np.exp(-1.702 * x[:, 3:]))
        assert relative_error(engine.run({"x": x})["y"], expected) < 1e-6
