"""Layers as plain data, which can be hashed for the cache and then made into a network."""

import ctypes
import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from .._constants import lend_constant
from .._library import MEMORY_HOST, CAttribute, CLayer, Handle, encode, library
from .._tensors import DTYPE_CODES, dtype_name, make_tensor, numpy_dtype

OPSET = 23
CALL_KEY = "torch.call"
DTYPES = {
    getattr(torch, name): DTYPE_CODES[name]
    for name in (
        *("bool", "uint8", "int8", "int16", "int32", "int64"),
        *("float16", "bfloat16", "float32", "float64"),
    )
}
_INTS, _FLOATS, _STRING = 1, 2, 3


class UnsupportedError(Exception):
    """Says why a node stays in PyTorch."""


class Value(NamedTuple):
    """A tensor of the network. A size is an int, or a SymPy expression if it is open."""

    name: str
    dtype: Any
    shape: tuple[Any, ...]

    @property
    def rank(self) -> int:
        return len(self.shape)


class Layer(NamedTuple):
    name: str
    type: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


def plain(value: Any) -> Any:
    """A number, or the expression of one that is symbolic. Unlike a SymInt, it adds no guards."""
    if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value
    expression = value.node.expr
    return int(expression) if getattr(expression, "is_Integer", False) else expression


def is_open(value: Any) -> bool:
    return hasattr(value, "free_symbols")


def value_like(name: str, tensor: Any) -> Value:
    return Value(name, tensor.dtype, tuple(map(plain, tensor.shape)))


