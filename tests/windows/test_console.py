"""In a terminal, where Wine gives a program a console."""

import contextlib
import os
import pty
import select
import shutil

import numpy as np
import pytest

import tensorkiln as kiln
from python.test_stopping_runs import FOREVER, LOOP, X
from windows.wine import BUILT, ROOT, environment, windows_path

pytestmark = pytest.mark.windows


def in_a_console(folder, *words, interrupt_at=None):
    """What it drew, and its exit status. Ctrl-C is typed once `interrupt_at` has been drawn."""
    child, screen = pty.fork()
    if not child:
        os.chdir(folder)
        os.execvpe("wine", ["wine", *map(str, words)], environment())
    drawn = b""
    with contextlib.suppress(OSError):  # how a terminal ends
        while select.select([screen], [], [], 120)[0] and (more := os.read(screen, 1 << 16)):
            drawn += more
            if interrupt_at and interrupt_at in drawn:
                os.write(screen, b"\x03")
                interrupt_at = None
    os.close(screen)
    return drawn.decode(), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_build_draws_its_bar_and_any_letters(unzipped, tmp_path):
    shutil.copy(ROOT / "examples/digits/digits.onnx", tmp_path)
    line = unzipped / "bin/kiln.exe", "build", "digits.onnx", "-o", "цифры.plan"
    drawn, status = in_a_console(tmp_path, *line)
    assert status == 0
    assert "optimising" in drawn and "цифры.plan" in drawn


@pytest.mark.usefixtures("python")
def test_control_c_stops_pips_command(tmp_path):
    kiln.build(LOOP, device="cpu").save(tmp_path / "loop.plan")
    np.savez(tmp_path / "inputs.npz", n=FOREVER, a=X)
    line = BUILT / "python/Scripts/kiln.exe", "run", "loop.plan", "--input", "inputs.npz"
    drawn, status = in_a_console(tmp_path, *line, interrupt_at=b"driver")
    assert status in (0xC000013A % 256, 0), drawn  # STATUS_CONTROL_C_EXIT, for which Wine has 0
    assert "Traceback" not in drawn


@pytest.mark.usefixtures("python")
def test_control_c_is_the_programs_own_while_nvrtc_starts(tmp_path):
    script = windows_path(ROOT / "tests/builder/interrupted_build.py")
    drawn, status = in_a_console(tmp_path, BUILT / "python/python.exe", script)
    assert status == 0 and "SIGINT" in drawn and "Traceback" not in drawn, drawn
