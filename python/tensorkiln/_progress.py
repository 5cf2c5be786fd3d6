"""The progress bar that a terminal shows while a build works through its samples."""

import contextlib
import sys
from collections.abc import Iterator

from ._config import Progress

_STAGES = ("calibrating", "reading samples", "guarding accuracy")
_WIDTH = 30


class _Bar:
    is_drawn = False

    def draw(self, stage: str, done: int, total: int) -> None:
        if stage not in _STAGES or done >= total:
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
def progress_or_bar(progress: Progress | None) -> Iterator[Progress | None]:
    if progress or not (sys.stderr and sys.stderr.isatty()):
        yield progress
        return
    bar = _Bar()
    try:
        yield bar.draw
    finally:
        bar.clear()
