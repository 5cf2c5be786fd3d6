"""Running an engine on the caller's addresses and stream."""

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._interrupts import Watch, cause_of, interruptible
from .._library import MEMORY_DEVICE, CTensor, Error, Handle, encode, library, new_context
from .._measure import profile
from .._tensors import DTYPE_NAMES, byte_size, make_tensor
from ._basics import Dims, Reporter, fails_with

if TYPE_CHECKING:
    from ._runtime import ICudaEngine

_ALIGNMENT = 256
_UNKNOWN_CAPACITY = 1 << 62  # TensorRT's callers give an address, and answer for its size


class IOutputAllocator:
    def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> int:
        raise NotImplementedError

    def reallocate_output_async(
        self, tensor_name: str, memory: int, size: int, alignment: int, stream: int
    ) -> int:
        return self.reallocate_output(tensor_name, memory, size, alignment)

    def notify_shape(self, tensor_name: str, shape: Dims) -> None:
        pass


class IProfiler:
    def report_layer_time(self, layer_name: str, ms: float) -> None:
        raise NotImplementedError


class Profiler(IProfiler):
    def report_layer_time(self, layer_name: str, ms: float) -> None:
        print(f"{layer_name}: {ms:g}ms")


class IExecutionContext(Reporter):
    name = ""
    debug_sync = False
    enqueue_emits_profile = True
    profiler: IProfiler | None = None

    def __init__(self, engine: "ICudaEngine") -> None:
        super().__init__(engine.logger)
        self.engine = engine
        self.active_optimization_profile = 0
        self._source = engine._handle
        self._own = new_context(self._source)
        self._watch = Watch(self._own)
        self._inputs = {name: engine._signature(name) for name in engine._engine.inputs}
        self._addresses = dict.fromkeys(engine, 0)
        self._allocators: dict[str, IOutputAllocator] = {}
        self._is_bound = False
        for name, tensor in self._inputs.items():
            if -1 not in tensor.sizes:
                self.set_input_shape(name, engine._layouts[name].logical(tensor.sizes))

    @property
    def _handle(self) -> Handle:
        """Takes up new weights after a refit."""
        if self._source is not self.engine._handle:
            self._source, self._is_bound = self.engine._handle, False
            self._own = new_context(self._source)
            self._watch = Watch(self._own)
            for name, tensor in self._inputs.items():
                if -1 not in tensor.sizes:
                    library.kiln_context_set_input(self._own, encode(name), tensor)
        return self._own

    @property
    def all_binding_shapes_specified(self) -> bool:
        return not self.infer_shapes()

    all_shape_inputs_specified = True

    def infer_shapes(self) -> list[str]:
        """The inputs that still lack a shape."""
        return [name for name, tensor in self._inputs.items() if -1 in tensor.sizes]

    def set_optimization_profile_async(self, profile_index: int, stream_handle: int) -> bool:
        """Only recorded: a run takes whichever profile its shapes lie in."""
        exists = 0 <= profile_index < self.engine.num_optimization_profiles
        if exists:
            self.active_optimization_profile = profile_index
        return exists

    @fails_with(False)
    def set_input_shape(self, name: str, shape: Sequence[int]) -> bool:
        dtype = DTYPE_NAMES[self.engine._signature(name).dtype]
        self._check_range(name, Dims(shape))
        stored = self.engine._layouts[name].stored(shape)
        tensor = make_tensor(name, dtype, stored, self._addresses[name], MEMORY_DEVICE)
        self._is_bound = False
        library.kiln_context_set_input(self._handle, encode(name), tensor)
        self._inputs[name] = tensor
        return True

    def _check_range(self, name: str, shape: Sequence[int]) -> None:
        """Kiln checks ranges once it has every input, but programs expect the answer here."""
        ranges = self.engine._ranges.get(name, [])
        for low, _, high in ranges:
            if all(a <= size <= b or b < 0 for a, size, b in zip(low, shape, high, strict=False)):
                return
        if ranges:
            allowed = " or ".join(f"from {low} to {high}" for low, _, high in ranges)
            raise Error(f'input "{name}" has shape {shape}, but the engine takes {allowed}')

    def _tensor(self, name: str) -> CTensor:
        if name in self._inputs:
            return self._inputs[name]
        tensor = self.engine._signature(name)
        if self.all_binding_shapes_specified:
            library.kiln_context_get_output(self._handle, encode(name), tensor)
        return tensor

    @fails_with(None)
    def get_tensor_shape(self, name: str) -> Dims:
        sizes = self._tensor(name).sizes
        return self.engine._layouts[name].logical(sizes)

    @fails_with(None)
    def get_tensor_strides(self, name: str) -> Dims:
        sizes = self._tensor(name).sizes
        return self.engine._layouts[name].strides(sizes)

    @fails_with(-1)
    def get_max_output_size(self, name: str) -> int:
        size = ctypes.c_size_t()
        library.kiln_context_output_bound(self._handle, encode(name), size)
        return size.value

    @fails_with(False)
    def set_tensor_address(self, name: str, memory: Any) -> bool:
        if self._addresses.get(name) != int(memory):
            self.engine._signature(name)
            self._addresses[name] = int(memory)
            self._is_bound = False
        return True

    def get_tensor_address(self, name: str) -> int:
        return self._addresses.get(name, 0)

    def set_output_allocator(self, name: str, output_allocator: IOutputAllocator | None) -> bool:
        if name not in self.engine._engine.outputs:
            return False
        self._allocators.pop(name, None)
        if output_allocator is not None:
            self._allocators[name] = output_allocator
        self._is_bound = False
        return True

    def get_output_allocator(self, name: str) -> IOutputAllocator | None:
        return self._allocators.get(name)

    @fails_with(0)
    def update_device_memory_size_for_shapes(self) -> int:
        size = ctypes.c_size_t()
        library.kiln_context_arena_size(self._handle, size)
        return size.value

    @fails_with(None)
    def set_device_memory(self, memory: int, size: int) -> None:
        library.kiln_context_set_arena(self._handle, int(memory), size)

    device_memory = property(
        None, lambda self, memory: self.set_device_memory(memory, self.engine.device_memory_size)
    )

    def _allocate(self, name: str, tensor: CTensor, stream: int) -> int:
        allocator, size = self._allocators[name], max(byte_size(tensor), 1)
        address = allocator.reallocate_output_async(
            name, self._addresses[name], size, _ALIGNMENT, stream
        )
        if not address:
            raise Error(f'the allocator gave no memory for "{name}"')
        allocator.notify_shape(name, self.engine._layouts[name].logical(tensor.sizes))
        return int(address)

    def _bind(self, stream: int) -> list[str]:
        """Returns the outputs that cannot be allocated until the run has found their size."""
        if unset := self.infer_shapes():
            raise Error(f'input "{unset[0]}" has no shape; call set_input_shape')
        for name, tensor in self._inputs.items():
            tensor.data = self._addresses[name]
            library.kiln_context_set_input(self._handle, encode(name), tensor)
        late = []
        for name in self.engine._engine.outputs:
            tensor, address = self._tensor(name), self._addresses[name]
            if name not in self._allocators:
                if not address and 0 not in tensor.sizes:
                    raise Error(f'output "{name}" has no address; call set_tensor_address')
            elif -1 in tensor.sizes:
                late.append(name)
                address = 0
            else:
                address = self._allocate(name, tensor, stream)
            library.kiln_context_set_output(
                self._handle, encode(name), address, _UNKNOWN_CAPACITY, MEMORY_DEVICE
            )
        self._is_bound = not self._allocators
        return late

    @fails_with(False)
    def execute_async_v3(self, stream_handle: Any) -> bool:
        stream = int(stream_handle)
        handle = self._handle
        late = [] if self._is_bound else self._bind(stream)
        self._watch.follow_thread()
        try:
            library.kiln_context_enqueue(handle, stream)
        except Error as failure:
            raise cause_of(failure) from None
        for name in late:
            tensor = self._tensor(name)
            address = self._allocate(name, tensor, stream)
            library.kiln_engine_copy(
                self.engine._handle, address, tensor.data, byte_size(tensor), stream
            )
        if self.profiler is not None and self.enqueue_emits_profile:
            self._wait(stream)
            self.report_to_profiler()
        return True

    def _wait(self, stream: int) -> None:
        library.kiln_context_wait(self._handle, stream)

    def _set_addresses(self, bindings: Sequence[Any]) -> None:
        if len(bindings) < len(self._addresses):
            raise Error(f"{len(bindings)} addresses were given for {len(self._addresses)} tensors")
        for name, address in zip(self._addresses, bindings, strict=False):
            self.set_tensor_address(name, address or 0)

    @fails_with(False)
    def execute_v2(self, bindings: Sequence[Any]) -> bool:
        """Runs on the default stream, after whatever made the inputs there, and waits."""
        self._set_addresses(bindings)
        started = self.execute_async_v3(0)
        self._wait(0)
        return started

    @fails_with(False)
    def report_to_profiler(self) -> bool:
        if self.profiler is None:
            return False
        with interruptible():
            kernels = profile(self.engine._handle, self._handle)
        for kernel in kernels:
            self.profiler.report_layer_time(kernel.name, kernel.microseconds / 1000)
        return True
