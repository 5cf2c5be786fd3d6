"""tensorkiln.ray: the predictor alone, and on real clusters."""

import importlib
import os
import pickle
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph, random

pytest.importorskip("ray.serve", reason="needs the ray extra")
from tensorkiln.ray import Predictor, _Server

ISOLATED = Path(__file__).parents[1] / "hosts/isolated"
# The second makes a node take the loopback address, rather than look for an outward one.
ON_LOOPBACK = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def build(batch="n", **options):
    g = Graph()
    y = g.MatMul(g.Relu(g.MatMul(g.input("x", [batch, 16]), random(16, 32))), random(32, 4))
    return kiln.build(g.model(y=g.Softmax(g.Mul(y, 0.1))), device="cpu", **options)


@pytest.mark.parametrize(
    "settings",
    [{}, {"batch": 4}, {"shapes": {"x": ((3, 16), (4, 16), (5, 16))}}],
    ids=["open", "fixed", "range"],
)
def test_any_batch_is_split_and_padded_to_fit(settings):
    rows = random(11, 16)
    result = Predictor(pickle.loads(pickle.dumps(build(**settings))), device="cpu")(
        {"id": np.arange(11), "x": rows.astype(np.float64)}
    )
    assert list(result) == ["id", "y"]
    np.testing.assert_allclose(result["y"], build().run({"x": rows})["y"], atol=1e-5)


def test_a_missing_column_is_named():
    with pytest.raises(kiln.Error, match='no column "x"; the columns are image'):
        Predictor(build(), device="cpu")({"image": random(2, 16)})


def test_a_row_sent_with_its_batch_axis_is_told_so():
    server = types.SimpleNamespace(_predictor=Predictor(build(), device="cpu"))
    assert _Server._parse(server, {"x": [0] * 16})["x"].shape == (1, 16)
    with pytest.raises(kiln.Error, match="leave out the batch axis"):
        _Server._parse(server, {"x": [[0] * 16]})


@pytest.mark.parametrize("is_missing", [True, False])
def test_a_missing_or_old_ray_gives_the_install_line(is_missing, monkeypatch):
    monkeypatch.setattr("ray.__version__", "2.56.1")
    if is_missing:
        monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "tensorkiln.ray")
    with pytest.raises(ImportError, match=r"pip install 'tensorkiln\[ray\]'"):
        importlib.import_module("tensorkiln.ray")


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["data", "data_example", "serve_example"])
def test_on_a_cluster(scenario, tmp_path):
    build(shapes={"x": ((1, 16), (32, 16), (64, 16))}).save(tmp_path / "model.plan")
    script = [sys.executable, Path(__file__).with_name("scenarios.py"), scenario, tmp_path]
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | ON_LOOPBACK | {"RAY_TMPDIR": folder, "HOME": folder}
        subprocess.run([ISOLATED, *script], env=environment, check=True, timeout=400)
