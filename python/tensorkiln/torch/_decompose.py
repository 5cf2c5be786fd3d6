"""PyTorch rewrites the operators that have no converter in terms of those that do."""

import functools
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from . import _arithmetic, _layers, _movement  # noqa: F401  (they fill the table of converters)
from ._convert import converter_of

_BEYOND_CORE = (
    *("_native_batch_norm_legit", "_native_batch_norm_legit_functional", "_batch_norm_no_update"),
    *("arange", "floor_divide"),
    *("reflection_pad1d", "reflection_pad2d", "reflection_pad3d", "std", "std_mean"),
    *("replication_pad1d", "replication_pad2d", "replication_pad3d", "_weight_norm_interface"),
    *("upsample_bicubic2d", "upsample_bilinear2d", "upsample_linear1d", "upsample_trilinear3d"),
    *("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "clamp_min", "clamp_max"),
)


def _rms_norm(x: Any, shape: Any, weight: Any, epsilon: float | None) -> tuple[Any, Any]:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    epsilon = torch.finfo(wide.dtype).eps if epsilon is None else epsilon
    factor = torch.rsqrt(wide.pow(2).mean(list(range(-len(shape), 0)), keepdim=True) + epsilon)
    return (wide * factor if weight is None else wide * factor * weight).to(x.dtype), factor


@functools.cache
def decompositions() -> dict[Any, Any]:
    aten = torch.ops.aten
    table = dict(core_aten_decompositions().items())
    table.update(get_decompositions([getattr(aten, name) for name in _BEYOND_CORE]))
    table[aten._fused_rms_norm.default] = _rms_norm
    return {target: rule for target, rule in table.items() if not converter_of(target)}
