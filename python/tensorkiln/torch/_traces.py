"""ATen graphs kept in the cache, since PyTorch takes as long to make one as Kiln does to build it.

Only a graph of PyTorch's own functions at fixed sizes is kept, as nothing else can change it.
"""

import contextlib
import json
import operator
import os
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx._lazy_graph_module import _LazyGraphModule

from . import _cache

_FUNCTIONS_OF = {
    *("_operator", "builtins", "math", "torch", "torch._C", "torch._tensor", "torch.functional"),
    *("torch._C._fft", "torch._C._linalg", "torch._C._nn", "torch._C._special"),
    *("torch.amp.autocast_mode", "torch.nn.functional"),
}
_LARGEST_CONSTANT = 4096


class _UnkeptError(Exception):
    pass


def _is_own(target: Any) -> bool:
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(target).startswith(("aten.", "prims."))
    return getattr(target, "__module__", None) in _FUNCTIONS_OF


def _is_fixed(value: Any) -> bool:
    return (
        isinstance(value, FakeTensor)
        and value.layout == torch.strided
        and not (value._has_symbolic_sizes_strides or value.is_neg() or value.is_conj())
    )


def _settings() -> list[Any]:
    """Those by which PyTorch chooses the operators that a function becomes."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    state = json.loads(torch._C._dynamo.guards.GlobalStateGuard().__getstate__())
    return [
        *(torch.__version__, state | {"num_threads": 0}, torch.is_inference_mode_enabled()),
        *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()),
        *(cuda.cudnn_sdp_enabled(), cudnn.enabled, torch.backends.mkldnn.enabled),
        max(path.stat().st_mtime_ns for path in Path(__file__).parent.glob("*.py")),
    ]


def path_for(module: Any) -> Path | None:
    """Where the trace of a graph from Dynamo belongs, or None if it cannot be kept."""
    facts = []
    for node in module.graph.nodes:
        if node.op == "placeholder":
            value = node.meta.get("example_value")
            if not _is_fixed(value):
                return None
            is_weight = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
            facts.append([_encode(value), value.requires_grad, is_weight])
        elif node.op == "call_function" and _is_own(node.target):
            facts.append([node.target.__module__, node.target.__name__])
        elif node.op not in ("call_method", "output"):
            return None
    return _cache.path_of(json.dumps([module.code, facts, _settings()]), "json")


def _encode(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list | tuple):
        return list(map(_encode, value))
    if isinstance(value, torch.fx.Node):
        return {"node": value.name}
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if _is_fixed(value):
        kind = _encode((value.dtype, value.device))
        return {"tensor": [*kind, value.shape, value.stride(), value.storage_offset()]}
    raise _UnkeptError


def _encode_target(module: Any, node: Any) -> Any:
    if node.op == "get_attr":
        value = operator.attrgetter(node.target)(module)
        if type(value) is not torch.Tensor or value.numel() > _LARGEST_CONSTANT:
            raise _UnkeptError
        return _encode((value.tolist(), value.dtype, value.device, value.shape))
    if node.op != "call_function" or node.target is operator.getitem:
        return None
    if isinstance(node.target, torch._ops.OpOverload) and _is_own(node.target):
        return str(node.target)
    raise _UnkeptError


def _encode_node(module: Any, node: Any) -> list[Any]:
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    values = node.args, list(node.kwargs.items()), node.meta.get("val")
    return [node.op, node.name, _encode_target(module, node), paths[-1:], _encode(values)]


def save(path: Path, module: Any, weights: Collection[int]) -> None:
    # A full or read-only cache only costs time.
    with contextlib.suppress(_UnkeptError, OSError), torch._C._DisableTorchDispatch():
        text = json.dumps([sorted(weights), [_encode_node(module, n) for n in module.graph.nodes]])
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            file.write(f"{_cache.name_of(text)}\n{text}")
        os.replace(file.name, path)


class _Reader:
    def __init__(self) -> None:
        self.graph = torch.fx.Graph()
        self.constants: dict[str, Any] = {}
        self._nodes: dict[str, Any] = {}
        self._mode = FakeTensorMode()
        self._tensors: dict[str, Any] = {}

    def _decode(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._decode, value))
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        if kind == "node":
            return self._nodes[content]
        if kind != "tensor":
            return torch.device(content) if kind == "device" else getattr(torch, content)
        key = str(content)
        if key not in self._tensors:
            dtype, device, *place = self._decode(content)
            empty = torch.empty(0, dtype=dtype, device="meta")
            empty.set_(empty.untyped_storage(), place[2], *place[:2])
            self._tensors[key] = FakeTensor(self._mode, empty, device)
        return self._tensors[key]

    def add(self, op: str, name: str, target: Any, paths: Sequence[str], values: Any) -> None:
        args, kwargs, traced = self._decode(values)
        if op == "get_attr":
            data, dtype, device, shape = self._decode(target)
            self.constants[name] = torch.tensor(data, dtype=dtype, device=device).view(shape)
        if op != "call_function":
            target = name
        else:
            target = operator.attrgetter(target)(torch.ops) if target else operator.getitem
        node = self._nodes[name] = self.graph.create_node(op, target, (*args,), dict(kwargs), name)
        node.meta.update(val=traced, nn_module_stack={path: (path, None) for path in paths})


def load(path: Path) -> tuple[Any, list[int]] | None:
    """The graph and the positions of its weights, unless the file is absent or damaged."""
    try:
        os.utime(path)
        name, _, text = path.read_text(errors="replace").partition("\n")
    except OSError:
        return None
    if name != _cache.name_of(text):
        return None
    weights, nodes = json.loads(text)
    reader = _Reader()
    for node in nodes:
        reader.add(*node)
    return _LazyGraphModule(reader.constants, reader.graph), weights  # its code is never needed
