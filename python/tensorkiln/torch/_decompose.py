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


def _linear(x: Any, weight: Any, bias: Any) -> Any:
    return x @ weight.t() + bias


def _multi_head_attention(*arguments: Any) -> tuple[Any, Any]:
    """The fused form that nn.MultiheadAttention takes in inference."""
    q, k, v, width, heads, weight, bias, out_weight, out_bias, *optional = arguments
    optional += [None, True, True, None][len(optional) :]
    mask, gives_weights, averages, mask_type = optional
    q, k, v = (
        _linear(*parts).unflatten(-1, (heads, -1)).transpose(1, 2)
        for parts in zip((q, k, v), weight.chunk(3), bias.chunk(3), strict=True)
    )
    scores = q @ k.transpose(2, 3) * (width // heads) ** -0.5
    if mask is not None:
        is_padding = mask_type == 1 and mask.ndim == 2
        scores = scores.masked_fill((mask[:, None, None] if is_padding else mask) != 0, -torch.inf)
    weights = scores.softmax(-1)
    result = _linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, weights.mean(1) if gives_weights and averages else weights


def _encoder_layer(x: Any, *arguments: Any) -> Any:
    """The fused form of nn.TransformerEncoderLayer."""
    attention, (is_gelu, is_norm_first, epsilon) = arguments[:6], arguments[6:9]
    norms, up, down = (arguments[9:11], arguments[11:13]), arguments[13:15], arguments[15:17]
    mask, mask_type = (*arguments[17:], None, None)[:2]

    def attend(x: Any) -> Any:
        return _multi_head_attention(x, x, x, *attention, mask, False, False, mask_type)[0]

    def feed_forward(x: Any) -> Any:
        activate = torch.nn.functional.gelu if is_gelu else torch.relu
        return _linear(activate(_linear(x, *up)), *down)

    for block, norm in zip((attend, feed_forward), norms, strict=True):
        settings = x.shape[-1:], *norm, epsilon
        if is_norm_first:
            x = x + block(torch.layer_norm(x, *settings))
        else:
            x = torch.layer_norm(x + block(x), *settings)
    return x


@functools.cache
def decompositions() -> dict[Any, Any]:
    aten = torch.ops.aten
    table = dict(core_aten_decompositions().items())
    table.update(get_decompositions([getattr(aten, name) for name in _BEYOND_CORE]))
    table[aten._fused_rms_norm.default] = _rms_norm
    table[aten._native_multi_head_attention.default] = _multi_head_attention
    table[aten._transformer_encoder_layer_fwd.default] = _encoder_layer
    return {target: rule for target, rule in table.items() if not converter_of(target)}
