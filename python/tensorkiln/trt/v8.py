"""TensorRT 8.6's API, which adds bindings by index: `import tensorkiln.trt.v8 as trt`."""

import builtins
from collections.abc import Sequence
from typing import Any

from . import *  # noqa: F403
from . import _builder, _context, _network, _runtime
from ._basics import Dims, fails_with
from ._enums import DataType, TensorIOMode
from ._graph import ITensor
from ._layers import IFullyConnectedLayer

__version__ = "8.6.1"


class INetworkDefinition(_network.INetworkDefinition):  # type: ignore[no-redef]
    add_convolution = _network.INetworkDefinition.add_convolution_nd
    add_deconvolution = _network.INetworkDefinition.add_deconvolution_nd
    add_pooling = _network.INetworkDefinition.add_pooling_nd
    add_padding = _network.INetworkDefinition.add_padding_nd

    def add_fully_connected(
        self, input: ITensor, num_outputs: int, kernel: Any, bias: Any = None
    ) -> IFullyConnectedLayer:
        return self._add(IFullyConnectedLayer(num_outputs, kernel, bias), input)


class OnnxParser(_network.OnnxParser):  # type: ignore[no-redef]
    def _take(self, read: Any, *arguments: object) -> builtins.bool:
        """This version has no 64-bit integers, so its programs pass and expect 32 bits."""
        if not super()._take(read, *arguments):
            return False
        for tensor in self._graph.inputs + self._graph.outputs:
            if tensor.dtype is DataType.INT64:
                tensor.dtype = DataType.INT32
        return True


class IExecutionContext(_context.IExecutionContext):  # type: ignore[no-redef]
    def set_binding_shape(self, binding: int, shape: Sequence[int]) -> builtins.bool:
        return self.set_input_shape(self.engine[binding], shape)

    def get_binding_shape(self, binding: int) -> Dims | None:
        return self.get_tensor_shape(self.engine[binding])

    @fails_with(False)
    def execute_async_v2(self, bindings: Sequence[Any], stream_handle: Any) -> builtins.bool:
        self._set_addresses(bindings)
        return self.execute_async_v3(stream_handle)

    def _set_addresses(self, bindings: Sequence[Any]) -> None:
        super()._set_addresses(
            bindings[self.active_optimization_profile * self.engine.num_io_tensors :]
        )


class ICudaEngine(_runtime.ICudaEngine):  # type: ignore[no-redef]
    """Each profile has a binding for every tensor."""

    max_batch_size = 1
    _context_class = IExecutionContext

    @property
    def num_bindings(self) -> int:
        return self.num_io_tensors * self.num_optimization_profiles

    def __getitem__(self, key: Any) -> Any:
        is_index = not isinstance(key, str) and key < self.num_bindings
        return super().__getitem__(key % self.num_io_tensors if is_index else key)

    def _name(self, binding: int | str) -> str:
        return binding if isinstance(binding, str) else str(self[binding])

    def get_binding_name(self, index: int) -> str:
        return self._name(index)

    def get_binding_index(self, name: str) -> int:
        return self._names.index(name) if name in self._names else -1

    def binding_is_input(self, binding: int | str) -> builtins.bool:
        return self.get_tensor_mode(self._name(binding)) is TensorIOMode.INPUT

    def is_shape_binding(self, binding: int) -> builtins.bool:
        return False

    def get_binding_dtype(self, binding: int | str) -> DataType | None:
        return self.get_tensor_dtype(self._name(binding))

    def get_binding_shape(self, binding: int | str) -> Dims | None:
        return self.get_tensor_shape(self._name(binding))

    def get_profile_shape(self, profile_index: int, binding: int | str) -> list[Dims]:
        return self.get_tensor_profile_shape(self._name(binding), profile_index)


class Runtime(_runtime.Runtime):  # type: ignore[no-redef]
    _engine_class = ICudaEngine


class Builder(_builder.Builder):  # type: ignore[no-redef]
    max_batch_size = 1
    _network_class = INetworkDefinition
    _engine_class = ICudaEngine
    build_engine = _builder.Builder.build_engine_with_config
