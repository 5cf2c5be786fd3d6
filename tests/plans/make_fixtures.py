"""Writes the frozen plans and caches, with ONNX Runtime's outputs for the same models.

    PYTHONPATH=python:tests python tests/plans/make_fixtures.py FOLDER

Files that a release has shipped are never written again: a new format gets a new folder.
"""

import sys
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

import tensorkiln as kiln
from graphs import Graph, onnxruntime_outputs, random

UNARY = "Neg Abs Sign Floor Ceil Round Exp Sin Cos Tan Atan Sinh Cosh Tanh Asinh Erf Relu Sigmoid"


def ints(*values):
    return np.array(values, np.int64)


def body(name, inputs, make_outputs):
    """A subgraph, whose names differ from all others by `name`."""
    g = Graph()
    g.node = lambda operator, *x, **attributes: Graph.node(
        g, operator, *x, name=f"{name}{len(g.nodes)}", **attributes
    )
    outputs = make_outputs(g, *(g.input(f"{name}_input{i}", *x) for i, x in enumerate(inputs)))
    return helper.make_graph(
        g.nodes, name, g.inputs, list(map(helper.make_empty_tensor_value_info, outputs))
    )


def pointwise(g, x):
    unit, whole = g.Tanh(x), g.Cast(g.Mul(x, 9.0), to=TensorProto.INT32)
    bits = g.Cast(g.Abs(whole), to=TensorProto.UINT32)
    above_one, negative, small = g.Add(g.Abs(x), 1.5), g.Less(x, 0.0), g.LessOrEqual(g.Abs(x), 0.5)
    for name in UNARY.split():
        yield name, g.node(name, x)
    for name in ("Sqrt", "Log", "Acosh", "Softplus"):
        yield name, g.node(name, above_one)
    for name in ("Asin", "Acos", "Atanh"):
        yield name, g.node(name, g.Mul(unit, 0.5))
    for name in ("Sub", "Div", "Min", "Max", "Pow"):
        yield name, g.node(name, above_one, x)
    for name in ("And", "Or", "Xor"):
        yield name, g.node(name, negative, small)
    for way in ("LEFT", "RIGHT"):
        yield way, g.BitShift(bits, np.uint32(2), direction=way)
    yield "silu", g.Mul(unit, g.Sigmoid(unit))
    yield "gelu", g.Gelu(x)
    yield "gelu_tanh", g.Gelu(x, approximate="tanh")
    yield "nan", g.IsNaN(g.Sqrt(x))
    yield "inf", g.IsInf(g.Div(x, g.Relu(x)))
    yield "mod", g.Mod(whole, np.int32(4))
    yield "rem", g.Mod(x, 0.75, fmod=1)
    yield "select", g.Where(g.Not(g.Equal(whole, np.int32(0))), x, 7.0)
    rounding = np.float32(0.125), np.uint8(100)
    yield "rounded", g.DequantizeLinear(g.QuantizeLinear(x, *rounding), *rounding)


def rows(g, x):
    """Of x[n, 6]."""
    count = g.Gather(g.Shape(x), np.int64(0))
    yield "range", g.Range(np.int64(0), g.Mul(count, count), np.int64(2))
    yield "shape", g.Shape(x)
    yield (
        "moved",
        g.Concat(g.Transpose(g.Slice(x, [-1], [0], [1], [-2])), g.Reshape(x, [6, -1]), axis=0),
    )
    yield "padded", g.Pad(g.Slice(x, [1], [4], [0]), ints(1, 0, 0, 2), 0.5)
    yield "repeated", g.Expand(x, ints(2, 1, 1))
    yield "gathered", g.Gather(x, ints(5, -2, 0), axis=1)
    for how in ("none", "add"):
        yield f"scatter_{how}", g.ScatterND(x, ints(0)[None], random(1, 6), reduction=how)
    for name in ("ReduceSum", "ReduceMean", "ReduceProd", "ReduceMin", "ReduceMax", "CumSum"):
        yield name, g.node(name, x, np.int64(1) if name == "CumSum" else ints(1))
    yield "last_least", g.ArgMin(g.Round(x), axis=1, select_last_index=1)
    yield "top", g.TopK(x, ints(3), outputs=2)[1]
    yield "softmax", g.Softmax(x, axis=0)
    yield "log_softmax", g.LogSoftmax(x)
    yield "norm", g.LayerNormalization(x, random(6), epsilon=0.1)
    yield "rms_norm", g.RMSNormalization(x, random(6), epsilon=0.1)
    yield "product", g.MatMul(x, random(6, 5))
    steps, heads = g.Unsqueeze(x, ints(1)), g.Reshape(x, ints(1, 2, -1, 3))
    yield "attention", g.Attention(heads, g.Sin(heads), g.Cos(heads), is_causal=1, scale=0.7)
    for name, gates in {"RNN": 1, "GRU": 3, "LSTM": 4}.items():
        weights = (random(1, 2 * gates, 6), random(1, 2 * gates, 2), random(1, 4 * gates))
        yield name, g.node(name, steps, *weights, hidden_size=2)
    corners = g.Slice(g.Unsqueeze(g.CumSum(g.Abs(x), np.int64(1)), ints(0)), [0], [4], [2])
    scores = g.Reshape(g.Gather(x, ints(5), axis=1), ints(1, 1, -1))
    yield "kept", g.NonMaxSuppression(corners, scores, ints(4), [0.1])


