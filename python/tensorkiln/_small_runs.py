"""A short cut for small NumPy arrays, which cost less to copy than to bind anew for each run.

A large input is read where it lies, so a model that makes small outputs of an image takes it too.
"""

import ctypes
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._context import Context
from ._library import MEMORY_HOST, CTensor
from ._pool import ContextPool
from ._tensors import Signature, array_form, byte_size, dtype_name, numpy_dtype

_LIMIT = 1 << 17  # bytes of inputs, and of outputs


def _view_of(tensor: CTensor) -> NDArray[Any]:
    address = tensor.data or ctypes.addressof(tensor)
    memory = (ctypes.c_char * byte_size(tensor)).from_address(address)
    return np.ndarray(tensor.sizes, numpy_dtype(tensor.dtype), memoryview(memory))


class _Stage:
    """Arrays that a context stays bound to, and views of the outputs that it keeps."""

    def __init__(self, context: Context, inputs: Mapping[str, NDArray[Any]]) -> None:
        self.inputs: dict[str, NDArray[Any]] = {}
        self.lent: list[tuple[str, tuple[int, ...], CTensor]] = []
        self.outputs: list[tuple[str, NDArray[Any]]] = []
        self.viewed = b""
        for tensor, (name, array) in zip(context.inputs, inputs.items(), strict=True):
            if array.nbytes > _LIMIT:
                self.lent.append((name, array.shape, tensor))
            else:
                self.inputs[name] = np.array(array, order="C")
            tensor.data = self.inputs.get(name, array).ctypes.data
        types = context.accept([array_form(name, array) for name, array in inputs.items()])
        self.has_small_outputs = all(dtype and -1 not in shape for dtype, shape in types) and (
            sum(math.prod(shape) * numpy_dtype(dtype).itemsize for dtype, shape in types) <= _LIMIT
        )
        for tensor in context.outputs:
            tensor.data, tensor.memory = None, MEMORY_HOST
        context.bind()

    def take(self, context: Context, inputs: Mapping[str, NDArray[Any]]) -> bool:
        """False if a shape differs."""
        for name, staged in self.inputs.items():
            array = inputs[name]
            if array.shape != staged.shape:
                return False
            staged[...] = array
        for name, shape, tensor in self.lent:
            if inputs[name].shape != shape:
                return False
            tensor.data = inputs[name].ctypes.data
        if self.lent:
            context.bind()
        return True


class SmallRuns:
    def __init__(
        self,
        pool: ContextPool,
        inputs: Mapping[str, Signature],
        outputs: Mapping[str, Signature],
        *,
        is_on_cpu: bool,
    ) -> None:
        self._pool = pool
        self._takes_large_inputs = is_on_cpu
        self._types = {name: signature.dtype for name, signature in inputs.items()}
        self._outputs = outputs
        self._is_worthwhile = "int4" not in map(dtype_name, self._types.values())

    def suits(self, inputs: Mapping[str, Any]) -> bool:
        if not self._is_worthwhile or type(inputs) is not dict or len(inputs) != len(self._types):
            return False
        size = 0
        for name, dtype in self._types.items():
            array = inputs.get(name)
            if type(array) is not np.ndarray or array.dtype != dtype:
                return False
            if array.nbytes <= _LIMIT:
                size += array.nbytes
            elif not (self._takes_large_inputs and array.flags.carray):
                return False
        return size <= _LIMIT

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any] | None:
        """None, without running, if the inputs and the outputs are both large."""
        context = self._pool.take()
        try:
            stage = context.stage
            if stage is None or not stage.take(context, inputs):
                context.stage = None
                ordered = {name: inputs[name] for name in self._types}
                stage = _Stage(context, ordered)
                if stage.lent and not stage.has_small_outputs:
                    self._takes_large_inputs = False
                    return None
                context.stage = stage
            context.run()
            context.describe_outputs()
            if bytes(context.described) != stage.viewed:
                views = [_view_of(tensor) for tensor in context.results]
                stage.outputs = list(zip(self._outputs, views, strict=True))
                stage.viewed = bytes(context.described)
                self._is_worthwhile &= sum(view.nbytes for view in views) <= _LIMIT
            return {name: view.copy() for name, view in stage.outputs}
        finally:
            if self._is_worthwhile:  # or else it keeps large outputs that no later run will use
                self._pool.give(context)
