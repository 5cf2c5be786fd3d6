"""Loops and conditionals, which boundary layers outline."""

from dataclasses import dataclass
from typing import Any, TypeVar

from ._enums import LayerType, LoopOutput, TripLimit
from ._graph import Graph, ILayer, ITensor


class _BoundaryLayer(ILayer):
    _scope: "_Scope"

    def _attributes(self) -> dict[str, Any]:
        return {**super()._attributes(), "scope": self._scope._key}


class ILoopBoundaryLayer(_BoundaryLayer):
    @property
    def loop(self) -> "_Scope":
        return self._scope


class IRecurrenceLayer(ILoopBoundaryLayer):
    type = LayerType.RECURRENCE

    def _save(self) -> None:
        """The next value comes by a node of its own, so that the network has no cycle."""
        first, *rest = self._input_names()
        self._put(0, "Recurrence", [first], self._outputs)
        if rest:
            self._put(1, "Feedback", [self._outputs[0].name, *rest], [])


@dataclass(eq=False)
class ITripLimitLayer(ILoopBoundaryLayer):
    type = LayerType.TRIP_LIMIT
    num_outputs = 0
    kind: TripLimit


@dataclass(eq=False)
class IIteratorLayer(ILoopBoundaryLayer):
    type = LayerType.ITERATOR
    axis: int
    reverse: bool


@dataclass(eq=False)
class ILoopOutputLayer(ILoopBoundaryLayer):
    type = LayerType.LOOP_OUTPUT
    kind: LoopOutput
    axis: int


class IIfConditionalBoundaryLayer(_BoundaryLayer):
    @property
    def conditional(self) -> "_Scope":
        return self._scope


class IConditionLayer(IIfConditionalBoundaryLayer):
    type = LayerType.CONDITION
    num_outputs = 0


class IIfConditionalInputLayer(IIfConditionalBoundaryLayer):
    type = LayerType.CONDITIONAL_INPUT


class IIfConditionalOutputLayer(IIfConditionalBoundaryLayer):
    type = LayerType.CONDITIONAL_OUTPUT


_Boundary = TypeVar("_Boundary", bound=_BoundaryLayer)


class _Scope:
    def __init__(self, graph: Graph, kind: str) -> None:
        self._graph = graph
        self.name = self._key = f"(Unnamed {kind}* {next(graph.scope_numbers)})"

    def _add(self, layer: _Boundary, *inputs: ITensor) -> _Boundary:
        layer._scope = self
        self._graph.add(layer, inputs)
        return layer


class ILoop(_Scope):
    def add_trip_limit(self, tensor: ITensor, kind: TripLimit) -> ITripLimitLayer:
        return self._add(ITripLimitLayer(kind), tensor)

    def add_recurrence(self, initial_value: ITensor) -> IRecurrenceLayer:
        return self._add(IRecurrenceLayer(), initial_value)

    def add_iterator(self, tensor: ITensor, axis: int = 0, reverse: bool = False) -> IIteratorLayer:
        return self._add(IIteratorLayer(axis, reverse), tensor)

    def add_loop_output(self, tensor: ITensor, kind: LoopOutput, axis: int = 0) -> ILoopOutputLayer:
        return self._add(ILoopOutputLayer(kind, axis), tensor)


class IIfConditional(_Scope):
    def set_condition(self, condition: ITensor) -> IConditionLayer:
        return self._add(IConditionLayer(), condition)

    def add_input(self, input: ITensor) -> IIfConditionalInputLayer:
        return self._add(IIfConditionalInputLayer(), input)

    def add_output(
        self, true_subgraph_output: ITensor, false_subgraph_output: ITensor
    ) -> IIfConditionalOutputLayer:
        return self._add(IIfConditionalOutputLayer(), true_subgraph_output, false_subgraph_output)
