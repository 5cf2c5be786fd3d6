"""Small ONNX models for tests, and comparison with ONNX Runtime.

g = Graph()
y = g.Relu(g.Conv(g.input("x", ["n", 3, 8, 8]), random(4, 3, 3, 3), pads=[1, 1, 1, 1]))
model = g.model(y=y)
check(model, {"x": random(2, 3, 8, 8)}, device)
"""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import tensorkiln as kiln


def random(*shape, dtype=np.float32, seed=0):
    """Normal values, the same for the same arguments."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def two_of_four(weights, axis):
    """Keeps the two largest of each four along the axis."""
    fours = np.moveaxis(weights, axis, -1).copy()
    groups = fours.reshape(-1, 4)
    np.put_along_axis(groups, np.argsort(np.abs(groups), axis=1)[:, :2], 0, axis=1)
    return np.moveaxis(groups.reshape(fours.shape), -1, axis)


def relative_error(actual, expected):
    """The L2 norm of the difference, over that of `expected`."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1))


class Graph:
    """`g.Operator(*inputs, **attributes)` adds a node and returns the name of its output.

    An input is a name, None for one left out, or a constant (Python's floats become float32).
    `outputs=2` returns a list of names; `name=` and `domain=` are the node's.
    """

    def __init__(self, opset=17):
        self.opsets = {"": opset}
        self.inputs, self.nodes, self.constants = [], [], []

    def input(self, name, shape, dtype=np.float32):
        """A size in `shape` is a number, or a name for an open one."""
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def constant(self, value):
        array = np.asarray(value)
        if array.dtype == np.float64 and not hasattr(value, "dtype"):
            array = array.astype(np.float32)
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def node(self, operator, *inputs, outputs=1, name=None, domain="", **attributes):
        name = name or f"{operator}{len(self.nodes)}"
        names = [x or "" if x is None or isinstance(x, str) else self.constant(x) for x in inputs]
        results = [f"{name}_output{i}" for i in range(outputs)]
        self.opsets.setdefault(domain, 1)
        self.nodes.append(
            helper.make_node(operator, names, results, name, domain=domain, **attributes)
        )
        return results[0] if outputs == 1 else results

    def __getattr__(self, operator):
        if not operator[0].isupper():
            raise AttributeError(operator)
        return lambda *inputs, **attributes: self.node(operator, *inputs, **attributes)

    def model(self, **outputs):
        """The model with the outputs named, as in `g.model(y=value)`; their types are inferred."""
        nodes = self.nodes + [helper.make_node("Identity", [v], [k], k) for k, v in outputs.items()]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(nodes, "test", self.inputs, results, self.constants)
        opsets = [helper.make_opsetid(*opset) for opset in self.opsets.items()]
        return onnx.shape_inference.infer_shapes(
            helper.make_model(graph, opset_imports=opsets, ir_version=10)
        )


def onnxruntime_outputs(model, inputs):
    """ONNX Runtime's outputs by name, without its optimiser, for a ModelProto or a path."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def check(model, inputs, device="cpu", error=1e-5, **options):
    """Builds and runs a model, compares it with ONNX Runtime in relative L2, returns the engine."""
    engine = kiln.build(model, device=device, **options)
    outputs = engine.run(inputs)
    expected = onnxruntime_outputs(model, inputs)
    assert list(outputs) == list(expected)
    for name, wanted in expected.items():
        assert outputs[name].dtype == wanted.dtype, name
        if wanted.dtype.kind == "f":
            assert relative_error(outputs[name], wanted) <= error, name
        else:
            np.testing.assert_array_equal(outputs[name], wanted, name, strict=True)
    return engine
