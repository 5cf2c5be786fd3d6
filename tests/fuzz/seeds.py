"""Each fuzzer's starting inputs, made from the models of our own tests."""

import contextlib
import copy
import functools
import io
import re
import runpy
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tensorkiln as kiln
import tensorkiln.trt.v8 as trt
from formats.test_caffe import CASES as CAFFE_CASES
from formats.test_caffe import INPUTS as CAFFE_INPUTS
from formats.test_uff import CASES as UFF_CASES
from formats.test_uff import model as uff_model
from formats.wire import caffemodel, field
from graphs import Graph, random
from plans.false_ranges import SOURCES, false_plans, true_plan

LARGEST = 16384
OPERATOR_TESTS = [
    *(
        f"onnx/test_onnx_{x}.py"
        for x in ("operators", "language_models", "sequences", "known_faults", "random")
    ),
    "plugins/test_stock_nms.py",
]
TESTS = Path(__file__).parent.parent
DIGITS = TESTS.parent / "examples/digits/digits.onnx"
# By path, since a package named "kernels" is often installed.
KERNEL_CASES = runpy.run_path(str(TESTS / "kernels/cases.py"))["CASES"]

# What the reader meets besides operators: functions, subgraphs, typed fields and open sizes.
STRUCTURES = """
<ir_version: 10, opset_import: ["": 18, "own": 1], metadata_props: ["key": "value"]>
main (float[n, 3] x, bool c) => (float[n, 3] y, int64[2, k] where, float[m, n, 3] turns)
    <float[3] w = {1, 2, 3}, int64 three = {3}, double d = {2}, uint64 u = {7}, int8 s = {-1}> {
    a = own.Leak<slope = 0.5>(x)
    b = If(c) <then_branch = t () => (float[n, 3] p) { p = Add(a, w) },
               else_branch = e () => (float[n, 3] q) { q = Neg(a) }>
    y, turns = Loop(three, c, b) <body = turn (int64 i, bool go, float[n, 3] v)
        => (bool on, float[n, 3] next, float[n, 3] kept) {
        on = Identity(go)
        next = Mul(v, w)
        kept = Softmax(v)
    }>
    where = NonZero(y)
}
<domain: "own", opset_import: ["": 18]>
Leak<slope: float = 0.25>(x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }
"""


def stored_forms():
    """Sparse, external and 4-bit weights."""
    values, indices = (numpy_helper.from_array(x) for x in (np.float32([7]), np.int64([[0, 1]])))
    g = Graph(21)
    yield g.model(y=g.Constant(sparse_value=helper.make_sparse_tensor(values, indices, [2, 3])))
    g = Graph(21)
    g.constants.append(helper.make_tensor("w", onnx.TensorProto.INT4, [3], [1, -2, 3]))
    model = g.model(y=g.DequantizeLinear("w", 0.5))
    yield model
    model.graph.initializer[0].data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": "fuzz_onnx", "offset": "8", "length": "2"}.items():
        model.graph.initializer[0].external_data.add(key=key, value=value)
    yield model


def own_models():
    yield onnx.parser.parse_model(STRUCTURES).SerializeToString()
    yield from (model.SerializeToString() for model in stored_forms())
    for make in KERNEL_CASES.values():
        g = Graph()

        def x(name, *sizes, dtype=np.float32, g=g):
            return g.input(name, [f"n{-n}" if n < 0 else n for n in sizes], dtype)

        yield bare(g.model(**{f"y{i}": y for i, y in enumerate(make(g, x))}))


def bare(model):
    """Without what Kiln ignores, where changes would be wasted."""
    for output in model.graph.output:
        output.ClearField("type")
    for name in ("name", "value_info"):
        model.graph.ClearField(name)
    model.ClearField("producer_name")
    return model.SerializeToString()


def suite_models():
    """ONNX's node tests: as they are, with only the first input, with that open, and with none."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    for case in cases:
        if "expanded" in case.name:
            continue
        model, values = copy.deepcopy(case.model), case.data_sets[0][0]
        graph = model.graph
        yield bare(model)
        if not values or not all(isinstance(x, np.ndarray | np.generic) for x in values):
            continue
        constants = [
            numpy_helper.from_array(np.asarray(value), declared.name)
            for declared, value in zip(graph.input, values, strict=True)
        ]
        graph.initializer.extend(constants[1:])
        del graph.input[1:]
        yield bare(model)
        for axis, size in enumerate(graph.input[0].type.tensor_type.shape.dim):
            size.dim_param = f"n{axis}"
        yield bare(model)
        graph.initializer.append(constants[0])
        del graph.input[:]
        yield bare(model)


@functools.cache
def tested_models():
    """Those that the tests of operators build, which reach the ones outside ONNX's standard."""
    with mock.patch.object(kiln, "build", wraps=kiln.build) as build:
        pytest.main(["-qq", "-m", "not gpu", *(str(TESTS / name) for name in OPERATOR_TESTS)])
    models = (call.args[0] for call in build.call_args_list)
    return [bare(model) for model in models if isinstance(model, onnx.ModelProto)]


