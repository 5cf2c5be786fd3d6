"""Sample inputs for calibration and for the accuracy guard."""

import ctypes
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ._images import is_image, read_image
from ._library import CTensor, Error
from ._tensors import dense_array, describe_array, numpy_dtype

Samples = str | os.PathLike[str] | Iterable[Any]

_LARGEST_SCALE = 16  # above this, it is a standard deviation or 255, meant as a divisor


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The files in and below a folder that are not hidden. Links are followed, short of a loop."""
    if (real := folder.resolve()) in above:
        return
    for path in folder.iterdir():
        if not path.name.startswith("."):
            yield from _walk(path, above | {real}) if path.is_dir() else [path]


def _listed(listing: Path) -> list[Path]:
    """A path that is not absolute starts from the list's folder or else from the working one."""
    try:
        text = listing.read_text("utf-8-sig", "surrogateescape")
    except OSError as failure:
        raise Error(f"cannot read calibration data: {failure}") from None
    if "\0" in text:
        raise Error(f"{listing} is not a .npy or .npz file, nor a list of files in UTF-8")
    paths = []
    for line in filter(None, map(str.strip, text.split("\n"))):
        path = Path(os.path.expanduser(line))
        paths.append(listing.parent / path if os.path.exists(listing.parent / path) else path)
        if not os.path.exists(paths[-1]):
            raise Error(f"{listing} lists {line[:200]}, which does not exist")
    return paths


def _files(source: str | os.PathLike[str], wanted: Callable[[Path], bool], kind: str) -> list[Path]:
    """The files that are in a folder, or that a text file lists, or the one that is named."""
    root = Path(source).expanduser()
    if root.is_file():
        found = [root] if wanted(root) else _listed(root)
    elif not root.is_dir():
        raise Error(f"cannot read calibration data: {root} is not a folder or a file")
    else:
        try:
            found = sorted(filter(wanted, _walk(root)))
        except OSError as failure:
            raise Error(f"cannot read calibration data: {failure}") from None
    if not found:
        raise Error(f"the calibration data is empty: {root} holds no {kind}")
    return found


