"""Ctrl-C during a run. Python handles signals only between bytecodes, so a long run calls back."""

import contextlib
import threading
from collections.abc import Generator, Iterator

from ._library import Error, Handle, StopFunction, library

_raised: list[BaseException] = []  # by a signal's handler; only the main thread runs those


def _answers() -> Generator[bool, None, None]:
    """A function would meet the signal before its `try`; a generator resumes inside it."""
    while True:
        try:
            while True:
                yield bool(_raised)
        except GeneratorExit:
            return
        except BaseException as failure:
            _raised.append(failure)


class Watch:
    """Lets signals stop a context's runs."""

    def __init__(self, context: Handle) -> None:
        self._context = context
        self._thread = 0
        answers = _answers()
        next(answers)
        self._function = StopFunction(answers.send)

    def follow_thread(self) -> None:
        """Runs on other threads are left alone, since a call back would wait for the GIL."""
        thread = threading.get_ident()
        if thread != self._thread:
            is_main = thread == threading.main_thread().ident
            function = self._function if is_main else StopFunction()
            library.kiln_context_set_stop(self._context, function, None)
            self._thread = thread


def cause_of(failure: Error) -> BaseException:
    """What a signal's handler raised, if that is why the run failed."""
    if not _raised or threading.current_thread() is not threading.main_thread():
        return failure
    cause = _raised[0]
    _raised.clear()
    return cause


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    try:
        yield
    except Error as failure:
        raise cause_of(failure) from None
