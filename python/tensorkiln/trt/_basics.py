"""Shapes, weights, loggers, and TensorRT's way of failing: a log line, and None or False."""

import ctypes
import functools
import logging
import math
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._library import Error
from .._tensors import DTYPE_NAMES, numpy_dtype
from ._enums import KILN_TYPES, DataType, Severity

_P = ParamSpec("_P")
_R = TypeVar("_R")
_F = TypeVar("_F")
_Self = TypeVar("_Self")
_Owner = TypeVar("_Owner", bound="Reporter")

_TRT_TYPES = {code: dtype for dtype, code in KILN_TYPES.items()}
_SEVERITIES = {
    logging.WARNING: Severity.WARNING,
    logging.INFO: Severity.INFO,
    logging.DEBUG: Severity.VERBOSE,
}


def trt_dtype(code: int) -> DataType:
    if code not in _TRT_TYPES:
        raise Error(f"TensorRT's API has no name for {DTYPE_NAMES[code]}; use tensorkiln's own")
    return _TRT_TYPES[code]


def nptype(trt_type: DataType) -> Any:
    return numpy_dtype(KILN_TYPES[trt_type]).type


def volume(iterable: Iterable[int]) -> int:
    return math.prod(iterable)


class Dims(list[int]):
    """A shape, which equals a tuple or a list of the same sizes, and prints as a tuple."""

    MAX_DIMS = 8

    def __init__(self, *sizes: Any) -> None:
        is_sequence = len(sizes) == 1 and isinstance(sizes[0], Iterable)
        super().__init__(map(int, sizes[0] if is_sequence else sizes))

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return repr(tuple(self))


class Weights:
    """An array, which is shared rather than copied; or a type, an address and a count; or,
    given a type or nothing, no weights."""

    def __init__(self, a: Any = DataType.FLOAT, ptr: int = 0, count: int = 0) -> None:
        if isinstance(a, DataType):
            memory: Any = (ctypes.c_char * (count * a.itemsize)).from_address(ptr) if count else b""
            a = np.frombuffer(memory, nptype(a))
        self._array = np.ravel(a)
        self.size = self._array.size
        self.nbytes = self._array.nbytes

    @property
    def dtype(self) -> DataType:
        return next(dtype for dtype in DataType if self._array.dtype == nptype(dtype))

    def __len__(self) -> int:
        return self.size

    def numpy(self) -> NDArray[Any]:
        return self._array


def flat_array(weights: Any) -> NDArray[Any]:
    """Weights, an array or None, as one dimension. TensorRT has no float64."""
    array = (
        weights.numpy()
        if isinstance(weights, Weights)
        else np.ravel(() if weights is None else weights)
    )
    return array.astype(np.float32) if array.dtype == np.float64 else array


class Scoped:
    """TensorRT's objects work in `with`, and leaving the block frees nothing."""

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass


class IHostMemory(bytes, Scoped):
    dtype = DataType.INT8

    @property
    def nbytes(self) -> int:
        return len(self)


class ILogger(Scoped):
    INTERNAL_ERROR = Severity.INTERNAL_ERROR
    ERROR = Severity.ERROR
    WARNING = Severity.WARNING
    INFO = Severity.INFO
    VERBOSE = Severity.VERBOSE

    def log(self, severity: Severity, msg: str) -> None:
        raise NotImplementedError

    Severity = Severity


class Logger(ILogger):
    def __init__(self, min_severity: Severity = Severity.WARNING) -> None:
        self.min_severity = min_severity

    def log(self, severity: Severity, msg: str) -> None:
        if severity <= self.min_severity:
            line = f"{time.strftime('[%m/%d/%Y-%H:%M:%S]')} [Kiln] [{'FEWIV'[severity]}] {msg}"
            print(line, file=sys.stderr if severity <= Severity.WARNING else sys.stdout)


class Reporter(Scoped):
    def __init__(self, logger: ILogger) -> None:
        self.logger = logger
        self.error_recorder = None

    def _log(self, level: int, message: str) -> None:
        self.logger.log(_SEVERITIES[level], message)


def fails_with(
    result: _F,
) -> Callable[[Callable[Concatenate[_Owner, _P], _R]], Callable[Concatenate[_Owner, _P], _R | _F]]:
    """Makes a method log an Error and return `result`."""

    def decorate(
        method: Callable[Concatenate[_Owner, _P], _R],
    ) -> Callable[Concatenate[_Owner, _P], _R | _F]:
        @functools.wraps(method)
        def call(self: _Owner, /, *arguments: _P.args, **keywords: _P.kwargs) -> _R | _F:
            try:
                return method(self, *arguments, **keywords)
            except Error as failure:
                self.logger.log(Severity.ERROR, str(failure))
                return result

        return call

    return decorate


class Flags:
    """A set of an enumeration's members, held as the bits of `flags`."""

    flags = 0

    def set_flag(self, flag: Any) -> None:
        self.flags |= 1 << int(flag)

    def clear_flag(self, flag: Any) -> None:
        self.flags &= ~(1 << int(flag))

    def get_flag(self, flag: Any) -> bool:
        return bool(self.flags >> int(flag) & 1)
