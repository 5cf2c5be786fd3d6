"""Writes the small Caffe and UFF files that tests need, in protobuf's wire format."""

import struct

import numpy as np


def varint(number):
    number %= 1 << 64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    if isinstance(value, float):
        return varint(number << 3 | 1) + struct.pack("<d", value)
    data = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(data)) + data


def packed(numbers):
    return field(1, b"".join(map(varint, numbers)))


def caffemodel(weights):
    """From each layer's list of arrays, by the layer's name."""

    def blob(array):
        array = np.asarray(array, np.float32)
        return field(7, field(7, packed(array.shape)) + field(5, array.tobytes()))

    layers = (field(1, name) + b"".join(map(blob, blobs)) for name, blobs in weights.items())
    return field(1, "test") + b"".join(field(100, layer) for layer in layers)


NHWC, HWCK, NC, CK = [0, 2, 2**31 - 1, 1], [2, 2**31 - 1, 1, 0], [0, 1], [1, 0]


class Uff:
    """`u.Operation(*inputs, **fields)` adds a node and returns its name; arrays are constants."""

    def __init__(self):
        self.nodes, self.referenced = [], []

    def refer(self, data):
        key = f"data{len(self.referenced)}"
        self.referenced.append(field(5, field(1, key) + field(2, data)))
        return field(100, key)

    def data(self, key, value):
        if key == "dtype":
            return field(101, {"f": 0x20020, "i": 0x10020}[np.dtype(value).kind])
        if key == "inputs_orders":
            orders = (field(1, field(1, field(1, -1) + field(2, packed(x)))) for x in value)
            return self.refer(field(104, b"".join(orders)))
        if isinstance(value, bytes):
            return self.refer(field(9, value))
        if isinstance(value, list | tuple):
            return field(8, packed(value))
        return field({str: 1, float: 3, bool: 5, int: 7}[type(value)], value)

    def constant(self, array):
        array = np.asarray(array)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int32)
        return self.Const(dtype=array.dtype, shape=array.shape, values=array.tobytes())

    def node(self, operation, *inputs, name=None, **fields):
        inputs = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        name = name or f"{operation}{len(self.nodes)}"
        parts = [field(1, name), *(field(2, x) for x in inputs), field(3, operation)]
        parts += [field(4, field(1, k) + field(2, self.data(k, v))) for k, v in fields.items()]
        self.nodes.append(field(2, b"".join(parts)))
        return name

    def __getattr__(self, operation):
        return lambda *inputs, **fields: self.node(operation, *inputs, **fields)

    def file(self, output):
        """With the nodes from last to first, as the converter leaves them."""
        self.MarkOutput(output)
        graph = field(1, "main") + b"".join(reversed(self.nodes))
        return field(1, 1) + field(2, 1) + field(4, graph) + b"".join(self.referenced)
