"""Converters of elementwise operators and reductions."""

import functools
import math
from typing import Any

import torch

from ._convert import converts, fixed, require
from ._network import Network, Value, is_open

_UNARY = {
    name.lower(): name
    for name in (
        *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Erf"),
        *("Exp", "Log", "Mish", "Neg", "Reciprocal", "Relu", "Sigmoid", "Sin", "Sinh"),
        *("Sqrt", "Tan", "Tanh", "HardSwish"),
    )
}
_COMPARISONS = {
    "eq": "Equal",
    "ne": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}
_HALF = torch.finfo(torch.float16)


def _unary(kind: str, n: Network, y: Value, x: Value) -> str:
    return n.add(kind, n.cast(x, y.dtype))


def _rounding(kind: str, n: Network, y: Value, x: Value) -> str:
    return n.add(kind, x) if y.dtype.is_floating_point else x.name


def _binary(kind: str, n: Network, y: Value, a: Any, b: Any) -> str:
    if y.dtype == torch.bool:
        logical = {"Add": "Or", "Max": "Or", "Mul": "And", "Min": "And"}
        return _logical(logical[kind], n, y, a, b)
    # PyTorch does not round a number to 16 bits, which matters where that would lose it.
    if y.dtype in (torch.float16, torch.bfloat16) and not all(map(_fits_half, (a, b))):
        wide = n.add(kind, n.cast(a, torch.float32), n.cast(b, torch.float32))
        return n.convert(wide, y.dtype)
    return n.add(kind, n.cast(a, y.dtype), n.cast(b, y.dtype))


def _fits_half(operand: Any) -> bool:
    if isinstance(operand, Value):
        return operand.rank > 0 or operand.dtype.itemsize <= 2
    return not is_open(operand) and (operand == 0 or _HALF.tiny <= abs(operand) <= _HALF.max)


def _scaled(kind: str, n: Network, y: Value, a: Any, b: Any, alpha: Any = 1) -> str:
    if alpha != 1:
        b = y._replace(name=_binary("Mul", n, y, b, alpha))
    return _binary(kind, n, y, a, b)


def _logical(kind: str, n: Network, y: Value, *operands: Any) -> str:
    kind = kind if y.dtype == torch.bool else f"Bitwise{kind}"
    return n.add(kind, *(n.cast(operand, y.dtype) for operand in operands))


def _common_type(*operands: Any) -> Any:
    def example(x: Any) -> Any:
        if isinstance(x, Value):
            return torch.empty([1] * min(x.rank, 1), dtype=x.dtype, device="meta")
        return (1 if x.is_integer else 1.0) if is_open(x) else x

    return torch.result_type(*map(example, operands))


def _compare(name: str, n: Network, y: Value, a: Any, b: Any) -> str:
    dtype = _common_type(a, b)
    dtype = torch.int32 if dtype == torch.bool else dtype
    result = n.add(_COMPARISONS[name], n.cast(a, dtype), n.cast(b, dtype))
    return n.add("Not", result) if name == "ne" else result


for _converter, _kinds in (
    (_unary, _UNARY),
    (_rounding, {"ceil": "Ceil", "floor": "Floor", "round.default": "Round"}),
    (_binary, {"mul": "Mul", "maximum": "Max", "minimum": "Min"}),
    (_scaled, {"add": "Add", "sub": "Sub"}),
    (_compare, {name: name for name in _COMPARISONS}),
    (_logical, {f"logical_{kind.lower()}": kind for kind in ("And", "Or", "Xor", "Not")}),
    (_logical, {f"bitwise_{kind.lower()}": kind for kind in ("And", "Or", "Xor", "Not")}),
):
    for _name, _kind in _kinds.items():
        converts(_name)(functools.partial(_converter, _kind))


@converts("sign")
def _sign(n: Network, y: Value, x: Value) -> str:
    above, below = (n.convert(_compare(test, n, y, x, 0), y.dtype) for test in ("gt", "lt"))
    return x.name if y.dtype == torch.bool else n.add("Sub", above, below)


