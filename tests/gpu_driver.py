"""Streams, CUDA graphs and arrays straight from the driver, which may be the double."""

import contextlib
import ctypes
import ctypes.util
import functools
import os
from ctypes import byref, c_size_t, c_void_p

import numpy as np
import pytest

GLOBAL_MODE, NON_BLOCKING, PER_THREAD_STREAM = 0, 1, 2


@functools.cache
def load_driver():
    if os.name == "nt":  # where the double, like any DLL on the PATH, needs its full name
        return ctypes.CDLL(ctypes.util.find_library("nvcuda") or "nvcuda.dll")
    return ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    result = load_driver()[name](*arguments)
    assert result == 0, f"{name} gave {result}"


def made(name, *arguments):
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


@contextlib.contextmanager
def primary_context():
    call("cuCtxPushCurrent_v2", made("cuDevicePrimaryCtxRetain", 0))
    try:
        yield
    finally:
        made("cuCtxPopCurrent_v2")


def new_stream():
    return made("cuStreamCreate", NON_BLOCKING).value


def synchronize(stream):
    call("cuStreamSynchronize", c_void_p(stream))


def is_double():
    return hasattr(load_driver(), "double_count")


def double():
    """The double's own calls; a test that needs them is skipped on a real card."""
    if not is_double():
        pytest.skip("needs the CUDA double")
    return load_driver()


def used_bytes():
    double()  # others may be using a real card
    free, total = c_size_t(), c_size_t()
    call("cuMemGetInfo_v2", byref(free), byref(total))
    return total.value - free.value


@contextlib.contextmanager
def busy_streams():
    double().double_set_busy(1)
    try:
        yield
    finally:
        double().double_set_busy(0)


class Array:
    """Known to Kiln only by __cuda_array_interface__, as Numba's and PyCUDA's arrays are."""

    def __init__(self, values, **interface):
        self.like = np.array(values, order="C")
        self.address = made("cuMemAlloc_v2", c_size_t(max(self.like.nbytes, 1)))
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": self.like.shape,
            "typestr": self.like.dtype.str,
            "data": (self.address.value, False),
            **interface,
        }
        self.write(values)

    def _copy(self, to, source):
        call("cuMemcpyAsync", to, source, c_size_t(self.like.nbytes), None)
        synchronize(0)

    def write(self, values):
        self.like[...] = values
        self._copy(self.address, c_void_p(self.like.ctypes.data))

    def read(self):
        self._copy(c_void_p(self.like.ctypes.data), self.address)
        return self.like.copy()


class CudaGraph:
    """Captures as torch.cuda.graph does: on a stream of its own, in global mode."""

    def __enter__(self):
        self.stream = new_stream()
        call("cuStreamBeginCapture_v2", c_void_p(self.stream), GLOBAL_MODE)
        return self

    def __exit__(self, *_):
        template = c_void_p()
        call("cuStreamEndCapture", c_void_p(self.stream), byref(template))
        self.executable = made("cuGraphInstantiateWithFlags", template, ctypes.c_ulonglong(0))
        call("cuGraphDestroy", template)

    def replay(self):
        call("cuGraphLaunch", self.executable, c_void_p(self.stream))
        synchronize(self.stream)

    def destroy(self):
        call("cuGraphExecDestroy", self.executable)
