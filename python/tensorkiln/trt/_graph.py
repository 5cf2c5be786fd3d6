"""TensorRT's tensors and layers, kept in step with a kiln_network.

A layer is edited after it is added, so it is written to the network, as one node of the domain
"trt", only when a shape is asked for or the network is built.
"""

import ctypes
import enum
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._constants import lend_constant
from .._library import (
    MEMORY_HOST,
    CAttribute,
    CLayer,
    CTensor,
    Error,
    Handle,
    decode,
    encode,
    library,
    listed,
)
from .._tensors import DTYPE_CODES, DTYPE_NAMES, make_tensor
from ._basics import Dims, flat_array, trt_dtype
from ._enums import KILN_TYPES, DataType, LayerType, TensorFormat, TensorLocation

_INTS, _FLOATS, _STRING = 1, 2, 3
_FLOAT64 = DTYPE_CODES["float64"]
_FLOAT_TYPES = {DTYPE_CODES[name] for name in ("float64", "float32", "float16", "bfloat16")}
# As in an unnamed layer's name, which calibration caches hold. Without spaces, its node's type.
_TITLES = {
    **{kind: kind.name.title().replace("_", "") for kind in LayerType},
    LayerType.ELEMENTWISE: "ElementWise",
    LayerType.FULLY_CONNECTED: "Fully Connected",
    LayerType.LRN: "LRN",
    LayerType.MATRIX_MULTIPLY: "Matrix Multiply",
    LayerType.NMS: "NMS",
    LayerType.PARAMETRIC_RELU: "Parametric ReLU",
    LayerType.RAGGED_SOFTMAX: "Ragged Softmax",
    LayerType.TOPK: "TopK",
}
_LAYER_TYPES = {title.replace(" ", ""): kind for kind, title in _TITLES.items()}


class ITensor:
    location = TensorLocation.DEVICE
    is_shape_tensor = False
    is_execution_tensor = True

    def __init__(self, graph: "Graph", name: str) -> None:
        self._graph = graph
        self._name = name
        self._outer_type: DataType | None = None
        self._range: tuple[float, float] | None = None
        self._holds_codes = False  # an INT8 input, whose layers may see the values it stands for
        self.allowed_formats = 1 << int(TensorFormat.LINEAR)

    @property
    def name(self) -> str:
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        self._graph.rename(self, name)

    @property
    def shape(self) -> Dims:
        return Dims(self._graph.signature(self).sizes)

    @shape.setter
    def shape(self, shape: Sequence[int]) -> None:
        if not self.is_network_input:
            raise Error(f'"{self.name}" is not an input, so its shape cannot be set')
        self._graph.declare_input(self, self._graph.signature(self).dtype, shape)

    @property
    def dtype(self) -> DataType:
        if self._outer_type:
            return self._outer_type
        dtype = self._graph.signature(self).dtype
        return DataType.FLOAT if dtype == _FLOAT64 else trt_dtype(dtype)

    @dtype.setter
    def dtype(self, dtype: DataType) -> None:
        """Counts for an input or output, which is converted at the edge of the engine."""
        self._outer_type = dtype

    @property
    def is_network_input(self) -> bool:
        return self in self._graph.inputs

    @property
    def is_network_output(self) -> bool:
        return self in self._graph.outputs

    @property
    def dynamic_range(self) -> tuple[float, float] | None:
        return self._range

    @dynamic_range.setter
    def dynamic_range(self, bounds: tuple[float, float]) -> None:
        if not self.set_dynamic_range(*bounds):
            raise ValueError(f'the range of "{self.name}" must be finite and rise, and is {bounds}')

    def set_dynamic_range(self, min: float, max: float) -> bool:
        if not -math.inf < min <= max < math.inf:
            return False
        self._range = (min, max)
        if self._holds_codes:
            self._graph.type_int8_input(self, is_quantized=True)
        return True

    def reset_dynamic_range(self) -> None:
        self._range = None


