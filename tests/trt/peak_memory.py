"""Prints the peak memory of defining 256 MiB of weights and serialising, over those weights."""

import resource
import sys

import numpy as np
from trt_programs import start

import tensorkiln.trt as trt

LAYERS, WIDTH = 16, 2048


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def serialise(kind, layers, width):
    builder, network, config = start()
    shape = (1, width, 1, 1) if kind == "convolution" else (1, width)
    first = x = network.add_input("x", trt.float32, shape)
    for i in range(layers):
        weights = np.random.default_rng(i).random((width, width), np.float32)
        if kind == "convolution":
            layer = network.add_convolution_nd(x, width, (1, 1), weights)
        else:
            constant = network.add_constant(weights.shape, weights).get_output(0)
            operation = trt.MatrixOperation["TRANSPOSE" if kind == "transposed" else "NONE"]
            layer = network.add_matrix_multiply(x, trt.MatrixOperation.NONE, constant, operation)
        x = network.add_activation(layer.get_output(0), trt.ActivationType.RELU).get_output(0)
        assert x.shape == shape
    for batch in (2, 3):  # each edit writes every layer again
        first.shape = (batch, *shape[1:])
        assert x.shape[0] == batch
    network.mark_output(x)
    plan = builder.build_serialized_network(network, config)
    assert plan.nbytes > layers * weights.nbytes


serialise(sys.argv[1], 1, 64)  # loads the libraries, and a GPU's context if there is one
before = peak()
serialise(sys.argv[1], LAYERS, WIDTH)
print((peak() - before) / (LAYERS * WIDTH * WIDTH * 4))
