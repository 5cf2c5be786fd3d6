"""Running an engine on PyTorch's tensors, as one of its operators, with little work for Python."""

from collections.abc import Sequence
from typing import Any

import torch

from .._engine import Engine
from .._library import MEMORY_DEVICE, MEMORY_HOST, Error
from .._run import bind_inputs
from ._network import DTYPES, array_of

_TYPES = {code: dtype for dtype, code in DTYPES.items()}


class Launcher:
    """Takes tensors in the order of `names`, and gives the outputs in the engine's."""

    def __init__(self, engine: Engine, names: Sequence[str]) -> None:
        self._engine = engine
        self._pool, self._gpu = engine._pool, engine._gpu
        self._device = torch.device(engine.device)
        self._memory = MEMORY_HOST if self._gpu is None else MEMORY_DEVICE
        self._inputs = [(name, list(names).index(name)) for name in engine.inputs]

    def __call__(self, tensors: Sequence[Any]) -> list[Any]:
        pool, device, memory = self._pool, self._device, self._memory
        dense, located = [], []
        for name, index in self._inputs:
            tensor = tensors[index].contiguous().resolve_neg()
            if tensor.device != device:
                raise Error(f'"{name}" is on {tensor.device}, but the engine is on {device}')
            dense.append(tensor)
            located.append(((DTYPES[tensor.dtype], tensor.shape, memory), tensor.data_ptr()))
        stream = None if self._gpu is None else torch._C._cuda_getCurrentRawStream(self._gpu)
        context = pool.take(None if stream is None else pool.identify(stream))
        try:
            results = []
            types = bind_inputs(context, located)
            for port, (dtype, shape) in zip(context.outputs, types, strict=True):
                if -1 in shape:
                    return self._run_for_late_sizes(dense)
                result = torch.empty(shape, dtype=_TYPES[dtype], device=device)
                port.data, port.memory = result.data_ptr(), memory
                results.append(result)
            context.bind()
            if stream is None:
                context.run()
            else:
                context.enqueue(stream)
        finally:
            pool.give(context)
        return results

    def _run_for_late_sizes(self, tensors: Sequence[Any]) -> list[Any]:
        """The slower way, for an output whose size the engine learns only as it runs."""
        names = [name for name, _ in self._inputs]
        if self._gpu is not None:
            return list(self._engine.run(dict(zip(names, tensors, strict=True))).values())
        arrays = self._engine.run(dict(zip(names, map(array_of, tensors), strict=True))).values()
        return [
            torch.from_numpy(array.reshape(-1).view("uint8"))
            .view(getattr(torch, array.dtype.name))
            .view(array.shape)
            for array in arrays
        ]
