"""Published ONNX models give their recorded outputs through a saved plan."""

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import onnxruntime_outputs

MODELS = [
    "dtln-denoiser",
    "gtcrn-denoiser",
    "mnist",
    "ppocr-angle-cls",
    "resnet8-qdq",
    "selfie-segmentation",
    "silero-vad",
    "super-resolution",
    "swift-f0",
    "ultraface-rfb320",
    "vit-tracker",
    "yunet-dynamic",
]

# From the recorded inputs, inputs of another shape.
SECOND_SHAPES = {
    "ppocr-angle-cls": lambda _, x: x[:2, :, :, :100],
    "silero-vad": lambda name, x: {
        "input": lambda: x[:2],
        "state": lambda: x[:, :2],
        "sr": lambda: x,
    }[name](),
    "super-resolution": lambda _, x: np.concatenate([x, x[..., ::-1]]),
    "swift-f0": lambda _, x: x[:, :5000],
    "yunet-dynamic": lambda _, x: x[:1, :, :100, :100],
}


def assert_close(outputs, expected, share_of_peak):
    assert set(outputs) == set(expected)
    for name, wanted in expected.items():
        assert (outputs[name].dtype, outputs[name].shape) == (wanted.dtype, wanted.shape), name
        assert np.abs(outputs[name] - wanted).max() <= share_of_peak * np.abs(wanted).max(), name


def through_a_plan(model, device, folder):
    kiln.build(model, device=device).save(folder / "model.plan")
    return kiln.load(folder / "model.plan", device=device)


@pytest.mark.parametrize("name", MODELS)
def test_recorded_outputs(name, models, device, tmp_path):
    model = models / name / "model.onnx"
    engine = through_a_plan(model, device, tmp_path)
    inputs = dict(np.load(models / name / "inputs.npz"))
    expected = dict(np.load(models / name / "outputs.npz"))
    assert_close(engine.run(inputs), expected, 2e-2 if name == "resnet8-qdq" else 1e-3)

    if name in SECOND_SHAPES:
        inputs = {key: SECOND_SHAPES[name](key, x).copy() for key, x in inputs.items()}
        assert_close(engine.run(inputs), onnxruntime_outputs(model, inputs), 1e-3)
    if name == "silero-vad":
        inputs.update(input=inputs["input"][:, :288].copy(), sr=np.array(8000))
        assert_close(engine.run(inputs), onnxruntime_outputs(model, inputs), 1e-3)
    if name == "yunet-dynamic":
        with pytest.raises(kiln.Error, match=r'node "Add_\d+"'):
            engine.run({"input": np.zeros((1, 3, 240, 320), np.float32)})
