import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image, ImageDraw

import tensorkiln as kiln
from graphs import Graph

EXAMPLES = Path(__file__).parents[2] / "examples"
DIGITS = EXAMPLES / "digits"


def run_example(name, *arguments):
    return subprocess.check_output([sys.executable, EXAMPLES / name, *arguments], text=True)


def test_the_digit_demo(command, build_dir, tmp_path):
    command("build", DIGITS / "digits.onnx", "--shape", "image=1x1x8x8", "-o", tmp_path / "d.plan")
    images = [f"{digit}.pgm" for digit in range(10)]
    program = [build_dir / "classify", tmp_path / "d.plan", *images]
    output = subprocess.check_output(program, cwd=DIGITS / "images", text=True)
    for digit in range(10):
        assert f"{digit}.pgm is a {digit} " in output
    assert "Device: " in output
    assert "Latency: " in output


def test_network_api(build_dir):
    assert subprocess.check_output([build_dir / "network_api"], text=True) == "0 0 5 0 0 2 0 7\n"


def test_mnist_with_our_own_network():
    assert run_example("mnist.py", DIGITS / "digits.onnx", DIGITS / "images/4.pgm").startswith("4,")


def test_mnist_with_a_published_network(models, tmp_path):
    seven = Image.new("L", (112, 112))
    ImageDraw.Draw(seven).line([(28, 28), (84, 28), (48, 96)], 255, 10)
    seven.save(tmp_path / "seven.png")
    assert run_example("mnist.py", models / "mnist/model.onnx", tmp_path / "seven.png").startswith(
        "7,"
    )


def test_dynamic_shapes():
    *batches, refusal = run_example("dynamic_shapes.py").splitlines()
    assert batches == ["[0]", "[0 1 2]", "[0 1 2 3 4 5 6 7]"]
    assert "8x1x8x8" in refusal


def test_int8_calibration():
    digits, change = run_example("int8_calibration.py").splitlines()
    assert digits == "digits: [0 1 2 3 4 5 6 7 8 9]"
    assert float(change.split()[-1]) < 0.1


def save_detector(path):
    candidates = [
        [16, 8, 8, 8, 0.9, 0],
        [17, 8, 8, 8, 0.8, 0],
        [17, 8, 8, 8, 0, 0.7],
        [4, 4, 4, 4, 0.1, 0],
    ]
    g = Graph()
    brightest = g.ReduceMax(g.input("images", [1, 3, 32, 32]), keepdims=0)
    model = g.model(output0=g.Mul(np.float32(candidates).T[None], brightest))
    onnx.helper.set_model_props(model, {"names": "{0: 'box', 1: 'disc'}"})
    onnx.save(model, path)


def test_nms_is_added_to_a_detector(tmp_path, device):
    pytest.importorskip("onnx_graphsurgeon")
    save_detector(tmp_path / "m.onnx")
    run_example("yolo/add_nms.py", tmp_path / "m.onnx", tmp_path / "m.plan")
    found = kiln.load(tmp_path / "m.plan", device=device).run({"images": np.ones((1, 3, 32, 32))})
    assert found["count"].item() == 2
    assert found["boxes"][0, :2].tolist() == [[12, 4, 20, 12], [13, 4, 21, 12]]
    assert found["classes"][0, :2].tolist() == [0, 1]
    assert found["scores"][0, :2] == pytest.approx([0.9, 0.7])


def test_yolo_draws_the_boxes_that_survive(tmp_path):
    save_detector(tmp_path / "m.onnx")
    Image.new("RGB", (128, 64), "white").save(tmp_path / "in.png")
    found = run_example(
        "yolo/detect.py", *(tmp_path / name for name in ("m.onnx", "in.png", "out.png"))
    )
    assert found.splitlines() == ["box 0.90 [48, 16, 80, 48]", "disc 0.70 [52, 16, 84, 48]"]
    assert Image.open(tmp_path / "out.png").getpixel((48, 40)) == (255, 0, 0)


@pytest.mark.slow
def test_question_answering():
    pytest.importorskip("transformers")
    passage = "The kiln was built in 1902 by a potter from Delft, and it still fires tiles."
    assert run_example("question_answering.py", "When was the kiln built?", passage) == "1902\n"


@pytest.mark.slow
def test_whisper_transcribes_a_recording():
    """The recording is LibriVox's 0890 of Debian's pocketsphinx-testdata."""
    pytest.importorskip("transformers")
    folder, recording = (os.environ.get(f"KILN_TEST_{name}") for name in ("WHISPER", "RECORDING"))
    if not folder or not recording:
        pytest.skip("needs KILN_TEST_WHISPER and KILN_TEST_RECORDING")
    assert "rather selfish" in run_example("transcribe.py", folder, recording)
