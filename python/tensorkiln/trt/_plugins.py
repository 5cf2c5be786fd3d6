"""The plugin registry, as far as programs use it to add a stock plugin to a network."""

from typing import Any, NamedTuple

import numpy as np

from ._basics import ILogger
from ._enums import LayerType, PluginFieldType
from ._graph import ILayer, Writer

_OUTPUT_COUNTS = {"EfficientNMS_TRT": 4, "BatchedNMS_TRT": 4, "BatchedNMSDynamic_TRT": 4}


class PluginField(NamedTuple):
    name: str
    data: Any
    type: PluginFieldType = PluginFieldType.UNKNOWN


class PluginFieldCollection(list[PluginField]):
    pass


class Plugin(NamedTuple):
    plugin_type: str
    fields: dict[str, Any]


class IPluginCreator(NamedTuple):
    name: str
    plugin_version: str = "1"
    plugin_namespace: str = ""

    def create_plugin(self, name: str, field_collection: PluginFieldCollection) -> Plugin:
        return Plugin(self.name, {field.name: np.array(field.data) for field in field_collection})


class IPluginRegistry:
    @property
    def plugin_creator_list(self) -> list[IPluginCreator]:
        return [IPluginCreator(name) for name in _OUTPUT_COUNTS]

    def get_plugin_creator(
        self, type: str, version: str, plugin_namespace: str = ""
    ) -> IPluginCreator | None:
        creator = IPluginCreator(type, version, plugin_namespace)
        return creator if creator in self.plugin_creator_list else None

    get_creator = get_plugin_creator


class IPluginLayer(ILayer):
    type = LayerType.PLUGIN_V2

    def __init__(self, plugin: Plugin) -> None:
        self.plugin = plugin
        self.num_outputs = _OUTPUT_COUNTS[plugin.plugin_type]

    def _write(self, onnx: Writer, *inputs: Any) -> list[str]:
        return onnx.several(
            self.num_outputs, self.plugin.plugin_type, *inputs, **self.plugin.fields
        )


def get_plugin_registry() -> IPluginRegistry:
    return IPluginRegistry()


def init_libnvinfer_plugins(logger: ILogger | None, namespace: str) -> bool:
    """The stock plugins are built in."""
    return True