def array_of(tensor: Any) -> Any:
    """A copy on the host."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    data = copy.view(-1).view(torch.uint8).numpy()
    return data.view(numpy_dtype(DTYPES[tensor.dtype])).reshape(tuple(tensor.shape))


_SIZE_OPERATORS = {
    "Add": "Add",
    "Mul": "Mul",
    "Max": "Max",
    "Min": "Min",
    "Mod": "Mod",
    "PythonMod": "Mod",
    "CleanDiv": "Div",
}
_ROUNDINGS = {"TruncToInt": "Identity", "FloorToInt": "Floor", "CeilToInt": "Ceil"}
_REAL_OPERATORS = {
    **{kind: kind for kind in ("Add", "Mul", "Max", "Min", "Pow")},
    "ToFloat": "Identity",
    "IntTrueDiv": "Div",
    "FloatTrueDiv": "Div",
    "FloatPow": "Pow",
    "OpaqueUnaryFn_sqrt": "Sqrt",
}


class Network:
    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.outputs: list[str] = []
        self.layers: list[Layer] = []
        self.constants: dict[str, Any] = {}
        self.weights: dict[str, int] = {}  # the graph's arguments that are frozen, by position
        self.size_inputs: list[Any] = []  # symbols that need an empty input to show them
        self.scope = ""  # the node that is being converted
        self.sources: dict[str, Value] = {}  # what each reshaped tensor was made from
        self._sizes: dict[Any, str] = {}

    def add_many(self, kind: str, count: int, *inputs: Value | str, **attributes: Any) -> list[str]:
        name = f"{self.scope}/{kind}_{len(self.layers)}"
        outputs = [f"{name}:{index}" for index in range(count)]
        names = [value if isinstance(value, str) else value.name for value in inputs]
        self.layers.append(Layer(name, kind, names, outputs, attributes))
        return outputs

    def add(self, kind: str, *inputs: Value | str, **attributes: Any) -> str:
        return self.add_many(kind, 1, *inputs, **attributes)[0]

    def mark_output(self, value: Value | str, name: str) -> None:
        self.add("Identity", value)
        self.layers[-1].outputs[0] = name
        self.outputs.append(name)

    def constant(self, value: Any, dtype: Any = torch.int64) -> str:
        name = f"constant/{len(self.constants)}"
        with np.errstate(over="ignore"):
            self.constants[name] = np.array(value).astype(numpy_dtype(DTYPES[dtype]))
        return name

    def cast(self, value: Any, dtype: Any) -> str:
        """A tensor, a number or an open size, as a tensor of that type."""
        if isinstance(value, Value):
            return value.name if value.dtype == dtype else self.convert(value, dtype)
        if is_open(value):
            vector = self.size(value) if getattr(value, "is_integer", False) else self._real(value)
            return self.convert(self.add("Squeeze", vector, self.constant([0])), dtype)
        return self.constant(value, dtype)

    def convert(self, value: Value | str, dtype: Any) -> str:
        return self.add("Cast", value, to=DTYPES[dtype])

    def sizes(self, sizes: Iterable[Any]) -> str:
        sizes = list(sizes)
        if not any(map(is_open, sizes)):
            return self.constant(sizes)
        return self.add("Concat", *map(self.size, sizes), axis=0)

    def reshape(self, value: Value | str, shape: Iterable[Any]) -> str:
        return self.add("Reshape", value, self.sizes(shape), allowzero=1)

    def expand(self, value: Value | str, shape: Iterable[Any]) -> str:
        return self.add("Expand", value, self.sizes(shape))

    def size(self, size: Any) -> str:
        """A vector of one integer."""
        if not is_open(size) or size.is_Integer:
            return self.constant([int(size)])
        if not size.is_integer:
            raise UnsupportedError(f"the size {size} is not made by integer arithmetic")
        if size not in self._sizes:
            self._sizes[size] = self._compute(size)
        return self._sizes[size]

    def _compute(self, size: Any) -> str:
        for value in self.inputs:
            if size in value.shape:
                axis = value.shape.index(size)
                return self.add("Shape", value, start=axis, end=axis + 1)
        kind = type(size).__name__
        if size.is_Symbol:
            self.size_inputs.append(size)
            return self.add("Shape", f"size/{size}", end=1)
        if kind in _ROUNDINGS:
            return self.convert(self.add(_ROUNDINGS[kind], self._real(size.args[0])), torch.int64)
        if kind == "Pow" and size.exp.is_Integer and size.exp > 0:
            kind, operands = "Mul", [self.size(size.base)] * int(size.exp)
        elif kind == "FloorDiv" or kind in _SIZE_OPERATORS:
            operands = [self.size(operand) for operand in size.args]
        else:
            raise UnsupportedError(f"the size {size} is not made by integer arithmetic")
        if kind != "FloorDiv":
            return functools.reduce(functools.partial(self.add, _SIZE_OPERATORS[kind]), operands)
        if not size.args[0].is_nonnegative or not size.args[1].is_positive:
            operands[0] = self.add("Sub", operands[0], self.add("Mod", *operands))
        return self.add("Div", *operands)

    def _real(self, number: Any) -> str:
        """A vector of one of Python's floats, made from sizes."""
        kind = type(number).__name__
        if getattr(number, "is_Number", False):
            return self.constant([float(number)], torch.float64)
        if getattr(number, "is_integer", False):
            return self.convert(self.size(number), torch.float64)
        if kind not in _REAL_OPERATORS:
            raise UnsupportedError(f"Kiln cannot work out {number} from the sizes")
        operands, add = (
            map(self._real, number.args),
            functools.partial(self.add, _REAL_OPERATORS[kind]),
        )
        return add(*operands) if len(number.args) == 1 else functools.reduce(add, operands)

    def text(self) -> str:
        """All that decides the engine, but for the weights' values."""
        constants = [(str(a.dtype), a.shape, a.tobytes()) for a in self.constants.values()]
        return repr((self.inputs, self.outputs, self.layers, constants, list(self.weights)))

    def create(self, weights: Mapping[int, Any], call: str | None) -> Handle:
        network = Handle(library.kiln_network_create, library.kiln_network_release)
        size_inputs = [Value(f"size/{size}", torch.int64, (size, 0)) for size in self.size_inputs]
        for name, dtype, shape in self.inputs + size_inputs:
            fixed = [-1 if is_open(size) else size for size in shape]
            signature = make_tensor(name, dtype_name(dtype), fixed, None, MEMORY_HOST)
            library.kiln_network_set_input(network, encode(name), signature)
            for axis, size in enumerate(shape):
                if is_open(size):
                    library.kiln_network_name_size(network, encode(name), axis, encode(str(size)))
        for name, array in self.constants.items():
            lend_constant(network, name, array)
        for name, position in self.weights.items():
            lend_constant(network, name, array_of(weights[position]))
        for layer in self.layers:
            _add_layer(network, layer)
        for name in self.outputs:
            library.kiln_network_mark_output(network, encode(name), 0)
        if call:
            library.kiln_network_set_metadata(network, encode(CALL_KEY), encode(call))
        return network


def _add_layer(network: Handle, layer: Layer) -> None:
    arrays, attributes = [], []
    for name, value in layer.attributes.items():
        if isinstance(value, str):
            kind, array = _STRING, np.frombuffer(value.encode(), np.uint8)
        elif isinstance(value, float):
            kind, array = _FLOATS, np.array([value], np.float32)
        else:
            kind, array = _INTS, np.array(value, np.int64, ndmin=1)
        arrays.append(array)
        attributes.append(CAttribute(encode(name), kind, array.size, array.ctypes.data))
    names = layer.inputs, layer.outputs
    described = CLayer(
        *(encode(layer.name), encode(layer.type), None, OPSET),
        *(*map(len, names), len(attributes)),
        *((ctypes.c_char_p * len(some))(*map(encode, some)) for some in names),
        (CAttribute * len(attributes))(*attributes),
    )
    library.kiln_network_add_layer(network, described)