class ILayer:
    """A subclass only names its settings, which become its node's attributes, less any "_nd"."""

    type = LayerType.PLUGIN
    precision: DataType | None = None
    metadata = ""
    name: str
    num_outputs = 1
    _weights: tuple[str | None, ...] = ()  # the settings that stand in for inputs, by place
    _domain = "trt"
    _operator = ""  # if that is not its title
    _graph: "Graph"
    _index: int
    _inputs: list[ITensor | None]
    _outputs: list[ITensor]
    _nodes: list[int]  # where its nodes stand in the kiln_network

    def __setattr__(self, key: str, value: object) -> None:
        if hasattr(self, "_index"):
            if key == "type" or not hasattr(self, key):
                raise AttributeError(f'{key} cannot be set on layer "{self.name}"')
            self._graph.unsaved[self._index] = self
        super().__setattr__(key, value)

    @property
    def num_inputs(self) -> int:
        return len(self._inputs)

    @property
    def precision_is_set(self) -> bool:
        return self.precision is not None

    def reset_precision(self) -> None:
        self.precision = None

    def get_input(self, index: int) -> ITensor | None:
        return self._inputs[index] if index < len(self._inputs) else None

    def set_input(self, index: int, tensor: ITensor) -> None:
        inputs = self._inputs + [None] * (index + 1 - len(self._inputs))
        inputs[index] = tensor
        self._inputs = inputs

    def get_output(self, index: int) -> ITensor:
        return self._outputs[index]

    def get_output_type(self, index: int) -> DataType:
        return self._outputs[index].dtype

    def set_output_type(self, index: int, dtype: DataType) -> None:
        """Asks for that precision in the layer; a network's output takes its type from `dtype`."""
        self.precision = self.precision or dtype

    def _attributes(self) -> dict[str, Any]:
        return {
            key.removesuffix("_nd"): value
            for key, value in vars(self).items()
            if not hasattr(ILayer, key) and key not in ("name", *self._weights) and key[0] != "_"
        }

    def _input_names(self) -> list[str]:
        names = [tensor.name if tensor else "" for tensor in self._inputs]
        names += [""] * (len(self._weights) - len(names))
        for place, key in enumerate(self._weights):
            if key and not names[place] and getattr(self, key) is not None:
                names[place] = self._graph.lend(getattr(self, key), f"(Layer* {self._index}) {key}")
        return names

    def _put(self, part: int, operator: str, inputs: list[str], outputs: list[ITensor]) -> None:
        """Writes one of its nodes, over any that it had before."""
        graph, names = self._graph, [tensor.name for tensor in outputs]
        node = _make_node(self.name, operator, inputs, names, self._attributes())
        node.domain, node.opset = encode(self._domain), 1
        if part < len(self._nodes):
            library.kiln_network_replace_layer(graph.handle, self._nodes[part], node)
        else:
            library.kiln_network_add_layer(graph.handle, node)
            self._nodes.append(graph.node_count)
            graph.node_count += 1

    def _save(self) -> None:
        operator = self._operator or _TITLES[self.type].replace(" ", "")
        self._put(0, operator, self._input_names(), self._outputs)


class _ParsedLayer(ILayer):
    """One node of a model. Its name, inputs and precision can change."""

    def _save(self) -> None:
        node = library.kiln_network_layer_at(self._graph.handle, self._index).contents
        names = [encode(tensor.name if tensor else "") for tensor in self._inputs]
        if (node.name, node.inputs[: node.input_count]) != (encode(self.name), names):
            edited = CLayer.from_buffer_copy(node)
            edited.name, edited.input_count = encode(self.name), len(names)
            edited.inputs = (ctypes.c_char_p * len(names))(*names)
            library.kiln_network_replace_layer(self._graph.handle, self._index, edited)


