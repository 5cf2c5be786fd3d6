"""A module's parameters and buffers, as they are at each call of an engine that was built of it."""

from typing import Any

import torch


def _home(module: Any, path: str) -> tuple[dict[str, Any], str] | None:
    """The dictionary that holds a tensor, and its key there."""
    *steps, name = path.split(".")
    for step in steps:
        module = getattr(module, "_modules", {}).get(step)
    for kind in "_parameters", "_buffers", "__dict__":
        tensors = getattr(module, kind, {})
        if isinstance(tensors.get(name), torch.Tensor):
            return tensors, name
    return None


class State:
    """The arguments of an exported graph, with None for those that the caller gives."""

    def __init__(self, exported: Any, module: Any, *, is_frozen: bool) -> None:
        tensors = {**exported.state_dict, **exported.constants}
        self._is_frozen = is_frozen
        homes = []
        for spec in exported.graph_signature.input_specs:
            value = tensors.get(spec.target)
            if is_frozen and isinstance(value, torch.Tensor):
                value = value.detach()  # which the module cannot move or replace
            home = None if value is None or is_frozen else _home(module, spec.target)
            homes.append(home or ({"": value}, ""))
        self._holders, self._keys = [home[0] for home in homes], [home[1] for home in homes]
        self._note_layouts(self.now())

    def now(self) -> list[Any]:
        return list(map(dict.get, self._holders, self._keys))

    def _note_layouts(self, arguments: list[Any]) -> None:
        self._positions = [p for p, x in enumerate(arguments) if isinstance(x, torch.Tensor)]
        tensors = [arguments[position] for position in self._positions]
        self._layouts = [(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors]
        self._guards = torch._C._dynamo.guards.TensorGuards(
            *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )

    def was_rearranged(self) -> bool:
        """Since it was last asked. `w.data = w.data.t()` changes no address and no byte."""
        if self._is_frozen:
            return False
        arguments, before = self.now(), self._layouts
        if self._guards.check(*map(arguments.__getitem__, self._positions)):
            return False
        self._note_layouts(arguments)  # the guards also fail in another mode, such as inference
        return self._layouts != before
