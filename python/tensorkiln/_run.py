"""One run of an engine: binding the caller's arrays to a context, and collecting the outputs."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from . import _dlpack
from ._library import MEMORY_DEVICE, MEMORY_HOST, CTensor, Error, Handle, encode, library
from ._tensors import (
    DTYPE_NAMES,
    Signature,
    byte_size,
    copy_to_array,
    dense_array,
    describe_array,
    dtype_name,
    make_tensor,
    numpy_dtype,
)


def stream_handle(stream: Any) -> int:
    """The CUstream of an integer, or of a stream of PyTorch, CuPy, PyCUDA or cuda-python."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for attribute in ("cuda_stream", "ptr", "handle"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    return int(stream or 0)


def _is_torch(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


class HostArrays:
    """Binds and makes NumPy arrays. Its subclasses add tensors on a GPU."""

    memory = MEMORY_HOST

    def __init__(self, engine: Handle, gpu: int | None, stream: Any) -> None:
        self.engine = engine
        self.gpu = gpu
        self.stream = None if stream is None else stream_handle(stream)
        self.borrowed: list[object] = []

    def input(self, name: str, value: Any, signature: Signature) -> CTensor:
        array = dense_array(name, value.detach() if _is_torch(value) else value, signature.dtype)
        self.borrowed.append(array)
        return describe_array(name, array)

    def output(self, name: str, value: Any) -> CTensor:
        array = value.detach().numpy() if _is_torch(value) else value
        if not isinstance(array, np.ndarray) or not array.flags.carray:
            raise Error(f'output "{name}" must be a contiguous array that can be written')
        return describe_array(name, array)

    def empty(self, like: CTensor) -> tuple[Any, int]:
        array = np.empty(like.sizes, numpy_dtype(like.dtype))
        return array, array.ctypes.data

    def copy(self, tensor: CTensor) -> Any:
        return copy_to_array(tensor)

    def launch(self, context: Handle) -> None:
        if self.stream is None:
            library.kiln_context_run(context)
        else:
            library.kiln_context_enqueue(context, self.stream)


class DLPackArrays(HostArrays):
    memory = MEMORY_DEVICE

    def __init__(self, engine: Handle, gpu: int, stream: Any) -> None:
        super().__init__(engine, gpu, stream or 0)
        self.waits = stream is None

    def input(self, name: str, value: Any, signature: Signature) -> CTensor:
        on_host = _dlpack.gpu_of(value) is None
        return super().input(name, value, signature) if on_host else self.borrow(name, value)

    def output(self, name: str, value: Any) -> CTensor:
        on_host = _dlpack.gpu_of(value) is None
        return super().output(name, value) if on_host else self.borrow(name, value)

    def borrow(self, name: str, value: Any) -> CTensor:
        tensor, capsule = _dlpack.borrow(name, value, self.stream or 0)
        self.borrowed.append(capsule)
        return tensor

    def empty(self, like: CTensor) -> tuple[Any, int]:
        array = _dlpack.DeviceArray(self.engine, self.gpu or 0, like, self.stream or 0)
        return array, array.data_ptr()

    def copy(self, tensor: CTensor) -> Any:
        array, address = self.empty(tensor)
        library.kiln_engine_copy(self.engine, address, tensor.data, byte_size(tensor), self.stream)
        return array

    def launch(self, context: Handle) -> None:
        super().launch(context)
        if self.waits:
            library.kiln_engine_copy(self.engine, None, None, 0, self.stream)


class TorchArrays(DLPackArrays):
    """Behaves as one of PyTorch's own operators: on its current stream, and with its allocator."""

    def __init__(self, engine: Handle, gpu: int, stream: Any) -> None:
        self.torch = sys.modules["torch"]
        self.current = self.torch.cuda.current_stream(gpu)
        super().__init__(engine, gpu, self.current.cuda_stream if stream is None else stream)
        self.side = None
        if self.stream != self.current.cuda_stream:
            cuda = self.torch.cuda
            self.side = (
                cuda.ExternalStream(self.stream, gpu) if self.stream else cuda.default_stream(gpu)
            )

    def input(self, name: str, value: Any, signature: Signature) -> CTensor:
        if _is_torch(value) and value.is_cuda:
            return self.borrow(name, value.contiguous())
        return super().input(name, value, signature)

    def borrow(self, name: str, value: Any) -> CTensor:
        if not _is_torch(value):
            return super().borrow(name, value)
        if not value.is_contiguous():
            raise Error(f'"{name}" is not contiguous; pass a contiguous copy')
        self.keep(value)
        return make_tensor(
            name, dtype_name(value.dtype), value.shape, value.data_ptr(), MEMORY_DEVICE
        )

    def keep(self, tensor: Any) -> None:
        self.borrowed.append(tensor)
        if self.side is not None:
            tensor.record_stream(self.side)

    def empty(self, like: CTensor) -> tuple[Any, int]:
        dtype = getattr(self.torch, DTYPE_NAMES[like.dtype])
        tensor = self.torch.empty(like.sizes, dtype=dtype, device=self.current.device)
        self.keep(tensor)
        return tensor, tensor.data_ptr()

    def launch(self, context: Handle) -> None:
        if self.side is not None:
            self.side.wait_stream(self.current)
        super().launch(context)


def arrays_for(
    engine: Handle, gpu: int | None, stream: Any, *given: Mapping[str, Any]
) -> HostArrays:
    """Puts new outputs on the GPU if any tensor given is there, and of its kind."""
    kind: type[DLPackArrays] | None = None
    for tensors in given:
        for name, value in tensors.items():
            is_torch = _is_torch(value)
            holder = (
                (value.get_device() if value.is_cuda else None)
                if is_torch
                else _dlpack.gpu_of(value)
            )
            if holder is None:
                continue
            if holder != gpu:
                device = "the CPU" if gpu is None else f"cuda:{gpu}"
                raise Error(f'"{name}" is on cuda:{holder}, but the engine is on {device}')
            kind = TorchArrays if is_torch else kind or DLPackArrays
    return (
        kind(engine, gpu, stream) if kind and gpu is not None else HostArrays(engine, gpu, stream)
    )


def bind_inputs(
    context: Handle,
    arrays: HostArrays,
    inputs: Mapping[str, Any],
    signatures: Mapping[str, Signature],
) -> None:
    for name, value in inputs.items():
        tensor = arrays.input(name, value, signatures[name])
        library.kiln_context_set_input(context, encode(name), tensor)


def _check_output(name: str, given: CTensor, wanted: CTensor) -> None:
    if -1 in wanted.sizes:
        raise Error(f'output "{name}" cannot be preallocated, since the data decides its size')
    if (given.dtype, given.sizes) != (wanted.dtype, wanted.sizes):
        raise Error(
            f'output "{name}" is {DTYPE_NAMES[wanted.dtype]} {list(wanted.sizes)}, '
            f"but the array given for it is {DTYPE_NAMES[given.dtype]} {list(given.sizes)}"
        )


def bind_output(context: Handle, arrays: HostArrays, name: str, given: Any) -> Any:
    """The array that the run will fill, or None if only the run can tell its size."""
    key = encode(name)
    wanted = CTensor()
    library.kiln_context_get_output(context, key, wanted)
    if given is not None:
        tensor = arrays.output(name, given)
        _check_output(name, tensor, wanted)
        library.kiln_context_set_output(context, key, tensor.data, byte_size(tensor), tensor.memory)
        return given
    if -1 in wanted.sizes:
        library.kiln_context_set_output(context, key, None, 0, arrays.memory)
        return None
    array, address = arrays.empty(wanted)
    library.kiln_context_set_output(context, key, address, byte_size(wanted), arrays.memory)
    return array


def collect_output(context: Handle, arrays: HostArrays, name: str) -> Any:
    tensor = CTensor()
    library.kiln_context_get_output(context, encode(name), tensor)
    return arrays.copy(tensor)
