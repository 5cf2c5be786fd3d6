"""Plugins written in Python, as the tables of functions that the C library calls."""

import ctypes
import itertools
import json
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from .._library import MAX_RANK, CLayer, CTensor, Error, decode, encode, library
from .._tensors import DTYPE_CODES, numpy_dtype
from ._basics import Dims, trt_dtype
from ._enums import (
    KILN_TYPES,
    DataType,
    DimensionOperation,
    LayerType,
    PluginCapabilityType,
    PluginFieldType,
    TensorRTPhase,
)
from ._graph import Graph, ILayer
from ._plugins import (
    FIELD_TYPES,
    DimsExprs,
    DynamicPluginTensorDesc,
    IPluginCreatorV3One,
    IPluginV3,
    PluginField,
    PluginFieldCollection,
    PluginTensorDesc,
    StockPlugin,
    get_plugin_registry,
)

_OPERATIONS = ("SUM", "SUB", "PROD", "FLOOR_DIV", "MIN", "MAX", "CEIL_DIV", "EQUAL", "LESS")
_UNBOUNDED = 1 << 30
_FLOATS = (DataType.FLOAT, DataType.HALF, DataType.BF16)


class _CPluginTensor(ctypes.Structure):
    _fields_ = (("dtype", c_int32), ("rank", c_int32), ("shape", c_void_p * MAX_RANK))


class _CNode(ctypes.Structure):
    _fields_ = (
        ("layer", POINTER(CLayer)),
        ("inputs", POINTER(_CPluginTensor)),
        ("outputs", POINTER(_CPluginTensor)),
        ("workspace_bytes", c_void_p),
        ("constant", CFUNCTYPE(c_void_p, c_void_p, c_int64)),
        ("combine", CFUNCTYPE(c_void_p, c_void_p, c_int32, c_void_p, c_void_p)),
        ("fixed_size", CFUNCTYPE(c_int64, c_void_p)),
        ("save_fields", CFUNCTYPE(None, c_void_p, c_char_p, c_size_t)),
        ("user", c_void_p),
        ("is_query", c_int32),
        ("wanted_inputs", POINTER(_CPluginTensor)),
        ("range", CFUNCTYPE(None, c_void_p, *[POINTER(c_int64)] * 3)),
        ("element", CFUNCTYPE(c_void_p, c_void_p, c_size_t, c_size_t)),
        ("declare_size", CFUNCTYPE(None, c_void_p, c_size_t, c_int32, c_size_t)),
    )


class _CCall(ctypes.Structure):
    _fields_ = (
        ("fields", c_void_p),
        ("field_bytes", c_size_t),
        ("state", c_void_p),
        ("input_count", c_size_t),
        ("output_count", c_size_t),
        ("inputs", POINTER(CTensor)),
        ("outputs", POINTER(CTensor)),
        ("workspace", c_void_p),
        ("stream", c_void_p),
    )


_Describe = CFUNCTYPE(c_void_p, POINTER(_CNode))
_Run = CFUNCTYPE(c_void_p, POINTER(_CCall))
_Destroy = CFUNCTYPE(None, c_void_p)
_Attach = CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_size_t, POINTER(c_void_p))


class _CPlugin(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("name", c_char_p),
        ("version", c_char_p),
        ("name_space", c_char_p),
        ("describe", _Describe),
        ("run_cpu", _Run),
        ("run_cuda", _Run),
        ("create", c_void_p),
        ("destroy", _Destroy),
        ("user", c_void_p),
        ("user_type", c_char_p),
        ("attach", _Attach),
    )


class IDimensionExpr:
    def __init__(self, node: _CNode, extent: int, size_output: int | None = None) -> None:
        self._extent, self._size_output = extent, size_output
        self._value = -1 if size_output is not None else int(node.fixed_size(extent))

    def is_constant(self) -> bool:
        return self._value >= 0

    def get_constant_value(self) -> int:
        return self._value

    def is_size_tensor(self) -> bool:
        return self._size_output is not None