def windows(g, image):
    y = g.Conv(
        image, random(4, 1, 3, 2), group=2, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 2, 1]
    )
    yield "conv", y
    yield "max_pool", g.MaxPool(image, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1)
    yield "mean_pool", g.AveragePool(image, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1)


def control(g, x):
    """A branch, a loop and sizes that the data decides."""
    total = g.ReduceSum(x, keepdims=0)
    yield (
        "branch",
        g.If(
            g.Greater(total, 0.0),
            then_branch=body("then", [], lambda b: [b.Concat(x, x, axis=0)]),
            else_branch=body("else", [], lambda b: [b.Neg(x)]),
        ),
    )
    turn = body(
        "turn",
        [([], np.int64), ([], bool), ([], np.float32)],
        lambda b, _, going, value: [b.Identity(going), b.Cos(value), b.Identity(value)],
    )
    turns = g.Add(g.Gather(g.Shape(x), np.int64(0)), np.int64(2))
    yield "turns", g.Loop(turns, np.array(True), total, body=turn, outputs=2)[1]
    yield "found", g.NonZero(g.Greater(x, 0.25))


def primitives():
    """Every primitive but the plugin, and every function."""
    g = Graph(opset=23)
    x, image = g.input("x", ["n", 6]), g.input("image", [1, 2, "height", 7])
    skip = g.Add(image, g.input("skip", [1, 2, "other", 7]))
    model = g.model(**dict([*pointwise(g, x), *rows(g, x), *windows(g, skip), *control(g, x)]))
    helper.set_model_props(model, {"made by": "make_fixtures.py"})
    cases = [
        {
            "x": sign * (random(n, 6) + 0.5),
            "image": random(1, 2, height, 7),
            "skip": random(1, 2, height, 7, seed=1),
        }
        for n, height, sign in [(3, 5, 1), (5, 8, -1)]
    ]
    return model, cases


def classifier():
    """Layers for tensor cores, then every kind of step on the host."""
    g = Graph()
    image = g.input("image", ["n", 64, 8, 8])
    y = g.Relu(g.Conv(image, random(64, 64, 3, 1) / 14, random(64), pads=[1, 0, 1, 0]))
    logits = g.MatMul(g.Flatten(g.GlobalAveragePool(y)), random(64, 16) / 8)
    model = g.model(logits=logits, **dict(control(g, g.input("x", ["n", 6]))))
    cases = [
        {"image": np.round(random(n, 64, 8, 8) * 4) / 4, "x": sign * (random(n, 6) + 0.5)}
        for n, sign in [(1, 1), (3, -1)]
    ]
    return model, cases


def classifier_options(folder):
    return {
        "device": "cpu",
        "precision": "int8",
        "layer_precision": "Conv*=int8",
        "calibration_cache": folder / "calibration.cache",
        "shapes": {"image": [(n, 64, 8, 8) for n in (1, 2, 4)], "x": [(n, 6) for n in (1, 2, 4)]},
    }


def product(seed, rows=64):
    g = Graph()
    return g.model(y=g.MatMul(g.input("x", [rows, 32]), random(32, 32, seed=seed)))


def record(path, model, cases):
    arrays = {}
    for i, inputs in enumerate(cases):
        arrays |= {f"{i}.input.{name}": x for name, x in inputs.items()}
        arrays |= {f"{i}.output.{k}": y for k, y in onnxruntime_outputs(model, inputs).items()}
    np.savez_compressed(path, **arrays)


def main(folder):
    folder.mkdir()
    model, cases = primitives()
    kiln.build(model, device="cpu", optimization_level=0).save(folder / "primitives.plan")
    record(folder / "primitives.npz", model, cases)
    model, cases = classifier()
    options = {"calibration": cases, "timing_cache": folder / "timings.cache", "target": "sm_90"}
    kiln.build(model, **classifier_options(folder), **options).save(folder / "classifier.plan")
    record(folder / "classifier.npz", model, cases)
    kiln.build(product(0), device="cpu", target="sm_80").save(folder / "product.plan")
    options = {
        "target": "sm_90",
        "precision": "fp16",
        "shapes": {"x": ((1, 32), (64, 32), (65536, 32))},
    }
    kiln.build(product(0, "rows"), device="cpu", **options).save(folder / "variants.plan")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
