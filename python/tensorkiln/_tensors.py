"""Element types, and NumPy arrays as kiln_tensors."""

import ctypes
import functools
import importlib
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._library import MAX_RANK, MEMORY_HOST, CTensor, Error, decode

# NumPy's and PyTorch's names for the types, with ONNX's numbers.
DTYPE_CODES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "uint16": 4,
    "int16": 5,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "uint32": 12,
    "uint64": 13,
    "bfloat16": 16,
    "float8_e4m3fn": 17,
    "float8_e5m2": 19,
    "uint4": 21,
    "int4": 22,
}
DTYPE_NAMES = {code: name for name, code in DTYPE_CODES.items()}


# An element type's code, a shape, and whether the data is in the host's memory or the device's.
Form = tuple[int, tuple[int, ...], int]
ABSENT: Form = (0, (), 0)


class Signature(NamedTuple):
    """The type and shape of an input or output. An open size is -1."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]


@functools.cache
def numpy_dtype(code: int) -> np.dtype[Any]:
    name = DTYPE_NAMES[code]
    return np.dtype(
        name
        if code < DTYPE_CODES["bfloat16"]
        else getattr(importlib.import_module("ml_dtypes"), name)
    )


@functools.cache
def dtype_name(dtype: object) -> str:
    """The name of a NumPy or PyTorch type, cached because NumPy is slow to make it."""
    return str(dtype).removeprefix("torch.")


def byte_size(tensor: CTensor) -> int:
    return math.prod(tensor.sizes) * numpy_dtype(tensor.dtype).itemsize


def make_form(name: str, dtype: str, shape: Any, memory: int) -> Form:
    if dtype not in DTYPE_CODES:
        raise Error(f'"{name}" has type {dtype}, which is not a type of tensor')
    if len(shape) > MAX_RANK:
        raise Error(f'"{name}" has {len(shape)} dimensions, and the limit is {MAX_RANK}')
    return DTYPE_CODES[dtype], tuple(shape), memory


def array_form(name: str, array: NDArray[Any]) -> Form:
    return make_form(name, dtype_name(array.dtype), array.shape, MEMORY_HOST)


def make_tensor(name: str, dtype: str, shape: Any, address: int | None, memory: int) -> CTensor:
    code, sizes, _ = make_form(name, dtype, shape, memory)
    return CTensor(code, len(sizes), sizes, address, memory)


def describe_array(name: str, array: NDArray[Any]) -> CTensor:
    return make_tensor(name, dtype_name(array.dtype), array.shape, array.ctypes.data, MEMORY_HOST)


def _converted(array: NDArray[Any], wanted: np.dtype[Any]) -> NDArray[Any]:
    """Floats may be rounded, but no number may wrap round or cease to be finite."""
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(wanted, order="C")
        if "float" in wanted.name:
            lost = np.isfinite(array) & ~np.isfinite(result) | np.isinf(array) & np.isnan(result)
        else:
            lost = (result.astype(array.dtype) != array) | (array < 0) & (wanted.name[0] == "u")
            lost |= (result.astype(np.float64) < 0) & (array >= 0)
    if lost.any():
        raise ValueError(f"{array[lost].flat[0]} is out of that type's range")
    return result


def _has_masked(value: Any) -> bool:
    if isinstance(value, np.ma.MaskedArray):
        return bool(np.ma.is_masked(value))
    is_nested = isinstance(value, list | tuple) and value and hasattr(value[0], "__len__")
    return bool(is_nested) and any(map(_has_masked, value))


def _conformed(value: Any, wanted: np.dtype[Any]) -> NDArray[Any]:
    if type(value) is not np.ndarray and _has_masked(value):
        raise ValueError("it has masked elements; choose their values with its filled()")
    array = np.asarray(value)
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    if dtype != wanted:
        is_untyped = not hasattr(value, "dtype") and isinstance(value, int | list | tuple | range)
        if is_untyped and not array.size:
            return np.empty(array.shape, wanted)
        if (dtype == np.float64 and "float" in wanted.name) or (
            is_untyped and dtype.kind in "iu" and wanted.kind != "b"
        ):
            return _converted(array, wanted)
    if array.flags.aligned:
        return np.asarray(array, dtype, "C")
    return np.array(array, dtype, order="C")


def dense_array(name: str, value: Any, wanted: np.dtype[Any]) -> NDArray[Any]:
    """`value` in C order and native bytes, copied only if it must be.

    Float64, which NumPy makes unasked, serves for any float type, and lists of integers for any
    numeric type, if their values are in its range. Other types are left for the engine to refuse.
    """
    try:
        array = _conformed(value, wanted)
    except (TypeError, ValueError, OverflowError) as failure:
        raise Error(f'input "{name}" is not an array of {wanted}: {failure}') from None
    if dtype_name(array.dtype) == "int4":
        # ml_dtypes leaves the high bits clear; Kiln extends the sign.
        return array.astype(np.int8).view(array.dtype)
    return array


def copy_to_array(tensor: CTensor) -> NDArray[Any]:
    """A copy of a tensor in host memory."""
    array = np.empty(tensor.sizes, numpy_dtype(tensor.dtype))
    ctypes.memmove(array.ctypes.data, tensor.data, array.nbytes)
    return array


def read_signatures(tensor_at: Any, engine: object) -> dict[str, Signature]:
    signatures: dict[str, Signature] = {}
    tensor = CTensor()
    index = 0
    while (name := tensor_at(engine, index, tensor)) is not None:
        signatures[decode(name)] = Signature(numpy_dtype(tensor.dtype), tensor.sizes)
        index += 1
    return signatures
