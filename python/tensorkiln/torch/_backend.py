"""What torch.compile calls with each graph that it captures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .._config import Config
from .._library import Error
from . import _traces
from ._decompose import decompositions
from ._partition import Partition
from ._program import FREEZE, Compiled, warn


def check_options(options: Mapping[str, Any]) -> None:
    """A wrong option is the caller's error, and no reason to stay in PyTorch."""
    others = "logger", "progress", "calibration", FREEZE
    Config({key: value for key, value in options.items() if key not in others})


def _needs_gradients(module: Any) -> bool:
    values = [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
    return torch.is_grad_enabled() and any(getattr(v, "grad_fn", None) is not None for v in values)


def _warn_of_gradients() -> None:
    warn(
        "the model stays in PyTorch, as it needs gradients and Kiln does only inference; "
        "call it under torch.no_grad() or torch.inference_mode()"
    )


def _for_training(module: Any, _inputs: Sequence[Any]) -> Any:
    from torch._functorch.aot_autograd import make_boxed_func

    _warn_of_gradients()
    return make_boxed_func(module.forward)


def _is_functional(facts: Any) -> bool:
    """Whether PyTorch has nothing to do round the graph, such as writing back an argument."""
    return (
        not any(fact.mutates_data or fact.mutates_metadata for fact in facts.input_info)
        and all(o.output_type.name in ("non_alias", "unsafe_view_alias") for o in facts.output_info)
        and facts.grad_enabled_mutation is None
        and not facts.tokens
    )


def _called_directly(compiled: Compiled) -> Any:
    def run(*arguments: Any) -> Any:
        return compiled(arguments)

    return run


def _trace(
    module: Any, inputs: Sequence[Any], options: Mapping[str, Any], path: Path | None
) -> Any:
    from torch._dynamo.backends.common import aot_autograd

    direct = []

    def for_inference(traced: Any, traced_inputs: Sequence[Any]) -> Any:
        facts = torch._guards.TracingContext.get().fw_metadata
        weights = set(facts.static_input_indices) - set(facts.mutated_inp_runtime_indices)
        is_direct = len(traced_inputs) == len(inputs) and _is_functional(facts)
        if path and is_direct:
            _traces.save(path, traced, weights)
        compiled = Compiled(Partition(traced, keeps_aliases=True), weights, options)
        if path and is_direct:
            direct.append(_called_directly(compiled))

        def run(arguments: list[Any]) -> Any:
            return compiled(arguments)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    compiler = aot_autograd(
        fw_compiler=_for_training,
        inference_compiler=for_inference,
        decompositions=decompositions(),
        keep_inference_input_mutations=False,
    )
    # PyTorch's cache of traced graphs is for Inductor's results.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        wrapped = compiler(module, inputs)
    return direct[0] if direct else wrapped


def backend(
    module: Any,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """`options` are those of `kiln.build`. Every `mode` is the same: Kiln always tunes."""
    options = dict(options or {})
    if "device" in options:
        raise Error("torch.compile runs where the tensors are; move them, and give no device")
    check_options(options)
    if _needs_gradients(module):
        _warn_of_gradients()
        return module.forward
    path = _traces.path_for(module)
    if path and (kept := _traces.load(path)):
        traced, weights = kept
        return _called_directly(Compiled(Partition(traced, keeps_aliases=True), weights, options))
    return _trace(module, example_inputs, options, path)
