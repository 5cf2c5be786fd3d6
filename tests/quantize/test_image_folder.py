"""ImageFolder reads a picture right however it was saved, or says why it cannot."""

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph

Image = pytest.importorskip("PIL.Image")
GREY = np.arange(15, 255, 10, np.uint8).reshape(4, 6)
COLOUR = np.stack([GREY, GREY[::-1], 255 - GREY], -1)
TORCHVISION = {"mean": (0.485, 0.456, 0.406), "scale": (1 / 0.229, 1 / 0.224, 1 / 0.225)}


def read(folder, size=(4, 6)):
    images = kiln.ImageFolder(folder, size, mean=0, scale=1, layout="NHWC", dtype="uint8")
    return np.concatenate(list(images))


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("float.tif", GREY / np.float32(255)),
        ("deep.tif", GREY.astype(np.uint16) * 257),
        ("big_endian.tiff", (GREY.astype(np.uint16) * 257).astype(">u2")),
        ("deep.png", GREY.astype(np.uint16) * 257),
        ("deep.pgm", GREY.astype(np.uint16) * 257),
        *((f"plain.{suffix}", GREY) for suffix in ("gif", "tga", "pcx", "pnm", "dib", "JP2")),
    ],
)
def test_depths_and_formats(tmp_path, name, pixels):
    Image.fromarray(pixels).save(tmp_path / name)
    np.testing.assert_array_equal(read(tmp_path)[0], np.stack([GREY] * 3, -1))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("mode", "name"), [("RGBA", "a.png"), ("P", "a.png"), ("CMYK", "a.tif")])
def test_colour_modes(tmp_path, mode, name):
    image = Image.fromarray(COLOUR).convert(mode, palette=Image.Palette.ADAPTIVE)
    image.save(tmp_path / name, **({"transparency": bytes([255, 128])} if mode == "P" else {}))
    np.testing.assert_array_equal(read(tmp_path)[0], COLOUR)


def test_a_photograph_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(COLOUR)).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(read(tmp_path)[0], COLOUR)


def test_no_image_is_passed_over(tmp_path):
    folder, elsewhere = tmp_path / "images", tmp_path / "elsewhere"
    folder.mkdir()
    elsewhere.mkdir()
    for path in [folder / n for n in ("a.jfif", "b.jpe", "c", "d.jpg_large")] + [
        elsewhere / "e.jpg"
    ]:
        Image.fromarray(COLOUR).save(path, "JPEG")
    (folder / "linked").symlink_to(elsewhere)
    (folder / "loop").symlink_to(folder)
    for name in ("labels.txt", "features.h5", "paper.pdf", "._a.jpg"):
        (folder / name).write_text("BMW")
    assert len(read(folder)) == 5


@pytest.mark.parametrize(
    ("pixels", "cause"),
    [
        (GREY.astype(np.float32), "floats from 15 to 245"),
        (np.full((4, 6), np.nan, np.float32), "floats from nan"),
        (GREY.astype(np.int32), "32-bit integers from 15 to 245"),
        (GREY.astype(np.uint16), "16-bit integers from 15 to 245"),
    ],
)
def test_pixels_with_no_known_white_are_refused(tmp_path, pixels, cause):
    Image.fromarray(pixels).save(tmp_path / "scan.tif")
    with pytest.raises(kiln.Error, match=f"scan.tif: its pixels are {cause}"):
        read(tmp_path)


def test_an_image_that_needs_a_plugin_is_named(tmp_path):
    Image.fromarray(GREY).save(tmp_path / "a.png")
    (tmp_path / "b.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(kiln.Error, match=r"b\.HEIC.*Convert it"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (TORCHVISION, "pixels from 0 to 1"),
        ({"mean": 0.5, "scale": 1 / 255}, "pixels from 0 to 1"),
        ({"mean": 127.5, "scale": 127.5}, "multiplies"),
        ({"mean": 0, "scale": 1 / 255, "dtype": "uint8"}, "uint8 cannot hold"),
        ({"mean": 128, "scale": 1, "dtype": "uint8"}, "uint8 cannot hold"),
        ({"mean": 0, "scale": 0}, "must not be 0"),
    ],
)
def test_a_mean_or_scale_in_other_units_is_refused(tmp_path, settings, cause):
    with pytest.raises(kiln.Error, match=cause):
        kiln.ImageFolder(tmp_path, (4, 6), **settings)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [(tuple(TORCHVISION.values()), "pixels from 0 to 1"), ((0, 255), "multiplies")],
)
def test_image_input_refuses_them_too(setting, cause):
    g = Graph()
    model = g.model(y=g.Neg(g.input("x", [1, 3, 8, 8])))
    with pytest.raises(kiln.Error, match=cause):
        kiln.build(model, device="cpu", image_input={"x": setting})
