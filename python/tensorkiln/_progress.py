"""The progress bar that a terminal or a notebook shows during a build."""

import contextlib
import html
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from ._config import Progress

_WIDTH = 30
_REDRAW_SECONDS = 0.1

# Shows a stage's progress or, given None, takes it away.
_Screen = Callable[[tuple[str, int, int] | None], None]


def _terminal(state: tuple[str, int, int] | None) -> None:
    line = ""
    if state:
        stage, done, total = state
        line = f"{stage:20} [{'#' * (_WIDTH * done // total):{_WIDTH}}] {done}/{total}"
    # A Windows console may print escape codes rather than obey them.
    text = f"\r{line:79}\r" if sys.platform == "win32" else f"\r{line}\033[K"
    print(text, end="", file=sys.stderr, flush=True)


def _notebook() -> _Screen | None:
    """One output of the running cell, which is updated in place."""
    ipython = sys.modules.get("IPython")
    if not (ipython and hasattr(ipython.get_ipython(), "kernel")):
        return None
    output: Any = None

    def show(state: tuple[str, int, int] | None) -> None:
        nonlocal output
        text = markup = ""
        if state:
            stage, done, total = state
            text = f"{stage} {done}/{total}"
            markup = f'<progress value="{done}" max="{total}"></progress> {html.escape(text)}'
        content = {"text/plain": text, "text/html": markup}
        if output:
            output.update(content, raw=True)
        else:
            output = ipython.display.display(content, raw=True, display_id=True)

    return show


class _Bar:
    def __init__(self, screen: _Screen) -> None:
        self._screen = screen
        self._stage: str | None = None  # that is drawn
        self._drawn_at = 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        if done >= total:
            self.make_way()
        elif stage != self._stage or time.monotonic() - self._drawn_at > _REDRAW_SECONDS:
            self._screen((stage, done, total))
            self._stage, self._drawn_at = stage, time.monotonic()

    def make_way(self) -> None:
        if self._stage:
            self._screen(None)
        self._stage = None


@contextlib.contextmanager
def progress_or_bar(progress: Progress | None) -> Iterator[Progress | None]:
    screen = _notebook() or (_terminal if sys.stderr and sys.stderr.isatty() else None)
    if progress or not screen:
        yield progress
        return
    bar = _Bar(screen)
    try:
        yield bar
    finally:
        bar.make_way()
