"""Defining a network, layer by layer or by parsing ONNX."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from .._engine import read_network
from .._library import Error, Handle, decode, library, listed
from . import _layers as layers
from ._basics import Flags, ILogger, Reporter, Scoped
from ._control_flow import IIfConditional, ILoop
from ._enums import (
    KILN_TYPES,
    ActivationType,
    CumulativeOperation,
    DataType,
    ElementWiseOperation,
    ErrorCode,
    FillOperation,
    GatherMode,
    MatrixOperation,
    NetworkDefinitionCreationFlag,
    PoolingType,
    ReduceOperation,
    ScaleMode,
    ScatterMode,
    Severity,
    TopKOperation,
    UnaryOperation,
)
from ._graph import Graph, ILayer, ITensor
from ._plugin_bridge import IPluginV2Layer, IPluginV3Layer

_Layer = TypeVar("_Layer", bound=ILayer)
Sizes = Sequence[int]
_INDEX = DataType.INT32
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

    def add_constant(self, shape: Sizes, weights: Any) -> layers.IConstantLayer:
        return self._add(layers.IConstantLayer(shape, weights))

    def add_convolution_nd(
        self,
        input: ITensor,
        num_output_maps: int,
        kernel_shape: Sizes,
        kernel: Any,
        bias: Any = None,
    ) -> layers.IConvolutionLayer:
        return self._add(
            layers.IConvolutionLayer(num_output_maps, kernel_shape, kernel, bias), input
        )

    def add_deconvolution_nd(
        self,
        input: ITensor,
        num_output_maps: int,
        kernel_shape: Sizes,
        kernel: Any,
        bias: Any = None,
    ) -> layers.IDeconvolutionLayer:
        return self._add(
            layers.IDeconvolutionLayer(num_output_maps, kernel_shape, kernel, bias), input
        )

    def add_pooling_nd(
        self, input: ITensor, type: PoolingType, window_size: Sizes
    ) -> layers.IPoolingLayer:
        return self._add(layers.IPoolingLayer(type, window_size), input)

    def add_activation(self, input: ITensor, type: ActivationType) -> layers.IActivationLayer:
        return self._add(layers.IActivationLayer(type), input)

    def add_parametric_relu(self, input: ITensor, slopes: ITensor) -> layers.IParametricReLULayer:
        return self._add(layers.IParametricReLULayer(), input, slopes)

    def add_elementwise(
        self, input1: ITensor, input2: ITensor, op: ElementWiseOperation
    ) -> layers.IElementWiseLayer:
        return self._add(layers.IElementWiseLayer(op), input1, input2)

    def add_unary(self, input: ITensor, op: UnaryOperation) -> layers.IUnaryLayer:
        return self._add(layers.IUnaryLayer(op), input)

    def add_select(
        self, condition: ITensor, then_input: ITensor, else_input: ITensor
    ) -> layers.ISelectLayer:
        return self._add(layers.ISelectLayer(), condition, then_input, else_input)

    def add_matrix_multiply(
        self, input0: ITensor, op0: MatrixOperation, input1: ITensor, op1: MatrixOperation
    ) -> layers.IMatrixMultiplyLayer:
        return self._add(layers.IMatrixMultiplyLayer(op0, op1), input0, input1)

    def add_einsum(self, inputs: Sequence[ITensor], equation: str) -> layers.IEinsumLayer:
        return self._add(layers.IEinsumLayer(equation), *inputs)

    def add_scale(
        self,
        input: ITensor,
        mode: ScaleMode,
        shift: Any = None,
        scale: Any = None,
        power: Any = None,
    ) -> layers.IScaleLayer:
        return self._add(layers.IScaleLayer(mode, shift, scale, power), input)

    def add_scale_nd(
        self,
        input: ITensor,
        mode: ScaleMode,
        shift: Any = None,
        scale: Any = None,
        power: Any = None,
        channel_axis: int | None = None,
    ) -> layers.IScaleLayer:
        return self._add(layers.IScaleLayer(mode, shift, scale, power, channel_axis), input)

    def add_softmax(self, input: ITensor) -> layers.ISoftMaxLayer:
        return self._add(layers.ISoftMaxLayer(), input)

    def add_normalization(
        self,
        input: ITensor,
        scale: ITensor,
        bias: ITensor,
        axesMask: int,  # noqa: N803
    ) -> layers.INormalizationLayer:
        return self._add(layers.INormalizationLayer(axesMask), input, scale, bias)

    def add_lrn(
        self, input: ITensor, window: int, alpha: float, beta: float, k: float
    ) -> layers.ILRNLayer:
        return self._add(layers.ILRNLayer(window, alpha, beta, k), input)

    def add_reduce(
        self, input: ITensor, op: ReduceOperation, axes: int, keep_dims: bool
    ) -> layers.IReduceLayer:
        return self._add(layers.IReduceLayer(op, axes, keep_dims), input)

    def add_topk(
        self, input: ITensor, op: TopKOperation, k: int, axes: int, indices_type: DataType = _INDEX
    ) -> layers.ITopKLayer:
        return self._add(layers.ITopKLayer(op, k, axes, indices_type), input)

    def add_quantize(
        self, input: ITensor, scale: ITensor, output_type: DataType = DataType.INT8
    ) -> layers.IQuantizeLayer:
        return self._add(layers.IQuantizeLayer(output_type), input, scale)

    def add_dequantize(
        self, input: ITensor, scale: ITensor, output_type: DataType = DataType.FLOAT
    ) -> layers.IDequantizeLayer:
        return self._add(layers.IDequantizeLayer(output_type), input, scale)

    def add_cast(self, input: ITensor, to_type: DataType) -> layers.ICastLayer:
        return self._add(layers.ICastLayer(to_type), input)

    def add_identity(self, input: ITensor) -> layers.IIdentityLayer:
        return self._add(layers.IIdentityLayer(None), input)

    def add_shape(self, input: ITensor) -> layers.IShapeLayer:
        return self._add(layers.IShapeLayer(), input)

    def add_shuffle(self, input: ITensor) -> layers.IShuffleLayer:
        return self._add(layers.IShuffleLayer(), input)

    def add_squeeze(self, input: ITensor, axes: ITensor) -> layers.ISqueezeLayer:
        return self._add(layers.ISqueezeLayer(), input, axes)

    def add_unsqueeze(self, input: ITensor, axes: ITensor) -> layers.IUnsqueezeLayer:
        return self._add(layers.IUnsqueezeLayer(), input, axes)

    def add_concatenation(self, inputs: Sequence[ITensor]) -> layers.IConcatenationLayer:
        return self._add(layers.IConcatenationLayer(), *inputs)

    def add_slice(
        self, input: ITensor, start: Sizes, shape: Sizes, stride: Sizes
    ) -> layers.ISliceLayer:
        return self._add(layers.ISliceLayer(start, shape, stride), input)

    def add_padding_nd(
        self, input: ITensor, pre_padding: Sizes, post_padding: Sizes
    ) -> layers.IPaddingLayer:
        return self._add(layers.IPaddingLayer(pre_padding, post_padding), input)

    def add_gather(self, input: ITensor, indices: ITensor, axis: int) -> layers.IGatherLayer:
        return self._add(layers.IGatherLayer(axis), input, indices)

    def add_gather_v2(
        self, input: ITensor, indices: ITensor, mode: GatherMode
    ) -> layers.IGatherLayer:
        return self._add(layers.IGatherLayer(0, mode), input, indices)

    def add_resize(self, input: ITensor) -> layers.IResizeLayer:
        return self._add(layers.IResizeLayer(), input)

    def add_grid_sample(self, input: ITensor, grid: ITensor) -> layers.IGridSampleLayer:
        return self._add(layers.IGridSampleLayer(), input, grid)

    def add_fill(
        self, shape: Sizes, op: FillOperation, output_type: DataType | None = None
    ) -> layers.IFillLayer:
        return self._add(layers.IFillLayer(shape, op, output_type))

    def add_scatter(
        self, data: ITensor, indices: ITensor, updates: ITensor, mode: ScatterMode
    ) -> layers.IScatterLayer:
        return self._add(layers.IScatterLayer(mode), data, indices, updates)

    def add_one_hot(
        self, indices: ITensor, values: ITensor, depth: ITensor, axis: int
    ) -> layers.IOneHotLayer:
        return self._add(layers.IOneHotLayer(axis), indices, values, depth)

    def add_reverse_sequence(
        self, input: ITensor, sequence_lens: ITensor
    ) -> layers.IReverseSequenceLayer:
        return self._add(layers.IReverseSequenceLayer(), input, sequence_lens)

    def add_cumulative(
        self, input: ITensor, axis: ITensor, op: CumulativeOperation, exclusive: bool, reverse: bool
    ) -> layers.ICumulativeLayer:
        return self._add(layers.ICumulativeLayer(op, exclusive, reverse), input, axis)

    def add_ragged_softmax(self, input: ITensor, bounds: ITensor) -> layers.IRaggedSoftMaxLayer:
        return self._add(layers.IRaggedSoftMaxLayer(), input, bounds)

    def add_non_zero(self, input: ITensor, indices_type: DataType = _INDEX) -> layers.INonZeroLayer:
        return self._add(layers.INonZeroLayer(indices_type), input)

    def add_nms(
        self,
        boxes: ITensor,
        scores: ITensor,
        max_output_boxes_per_class: ITensor,
        indices_type: DataType = _INDEX,
    ) -> layers.INMSLayer:
        return self._add(layers.INMSLayer(indices_type), boxes, scores, max_output_boxes_per_class)

    def add_assertion(self, condition: ITensor, message: str) -> layers.IAssertionLayer:
        return self._add(layers.IAssertionLayer(message), condition)

    def add_loop(self) -> ILoop:
        return ILoop(self._graph, "Loop")

    def add_if_conditional(self) -> IIfConditional:
        return IIfConditional(self._graph, "Conditional")

    def add_plugin_v2(self, inputs: Sequence[ITensor], plugin: Any) -> IPluginV2Layer:
        return self._add(IPluginV2Layer(self._graph, plugin), *inputs)

    def add_plugin_v3(
        self, inputs: Sequence[ITensor], shape_inputs: Sequence[ITensor], plugin: Any
    ) -> IPluginV3Layer:
        layer = IPluginV3Layer(self._graph, plugin, len(shape_inputs))
        return self._add(layer, *inputs, *shape_inputs)

    def set_weights_name(self, weights: Any, name: str) -> bool:
        self._graph.name_weights(weights, name)
        return True

    def mark_weights_refittable(self, name: str) -> bool:
        """With any of the flags for refitting, all weights can be refitted."""
        return True

    add_normalization_v2 = add_normalization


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


def read_model(model: Any, path: str | None) -> Handle:
    """External data is sought beside `path`."""
    array = np.frombuffer(model, np.uint8)
    folder = os.fsencode(os.path.dirname(path) or ".") if path else None
    read, release = library.kiln_network_read_bytes, library.kiln_network_release
    return Handle(read, release, array.ctypes.data, array.size, folder)


class ParserErrors(Reporter):
    """A reader of models, which keeps its failures."""

    def __init__(self, logger: ILogger) -> None:
        super().__init__(logger)
        self._errors: list[ParserError] = []

    @property
    def num_errors(self) -> int:
        return len(self._errors)

    def get_error(self, index: int) -> ParserError:
        return self._errors[index]

    def clear_errors(self) -> None:
        self._errors.clear()

    def _use(self, network: Handle) -> None:
        raise NotImplementedError

    def _take(self, read: Any, *arguments: object) -> bool:
        try:
            self._use(read(*arguments))
        except Error as failure:
            self.logger.log(Severity.ERROR, str(failure))
            self._errors.append(ParserError(str(failure), failure.code))
            return False
        return True


class OnnxParser(ParserErrors, Flags):
    def __init__(self, network: INetworkDefinition, logger: ILogger) -> None:
        super().__init__(logger)
        self._graph = network._graph

    def supports_operator(self, op_name: str) -> bool:
        return op_name in map(decode, listed(library.kiln_operator_at))

    def parse(self, model: Any, path: str | None = None) -> bool:
        return self._take(read_model, model, path)

    def parse_from_file(self, model: str) -> bool:
        return self._take(read_network, model)

    def _use(self, network: Handle) -> None:
        library.kiln_network_infer(network, None, None)
        self._graph.adopt(network)
