"""Converters of products, convolutions, pools, norms and attention."""

import functools
import math
from typing import Any

import torch

from ._convert import converts, fixed, require
from ._movement import reshaped
from ._network import Network, Value, is_open


def _unflattened(n: Network, y: Value, a: Value, b: Value) -> tuple[Value, Value, Value]:
    """PyTorch merges a product's leading axes, which would part it from the layers round it."""
    left, right = (n.sources.get(x.name, x) for x in (a, b))
    if a.rank == 2 and left.rank > 2 and left.shape[-1] == a.shape[-1]:
        return y._replace(shape=(*left.shape[:-1], y.shape[-1])), left, b
    are_same = left.shape[-2:] == a.shape[-2:] and right.shape[-2:] == b.shape[-2:]
    if a.rank == 3 and are_same and left.shape[:-2] == right.shape[:-2]:
        return y._replace(shape=(*left.shape[:-1], y.shape[-1])), left, right
    return y, a, b


@converts("mm.default bmm.default")
def _product(n: Network, y: Value, a: Value, b: Value) -> str:
    whole, a, b = _unflattened(n, y, a, b)
    return reshaped(n, y, whole._replace(name=n.add("MatMul", a, b)))


@converts("addmm.default baddbmm.default")
def _add_product(n: Network, y: Value, c: Value, a: Value, b: Value, beta: Any, alpha: Any) -> str:
    def times(x: str, factor: Any) -> str:
        return x if factor == 1 else n.add("Mul", x, n.cast(factor, y.dtype))

    whole, a, b = _unflattened(n, y, a, b) if c.rank <= 1 else (y, a, b)
    result = times(n.add("MatMul", a, b), alpha)
    if beta != 0:
        result = n.add("Add", result, times(c.name, beta))
    return reshaped(n, y, whole._replace(name=result))


def _each(values: Any, count: int) -> list[int]:
    given = [values] if isinstance(values, int) else list(values)
    fixed(*given)
    return given * count if len(given) == 1 else given


@converts("convolution")
def _convolution(n: Network, y: Value, x: Value, w: Value, bias: Any, *settings: Any) -> str:
    *lists, is_transposed, extra, groups = settings
    strides, pads, dilations, extra = (_each(some, w.rank - 2) for some in (*lists, extra))
    fixed(groups, *w.shape)
    return n.add(
        "ConvTranspose" if is_transposed else "Conv",
        *(x, w, n.cast(bias, y.dtype) if bias else ""),
        strides=strides,
        pads=pads * 2,
        dilations=dilations,
        group=groups,
        **({"output_padding": extra} if is_transposed else {}),
    )


def _pool(kind: str, n: Network, y: Value, x: Value, axes: int, *window: Any, **more: Any) -> str:
    kernel, strides, pads = (_each(some or window[0], axes) for some in window)
    is_batched = x.rank == axes + 2
    batch = x.name if is_batched else n.reshape(x, (1, *x.shape))
    result = n.add(kind, batch, kernel_shape=kernel, strides=strides, pads=pads * 2, **more)
    return result if is_batched else n.reshape(result, y.shape)


def _max_pool(axes: int, n: Network, y: Any, x: Value, *settings: Any) -> list[str]:
    kernel, strides, pads, dilations, ceil = settings
    more = {"dilations": _each(dilations, axes), "ceil_mode": int(ceil)}
    return [_pool("MaxPool", n, y[0], x, axes, kernel, strides, pads or [0], **more)]


def _average_pool(axes: int, n: Network, y: Value, x: Value, *settings: Any) -> str:
    kernel, strides, pads, ceil, counts_padding, divisor = settings
    require(divisor is None, "it has a divisor of its own")
    more = {"ceil_mode": int(ceil), "count_include_pad": int(counts_padding)}
    return _pool("AveragePool", n, y, x, axes, kernel, strides, pads or [0], **more)


