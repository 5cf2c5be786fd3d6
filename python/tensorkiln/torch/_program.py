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
from ._weights import Watch, digests

FREEZE = "freeze_weights"  # the option by which a caller promises not to change them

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
    """The graph with one set of values for the arguments at the positions `frozen`.

    With None for those it reads no tensor as it is made, not even the graph's own constants.
    """

    def __init__(
        self,
        partition: Partition,
        arguments: Sequence[Any],
        frozen: Sequence[int] | None,
        options: Mapping[str, Any],
        saved: "tuple[Sequence[str], str] | None" = None,
    ) -> None:
        options = {**options, "device": str(partition.device)}
        constants = [] if frozen is None else partition.graph.find_nodes(op="get_attr")
        frozen = self.frozen = frozen or []
        self.weights_of = _getter(frozen)
        is_trusting = bool(options.pop(FREEZE, False))
        weights = self.weights_of(arguments)
        self.watch = Watch(weights, partition.device, options, is_trusting=is_trusting)
        self.calls = 0
        self._runs_ahead = partition.device.type == "cuda"
        self.failures: list[str] = []
        self.segments: list[Segment] = []
        self._partition, self._saved, self._options = partition, saved, options
        self._inputs = partition.graph.find_nodes(op="placeholder")
        self._frozen = {self._inputs[position]: position for position in frozen}
        self._digests = dict(zip(frozen, self.watch.digests, strict=True))
        self._weights: Any = weakref.WeakValueDictionary({p: arguments[p] for p in frozen})
        for node in constants:
            value = operator.attrgetter(node.target)(partition.module)
            if isinstance(value, torch.Tensor) and value.dtype in DTYPES:
                position = self._frozen[node] = -1 - len(self._frozen)
                self._weights[position], self._digests[position] = value, digests([value])[0]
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
        if self.is_pure:
            return self._forward(*self._live(arguments))
        with torch.no_grad(), torch._C._DisableAutocast():
            return self._forward(*self._live(arguments))

    def run_if_current(self, arguments: Sequence[Any]) -> Any:
        """Gives None if the weights are not those that it was built with."""
        weights = self.weights_of(arguments)
        if not (self.is_pure and self._runs_ahead):
            return self(arguments) if self.watch.is_unchanged(weights) else None
        results = []  # the GPU gets its work first, and the hash runs beside it
        is_current = self.watch.is_unchanged(weights, lambda: results.append(self(arguments)))
        return results[0] if is_current else None


def _kind(tensor: Any) -> str:
    if not isinstance(tensor, torch.Tensor):
        return repr(tensor)
    return f"{tensor.dtype} {list(map(plain, tensor.shape))} on {tensor.device}"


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
        self._traced = self._weights_of(inputs)
        self._programs: dict[tuple[int, ...], Program] = {}
        self._references: dict[tuple[int, ...], list[Any]] = {}
        self._restless: collections.Counter[int] = collections.Counter()
        self._lock = threading.Lock()
        self._has_warned = False
        self._latest: Program | None = None
        self._for_captures: Program | None = None
        self._may_be_captured = partition.device.type == "cuda"

    def _can_freeze(self, node: Any) -> bool:
        value = node.meta.get("val")
        return (
            isinstance(value, torch.Tensor)
            and value.dtype in DTYPES
            and value.device == self.partition.device
            and not any(is_open(plain(size)) for size in value.shape)
            and (bool(self._saved) or any(self.partition.stages.get(u, 0) % 2 for u in node.users))
        )

    def __call__(self, arguments: Sequence[Any]) -> Any:
        if self._may_be_captured and torch._C._cuda_isCurrentStreamCapturing():
            return self._capture(arguments)
        latest = self._latest
        results = latest.run_if_current(arguments) if latest else None
        return self.current(arguments)(arguments) if results is None else results

    def _key(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        return tuple(map(id, self._weights_of(arguments)))

    def _capture(self, arguments: Sequence[Any]) -> Any:
        """No replay can notice a change, so the weights are its inputs unless they are frozen."""
        program = self._programs.get(self._key(arguments)) if self._options.get(FREEZE) else None
        if program is None:
            with self._lock:
                if self._for_captures is None:
                    self._for_captures = Program(self.partition, arguments, None, self._options)
            program = self._for_captures
            self._report(program)
        return program(arguments)

    def forget(self) -> None:
        with self._lock:
            self._latest = None
            self._programs.clear()

    def _check_kinds(self, arguments: Sequence[Any]) -> None:
        """Before anything reads them: a GPU must not hash a weight that has left it."""
        for node, weight in zip(self._traced, self._weights_of(arguments), strict=True):
            if (now := _kind(weight)) != (then := _kind(node.meta["val"])):
                raise Error(
                    f'the weight "{node.name}" was {then}, and is now {now}; build the engine '
                    f"again, or with {FREEZE}=True to keep the weights that it was built with"
                )

    def current(self, arguments: Sequence[Any]) -> Program:
        """The program for these weights as they now are, which is built if it must be."""
        key = self._key(arguments)
        with self._lock:
            self._latest = None
            program = self._programs.get(key)
            if program is not None and program.watch.is_unchanged(program.weights_of(arguments)):
                self._latest = program
                return program
            self._check_kinds(arguments)
            if program is not None:
                if not (changed := program.watch.changed(program.weights_of(arguments))):
                    self._latest = program
                    return program
                if program.calls <= _RESTLESS_CALLS:
                    self._restless.update({program.frozen[index] for index in changed})
                del self._programs[key], program
            frozen = [p for p in self.weights if self._restless[p] < 2]
            saved = self._saved if frozen == self.weights else None
            program = Program(self.partition, arguments, frozen, self._options, saved)
            self._remember(key, program, self._weights_of(arguments))
        self._report(program)
        return program

    def _report(self, program: Program) -> None:
        parts = [part for part in (describe(self.partition.reasons), *program.failures) if part]
        if parts and not self._has_warned:
            self._has_warned = True
            warn(f"these parts stay in PyTorch: {'; '.join(parts)}")

    def _remember(self, key: tuple[int, ...], program: Program, weights: Sequence[Any]) -> None:
        owner = weakref.ref(self)

        def forget(_: object) -> None:
            if (compiled := owner()) is not None:
                compiled._latest = None
                compiled._programs.pop(key, None)
                compiled._references.pop(key, None)

        self._references[key] = [weakref.ref(weight, forget) for weight in weights]
        self._programs[key] = self._latest = program
