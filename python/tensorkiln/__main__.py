"""Starts the `kiln` command that the wheel holds."""

import os
import signal
import sys

from ._library import find_built


def main() -> None:
    # Python ignores SIGPIPE, and the command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.environ.setdefault("KILN_PYTHON", sys.executable)
    os.execv(find_built("kiln"), sys.argv)


if __name__ == "__main__":
    main()
