"""The CPU's thread pool, as a process sees it. Each test has a process of its own."""

import os
import shutil
import subprocess
import sys
import textwrap

import pytest
from cuda_cases import linear

PRELUDE = """
import os, sys, time
import numpy as np
import tensorkiln as kiln

def threads():
    return set(os.listdir("/proc/self/task"))

def start(**options):
    '''An engine that has run, and the threads that it added.'''
    before = threads()
    engine = kiln.build(sys.argv[1], device="cpu", optimization_level=0, **options)
    engine.run(inputs)
    return engine, threads() - before

inputs = {"x": np.ones((256, 128), np.float32)}
"""

needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


@pytest.fixture
def run(tmp_path):
    model = tmp_path / "model.onnx"
    model.write_bytes(linear([256], 128, 128)[0].SerializeToString())

    def run(script, *wrapper):
        command = [*wrapper, sys.executable, "-c", PRELUDE + textwrap.dedent(script), model]
        return subprocess.check_output(command, text=True, timeout=120).split()

    return run


def test_idle_threads_sleep_and_end_with_the_engine(run):
    script = """
        engine, added = start(threads=3)
        time.sleep(1)
        for thread in added:
            print(open(f"/proc/self/task/{thread}/stat").read().rsplit(")")[-1].split()[0])
        del engine
        time.sleep(0.2)
        print(len(added & threads()))
    """
    assert run(script) == ["S", "S", "0"]


def test_a_forked_child_starts_threads_of_its_own(run):
    script = """
        engine, _ = start(threads=3)
        expected = engine.run(inputs)["y"]
        if os.fork():
            print(os.wait()[1], np.array_equal(engine.run(inputs)["y"], expected))
        else:
            print(np.array_equal(engine.run(inputs)["y"], expected), len(threads()), flush=True)
            del engine
            os._exit(0)
    """
    assert run(script) == ["True", "3", "0", "True"]


def test_a_small_layer_starts_no_thread(run, tmp_path):
    (tmp_path / "model.onnx").write_bytes(linear([2], 128, 8)[0].SerializeToString())
    assert run("inputs['x'] = inputs['x'][:2]\nprint(len(start(threads=3)[1]))") == ["0"]


@needs_two_cores
def test_affinity_sets_the_default_count(run):
    script = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\nprint(len(start()[1]))"
    assert run(script) == ["0"]


@needs_two_cores
@pytest.mark.parametrize(("quota", "added"), [(100000, "0"), (150000, "1")])
def test_a_container_quota_sets_the_default_count(run, quota, added):
    """The quota is a plain file, which only a mount namespace of the test's own sees."""
    mount = "mount -t tmpfs none /sys/fs/cgroup"
    namespace = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.call([*namespace, mount]):
        pytest.skip("needs a mount namespace")
    setup = f'{mount} && echo {quota} 100000 >/sys/fs/cgroup/cpu.max && exec "$@"'
    assert run("print(len(start()[1]))", *namespace, setup, "sh") == [added]
