"""Defining a network, layer by layer or by parsing ONNX."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from .._engine import read_network
from .._library import Error, Handle, decode, library, listed
from . import _data_layers as data
from . import _math_layers as math
from ._basics import Flags, ILogger, Reporter, Scoped
from ._enums import (
    KILN_TYPES,
    ActivationType,
    DataType,
    ElementWiseOperation,
    ErrorCode,
    GatherMode,
    MatrixOperation,
    NetworkDefinitionCreationFlag,
    PoolingType,
    ReduceOperation,
    ScaleMode,
    Severity,
    TopKOperation,
    UnaryOperation,
)
from ._graph import Graph, ILayer, ITensor
from ._plugins import IPluginLayer, Plugin

_Layer = TypeVar("_Layer", bound=ILayer)
Sizes = Sequence[int]
_UNSUPPORTED = 4  # KILN_ERROR_UNSUPPORTED


class INetworkDefinition(Scoped, Flags):
    has_implicit_batch_dimension = False

    def __init__(self, flags: int) -> None:
        self.name = "Unnamed Network 0"
        self.flags = flags
        self._graph = Graph(self.get_flag(NetworkDefinitionCreationFlag.STRONGLY_TYPED))

    @property
    def num_inputs(self) -> int:
        return len(self._graph.inputs)

    @property
    def num_outputs(self) -> int:
        return len(self._graph.outputs)

    @property
    def num_layers(self) -> int:
        return len(self._graph.layers)

    def get_input(self, index: int) -> ITensor:
        return self._graph.inputs[index]

    def get_output(self, index: int) -> ITensor:
        return self._graph.outputs[index]

    def get_layer(self, index: int) -> ILayer:
        return self._graph.layers[index]

    def __len__(self) -> int:
        return self.num_layers

    def __bool__(self) -> bool:
        return True

    __getitem__ = get_layer

    def mark_output(self, tensor: ITensor) -> None:
        if not tensor.is_network_output:
            self._graph.outputs.append(tensor)

    def unmark_output(self, tensor: ITensor) -> None:
        if tensor.is_network_output:
            self._graph.outputs.remove(tensor)

    def add_input(self, name: str, dtype: DataType, shape: Sizes) -> ITensor:
        tensor = self._graph.tensor(name)
        self._graph.declare_input(tensor, KILN_TYPES[dtype], shape)
        tensor._holds_codes = dtype is DataType.INT8
        self._graph.inputs.append(tensor)
        return tensor

    def _add(self, layer: _Layer, *inputs: ITensor) -> _Layer:
        self._graph.add(layer, inputs)
        return layer

    def add_constant(self, shape: Sizes, weights: Any) -> data.IConstantLayer:
        return self._add(data.IConstantLayer(shape, weights))

    def add_convolution_nd(
        self,
        input: ITensor,
        num_output_maps: int,
        kernel_shape: Sizes,
        kernel: Any,
        bias: Any = None,
    ) -> math.IConvolutionLayer:
        return self._add(math.IConvolutionLayer(num_output_maps, kernel_shape, kernel, bias), input)

    def add_deconvolution_nd(
        self,
        input: ITensor,
        num_output_maps: int,
        kernel_shape: Sizes,
        kernel: Any,
        bias: Any = None,
    ) -> math.IDeconvolutionLayer:
        return self._add(
            math.IDeconvolutionLayer(num_output_maps, kernel_shape, kernel, bias), input
        )

    def add_pooling_nd(
        self, input: ITensor, type: PoolingType, window_size: Sizes
    ) -> math.IPoolingLayer:
        return self._add(math.IPoolingLayer(type, window_size), input)

    def add_activation(self, input: ITensor, type: ActivationType) -> math.IActivationLayer:
        return self._add(math.IActivationLayer(type), input)

    def add_parametric_relu(self, input: ITensor, slopes: ITensor) -> math.IParametricReLULayer:
        return self._add(math.IParametricReLULayer(), input, slopes)

    def add_elementwise(
        self, input1: ITensor, input2: ITensor, op: ElementWiseOperation
    ) -> math.IElementWiseLayer:
        return self._add(math.IElementWiseLayer(op), input1, input2)

    def add_unary(self, input: ITensor, op: UnaryOperation) -> math.IUnaryLayer:
        return self._add(math.IUnaryLayer(op), input)

    def add_select(
        self, condition: ITensor, then_input: ITensor, else_input: ITensor
    ) -> math.ISelectLayer:
        return self._add(math.ISelectLayer(), condition, then_input, else_input)

    def add_matrix_multiply(
        self, input0: ITensor, op0: MatrixOperation, input1: ITensor, op1: MatrixOperation
    ) -> math.IMatrixMultiplyLayer:
        return self._add(math.IMatrixMultiplyLayer(op0, op1), input0, input1)

    def add_einsum(self, inputs: Sequence[ITensor], equation: str) -> math.IEinsumLayer:
        return self._add(math.IEinsumLayer(equation), *inputs)

    def add_scale(
        self,
        input: ITensor,
        mode: ScaleMode,
        shift: Any = None,
        scale: Any = None,
        power: Any = None,
    ) -> math.IScaleLayer:
        return self._add(math.IScaleLayer(mode, shift, scale, power), input)

    def add_scale_nd(
        self,
        input: ITensor,
        mode: ScaleMode,
        shift: Any = None,
        scale: Any = None,
        power: Any = None,
        channel_axis: int | None = None,
    ) -> math.IScaleLayer:
        return self._add(math.IScaleLayer(mode, shift, scale, power, channel_axis), input)

    def add_softmax(self, input: ITensor) -> math.ISoftMaxLayer:
        return self._add(math.ISoftMaxLayer(), input)

    def add_normalization(
        self,
        input: ITensor,
        scale: ITensor,
        bias: ITensor,
        axesMask: int,  # noqa: N803
    ) -> math.INormalizationLayer:
        return self._add(math.INormalizationLayer(axesMask), input, scale, bias)

    def add_lrn(
        self, input: ITensor, window: int, alpha: float, beta: float, k: float
    ) -> math.ILRNLayer:
        return self._add(math.ILRNLayer(window, alpha, beta, k), input)

    def add_reduce(
        self, input: ITensor, op: ReduceOperation, axes: int, keep_dims: bool
    ) -> math.IReduceLayer:
        return self._add(math.IReduceLayer(op, axes, keep_dims), input)

    def add_topk(self, input: ITensor, op: TopKOperation, k: int, axes: int) -> math.ITopKLayer:
        return self._add(math.ITopKLayer(op, k, axes), input)

    def add_quantize(
        self, input: ITensor, scale: ITensor, output_type: DataType = DataType.INT8
    ) -> math.IQuantizeLayer:
        return self._add(math.IQuantizeLayer(output_type), input, scale)

    def add_dequantize(
        self, input: ITensor, scale: ITensor, output_type: DataType = DataType.FLOAT
    ) -> math.IDequantizeLayer:
        return self._add(math.IDequantizeLayer(output_type), input, scale)

    def add_cast(self, input: ITensor, to_type: DataType) -> data.ICastLayer:
        return self._add(data.ICastLayer(to_type), input)

    def add_identity(self, input: ITensor) -> data.IIdentityLayer:
        return self._add(data.IIdentityLayer(None), input)

    def add_shape(self, input: ITensor) -> data.IShapeLayer:
        return self._add(data.IShapeLayer(), input)

    def add_shuffle(self, input: ITensor) -> data.IShuffleLayer:
        return self._add(data.IShuffleLayer(), input)

    def add_squeeze(self, input: ITensor, axes: ITensor) -> data.ISqueezeLayer:
        return self._add(data.ISqueezeLayer(), input, axes)

    def add_unsqueeze(self, input: ITensor, axes: ITensor) -> data.IUnsqueezeLayer:
        return self._add(data.IUnsqueezeLayer(), input, axes)

    def add_concatenation(self, inputs: Sequence[ITensor]) -> data.IConcatenationLayer:
        return self._add(data.IConcatenationLayer(), *inputs)

    def add_slice(
        self, input: ITensor, start: Sizes, shape: Sizes, stride: Sizes
    ) -> data.ISliceLayer:
        return self._add(data.ISliceLayer(start, shape, stride), input)

    def add_padding_nd(
        self, input: ITensor, pre_padding: Sizes, post_padding: Sizes
    ) -> data.IPaddingLayer:
        return self._add(data.IPaddingLayer(pre_padding, post_padding), input)

    def add_gather(self, input: ITensor, indices: ITensor, axis: int) -> data.IGatherLayer:
        return self._add(data.IGatherLayer(axis), input, indices)

    def add_gather_v2(
        self, input: ITensor, indices: ITensor, mode: GatherMode
    ) -> data.IGatherLayer:
        return self._add(data.IGatherLayer(0, mode), input, indices)

    def add_resize(self, input: ITensor) -> data.IResizeLayer:
        return self._add(data.IResizeLayer(), input)

    def add_plugin_v2(self, inputs: Sequence[ITensor], plugin: Plugin) -> IPluginLayer:
        return self._add(IPluginLayer(plugin), *inputs)


@dataclass(frozen=True)
class ParserError:
    message: str
    status: int

    def __str__(self) -> str:
        return self.message

    def desc(self) -> str:
        return self.message

    def code(self) -> ErrorCode:
        if self.status == _UNSUPPORTED:
            return ErrorCode.UNSUPPORTED_NODE
        return ErrorCode.INVALID_NODE if self.node_name() else ErrorCode.MODEL_DESERIALIZE_FAILED

    def _node(self, part: int) -> str:
        found = re.search(r'node "(.*?)" \((\S+)\)', self.message)
        return found[part] if found else ""

    def node_name(self) -> str:
        return self._node(1)

    def node_operator(self) -> str:
        return self._node(2)

    # TensorRT's places in its own source, and the node's index, which Kiln does not keep.
    def file(self) -> str:
        return ""

    def line(self) -> int:
        return -1

    func, node = file, line

    def local_function_stack(self) -> list[str]:
        return []

    def local_function_stack_size(self) -> int:
        return 0


class OnnxParser(Reporter, Flags):
    def __init__(self, network: INetworkDefinition, logger: ILogger) -> None:
        super().__init__(logger)
        self._graph = network._graph
        self._errors: list[ParserError] = []

    @property
    def num_errors(self) -> int:
        return len(self._errors)

    def get_error(self, index: int) -> ParserError:
        return self._errors[index]

    def clear_errors(self) -> None:
        self._errors.clear()

    def supports_operator(self, op_name: str) -> bool:
        return op_name in map(decode, listed(library.kiln_operator_at))

    def parse(self, model: Any, path: str | None = None) -> bool:
        """External data is sought beside `path`."""
        array = np.frombuffer(model, np.uint8)
        folder = os.fsencode(os.path.dirname(path) or ".") if path else None
        read, release = library.kiln_network_read_bytes, library.kiln_network_release
        return self._take(Handle, read, release, array.ctypes.data, array.size, folder)

    def parse_from_file(self, model: str) -> bool:
        return self._take(read_network, model)

    def _take(self, read: Any, *arguments: object) -> bool:
        try:
            network = read(*arguments)
            library.kiln_network_infer(network, None, None)
            self._graph.adopt(network)
        except Error as failure:
            self.logger.log(Severity.ERROR, str(failure))
            self._errors.append(ParserError(str(failure), failure.code))
            return False
        return True
