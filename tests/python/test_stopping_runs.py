"""Ctrl-C, other signals and kiln_context_cancel end a long run."""

import contextlib
import ctypes
import signal
import subprocess
import sys
import threading

import numpy as np
import onnx.parser
import pytest

import tensorkiln as kiln
from graphs import Graph, random
from tensorkiln._library import library

FOREVER, X = np.array(2**40), random(64)
LOOP = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
    g (int64 n, float[64] a) => (float[64] y) {
        y = Loop(n, , a)<body = b(int64 i, bool c, float[64] x) => (bool d, float[64] o) {
            d = Identity(c) o = Sin(x) }> }""")


@pytest.fixture(scope="module")
def loop(device):
    return kiln.build(LOOP, device=device, optimization_level=0)


@contextlib.contextmanager
def from_another_thread(handler, seconds=0.05):
    """As Windows delivers Ctrl-C."""

    def interrupt(delay):
        while not is_over.wait(delay):
            signal.raise_signal(signal.SIGINT)
            delay = 0.3

    earlier, is_over = signal.signal(signal.SIGINT, handler), threading.Event()
    thread = threading.Thread(target=interrupt, args=[seconds])
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
        signal.signal(signal.SIGINT, earlier)


@contextlib.contextmanager
def from_a_timer(handler, seconds=0.05):
    earlier = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, seconds, 0.3)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


alarm = from_another_thread if sys.platform == "win32" else from_a_timer


def assert_works_on(loop):
    np.testing.assert_allclose(loop.run({"n": np.array(1), "a": X})["y"], np.sin(X), atol=1e-5)


@pytest.mark.parametrize(
    "start",
    [
        lambda loop: loop.run({"n": FOREVER, "a": X}),
        lambda loop: loop.run({"n": 2**40, "a": X}),
        lambda loop: loop.bench({"n": 1, "a": X}, seconds=1000, streams=2),
        lambda loop: loop.profile({"n": FOREVER, "a": X}),
    ],
    ids=["small", "general", "bench", "profile"],
)
def test_control_c_stops_a_loop(loop, start):
    with alarm(signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        start(loop)
    assert_works_on(loop)


def test_a_handler_that_returns_lets_the_run_go_on(loop):
    calls = []

    def handler(*_):
        calls.append(True)
        if len(calls) == 2:
            raise TimeoutError

    with alarm(handler), pytest.raises(TimeoutError):
        loop.run({"n": FOREVER, "a": X})


def test_a_chain_of_large_kernels_stops_part_way():
    g = Graph()
    y = x = g.input("x", ["n", "n"])
    for _ in range(100):
        y = g.MatMul(y, x)
    engine = kiln.build(g.model(y=y), device="cpu", threads=1, optimization_level=0)
    x, y = np.eye(1536, dtype=np.float32), np.zeros((1536, 1536), np.float32)
    with alarm(signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        engine.run({"x": x}, {"y": y})
    assert not y.any()


def test_another_thread_cancels_through_the_c_call(loop):
    assert_works_on(loop)
    context = loop._pool.take()
    loop._pool.give(context)
    cancel = library.unchecked("kiln_context_cancel")
    threading.Timer(0.05, cancel, [ctypes.c_void_p(context.handle._as_parameter_.value)]).start()
    with pytest.raises(kiln.Error, match="cancelled") as failure:
        loop.run({"n": FOREVER, "a": X})
    assert failure.value.code == 8
    assert_works_on(loop)


def test_control_c_stops_the_command(loop, device, tmp_path):
    loop.save(tmp_path / "loop.plan")
    np.save(tmp_path / "n.npy", FOREVER)
    np.save(tmp_path / "a.npy", X)
    arguments = f"run loop.plan --device {device} --input n=n.npy --input a=a.npy".split()
    if sys.platform == "win32":
        pytest.skip("Ctrl-C comes from a console, which tests/windows gives the command")
    with subprocess.Popen([sys.executable, "-m", "tensorkiln", *arguments], cwd=tmp_path) as child:
        with pytest.raises(subprocess.TimeoutExpired):
            child.wait(1)
        child.send_signal(signal.SIGINT)
        assert child.wait(60) == -signal.SIGINT
