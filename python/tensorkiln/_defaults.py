"""Inputs that have a default value."""

import threading
from collections.abc import Callable, Collection
from typing import Any, Generic, TypeVar

from numpy.typing import NDArray

from ._library import CTensor, Handle, decode, library, listed
from ._tensors import copy_to_array

_Engine = TypeVar("_Engine")


def read_defaults(engine: Handle) -> dict[str, NDArray[Any]]:
    tensor = CTensor()
    names = listed(lambda index: library.kiln_engine_default(engine, index, tensor))
    return {decode(name): copy_to_array(tensor) for name in names}


class Rebuilder(Generic[_Engine]):
    """Serves the runs that replace a weight which the model lists as an input.

    A build folds and packs such weights, so those runs need a second engine, made at the first.
    """

    def __init__(self, names: Collection[str], build: Callable[[list[str]], _Engine]) -> None:
        self.names = frozenset(names)
        self.engine: _Engine | None = None
        self._build = build
        self._opened: frozenset[str] = frozenset()
        self._lock = threading.Lock()

    def engine_for(self, inputs: Collection[str]) -> _Engine:
        with self._lock:
            wanted = self._opened | self.names.intersection(inputs)
            if self.engine is None or wanted != self._opened:
                self.engine, self._opened = self._build(sorted(wanted)), wanted
            return self.engine