@dataclass(frozen=True)
class ImageFolder:
    """The images in a folder and those below it, as batches of `(pixel - mean) * scale`.

    `folder` may also be a text file that lists the images, one on each line.
    Pixels run from 0 to 255; `mean` and `scale` are one number, or one for each channel. `size` is
    (height, width). `resize` stretches an image to it, crops the middle, or pads with grey.
    With `layout="NHWC"`, `dtype="uint8"`, a mean of 0 and a scale of 1, batches suit an engine
    built with `image_input`.
    """

    folder: str | os.PathLike[str]
    size: tuple[int, int]
    _: KW_ONLY
    mean: float | Sequence[float]
    scale: float | Sequence[float]
    resize: Literal["stretch", "crop", "pad"] = "stretch"
    channels: Literal["RGB", "BGR", "L"] = "RGB"
    layout: Literal["NCHW", "NHWC"] = "NCHW"
    dtype: str = "float32"
    batch_size: int = 1

    def __post_init__(self) -> None:
        for name, allowed in (
            ("resize", ("stretch", "crop", "pad")),
            ("channels", ("RGB", "BGR", "L")),
            ("layout", ("NCHW", "NHWC")),
        ):
            if getattr(self, name) not in allowed:
                raise Error(f"{name} must be one of {', '.join(allowed)}")
        if np.shape(self.size) != (2,) or min(*self.size, self.batch_size) < 1:
            raise Error("size must be (height, width), and it and batch_size must be positive")
        if not {np.size(self.mean), np.size(self.scale)} <= {1, len(self.channels)}:
            raise Error("give one mean and scale, or one for each channel")
        self._check_normalisation()

    def _check_normalisation(self) -> None:
        mean, scale = np.asarray(self.mean, float), np.asarray(self.scale, float)
        if not (np.isfinite(mean).all() and np.isfinite(scale).all() and scale.all()):
            raise Error("mean and scale must be finite, and scale must not be 0")
        if np.issubdtype(self.dtype, np.integer):
            values, limits = (np.arange(256)[:, None] - mean) * scale, np.iinfo(self.dtype)
            if (values != values.round().clip(limits.min, limits.max)).any():
                raise Error(
                    f"{self.dtype} cannot hold (pixel - mean) * scale. An engine built with "
                    "image_input applies them itself, so give mean=0 and scale=1 here"
                )
        elif mean.min() >= 0 and 0 < mean.max() < 1:
            raise Error(
                f"mean={self.mean} is for pixels from 0 to 1, but they run to 255: for "
                "torchvision's Normalize(mean, std), give 255 * mean and scale=1 / (255 * std)"
            )
        elif np.abs(scale).min() > _LARGEST_SCALE:
            raise Error(f"scale={self.scale} multiplies the pixels: to divide, give 1 / that")

    def paths(self) -> list[Path]:
        return _files(self.folder, is_image, "images")

    def __len__(self) -> int:
        return -(-len(self.paths()) // self.batch_size)

    def __iter__(self) -> Iterator[NDArray[Any]]:
        paths = self.paths()
        for first in range(0, len(paths), self.batch_size):
            yield self._batch(paths[first : first + self.batch_size])

    def _batch(self, paths: list[Path]) -> NDArray[Any]:
        pixels = np.stack([self._read(path) for path in paths])
        batch: NDArray[Any] = (pixels - np.asarray(self.mean, float)) * self.scale
        batch = batch.astype(self.dtype)
        return batch.transpose(0, 3, 1, 2) if self.layout == "NCHW" else batch

    def _read(self, path: Path) -> NDArray[np.uint8]:
        from PIL import Image, ImageOps

        image = read_image(path, "L" if self.channels == "L" else "RGB")
        size, method = (self.size[1], self.size[0]), Image.Resampling.BILINEAR
        if self.resize == "stretch":
            image = image.resize(size, method)
        elif self.resize == "crop":
            image = ImageOps.fit(image, size, method)
        else:
            image = ImageOps.pad(image, size, method, color="#727272")
        pixels = np.atleast_3d(np.asarray(image))
        return pixels[..., ::-1] if self.channels == "BGR" else pixels


def _is_array(path: Path) -> bool:
    return path.suffix.lower() in {".npy", ".npz"}


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _holds_arrays(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(6).startswith((b"\x93NUMPY", b"PK\3\4", b"PK\5\6"))


def _load(path: Path) -> Any:
    try:
        if not _holds_arrays(path):
            raise ValueError("it is not a .npy or .npz file; for images, use an ImageFolder")
        content = np.load(path)
        if isinstance(content, np.ndarray):
            return content
        with content:
            return dict(content)
    except Exception as failure:  # NumPy and zipfile raise many kinds for a damaged file
        raise Error(f"cannot read {path}: {failure}") from None


def _without_labels(sample: Any, ranks: list[int]) -> Any:
    """What a DataLoader gives as (inputs, label), or as (inputs,)."""
    if not (isinstance(sample, list | tuple) and sample):
        return sample
    first = sample[0]
    return first if isinstance(first, Mapping) or [getattr(first, "ndim", -1)] == ranks else sample


class BatchReader:
    """Fills in the library's tensors from each sample in turn.

    A sample is a mapping from input names to arrays, or one array for a model with one input, or
    a file of either. Labels may follow it in a tuple.
    """

    def __init__(self, samples: Samples) -> None:
        self._arrays: list[NDArray[Any]] = []
        self.source: Path | None = None  # the file that was read last
        self.paths = samples.paths() if isinstance(samples, ImageFolder) else []
        if isinstance(samples, Mapping):
            samples = [samples]
        if isinstance(samples, str | os.PathLike):
            path = Path(samples).expanduser()
            is_one = path.is_file() and os.access(path, os.R_OK) and _holds_arrays(path)
            samples = [path] if is_one else _files(path, _is_array, ".npy or .npz file")
        if isinstance(samples, list | tuple) and all(map(_is_path, samples)):
            self.paths = [Path(path).expanduser() for path in samples]
        if isinstance(samples, Iterable):
            try:
                self.expected = len(samples) if isinstance(samples, Sized) else 0
            except TypeError:  # a DataLoader over a stream has __len__, but no length
                self.expected = 0
            self._samples = iter(samples)
        else:
            raise Error(
                "calibration must be a folder, or an iterable of arrays or of dicts of them"
            )

    def __call__(self, names: list[str], tensors: "ctypes._Pointer[CTensor]") -> bool:
        end = object()
        self.source = None
        sample: Any = next(self._samples, end)
        if sample is end:
            return False
        if _is_path(sample):
            self.source = Path(sample).expanduser()
            sample = _load(self.source)
            if isinstance(sample, Mapping) and len(sample) == len(names) == 1:
                (sample,) = sample.values()
        sample = _without_labels(sample, [tensors[i].rank for i in range(len(names))])
        if isinstance(sample, list) and len({getattr(item, "ndim", 0) for item in sample}) > 1:
            sample = tuple(sample)
        if not isinstance(sample, Mapping):
            if len(names) != 1 or isinstance(sample, tuple):
                raise Error(
                    f"give each calibration sample as a dict with the inputs {names}, "
                    "each with its batch axis"
                )
            sample = {names[0]: sample}
        self._arrays = []
        for i, name in enumerate(names):
            if name not in sample:
                raise Error(
                    f'{self.source or "a calibration sample"} lacks input "{name}": '
                    f"it has {list(sample)}"
                )
            value = sample[name]
            value = value.detach().cpu() if hasattr(value, "detach") else value
            wanted = numpy_dtype(tensors[i].dtype)
            array = dense_array(name, value, wanted)
            is_narrower = array.dtype == np.float16 and wanted in (np.float32, np.float64)
            self._arrays.append(array.astype(wanted) if is_narrower else array)
            tensors[i] = describe_array(name, self._arrays[-1])
        return True
