"""Runs the statements given as one block of 64 threads over `int *p.data`, with an int for each."""

import ctypes
import os
import sys
from ctypes import byref, c_char_p, c_size_t, c_uint, c_void_p


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


def compiled(body):
    source = f'struct Params {{ int *data; }}; extern "C" void kernel(Params p) {{ {body} }}'
    nvrtc, program, size = ctypes.CDLL(os.environ["KILN_NVRTC"]), c_void_p(), c_size_t()
    nvrtc.nvrtcCreateProgram(byref(program), source.encode(), None, 0, None, None)
    assert nvrtc.nvrtcCompileProgram(program, 0, None) == 0
    nvrtc.nvrtcGetCUBINSize(program, byref(size))
    image = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetCUBIN(program, image)
    return image


def launch(image):
    cuda = ctypes.CDLL("libcuda.so.1")
    context, module, function, data = (c_void_p() for _ in range(4))
    cuda.cuDevicePrimaryCtxRetain(byref(context), 0)
    cuda.cuCtxPushCurrent_v2(context)
    cuda.cuMemAlloc_v2(byref(data), c_size_t(64 * 4))
    cuda.cuModuleLoadData(byref(module), image)
    cuda.cuModuleGetFunction(byref(function), module, b"kernel")
    config, parameters = LaunchConfig((1, 1, 1), (64, 1, 1)), c_void_p(ctypes.addressof(data))
    status = cuda.cuLaunchKernelEx(byref(config), function, byref(parameters), None)
    reason = c_char_p()
    cuda.cuGetErrorString(status, byref(reason))
    return reason.value.decode() if status else "ran"


if __name__ == "__main__":
    print(launch(compiled(sys.argv[1])))
