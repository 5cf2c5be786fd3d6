"""Plans in memory, with as few copies as can be."""

import ctypes
import io
import weakref

import numpy as np

from ._config import Callbacks, Config
from ._library import Handle, WriteFunction, library


def plan_bytes(engine: Handle) -> bytes:
    # A BytesIO that is full gives its own buffer as the result.
    plan, callbacks = io.BytesIO(), Callbacks()

    def write(data: int, size: int, total: int) -> int:
        if not plan.tell():
            plan.seek(total - 1)
            plan.write(b"\0")
            plan.seek(0)
        return plan.write((ctypes.c_char * size).from_address(data))

    function = WriteFunction(lambda _user, *part: callbacks.call(write, *part) is None)
    with callbacks.watching():
        library.kiln_engine_save_stream(engine, function, None)
    return plan.getvalue()


def open_plan_in_memory(plan: bytes | bytearray | memoryview, config: Config) -> Handle:
    """Borrows `bytes`, and copies any buffer that its owner could change or close."""
    owner = memoryview(plan).obj
    data = np.frombuffer(plan, np.uint8)
    if not isinstance(owner, bytes):
        return config.make_engine(library.kiln_engine_load_bytes, data.ctypes.data, data.size)
    engine = config.make_engine(library.kiln_engine_load_borrowed, data.ctypes.data, data.size)
    weakref.finalize(engine, id, owner).atexit = False  # keeps it for as long as the engine
    return engine
