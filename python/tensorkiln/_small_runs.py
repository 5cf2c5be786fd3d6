"""A short cut for small NumPy arrays, which cost less to copy than to bind anew for each run."""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._library import CTensor, Handle, encode, library, new_context
from ._tensors import Signature, byte_size, describe_array, dtype_name, numpy_dtype

_LIMIT = 1 << 17  # bytes of inputs, and of outputs


class _Output:
    """A view of an output that the context keeps, renewed when it moves or changes shape."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.key = encode(name)
        self.tensor = CTensor()
        self.viewed = b""
        self.view: NDArray[Any] = np.empty(0)

    def renew(self) -> None:
        tensor = self.tensor
        memory = (ctypes.c_char * byte_size(tensor)).from_address(
            tensor.data or ctypes.addressof(tensor)
        )
        self.view = np.ndarray(tensor.sizes, numpy_dtype(tensor.dtype), memoryview(memory))
        self.viewed = bytes(tensor)


class _Stage:
    """A context that stays bound to arrays of its own."""

    def __init__(self, engine: Handle, outputs: Mapping[str, Signature]) -> None:
        self.context = new_context(engine)
        self.inputs: dict[str, NDArray[Any]] = {}
        self.outputs = [_Output(name) for name in outputs]

    def take(self, name: str, array: NDArray[Any]) -> None:
        staged = self.inputs.get(name)
        if staged is not None and staged.shape == array.shape:
            staged[...] = array
            return
        staged = array.copy()
        library.kiln_context_set_input(self.context, encode(name), describe_array(name, staged))
        self.inputs[name] = staged


class SmallRuns:
    def __init__(
        self, engine: Handle, inputs: Mapping[str, Signature], outputs: Mapping[str, Signature]
    ) -> None:
        self._engine = engine
        self._types = {name: signature.dtype for name, signature in inputs.items()}
        self._outputs = outputs
        self._idle: list[_Stage] = []
        self._is_worthwhile = "int4" not in map(dtype_name, self._types.values())

    def suits(self, inputs: Mapping[str, Any]) -> bool:
        if not self._is_worthwhile or type(inputs) is not dict or len(inputs) != len(self._types):
            return False
        size = 0
        for name, dtype in self._types.items():
            array = inputs.get(name)
            if type(array) is not np.ndarray or array.dtype != dtype:
                return False
            size += array.nbytes
        return size <= _LIMIT

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            stage = self._idle.pop()
        except IndexError:
            stage = _Stage(self._engine, self._outputs)
        for name, array in inputs.items():
            stage.take(name, array)
        library.kiln_context_run(stage.context)
        results, size = {}, 0
        for output in stage.outputs:
            library.kiln_context_get_output(stage.context, output.key, output.tensor)
            if bytes(output.tensor) != output.viewed:
                output.renew()
            results[output.name] = output.view.copy()
            size += output.view.nbytes
        if size <= _LIMIT:
            self._idle.append(stage)
        else:
            self._is_worthwhile = False
            self._idle.clear()
        return results
