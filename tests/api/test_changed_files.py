"""Whatever becomes of the files that an engine came from, it neither crashes nor lies."""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from graphs import Graph, random
from tensorkiln._config import Config
from tensorkiln._engine import read_network
from tensorkiln._library import WriteFunction, library

X, W = random(2, 128), random(128, 128)
INPUTS = {"x": X, "axes": np.int64([1])}
OPTIONS = {"optimization_level": 0, "fix_input": {"axes": 1}}
CHANGED = "was overwritten after it was read"


def model(weights=W):
    g = Graph()
    product = g.MatMul(g.input("x", [2, 128]), weights)
    return g.model(y=g.ReduceSum(product, g.input("axes", [1], np.int64)))


def assert_right(engine, weights=W):
    expected = (X @ weights).sum(1, keepdims=True)
    np.testing.assert_allclose(engine.run(INPUTS)["y"], expected, atol=1e-3)


def rewrite(path):
    """In place, and with the same size and times."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(64))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate(path):
    path.write_bytes(b"")


def replace(path):
    path.with_name("new").write_bytes(b"other")
    path.with_name("new").rename(path)


def then_delete(change):
    return lambda path: (change(path), path.unlink())


def once_moved(change):
    return lambda path: change(path.rename(path.with_name("moved")))


HARMLESS = {
    "deleted": os.remove,
    "replaced": replace,
    "touched": os.utime,
    "made private": lambda path: path.chmod(0o600),
    "written again": lambda path: path.write_bytes(path.read_bytes()),
}
HARMFUL = {
    "rewritten": rewrite,
    "truncated": truncate,
    "rewritten and deleted": then_delete(rewrite),
    "truncated and deleted": then_delete(truncate),
    "moved and rewritten": once_moved(rewrite),
    "moved and truncated": once_moved(truncate),
}
CHANGES = HARMLESS | HARMFUL


def write_files(folder, name, device="cpu"):
    """Returns what to open, and the file that holds the weights."""
    external = name == "model.data"
    onnx.save(model(), folder / "model.onnx", save_as_external_data=external, location="model.data")
    if name != "model.plan":
        return folder / "model.onnx", folder / name
    kiln.build(folder / "model.onnx", device=device, **OPTIONS).save(folder / name)
    return folder / name, folder / name


def open_engine(path, device="cpu", **options):
    opener = kiln.load if path.suffix == ".plan" else kiln.build
    return opener(path, device=device, **OPTIONS, **options)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["model.onnx", "model.data", "model.plan"])
def test_an_engine_runs_on_and_saves_its_own_weights_or_none(tmp_path, name, change, device):
    source, holder = write_files(tmp_path, name, device)
    engine = open_engine(source, device)
    CHANGES[change](holder)
    assert_right(engine)
    assert engine.describe()["kernels"]
    refitted = engine.refit(model(-W))
    assert_right(kiln.load(refitted.to_bytes(), device=device), -W)

    saved = tmp_path / "saved"
    saved.write_bytes(b"old")
    if change in HARMLESS:
        engine.save(saved)
        assert saved.read_bytes() == engine.to_bytes()
        assert_right(kiln.load(saved, device=device))
    else:
        for save in (engine.to_bytes, lambda: engine.save(saved), lambda: pickle.dumps(engine)):
            with pytest.raises(kiln.Error, match=f"{name} {CHANGED}"):
                save()
        assert saved.read_bytes() == b"old"
        assert not list(tmp_path.glob(".kiln-*"))


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["model.onnx", "model.data"])
def test_a_network_that_is_built_later(tmp_path, name, change):
    source, holder = write_files(tmp_path, name)
    network, config = read_network(source), Config({"device": "cpu", **OPTIONS})
    CHANGES[change](holder)
    if change in HARMLESS:
        assert_right(kiln.Engine(config.make_engine(library.kiln_build, network)))
    else:
        with pytest.raises(kiln.Error, match=f"{name} {CHANGED}"):
            config.make_engine(library.kiln_build, network)


@pytest.mark.parametrize("change", [rewrite, truncate])
@pytest.mark.parametrize("name", ["model.onnx", "model.data", "model.plan"])
def test_a_file_that_changes_during_a_build_or_load(tmp_path, name, change):
    source, holder = write_files(tmp_path, name)
    os.utime(holder, (0, 0))

    class Meddler:
        def log(self, _level, message):
            if message.startswith("using the CPU"):
                change(holder)
                os.utime(holder)

    with pytest.raises(kiln.Error, match=f"{name} {CHANGED}"):
        open_engine(source, logger=Meddler())


@pytest.mark.parametrize("change", [rewrite, truncate])
def test_a_file_that_changes_during_a_save(tmp_path, change):
    source, holder = write_files(tmp_path, "model.data")
    engine, parts = open_engine(source), []

    def write(_user, data, size, _total):
        if not parts:
            change(holder)
        parts.append(bytes((ctypes.c_char * size).from_address(data)))
        return 0

    with pytest.raises(kiln.Error, match=CHANGED):
        library.kiln_engine_save_stream(engine._handle, WriteFunction(write), None)


@pytest.mark.parametrize("flags", [[], ["-X", "faulthandler"]])
def test_a_fault_in_the_programs_own_mapping_is_still_its_own(tmp_path, flags):
    source, _ = write_files(tmp_path, "model.plan")
    program = f"""
import mmap, resource, tempfile, tensorkiln
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
engine = tensorkiln.load({str(source)!r}, device="cpu")
file = tempfile.TemporaryFile()
file.truncate(8192)
pages = mmap.mmap(file.fileno(), 0)
file.truncate(0)
pages[0]
"""
    result = subprocess.run([sys.executable, *flags, "-c", program], capture_output=True)
    assert result.returncode == -signal.SIGBUS
    assert (b"Bus error" in result.stderr) == bool(flags)


def test_a_plan_may_be_saved_over_itself(tmp_path):
    plan, _ = write_files(tmp_path, "model.plan")
    engine = open_engine(plan)
    engine.save(plan)
    engine.save(plan)
    assert_right(open_engine(plan))


def test_a_plan_in_memory_is_copied_only_if_it_could_change():
    engine = kiln.build(model(), device="cpu", **OPTIONS)
    plan = engine.to_bytes()
    references = sys.getrefcount(plan)
    with memoryview(plan) as view:
        borrower = kiln.load(view, device="cpu")
    assert sys.getrefcount(plan) == references + 1
    assert borrower.to_bytes() == plan
    del borrower
    assert sys.getrefcount(plan) == references

    buffer = bytearray(plan)
    copier = kiln.load(buffer, device="cpu")
    buffer[:] = b"\xff" * (len(plan) + 1)
    assert copier.to_bytes() == plan


def test_to_bytes_makes_one_copy():
    g = Graph()
    engine = kiln.build(
        g.model(y=g.Add(g.input("x", [1 << 20]), random(1 << 20))),
        device="cpu",
        optimization_level=0,
    )
    tracemalloc.start()
    try:
        size = len(engine.to_bytes())
        assert tracemalloc.get_traced_memory()[1] < 1.2 * size
    finally:
        tracemalloc.stop()


def test_a_writer_cancels_a_save():
    engine = kiln.build(model(), device="cpu", **OPTIONS)
    with pytest.raises(kiln.Error, match="the save was cancelled"):
        library.kiln_engine_save_stream(engine._handle, WriteFunction(lambda *_: 1), None)