@converts("trunc")
def _trunc(n: Network, y: Value, x: Value) -> str:
    if not y.dtype.is_floating_point:
        return x.name
    return n.add("Where", _compare("lt", n, y, x, 0), n.add("Ceil", x), n.add("Floor", x))


@converts("div true_divide")
def _divide(n: Network, y: Value, a: Any, b: Any, rounding: str | None = None) -> str:
    if rounding == "floor" and not y.dtype.is_floating_point:
        a = y._replace(name=_binary("Sub", n, y, a, y._replace(name=_remainder(n, y, a, b))))
    quotient = y._replace(name=_binary("Div", n, y, a, b))
    if rounding != "floor" or not y.dtype.is_floating_point:
        return _trunc(n, y, quotient) if rounding else quotient.name
    # From the exact remainder, as the quotient may have been rounded up to a whole number.
    rest, divisor = y._replace(name=_fmod(n, y, a, b)), n.cast(b, y.dtype)
    multiple = y._replace(name=_binary("Sub", n, y, a, rest))
    whole = n.add("Round", _binary("Div", n, y, multiple, b))
    floor = n.add("Sub", whole, n.convert(_are_opposite(n, y, rest.name, divisor), y.dtype))
    return n.add("Where", n.add("Equal", divisor, n.cast(0, y.dtype)), quotient, floor)


def _are_opposite(n: Network, y: Value, rest: str, divisor: str) -> str:
    return n.add("Less", n.add("Mul", rest, n.add("Sign", divisor)), n.cast(0, y.dtype))


@converts("fmod")
def _fmod(n: Network, y: Value, a: Any, b: Any) -> str:
    return n.add("Mod", n.cast(a, y.dtype), n.cast(b, y.dtype), fmod=1)


@converts("remainder")
def _remainder(n: Network, y: Value, a: Any, b: Any) -> str:
    divisor = n.cast(b, y.dtype)
    if not y.dtype.is_floating_point:
        return n.add("Mod", n.cast(a, y.dtype), divisor)
    rest = _fmod(n, y, a, b)
    return n.add("Where", _are_opposite(n, y, rest, divisor), n.add("Add", rest, divisor), rest)


@converts("pow")
def _power(n: Network, y: Value, a: Any, b: Any) -> str:
    return n.add("Pow", n.cast(a, y.dtype), n.cast(b, y.dtype))


@converts("rsqrt")
def _rsqrt(n: Network, y: Value, x: Value) -> str:
    return n.add("Reciprocal", _unary("Sqrt", n, y, x))


@converts("log2")
def _log2(n: Network, y: Value, x: Value) -> str:
    return n.add("Div", _unary("Log", n, y, x), n.cast(math.log(2), y.dtype))


@converts("log10")
def _log10(n: Network, y: Value, x: Value) -> str:
    return n.add("Div", _unary("Log", n, y, x), n.cast(math.log(10), y.dtype))


@converts("log1p")
def _log1p(n: Network, y: Value, x: Value) -> str:
    """Adds back what rounding 1 + x lost."""
    one, wide = n.cast(1, torch.float32), n.cast(x, torch.float32)
    require(y.dtype != torch.float64, "it is in FP64")
    total = n.add("Add", one, wide)
    lost = n.add("Div", n.add("Sub", wide, n.add("Sub", total, one)), total)
    lost = n.add("Where", n.add("IsNaN", lost), n.cast(0, torch.float32), lost)
    return n.convert(n.add("Add", n.add("Log", total), lost), y.dtype)


@converts("expm1")
def _expm1(n: Network, y: Value, x: Value) -> str:
    """As tanh(x / 2) (exp(x) + 1), in which nothing cancels."""
    operand = n.cast(x, y.dtype)
    half = n.add("Tanh", n.add("Mul", operand, n.cast(0.5, y.dtype)))
    return n.add("Mul", half, n.add("Add", n.add("Exp", operand), n.cast(1, y.dtype)))


