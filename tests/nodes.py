"""Runs one vendor's node, and samples an image as their kernels do."""

import numpy as np

import tensorkiln as kiln
from graphs import Graph, onnxruntime_outputs


def one_node(operator, inputs, outputs=1, opset=19, open_axes=(), **attributes):
    """Input i's first size is open if i is in `open_axes`. None stands for an absent input."""
    g = Graph(opset)
    domain, _, name = operator.rpartition(".")
    names = [
        None
        if x is None
        else g.input(f"x{i}", [f"n{i}", *x.shape[1:]] if i in open_axes else x.shape, x.dtype)
        for i, x in enumerate(inputs)
    ]
    results = g.node(name, *names, outputs=outputs, domain=domain, **attributes)
    results = results if outputs > 1 else [results]
    feeds = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    return g.model(**{f"y{i}": y for i, y in enumerate(results)}), feeds


def run(device, operator, *inputs, **settings):
    model, feeds = one_node(operator, inputs, **settings)
    results = list(kiln.build(model, device=device, optimization_level=0).run(feeds).values())
    return results if len(results) > 1 else results[0]


def in_onnxruntime(operator, *inputs, **settings):
    results = list(onnxruntime_outputs(*one_node(operator, inputs, **settings)).values())
    return results if len(results) > 1 else results[0]


def assert_close(actual, expected, tolerance=1e-4):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, tolerance, tolerance)


def uniform(low, high, *shape):
    return np.random.default_rng(shape).uniform(low, high, shape).astype(np.float32)


def sample(image, y, x, border="once"):
    """Of image[C,H,W]. Outside it are "zeros", or its edge "repeats", or does so only "once"."""
    _, height, width = image.shape
    if border == "once" and not (-1 <= y <= height and -1 <= x <= width):
        return np.zeros(len(image))
    if border != "zeros":
        y, x = np.clip(y, 0, height - 1), np.clip(x, 0, width - 1)
    rows, columns = (
        (1 - abs(y - np.arange(height))).clip(0),
        (1 - abs(x - np.arange(width))).clip(0),
    )
    return np.einsum("chw,h,w->c", image, rows, columns)
