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
