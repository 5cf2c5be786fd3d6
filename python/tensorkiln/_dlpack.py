"""GPU tensors in and out without a copy, through DLPack or __cuda_array_interface__."""

import ctypes
import math
import threading
import types
import weakref
from collections.abc import Sequence
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._library import MEMORY_DEVICE, Allocation, Error, Handle, library
from ._pool import LEGACY_STREAM, PER_THREAD_STREAM, ContextPool
from ._tensors import DTYPE_NAMES, Form, dtype_name, make_form, numpy_dtype

_CUDA, _CUDA_MANAGED = 2, 13
_TYPES = {
    **{(0, bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    (4, 16): "bfloat16",
    (6, 8): "bool",
    (10, 8): "float8_e4m3fn",
    (12, 8): "float8_e5m2",
}
_TYPE_CODES = {name: code for (code, _), name in _TYPES.items()}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("rank", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_in(capsule: object) -> _DLTensor:
    return _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))


def is_on_gpu(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return False
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] in (_CUDA, _CUDA_MANAGED)
    return hasattr(value, "__cuda_array_interface__")


def gpu_of(name: str, value: Any, engine_gpu: int | None) -> int:
    """The ordinal of the GPU that holds `value`."""
    if hasattr(value, "__dlpack_device__"):
        return int(value.__dlpack_device__()[1])
    if engine_gpu is None:
        raise Error(f'"{name}" is on a GPU, but the engine is on the CPU')
    interface = value.__cuda_array_interface__
    if 0 in interface["shape"]:
        return engine_gpu
    ordinal = c_int32()
    library.kiln_gpu_of(int(interface["data"][0]), ordinal)
    if ordinal.value < 0:
        raise Error(f'the __cuda_array_interface__ of "{name}" does not point to GPU memory')
    return ordinal.value


def _demand_dense(name: str, shape: Sequence[int], strides: Sequence[int], step: int) -> None:
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != step and 0 not in shape:
            raise Error(f'"{name}" is not contiguous; pass a contiguous copy')
        step *= size


def _borrow_by_dlpack(name: str, value: Any, stream: int) -> tuple[Form, int, object]:
    capsule = value.__dlpack__(stream=stream)
    tensor = _tensor_in(capsule)
    shape = tensor.shape[: tensor.rank]
    if tensor.strides:
        _demand_dense(name, shape, tensor.strides[: tensor.rank], 1)
    dtype = _TYPES.get((tensor.code, tensor.bits), f"{tensor.code}:{tensor.bits} of DLPack")
    if tensor.lanes != 1:
        dtype += f" x {tensor.lanes}"
    address = (tensor.data or 0) + tensor.byte_offset
    return make_form(name, dtype, shape, MEMORY_DEVICE), address, capsule


def borrow(
    name: str, value: Any, engine: Handle, stream: int, *, is_written: bool
) -> tuple[Form, int, object]:
    """A GPU tensor, made ready for `stream`: its form, its address, and what keeps it alive."""
    stream = stream or LEGACY_STREAM
    if hasattr(value, "__dlpack_device__"):
        return _borrow_by_dlpack(name, value, stream)
    interface = value.__cuda_array_interface__
    dtype, shape = np.dtype(interface["typestr"]), tuple(map(int, interface["shape"]))
    address, is_read_only = interface["data"]
    if interface.get("strides") is not None:
        _demand_dense(name, shape, interface["strides"], dtype.itemsize)
    if interface.get("mask") is not None:
        raise Error(f'"{name}" has a mask; pass an array with those elements filled in')
    if is_written and is_read_only:
        raise Error(f'output "{name}" must be a contiguous array that can be written')
    maker = interface.get("stream")
    if maker is not None and (maker or LEGACY_STREAM) != stream:
        library.kiln_engine_copy(engine, None, None, 0, maker)
    return make_form(name, dtype_name(dtype), shape, MEMORY_DEVICE), int(address or 0), value


class Source:
    """The run that fills a DeviceArray."""

    def __init__(self, pool: ContextPool, gpu: int, stream: int, stream_owner: object) -> None:
        self.engine = pool.engine
        self.gpu = gpu
        self._pool = weakref.ref(pool)
        self._stream = stream or LEGACY_STREAM
        self._stream_owner = stream_owner  # which may destroy the stream when it dies
        self._thread = threading.current_thread()

    def stream(self) -> int:
        """One whose work follows the run. The legacy stream follows each thread's own."""
        is_foreign = self._thread is not threading.current_thread()
        return LEGACY_STREAM if self._stream == PER_THREAD_STREAM and is_foreign else self._stream

    def check(self) -> None:
        if pool := self._pool():
            pool.check()


class DeviceArray:
    """An output in GPU memory. Any library's `from_dlpack` takes it without a copy."""

    def __init__(self, source: Source, dtype: int, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.dtype = numpy_dtype(dtype)
        self.memory = Allocation(source.engine, max(math.prod(shape) * self.dtype.itemsize, 1))
        self._type_name = DTYPE_NAMES[dtype]
        self._source = source

    def __repr__(self) -> str:
        device = f"cuda:{self._source.gpu}"
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device='{device}')"

    def data_ptr(self) -> int:
        return self.memory.address

    def numpy(self) -> NDArray[Any]:
        """Waits for the run, and copies the result to the host."""
        array = np.empty(self.shape, self.dtype)
        self._fetch(array)
        return array

    def _fetch(self, array: NDArray[Any]) -> None:
        source = self._source
        library.kiln_engine_copy(
            source.engine, array.ctypes.data, self.data_ptr(), array.nbytes, source.stream()
        )
        source.check()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.dtype.isbuiltin != 1:
            raise AttributeError(f"__cuda_array_interface__ has no {self._type_name}")
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (0 if 0 in self.shape else self.data_ptr(), False),
            "stream": self._source.stream(),
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self._source.gpu

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a DeviceArray is only shared in place; numpy() copies it")
        if self._type_name not in _TYPE_CODES:
            raise BufferError(f"DLPack has no unpacked {self._type_name}; numpy() copies it")
        if stream != -1 and (stream or LEGACY_STREAM) != self._source.stream():
            self._fetch(np.empty(1, np.uint8))
        # NumPy makes the capsule, because its deleter is C and so may run at any time. It never
        # reads the memory, and the device and type are put right afterwards.
        layout = {
            "version": 3,
            "shape": self.shape,
            "typestr": f"u{self.dtype.itemsize}",
            "data": (self.data_ptr(), False),
        }
        view = np.asarray(types.SimpleNamespace(__array_interface__=layout, owner=self))
        capsule = view.__dlpack__()
        tensor = _tensor_in(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        tensor.code = _TYPE_CODES[self._type_name]
        return capsule
