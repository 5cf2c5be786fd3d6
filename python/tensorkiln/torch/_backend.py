"""What torch.compile calls with each graph that it captures."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._config import Config
from .._library import Error
from ._decompose import decompositions
from ._partition import Partition
from ._program import Compiled, warn


def check_options(options: Mapping[str, Any]) -> None:
    """A wrong option is the caller's error, and no reason to stay in PyTorch."""
    Config({k: v for k, v in options.items() if k not in ("logger", "progress", "calibration")})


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


def _for_inference(options: Mapping[str, Any], module: Any, _inputs: Sequence[Any]) -> Any:
    facts = torch._guards.TracingContext.get().fw_metadata
    weights = set(facts.static_input_indices) - set(facts.mutated_inp_runtime_indices)
    compiled = Compiled(Partition(module, keeps_aliases=True), weights, options)

    def run(arguments: list[Any]) -> Any:
        return compiled(arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def backend(
    module: Any,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """`options` are those of `kiln.build`. Every `mode` is the same: Kiln always tunes."""
    from torch._dynamo.backends.common import aot_autograd

    options = dict(options or {})
    if "device" in options:
        raise Error("torch.compile runs where the tensors are; move them, and give no device")
    check_options(options)
    if _needs_gradients(module):
        _warn_of_gradients()
        return module.forward
    compiler = aot_autograd(
        fw_compiler=_for_training,
        inference_compiler=functools.partial(_for_inference, options),
        decompositions=decompositions(),
        keep_inference_input_mutations=False,
    )
    # PyTorch's cache of traced graphs is for Inductor's results.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        return compiler(module, example_inputs)
