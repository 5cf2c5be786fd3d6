"""Handing the process over to another program."""

import os
import signal
import subprocess
import sys
from typing import NoReturn


def become(program: str, arguments: list[str]) -> NoReturn:
    """Runs `program` in this one's place. `arguments` begins with the name that it is given."""
    if sys.platform == "win32":
        # There execv would return to the shell at once. Ctrl-C reaches the child by itself.
        signal.signal(signal.SIGINT, lambda *_: None)
        status = subprocess.call(arguments, executable=program)
        sys.exit(status - (status >> 31 << 32))  # exit takes a signed number
    else:
        # Python ignores SIGPIPE, and the program would inherit that.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execv(program, arguments)
