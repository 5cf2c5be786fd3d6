"""Engines that are called like the modules they were built from."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from .._config import is_bare_shape, shape_text
from .._engine import Engine
from .._library import Error, encode, library
from ._backend import check_options
from ._convert import converter_of
from ._decompose import decompositions
from ._launch import Launcher
from ._network import CALL_KEY, is_open, plain
from ._partition import Partition
from ._program import FREEZE, Compiled, Program, describe
from ._state import State
from ._weights import digests

_WRITTEN = OutputKind.BUFFER_MUTATION, OutputKind.USER_INPUT_MUTATION


class Convention:
    """How a call's arguments become a flat list, and a flat list becomes its result.

    `leaves` says what each argument must be, and `parameters` names those of the module in order.
    """

    def __init__(self, takes: Any, gives: Any, parameters: list[str], leaves: list[Any]) -> None:
        self.takes, self.gives, self.parameters, self.leaves = takes, gives, parameters, leaves
        self._positional, self._keywords = takes.children()
        self._is_flat = not self._keywords.num_children and all(
            child.is_leaf() for child in self._positional.children()
        )

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        if self._is_flat and not kwargs and len(args) == len(self.leaves):
            flat = args
        else:
            flat = self._flatten(args, kwargs)
        for value, leaf in zip(flat, self.leaves, strict=True):
            _check(value, leaf)
        return flat

    def _flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        count = self._positional.num_children
        names = [*self.parameters, *map(str, range(len(self.parameters), max(count, len(args))))]
        wanted = [*names[:count], *self._keywords.context]
        given = [*zip(names, args, strict=False), *kwargs.items()]
        if sorted(name for name, _ in given) != sorted(wanted):
            raise Error(f"the engine takes {wanted}, but was given {[name for name, _ in given]}")
        values = dict(given)
        tree = tuple(map(values.get, wanted[:count])), {key: values[key] for key in wanted[count:]}
        try:
            return list(self.takes.flatten_up_to(tree))
        except ValueError as failure:
            raise Error(f"the arguments are not nested as the example's were: {failure}") from None


def _check(value: Any, leaf: Mapping[str, Any]) -> None:
    name = leaf["name"]
    if "value" in leaf:
        if isinstance(value, torch.Tensor) or value != leaf["value"]:
            raise Error(f'the engine was built for "{name}" = {leaf["value"]!r}, not {value!r}')
    elif "sizes" in leaf:
        if not isinstance(value, torch.Tensor):
            raise Error(f'"{name}" must be a tensor, not a {type(value).__name__}')
        if str(value.dtype) != leaf["dtype"]:
            raise Error(f'"{name}" is {value.dtype}, but the engine takes {leaf["dtype"]}')
        ranges = leaf["sizes"]
        if value.ndim != len(ranges) or not all(
            low <= size <= high for size, (low, high) in zip(value.shape, ranges, strict=True)
        ):
            sizes = ", ".join(str(a) if a == b else f"{a} to {b}" for a, b in ranges)
            raise Error(
                f'"{name}" has shape {list(value.shape)}, but the engine takes [{sizes}]; '
                "build with shapes= or dynamic_shapes= to leave sizes open"
            )


def _leaf(node: Any, argument: Any) -> dict[str, Any]:
    value = node.meta.get("val")
    if hasattr(argument, "value"):
        return {"name": node.name, "value": argument.value}
    if not isinstance(value, torch.Tensor):
        return {"name": node.name}
    return {"name": node.name, "dtype": str(value.dtype), "sizes": list(map(_bounds, value.shape))}


def _bounds(size: Any) -> tuple[int, int]:
    if not is_open(plain(size)):
        return plain(size), plain(size)
    bounds = size.node.shape_env.bound_sympy(plain(size))
    # PyTorch traces as if no open size were 0 or 1, and then lets both through.
    return 0 if bounds.lower <= 2 else int(bounds.lower), int(min(bounds.upper, 2**31 - 1))


class ModuleEngine(Engine):
    """Follows the module's weights. Its other members are those of the engine that it now runs."""

    def __init__(
        self, exported: Any, source: Any, parameters: list[str], options: Mapping[str, Any]
    ) -> None:
        module, signature = exported.graph_module, exported.graph_signature
        inputs = module.graph.find_nodes(op="placeholder")
        self._state = State(exported, source, is_frozen=bool(options.get(FREEZE)))
        self._given = [
            position
            for position, spec in enumerate(signature.input_specs)
            if spec.kind == InputKind.USER_INPUT
        ]
        leaves = [_leaf(inputs[p], signature.input_specs[p].arg) for p in self._given]
        takes, gives = exported.call_spec
        self._convention = Convention(takes, gives, parameters, leaves)
        positions = {
            spec.target or spec.arg.name: p for p, spec in enumerate(signature.input_specs)
        }
        self._written = [positions[s.target] for s in signature.output_specs if s.kind in _WRITTEN]
        self._options = options
        partition = Partition(module, keeps_aliases=False)
        self._obstacle = self._find_obstacle(partition)
        self._saved = None if self._obstacle else self._describe_call(partition)
        weights = set(range(len(inputs))) - {*self._given, *self._written}
        self._compiled = Compiled(partition, weights, options, self._saved)
        self._copy: tuple[list[bytes], Engine] | None = None
        self.device = str(partition.device)
        self._current()

    def _current(self) -> Program:
        if self._state.was_rearranged():
            self._compiled.forget()
        return self._compiled.current(self._state.now())

    def _find_obstacle(self, partition: Partition) -> str | None:
        if partition.reasons:
            return f"these parts stay in PyTorch: {describe(partition.reasons)}"
        if self._written:
            return "the module changes its buffers or its arguments"
        results = partition.graph.output_node().all_input_nodes
        if not results or not all(isinstance(r.meta.get("val"), torch.Tensor) for r in results):
            return "the module returns a size, or no tensor"
        return None if partition.stages else "the module computes nothing"

    def _describe_call(self, partition: Partition) -> tuple[list[str], str] | None:
        convention = self._convention
        results = partition.graph.output_node().args[0]
        count = sum(isinstance(result, torch.fx.Node) for result in results)
        names = ["output"] if count == 1 else [f"output_{index}" for index in range(count)]
        try:
            call = {
                "takes": pytree.treespec_dumps(convention.takes),
                "gives": pytree.treespec_dumps(convention.gives),
                "parameters": convention.parameters,
                "leaves": convention.leaves,
                "results": [[] if isinstance(r, torch.fx.Node) else [r] for r in results],
            }
            return names, json.dumps(call)
        except (NotImplementedError, TypeError) as failure:
            self._obstacle = f"its arguments or results cannot be described: {failure}"
            return None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self._state.now()
        for position, value in zip(
            self._given, self._convention.flatten(args, kwargs), strict=True
        ):
            arguments[position] = value
        results = self._compiled(arguments)
        if self._state.was_rearranged():  # asked only now, while a GPU is at work
            self._compiled.forget()
            results = self._compiled(arguments)
        for position, value in zip(self._written, results, strict=False):
            arguments[position].detach().copy_(value)
        return self._convention.gives.unflatten(results[len(self._written) :])

    def __repr__(self) -> str:
        return f"<Engine of a PyTorch module on {self.device}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_compiled" not in vars(self):
            raise AttributeError(name)
        return getattr(self._whole(), name)

    def run(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self._whole().run(*args, **kwargs)

    def wait(self) -> None:
        for segment in self._current().segments:
            segment.engine.wait()

    def _whole(self) -> Engine:
        """One engine with all the weights in it, as they now are."""
        if self._obstacle:
            raise Error(f"this engine can only be called, and has no one plan: {self._obstacle}")
        compiled, program, arguments = self._compiled, self._current(), self._state.now()
        if program.frozen == compiled.weights:
            return program.segments[0].engine
        now = digests([arguments[position] for position in compiled.weights])
        if self._copy is None or self._copy[0] != now:
            settings = compiled.weights, self._options, self._saved
            program = Program(compiled.partition, arguments, *settings)
            self._copy = now, program.segments[0].engine
        return self._copy[1]


def _parameters(module: Any) -> list[str]:
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    return [
        p.name for p in inspect.signature(module.forward).parameters.values() if p.kind in kinds
    ]


def _listed_shapes(shapes: Any, name: str, rank: int) -> list[list[str]]:
    """Those that `shapes` gives an input, in any of the ways that the build takes."""
    if isinstance(shapes, str):
        key, _, text = shapes.rpartition("=")
        rows = [row.strip().split("x") for row in text.split(",")]
        return [row for row in rows if len(row) == rank] if fnmatchcase(name, key or "*") else []
    if isinstance(shapes, Mapping):
        shapes = [f"{key}={shape_text(shape)}" for key, shape in shapes.items()]
    elif is_bare_shape(shapes):
        shapes = [shape_text(shapes)]
    return [row for each in shapes for row in _listed_shapes(each, name, rank)]


def _open_sizes(shapes: Any, named: dict[str, Any]) -> Any:
    """The axes that `shapes` gives a range. Export fixes a size of 1, so those examples grow."""
    found = torch.export.ShapesCollection()
    for name, value in named.items():
        if isinstance(value, torch.Tensor) and (rows := _listed_shapes(shapes, name, value.ndim)):
            axes = [a for a, sizes in enumerate(zip(*rows, strict=True)) if len(set(sizes)) > 1]
            for axis in axes:
                if value.shape[axis] == 1:
                    value = named[name] = torch.cat([value, value], axis)
            found[value] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    return found


def _export(module: Any, args: Any, kwargs: Any, dynamic_shapes: Any, shapes: Any) -> Any:
    if args is None and kwargs is None:
        raise Error("a module is built from example_inputs=(x, ...), or example_kwargs={...}")
    if isinstance(args, Mapping) and kwargs is None:
        args, kwargs = (), args
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args or ())
    # Export would take one tensor that is given twice for one input.
    args, kwargs = pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().clone(), (args, dict(kwargs or {}))
    )
    if shapes and dynamic_shapes is None:
        names = _parameters(module)[: len(args)]
        named = dict(zip(names, args, strict=False)) | kwargs
        dynamic_shapes = _open_sizes(shapes, named)
        args = (*(named[name] for name in names), *args[len(names) :])
        kwargs = {name: named[name] for name in kwargs}
    try:
        return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    except Exception as failure:
        raise Error(
            f"torch.export cannot capture this module; torch.compile with "
            f'backend="tensorkiln" takes any module. PyTorch says: {failure}'
        ) from failure