def plans(models):
    for model in models:
        try:
            yield kiln.build(model, device="cpu", optimization_level=0).to_bytes()
        except kiln.Error:
            continue


def plans_with_networks():
    """Refittable plans, whose networks hold each of TensorRT's layers."""
    with mock.patch.object(sys, "path", [str(TESTS / "trt"), *sys.path]):
        layers = runpy.run_path(str(TESTS / "trt/test_trt_layers.py"))
    for define, _ in layers["CASES"].values():
        builder, network, config = layers["start"](api=trt)
        config.set_flag(trt.BuilderFlag.REFIT)
        x = network.add_input("x", trt.float32, layers["X"].shape)
        layer = define(network, x)
        network.mark_output(layer.get_output(layer.num_outputs - 1))
        yield bytes(builder.build_serialized_network(network, config))


def gpu_plans():
    """Target sections with their launches and steps, where there is a compiler for them."""
    g = Graph()
    x = g.input("x", ["n", 8])
    model = g.model(
        y=g.Add(x, np.arange(8, dtype=np.float32)), z=g.Range(0, g.input("k", [], np.int64), 1)
    )
    with contextlib.suppress(kiln.Error):
        yield kiln.build(model, device="cpu", target="sm_90", optimization_level=0).to_bytes()


def caffe_models():
    """With weights as Caffe stores them now, as it first did, and with none."""

    def old_blob(array):
        sizes = (1, 1, 1, np.size(array))
        shape = b"".join(field(number, size) for number, size in enumerate(sizes, 1))
        return field(50, shape + field(8, np.asarray(array, np.float64).tobytes()))

    for text, blobs, _ in (case.values for case in CAFFE_CASES):
        prototxt = (CAFFE_INPUTS + text).encode()
        yield prototxt + b"\0" + caffemodel({"layer": blobs})
        if blobs:
            layer = field(1, "layer") + b"".join(map(old_blob, blobs))
            yield prototxt + b"\0" + field(2, field(1, layer))
            yield prototxt


def side_files():
    for array in (
        np.arange(6.0).reshape(2, 3).T,
        np.ones(3, ">i4"),
        np.float16(1),
        np.ones(0, bool),
    ):
        file = io.BytesIO()
        np.save(file, array)
        yield file.getvalue()
    for save in (np.savez, np.savez_compressed):
        file = io.BytesIO()
        save(file, a=np.arange(300) // 7, b=np.ones(1, np.float16))
        yield file.getvalue()
    with tempfile.TemporaryDirectory() as folder:
        timings, ranges = Path(folder, "timings"), Path(folder, "ranges")
        options = {"device": "cpu", "threads": 1}
        kiln.build(DIGITS, timing_cache=timings, optimization_level=1, **options)
        yield re.sub(rb"(?m)^\w{16}", b"", timings.read_bytes())
        options |= {"precision": "int8", "calibration": [{"image": random(2, 1, 8, 8)}]}
        kiln.build(DIGITS, calibration_cache=ranges, optimization_level=0, **options)
        yield ranges.read_bytes()
    yield b"TRT-8601-EntropyCalibration2\r\ninput:0: 3c010a14\r\nzero: 0\r\n"


def seeds(reader, thorough):
    if reader == "caffe":
        return list(caffe_models())
    if reader == "uff":
        return [uff_model(make) for make, _ in UFF_CASES.values()]
    if reader == "side_files":
        return list(side_files())
    models = [*own_models(), *([*suite_models(), *tested_models()] if thorough else [])]
    models = [model for model in models if len(model) <= LARGEST]
    if reader in ("onnx", "cuda"):
        return models
    return [
        *plans(models),
        *plans_with_networks(),
        *gpu_plans(),
        *(plan for source in SOURCES for plan in false_plans(true_plan(source))),
        *(path.read_bytes() for path in TESTS.glob("plans/*/*.plan")),
    ]
