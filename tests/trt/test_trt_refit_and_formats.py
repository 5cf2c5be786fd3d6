"""Refitting by name, and inputs and outputs that are not row-major."""

import numpy as np
import onnx.parser
import pytest
from trt_programs import Buffer, finish, infer, start

import tensorkiln.trt as trt
from graphs import Graph, random, relative_error

X = random(2, 32, 4, 4)
FIRST, SECOND, BIAS = random(8, 32), random(8, 32, seed=1), random(8)


def mixed(kernel, bias=BIAS):
    return np.einsum("nchw,kc->nkhw", X, kernel) + bias[:, None, None]


@pytest.mark.parametrize(("flag", "error"), [("REFIT", 1e-6), ("INT8", 0.05)])
def test_refitting_by_name_and_by_role(flag, error):
    builder, network, config = start()
    x = network.add_input("x", trt.float32, X.shape)
    layer = network.add_convolution_nd(x, 8, (1, 1), FIRST, BIAS)
    layer.name, x.dynamic_range = "mix", (-4, 4)
    assert network.set_weights_name(FIRST, "kernel")
    network.mark_output(layer.get_output(0))
    config.set_flag(trt.BuilderFlag.REFIT)
    config.set_flag(trt.BuilderFlag[flag])
    engine = finish(builder, network, config)
    context, refitter = engine.create_execution_context(), trt.Refitter(engine, builder.logger)
    assert engine.refittable and "kernel" in refitter.get_all_weights()
    assert refitter.get_all() == (["mix"] * 2, [trt.WeightsRole.KERNEL, trt.WeightsRole.BIAS])
    assert relative_error(*infer(context, X), mixed(FIRST)) < error

    assert not refitter.set_named_weights("kernel", BIAS)
    assert "256 values of float32" in builder.logger.errors.pop()
    assert refitter.set_named_weights("kernel", SECOND) and refitter.refit_cuda_engine()
    assert relative_error(*infer(context, X), mixed(SECOND)) < error

    engine = trt.Runtime(builder.logger).deserialize_cuda_engine(engine.serialize())
    refitter, bias = trt.Refitter(engine, builder.logger), Buffer.of(engine, -BIAS)
    name = next(name for name in refitter.get_all_weights() if name != "kernel")
    weights = trt.Weights(trt.float32, int(bias), 8)
    assert refitter.set_named_weights(name, weights, trt.TensorLocation.DEVICE)
    assert refitter.refit_cuda_engine(), builder.logger.errors
    assert (
        relative_error(*infer(engine.create_execution_context(), X), mixed(SECOND, -BIAS)) < error
    )


def scaled(factor):
    """Its weights are an initializer, a Constant in a function, and one in a subgraph."""
    return onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 18, "own": 1]>
        g (float[1] x) => (float[1] y) <float[1] w = {{{factor}}}, bool yes = {{1}}> {{
            product = own.Times <k = {factor}.0> (x, w)
            y = If (yes) <
                then_branch = a () => (float[1] r) <float[1] v = {{{factor}}}> {{
                    r = Mul(product, v) }},
                else_branch = b () => (float[1] r) {{ r = Neg(product) }}>
        }}
        <domain: "own", opset_import: ["": 18]>
        Times <k> (a, b) => (c) {{
            n = Constant <value_float: float = @k> () t = Mul(a, b) c = Mul(t, n) }}"""
    )


def test_refitting_from_a_model():
    builder, network, config = start(scaled(2))
    with pytest.raises(Exception, match="REFIT"):
        trt.Refitter(finish(builder, network, config), builder.logger)
    config.set_flag(trt.BuilderFlag.REFIT)
    engine = finish(builder, network, config)
    refitter = trt.Refitter(engine, builder.logger)
    assert refitter.refit_cuda_engine()
    assert infer(engine.create_execution_context(), np.float32([1])) == [8]
    parser, g = trt.OnnxParserRefitter(refitter, builder.logger), Graph()
    assert not parser.refit_from_bytes(g.model(y=g.Neg(g.input("x", [1]))).SerializeToString())
    assert parser.refit_from_bytes(scaled(3).SerializeToString()) and refitter.refit_cuda_engine()
    assert infer(engine.create_execution_context(), np.float32([1])) == [27]


def stored(x, name, padding):
    """By TensorRT's formula for the format."""
    width, axis = int("".join(filter(str.isdigit, name)) or 1), x.ndim - 3 - ("D" in name)
    pads = [(0, -x.shape[axis] % width * (i == axis)) for i in range(x.ndim)]
    x = np.pad(x, pads, constant_values=padding)
    if name[0] != "C":
        return np.moveaxis(x, axis, -1)
    return np.moveaxis(x.reshape(*x.shape[:axis], -1, width, *x.shape[axis + 1 :]), axis + 1, -1)


@pytest.mark.parametrize(
    "name", [x.name for x in trt.TensorFormat if x.name[:3] not in ("LIN", "DLA")]
)
def test_formats(name):
    builder, network, config = start()
    x, form = random(2, 5, 3, 2, 4)[:, :, slice(None) if "D" in name else 0], trt.TensorFormat[name]
    tensor = network.add_input("x", trt.float32, (-1, *x.shape[1:-1], -1))
    y = network.add_unary(tensor, trt.UnaryOperation.EXP).get_output(0)
    y.name, y.allowed_formats, tensor.allowed_formats = "y", 1 << int(form), 1 << int(form)
    network.mark_output(y)
    profile = builder.create_optimization_profile()
    profile.set_shape("x", (1, *x.shape[1:-1], 1), x.shape, x.shape)
    config.add_optimization_profile(profile)
    engine = finish(builder, network, config)
    assert engine.get_tensor_format("y") is form
    assert engine.get_tensor_shape("y") == tensor.shape
    assert engine.get_tensor_profile_shape("x", 0)[2] == x.shape

    context, wanted = engine.create_execution_context(), stored(np.exp(x), name, 0)
    assert context.set_input_shape("x", x.shape) and context.get_tensor_shape("y") == x.shape
    result = Buffer(engine, context.get_max_output_size("y"))
    assert context.execute_v2([Buffer.of(engine, stored(x, name, np.nan)), result])
    y = result.read(wanted.shape, trt.float32)
    np.testing.assert_allclose(y, wanted, 1e-5)
    last = np.subtract(x.shape, 1)
    width = engine.get_tensor_components_per_element("y")
    last[1], within = divmod(last[1], width)
    place = last @ context.get_tensor_strides("y") * width + within
    assert y.flat[place] == pytest.approx(np.exp(x.flat[-1]), 1e-5)
