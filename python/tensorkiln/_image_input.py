"""An image as a model's input, for the `kiln` command, which reads a .npy file from this."""

import io
import os
import sys
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._images import is_image, read_image
from ._library import Error
from ._samples import ImageFolder

_CHANNEL_COUNTS = (1, 3)


def _number(text: str) -> float:
    dividend, _, divisor = text.partition("/")
    return float(Fraction(dividend) / Fraction(divisor or 1))


def _normalisation(text: str) -> tuple[list[float], list[float]]:
    try:
        mean, scale = ([_number(n) for n in part.split(",")] for part in text.split(":"))
    except (ValueError, ArithmeticError):
        raise Error(
            f'--pixels "{text}" is not valid: give MEAN:SCALE, each one number or one for each '
            "channel, as in 0:1/255"
        ) from None
    return mean, scale


def _read(path: Path, shape: str, dtype: str, pixels: str, resize: Any, order: Any) -> NDArray[Any]:
    sizes = [int(size) if size.isdigit() else 0 for size in shape.split("x")]
    first, middle, last = [1, *sizes][-3:] if len(sizes) in (2, 3, 4) else (2, 2, 2)
    is_planar = first in _CHANNEL_COUNTS or (not first and last not in _CHANNEL_COUNTS)
    count, height, width = (first, middle, last) if is_planar else (last, first, middle)
    if count not in (0, *_CHANNEL_COUNTS) or dtype not in ("float64", "uint8", "int32", "int64"):
        raise Error(
            f"{path} is an image, but the input, of shape {shape}, does not take one of 1 or 3 "
            "channels; give a .npy file"
        )
    is_image(path)  # says so if Pillow is missing
    if not (height and width):
        own_width, own_height = read_image(path, "L").size
        height, width = height or own_height, width or own_width
    mean, scale = _normalisation(pixels or ("0:1/255" if dtype == "float64" else "0:1"))
    reader = ImageFolder(
        path,
        (height, width),
        mean=mean,
        scale=scale,
        resize=resize,
        channels="L" if count == 1 else order.upper(),
        layout="NCHW" if is_planar else "NHWC",
        dtype=dtype,
    )
    batch = reader._batch([path])
    return batch.reshape(batch.shape[-len(sizes) :])


def main(path: str, *settings: str) -> None:
    """Prints the array or, with the status 1, what is wrong."""
    file = io.BytesIO()
    try:
        np.save(file, _read(Path(path), *settings))
    except Error as failure:
        sys.stdout.buffer.write(os.fsencode(str(failure)))
        sys.exit(1)
    sys.stdout.buffer.write(file.getbuffer())
