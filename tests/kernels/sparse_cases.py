"""Models whose weights have the 2:4 pattern, which between them reach every path of its kernel."""

from cuda_cases import SAME, case, conv, convolve, dense, layer_norm
from onnx import numpy_helper

from graphs import Graph, random, two_of_four


def pruned(model, inputs):
    """Some groups keep one weight or none, as in a model that was pruned further."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        axis = {"MatMul": 0, "Conv": 1}.get(node.op_type)
        tensor = None if axis is None else constants.get(node.input[1])
        if tensor and tensor.dims[axis] % 4 == 0:
            weights = two_of_four(numpy_helper.to_array(tensor), axis)
            weights = weights * (random(*weights.shape, seed=99) > -1)
            tensor.CopyFrom(numpy_helper.from_array(weights, tensor.name))
    return model, inputs


def layers(rows, *widths):
    """The last one stores FP32."""
    g = Graph(20)
    x = g.input("x", [*rows, widths[0]])
    for i in range(len(widths) - 1):
        x = dense(g, g.Relu(x), widths[i], widths[i + 1], 2 * i)
    return case(g, y=x)


def encoder(rows, width, hidden, mean=0.0):
    """Norms after residual sums, as in BERT. The rows that they read have about that mean."""
    g = Graph(20)
    x = layer_norm(g, g.Add(dense(g, g.input("x", [*rows, 40]), 40, width), mean), width, 2)
    y = dense(g, g.Gelu(dense(g, x, width, hidden, 4)), hidden, width, 6)
    y = dense(g, layer_norm(g, g.Add(y, x), width, 8), width, 72, 10)
    return case(g, y=dense(g, g.Relu(y), 72, 8, 12))


def gated(rows, width, hidden):
    g = Graph(23)
    x = g.RMSNormalization(dense(g, g.input("x", [*rows, 40]), 40, width), 1 + random(width) / 4)
    gate = g.Gelu(dense(g, x, width, hidden, 2))
    return case(g, y=dense(g, g.Mul(dense(g, x, width, hidden, 4), gate), hidden, 24, 6))


def joined_streams(images, tokens):
    """A layer that is scaled for each image, and stored with gaps between the images."""
    g = Graph(20)
    gate = dense(g, g.input("time", [images, 1, 12]), 12, 64)
    x = g.Mul(dense(g, g.input("x", [images, tokens, 32]), 32, 64, 2), gate)
    both = g.Concat(x, g.Relu(g.input("text", [images, 35, 64])), axis=1)
    return case(g, y=g.Softmax(both, axis=1))


def residual_blocks(shape):
    """In 8 bits, the middle layers read and store bytes, and so does a residual."""
    g, channels = Graph(), shape[1]
    x = g.Relu(convolve(g, g.input("x", shape), channels, channels, 1))
    y = g.Relu(convolve(g, x, channels, 208, 3, 2))
    y = g.Relu(g.Add(convolve(g, y, 208, channels, 1, 4), x))
    return case(g, y=convolve(g, y, channels, 32, 1, 6))


BUILDERS = {
    "sparse_layers": lambda: layers([3, 70], 16, 208, 136, 24),
    "sparse_few_rows": lambda: layers([21], 144, 80, 37),
    "sparse_encoder": lambda: encoder([2, 100], 160, 272, mean=1.0),
    "sparse_gated": lambda: gated([130], 96, 136),
    "sparse_streams": lambda: joined_streams(9, 128),
    "sparse_pointwise": lambda: conv([2, 80, 9, 11], 80, [1, 1], residual=True),
    "sparse_window": lambda: conv([2, 48, 13, 12], 72, [3, 3], "SiLU", strides=[2, 1], **SAME),
    "sparse_blocks": lambda: residual_blocks([2, 80, 9, 10]),
    "sparse_many_tiles": lambda: encoder([71, 127], 160, 272),
    "sparse_volume": lambda: conv([1, 16, 5, 6, 7], 24, [2, 3, 2], pads=[1, 0, 1, 0, 1, 0]),
}
SPARSE = {name: lambda build=build: pruned(*build()) for name, build in BUILDERS.items()}
