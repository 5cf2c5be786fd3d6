"""NVRTC leaves the host program's signal handlers and limits as they are."""

import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import tensorkiln as kiln
from graphs import Graph

pytestmark = [
    pytest.mark.usefixtures("nvrtc"),
    pytest.mark.skipif(sys.platform == "win32", reason="tests/windows gives a build its Ctrl-C"),
]


def test_signals_reach_the_programs_own_handlers():
    script = Path(__file__).with_name("interrupted_build.py")
    child = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert (child.returncode, child.stdout) == (0, "built, and caught SIGINT SIGTERM\n")


def test_a_limit_on_processor_time_stays(tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    before, g = resource.getrlimit(resource.RLIMIT_CPU), Graph()
    limit = (10**6 if before[1] == resource.RLIM_INFINITY else before[1] - 1, before[1])
    resource.setrlimit(resource.RLIMIT_CPU, limit)
    try:
        kiln.build(g.model(y=g.Neg(g.input("x", [4]))), device="cpu", target="sm_90")
        assert resource.getrlimit(resource.RLIMIT_CPU) == limit
    finally:
        resource.setrlimit(resource.RLIMIT_CPU, before)


ON_MANY_THREADS = """
import resource, sys
import tensorkiln as kiln

stack = resource.getrlimit(resource.RLIMIT_STACK)
options = {"device": "cpu", "target": "sm_90", "optimization_level": 0, "threads": sys.argv[2]}
kiln.build(sys.argv[1], **options).save(sys.argv[3])
assert resource.getrlimit(resource.RLIMIT_STACK) == stack
print("kiln-library" in open("/proc/self/maps").read())
"""


def test_copies_of_nvrtc_compile_what_one_does(tmp_path, monkeypatch):
    g = Graph()
    outputs = {f"y{n}": g.Neg(g.input(f"x{n}", [n])) for n in range(1, 51)}
    onnx.save(g.model(**outputs), tmp_path / "m.onnx")

    def build(threads, cache):
        monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / cache))
        plan = tmp_path / "m.plan"
        command = [sys.executable, "-c", ON_MANY_THREADS, tmp_path / "m.onnx", str(threads), plan]
        return subprocess.check_output(command, text=True, timeout=300), plan.read_bytes()

    had_copies, plan = build(16, "first")
    assert had_copies == "True\n"
    assert build(16, "first") == build(2, "second") == ("False\n", plan)


AFTER_KILN = """
import _ctypes, ctypes, os, re, sys
from tensorkiln._library import library
import tensorkiln as kiln

kiln.build(sys.argv[1], device="cpu", target="sm_90")
nvrtc = ctypes.CDLL(re.search(r"/.*libnvrtc\\.so.*", open("/proc/self/maps").read())[0])
for kiln_library in library._shared, library._holding:
    _ctypes.dlclose(kiln_library._handle)
program = ctypes.c_void_p()
nvrtc.nvrtcCreateProgram(ctypes.byref(program), b"__global__ void k() {}", b"k.cu", 0, None, None)
os._exit(nvrtc.nvrtcCompileProgram(program, 0, None))
"""


def test_the_program_can_use_nvrtc_after_it_has_closed_kiln(tmp_path, monkeypatch):
    g = Graph()
    onnx.save(g.model(y=g.Neg(g.input("x", [4]))), tmp_path / "m.onnx")
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    subprocess.run([sys.executable, "-c", AFTER_KILN, tmp_path / "m.onnx"], check=True, timeout=300)
