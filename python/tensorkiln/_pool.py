"""An engine's contexts. A run takes one that no other thread, stream or CUDA graph is using.

There is no lock, which a fork could leave held: whoever removes a context from a list owns it.
"""

import atexit
import contextlib
import functools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from ._context import IDLE, Context
from ._library import ERROR_DATA, Error, Handle, library, new_context

LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
IDLE_SECONDS = 10.0  # after which a context that was not needed is dropped
_SWEEP_SECONDS = 1.0

_pools: "weakref.WeakSet[ContextPool]" = weakref.WeakSet()
_orphans: list[Context] = []  # of engines that are gone, with arrays that a CUDA graph still uses


class Capture(NamedTuple):
    """A stream, while it is being captured into one CUDA graph."""

    number: int
    stream: int


def _owned(
    contexts: list[Context], is_wanted: Callable[[Context], bool] = lambda _: True
) -> Iterator[Context]:
    """Takes each from the list in turn, the latest first. The caller puts back what it keeps."""
    for context in filter(is_wanted, contexts[::-1]):
        try:
            contexts.remove(context)
        except ValueError:
            continue
        if is_wanted(context):  # still, though another thread may have used it meanwhile
            yield context
        else:
            contexts.append(context)


def _claim(contexts: list[Context], stream: Hashable) -> Context | None:
    return next(_owned(contexts, lambda context: context.queued_on == stream), None)


def _is_queued(context: Context) -> bool:
    return context.queued_on is not None


def _drop_released(captured: list[Context]) -> None:
    for context in _owned(captured):
        state = None
        try:
            state = context.query()
        finally:
            if state != IDLE:
                captured.append(context)


@contextlib.contextmanager
def _logging_errors() -> Iterator[None]:
    """For where no caller is left to raise them to."""
    try:
        yield
    except Error as failure:
        if failure.code == ERROR_DATA:
            logging.getLogger("tensorkiln").error("%s", failure)


def _drop_orphans() -> None:
    with _logging_errors():
        _drop_released(_orphans)


def _close(idle: list[Context], captured: list[Context]) -> None:
    _orphans.extend(context for context in captured if context.kept)
    for context in idle + captured:
        if _is_queued(context):
            with _logging_errors():
                library.kiln_context_drain(context.handle)


@functools.cache
def _report_at_exit() -> None:
    """Registered late, so as to run before the handler that ends a library's CUDA context."""

    def report() -> None:
        for pool in list(_pools):
            with _logging_errors():
                pool.check()

    atexit.register(report)


class ContextPool:
    def __init__(self, engine: Handle, input_count: int, output_count: int) -> None:
        self.engine = engine
        self._counts = input_count, output_count
        self._idle: list[Context] = []
        self._captured: list[Context] = []
        self._next_sweep = 0.0
        weakref.finalize(self, _close, self._idle, self._captured).atexit = False
        _pools.add(self)
        _drop_orphans()

    def create(self) -> Context:
        return Context(new_context(self.engine), *self._counts)

    def identify(self, stream: int) -> Hashable:
        """Equal for two runs only if the second is sure to start after the first has ended."""
        if stream <= LEGACY_STREAM:
            return LEGACY_STREAM
        if number := library.kiln_engine_capture_id(self.engine, stream):
            return Capture(number, stream)
        return (stream, threading.get_ident()) if stream == PER_THREAD_STREAM else stream

    def take(self, stream: Hashable = None) -> Context:
        """For a run on a stream that `identify` named, or with None for one that waits."""
        now = time.monotonic()
        if now > self._next_sweep:
            self._sweep(now)
        try:
            context = self._idle.pop()
        except IndexError:
            context = self._find(stream)
        else:
            if context.queued_on != stream:
                self._idle.append(context)
                context = self._find(stream)
        context.queued_on = stream
        context.last_used = now
        return context

    def give(self, context: Context) -> None:
        # A graph may be replayed at any time, on any stream, so its context serves nothing else.
        (self._captured if type(context.queued_on) is Capture else self._idle).append(context)

    def _find(self, stream: Hashable) -> Context:
        if stream is not None:
            _report_at_exit()
            if context := _claim(self._captured if type(stream) is Capture else self._idle, stream):
                return context
        self._check_idle()
        return _claim(self._idle, None) or self.create()

    def _check_idle(self) -> None:
        for context in _owned(self._idle, _is_queued):
            try:
                context.query()
            finally:
                self._idle.insert(0, context)

    def _sweep(self, now: float) -> None:
        self._next_sweep = now + _SWEEP_SECONDS
        _drop_orphans()
        self.check()
        latest = max(self._idle[:], key=lambda context: context.last_used, default=None)

        def is_spare(context: Context) -> bool:
            is_old = now - context.last_used > IDLE_SECONDS
            return is_old and context is not latest and not _is_queued(context)

        list(_owned(self._idle, is_spare))

    def check(self) -> None:
        """Raises the error of a run or a replay that has ended."""
        self._check_idle()
        _drop_released(self._captured)

    def wait(self) -> None:
        for context in _owned(self._idle, _is_queued):
            try:
                library.kiln_context_drain(context.handle)
            finally:
                self._idle.insert(0, context)
        self.check()
