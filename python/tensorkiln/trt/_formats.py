"""Inputs and outputs that are not row-major, whose stored shape differs from their logical one."""

import ctypes
from collections.abc import Sequence
from typing import Any

from .._library import MAX_RANK, CLayout, CTensor, Error, Handle, decode, encode, library
from ._basics import Dims


def _tensor(shape: Sequence[int]) -> CTensor:
    if len(shape) > MAX_RANK:
        raise Error(f"a tensor has at most {MAX_RANK} axes")
    return CTensor(0, len(shape), tuple(map(int, shape)))


class Layout:
    def __init__(self, layout: CLayout) -> None:
        self._layout = layout
        self.format: int = layout.format
        self.components: int = layout.components
        self.channel_axis: int = layout.channel_axis
        self.description = decode(library.kiln_trt_format_name(layout.format))

    @classmethod
    def of(cls, engine: Handle, name: str) -> "Layout":
        return cls(library.kiln_trt_layout_of(engine, encode(name)))

    @classmethod
    def for_shape(cls, format: int, shape: Sequence[int]) -> "Layout":
        return cls(library.kiln_trt_layout_for(format, _tensor(shape)))

    def _convert(self, function: Any, shape: Sequence[int]) -> Dims:
        if not self.format:
            return Dims(shape)
        function(self._layout, tensor := _tensor(shape))
        return Dims(tensor.sizes)

    def stored(self, logical: Sequence[int]) -> Dims:
        return self._convert(library.kiln_trt_to_stored, logical)

    def logical(self, stored: Sequence[int]) -> Dims:
        return self._convert(library.kiln_trt_from_stored, stored)

    def strides(self, stored: Sequence[int]) -> Dims:
        logical, strides = _tensor(self.logical(stored)), (ctypes.c_int64 * MAX_RANK)()
        library.kiln_trt_strides(self._layout, logical, strides)
        return Dims(strides[: logical.rank])
