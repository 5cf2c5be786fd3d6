"""Describing a network to the C library, layer by layer."""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._constants import lend_constant
from .._library import MEMORY_HOST, CAttribute, CLayer, Handle, encode, library
from .._tensors import DTYPE_CODES, make_tensor

Operand = str | NDArray[Any] | np.generic
_INTS, _FLOATS, _STRING = 1, 2, 3


def ints(*values: int) -> NDArray[np.int64]:
    return np.array(values, np.int64)


def _names(names: Sequence[str]) -> Any:
    return (ctypes.c_char_p * len(names))(*map(encode, names))


def _attribute(value: Any) -> tuple[int, NDArray[Any]]:
    if isinstance(value, str):
        return _STRING, np.frombuffer(encode(value), np.uint8)
    if isinstance(value, float):
        return _FLOATS, np.array([value], np.float32)
    return _INTS, np.array(value, np.int64).reshape(-1)


class Network:
    """`network.Add(a, b)` adds an ONNX layer and names its result. An array operand is borrowed."""

    def __init__(self) -> None:
        self.handle = Handle(library.kiln_network_create, library.kiln_network_release)
        self.scope = ""  # begins the names of the layers that are added
        self._numbers = itertools.count()

    def __getattr__(self, operator: str) -> Callable[..., str]:
        return lambda *inputs, **attributes: self.layer(operator, inputs, 1, **attributes)[0]

    def layer(
        self, operator: str, inputs: Sequence[Operand], outputs: int | list[str], **attributes: Any
    ) -> list[str]:
        domain, _, operator = operator.rpartition(".")
        name = f"{self.scope}/{operator}_{next(self._numbers)}"
        if isinstance(outputs, int):
            outputs = [f"{name}:{i}" for i in range(outputs)]
        values = {key: _attribute(value) for key, value in attributes.items()}
        rows = [
            CAttribute(encode(k), kind, v.size, v.ctypes.data) for k, (kind, v) in values.items()
        ]
        layer = CLayer(
            *(encode(name), encode(operator), encode(domain), 0),
            *(len(inputs), len(outputs), len(rows)),
            _names([x if isinstance(x, str) else self.constant(x) for x in inputs]),
            _names(outputs),
            (CAttribute * len(rows))(*rows),
        )
        library.kiln_network_add_layer(self.handle, layer)
        return outputs

    def constant(self, value: NDArray[Any] | np.generic) -> str:
        name = f"{self.scope}/constant_{next(self._numbers)}"
        lend_constant(self.handle, name, value)
        return name

    def input(self, name: str, dtype: DTypeLike, *sizes: int | str) -> str:
        """A size that is a name is open."""
        shape = [-1 if isinstance(size, str) else size for size in sizes]
        signature = make_tensor(name, np.dtype(dtype).name, shape, None, MEMORY_HOST)
        library.kiln_network_set_input(self.handle, encode(name), signature)
        for axis, size in enumerate(sizes):
            if isinstance(size, str):
                library.kiln_network_name_size(self.handle, encode(name), axis, encode(size))
        return name

    def output(self, name: str, tensor: str) -> None:
        if name != tensor:
            self.layer("Identity", [tensor], [name])
        library.kiln_network_mark_output(self.handle, encode(name), 0)

    def cast(self, x: Operand, dtype: DTypeLike) -> str:
        return self.Cast(x, to=DTYPE_CODES[np.dtype(dtype).name])

    def reshape(self, x: Operand, *shape: int) -> str:
        """A size of 0 stays as it is."""
        return self.Reshape(x, ints(*shape))

    def column(self, x: Operand) -> str:
        return self.Unsqueeze(x, ints(1))
