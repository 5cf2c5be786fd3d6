"""Fixtures for every test: the devices, the command, and the folder of real models."""

import ctypes
import functools
import os
import signal
import subprocess
from pathlib import Path

import pytest

# ONNX Runtime reads this when it is imported, and otherwise sends events to its maker.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import tensorkiln as kiln
from gpu_driver import load_driver
from graphs import Graph

ROOT = Path(__file__).resolve().parent.parent


@functools.cache
def has_gpu():
    """Asks the driver, not Kiln, so that a fault in Kiln cannot turn GPU tests into skips."""
    try:
        driver = load_driver()
    except OSError:
        return False
    count = ctypes.c_int()
    return (
        not driver.cuInit(0)
        and not driver.cuDeviceGetCount(ctypes.byref(count))
        and count.value > 0
    )


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        for mark in "slow", "windows", "tensorrt_cpp":
            if item.get_closest_marker(mark) and mark not in config.option.markexpr:
                item.add_marker(pytest.mark.skip(reason=f"run with -m {mark}"))


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    """Keeps tests out of the user's cache, and lets child processes import this same package."""
    with pytest.MonkeyPatch.context() as patch:
        if "KILN_CACHE_DIR" not in os.environ:
            patch.setenv("KILN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PYTHONPATH", str(Path(kiln.__file__).parents[1]), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session", autouse=True)
def _interruptible():
    """A script's background jobs start with SIGINT ignored, and hand that on to their children."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=os.name == "nt")
def _links_or_a_skip():
    make_link = Path.symlink_to

    def checked(link, *arguments, **options):
        make_link(link, *arguments, **options)
        if not link.is_symlink() and not link.name.endswith("current"):  # pytest's own
            pytest.skip("Wine only pretends to make symbolic links")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "symlink_to", checked)
        yield


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def build_dir():
    return ROOT / ("build/windows" if os.name == "nt" else "build")


@pytest.fixture(scope="session")
def command(build_dir):
    """Runs `kiln` with the arguments given, and checks its exit status unless that is None."""

    def run(*arguments, status=0, timeout=300, **options):
        result = subprocess.run(
            [build_dir / "kiln", *map(str, arguments)],
            capture_output=True,
            text=True,
            timeout=timeout,
            **options,
        )
        assert status in (None, result.returncode), result.stdout + result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def models():
    """The folder of real models, which are other people's files and so not in the repository."""
    folder = os.environ.get("KILN_TEST_MODELS")
    if not folder or not Path(folder).is_dir():
        pytest.skip("KILN_TEST_MODELS does not name a folder of real models")
    return Path(folder)


@pytest.fixture(scope="session")
def nvrtc():
    """Skips a test that compiles CUDA kernels, if there is no compiler."""
    g = Graph()
    try:
        kiln.build(g.model(y=g.Neg(g.input("x", [1]))), device="cpu", target="sm_90")
    except kiln.Error as failure:
        if "needs NVRTC" not in str(failure):
            raise
        pytest.skip("needs NVRTC")
