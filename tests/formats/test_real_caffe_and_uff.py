"""Published Caffe and UFF models give their recorded outputs through a saved plan."""

import numpy as np
import pytest

import tensorkiln as kiln


@pytest.mark.parametrize(
    "name", ["caffe-cifar10-full-v1", "caffe-lenet", "caffe-mtcnn-pnet", "uff-ppo-policy"]
)
def test_a_model_gives_its_recorded_outputs(models, device, tmp_path, name):
    folder = models / name
    if name.startswith("uff"):
        engine = kiln.build(folder / "model.uff", device=device)
    else:
        engine = kiln.build(
            folder / "model.prototxt", weights=folder / "model.caffemodel", device=device
        )
    engine.save(tmp_path / "model.plan")
    engine = kiln.load(tmp_path / "model.plan", device=device)
    inputs, expected = dict(np.load(folder / "inputs.npz")), np.load(folder / "outputs.npz")
    for rows in [slice(None), slice(1)] if name.startswith("uff") else [slice(None)]:
        outputs = engine.run({key: x[rows] for key, x in inputs.items()})
        assert set(outputs) == set(expected)
        for key, y in expected.items():
            np.testing.assert_allclose(
                outputs[key], y[rows], 0, 1e-3 * np.abs(y).max(), strict=True
            )
