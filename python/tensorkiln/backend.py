"""Kiln as an `onnx.backend`, so that ONNX's own test runner, and code written for it, can drive it.

>>> from tensorkiln import backend
>>> outputs = backend.prepare(model, "CUDA:0").run([array])
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from ._engine import Engine, build
from ._library import Error

Arrays = dict[str, Any]


class Prepared(base.BackendRep):
    """A model that is built when it first runs, since its inputs may decide a rank or an axis.

    `fixed_inputs` names the inputs that turned out to do so. There is an engine for each set of
    values that they take.
    """

    def __init__(self, model: onnx.ModelProto, device: str, options: Mapping[str, Any]) -> None:
        weights = {weight.name for weight in model.graph.initializer}
        self._names = [value.name for value in model.graph.input if value.name not in weights]
        self._build = functools.partial(build, model.SerializeToString(), device=device, **options)
        self._engines: dict[object, Engine] = {}
        self._fixes_shapes = False
        self.fixed_inputs: list[str] = []

    def run(self, inputs: Any, **_options: Any) -> tuple[Any, ...]:
        """Takes arrays in the model's order or by name. The result is indexed in both ways too."""
        arrays = self._by_name(inputs)
        outputs = self._engine_for(arrays).run(arrays)
        return base.namedtupledict("Outputs", list(outputs))(*outputs.values())

    def _by_name(self, inputs: Any) -> Arrays:
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, Sequence) else [inputs]
            if len(listed) != len(self._names):
                raise Error(f"the model has {len(self._names)} inputs, but {len(listed)} are given")
            inputs = dict(zip(self._names, listed, strict=True))
        return {
            name: x if x is None or isinstance(x, list) else np.asarray(x)
            for name, x in inputs.items()
        }

    def _engine_for(self, arrays: Arrays) -> Engine:
        while True:
            options: dict[str, Any] = {
                "fix_input": {name: arrays[name].ravel().tolist() for name in self.fixed_inputs}
            }
            if self._fixes_shapes:
                options["shapes"] = {
                    name: _shape_of(x) for name, x in arrays.items() if x is not None
                }
            key = repr(options)
            try:
                if key not in self._engines:
                    self._engines[key] = self._build(**options)
                return self._engines[key]
            except Error as error:
                if not self._follow_remedy(str(error), arrays):
                    raise

    def _follow_remedy(self, message: str, arrays: Arrays) -> bool:
        named = [name for name in arrays if f"--fix-input {name}=" in message]
        if new := [name for name in named if name not in self.fixed_inputs]:
            self.fixed_inputs += new
            return True
        if "--shape" in message and not self._fixes_shapes:
            self._fixes_shapes = True
            return True
        return False


def _shape_of(value: Any) -> Any:
    """A sequence has a range, from its smallest item's sizes to its largest's."""
    if not isinstance(value, list):
        return value.shape
    shapes = [(len(value), *np.shape(item)) for item in value] or [(0,)]
    low, high = (tuple(map(end, zip(*shapes, strict=False))) for end in (min, max))
    return [low, high, high]


def _model_of(node: onnx.NodeProto, inputs: Sequence[Any], opset: int) -> onnx.ModelProto:
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in zip(filter(None, node.input), map(np.asarray, inputs), strict=True)
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    graph = helper.make_graph([node], node.op_type, declared, outputs)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


class Backend(base.Backend):
    """Devices are "CPU", "CUDA" and "CUDA:N". Keywords are those of `tensorkiln.build`."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> Prepared:
        for tolerance in ("rtol", "atol"):  # ONNX's runner passes these along with the options
            options.pop(tolerance, None)
        return Prepared(model, device.lower(), options)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        opset = options.pop("opset_version", onnx.defs.onnx_opset_version())
        return cls.prepare(_model_of(node, inputs, opset), device, **options).run(inputs)

    @classmethod
    @functools.cache
    def supports_device(cls, device: str) -> bool:
        try:
            cls.run_node(helper.make_node("Relu", ["x"], ["y"]), [np.ones(1, np.float32)], device)
        except Error:
            return False
        return True


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
