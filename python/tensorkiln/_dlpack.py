"""GPU tensors in and out through DLPack, without a copy."""

import ctypes
import types
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._library import MEMORY_DEVICE, Allocation, CTensor, Error, Handle, library
from ._tensors import DTYPE_NAMES, byte_size, make_tensor, numpy_dtype

_CUDA, _CUDA_MANAGED = 2, 13
_LEGACY_STREAM = 1  # DLPack's name for stream 0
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


def gpu_of(value: Any) -> int | None:
    """The ordinal of the GPU that holds `value`, or None if the host does."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return None
    kind, ordinal = value.__dlpack_device__()
    return int(ordinal) if kind in (_CUDA, _CUDA_MANAGED) else None


def _is_dense(shape: list[int], strides: list[int]) -> bool:
    step = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != step:
            return 0 in shape
        step *= size
    return True


def borrow(name: str, value: Any, stream: int) -> tuple[CTensor, object]:
    """A GPU tensor, made ready for `stream`, and the capsule that keeps it alive."""
    capsule = value.__dlpack__(stream=stream or _LEGACY_STREAM)
    tensor = _tensor_in(capsule)
    shape = tensor.shape[: tensor.rank]
    if tensor.strides and not _is_dense(shape, tensor.strides[: tensor.rank]):
        raise Error(f'"{name}" is not contiguous; pass a contiguous copy')
    dtype = _TYPES.get((tensor.code, tensor.bits), f"{tensor.code}:{tensor.bits} of DLPack")
    address = (tensor.data or 0) + tensor.byte_offset
    return make_tensor(name, dtype, shape, address, MEMORY_DEVICE), capsule


class DeviceArray:
    """An output in GPU memory. Any library's `from_dlpack` takes it without a copy."""

    def __init__(self, engine: Handle, gpu: int, like: CTensor, stream: int) -> None:
        self.shape = like.sizes
        self.dtype = numpy_dtype(like.dtype)
        self._type_name = DTYPE_NAMES[like.dtype]
        self._engine = engine
        self._gpu = gpu
        self._stream = stream
        self._memory = Allocation(engine, max(byte_size(like), 1))

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device='cuda:{self._gpu}')"

    def data_ptr(self) -> int:
        return self._memory.address

    def numpy(self) -> NDArray[Any]:
        """Waits for the run, and copies the result to the host."""
        array = np.empty(self.shape, self.dtype)
        library.kiln_engine_copy(
            self._engine, array.ctypes.data, self.data_ptr(), array.nbytes, self._stream
        )
        return array

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self._gpu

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
        if stream != -1 and (stream or _LEGACY_STREAM) != (self._stream or _LEGACY_STREAM):
            library.kiln_engine_copy(self._engine, None, None, 0, self._stream)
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