def _adaptive_pool(
    is_mean: bool, axes: int, n: Network, y: Value, x: Value, sizes: list[Any]
) -> str:
    fixed(*sizes)
    pairs = list(zip(x.shape[-axes:], sizes, strict=True))
    if all(not is_open(old) and new and old % new == 0 for old, new in pairs):
        kernel = [old // new for old, new in pairs]
        return _pool("AveragePool" if is_mean else "MaxPool", n, y, x, axes, kernel, kernel, [0])
    result, kind = x.name, "ReduceMean" if is_mean else "ReduceMax"
    for axis, (old, new) in enumerate(pairs, -axes):
        at = n.size(axis)
        cells = []
        for i in range(new):
            tops = i * old, (i + 1) * old + new - 1
            bounds = [n.add("Div", n.size(top), n.size(new)) for top in tops]
            cells.append(n.add(kind, n.add("Slice", result, *bounds, at), at))
        result = n.add("Concat", *cells, axis=axis)
    return result


def _adaptive_max_pool(axes: int, n: Network, y: Any, x: Value, sizes: list[Any]) -> list[str]:
    return [_adaptive_pool(False, axes, n, y[0], x, sizes)]


for _axes in 2, 3:
    converts(f"max_pool{_axes}d_with_indices")(functools.partial(_max_pool, _axes))
    converts(f"avg_pool{_axes}d")(functools.partial(_average_pool, _axes))
    converts(f"_adaptive_avg_pool{_axes}d")(functools.partial(_adaptive_pool, True, _axes))
    converts(f"adaptive_max_pool{_axes}d")(functools.partial(_adaptive_max_pool, _axes))


def _antialias(
    mode: str, n: Network, y: Value, x: Value, _: Any, aligns: bool, *scales: float | None
) -> str:
    require(x.dtype.is_floating_point and not aligns, "it takes bytes, or aligns the corners")
    fixed(*scales)
    for scale, old, new in zip(scales, x.shape[2:], y.shape[2:], strict=True):
        require(scale is None or old * scale == new, "its scale is not the ratio of its sizes")
    settings = {"mode": mode, "antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}
    return n.add("Resize", x, "", "", n.sizes(y.shape[2:]), axes=[2, 3], **settings)


converts("_upsample_bilinear2d_aa.default")(functools.partial(_antialias, "linear"))
converts("_upsample_bicubic2d_aa.default")(functools.partial(_antialias, "cubic"))


@converts("grid_sampler_2d grid_sampler_3d")
def _sample(n: Network, y: Value, x: Value, grid: Value, mode: int, pad: int, align: bool) -> str:
    return n.add(
        *("GridSample", x, grid),
        mode=("linear", "nearest", "cubic")[mode],
        padding_mode=("zeros", "border", "reflection")[pad],
        align_corners=int(align),
    )


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(n: Network, y: Any, x: Value, scale: Any, bias: Any, *rest: Any) -> list[str]:
    mean, variance, _, epsilon = rest
    fixed(epsilon)
    scale, bias = _affine(n, scale, bias, mean.shape, mean.dtype)
    return [n.add("BatchNormalization", x, scale, bias, mean, variance, epsilon=float(epsilon))]


@converts("cudnn_batch_norm native_batch_norm")
def _any_batch_norm(n: Network, y: Any, *arguments: Any) -> list[str]:
    require(not arguments[5], "it is in training mode")
    return _batch_norm(n, y, *arguments[:5], *arguments[6:])


def _affine(n: Network, scale: Any, bias: Any, shape: Any, dtype: Any) -> list[str]:
    return [
        n.cast(given, dtype) if given else n.expand(n.cast(default, dtype), shape)
        for given, default in ((scale, 1), (bias, 0))
    ]


@converts("native_layer_norm")
def _layer_norm(n: Network, y: Any, x: Value, shape: Any, *rest: Any) -> list[str]:
    scale, bias, epsilon = rest
    fixed(epsilon)
    operands = n.cast(x, y[0].dtype), *_affine(n, scale, bias, shape, y[0].dtype)
    return [n.add("LayerNormalization", *operands, axis=-len(shape), epsilon=float(epsilon))]


@converts("native_group_norm")
def _group_norm(n: Network, y: Any, x: Value, scale: Any, bias: Any, *rest: Any) -> list[str]:
    *_, groups, epsilon = rest
    fixed(groups, epsilon)
    operands = x.name, *_affine(n, scale, bias, x.shape[1:2], x.dtype)
    return [n.add("GroupNormalization", *operands, num_groups=groups, epsilon=float(epsilon))]


def _softmax(kind: str, n: Network, y: Value, x: Value, axis: int, _: Any) -> str:
    require(x.rank, "its input has no axes")
    return n.add(kind, n.cast(x, y.dtype), axis=axis)


converts("_softmax")(functools.partial(_softmax, "Softmax"))
converts("_log_softmax")(functools.partial(_softmax, "LogSoftmax"))


def _attend(
    n: Network, q: Value, k: Value, v: Value, mask: Any, dropout: Any, causal: bool, scale: Any
) -> list[str]:
    require(dropout == 0, "it has dropout")
    fixed(scale, causal, q.shape[-1])
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else float(scale)
    require(scale > 0, "its scale is not positive")
    operands: list[Value | str] = [q, k, v]
    if mask:
        # ONNX pads a mask that is short of keys, where PyTorch broadcasts it.
        shape = (1,) * (4 - mask.rank) + mask.shape
        whole = n.expand(n.reshape(mask, shape), (*shape[:-1], k.shape[-2]))
        operands.append(whole if mask.dtype == torch.bool else n.convert(whole, q.dtype))
    return [n.add("Attention", *operands, is_causal=int(causal), scale=scale)]


@converts("_scaled_dot_product_flash_attention_for_cpu")
def _cpu_attention(n: Network, y: Any, *arguments: Any) -> list[str]:
    q, k, v, dropout, causal, mask, scale = arguments
    return _attend(n, q, k, v, mask, dropout, causal, scale)


@converts("_scaled_dot_product_flash_attention.default")
def _flash_attention(n: Network, y: Any, *arguments: Any) -> list[str]:
    q, k, v, dropout, causal, _, scale = arguments
    require(not causal or q.shape[-2] == k.shape[-2], "its causal mask is aligned at the end")
    return _attend(n, q, k, v, None, dropout, causal, scale)


@converts("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def _masked_attention(n: Network, y: Any, *arguments: Any) -> list[str]:
    q, k, v, mask, _, dropout, causal, *_, scale = arguments
    return _attend(n, q, k, v, mask, dropout, causal, scale)
