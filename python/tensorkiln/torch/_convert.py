"""Turning one node of an ATen graph into layers."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from .._library import MAX_RANK
from ._network import DTYPES, Network, UnsupportedError, Value, is_open, plain, value_like

# A converter takes the network, the result as tracing saw it, and every argument of the operator's
# schema in order. It gives the result's name, or a list of names, with None for one that it lacks.
Converter = TypeVar("Converter", bound=Callable[..., Any])
CONVERTERS: dict[str, Callable[..., Any]] = {}


def converts(names: str) -> Callable[[Converter], Converter]:
    """A name is one overload, as in "max.dim", or stands for all."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names.split(), converter))
        return converter

    return register


def converter_of(target: Any) -> Callable[..., Any] | None:
    if not isinstance(target, torch._ops.OpOverload) or target.namespace not in ("aten", "prims"):
        return None
    name = str(target).removeprefix("aten.")
    return CONVERTERS.get(name) or CONVERTERS.get(name.rpartition(".")[0])


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


def fixed(*values: Any) -> None:
    require(not any(map(is_open, values)), "one of its settings depends on an open size")


def is_number(node: Any) -> bool:
    kinds = torch.SymInt, torch.SymFloat, torch.SymBool, int, float
    return isinstance(node.meta.get("val"), kinds)


def check_tensor(tensor: Any, device: Any) -> None:
    require(isinstance(tensor, torch.Tensor), "it handles something that is not a tensor")
    require(tensor.dtype in DTYPES, f"Kiln has no type {tensor.dtype}")
    require(tensor.layout == torch.strided, "it handles a sparse tensor")
    require(not tensor.is_neg(), "it handles a negated view")
    require(tensor.ndim <= MAX_RANK, f"a tensor has more than {MAX_RANK} axes")
    require(tensor.device == device, f"it uses {tensor.device}, and the engine is on {device}")
    if tensor._has_symbolic_sizes_strides:
        require(not free_unbacked_symbols(tensor), "a size depends on the data")


def convert(network: Network, node: Any, values: Mapping[Any, Any], device: Any) -> Any:
    """Gives the node's Value, or a list of them. `values` has those of the tensors it reads."""
    if node.target is operator.getitem:
        return values[node.args[0]][node.args[1]]
    converter = converter_of(node.target)
    if converter is None:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        require(not is_random, "it draws PyTorch's random numbers")
        raise UnsupportedError("Kiln has no such operator")

    def read(argument: Any) -> Any:
        if not is_number(argument):
            check_tensor(argument.meta.get("val"), device)
            return values[argument]
        require(not free_unbacked_symbols(argument.meta["val"]), "a number depends on the data")
        return plain(argument.meta["val"])

    given = list(node.args)
    for parameter in node.target._schema.arguments[len(given) :]:
        given.append(node.kwargs.get(parameter.name, parameter.default_value))
    arguments = torch.fx.node.map_arg(given, read)

    traced = node.meta.get("val")
    is_list = isinstance(traced, list | tuple)
    results = traced if is_list else [traced]
    used = {user.args[1] for user in node.users} if is_list else {0}
    for index in used | {0}:
        check_tensor(results[index], device)
    likes = [value_like("", r) if isinstance(r, torch.Tensor) else None for r in results]

    modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    network.scope = "/".join([*modules[-1:], node.name])
    made = converter(network, likes if is_list else likes[0], *arguments)
    names = dict(enumerate(made if is_list else [made]))
    require(all(names.get(index) for index in used), "Kiln lacks one of its results")
    converted = {i: Value(names[i], *value_like("", results[i])[1:]) for i in used}
    return converted if is_list else converted[0]
