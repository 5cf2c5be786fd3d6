"""INT8 calibrators."""

import contextlib
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .._config import Config
from .._library import MEMORY_DEVICE, CTensor, Error, encode
from ._basics import Dims
from ._enums import CalibrationAlgoType
from ._graph import Graph


class IInt8Calibrator:
    def get_algorithm(self) -> CalibrationAlgoType:
        return CalibrationAlgoType.ENTROPY_CALIBRATION_2

    def get_batch_size(self) -> int:
        return 1

    def get_batch(self, names: list[str]) -> Sequence[Any] | None:
        """Each named input's address on the device, or None at the end."""
        return None

    def read_calibration_cache(self) -> bytes | None:
        return None

    def write_calibration_cache(self, cache: memoryview) -> None:
        pass


class IInt8EntropyCalibrator2(IInt8Calibrator):
    pass


class IInt8EntropyCalibrator(IInt8Calibrator):
    def get_algorithm(self) -> CalibrationAlgoType:
        return CalibrationAlgoType.ENTROPY_CALIBRATION


class IInt8MinMaxCalibrator(IInt8Calibrator):
    def get_algorithm(self) -> CalibrationAlgoType:
        return CalibrationAlgoType.MINMAX_CALIBRATION


class IInt8LegacyCalibrator(IInt8Calibrator):
    def get_algorithm(self) -> CalibrationAlgoType:
        return CalibrationAlgoType.LEGACY_CALIBRATION


def _stated_ranges(graph: Graph) -> bytes:
    """The tensors' dynamic ranges, as lines of a calibration cache."""
    return b"".join(
        encode(f"{name}: {struct.pack('>f', max(map(abs, tensor.dynamic_range)) / 127).hex()}\n")
        for name, tensor in graph.tensors.items()
        if tensor.dynamic_range
    )


@contextlib.contextmanager
def calibrate(
    config: Config,
    graph: Graph,
    calibrator: IInt8Calibrator | None,
    shapes: dict[str, list[Dims]],
    folder: Path,
) -> Iterator[None]:
    """Gives the build in its block a cache, stated ranges, or else the calibrator's batches."""
    cache_file = folder / "calibration"
    cache = bytes(calibrator.read_calibration_cache() or b"") if calibrator else b""
    if cache or not calibrator:
        if (ranges := _stated_ranges(graph)) or cache:
            cache_file.write_bytes((cache or b"TRT-101601-MinMaxCalibration") + b"\n" + ranges)
            config.set("calibration_cache", cache_file)
        yield
        return

    def next_batch(names: Sequence[str], tensors: Sequence[CTensor]) -> bool:
        addresses = calibrator.get_batch(list(names))
        if not addresses:
            return False
        if len(addresses) != len(names):
            raise Error(f"get_batch gave {len(addresses)} addresses for the inputs {list(names)}")
        for name, tensor, address in zip(names, tensors[: len(names)], addresses, strict=True):
            tensor.data, tensor.memory = int(address), MEMORY_DEVICE
            if name in shapes:
                tensor.shape = tuple(shapes[name][1])
        return True

    is_min_max = calibrator.get_algorithm() is CalibrationAlgoType.MINMAX_CALIBRATION
    config.set("calibration_method", "minmax" if is_min_max else "entropy")
    config.set("calibration_cache", cache_file)
    config.set_batches(next_batch)
    yield
    if cache_file.exists():
        calibrator.write_calibration_cache(memoryview(cache_file.read_bytes()))
