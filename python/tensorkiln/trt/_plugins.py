"""The classes that plugins are written with, and the registry of their creators."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._library import Error, decode, library, listed
from ._basics import Dims, ILogger
from ._enums import DataType, PluginCapabilityType, PluginFieldType, TensorFormat

FIELD_TYPES = {
    "float16": PluginFieldType.FLOAT16,
    "float32": PluginFieldType.FLOAT32,
    "float64": PluginFieldType.FLOAT64,
    "int8": PluginFieldType.INT8,
    "int16": PluginFieldType.INT16,
    "int32": PluginFieldType.INT32,
    "int64": PluginFieldType.INT64,
    "bfloat16": PluginFieldType.BF16,
}


class PluginField:
    """Text and bytes become an array of bytes."""

    def __init__(
        self, name: str = "", data: Any = (), type: PluginFieldType = PluginFieldType.UNKNOWN
    ) -> None:
        data = data.encode() if isinstance(data, str) else data
        self.name, self.type = name, type
        self.data = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else np.array(data)
        self.size = self.data.size


class PluginFieldCollection(list[PluginField]):
    pass


@dataclass
class PluginTensorDesc:
    dims: Dims
    type: DataType
    format: TensorFormat = TensorFormat.LINEAR
    scale: float = 1.0


@dataclass
class DynamicPluginTensorDesc:
    desc: PluginTensorDesc
    min: Dims
    opt: Dims
    max: Dims


class DimsExprs(list[Any]):
    """Made from a rank, or from other sizes."""

    def __init__(self, sizes: int | Sequence[Any] = 0) -> None:
        super().__init__([None] * sizes if isinstance(sizes, int) else sizes)


class _Plugin:
    num_outputs = 1
    plugin_version = "1"
    plugin_namespace = ""

    def destroy(self) -> None:
        pass


class IPluginV2DynamicExt(_Plugin):
    """A subclass sets `plugin_type`, and defines get_output_datatype, get_output_dimensions,
    supports_format_combination, enqueue and clone."""

    plugin_type = ""

    def initialize(self) -> int:
        return 0

    def terminate(self) -> None:
        pass

    def serialize(self) -> bytes:
        return b""

    def configure_plugin(self, inputs: Any, outputs: Any) -> None:
        pass

    def get_workspace_size(self, inputs: Any, outputs: Any) -> int:
        return 0


class IPluginV3(_Plugin):
    def get_capability_interface(self, type: PluginCapabilityType) -> Any:
        return self


class IPluginV3OneCore:
    plugin_name = ""


class IPluginV3OneBuild:
    """A subclass defines get_output_data_types, get_output_shapes and
    supports_format_combination."""

    def configure_plugin(self, inputs: Any, outputs: Any) -> None:
        pass

    def get_workspace_size(self, inputs: Any, outputs: Any) -> int:
        return 0

    def get_valid_tactics(self) -> list[int]:
        return []


class IPluginV3OneRuntime:
    """A subclass defines enqueue and attach_to_context."""

    def on_shape_change(self, inputs: Any, outputs: Any) -> None:
        pass

    def set_tactic(self, tactic: int) -> None:
        pass

    def get_fields_to_serialize(self) -> PluginFieldCollection:
        return PluginFieldCollection()


class IPluginCreatorInterface:
    name = ""
    plugin_version = "1"
    plugin_namespace = ""
    field_names: Sequence[PluginField] = ()


class IPluginCreator(IPluginCreatorInterface):
    """A subclass defines create_plugin(name, fields) and deserialize_plugin(name, data)."""


class IPluginCreatorV3One(IPluginCreatorInterface):
    """A subclass defines create_plugin(name, fields, phase)."""


class StockPlugin(NamedTuple):
    """Only its fields, which become the attributes of a built-in operator."""

    plugin_type: str
    num_outputs: int
    fields: dict[str, Any]


class _StockCreator(IPluginCreator):
    def __init__(self, index: int) -> None:
        version, outputs = ctypes.c_int32(), ctypes.c_int32()
        self.name = decode(library.kiln_trt_stock_plugin(index, version, outputs))
        self.plugin_version = str(version.value)
        self._outputs = outputs.value

    def create_plugin(
        self, name: str, field_collection: Sequence[PluginField], phase: object = None
    ) -> StockPlugin:
        fields = {
            field.name: decode(field.data.tobytes()).rstrip("\0")
            if field.type is PluginFieldType.CHAR
            else field.data.ravel()
            for field in field_collection
        }
        return StockPlugin(self.name, self._outputs, fields)


class IPluginRegistry:
    """Its creators are also in the process's registry, and so serve every build and load."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, str, str], tuple[Any, Any]] = {}
        self._retired: list[object] = []  # engines may still call their functions

    @property
    def all_creators(self) -> list[Any]:
        stock = listed(lambda index: library.kiln_trt_stock_plugin(index, None, None))
        own = [creator for creator, _ in self._entries.values()]
        return own + [_StockCreator(index) for index, _ in enumerate(stock)]

    @property
    def plugin_creator_list(self) -> list[IPluginCreator]:
        return [creator for creator in self.all_creators if isinstance(creator, IPluginCreator)]

    def get_creator(self, name: str, version: str, namespace: str = "") -> Any:
        if (name, version, namespace) in self._entries:
            return self._entries[name, version, namespace][0]
        stock = (x for x in self.all_creators if isinstance(x, _StockCreator) and x.name == name)
        return next((x for x in stock if x.plugin_version == version), None)

    def get_plugin_creator(self, type: str, version: str, plugin_namespace: str = "") -> Any:
        return self.get_creator(type, version, plugin_namespace)

    def register_creator(
        self, creator: IPluginCreatorInterface, plugin_namespace: str = ""
    ) -> bool:
        from ._plugin_bridge import Supplier

        supplier = Supplier(creator.name, creator.plugin_version, plugin_namespace)
        try:
            library.kiln_plugin_register(supplier.table)
        except Error:
            return False
        creator.plugin_namespace = plugin_namespace
        self._entries[supplier.identity] = creator, supplier
        return True

    def deregister_creator(self, creator: IPluginCreatorInterface) -> bool:
        for identity, (known, supplier) in self._entries.items():
            if known is creator:
                library.kiln_plugin_deregister(supplier.table)
                self._retired.append(self._entries.pop(identity))
                return True
        return False

    def load_library(self, plugin_path: str) -> object:
        """A library that was compiled with `kiln sdk` registers its creators as it loads."""
        return ctypes.CDLL(plugin_path)


_registry = IPluginRegistry()


def get_plugin_registry() -> IPluginRegistry:
    return _registry


def init_libnvinfer_plugins(logger: ILogger | None, namespace: str) -> bool:
    """The stock plugins are built in."""
    return True
