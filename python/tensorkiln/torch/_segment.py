"""One stage of a graph, as a network and then as an engine."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._engine import Engine
from .._library import Error
from . import _cache
from ._convert import convert, is_number
from ._launch import Launcher
from ._movement import inverse, transposed
from ._network import Network, Value, is_open, plain, value_like
from ._weights import digests as digests_of


def _hint(size: Any) -> int:
    return int(size.node.hint) if isinstance(size, torch.SymInt) else int(size)


def _memory_order(tensor: Any) -> list[int] | None:
    """The axes from outermost to innermost, if that is not their own order."""
    axes = [axis for axis in range(tensor.ndim) if plain(tensor.shape[axis]) != 1]
    strides = [_hint(stride) for stride in tensor.stride()]
    moved = sorted(axes, key=lambda axis: -strides[axis])
    if moved == axes or not all(strides[axis] for axis in axes):
        return None
    return [moved.pop(0) if axis in axes else axis for axis in range(tensor.ndim)]


def _likely_range(size: Any) -> tuple[int, int, int]:
    """Sizes round the one that was traced, which is the one to tune for."""
    hint = _hint(size)
    return min(hint, 1) if hint <= 16 else hint // 4, hint, max(4 * hint, 64)


class Segment:
    """Is called with the tensors of `reads` and the sizes of `symbols`, and gives `results`.

    With `names` for the results it is a whole program, whose tensors are in their own order.
    Otherwise they keep the order in memory that PyTorch gives them, with no copy at either end.
    """

    def __init__(
        self,
        nodes: Sequence[Any],
        results: Sequence[Any],
        frozen: Mapping[Any, int],
        device: Any,
        names: Sequence[str] | None = None,
    ) -> None:
        network = self.network = Network()
        self._device = device
        inside = set(nodes)
        needed = [read for node in nodes for read in node.all_input_nodes] + list(results)
        self.reads: list[Any] = []
        self._input_orders: list[tuple[int, list[int]]] = []
        self._output_orders: list[tuple[int, list[int]]] = []
        self._ranges: dict[str, tuple[int, int, int]] = {}
        self._limits: dict[str, tuple[int, int]] = {}
        values: dict[Any, Any] = {}
        for read in dict.fromkeys(needed):
            if read in inside or is_number(read):
                continue
            value = values[read] = value_like(read.name, read.meta["val"])
            if read in frozen:
                network.weights[read.name] = frozen[read]
                continue
            for axis, size in enumerate(read.meta["val"].shape):
                if is_open(plain(size)):
                    self._ranges[str(plain(size))] = _likely_range(size)
                    self._limits[str(plain(size))] = len(self.reads), axis
            if order := None if names else _memory_order(read.meta["val"]):
                self._input_orders.append((len(self.reads), order))
                values[read] = value._replace(name=transposed(network, value, inverse(order)))
                value = Value(value.name, value.dtype, tuple(value.shape[axis] for axis in order))
            network.inputs.append(value)
            self.reads.append(read)
        for node in nodes:
            values[node] = convert(network, node, values, device)
        for index, result in enumerate(results):
            name = values[result].name
            if order := None if names else _memory_order(result.meta["val"]):
                self._output_orders.append((index, inverse(order)))
                name = transposed(network, name, order)
            network.mark_output(name, names[index] if names else f"output/{index}")
        self.symbols = network.size_inputs
        self._names = [read.name for read in self.reads] + [f"size/{s}" for s in self.symbols]
        self._open: Launcher | None = None

    def build(
        self,
        weights: Mapping[int, Any],
        digests: Mapping[int, bytes],
        options: Mapping[str, Any],
        call: str | None,
    ) -> None:
        """A saved engine takes every size. Any other is tuned for a range, and has a spare."""

        network = self.network

        def build(**more: Any) -> Engine:
            return _cache.build(network, weights, digests, {**options, **more}, call)

        def build_spare() -> Engine:
            positions = list(network.weights.values())
            now = digests_of([weights[position] for position in positions])
            named = dict(zip(positions, now, strict=True))
            return _cache.build(network, weights, named, options, call)

        self._build_spare = build_spare
        if call or options.get("shapes"):
            self._ranges = {}
        try:
            self.engine = build(shapes=self._ranges) if self._ranges else build()
        except Error:
            if not self._ranges:
                raise
            self._ranges, self.engine = {}, build()
        self._launch = Launcher(self.engine, self._names)

    def _launcher(self, tensors: Sequence[Any]) -> Launcher:
        for name, (low, _, high) in self._ranges.items():
            index, axis = self._limits[name]
            if not low <= tensors[index].shape[axis] <= high:
                self._open = self._open or Launcher(self._build_spare(), self._names)
                return self._open
        return self._launch

    def run(self, *given: Any) -> list[Any]:
        launch = self._launcher(given) if self._ranges else self._launch
        tensors = list(given)
        for index, order in self._input_orders:
            tensors[index] = tensors[index].permute(order)
        for index in range(len(self.reads), len(tensors)):
            tensors[index] = torch.empty(
                (tensors[index], 0), dtype=torch.int64, device=self._device
            )
        results = launch(tensors)
        for index, order in self._output_orders:
            results[index] = results[index].permute(order).detach()
        return results
