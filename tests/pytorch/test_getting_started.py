"""A new user's way from a PyTorch module to a plan."""

import numpy as np
import pytest

import tensorkiln as kiln
from manual import ROOT, Reader, blocks

torch = pytest.importorskip("torch")

# Added to the page's programs: what the module says of the image that the page runs.
EXPECT = """
from PIL import Image
import numpy as np
pixels = np.float32(Image.open("examples/digits/images/7.pgm")) / 255
np.save("expected.npy", module(torch.tensor(pixels)[None, None]).detach())
"""


def test_the_page_from_the_wheel(tmp_path):
    pytest.importorskip("onnxscript")
    reader = Reader(tmp_path)
    printed = [
        reader.run(language, text + EXPECT * ("torch.onnx.export" in text))
        for language, text in blocks("docs/getting-started.md")
    ]
    got, expected = (
        np.load(tmp_path / f"{name}.npy") for name in ("out/probabilities", "expected")
    )
    np.testing.assert_allclose(got, expected, rtol=5e-3, strict=True)
    assert (tmp_path / "model.html").exists()
    assert len(printed[-1].split()) == 4


def test_calibration_from_a_data_loader(tmp_path):
    images = torch.rand(6, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    labelled = torch.utils.data.TensorDataset(images, torch.arange(6))
    sources = {
        "loader": torch.utils.data.DataLoader(labelled, batch_size=2),
        "arrays": [batch.numpy() for batch in images.split(2)],
    }
    for name, samples in sources.items():
        options = {"calibration": samples, "calibration_cache": tmp_path / name, "device": "cpu"}
        kiln.build(ROOT / "examples/digits/digits.onnx", precision="int8", **options)
    assert (tmp_path / "loader").read_text() == (tmp_path / "arrays").read_text()
