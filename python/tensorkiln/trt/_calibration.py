"""INT8 calibrators."""

import re
import struct
from collections.abc import Sequence
from typing import Any

from .._config import Config
from .._library import MEMORY_DEVICE, CTensor, Error, encode
from ._basics import Dims
from ._enums import CalibrationAlgoType
from ._graph import Graph

_SMALLEST_SCALE = 1e-14  # for a range of zero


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


def stated_scales(graph: Graph) -> dict[str, float]:
    """Ranges are symmetric, and the code 127 stands for the larger bound."""
    return {
        name: max(map(abs, tensor.dynamic_range)) / 127
        for name, tensor in graph.tensors.items()
        if tensor.dynamic_range
    }


def with_scales(cache: bytes, scales: dict[str, float]) -> bytes:
    """A calibration cache in which these scales win, as its last lines."""
    lines = (f"{name}: {struct.pack('>f', scale).hex()}\n" for name, scale in scales.items())
    return (cache or b"TRT-101601-MinMaxCalibration") + b"\n" + encode("".join(lines))


def scale_in(cache: bytes, name: str) -> float:
    found = re.findall(rb"^%s: *([0-9a-fA-F]{1,8})\s*$" % re.escape(encode(name)), cache, re.M)
    if not found:
        raise Error(f'"{name}" is an INT8 input or output, so it needs a dynamic_range')
    (scale,) = struct.unpack(">f", int(found[-1], 16).to_bytes(4, "big"))
    return max(float(scale), _SMALLEST_SCALE)


def set_calibrator(
    config: Config, calibrator: IInt8Calibrator, shapes: dict[str, list[Dims]]
) -> None:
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
    config.set_batches(next_batch)
