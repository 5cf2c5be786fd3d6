"""What a program written for TensorRT does, with memory on whichever device the engine is."""

import numpy as np

import tensorkiln.trt as trt
from tensorkiln._library import Allocation, library


class Log(trt.ILogger):
    def __init__(self):
        trt.ILogger.__init__(self)
        self.errors = []

    def log(self, severity, msg):
        if severity <= trt.ILogger.Severity.ERROR:
            self.errors.append(msg)


class Buffer:
    def __init__(self, engine, size):
        self.engine, self.memory = engine._handle, Allocation(engine._handle, max(size, 1))

    def __int__(self):
        return self.memory.address

    @classmethod
    def of(cls, engine, array):
        buffer, array = cls(engine, array.nbytes), np.asarray(array, order="C")
        library.kiln_engine_copy(buffer.engine, int(buffer), array.ctypes.data, array.nbytes, None)
        return buffer

    def read(self, shape, dtype):
        array = np.empty(shape, trt.nptype(dtype))
        library.kiln_engine_copy(self.engine, array.ctypes.data, int(self), array.nbytes, None)
        return array


def start(model=None, api=trt):
    builder = api.Builder(Log())
    network = builder.create_network(1 << int(api.NetworkDefinitionCreationFlag.EXPLICIT_BATCH))
    config = builder.create_builder_config()
    config.clear_flag(api.BuilderFlag.TF32)
    if model:
        assert api.OnnxParser(network, builder.logger).parse(model.SerializeToString())
    return builder, network, config


def finish(builder, network, config):
    plan = builder.build_serialized_network(network, config)
    assert plan, builder.logger.errors
    return trt.Runtime(builder.logger).deserialize_cuda_engine(plan)


def infer(context, *inputs):
    engine, buffers = context.engine, []
    for name, array in zip(engine, inputs, strict=False):
        assert context.set_input_shape(name, array.shape), engine.logger.errors
        buffers.append(Buffer.of(engine, array))
    outputs = [
        (context.get_tensor_shape(name), engine.get_tensor_dtype(name))
        for name in list(engine)[len(inputs) :]
    ]
    results = [Buffer(engine, trt.volume(shape) * dtype.itemsize) for shape, dtype in outputs]
    assert context.execute_v2(buffers + results), engine.logger.errors
    return [buffer.read(*output) for buffer, output in zip(results, outputs, strict=True)]
