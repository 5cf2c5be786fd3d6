"""The cost model's constants can be given, and fitted again."""

import importlib.util
from pathlib import Path

import pytest

import tensorkiln as kiln


@pytest.fixture
def script(nvrtc, monkeypatch):
    monkeypatch.setenv("KILN_COSTS", "")
    spec = importlib.util.spec_from_file_location(
        "fit", Path(__file__).parents[2] / "bench/fit_costs.py"
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_a_fit_finds_the_constants_behind_the_timings(script):
    models = [
        script.layer({"x": [m, 512]}, "y = MatMul(x, w)", w=[512, 256]) for m in (4, 128, 8192)
    ]
    true = {"launch_us": 2.5, "cycles_per_us": 1200}
    times = script.estimate(models, "sm_90", true)
    fitted = script.fit(models, "sm_90", times, {"launch_us": 1.6, "cycles_per_us": 1750}, 3)
    assert fitted == pytest.approx(true, 0.05)


@pytest.mark.parametrize(
    "costs", ["launch_us", "lunch_us=1", "launch_us=0", "launch_us=1x", "launch_us=2,mma_step=nan"]
)
def test_bad_costs_are_refused(script, monkeypatch, costs):
    monkeypatch.setenv("KILN_COSTS", costs)
    with pytest.raises(kiln.Error, match=f'KILN_COSTS holds "{costs.split(",")[-1]}"'):
        kiln.build(script.layer({"x": [4]}, "y = Neg(x)"), device="cpu", target="sm_90")
