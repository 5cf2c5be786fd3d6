"""Runs a few of the GPU's tests without one, and checks that the double notices broken kernels."""

import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
GENERAL = HERE.parent / "kernels/test_cuda_general.py"


@pytest.fixture
def on_the_double(build_dir):
    if not (build_dir / "cuda_double/libcuda.so.1").exists():
        pytest.skip("needs the CUDA double: build the target cuda_double")

    def run(*arguments, timeout=600):
        command = [HERE / "run", sys.executable, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False)

    return run


def test_some_general_kernels(on_the_double):
    names = [
        f"test_every_fp16_tactic[{case}]" for case in ("borders", "expectations", "instance_norm")
    ]
    names += [f"test_every_tactic[{case}]" for case in ("integers", "scatters", "suppression")]
    result = on_the_double("-m", "pytest", "-q", *(f"{GENERAL}::{name}" for name in names))
    assert f"{len(names)} passed" in result.stdout, result.stdout


def test_sparse_kernels(on_the_double, monkeypatch):
    monkeypatch.setenv("KILN_DOUBLE_MULTIPROCESSORS", "2")
    test = HERE.parent / "kernels/test_cuda_sparse.py::test_the_likeliest_tactics"
    names = [f"{test}[sparse_{name}-fp16]" for name in ("encoder", "window")]
    result = on_the_double("-m", "pytest", "-q", *names)
    assert f"{len(names)} passed" in result.stdout, result.stdout


def test_chains_and_the_choices_of_the_whole_network(on_the_double, monkeypatch):
    monkeypatch.setenv("KILN_DOUBLE_MULTIPROCESSORS", "2")
    files = [HERE.parent / "kernels/test_cuda_chains.py", HERE.parent / "builder/test_tuner.py"]
    names = "any_count_of_rows or an_overflow or outlasts or while_later"
    result = on_the_double("-m", "pytest", "-q", *files, "-k", names)
    assert "4 passed" in result.stdout, result.stdout


def test_failures_and_wild_indices_do_no_damage(on_the_double, monkeypatch):
    monkeypatch.setenv("KILN_DOUBLE_MEGABYTES", "64")
    names = "any_allocation_may_fail or a_full_gpu or a_saved_plan_keeps_its_checks"
    marks = "gpu or (gpu and slow)"
    result = on_the_double("-m", "pytest", "-qs", HERE.parent / "api", "-k", names, "-m", marks)
    assert "3 passed" in result.stdout, result.stdout
    assert ", device 0\n" in result.stdout, "a failed allocation leaked device memory"


def test_streams_captures_and_stopping(on_the_double):
    files = ["driver/test_streams_and_captures.py", "python/test_stopping_runs.py"]
    files += [
        "python/test_fingerprint.py",
        "state/test_graphs.py::test_addresses_that_come_back_get_a_graph_of_their_own",
        "state/test_graphs.py::test_replays_add_to_a_caches_length",
    ]
    result = on_the_double("-m", "pytest", "-q", "-m", "gpu", *(HERE.parent / f for f in files))
    assert result.returncode == 0, result.stdout
    assert "skipped" not in result.stdout


@pytest.mark.slow
def test_all_general_kernels(on_the_double):
    result = on_the_double("-m", "pytest", "-q", GENERAL, timeout=3600)
    assert result.returncode == 0, result.stdout
    assert "skipped" not in result.stdout


@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        ("p.data[threadIdx.x] = __shfl_xor_sync(~0u, 1, 1); __syncthreads();", "ran"),
        ("p.data[threadIdx.x + 1] = 0;", "illegal address"),
        ("*(uint4 *)(p.data + 1) = {};", "misaligned"),
        ('if (threadIdx.x < 32) asm volatile("bar.sync 1, 64;");', "deadlock"),
        ('asm volatile("brkpt;");', "does not know brkpt"),
    ],
)
def test_the_double_reports(on_the_double, body, verdict):
    assert verdict in on_the_double(HERE / "launch_one.py", body).stdout