class Graph:
    def __init__(self, is_strongly_typed: bool) -> None:
        self.is_strongly_typed = is_strongly_typed
        self.handle = Handle(library.kiln_network_create, library.kiln_network_release)
        self.inputs: list[ITensor] = []
        self.outputs: list[ITensor] = []
        self.layers: list[ILayer] = []
        self.tensors: dict[str, ITensor] = {}
        self.node_count = 0
        self._is_parsed = False
        self.unsaved: dict[int, ILayer] = {}
        self.weight_names: dict[int, str] = {}  # by address
        self.suppliers: dict[tuple[str, str, str], Any] = {}  # of the plugins added as objects
        self.scope_numbers = itertools.count()

    def tensor(self, name: str) -> ITensor:
        if name not in self.tensors:
            self.tensors[name] = ITensor(self, name)
        return self.tensors[name]

    def adopt(self, handle: Handle) -> None:
        """Takes a network that was read from a model."""
        if self.tensors:
            raise Error("a model can be parsed only into an empty network")
        self.handle, self._is_parsed = handle, True
        names = listed(lambda index: library.kiln_network_input(handle, index, None))
        self.inputs = [self.tensor(decode(name)) for name in names]
        self.outputs = [
            self.tensor(decode(name)) for name in listed(library.kiln_network_output, handle)
        ]
        for pointer in listed(library.kiln_network_layer_at, handle):
            node, layer = pointer.contents, _ParsedLayer()
            layer.type = _LAYER_TYPES[decode(library.kiln_trt_layer_kind(node.type))]
            inputs = [
                self.tensor(decode(x)) if x else None for x in node.inputs[: node.input_count]
            ]
            outputs = [decode(name) for name in node.outputs[: node.output_count] if name]
            self._append(layer, decode(node.name), inputs, outputs)
        self.node_count = len(self.layers)
        for tensor in self.inputs:
            declared = self.declared(tensor)
            tensor._holds_codes = declared.dtype == KILN_TYPES[DataType.INT8] and declared.rank >= 0

    def add(self, layer: ILayer, inputs: Sequence[ITensor | None]) -> None:
        name = f"(Unnamed Layer* {len(self.layers)}) [{_TITLES[layer.type]}]"
        outputs = [f"{name}_output{f'_{i + 1}' if i else ''}" for i in range(layer.num_outputs)]
        self._append(layer, name, inputs, outputs)
        self.unsaved[layer._index] = layer

    def _append(
        self, layer: ILayer, name: str, inputs: Sequence[ITensor | None], outputs: list[str]
    ) -> None:
        layer.name, layer.num_outputs = name, len(outputs)
        layer._graph, layer._nodes = self, []
        layer._inputs, layer._outputs = list(inputs), list(map(self.tensor, outputs))
        layer._index = len(self.layers)
        self.layers.append(layer)

    def lend(self, weights: Any, name: str) -> str:
        """Gives the constant's name, which the program may have chosen, or "" if it is empty."""
        array = flat_array(weights)
        if array.size or name.endswith("weights"):
            name = self.weight_names.get(array.ctypes.data, name)
            lend_constant(self.handle, name, array)
            return name
        return ""

    def name_weights(self, weights: Any, name: str) -> None:
        address = flat_array(weights).ctypes.data
        self.weight_names[address] = name
        self.unsaved.update((layer._index, layer) for layer in self.layers if layer._weights)

    def save(self) -> None:
        for index, layer in list(self.unsaved.items()):
            try:
                layer._save()
            except (Error, TypeError, ValueError) as failure:
                raise Error(f'layer "{layer.name}": {failure}') from None
            del self.unsaved[index]

    @property
    def has_own_scales(self) -> bool:
        return any(x.type in (LayerType.QUANTIZE, LayerType.DEQUANTIZE) for x in self.layers)

    def type_int8_input(self, tensor: ITensor, is_quantized: bool) -> None:
        """Its layers see floats if the engine is to dequantise it, and otherwise its integers."""
        is_real = is_quantized and not self.is_strongly_typed and not self.has_own_scales
        declared, seen = self.declared(tensor), DataType.FLOAT if is_real else DataType.INT8
        tensor._outer_type = tensor._outer_type or DataType.INT8
        if declared.dtype != KILN_TYPES[seen]:
            self.declare_input(tensor, KILN_TYPES[seen], declared.sizes)

    def quantized_edges(self, int8_is_allowed: bool) -> list[ITensor]:
        """The inputs and outputs that are INT8 outside the engine, and floats inside it."""
        needs_scales = int8_is_allowed and not self._is_parsed  # to ONNX, int8 is an integer
        for tensor in self.inputs:
            if tensor._holds_codes:
                self.type_int8_input(tensor, needs_scales or tensor._range is not None)
        return [
            tensor
            for tensor in self.inputs + self.outputs
            if tensor._outer_type is DataType.INT8 and self.signature(tensor).dtype in _FLOAT_TYPES
        ]

    def finished(self) -> Handle:
        """The kiln_network with every edit in it."""
        self.save()
        for tensor in self.inputs + self.outputs:
            if not tensor._outer_type and self._edge_type(tensor) == _FLOAT64:
                tensor._outer_type = DataType.FLOAT  # TensorRT has no float64
        for name in list(listed(library.kiln_network_output, self.handle)):
            library.kiln_network_unmark_output(self.handle, name)
        for tensor in self.outputs:
            dtype = KILN_TYPES[tensor._outer_type] if tensor._outer_type else 0
            library.kiln_network_mark_output(self.handle, encode(tensor.name), dtype)
        for tensor in self.inputs:
            if tensor._outer_type:
                library.kiln_network_convert_input(
                    self.handle, encode(tensor.name), KILN_TYPES[tensor._outer_type]
                )
        return self.handle

    def _edge_type(self, tensor: ITensor) -> int:
        """0 if it is not known until the build has its profiles, or finds the fault."""
        try:
            return int(self.infer(tensor.name).dtype)
        except Error:
            return 0

    def infer(self, name: str) -> CTensor:
        signature = CTensor()
        library.kiln_network_infer(self.handle, encode(name), signature)
        return signature

    def declared(self, tensor: ITensor) -> CTensor:
        signature = CTensor()
        library.kiln_network_input(self.handle, self.inputs.index(tensor), signature)
        return signature

    def signature(self, tensor: ITensor) -> CTensor:
        self.save()
        return self.infer(tensor.name)

    def rename(self, tensor: ITensor, name: str) -> None:
        if name != tensor.name:
            self.save()
            library.kiln_network_rename_tensor(self.handle, encode(tensor.name), encode(name))
            self.tensors[name] = self.tensors.pop(tensor.name)
            tensor._name = name

    def declare_input(self, tensor: ITensor, dtype: int, shape: Sequence[int]) -> None:
        signature = make_tensor(tensor.name, DTYPE_NAMES[dtype], Dims(shape), None, MEMORY_HOST)
        library.kiln_network_set_input(self.handle, encode(tensor.name), signature)


