"""Image files as pixels from 0 to 255."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ._library import Error

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow recognises these, but does not decode them itself.
_NOT_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
# These need a plugin. They count as images, so that a folder of them is not passed over in silence.
_FOREIGN_SUFFIXES = {
    *(".avif", ".heic", ".heif", ".jxl", ".exr", ".hdr", ".dcm"),
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"),
}
_FORMATS_WITH_SIGNATURES = ("JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP")
_BITS_PER_SAMPLE = 258  # a TIFF tag


def is_image(path: Path) -> bool:
    """By the suffix or, where that says nothing, by the first bytes."""
    try:
        from PIL import Image
    except ImportError:
        raise Error("reading images needs Pillow: pip install pillow") from None
    suffix = path.suffix.lower()
    if kind := Image.registered_extensions().get(suffix):
        return kind == "MPO" or (kind in Image.OPEN and kind not in _NOT_PICTURES)
    if suffix in _FOREIGN_SUFFIXES:
        return True
    if not path.is_file():
        return False
    try:
        with Image.open(path, formats=_FORMATS_WITH_SIGNATURES):
            return True
    except (OSError, ValueError, Image.DecompressionBombError):
        return False


def _as_bytes(image: "Image", bits: int) -> "Image":
    """Scales deep grey, which Pillow would clip."""
    from PIL import Image

    values = np.asarray(image)
    low, high = values.min(), values.max()
    if image.mode == "F":
        if low >= 0 and high <= 1:
            return Image.fromarray((values * 255).round().astype(np.uint8))
        depth = "floats"
    elif bits <= 16 and low >= 0 and not 0 < high < 256:
        return Image.fromarray((values >> (bits - 8)).astype(np.uint8))
    else:
        depth = f"{bits}-bit integers"
    raise ValueError(
        f"its pixels are {depth} from {low:g} to {high:g}, and nothing says which value is white. "
        "Save it with 8 bits, or give arrays that are scaled as the model wants them"
    )


def read_image(path: Path, mode: str) -> "Image":
    """The first frame, upright and without its alpha, in Pillow's mode "RGB" or "L"."""
    from PIL import Image, ImageOps

    try:
        Image.init()
        with Image.open(path, formats=[k for k in Image.ID if k not in _NOT_PICTURES]) as file:
            deep = file.mode.startswith("I;16") or file.format in ("PNG", "PPM")
            tags = getattr(file, "tag_v2", {})
            bits = tags.get(_BITS_PER_SAMPLE, [16 if deep else 32])[0]
            image = ImageOps.exif_transpose(file)
            if image.mode[0] in "IF":
                image = _as_bytes(image, bits)
            if image.mode not in ("L", "RGB"):
                image = image.convert("RGBA" if "transparency" in image.info else "RGB")
            return image.convert(mode)
    except Image.UnidentifiedImageError:
        raise Error(
            f"cannot read the image {path}: it is damaged, or of a kind that Pillow does not "
            "decode. Convert it to PNG, or move it out of the folder"
        ) from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as failure:
        raise Error(f"cannot read the image {path}: {failure}") from None
