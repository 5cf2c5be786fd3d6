"""GGUF's common blocks as packed matrices, with the same values. Each reader takes a block in each
row of bytes, and gives its codes in order, with the scales and offsets of its parts."""

from collections.abc import Callable

import gguf
import numpy as np

from ._matrices import Array, Packed, pack_nibbles

Parts = tuple[Array, Array, Array | int]  # w = codes * scales - offsets, or a zero point for all


def _half(blocks: Array, at: int) -> Array:
    return np.ascontiguousarray(blocks[:, at : at + 2]).view(np.float16)


def _planes(data: Array, bits: int, run: int) -> Array:
    """A run of bytes has one run of fields in its lowest bits, and the next above them."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: Array = data.reshape(len(data), -1, 1, run) >> shifts & (2**bits - 1)
    return fields.reshape(len(data), -1)


def _five_bits(data: Array) -> Array:
    return np.asarray(_planes(data[:, 4:], 4, 16) | _planes(data[:, :4], 1, 1) << 4)


def _k_scales(b: Array) -> tuple[Array, Array]:
    """Eight scales and eight offsets of six bits, in twelve bytes."""
    first, second, third = b[:, 4:8], b[:, 8:12], b[:, 12:16]
    scales = np.hstack([first & 63, third & 15 | first >> 6 << 4]).astype(np.float32)
    offsets = np.hstack([second & 63, third >> 4 | second >> 6 << 4]).astype(np.float32)
    return scales * _half(b, 0), offsets * _half(b, 2)


def _q6_k(b: Array) -> Parts:
    codes = _planes(b[:, :128], 4, 64) | _planes(b[:, 128:192], 2, 32) << 4
    return codes, b[:, 192:208].view(np.int8).astype(np.float32) * _half(b, 208), 32


_READERS: dict[str, Callable[[Array], Parts]] = {
    "Q4_0": lambda b: (_planes(b[:, 2:], 4, 16), _half(b, 0), 8),
    "Q4_1": lambda b: (_planes(b[:, 4:], 4, 16), _half(b, 0), -_half(b, 2)),
    "Q5_0": lambda b: (_five_bits(b[:, 2:]), _half(b, 0), 16),
    "Q5_1": lambda b: (_five_bits(b[:, 4:]), _half(b, 0), -_half(b, 2)),
    "Q8_0": lambda b: (b[:, 2:] ^ 128, _half(b, 0), 128),
    "Q4_K": lambda b: (_planes(b[:, 16:], 4, 32), *_k_scales(b)),
    "Q5_K": lambda b: (_planes(b[:, 48:], 4, 32) | _planes(b[:, 16:48], 1, 32) << 4, *_k_scales(b)),
    "Q6_K": _q6_k,
}


def repack(data: Array, kind: gguf.GGMLQuantizationType) -> Packed | None:
    """None for the other types."""
    if kind.name not in _READERS or data.ndim != 2:
        return None
    codes, scales, offsets = _READERS[kind.name](data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1]))
    rows = len(data), -1
    scales = scales.reshape(rows)
    if isinstance(offsets, int):
        if not kind.name.startswith("Q4"):
            return Packed("int8", (codes - np.uint8(offsets)).reshape(rows), scales)
        zeros: Array = np.full((1, 1), offsets, np.uint8)
    else:
        # A part with no scale is all offset, which codes of 0 and a scale of 1 give.
        codes = codes.reshape(*scales.shape, -1) * (scales != 0)[..., None]
        scales = np.where(scales == 0, np.ones_like(scales), scales)
        zeros = offsets.reshape(rows).astype(np.float32) / scales
    if kind.name.startswith("Q4"):
        return Packed("uint4", pack_nibbles(codes.reshape(rows)), scales, zeros)
    return Packed("uint8", codes.reshape(rows), scales, zeros)