class IExprBuilder:
    def __init__(self, node: _CNode) -> None:
        self._node, self._address = node, ctypes.addressof(node)

    def constant(self, value: int) -> IDimensionExpr:
        return IDimensionExpr(self._node, self._node.constant(self._address, int(value)))

    def operation(
        self, op: DimensionOperation, first: IDimensionExpr, second: IDimensionExpr
    ) -> IDimensionExpr:
        if first.is_size_tensor() or second.is_size_tensor():
            raise Error("Kiln does not support arithmetic on a size tensor")
        code = _OPERATIONS.index(op.name)
        extent = self._node.combine(self._address, code, first._extent, second._extent)
        return IDimensionExpr(self._node, extent)

    def declare_size_tensor(
        self, output_index: int, opt: IDimensionExpr, upper: IDimensionExpr
    ) -> IDimensionExpr:
        return IDimensionExpr(self._node, upper._extent, output_index)


def _part(plugin: Any, capability: PluginCapabilityType) -> Any:
    return plugin.get_capability_interface(capability) if isinstance(plugin, IPluginV3) else plugin


class _Description:
    """One node's types, shapes and record."""

    def __init__(self, node: _CNode, plugin: Any, shape_inputs: int) -> None:
        self.node, self.plugin, self.exprs = node, plugin, IExprBuilder(node)
        self.build = _part(plugin, PluginCapabilityType.BUILD)
        self.is_v3 = isinstance(plugin, IPluginV3)
        self.layer = node.layer.contents
        self.inputs, self.outputs = self.layer.input_count - shape_inputs, self.layer.output_count
        self.is_limited = False
        self._find_shapes()
        self.tensors = [*node.wanted_inputs[: self.inputs], *node.outputs[: self.outputs]]
        self.ranges = list(map(self._range, self.tensors))
        self._choose_types()

    def _sizes(self, index: int) -> DimsExprs:
        node, tensor = self.node, self.node.inputs[index]
        extents = tensor.shape[: tensor.rank]
        if index >= self.inputs:
            count = node.fixed_size(extents[0]) if extents else 1
            extents = [node.element(self.exprs._address, index, i) for i in range(count)]
        return DimsExprs([IDimensionExpr(node, extent) for extent in extents])

    def _find_shapes(self) -> None:
        given, exprs = list(map(self._sizes, range(self.layer.input_count))), self.exprs
        if self.is_v3:
            shapes = self.build.get_output_shapes(given[: self.inputs], given[self.inputs :], exprs)
        else:
            shapes = [
                self.build.get_output_dimensions(i, given, exprs) for i in range(self.outputs)
            ]
        for index, shape in zip(range(self.outputs), shapes, strict=True):
            self.node.outputs[index].rank = len(shape)
            for axis, size in enumerate(shape):
                self.node.outputs[index].shape[axis] = size._extent
                if size.is_size_tensor():
                    self.node.declare_size(exprs._address, index, axis, size._size_output)

    def _range(self, tensor: _CPluginTensor) -> DynamicPluginTensorDesc:
        rows = []
        for extent in tensor.shape[: tensor.rank]:
            low, usual, high = bounds = c_int64(), c_int64(), c_int64()
            self.node.range(extent, *bounds)
            self.is_limited |= high.value >= _UNBOUNDED
            largest = usual if high.value >= _UNBOUNDED else high
            rows.append((self.node.fixed_size(extent), low.value, usual.value, largest.value))
        dims, *shapes = (Dims([row[i] for row in rows]) for i in range(4))
        return DynamicPluginTensorDesc(PluginTensorDesc(dims, DataType.FLOAT), *shapes)

    def _takes(self, types: list[DataType]) -> bool:
        if self.is_v3:
            results = list(self.build.get_output_data_types(list(types)))
        else:
            results = [self.build.get_output_datatype(i, list(types)) for i in range(self.outputs)]
        for tensor, known, dtype in zip(self.tensors, self.ranges, types + results, strict=True):
            tensor.dtype, known.desc.type = KILN_TYPES[dtype], dtype
        offer = self.ranges if self.is_v3 else [known.desc for known in self.ranges]
        supports = self.build.supports_format_combination
        return all(supports(place, offer, self.inputs) for place in range(len(offer)))

    def _choose_types(self) -> None:
        given = [trt_dtype(tensor.dtype) for tensor in self.node.inputs[: self.inputs]]
        for floats in (None, DataType.FLOAT, DataType.HALF):
            if self._takes([floats if floats and x in _FLOATS else x for x in given]):
                return
        raise Error("it takes neither its inputs' types, nor FP32, nor FP16, in the format LINEAR")

    def record(self) -> bytes:
        """Configures the plugin, and gives what the plan keeps of it."""
        ranges, split = self.ranges, self.inputs
        self.build.configure_plugin(ranges[:split], ranges[split:])
        sizes = ranges if self.is_v3 else [PluginTensorDesc(x.max, x.desc.type) for x in ranges]
        workspace = self.build.get_workspace_size(sizes[:split], sizes[split:]) or 0
        self.node.workspace_bytes = self.exprs.constant(workspace)._extent
        record = {
            "layer": decode(self.layer.name),
            "inputs": split,
            "is_limited": self.is_limited and workspace > 0,
            "ranges": [[x.min, x.opt, x.max] for x in ranges],
        }
        if self.is_v3:
            record["tactic"] = int(next(iter(self.build.get_valid_tactics()), 0))
            fields = _part(self.plugin, PluginCapabilityType.RUNTIME).get_fields_to_serialize()
            record["fields"] = [
                [x.name, int(x.type), x.data.dtype.name, x.data.tobytes().hex()]
                for x in fields or ()
            ]
        else:
            self.plugin.initialize()
            record["serialized"] = bytes(self.plugin.serialize()).hex()
            self.plugin.terminate()
        return json.dumps(record).encode()