def build(
    model: Any,
    *,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    device: str = "auto",
    **options: Any,
) -> Engine:
    """What `kiln.build` does with a module or an ExportedProgram."""
    check_options(options)
    if isinstance(model, torch.export.ExportedProgram):
        exported = model
        parameters = list(model.module_call_graph[0].signature.forward_arg_names or ())
    else:
        parameters = _parameters(model)
        shapes = options.get("shapes")
        with torch.no_grad():
            exported = _export(model, example_inputs, example_kwargs, dynamic_shapes, shapes)
    table = torch.export.default_decompositions()
    for target in list(table.keys()):
        if converter_of(target):
            del table[target]
    table.update(decompositions())
    engine = ModuleEngine(exported.run_decompositions(table), model, parameters, options)
    if device not in ("auto", engine.device, engine.device.partition(":")[0]):
        raise Error(f"the module is on {engine.device}; move it and its inputs to {device} first")
    return engine


def caller_of(engine: Engine) -> Callable[..., Any]:
    """Calls an engine from a plan as its module was called."""
    call = json.loads(library.kiln_engine_metadata(engine._handle, encode(CALL_KEY)))
    try:
        takes, gives = (pytree.treespec_loads(call[key]) for key in ("takes", "gives"))
    except NotImplementedError as failure:
        raise Error(f"import the library that defines the module's types: {failure}") from None
    convention = Convention(takes, gives, call["parameters"], call["leaves"])
    device = torch.device(engine.device)
    launch = Launcher(engine, [leaf["name"] for leaf in convention.leaves])

    def caller(*args: Any, **kwargs: Any) -> Any:
        flat = convention.flatten(args, kwargs)
        held = {value.device for value in flat if isinstance(value, torch.Tensor)} - {device}
        if held:  # a plan may be opened on any device, and results go where the arguments are
            moved = pytree.tree_map_only(torch.Tensor, lambda value: value.to(device), flat)
            place = held.pop()
            tensors = [tensor.to(place) for tensor in launch(moved)]
        else:
            tensors = launch(flat)
        return gives.unflatten([fixed[0] if fixed else tensors.pop(0) for fixed in call["results"]])

    return caller