@converts("isnan")
def _is_nan(n: Network, y: Value, x: Value) -> str:
    return n.add("IsNaN", x if x.dtype.is_floating_point else n.convert(x, torch.float32))


@converts("isinf")
def _is_inf(n: Network, y: Value, x: Value) -> str:
    return n.add("IsInf", x if x.dtype.is_floating_point else n.convert(x, torch.float32))


@converts("where.self")
def _where(n: Network, y: Value, condition: Value, a: Any, b: Any) -> str:
    return n.add("Where", n.cast(condition, torch.bool), n.cast(a, y.dtype), n.cast(b, y.dtype))


@converts("clamp hardtanh")
def _clamp(n: Network, y: Value, x: Value, low: Any, high: Any) -> str:
    result = n.cast(x, y.dtype)
    if all(isinstance(bound, int | float) for bound in (low, high)) and low <= high:
        return n.add("Clip", result, n.cast(low, y.dtype), n.cast(high, y.dtype))
    for kind, bound in ("Max", low), ("Min", high):
        if bound is not None:
            result = n.add(kind, result, n.cast(bound, y.dtype))
    return result


@converts("silu")
def _silu(n: Network, y: Value, x: Value) -> str:
    return n.add("Mul", x, n.add("Sigmoid", x))


@converts("gelu")
def _gelu(n: Network, y: Value, x: Value, approximate: str) -> str:
    return n.add("Gelu", x, approximate=approximate)


@converts("hardsigmoid")
def _hard_sigmoid(n: Network, y: Value, x: Value) -> str:
    return n.add("HardSigmoid", x, alpha=1 / 6, beta=0.5)


@converts("leaky_relu")
def _leaky_relu(n: Network, y: Value, x: Value, slope: Any) -> str:
    fixed(slope)
    return n.add("LeakyRelu", x, alpha=float(slope))


@converts("elu")
def _elu(n: Network, y: Value, x: Value, alpha: Any, scale: Any, input_scale: Any) -> str:
    fixed(alpha, scale, input_scale)
    if input_scale == 1:
        return n.add("Selu", x, alpha=float(alpha), gamma=float(scale))
    require(input_scale > 0, "its input's scale is not positive")
    inner = _binary("Mul", n, y, x, input_scale)
    return n.add("Selu", inner, alpha=float(alpha * input_scale), gamma=scale / input_scale)


@converts("softplus")
def _softplus(n: Network, y: Value, x: Value, beta: Any, threshold: Any) -> str:
    inner = y._replace(name=_binary("Mul", n, y, x, beta))
    soft = _binary("Div", n, y, y._replace(name=n.add("Softplus", inner)), beta)
    return n.add("Where", _compare("gt", n, y, inner, threshold), x, soft)


def _reduce(
    kind: str, n: Network, y: Value, x: Value, axes: Any = None, keep: bool = False, *_: Any
) -> str:
    axes = [axes] if isinstance(axes, int) else list(axes or range(x.rank))
    operand = n.cast(x, y.dtype)
    if not x.rank:
        return n.add("Abs", operand) if kind in ("ReduceL1", "ReduceL2") else operand
    if y.dtype != torch.bool:
        return n.add(kind, operand, n.constant(axes), keepdims=int(keep))
    # A count, unlike a maximum, is right for an empty axis.
    is_any = kind in ("ReduceMax", "ReduceSum")
    flags = n.convert(operand if is_any else n.add("Not", operand), torch.int32)
    count = n.add("ReduceSum", flags, n.constant(axes), keepdims=int(keep))
    return n.add("Greater" if is_any else "Equal", count, n.cast(0, torch.int32))


def _reduce_all(kind: str, n: Network, y: Value, x: Value, *_: Any) -> str:
    return _reduce(kind, n, y, x)


def _test(kind: str, n: Network, y: Value, x: Value, axes: Any = None, keep: bool = False) -> str:
    require(y.dtype == torch.bool and axes != [], "it gives bytes, or has no axes")
    return _reduce(kind, n, y, x, axes, keep)


