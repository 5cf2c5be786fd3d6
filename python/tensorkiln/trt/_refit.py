"""New weights for an engine that was built with BuilderFlag.REFIT, whose plan keeps its network."""

import ctypes
import itertools
import math
from typing import Any

import numpy as np

from .._config import Config
from .._engine import read_network
from .._library import CTensor, Error, Handle, decode, encode, library, listed
from .._tensors import describe_array, numpy_dtype
from ._basics import ILogger, Reporter, Weights, fails_with, flat_array
from ._enums import TensorLocation, WeightsRole
from ._network import ParserErrors, read_model
from ._runtime import ICudaEngine


class Refitter(Reporter):
    weights_validation = True

    def __init__(self, engine: ICudaEngine, logger: ILogger) -> None:
        super().__init__(logger)
        self._engine = engine
        self._given: dict[str, tuple[Any, TensorLocation]] = {}
        self._network = Handle(
            library.kiln_engine_network, library.kiln_network_release, engine._handle
        )
        self._originals: dict[str, CTensor] = {}
        for index in itertools.count():
            if (
                name := library.kiln_network_constant(self._network, index, x := CTensor())
            ) is None:
                break
            self._originals[decode(name)] = x
        self._roles = {
            (decode(layer[0].name), WeightsRole(role)): decode(layer[0].inputs[place])
            for layer in listed(library.kiln_network_layer_at, self._network)
            for place in range(layer[0].input_count)
            if (role := library.kiln_trt_weights_role(layer, place)) >= 0
            and decode(layer[0].inputs[place]) in self._originals
        }

    def get_all_weights(self) -> list[str]:
        return list(self._originals)

    def get_all(self) -> tuple[list[str], list[WeightsRole]]:
        return [layer for layer, _ in self._roles], [role for _, role in self._roles]

    def get_missing_weights(self) -> list[str]:
        """The plan has every weight, so none is ever missing."""
        return []

    def get_missing(self) -> tuple[list[str], list[WeightsRole]]:
        return [], []

    def _prototype(self, name: str) -> tuple[np.dtype[Any], int]:
        if name not in self._originals:
            raise Error(f'the engine has no weights "{name}"')
        return numpy_dtype(self._originals[name].dtype), math.prod(self._originals[name].sizes)

    @fails_with(None)
    def get_weights_prototype(self, weights_name: str) -> Weights:
        dtype, count = self._prototype(weights_name)
        return Weights(np.zeros(count, dtype))

    @fails_with(False)
    def set_named_weights(
        self, name: str, weights: Any, location: TensorLocation = TensorLocation.HOST
    ) -> bool:
        (dtype, count), array = self._prototype(name), flat_array(weights)
        if (array.dtype, array.size) != (dtype, count):
            raise Error(f'weights "{name}" must be {count} values of {dtype}')
        self._given[name] = array, location
        return True

    @fails_with(False)
    def set_weights(self, layer_name: str, role: WeightsRole, weights: Any) -> bool:
        if (layer_name, role) not in self._roles:
            raise Error(f'layer "{layer_name}" has no weights in the role {role.name}')
        return self.set_named_weights(self._roles[layer_name, role], weights)

    def get_named_weights(self, weights_name: str) -> Weights:
        return Weights(self._given[weights_name][0]) if weights_name in self._given else Weights()

    def unset_named_weights(self, weights_name: str) -> bool:
        return self._given.pop(weights_name, None) is not None

    def refit_cuda_engine(self) -> bool:
        return self.refit_cuda_engine_async(0)

    @fails_with(False)
    def refit_cuda_engine_async(self, stream_handle: Any) -> bool:
        """It has finished when it returns."""
        engine = self._engine._handle
        for name, (array, location) in self._given.items():
            if location is TensorLocation.DEVICE:
                source, array = array.ctypes.data, np.empty(array.size, array.dtype)
                to = ctypes.c_void_p(array.ctypes.data)
                library.kiln_engine_copy(engine, to, source, array.nbytes, int(stream_handle))
            shaped = array.reshape(self._originals[name].sizes)
            library.kiln_network_set_constant(
                self._network, encode(name), describe_array(name, shaped)
            )
        self._given.clear()
        config = Config({}, self._log)
        self._engine._take(config.make_engine(library.kiln_refit, engine, self._network))
        return True


class OnnxParserRefitter(ParserErrors):
    """Gives an engine the weights of a model that has the same nodes as its own."""

    def __init__(self, refitter: Refitter, logger: ILogger) -> None:
        super().__init__(logger)
        self._refitter = refitter

    def refit_from_bytes(self, model: Any, path: str | None = None) -> bool:
        return self._take(read_model, model, path)

    def refit_from_file(self, model: str) -> bool:
        return self._take(read_network, model)

    def _use(self, network: Handle) -> None:
        library.kiln_network_take_weights(self._refitter._network, network)
