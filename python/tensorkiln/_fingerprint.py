"""A hash of memory on any device, which tells whether it has been written."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

from ._config import Config
from ._library import CError, Error, Handle, library

_start = library.unchecked("kiln_fingerprint_start")
_mark = library.unchecked("kiln_fingerprint_mark")
_start_at_mark = library.unchecked("kiln_fingerprint_start_at_mark")
_finish = library.unchecked("kiln_fingerprint_finish")


class Fingerprint(Handle):
    """It serves one thread at a time."""

    def __init__(
        self, addresses: Sequence[int], sizes: Sequence[int], options: Mapping[str, Any]
    ) -> None:
        count = len(addresses)
        super().__init__(
            library.kiln_fingerprint_create,
            library.kiln_fingerprint_release,
            Config(options),
            (ctypes.c_void_p * count)(*addresses),
            (ctypes.c_size_t * count)(*sizes),
            count,
        )
        self._error, self._value = CError(), ctypes.c_uint64()
        self._report, self._result = ctypes.byref(self._error), ctypes.byref(self._value)

    def _failure(self) -> Error:
        return Error(self._error.message.decode(errors="replace"), self._error.code)

    def start(self, stream: int) -> None:
        if _start(self._as_parameter_, ctypes.c_void_p(stream), self._report):
            raise self._failure()

    def mark(self, stream: int) -> None:
        if _mark(self._as_parameter_, ctypes.c_void_p(stream), self._report):
            raise self._failure()

    def start_at_mark(self) -> None:
        if _start_at_mark(self._as_parameter_, self._report):
            raise self._failure()

    def finish(self) -> int:
        if _finish(self._as_parameter_, self._result, self._report):
            raise self._failure()
        return self._value.value
