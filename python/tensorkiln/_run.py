"""One run of an engine: binding the caller's arrays to a context, and collecting the outputs."""

import functools
import sys
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from . import _dlpack
from ._context import Context
from ._library import MEMORY_DEVICE, MEMORY_HOST, CTensor, Error, library
from ._pool import Capture, ContextPool
from ._tensors import (
    ABSENT,
    DTYPE_NAMES,
    Form,
    Signature,
    array_form,
    byte_size,
    copy_to_array,
    dense_array,
    dtype_name,
    make_form,
    numpy_dtype,
)

Located = tuple[Form, int]  # with its address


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

    def __init__(self, pool: ContextPool, gpu: int | None, stream: Any) -> None:
        self.pool = pool
        self.gpu = gpu
        self.stream = None if stream is None else stream_handle(stream)
        self.borrowed: list[object] = []

    def input(self, name: str, value: Any, signature: Signature) -> Located:
        array = dense_array(name, value.detach() if _is_torch(value) else value, signature.dtype)
        self.borrowed.append(array)
        return array_form(name, array), array.ctypes.data

    def output(self, name: str, value: Any) -> Located:
        array = value.detach().numpy() if _is_torch(value) else value
        if not isinstance(array, np.ndarray) or not array.flags.carray:
            raise Error(f'output "{name}" must be a contiguous array that can be written')
        return array_form(name, array), array.ctypes.data

    def empty(self, dtype: int, shape: tuple[int, ...]) -> tuple[Any, int]:
        array = np.empty(shape, numpy_dtype(dtype))
        return array, array.ctypes.data

    def copy(self, tensor: CTensor) -> Any:
        return copy_to_array(tensor)

    def prepare_stream(self) -> Hashable:
        """Once the inputs are ready: the stream that the run may be left on, for the pool."""
        return None

    def launch(self, context: Context) -> None:
        if self.stream is None:
            context.run()
        else:
            context.enqueue(self.stream)


class DeviceArrays(HostArrays):
    memory = MEMORY_DEVICE

    def __init__(self, pool: ContextPool, gpu: int, stream: Any) -> None:
        super().__init__(pool, gpu, stream or 0)
        self.given_stream = stream

    def input(self, name: str, value: Any, signature: Signature) -> Located:
        if _dlpack.is_on_gpu(value):
            return self.borrow(name, value, is_written=False)
        return super().input(name, value, signature)

    def output(self, name: str, value: Any) -> Located:
        if _dlpack.is_on_gpu(value):
            return self.borrow(name, value, is_written=True)
        return super().output(name, value)

    def borrow(self, name: str, value: Any, *, is_written: bool) -> Located:
        form, address, owner = _dlpack.borrow(
            name, value, self.pool.engine, self.stream or 0, is_written=is_written
        )
        self.borrowed.append(owner)
        return form, address

    def empty(self, dtype: int, shape: tuple[int, ...]) -> tuple[Any, int]:
        source = _dlpack.Source(self.pool, self.gpu or 0, self.stream or 0, self.given_stream)
        array = _dlpack.DeviceArray(source, dtype, shape)
        self.borrowed.append(array.memory)
        return array, array.data_ptr()

    def copy(self, tensor: CTensor) -> Any:
        array, address = self.empty(tensor.dtype, tensor.sizes)
        size = byte_size(tensor)
        library.kiln_engine_copy(self.pool.engine, address, tensor.data, size, self.stream)
        return array

    def prepare_stream(self) -> Hashable:
        return self.pool.identify(self.stream or 0)

    def launch(self, context: Context) -> None:
        context.enqueue(self.stream or 0)
        if self.given_stream is None:
            library.kiln_context_wait(context.handle, self.stream)


@functools.cache
def _torch_dtype(code: int) -> Any:
    return getattr(sys.modules["torch"], DTYPE_NAMES[code])


