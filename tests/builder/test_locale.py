"""A host program's locale changes nothing."""

import locale
import shutil
import subprocess

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph


@pytest.fixture
def turkish(tmp_path, monkeypatch):
    """It has a decimal comma, and its I and i are different letters."""
    command = ["localedef", "-i", "tr_TR", "-f", "ISO-8859-9", tmp_path / "tr_TR"]
    if not shutil.which("localedef") or subprocess.run(command, check=False).returncode:
        pytest.skip("needs localedef and the locales' sources")
    monkeypatch.setenv("LOCPATH", str(tmp_path))
    before = locale.setlocale(locale.LC_ALL)
    locale.setlocale(locale.LC_ALL, "tr_TR")
    yield
    locale.setlocale(locale.LC_ALL, before)


def test_numbers_and_words_mean_the_same(turkish):
    g = Graph()
    model = g.model(y=g.Mul(g.input("x", [2]), g.input("scale", [2]), name="scaled"))
    options = {"fix_input": "scale=0.5,1.25", "calibration_method": "MINMAX"}
    engine = kiln.build(model, device="cpu", **options).refit(model)
    x = np.float32([4, 8])
    assert engine.run({"x": x, "scale": np.float32([0.5, 1.25])})["y"].tolist() == [2, 10]
    with pytest.raises(kiln.Error, match=r"0\.5,1\.25"):
        engine.run({"x": x, "scale": x})


SCALE = """// kiln: operator Scale
// kiln: output like input0
__device__ void run(const Tensors &t, long long i) {
    asm("mul.f32 %0, %1, FACTOR;" : "=f"(t.output0[i]) : "f"(t.input0[i]));
}"""


def test_a_kernels_decimals_mean_the_same(turkish, nvrtc, tmp_path, monkeypatch):
    g, cubins = Graph(), []
    model = g.model(y=g.Scale(g.input("x", [4]), domain="own"))
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    for factor in "0.75", "0f3F400000":
        monkeypatch.setenv("KILN_DUMP_KERNELS", str(tmp_path / factor))
        (tmp_path / "scale.cu").write_text(SCALE.replace("FACTOR", factor))
        kiln.build(model, device="cpu", target="sm_90", plugin=tmp_path / "scale.cu")
        cubins.append({path.read_bytes() for path in (tmp_path / factor).glob("*.cubin")})
    assert cubins[0] and cubins[0] == cubins[1]
    assert locale.localeconv()["decimal_point"] == ","
