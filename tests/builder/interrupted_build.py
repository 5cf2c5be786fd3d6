"""Compiles the process's first kernel under a rain of signals, which its own handlers must get."""

import os
import signal
import sys
import tempfile
import threading

import onnx.parser

import tensorkiln as kiln

MODEL = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
    g (float[4] x) => (float[4] y) { y = Neg(x) }""")
caught, is_over = set(), threading.Event()


def interrupt():
    while not is_over.wait(0.005):
        if sys.platform == "win32":
            os.kill(0, signal.CTRL_C_EVENT)  # to the console that the test made
        else:
            os.kill(os.getpid(), signal.SIGINT)
            os.kill(os.getpid(), signal.SIGTERM)


for number in signal.SIGINT, signal.SIGTERM:
    signal.signal(number, lambda number, _: caught.add(number))
thread = threading.Thread(target=interrupt)
with tempfile.TemporaryDirectory() as os.environ["KILN_CACHE_DIR"]:
    thread.start()
    try:
        kiln.build(MODEL, device="cpu", target="sm_90")
    finally:
        is_over.set()
        thread.join()
print("built, and caught", *sorted(signal.Signals(number).name for number in caught))
