"""Deciding which nodes of a graph go into engines, and into which."""

import collections
import operator
from typing import Any

import torch

from ._convert import convert, is_number
from ._network import Network, UnsupportedError, plain, value_like

aten = torch.ops.aten
_STRIDED = aten.as_strided.default, aten.as_strided_scatter.default, aten.as_strided_copy.default


def _viewed(node: Any) -> Any:
    """The node of which this one is a view, if any."""
    if node.target is operator.getitem:
        return node.args[0] if _viewed(node.args[0]) else None
    return node.args[0] if getattr(node.target, "is_view", False) else None


def _base(node: Any) -> Any:
    while parent := _viewed(node):
        node = parent
    return node


def _copy_views(graph: Any, node: Any, user: Any, kept: set[Any]) -> Any:
    parent = _viewed(node)
    if parent is None:
        return node
    source = _copy_views(graph, parent, user, kept)
    with graph.inserting_before(user):
        copy = graph.node_copy(node, lambda read: source if read is parent else read)
    kept.add(copy)
    return copy


def _placement(node: Any) -> tuple[Any, ...]:
    tensor = node.meta["val"]
    shape, strides = map(plain, tensor.shape), map(plain, tensor.stride())
    axes = [(size, size == 1 or stride) for size, stride in zip(shape, strides, strict=True)]
    return axes, plain(tensor.storage_offset())


def _device(graph: Any) -> Any:
    values = (node.meta.get("val") for node in graph.nodes)
    counts = collections.Counter(v.device for v in values if isinstance(v, torch.Tensor))
    gpus = [device for device, _ in counts.most_common() if device.type == "cuda"]
    return gpus[0] if gpus and not torch.version.hip else torch.device("cpu")


class Partition:
    """Gives each node a stage. Odd stages are engines, and even ones run in PyTorch.

    Arithmetic on sizes has no stage: an engine does its own, and PyTorch does what it needs.
    """

    def __init__(self, module: Any, *, keeps_aliases: bool) -> None:
        self.module, self.graph = module, module.graph
        self.device = _device(self.graph)
        self.reasons: dict[Any, str] = {}
        self.stages: dict[Any, int] = {}
        for node in list(self.graph.nodes):
            if node.target is aten._assert_tensor_metadata.default:
                self.graph.erase_node(node)
            elif node.target is _STRIDED[0] and _placement(node) == _placement(node.args[0]):
                node.target, node.args, node.kwargs = aten.alias.default, node.args[:1], {}
        views = self._keep_views(keeps_aliases)
        self.graph.eliminate_dead_code()
        latest = 0  # PyTorch's nodes keep their order, as some draw random numbers
        for node in self.graph.nodes:
            if node.op != "call_function" or self.is_size(node):
                continue
            if node.target is operator.getitem and node.args[0] in self.stages:
                self.stages[node] = self.stages[node.args[0]]
                continue
            is_taken = node not in views and self._takes(node)
            after = max((self._after(read, is_taken) for read in node.all_input_nodes), default=0)
            if is_taken:
                self.stages[node] = after | 1
            else:
                latest = self.stages[node] = max(latest, after + after % 2)

    @staticmethod
    def is_size(node: Any) -> bool:
        is_arithmetic = not isinstance(node.target, torch._ops.OperatorBase)
        is_arithmetic &= node.target is not operator.getitem
        return is_number(node) and (is_arithmetic or str(node.target).startswith("aten.sym_"))

    def _after(self, node: Any, is_taken: bool) -> int:
        if node in self.stages or is_taken:
            return self.stages.get(node, 0)
        return max((self._after(read, False) for read in node.all_input_nodes), default=0)

    def _keep_views(self, keeps_aliases: bool) -> set[Any]:
        """Leaves to PyTorch the views whose place in memory can be told, as they cost nothing."""
        kept: set[Any] = set()
        for user in list(self.graph.nodes):
            reads = user.all_input_nodes
            if user.target in _STRIDED:
                reads = reads[:1]
            elif user.op == "output" and keeps_aliases:
                bases = collections.Counter(map(_base, reads))
                reads = [r for r in reads if _base(r).op == "placeholder" or bases[_base(r)] > 1]
            else:
                continue
            for read in reads:
                user.replace_input_with(read, _copy_views(self.graph, read, user, kept))
        return kept

    def _takes(self, node: Any) -> bool:
        values = {
            read: value_like(read.name, read.meta["val"])
            for read in node.all_input_nodes
            if isinstance(read.meta.get("val"), torch.Tensor)
        }
        try:
            if node.target is operator.getitem:
                raise UnsupportedError("it reads a list")
            convert(Network(), node, values, self.device)
        except UnsupportedError as reason:
            self.reasons[node] = str(reason)
        return node not in self.reasons
