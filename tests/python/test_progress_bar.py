"""What a build shows of its progress, in a terminal and in a notebook."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

DIGITS = Path(__file__).parents[2] / "examples/digits/digits.onnx"
BUILD = (
    f"import tensorkiln as kiln; kiln.build({str(DIGITS)!r}, device='cpu', optimization_level=0%s);"
)


def in_a_terminal(code):
    screen, terminal = pytest.importorskip("pty").openpty()
    drawn = b""
    with subprocess.Popen([sys.executable, "-c", code], stderr=terminal) as child:
        os.close(terminal)
        with contextlib.suppress(OSError):  # how a terminal ends
            while more := os.read(screen, 1 << 16):
                drawn += more
    os.close(screen)
    assert child.returncode == 0, drawn
    return drawn


def test_a_terminal_shows_each_stage_and_is_left_clean():
    drawn = in_a_terminal(BUILD % "")
    assert b"optimising" in drawn
    assert b"making kernels" in drawn
    assert drawn.endswith(b"\r\033[K")


def test_a_message_gets_a_line_of_its_own():
    logged = "import logging; logging.basicConfig(level=logging.DEBUG); "
    lines = in_a_terminal(logged + BUILD % "").split(b"\r\n")[:-1]
    assert lines
    assert all(line.split(b"\r\033[K")[-1].startswith((b"INFO", b"DEBUG")) for line in lines)


def test_a_pipe_and_a_callback_get_no_bar():
    assert not subprocess.run([sys.executable, "-c", BUILD % ""], capture_output=True).stderr
    assert not in_a_terminal(BUILD % ", progress=lambda *_: None")


def test_a_notebook_shows_one_output_that_is_updated_and_then_emptied(tmp_path, monkeypatch):
    pytest.importorskip("ipykernel")
    from jupyter_client.manager import KernelManager

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    manager.start_kernel()
    client, messages = manager.client(), []
    try:
        client.start_channels()
        client.wait_for_ready(120)
        client.execute_interactive(BUILD % "", output_hook=messages.append, timeout=120)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    shown = [message for message in messages if "display_data" in message["msg_type"]]
    assert [message["msg_type"] for message in shown].count("display_data") == 1
    pages = [message["content"]["data"]["text/html"] for message in shown]
    assert any("<progress" in page and "making kernels" in page for page in pages)
    assert pages[-1] == ""
