"""Plans in memory, with as few copies as can be."""

import ctypes
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ._config import Callbacks, Config
from ._library import Handle, WriteFunction, library

_Bytes = TypeVar("_Bytes", bound=bytes)


def _collect(save: Callable[[Any], None], kind: type[_Bytes], callbacks: Callbacks) -> _Bytes:
    """Fills the result in place before anything else has seen it, as Python's C API would."""
    plan, filled = kind(), 0

    def write(data: int, size: int, total: int) -> bool:
        nonlocal plan, filled
        plan = plan or kind(total)
        ctypes.memmove(np.frombuffer(plan, np.uint8)[filled:].ctypes.data, data, size)
        filled += size
        return True

    with callbacks.watching():
        save(WriteFunction(lambda _user, *part: callbacks.call(write, *part) is None))
    return plan


def plan_bytes(engine: Handle, kind: type[_Bytes]) -> _Bytes:
    return _collect(
        lambda write: library.kiln_engine_save_stream(engine, write, None), kind, Callbacks()
    )


def build_plan(network: Handle, config: Config, kind: type[_Bytes]) -> _Bytes:
    return _collect(
        lambda write: library.kiln_build_plan(network, config, write, None), kind, config._callbacks
    )


def open_plan_in_memory(plan: bytes | bytearray | memoryview, config: Config) -> Handle:
    """Borrows `bytes`, and copies any buffer that its owner could change or close."""
    owner = memoryview(plan).obj
    data = np.frombuffer(plan, np.uint8)
    if not isinstance(owner, bytes):
        return config.make_engine(library.kiln_engine_load_bytes, data.ctypes.data, data.size)
    engine = config.make_engine(library.kiln_engine_load_borrowed, data.ctypes.data, data.size)
    weakref.finalize(engine, id, owner).atexit = False  # keeps it for as long as the engine
    return engine
