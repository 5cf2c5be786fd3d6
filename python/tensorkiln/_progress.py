"""The progress bar that a terminal shows while a build is slow."""

import contextlib
import sys
from collections.abc import Iterator

from ._config import Progress

_STAGES = ("calibrating", "reading samples", "guarding accuracy")
_WIDTH = 30


class _Bar:
    is_drawn = False

    def __init__(self, shows_all: bool) -> None:
        self._shows_all = shows_all

    def draw(self, stage: str, done: int, total: int) -> None:
        if not (self._shows_all or stage in _STAGES) or done >= total:
            self.clear()
            return
        filled = "#" * (_WIDTH * done // total)
        line = f"\r{stage:20} [{filled:{_WIDTH}}] {done}/{total}\033[K"
        print(line, end="", file=sys.stderr, flush=True)
        self.is_drawn = True

    def clear(self) -> None:
        if self.is_drawn:
            print("\r\033[K", end="", file=sys.stderr, flush=True)
        self.is_drawn = False


@contextlib.contextmanager
def progress_or_bar(
    progress: Progress | None, shows_all: bool = False
) -> Iterator[Progress | None]:
    if progress or not (sys.stderr and sys.stderr.isatty()):
        yield progress
        return
    bar = _Bar(shows_all)
    try:
        yield bar.draw
    finally:
        bar.clear()
