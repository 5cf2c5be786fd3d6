"""Keyword arguments as a kiln_config."""

import contextlib
import ctypes
import functools
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ._library import (
    BatchFunction,
    COption,
    Error,
    Handle,
    KeepFunction,
    LogFunction,
    ProgressFunction,
    decode,
    encode,
    library,
    listed,
)
from ._samples import BatchReader

Shape = Sequence[int]
Profile = Mapping[str, int | Shape | Sequence[Shape] | str]
Progress = Callable[[str, int, int], object]

_LEVELS = {1: logging.WARNING, 2: logging.INFO, 3: logging.DEBUG}


@functools.cache
def _options() -> dict[str, COption]:
    rows = listed(library.kiln_option_at)
    return {row.contents.key.decode().replace("-", "_"): row.contents for row in rows}


def encode_path(path: str | os.PathLike[str]) -> bytes:
    return os.fsencode(os.path.expanduser(path))


def _is_list(value: object) -> bool:
    return (
        not isinstance(value, str | bytes | type | np.dtype)
        and getattr(value, "ndim", 1) > 0
        and hasattr(value, "__len__")
    )


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, type):
        return value.__name__
    if type(value).__module__ == "torch" and type(value).__name__ == "dtype":
        return str(value).removeprefix("torch.")
    return ",".join(map(_text, value)) if _is_list(value) else str(value)


def shape_text(shape: Any) -> str:
    if not _is_list(shape):
        return str(shape)
    parts = list(map(shape_text, shape))
    is_range = any(map(_is_list, shape)) or any("x" in part for part in parts)
    return ("," if is_range else "x").join(parts)


def is_bare_shape(value: Any) -> bool:
    """Sizes or a range of them, rather than a list of profiles or of NAME=SHAPE."""
    return (
        _is_list(value)
        and any(
            not isinstance(item, Mapping) and not (isinstance(item, str) and "=" in item)
            for item in value
        )
        and not all(isinstance(item, str) for item in value)
    )


def _image_text(image: Any) -> str:
    return ":".join(map(_text, image)) if _is_list(image) else str(image)


class Config(Handle):
    """The options of one build or load, with its callbacks."""

    def __init__(
        self,
        options: Mapping[str, Any],
        log: Callable[[int, str], object] | None = None,
        progress: Progress | None = None,
    ) -> None:
        super().__init__(library.kiln_config_create, library.kiln_config_release)
        self._callbacks = Callbacks(log, progress)
        self._functions = (
            LogFunction(self._callbacks.on_log),
            ProgressFunction(self._callbacks.on_progress),
        )
        library.kiln_config_set_logger(self, self._functions[0], None)
        library.kiln_config_set_progress(self, self._functions[1], None)
        self._reader: BatchReader | None = None
        self._keepers: list[object] = []
        for keyword, value in options.items():
            if value is not None:
                self.set(keyword, value)

    def set(self, keyword: str, value: Any) -> None:
        """A mapping gives NAME=VALUE for each item, and a list repeats an option that allows it."""
        if keyword == "calibration":
            self._reader = BatchReader(value)
            for path in self._reader.paths:
                library.kiln_config_add_input_file(self, os.fsencode(path))
            self.set_batches(self._reader, self._reader.expected)
            return
        keyword = "shape" if keyword == "shapes" else keyword
        option = _options().get(keyword)
        if option is None:
            raise Error(f"there is no option {keyword!r}; the options are {', '.join(_options())}")
        if isinstance(value, Mapping):
            as_text = {"shape": shape_text, "image_input": _image_text}.get(keyword, _text)
            for name, item in value.items():
                library.kiln_config_set(self, option.key, encode(f"{name}={as_text(item)}"))
        elif keyword == "shape" and is_bare_shape(value):
            library.kiln_config_set(self, option.key, encode(shape_text(value)))
        elif option.repeatable and _is_list(value):
            for item in value:
                self.set(keyword, item)
        elif option.value_hint == b"FILE":
            library.kiln_config_set(self, option.key, encode_path(_text(value)))
        else:
            library.kiln_config_set(self, option.key, encode(_text(value)))

    def set_batches(self, next_batch: Callable[[list[str], Any], bool], expected: int = 0) -> None:
        """`next_batch(names, tensors)` fills in the CTensors, or returns False at the end."""
        callbacks = self._callbacks

        def on_batch(_user: int, count: int, names: Any, tensors: Any) -> int:
            given = callbacks.call(next_batch, [decode(name) for name in names[:count]], tensors)
            return -1 if given is None else int(given)

        self._batch_function = BatchFunction(on_batch)
        library.kiln_config_set_calibration(self, self._batch_function, None, expected)

    def set_cache(
        self,
        setter: Callable[..., None],
        content: bytes,
        keep: Callable[[bytes], object] | None = None,
    ) -> None:
        """Gives a cache in memory. `keep` receives what the build makes of it."""
        callbacks = self._callbacks

        def on_save(_user: int, data: int, size: int) -> None:
            if keep:
                callbacks.call(keep, ctypes.string_at(data, size))

        self._keepers.append(KeepFunction(on_save))
        setter(self, content, len(content), self._keepers[-1], None)

    def make_engine(self, create: Callable[..., None], *arguments: object) -> Handle:
        """Calls `create(*arguments, config, &engine)`."""
        with self._callbacks.watching():
            try:
                return Handle(create, library.kiln_engine_release, *arguments, self)
            except Error as failure:
                if not (self._reader and self._reader.source):
                    raise
                raise Error(f"{self._reader.source}: {failure}", failure.code) from None


class Callbacks:
    """An exception cannot cross C, so it is kept while the call is cancelled, and raised after."""

    def __init__(
        self, log: Callable[[int, str], object] | None = None, progress: Progress | None = None
    ) -> None:
        self._log = log or logging.getLogger("tensorkiln").log
        self._progress = progress
        self._failure: BaseException | None = None

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return function(*arguments)
        except BaseException as failure:
            self._failure = self._failure or failure
            return None

    def _is_shown(self, level: int) -> bool:
        logger = getattr(self._log, "__self__", None)
        return not isinstance(logger, logging.Logger) or logger.isEnabledFor(level)

    def on_log(self, _user: int, level: int, message: bytes) -> None:
        make_way = getattr(self._progress, "make_way", None)  # a bar's
        if make_way and self._is_shown(_LEVELS[level]):
            self.call(make_way)
        self.call(self._log, _LEVELS[level], message.decode(errors="replace"))

    def on_progress(self, _user: int, stage: bytes, done: int, total: int) -> bool:
        if self._progress and not self._failure:
            self.call(self._progress, stage.decode(), done, total)
        return self._failure is not None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Treats Ctrl-C, which would otherwise be lost inside a callback, as such an exception."""
        handler = signal.getsignal(signal.SIGINT)
        with contextlib.ExitStack() as stack:
            stack.callback(self._raise_failure)
            if callable(handler) and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGINT, functools.partial(self.call, handler))
                stack.callback(signal.signal, signal.SIGINT, handler)
            yield

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure from None