class _Running:
    """One plugin in one execution context."""

    def __init__(self, record: dict[str, Any], creator: Any, built: Any) -> None:
        self.record, self.shapes = record, list[Dims]()
        if built is not None:
            self.plugin = built.clone()
        elif "fields" in record:
            fields = PluginFieldCollection(
                PluginField(name, _array(dtype, digits), PluginFieldType(kind))
                for name, kind, dtype, digits in record["fields"]
            )
            self.plugin = creator.create_plugin(record["layer"], fields, TensorRTPhase.RUNTIME)
        else:
            data = bytes.fromhex(record["serialized"])
            self.plugin = creator.deserialize_plugin(record["layer"], data)
        if "fields" in record:
            self.plugin = _part(self.plugin, PluginCapabilityType.RUNTIME).attach_to_context(None)
            _part(self.plugin, PluginCapabilityType.RUNTIME).set_tactic(record["tactic"])
        else:
            self.plugin.initialize()

    def enqueue(self, call: _CCall) -> None:
        split, runtime = self.record["inputs"], _part(self.plugin, PluginCapabilityType.RUNTIME)
        tensors = [*call.inputs[:split], *call.outputs[: call.output_count]]
        descs = [PluginTensorDesc(Dims(x.sizes), trt_dtype(x.dtype)) for x in tensors]
        if self.shapes != (shapes := [desc.dims for desc in descs]):
            ranges = [
                DynamicPluginTensorDesc(desc, *map(Dims, bounds))
                for desc, bounds in zip(descs, self.record["ranges"], strict=True)
            ]
            if self.record["is_limited"] and any(
                any(np.greater(x.desc.dims, x.max)) for x in ranges
            ):
                raise Error("it was configured for smaller tensors; build again with a profile")
            if "fields" in self.record:
                runtime.on_shape_change(descs[:split], descs[split:])
            else:
                runtime.configure_plugin(ranges[:split], ranges[split:])
            self.shapes = shapes
        addresses = [tensor.data or 0 for tensor in tensors]
        memory = addresses[:split], addresses[split:], call.workspace or 0
        if runtime.enqueue(descs[:split], descs[split:], *memory, call.stream or 0):
            raise Error("enqueue returned an error")

    def stop(self) -> None:
        if "fields" not in self.record:
            self.plugin.terminate()
        self.plugin.destroy()


def _array(dtype: str, digits: str) -> Any:
    return np.frombuffer(bytes.fromhex(digits), numpy_dtype(DTYPE_CODES[dtype]))


def _attributes_of(layer: CLayer) -> dict[str, Any]:
    """Its numbers, text and tensors, as arrays."""
    found: dict[str, Any] = {}
    for attribute in layer.attributes[: layer.attribute_count]:
        name, data, count = decode(attribute.name), attribute.values, attribute.count
        dtype = {1: np.int64, 2: np.float32, 3: np.uint8}.get(attribute.kind)
        if attribute.kind == 5:
            tensor = CTensor.from_address(data)
            data, count = tensor.data, int(np.prod(tensor.sizes))
            dtype = numpy_dtype(tensor.dtype).type
        if dtype:
            size = count * np.dtype(dtype).itemsize
            found[name] = np.frombuffer(ctypes.string_at(data, size) if size else b"", dtype)
    return found


