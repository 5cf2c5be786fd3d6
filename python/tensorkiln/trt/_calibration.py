"""INT8 calibrators."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .._config import Config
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


@contextlib.contextmanager
def calibrate(
    config: Config,
    graph: Graph,
    calibrator: IInt8Calibrator | None,
    shapes: dict[str, list[Dims]],
    folder: Path,
) -> Iterator[None]:
    yield
