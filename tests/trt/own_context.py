"""A TensorRT program that makes its own CUDA context, as pycuda.autoinit does: MODEL.onnx"""

import ctypes
import sys
from ctypes import byref, c_size_t, c_void_p

import numpy as np
import tensorrt as trt


def cuda(name, *arguments):
    assert getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments) == 0, name


own, current, stream = c_void_p(), c_void_p(), c_void_p()
cuda("cuInit", 0)
cuda("cuCtxCreate_v2", byref(own), 0, 0)
cuda("cuStreamCreate", byref(stream), 0)

logger = trt.Logger(trt.Logger.INFO)
builder = trt.Builder(logger)
network = builder.create_network()
assert trt.OnnxParser(network, logger).parse_from_file(sys.argv[1])
plan = builder.build_serialized_network(network, builder.create_builder_config())
engine = trt.Runtime(logger).deserialize_cuda_engine(plan)
context = engine.create_execution_context()

x, y = np.arange(8, dtype=np.float32), np.zeros(8, np.float32)
size, addresses = c_size_t(x.nbytes), {name: c_void_p() for name in engine}
for name, address in addresses.items():
    cuda("cuMemAlloc_v2", byref(address), size)
    context.set_tensor_address(name, address.value)
cuda("cuMemcpyAsync", addresses["x"], c_void_p(x.ctypes.data), size, stream)
assert context.execute_async_v3(stream.value)
cuda("cuMemcpyAsync", c_void_p(y.ctypes.data), addresses["y"], size, stream)
cuda("cuStreamSynchronize", stream)
print(y.tolist())

cuda("cuCtxGetCurrent", byref(current))
assert current.value == own.value
cuda("cuCtxPopCurrent_v2", byref(current))
cuda("cuCtxDestroy_v2", own)