def _create(creator: Any, layer: CLayer) -> Any:
    """The plugin for a model's node."""
    given, fields = _attributes_of(layer), PluginFieldCollection()
    for listed in creator.field_names:
        if (data := given.get(listed.name)) is None:
            continue
        if data.dtype == np.int64 and listed.type is not PluginFieldType.INT64:
            data = data.astype(np.int32)
        kind = FIELD_TYPES.get(data.dtype.name, PluginFieldType.CHAR)
        fields.append(PluginField(listed.name, data, kind))
    phase = [TensorRTPhase.BUILD] * isinstance(creator, IPluginCreatorV3One)
    return creator.create_plugin(decode(layer.name), fields, *phase)


class Supplier:
    """The plugins of one name, version and namespace: a creator's, or those that were added to one
    network as objects."""

    def __init__(self, name: str, version: str, namespace: str) -> None:
        self.identity = name, version, namespace
        self.instances: list[Any] = []
        self._built: dict[bytes, Any] = {}  # by their records, where no creator could restore them
        self._running: dict[int, _Running] = {}
        self._keys = itertools.count(1)
        self._messages: dict[bytes, Any] = {}
        run = _Run(self._contained(lambda call: self._running[call[0].state].enqueue(call[0])))
        self._table = _CPlugin(
            ctypes.sizeof(_CPlugin),
            *map(encode, self.identity),
            describe=_Describe(self._contained(lambda node: self._describe(node.contents))),
            run_cpu=run,
            run_cuda=run,
            destroy=_Destroy(lambda key: self._running.pop(key).stop()),
            attach=_Attach(self._contained(self._attach)),
        )
        self.table = ctypes.addressof(self._table)

    def _contained(self, function: Callable[..., None]) -> Callable[..., int | None]:
        """An exception cannot cross C, so it becomes the plugin's message."""

        def call(*arguments: Any) -> int | None:
            try:
                function(*arguments)
            except BaseException as failure:
                text = encode(f"{type(failure).__name__}: {failure}")
                kept = self._messages.setdefault(text, ctypes.create_string_buffer(text))
                return ctypes.addressof(kept)
            return None

        return call

    def _describe(self, node: _CNode) -> None:
        layer, creator = node.layer.contents, get_plugin_registry().get_creator(*self.identity)
        given = _attributes_of(layer) if layer.domain == b"trt.plugin" else {}
        if given and not self.instances:
            raise Error("it was added as an object, so it cannot be refitted")
        plugin = self.instances[given["instance"][0]].clone() if given else _create(creator, layer)
        description = _Description(node, plugin, int(given["shape_inputs"][0]) if given else 0)
        if not node.is_query:
            record = description.record()
            node.save_fields(ctypes.addressof(node), record, len(record))
            if creator is None:
                self._built[record] = plugin

    def _attach(self, _user: int, fields: int, size: int, state: Any) -> None:
        record, key = ctypes.string_at(fields, size), next(self._keys)
        creator = get_plugin_registry().get_creator(*self.identity)
        self._running[key] = _Running(json.loads(record), creator, self._built.get(record))
        state[0] = key


class IPluginV2Layer(ILayer):
    type = LayerType.PLUGIN_V2
    _domain = "trt.plugin"  # where no operator of Kiln's has its name

    def __init__(self, graph: Graph, plugin: Any, shape_inputs: int = 0) -> None:
        self.plugin = plugin
        self.num_outputs = _part(plugin, PluginCapabilityType.BUILD).num_outputs
        core = _part(plugin, PluginCapabilityType.CORE)
        self._operator = core.plugin_name if isinstance(plugin, IPluginV3) else core.plugin_type
        if isinstance(plugin, StockPlugin):
            self._fields = plugin.fields
            return
        identity = self._operator, core.plugin_version, core.plugin_namespace
        if identity not in graph.suppliers:
            graph.suppliers[identity] = Supplier(*identity)
            library.kiln_network_add_plugin(graph.handle, graph.suppliers[identity].table)
        instances = graph.suppliers[identity].instances
        self._fields = {
            "plugin_version": core.plugin_version,
            "plugin_namespace": core.plugin_namespace,
            "instance": len(instances),
            "shape_inputs": shape_inputs,
        }
        instances.append(plugin)

    def _attributes(self) -> dict[str, Any]:
        return self._fields


class IPluginV3Layer(IPluginV2Layer):
    type = LayerType.PLUGIN_V3