def _make_attribute(name: str, value: Any) -> CAttribute:
    values: ctypes.Array[Any]
    if isinstance(value, enum.Enum):
        value = KILN_TYPES[value] if isinstance(value, DataType) else value.value
    if isinstance(value, str):
        kind, values = _STRING, ctypes.create_string_buffer(encode(value), len(encode(value)))
    elif (array := np.ravel(value)).dtype.kind == "f" and array.size:
        kind, values = _FLOATS, (ctypes.c_float * array.size)(*array.tolist())
    else:
        kind, values = _INTS, (ctypes.c_int64 * array.size)(*array.tolist())
    return CAttribute(encode(name), kind, len(values), ctypes.cast(values, ctypes.c_void_p))


def _make_node(
    name: str, operator: str, inputs: list[str], outputs: list[str], attributes: dict[str, Any]
) -> CLayer:
    rows = [_make_attribute(key, value) for key, value in attributes.items() if value is not None]
    return CLayer(
        name=encode(name),
        type=encode(operator),
        input_count=len(inputs),
        output_count=len(outputs),
        attribute_count=len(rows),
        inputs=(ctypes.c_char_p * len(inputs))(*map(encode, inputs)),
        outputs=(ctypes.c_char_p * len(outputs))(*map(encode, outputs)),
        attributes=(CAttribute * len(rows))(*rows),
    )