class TorchArrays(DeviceArrays):
    """Behaves as one of PyTorch's own operators: on its current stream, and with its allocator."""

    def __init__(self, pool: ContextPool, gpu: int, stream: Any) -> None:
        torch = self.torch = sys.modules["torch"]
        self.current = torch._C._cuda_getCurrentRawStream(gpu)  # a Stream is slow to make
        super().__init__(pool, gpu, self.current if stream is None else stream)
        self.tensors: list[Any] = []
        self.side = None
        if self.stream != self.current:
            cuda = torch.cuda
            self.side = (
                cuda.ExternalStream(self.stream, gpu) if self.stream else cuda.default_stream(gpu)
            )

    def input(self, name: str, value: Any, signature: Signature) -> Located:
        if isinstance(value, self.torch.Tensor) and value.is_cuda:
            return self.locate(name, value.contiguous().resolve_neg())
        return super().input(name, value, signature)

    def output(self, name: str, value: Any) -> Located:
        if not isinstance(value, self.torch.Tensor) or not value.is_cuda:
            return super().output(name, value)
        if not value.is_contiguous():
            raise Error(f'"{name}" is not contiguous; pass a contiguous copy')
        return self.locate(name, value)

    def locate(self, name: str, tensor: Any) -> Located:
        self.keep(tensor)
        form = make_form(name, dtype_name(tensor.dtype), tensor.shape, MEMORY_DEVICE)
        return form, tensor.data_ptr()

    def keep(self, tensor: Any) -> None:
        """On its current stream, PyTorch's allocator looks after tensors, in a capture too."""
        if self.side is None:
            self.tensors.append(tensor)
        else:
            self.borrowed.append(tensor)
            tensor.record_stream(self.side)

    def empty(self, dtype: int, shape: tuple[int, ...]) -> tuple[Any, int]:
        device = _torch_device(self.gpu)
        tensor = self.torch.empty(shape, dtype=_torch_dtype(dtype), device=device)
        self.keep(tensor)
        return tensor, tensor.data_ptr()

    def prepare_stream(self) -> Hashable:
        if self.side is not None:
            # A capture may fork from PyTorch's stream, but cannot wait for work outside it.
            is_captured = isinstance(super().prepare_stream(), Capture)
            if not is_captured or isinstance(self.pool.identify(self.current), Capture):
                self.side.wait_stream(self.torch.cuda.current_stream(self.gpu))
        return super().prepare_stream()


@functools.cache
def _torch_device(gpu: int) -> Any:
    return sys.modules["torch"].device("cuda", gpu)


def arrays_for(
    pool: ContextPool, gpu: int | None, stream: Any, *given: Mapping[str, Any]
) -> HostArrays:
    """Puts new outputs on the GPU if any tensor given is there, and of its kind."""
    kind: type[DeviceArrays] | None = None
    for tensors in given:
        for name, value in tensors.items():
            is_torch = _is_torch(value)
            if not (value.is_cuda if is_torch else _dlpack.is_on_gpu(value)):
                continue
            holder = value.get_device() if is_torch else _dlpack.gpu_of(name, value, gpu)
            if holder != gpu:
                device = "the CPU" if gpu is None else f"cuda:{gpu}"
                raise Error(f'"{name}" is on cuda:{holder}, but the engine is on {device}')
            kind = TorchArrays if is_torch else kind or DeviceArrays
    return kind(pool, gpu, stream) if kind and gpu is not None else HostArrays(pool, gpu, stream)


def locate_inputs(
    arrays: HostArrays, inputs: Mapping[str, Any], signatures: Mapping[str, Signature]
) -> list[Located]:
    return [
        arrays.input(name, inputs[name], signature) if name in inputs else (ABSENT, 0)
        for name, signature in signatures.items()
    ]


def bind_inputs(context: Context, inputs: list[Located]) -> list[tuple[int, tuple[int, ...]]]:
    """Returns each output's type and shape."""
    context.stage = None
    for tensor, (_, address) in zip(context.inputs, inputs, strict=True):
        tensor.data = address
    return context.accept([form for form, _ in inputs])


def _check_output(name: str, given: Form, dtype: int, shape: tuple[int, ...]) -> None:
    if -1 in shape:
        raise Error(f'output "{name}" cannot be preallocated, since the data decides its size')
    if given[:2] != (dtype, shape):
        raise Error(
            f'output "{name}" is {DTYPE_NAMES[dtype]} {list(shape)}, '
            f"but the array given for it is {DTYPE_NAMES[given[0]]} {list(given[1])}"
        )


def run(
    context: Context,
    arrays: HostArrays,
    inputs: list[Located],
    names: Mapping[str, Signature],
    given: Mapping[str, Any],
) -> dict[str, Any]:
    """Runs once, into the arrays that are `given` and into new ones for the other `names`."""
    types = bind_inputs(context, inputs)
    results, has_late_sizes = {}, False
    for name, tensor, (dtype, shape) in zip(names, context.outputs, types, strict=True):
        array, address, memory = given.get(name), 0, arrays.memory
        if array is not None:
            form, address = arrays.output(name, array)
            _check_output(name, form, dtype, shape)
            memory = form[2]
        elif -1 in shape:
            has_late_sizes = True
        elif dtype:  # or else it is an optional that is absent
            array, address = arrays.empty(dtype, shape)
        results[name], tensor.data, tensor.memory = array, address, memory
    context.bind()
    if type(context.queued_on) is Capture:
        context.kept += arrays.borrowed
    arrays.launch(context)
    if has_late_sizes:
        context.describe_outputs()
        for name, tensor in zip(names, context.results, strict=True):
            if results[name] is None and tensor.dtype:
                results[name] = arrays.copy(tensor)
        context.query()  # the copies have waited for the run
    return results
