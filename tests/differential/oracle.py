"""The right answers: ONNX Runtime with its optimisations off, on a whole model or node by node."""

import functools

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from unspecified import UnspecifiedError, attribute, demand_specified, demand_specified_results

onnxruntime.set_default_logger_severity(4)


def element_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def make_model(graph, opset):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def attributes_of(node):
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


class RefusedError(UnspecifiedError):
    """ONNX Runtime refuses the model or the feed."""


class Session:
    def __init__(self, model):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.enable_mem_reuse = False
        options.log_severity_level = 4
        # Without VNNI, its fast products of bytes saturate in 16 bits.
        options.add_session_config_entry("session.x64quantprecision", "1")
        self.refusal = None
        try:
            self.session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as failure:
            self.refusal = str(failure)

    def run(self, feed):
        if self.refusal:
            raise RefusedError(self.refusal)
        try:
            return self.session.run(None, feed)
        except Exception as failure:
            raise RefusedError(str(failure)) from None


def _type_of(node, argument):
    """Sizes are left open, so that sessions are shared, but for vendors' nodes that need them."""
    if argument is None:
        return None
    if isinstance(argument, list):
        return (argument[0].dtype if argument else np.dtype(np.float32)), None
    return argument.dtype, argument.shape if node.domain else (None,) * argument.ndim


def _declare(name, dtype, shape):
    if shape is None:
        return helper.make_tensor_sequence_value_info(name, element_type(dtype), None)
    return helper.make_tensor_value_info(name, element_type(dtype), shape)


@functools.lru_cache(2048)
def _node_session(opset, domain, operator, attributes, types, output_count):
    inputs = [f"x{i}" if each else "" for i, each in enumerate(types)]
    outputs = [f"y{i}" for i in range(output_count)]
    node = helper.make_node(operator, inputs, outputs, domain=domain)
    node.attribute.extend(map(onnx.AttributeProto.FromString, attributes))
    declared = [_declare(name, *each) for name, each in zip(inputs, types, strict=True) if each]
    results = map(helper.make_empty_tensor_value_info, outputs)
    return Session(make_model(helper.make_graph([node], "node", declared, results), opset))


def _reduction_of_nothing(node, x, axes=None):
    """As ONNX defines it. ONNX Runtime 1.30 overlooks the negative axes of an empty operand."""
    axes = tuple(attribute(node, "axes", ()) if axes is None else axes.tolist())
    if not axes and attribute(node, "noop_with_empty_axes"):
        return x
    shape = x.sum(axes or None, keepdims=bool(attribute(node, "keepdims", 1))).shape
    if x.dtype.kind in "iu":
        least, most = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    else:
        least, most = (False, True) if x.dtype == bool else (-np.inf, np.inf)
    values = {"LogSum": least, "LogSumExp": least, "Max": least, "Min": most, "Prod": 1}
    return np.full(shape, values.get(node.op_type.removeprefix("Reduce"), 0), x.dtype)


class Interpreter:
    """Gives each node to ONNX Runtime alone, so that every value can be seen, or disturbed.

    Each value is thus rounded to its type, while a whole model's FP16 values often stay in FP32.
    """

    def __init__(self, opset):
        self.opset = opset

    def values(self, graph, feed):
        """Every value of the graph, by name."""
        scope = {each.name: numpy_helper.to_array(each) for each in graph.initializer} | feed
        for node in graph.node:
            scope.update(zip(node.output, self.run(node, scope), strict=True))
        return scope

    def outputs(self, graph, feed):
        values = self.values(graph, feed)
        return [values[each.name] for each in graph.output]

    def call(self, graph, scope, arguments=()):
        parameters = dict(zip([each.name for each in graph.input], arguments, strict=True))
        scope = self.values(graph, scope | parameters)
        return [scope[each.name] for each in graph.output]

    def run(self, node, scope):
        arguments = [scope[name] if name else None for name in node.input]
        control = {"If": self._if, "Loop": self._loop, "Scan": self._scan}.get(node.op_type)
        if control:
            return control(scope, *arguments, **attributes_of(node))
        return self.compute(node, arguments)

    def compute(self, node, arguments):
        demand_specified(node, arguments)
        attributes = tuple(each.SerializeToString() for each in node.attribute)
        types = tuple(_type_of(node, each) for each in arguments)
        session = _node_session(
            self.opset, node.domain, node.op_type, attributes, types, len(node.output)
        )
        results = session.run({f"x{i}": x for i, x in enumerate(arguments) if x is not None})
        if node.op_type.startswith("Reduce") and not arguments[0].size:
            results = [_reduction_of_nothing(node, *arguments)]
        demand_specified_results(node, results)
        return results

    def _if(self, scope, condition, then_branch, else_branch):
        return self.call(then_branch if condition.item() else else_branch, scope)

    def _loop(self, scope, trips, going, *carried, body):
        going, rows = np.array(True) if going is None else going, []
        while len(rows) < trips.item() and going.item():
            going, *results = self.call(body, scope, [np.array(len(rows)), going, *carried])
            rows.append(results[len(carried) :])
            carried = results[: len(carried)]
        return [*carried, *_stacked(rows, len(body.output) - 1 - len(carried))]

    def _scan(self, scope, state, scanned, *, body, scan_input_axes, scan_input_directions, **_):
        rows = []
        for item in np.moveaxis(scanned, scan_input_axes[0], 0)[
            :: 1 - 2 * scan_input_directions[0]
        ]:
            state, *row = self.call(body, scope, [state, np.array(item, order="C")])
            rows.append(row)
        return [state, *_stacked(rows, len(body.output) - 1)]


def _stacked(rows, count):
    columns = [[row[i] for row in rows] for i in range(count)]
    if any(len({item.shape for item in column}) != 1 for column in columns):
        raise UnspecifiedError("a scan output needs one turn or more, all of one shape")
    return map(np.stack, columns)
