"""A graph that runs as engines, with PyTorch between them, and follows its weights."""

import collections
import operator
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from .._library import Error
from ._network import DTYPES, UnsupportedError, is_open, plain
from ._partition import Partition
from ._segment import Segment
from ._weights import Watch, digest, mark

# Weights that change this soon after a build, twice, are cheaper to read at each call.
_RESTLESS_CALLS = 16


class FallbackWarning(UserWarning):
    """Part of a model runs in PyTorch, not in Kiln."""


def warn(message: str) -> None:
    warnings.warn(f"TensorKiln: {message}", FallbackWarning, stacklevel=1)


def _getter(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda arguments: [arguments[position] for position in positions]


def _place(node: Any) -> str:
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    path = modules[-1][0].replace("L['self']", "self") if modules else ""
    return path and f" in {path}"


def describe(reasons: Mapping[Any, str]) -> str:
    groups = collections.defaultdict(list)
    for node, reason in reasons.items():
        groups[str(node.target), reason].append(node)
    return "; ".join(
        f"{target}{_place(nodes[0])}{f' and {len(nodes) - 1} more' * (len(nodes) > 1)}, as {reason}"
        for (target, reason), nodes in groups.items()
    )


class Program:
    """The graph with one set of values for the arguments at the positions `frozen`."""

    def __init__(
        self,
        partition: Partition,
        arguments: Sequence[Any],
        frozen: Sequence[int],
        options: Mapping[str, Any],
        saved: "tuple[Sequence[str], str] | None" = None,
    ) -> None:
        self.frozen, self.weights_of = frozen, _getter(frozen)
        self.watch = Watch(self.weights_of(arguments))
        self.calls = 0
        self.failures: list[str] = []
        self.segments: list[Segment] = []
        self._partition, self._saved = partition, saved
        self._options = {**options, "device": str(partition.device)}
        self._inputs = partition.graph.find_nodes(op="placeholder")
        self._frozen = {self._inputs[position]: position for position in frozen}
        self._digests = dict(zip(frozen, self.watch.digests, strict=True))
        self._weights: Any = weakref.WeakValueDictionary({p: arguments[p] for p in frozen})
        for node in partition.graph.find_nodes(op="get_attr"):
            value = operator.attrgetter(node.target)(partition.module)
            if isinstance(value, torch.Tensor) and value.dtype in DTYPES:
                position = self._frozen[node] = -1 - len(self._frozen)
                self._weights[position], self._digests[position] = value, digest(value)
        self._assemble()

    def _assemble(self) -> None:
        partition = self._partition
        self._graph = torch.fx.Graph()
        self._copies: dict[Any, Any] = {}
        self._positions: list[int] = []
        stages = collections.defaultdict(list)
        for node, stage in partition.stages.items():
            stages[stage].append(node)
        self.is_pure = True
        for stage, nodes in sorted(stages.items()):
            if not (stage % 2 and self._add_engine(nodes)):
                self.is_pure = False
                for node in nodes:
                    self._copy(node)
        results = partition.graph.output_node().args[0]
        self._graph.output(torch.fx.node.map_arg(results, self._copy))
        self._forward = torch.fx.GraphModule(partition.module, self._graph).forward
        self._live = _getter(self._positions)

    def _copy(self, node: Any) -> Any:
        if node in self._copies:
            return self._copies[node]
        if node.op == "placeholder":
            self._positions.insert(0, self._inputs.index(node))
            with self._graph.inserting_before(None):
                copy = self._graph.placeholder(f"input_{len(self._positions)}")
        else:
            copy = self._graph.node_copy(node, self._copy)
            if copy.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
                copy.target = torch.ops.aten.reshape.default  # an engine's results are dense
        self._copies[node] = copy
        return copy

    def _symbol(self, symbol: Any) -> Any:
        for node in self._inputs:
            value = node.meta.get("val")
            if isinstance(value, torch.SymInt) and plain(value) == symbol:
                return self._copy(node)
            sizes = list(map(plain, value.shape)) if isinstance(value, torch.Tensor) else []
            if symbol in sizes:
                return self._graph.call_method("size", (self._copy(node), sizes.index(symbol)))
        raise UnsupportedError(f"no input shows the size {symbol}")

    def _is_read_outside(self, node: Any, inside: Collection[Any]) -> bool:
        return any(
            self._is_read_outside(user, inside)
            if Partition.is_size(user)
            else user not in inside and not (Partition.is_size(node) and self._is_taken(user))
            for user in node.users
        )

    def _is_taken(self, node: Any) -> bool:
        return bool(self._partition.stages.get(node, 0) % 2)

    def _add_engine(self, nodes: list[Any]) -> bool:
        inside = set(nodes)
        names, call = self._saved or (None, None)
        if names:
            outputs = self._partition.graph.output_node().args[0]
            results = [node for node in outputs if isinstance(node, torch.fx.Node)]
        else:
            results = [node for node in nodes if self._is_read_outside(node, inside)]
        if not results:
            return True
        try:
            segment = Segment(nodes, results, self._frozen, self._partition.device, names)
            given = [*map(self._copy, segment.reads), *map(self._symbol, segment.symbols)]
            segment.build(self._weights, self._digests, self._options, call)
        except (Error, UnsupportedError) as failure:
            if names:
                raise Error(str(failure), getattr(failure, "code", Error("").code)) from None
            self.failures.append(f"{len(nodes)} operators from {nodes[0].name} on, as {failure}")
            return False
        self.segments.append(segment)
        run = self._graph.call_function(_operator(segment), tuple(given))
        for index, result in enumerate(results):
            self._copies[result] = self._graph.call_function(operator.getitem, (run, index))
        return True

    def __call__(self, arguments: Sequence[Any]) -> Any:
        self.calls += 1
        return self._forward(*self._live(arguments))


def _operator(segment: Segment) -> Callable[..., list[Any]]:
    def engine(*given: Any) -> list[Any]:
        return segment.run(*given)

    return engine


class Compiled:
    """Runs a graph on a flat list of arguments, of which those at `weights` seldom change.

    PyTorch gives all modules of one class the same graph, so each set of weights has a program.
    """

    def __init__(
        self,
        partition: Partition,
        weights: Collection[int],
        options: Mapping[str, Any],
        saved: "tuple[Sequence[str], str] | None" = None,
    ) -> None:
        inputs = partition.graph.find_nodes(op="placeholder")
        self.partition, self._options, self._saved = partition, options, saved
        self.weights = [p for p in sorted(weights) if self._can_freeze(inputs[p])]
        self._weights_of = _getter(self.weights)
        self._programs: dict[tuple[int, ...], Program] = {}
        self._references: dict[tuple[int, ...], list[Any]] = {}
        self._restless: collections.Counter[int] = collections.Counter()
        self._lock = threading.Lock()
        self._has_warned = False
        self._runs_ahead = partition.device.type == "cuda"

    def _can_freeze(self, node: Any) -> bool:
        value = node.meta.get("val")
        return (
            isinstance(value, torch.Tensor)
            and value.dtype in DTYPES
            and not any(is_open(plain(size)) for size in value.shape)
            and (bool(self._saved) or any(self.partition.stages.get(u, 0) % 2 for u in node.users))
        )

    def __call__(self, arguments: Sequence[Any]) -> Any:
        program = self._programs.get(tuple(map(id, self._weights_of(arguments))))
        if program is not None:
            weights = program.weights_of(arguments)
            if self._runs_ahead and program.is_pure:
                results = program(arguments)  # the GPU works while the weights are checked
                if program.watch.is_untouched(weights):
                    return results
            elif program.watch.is_untouched(weights):
                return program(arguments)
        if self._runs_ahead and torch.cuda.is_current_stream_capturing():
            warn(
                "this CUDA graph holds PyTorch's kernels, as weights cannot be compared during a "
                "capture; call the model once just before you capture it"
            )
            return self.partition.module(*arguments)
        return self.current(arguments)(arguments)

    def current(self, arguments: Sequence[Any]) -> Program:
        """The program for these weights as they now are, which is built if it must be."""
        key = tuple(map(id, self._weights_of(arguments)))
        with self._lock:
            program = self._programs.get(key)
            if program is not None:
                weights = program.weights_of(arguments)
                if program.watch.is_untouched(weights):
                    return program
                changed = program.watch.changed(weights)
                if not changed:
                    return program
                if program.calls <= _RESTLESS_CALLS:
                    self._restless.update({program.frozen[index] for index in changed})
                del self._programs[key], program
            frozen = [p for p in self.weights if self._restless[p] < 2 and mark(arguments[p])]
            saved = self._saved if frozen == self.weights else None
            program = Program(self.partition, arguments, frozen, self._options, saved)
            program.watch.changed(program.weights_of(arguments))  # in case reading took a mark off
            self._remember(key, program, self._weights_of(arguments))
        parts = [part for part in (describe(self.partition.reasons), *program.failures) if part]
        if parts and not self._has_warned:
            self._has_warned = True
            warn(f"these parts stay in PyTorch: {'; '.join(parts)}")
        return program

    def _remember(self, key: tuple[int, ...], program: Program, weights: Sequence[Any]) -> None:
        owner = weakref.ref(self)

        def forget(_: object) -> None:
            if (compiled := owner()) is not None:
                compiled._programs.pop(key, None)
                compiled._references.pop(key, None)

        self._references[key] = [weakref.ref(weight, forget) for weight in weights]
        self._programs[key] = program
