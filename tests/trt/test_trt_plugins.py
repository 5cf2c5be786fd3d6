"""Plugins written in Python."""

import numpy as np
import pytest
from trt_programs import Buffer, finish, infer, start

import tensorkiln as kiln
import tensorkiln.trt as trt
from graphs import Graph, random
from tensorkiln._library import library

X = random(3, 4)


class Copier:
    """Works on the host, whichever device the engine is on."""

    engine = None

    @classmethod
    def read(cls, desc, address, stream):
        array = np.empty(desc.dims, trt.nptype(desc.type))
        library.kiln_engine_copy(
            cls.engine._handle, array.ctypes.data, address, array.nbytes, stream
        )
        return array

    @classmethod
    def write(cls, address, array, stream):
        array = np.ascontiguousarray(array)
        library.kiln_engine_copy(
            cls.engine._handle, address, array.ctypes.data, array.nbytes, stream
        )


class Repeat(trt.IPluginV2DynamicExt):
    def __init__(self, times):
        trt.IPluginV2DynamicExt.__init__(self)
        self.plugin_type, self.times = "Repeat", times

    def get_output_datatype(self, index, input_types):
        return input_types[0]

    def get_output_dimensions(self, output_index, inputs, exprs):
        sizes = trt.DimsExprs(inputs[0])
        sizes[0] = exprs.operation(
            trt.DimensionOperation.PROD, sizes[0], exprs.constant(self.times)
        )
        return sizes

    def supports_format_combination(self, pos, in_out, num_inputs):
        return in_out[pos].type == trt.float32

    def serialize(self):
        return bytes([self.times])

    def clone(self):
        return Repeat(self.times)

    def enqueue(self, input_desc, output_desc, inputs, outputs, workspace, stream):
        if self.times == 7:
            raise ValueError("unlucky")
        x = Copier.read(input_desc[0], inputs[0], stream)
        Copier.write(outputs[0], x.repeat(self.times, 0), stream)


class RepeatCreator(trt.IPluginCreator):
    def __init__(self):
        trt.IPluginCreator.__init__(self)
        self.name = "Repeat"
        self.field_names = [trt.PluginField("times", np.array([]), trt.PluginFieldType.INT32)]

    def create_plugin(self, name, fields):
        return Repeat(int(fields[0].data[0]))

    def deserialize_plugin(self, name, data):
        return Repeat(data[0])


class Above(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):
    def __init__(self, threshold):
        self.plugin_name, self.num_outputs, self.threshold = "Above", 2, threshold

    def get_output_data_types(self, input_types):
        return [input_types[0], trt.int32]

    def get_output_shapes(self, inputs, shape_inputs, exprs):
        most = exprs.operation(trt.DimensionOperation.PROD, *shape_inputs[0])
        return [trt.DimsExprs([exprs.declare_size_tensor(1, most, most)]), trt.DimsExprs(0)]

    def supports_format_combination(self, pos, in_out, num_inputs):
        return in_out[pos].desc.format == trt.TensorFormat.LINEAR

    def get_fields_to_serialize(self):
        return [
            trt.PluginField("threshold", np.float32([self.threshold]), trt.PluginFieldType.FLOAT32)
        ]

    def clone(self):
        return Above(self.threshold)

    def attach_to_context(self, context):
        return self.clone()

    def enqueue(self, input_desc, output_desc, inputs, outputs, workspace, stream):
        x = Copier.read(input_desc[0], inputs[0], stream)
        Copier.write(outputs[0], x[x > self.threshold], stream)
        Copier.write(outputs[1], np.int32((x > self.threshold).sum()), stream)


class AboveCreator(trt.IPluginCreatorV3One):
    name = "Above"

    def create_plugin(self, name, fields, phase):
        return Above(fields[0].data[0])


@pytest.fixture
def registered():
    registry, creators = trt.get_plugin_registry(), [RepeatCreator(), AboveCreator()]
    assert all(registry.register_creator(creator, "") for creator in creators)
    assert not registry.register_creator(RepeatCreator(), "")
    yield
    assert all(map(registry.deregister_creator, creators))


def repeating(times):
    builder, network, config = start()
    layer = network.add_plugin_v2([network.add_input("x", trt.float16, X.shape)], Repeat(times))
    assert layer.get_output(0).shape == (3 * times, 4)
    network.mark_output(layer.get_output(0))
    return builder, network, config


def test_a_models_node_finds_its_creator(registered):
    g = Graph()
    model = g.model(y=g.Repeat(g.input("x", X.shape), times=2, domain="own"))
    Copier.engine = finish(*start(model))
    np.testing.assert_array_equal(
        infer(Copier.engine.create_execution_context(), X)[0], X.repeat(2, 0)
    )
    np.testing.assert_array_equal(kiln.build(model).run({"x": X})["y"], X.repeat(2, 0))


def test_an_object_needs_a_creator_only_to_be_loaded():
    builder, network, config = repeating(3)
    Copier.engine = builder.build_engine_with_config(network, config)
    (y,) = infer(Copier.engine.create_execution_context(), np.float16(X))
    np.testing.assert_array_equal(y, np.float16(X).repeat(3, 0))
    assert trt.Runtime(builder.logger).deserialize_cuda_engine(Copier.engine.serialize()) is None
    assert 'the plugin "Repeat"' in builder.logger.errors[0]


def test_an_exception_fails_the_run(registered):
    engine = finish(*repeating(7))
    buffers = [Buffer(engine, 1024), Buffer(engine, 1024)]
    assert not engine.create_execution_context().execute_v2(buffers)
    assert "ValueError: unlucky" in engine.logger.errors[0]


def test_a_size_that_the_data_decides(registered):
    builder, network, config = start()
    x = network.add_input("x", trt.float32, X.shape)
    layer = network.add_plugin_v3([x], [network.add_shape(x).get_output(0)], Above(0.5))
    y = network.add_unary(layer.get_output(0), trt.UnaryOperation.NEG).get_output(0)
    network.mark_output(y)
    engine = Copier.engine = finish(builder, network, config)
    context = engine.create_execution_context()
    assert context.get_max_output_size(y.name) == X.nbytes
    result = Buffer(engine, X.nbytes)
    assert context.execute_v2([Buffer.of(engine, X), result]), engine.logger.errors
    np.testing.assert_array_equal(
        result.read(context.get_tensor_shape(y.name), trt.float32), -X[X > 0.5]
    )
