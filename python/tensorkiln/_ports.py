"""Sequences and optionals, which the C library takes and gives as tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ._library import Error, Handle, library
from ._tensors import Signature, dense_array

OPTIONAL, SEQUENCE, SEQUENCE_SIZES, SEQUENCE_ITEM = 1, 2, 4, 8
_STRUCTURED = OPTIONAL | SEQUENCE | SEQUENCE_SIZES | SEQUENCE_ITEM


def _structured(flags_at: Any, engine: Handle, names: Mapping[str, Signature]) -> dict[str, int]:
    flags = {name: flags_at(engine, index) & _STRUCTURED for index, name in enumerate(names)}
    return {name: value for name, value in flags.items() if value}


def _stack(name: str, items: Any, signature: Signature, is_ragged: bool) -> dict[str, Any]:
    arrays = [dense_array(name, item, signature.dtype) for item in items]
    wanted = signature.shape[1:]
    for index, array in enumerate(arrays):
        fits = array.ndim == len(wanted) and all(
            size in (-1, given) for size, given in zip(wanted, array.shape, strict=True)
        )
        if not fits or array.dtype != signature.dtype:
            raise Error(
                f'item {index} of input "{name}" is {array.dtype} {list(array.shape)}, '
                f"but must be {signature.dtype} {list(wanted)}"
            )
    sizes = np.array([(1, *x.shape) for x in arrays], np.int64).reshape(-1, 1 + len(wanted))
    largest = np.maximum(sizes[:, 1:].max(0, initial=1), wanted)
    stack = np.zeros((len(arrays), *map(int, largest)), signature.dtype)
    for index, array in enumerate(arrays):
        stack[index, ...][tuple(map(slice, array.shape))] = array
    return {name: stack, f"{name}.sizes": sizes} if is_ragged else {name: stack}


class Ports:
    """False if the engine has only plain tensors."""

    def __init__(
        self, engine: Handle, inputs: Mapping[str, Signature], outputs: Mapping[str, Signature]
    ) -> None:
        self._signatures = inputs
        self.inputs = _structured(library.kiln_engine_input_flags, engine, inputs)
        self._outputs = _structured(library.kiln_engine_output_flags, engine, outputs)

    def __bool__(self) -> bool:
        return bool(self.inputs or self._outputs)

    def pack(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Makes tensors of lists, and leaves out optionals that are None."""
        tensors: dict[str, Any] = {}
        for name, value in inputs.items():
            flags = self.inputs.get(name, 0)
            if flags & SEQUENCE and isinstance(value, list | tuple):
                is_ragged = self.inputs.get(f"{name}.sizes", 0) & SEQUENCE_SIZES
                tensors |= _stack(name, value, self._signatures[name], bool(is_ragged))
            elif value is not None or not flags & OPTIONAL:
                tensors[name] = value
        return tensors

    def unpack(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Makes a list of each sequence."""
        results: dict[str, Any] = {}
        for name, tensor in tensors.items():
            flags, owner = self._outputs.get(name, 0), name.rpartition(".")[0]
            if tensor is None:
                results[owner if flags & (SEQUENCE_ITEM | SEQUENCE_SIZES) else name] = None
            elif flags & SEQUENCE_ITEM:
                results.setdefault(owner, []).append(tensor)
            elif flags & SEQUENCE:
                items = tensor if hasattr(tensor, "__getitem__") else tensor.numpy()
                results[name] = [items[index, ...] for index in range(items.shape[0])]
            elif flags & SEQUENCE_SIZES:
                sizes = (tensor if hasattr(tensor, "tolist") else tensor.numpy()).tolist()
                results[owner] = [
                    item[tuple(map(slice, row[1:]))]
                    for item, row in zip(results[owner], sizes, strict=True)
                ]
            else:
                results[name] = tensor
        return results