def _position(kind: str, n: Network, y: Value, x: Value, axis: Any, keep: bool) -> str:
    operand = n.cast(x, torch.int32) if x.dtype == torch.bool else x.name
    if axis is None or not x.rank:
        return n.reshape(n.add(f"Arg{kind}", n.reshape(operand, [-1]), axis=0), y.shape)
    return n.add(f"Arg{kind}", operand, axis=axis, keepdims=int(keep))


def _extreme(kind: str, n: Network, y: list[Value], x: Value, axis: int, keep: bool) -> list[str]:
    values = _reduce(f"Reduce{kind}", n, y[0], x, axis, keep)
    return [values, _position(kind, n, y[1], x, axis, keep)]


for _kind in "Sum", "Mean", "Prod", "Max", "Min":
    _name = _kind.lower()
    converts(f"{_name}.default")(functools.partial(_reduce_all, f"Reduce{_kind}"))
    if _kind in ("Max", "Min"):
        converts(f"{_name}.dim")(functools.partial(_extreme, _kind))
        converts(f"arg{_name}")(functools.partial(_position, _kind))
        _name = f"a{_name}"
    converts(_name)(functools.partial(_reduce, f"Reduce{_kind}"))
converts("any")(functools.partial(_test, "ReduceMax"))
converts("all")(functools.partial(_test, "ReduceMin"))


@converts("linalg_vector_norm")
def _norm(n: Network, y: Value, x: Value, order: Any, axes: Any, keep: bool, _: Any) -> str:
    require(order in (1, 2, math.inf), f"its order is {order}")
    if order == math.inf:
        return _reduce("ReduceMax", n, y, x._replace(name=n.add("Abs", x)), axes, keep)
    return _reduce(f"ReduceL{int(order)}", n, y, x, axes, keep)


@converts("var_mean.correction")
def _moments(n: Network, y: list[Value], x: Value, axes: Any, less: Any, keep: bool) -> list[str]:
    require(x.rank, "its input has no axes")
    axes = list(axes or range(x.rank))
    wide = x._replace(dtype=torch.promote_types(x.dtype, torch.float32))
    wide = wide._replace(name=n.cast(x, wide.dtype))
    mean = _reduce("ReduceMean", n, wide, wide, axes, True)
    centred = wide._replace(name=n.add("Sub", wide, mean))
    count = n.cast(math.prod(x.shape[axis] for axis in axes), wide.dtype)
    count = n.add("Relu", n.add("Sub", count, n.cast(1 if less is None else less, wide.dtype)))
    variance = n.add("Div", _reduce("ReduceSumSquare", n, wide, centred, axes, keep), count)
    return [n.convert(variance, x.dtype), n.convert(n.reshape(mean, y[0].shape), x.dtype)]


@converts("var.correction")
def _variance(n: Network, y: Value, *arguments: Any) -> str:
    return _moments(n, [y], *arguments)[0]


@converts("cumsum")
def _cumulative_sum(n: Network, y: Value, x: Value, axis: int, _: Any) -> str:
    operand = n.cast(x, y.dtype)
    return n.add("CumSum", operand, n.constant(axis)) if x.rank else operand


@converts("topk")
def _top(n: Network, y: Any, x: Value, k: Any, axis: int, largest: bool, _: bool) -> list[str]:
    require(x.rank and x.dtype != torch.bool, "its input is bool, or has no axes")
    return n.add_many("TopK", 2, x, n.size(k), axis=axis, largest=int(largest))


@converts("sort.default")
def _sort(n: Network, y: Any, x: Value, axis: int, descending: bool) -> list[str]:
    return _top(n, y, x, x.shape[axis] if x.rank else 1, axis, descending, True)


@converts("sort.stable")
def _stable_sort(n: Network, y: Any, x: Value, _: Any, axis: int, descending: bool) -> list[str]:
    return _sort(n, y, x, axis, descending)
