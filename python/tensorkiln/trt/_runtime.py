"""Loading an engine, and asking about it."""

import ctypes
import json
from collections.abc import Iterator
from typing import Any

from .._config import Config
from .._engine import Engine, open_plan
from .._library import MAX_RANK, CTensor, Error, Handle, library, listed
from .._measure import kernels
from .._plans import plan_bytes
from .._tensors import DTYPE_CODES, dtype_name
from ._basics import Dims, IHostMemory, ILogger, Reporter, Scoped, fails_with, trt_dtype
from ._context import IExecutionContext
from ._enums import (
    DataType,
    EngineCapability,
    ExecutionContextAllocationStrategy,
    LayerInformationFormat,
    ProfilingVerbosity,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
)
from ._formats import Layout


class ICudaEngine(Reporter):
    name = "Unnamed Network 0"
    has_implicit_batch_dimension = False
    engine_capability = EngineCapability.STANDARD
    profiling_verbosity = ProfilingVerbosity.DETAILED
    num_aux_streams = 0
    streamable_weights_size = 0
    _context_class = IExecutionContext

    def __init__(self, handle: Handle, logger: ILogger, plugins: object = None) -> None:
        super().__init__(logger)
        self._plugins = plugins  # those that were added as objects, which it calls
        self._take(handle)

    def _take(self, handle: Handle) -> None:
        self._handle = handle
        self._engine = Engine(handle)
        self.refittable = bool(library.kiln_engine_is_refittable(handle))
        self._signatures = {**self._engine.inputs, **self._engine.outputs}
        self._names = [*self._engine.inputs, *self._engine.outputs]
        self._layouts = {name: Layout.of(handle, name) for name in self._names}
        self.num_io_tensors = len(self._names)
        self.num_layers = len(kernels(handle))
        self._ranges = {name: list(listed(self._range, self[name])) for name in self._engine.inputs}
        self.num_optimization_profiles = max(map(len, self._ranges.values()), default=1)

    def __len__(self) -> int:
        return self.num_io_tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def get_tensor_name(self, index: int) -> str:
        return self._names[index]

    def __getitem__(self, key: Any) -> Any:
        return self._names.index(key) if isinstance(key, str) else self._names[key]

    def _signature(self, name: str) -> CTensor:
        if name not in self._signatures:
            raise Error(f'there is no tensor "{name}"; the tensors are {", ".join(self._names)}')
        dtype, shape = self._signatures[name]
        return CTensor(DTYPE_CODES[dtype_name(dtype)], len(shape), shape)

    def _range(self, index: int, profile: int) -> list[Dims]:
        shapes = [(ctypes.c_int64 * MAX_RANK)() for _ in range(3)]
        if not library.kiln_engine_input_range(self._handle, index, profile, *shapes):
            return []
        name = self._names[index]
        return [self._layouts[name].logical(x[: self._signature(name).rank]) for x in shapes]

    def get_tensor_mode(self, name: str) -> TensorIOMode:
        if name in self._engine.inputs:
            return TensorIOMode.INPUT
        return TensorIOMode.OUTPUT if name in self._engine.outputs else TensorIOMode.NONE

    @fails_with(None)
    def get_tensor_dtype(self, name: str) -> DataType:
        return trt_dtype(self._signature(name).dtype)

    @fails_with(None)
    def get_tensor_shape(self, name: str) -> Dims:
        sizes = self._signature(name).sizes
        return self._layouts[name].logical(sizes)

    def get_tensor_profile_shape(self, name: str, profile_index: int) -> list[Dims]:
        ranges = self._ranges.get(name, [])
        return list(map(Dims, ranges[profile_index])) if profile_index < len(ranges) else []

    def get_tensor_location(self, name: str) -> TensorLocation:
        return TensorLocation.DEVICE

    def get_tensor_format(self, name: str, profile_index: int = 0) -> TensorFormat:
        return TensorFormat(self._layouts[name].format)

    def get_tensor_format_desc(self, name: str, profile_index: int = 0) -> str:
        return f"{self._layouts[name].description} {self._signatures[name].dtype}"

    def get_tensor_vectorized_dim(self, name: str, profile_index: int = 0) -> int:
        layout = self._layouts[name]
        return layout.channel_axis if layout.components > 1 else -1

    def get_tensor_components_per_element(self, name: str, profile_index: int = 0) -> int:
        return self._layouts[name].components

    def get_tensor_bytes_per_component(self, name: str, profile_index: int = 0) -> int:
        return self._signatures[name].dtype.itemsize

    def is_shape_inference_io(self, name: str) -> bool:
        return False

    def get_device_memory_size_for_profile(self, profile_index: int) -> int:
        context = IExecutionContext(self)
        for name in self._engine.inputs:
            _, usual, largest = self.get_tensor_profile_shape(name, profile_index)
            context.set_input_shape(name, usual if -1 in largest else largest)
        return context.update_device_memory_size_for_shapes()

    @property
    def device_memory_size(self) -> int:
        return max(
            map(self.get_device_memory_size_for_profile, range(self.num_optimization_profiles))
        )

    get_device_memory_size_for_profile_v2 = get_device_memory_size_for_profile
    device_memory_size_v2 = device_memory_size

    @fails_with(None)
    def create_execution_context(
        self, strategy: ExecutionContextAllocationStrategy | None = None
    ) -> IExecutionContext:
        return self._context_class(self)

    def create_execution_context_without_device_memory(self) -> IExecutionContext | None:
        return self.create_execution_context()

    def create_engine_inspector(self) -> "EngineInspector":
        return EngineInspector(self)

    def serialize(self) -> IHostMemory:
        return plan_bytes(self._handle, IHostMemory)


class EngineInspector(Scoped):
    def __init__(self, engine: ICudaEngine) -> None:
        self.execution_context: IExecutionContext | None = None
        self._bindings = list(engine)
        self._layers = [
            {
                "Name": kernel["name"],
                "LayerType": kernel["operations"],
                "Precision": kernel["precision"],
                "TacticName": kernel["tactic"],
            }
            for kernel in engine._engine.describe()["kernels"]
        ]

    def get_layer_information(self, layer_index: int, format: LayerInformationFormat) -> str:
        layer = self._layers[layer_index]
        if format is LayerInformationFormat.JSON:
            return json.dumps(layer)
        return ", ".join(f"{key}: {value}" for key, value in layer.items())

    def get_engine_information(self, format: LayerInformationFormat) -> str:
        if format is LayerInformationFormat.JSON:
            return json.dumps({"Layers": self._layers, "Bindings": self._bindings})
        lines = [self.get_layer_information(index, format) for index in range(len(self._layers))]
        return "\n".join(["Layers:", *lines, "", "Bindings:", *self._bindings, ""])


class Runtime(Reporter):
    num_DLA_cores = 0  # noqa: N815
    engine_host_code_allowed = False
    _engine_class = ICudaEngine

    @fails_with(None)
    def deserialize_cuda_engine(self, serialized_engine: Any) -> ICudaEngine:
        plan = open_plan(memoryview(serialized_engine), Config({}, self._log))
        return self._engine_class(plan, self.logger)
