"""The layouts of AWQ, GPTQ and FP8 checkpoints. Their codes are kept, and only rearranged."""

import functools
from collections.abc import Callable

import numpy as np

from ._checkpoint import Checkpoint
from ._matrices import Array, Matrix, Packed, pack_nibbles, unpack_nibbles
from ._settings import Settings

Reader = Callable[[Checkpoint, str], Matrix]
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of its 8 columns


def _plain(checkpoint: Checkpoint, layer: str) -> Matrix:
    w = checkpoint.tensor(f"{layer}.weight")
    if w.itemsize == 1 or w.dtype.kind == "i":
        raise checkpoint.damaged(f'"{layer}.weight" is {w.dtype}, but has no scale that Kiln knows')
    return w


def _fields(words: Array, bits: int) -> Array:
    codes = np.ascontiguousarray(words).view(np.uint8)
    return unpack_nibbles(codes) if bits == 4 else codes


def _awq(checkpoint: Checkpoint, layer: str) -> Matrix:
    def columns(name: str) -> Array:
        fields = _fields(checkpoint.tensor(f"{layer}.{name}"), 4)
        return fields.reshape(len(fields), -1, 8)[:, :, _AWQ_PLACES].reshape(len(fields), -1).T

    if not checkpoint.has(f"{layer}.qweight"):
        return _plain(checkpoint, layer)
    scales = checkpoint.tensor(f"{layer}.scales").T
    return Packed("uint4", pack_nibbles(columns("qweight")), scales, columns("qzeros"))


def _gptq(bits: int, zero_offset: int, checkpoint: Checkpoint, layer: str) -> Matrix:
    if not checkpoint.has(f"{layer}.qweight"):
        return _plain(checkpoint, layer)
    codes = np.ascontiguousarray(checkpoint.tensor(f"{layer}.qweight").T).view(np.uint8)
    zeros = (_fields(checkpoint.tensor(f"{layer}.qzeros"), bits).T + zero_offset) & (2**bits - 1)
    w = Packed(f"uint{bits}", codes, checkpoint.tensor(f"{layer}.scales").T, zeros)
    if not checkpoint.has(f"{layer}.g_idx"):
        return w
    groups, even = checkpoint.tensor(f"{layer}.g_idx"), np.arange(w.shape[1]) // w.block
    if np.array_equal(groups, even) and w.shape[1] % w.block == 0:
        return w
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[order], even) or w.shape[1] % w.block:
        return np.asarray((w.numbers().astype(np.float32) - zeros[:, groups]) * w.scales[:, groups])
    numbers = w.numbers()[:, order]
    return Packed(w.code, pack_nibbles(numbers) if bits == 4 else numbers, w.scales, zeros, order)


def _scaled(block: list[int] | None, checkpoint: Checkpoint, layer: str) -> Matrix:
    """Eight bits, with a scale for the whole, for each row or for each block."""
    names = [f"{layer}.weight_scale", f"{layer}.weight_scale_inv"]
    name = next(filter(checkpoint.has, names), None)
    if not name:
        return _plain(checkpoint, layer)
    w = checkpoint.tensor(f"{layer}.weight")
    if w.dtype.name not in ("int8", "float8_e4m3fn"):
        raise ValueError(f"its weight is {w.dtype}")
    # These are for rounding activations and the cache, which stay wider here.
    owner = layer.rpartition(".")[0]
    checkpoint.unread -= {f"{layer}.input_scale", f"{owner}.k_scale", f"{owner}.v_scale"}
    scales = checkpoint.tensor(name).astype(np.float32)
    scales = scales.reshape(-1, 1) if scales.ndim < 2 else scales
    rows, columns = block or (len(w) // len(scales), w.shape[1] // scales.shape[1])
    scales = np.repeat(scales, rows, axis=0)[: len(w)]
    if w.shape[1] % columns:
        return np.asarray(w.astype(np.float32) * np.repeat(scales, columns, 1)[:, : w.shape[1]])
    return Packed("int8" if w.dtype == np.int8 else "e4m3", w.view(np.uint8), scales)


def has_fp8_activations(config: Settings) -> bool:
    """A static scale counts too: each token gets a scale of its own, which is finer."""
    given = config.table("quantization_config")
    if given.get("quant_method") != "compressed-tensors":
        return given.get("quant_method") in ("fp8", "fbgemm_fp8")
    groups = Settings(config.source, given).table("config_groups").values()
    inputs = [Settings(config.source, group).table("input_activations") for group in groups]
    return bool(inputs) and all(table.get("type") == "float" for table in inputs)


def matrix_reader(config: Settings) -> Reader:
    """Any tensor that a reader does not understand is left unread, and so refused."""
    given = config.table("quantization_config")
    if not given:
        return _plain
    s = Settings(f"{config.source}, in quantization_config", given)
    if not s.take("quant_method"):
        s.refuse("quant_method", "it is missing")
    match s.require("quant_method", "awq", "gptq", "fp8", "fbgemm_fp8", "compressed-tensors"):
        case "awq":
            s.require("bits", 4)
            s.require("zero_point", True)
            s.require("version", "gemm", "GEMM")
            s.require("format", "gemm")
            return _awq
        case "gptq":
            if s.take("dynamic") or s.take("is_marlin_format"):
                s.refuse("dynamic" if s.take("dynamic") else "is_marlin_format", "it is not read")
            forms = [s.require(key, "gptq", "gptq_v2") for key in ("checkpoint_format", "format")]
            return functools.partial(_gptq, s.require("bits", 4, 8), int("gptq_v2" not in forms))
        case "compressed-tensors":
            s.require("format", "float-quantized", "naive-quantized", "int-quantized")
            if s.take("transform_config"):
                s.refuse("transform_config", "Kiln does not rotate activations")
            groups = s.table("config_groups").values()
            blocks = [(group.get("weights") or {}).get("block_structure") for group in groups]
            return functools.partial(_scaled, next(filter(None, blocks), None))
    return functools.partial(_scaled, s.take("weight_block_size"))
