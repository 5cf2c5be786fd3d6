"""Weight matrices, as floats or as packed codes, and our own quantisation."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_CODE_TYPES = {"uint8": np.uint8, "int8": np.int8, "e4m3": ml_dtypes.float8_e4m3fn}
_ELEMENTS_AT_ONCE = 1 << 18  # so that the quantiser's temporaries stay in the cache


@dataclass(frozen=True)
class Packed:
    """w[n, k] = (code[n, k] - zeros[n, k // block]) * scales[n, k // block]."""

    code: str  # "uint4", of which the low one in a byte comes first, "uint8", "int8" or "e4m3"
    codes: Array  # bytes
    scales: Array
    zeros: Array | None = None  # it may also be one for all, of shape [1, 1]
    order: Array | None = None  # the input channel that each column stands for

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * (2 if self.code == "uint4" else 1)

    @property
    def block(self) -> int:
        return int(self.shape[1] // self.scales.shape[1])

    @property
    def has_one_zero(self) -> bool:
        return self.zeros is None or self.zeros.size == 1

    @property
    def has_kernels(self) -> bool:
        columns, block = self.shape[1], self.block
        return columns % 32 == 0 and (block == columns or (block >= 16 and block.bit_count() == 1))

    def __getitem__(self, rows: Any) -> "Packed":
        zeros = self.zeros if self.zeros is None or self.has_one_zero else self.zeros[rows]
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], zeros=zeros)

    def numbers(self) -> Array:
        """The codes, one to an element."""
        if self.code == "uint4":
            return unpack_nibbles(self.codes)
        return np.asarray(self.codes.view(_CODE_TYPES[self.code]))

    def expand(self) -> Array:
        w: Array = self.numbers().astype(np.float32).reshape(len(self.codes), -1, self.block)
        if self.zeros is not None:
            w -= self.zeros[..., None].astype(np.float32)
        w = (w * self.scales[..., None].astype(np.float32)).reshape(self.shape)
        return w if self.order is None else w[:, np.argsort(self.order)]


Matrix = Array | Packed


def unpack_nibbles(codes: Array) -> Array:
    return np.stack([codes & 15, codes >> 4], axis=-1).reshape(*codes.shape[:-1], -1)


def pack_nibbles(numbers: Array) -> Array:
    return np.ascontiguousarray(numbers[:, 0::2] | numbers[:, 1::2] << 4)


def _form(w: Matrix) -> object:
    if not isinstance(w, Packed):
        return w.dtype
    zeros = None if w.zeros is None else (w.zeros.dtype, w.has_one_zero and w.zeros.item())
    order = None if w.order is None else w.order.tobytes()
    return w.code, w.block, w.scales.dtype, w.has_one_zero, zeros, order


def stack(parts: Sequence[Any]) -> Matrix | None:
    """One matrix with the rows of all, or None if they differ in form."""
    first = parts[0]
    if len({str(_form(part)) for part in parts}) > 1:
        return None
    if not isinstance(first, Packed):
        return np.concatenate(parts)
    names = ["codes", "scales"] + ["zeros"] * (not first.has_one_zero)
    joined: dict[str, Any] = {k: np.concatenate([getattr(p, k) for p in parts]) for k in names}
    return replace(first, **joined)


def _symmetric(w: Array, largest_code: float) -> tuple[Array, Array]:
    scales = np.maximum(np.abs(w).max(axis=-1) / np.float32(largest_code), np.float32(1e-30))
    return w / scales[..., None], scales


def _int8(w: Array) -> tuple[Array, ...]:
    block = next(size for size in (128, 64, 32) if w.shape[1] % size == 0)
    codes, scales = _symmetric(w.reshape(len(w), -1, block), 127)
    return np.rint(codes).astype(np.int8).view(np.uint8).reshape(w.shape), scales


def _fp8_error(x: Array) -> Array:
    """Each row's squared error with three bits of mantissa. A real cast takes far longer."""
    error = ((x.view(np.uint32) + np.uint32(1 << 19)) & np.uint32(0xFFF00000)).view(np.float32) - x
    return np.asarray(np.einsum("ij,ij->i", error, error))


def _fp8(w: Array) -> tuple[Array, ...]:
    """The grid repeats in every octave, so each row tries a few places in one."""
    codes, scales = _symmetric(w, 448)
    stretches = 2 ** (np.arange(8, dtype=np.float32) / 8)
    best = stretches[np.argmin([_fp8_error(codes / s) * s * s for s in stretches], axis=0), None]
    return (codes / best).astype(ml_dtypes.float8_e4m3fn).view(np.uint8), scales[:, None] * best


def _int4(w: Array) -> tuple[Array, ...]:
    """Each block of 32 tries a few grids, fits each one's scale, and keeps the nearest."""
    blocks = np.ascontiguousarray(w.reshape(-1, 32).T)
    low, high = np.minimum(blocks.min(axis=0), 0), np.maximum(blocks.max(axis=0), 0)
    trials = []
    for steps in (14.5, 15, 15.5, 16):
        step = np.maximum((high - low) / np.float32(steps), np.float32(1e-30))
        zeros = np.clip(np.rint(7.5 - (low + high) / (2 * step)), 0, 15)
        levels = np.clip(np.rint(blocks / step), -zeros, 15 - zeros)
        match = np.einsum("ij,ij->j", levels, blocks)
        scales = match / np.maximum(np.einsum("ij,ij->j", levels, levels), 1)
        trials.append((match * scales, step, zeros, scales))
    table = np.array(trials)
    _, step, zeros, scales = table[table[:, 0].argmax(axis=0), :, np.arange(len(low))].T
    codes = np.clip(np.rint(blocks / step) + zeros, 0, 15).astype(np.uint8).T.reshape(w.shape)
    rows = len(w), -1
    return pack_nibbles(codes), scales.reshape(rows), zeros.astype(np.uint8).reshape(rows)


QUANTIZERS: dict[str, tuple[str, Callable[[Array], tuple[Array, ...]]]] = {
    "int4": ("uint4", _int4),
    "int8": ("int8", _int8),
    "fp8": ("e4m3", _fp8),
    "fp8_dynamic": ("e4m3", _fp8),
}


def quantize(w: Array, method: str) -> Matrix:
    """A matrix whose rows are no multiple of 32 long stays as it is."""
    if w.shape[1] % 32:
        return w
    code, quantizer = QUANTIZERS[method]
    rows = max(1, _ELEMENTS_AT_ONCE // w.shape[1])
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        parts = pool.map(
            lambda first: quantizer(w[first : first + rows].astype(np.float32)),
            range(0, len(w), rows),
        )
        codes, scales, *zeros = map(np.concatenate, zip(*parts, strict=True))
    # FP16 holds a scale well unless it is huge, or all are tiny.
    if method == "int4" and 2**-10 < scales.max() < 2**15:
        scales = scales.astype(np.float16)
    return Packed(code, codes, scales, *zeros)
