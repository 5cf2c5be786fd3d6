"""Models with very large weights or very many nodes, for tests and for bench/large.py."""

import json
import subprocess
import sys

import numpy as np
import onnx
from onnx import TensorProto, helper

# A child's peak starts from its parent's size, so the command gets a small parent.
LAUNCHER = """
import json, resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(json.dumps([usage.ru_maxrss * 1024, usage.ru_utime + usage.ru_stime]))
"""


def measure_command(command, folder):
    """Its peak resident bytes, mapped files included, and its CPU seconds."""
    result = subprocess.run(
        [sys.executable, "-S", "-c", LAUNCHER, *command], cwd=folder, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


class Nodes:
    """Like graphs.Graph, but with no shape inference, which is slow at these sizes."""

    def __init__(self):
        self.nodes, self.weights = [], []

    def add(self, operator, *inputs, **attributes):
        name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def weight(self, array):
        self.weights.append(onnx.numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def external_weight(self, array, file):
        tensor = TensorProto(name=f"w{len(self.weights)}", dims=array.shape)
        tensor.data_type, tensor.data_location = TensorProto.FLOAT, TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="heavy.data")
        tensor.external_data.add(key="offset", value=str(file.tell()))
        array.tofile(file)
        self.weights.append(tensor)
        return tensor.name

    def model(self, shape, result):
        nodes = [*self.nodes, helper.make_node("Identity", [result], ["y"])]
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
        y = helper.make_empty_tensor_value_info("y")
        graph = helper.make_graph(nodes, "large", [x], [y], self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


def save_heavy_model(folder, least_bytes, width):
    """Writes heavy.onnx, heavy.data and x.npy. Returns the weights' size and the right output.

    It has the forms that make a builder rewrite weights: products that share an input, a
    transposed weight, and a scale and a normalisation to fold.
    """
    random = np.random.default_rng(0)
    pool = random.standard_normal(width * width + 10_000, np.float32) / np.float32(width**0.5)
    g, name, x = Nodes(), "x", random.standard_normal((4, width), np.float32)
    np.save(folder / "x.npy", x)
    with open(folder / "heavy.data", "wb") as file:
        while file.tell() < least_bytes:
            start = len(g.weights)
            arrays = [pool[start + i :][: width * width].reshape(width, width) for i in range(5)]
            q, k, v, up, down = (g.external_weight(array, file) for array in arrays)
            gate = g.add("Tanh", g.add("MatMul", name, q))
            mixed = g.add("Mul", gate, g.add("Sigmoid", g.add("MatMul", name, k)))
            mixed = g.add("Add", mixed, g.add("MatMul", name, v))
            hidden = g.add("Tanh", g.add("Gemm", mixed, up, transB=1))
            scale = random.uniform(0.1, 0.2, width).astype(np.float32)
            branch = g.add("Mul", g.add("MatMul", hidden, down), g.weight(scale))
            name = g.add("Add", name, branch)
            q, k, v, up, down = arrays
            x = x + np.tanh((np.tanh(x @ q) / (1 + np.exp(-x @ k)) + x @ v) @ up.T) @ down * scale
        size = file.tell()
    onnx.save(g.model([4, width], name), folder / "heavy.onnx")
    return size, x


def save_transposed_products(folder, least_bytes, width):
    """Likewise, with every weight rewritten by the builder."""
    random = np.random.default_rng(0)
    g, name, x = Nodes(), "x", random.standard_normal((4, width), np.float32)
    np.save(folder / "x.npy", x)
    w = random.standard_normal((width, width), np.float32) / np.float32(width**0.5)
    with open(folder / "heavy.data", "wb") as file:
        while file.tell() < least_bytes:
            w = np.roll(w, 1)
            name = g.add("Tanh", g.add("Gemm", name, g.external_weight(w, file), transB=1))
            x = np.tanh(x @ w.T)
        size = file.tell()
    onnx.save(g.model([4, width], name), folder / "heavy.onnx")
    return size, x


def save_one_product(folder, least_bytes, width):
    """Likewise, with all the weights in one tensor."""
    random = np.random.default_rng(0)
    g, x = Nodes(), random.standard_normal((4, width), np.float32)
    np.save(folder / "x.npy", x)
    w = random.random((width, least_bytes // (4 * width) + 1), np.float32)
    w /= np.float32(width**0.5)
    with open(folder / "heavy.data", "wb") as file:
        y = g.add("MatMul", "x", g.external_weight(w, file))
    onnx.save(g.model([4, width], y), folder / "heavy.onnx")
    return w.nbytes, x @ w


WEIGHT_FORMS = {
    "mixed": save_heavy_model,
    "transposed": save_transposed_products,
    "one_tensor": save_one_product,
}


def small_weight(g, *shape):
    return g.weight(np.random.default_rng(len(g.weights)).standard_normal(shape, np.float32))


def pointwise_chain(count):
    g, x = Nodes(), "x"
    while len(g.nodes) < count:
        x = g.add("Tanh", g.add("Add", g.add("Mul", x, small_weight(g, 16)), "x"))
    return g.model(["n", 16], x)


def residual_convolutions(count):
    g, x = Nodes(), "x"
    while len(g.nodes) < count:
        y = g.add("Conv", x, small_weight(g, 4, 4, 3, 3), small_weight(g, 4), pads=[1] * 4)
        x = g.add("Relu", g.add("Add", x, y))
    return g.model([1, 4, 8, 8], x)


def transformer_blocks(count):
    g, x = Nodes(), "x"
    rest, ones = g.weight(np.array([2, 8])), g.weight(np.ones(16, np.float32))
    while len(g.nodes) < count:
        normal, shape = g.add("LayerNormalization", x, ones), g.add("Shape", x)
        heads = g.add("Concat", g.add("Shape", x, end=2), rest, axis=0)
        q, k, v = (
            g.add(
                "Transpose",
                g.add("Reshape", g.add("MatMul", normal, small_weight(g, 16, 16)), heads),
                perm=order,
            )
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        y = g.add("MatMul", g.add("Softmax", g.add("MatMul", q, k)), v)
        x = g.add("Add", x, g.add("Reshape", g.add("Transpose", y, perm=[0, 2, 1, 3]), shape))
    return g.model(["batch", "length", 16], x)


def parallel_branches(count):
    g, branches = Nodes(), []
    while len(g.nodes) < count:
        branches.append(g.add("Softmax", g.add("MatMul", "x", small_weight(g, 16, 4))))
    return g.model([2, 16], g.add("Concat", *branches, axis=1))


GRAPH_FORMS = {
    form.__name__: form
    for form in (pointwise_chain, residual_convolutions, transformer_blocks, parallel_branches)
}
