"""Every family of CUDA kernels under compute-sanitizer, which sees stray reads and races."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import general_cases
import pytest
from cases import CASES, make
from chain_cases import CHAINS
from cuda_cases import PRODUCTS, SELF_ATTENTIONS
from sparse_cases import SPARSE
from tactics import verify
from test_compile_for_cuda import CASE_OF_FAMILY

from graphs import Graph

OF_FAMILIES = sorted({case for case, _ in CASE_OF_FAMILY.values()})
# The prologue in which wgmma scales by channel, clusters of recurrent blocks, a bias that comes by
# TMA, patches of one line, and what joins products: moments, gates, excitations and
# attention.
RARER_PATHS = [
    "gated",
    "gated_narrow",
    "dense_layer",
    "wide_recurrence",
    "attention_with_a_computed_bias",
    "sound",
    "norm_on_branch",
    "gated_layer",
    "windows",
    "group_normed",
    "excited",
    "excited_wide",
    "expanded",
    "expanded_and_excited",
    "chained_bottlenecks",
    "chained_perceptron",
    "narrow_strided",
    "pooled_stem",
    "separable",
]
WITH_SPARSITY = ["sparse_encoder", "sparse_window"]
# Sorts with a floor, and FFMA's recurrent weights beyond the chip.
IN_FP32 = ["sparse_suppression", "wide_recurrence"]
FOR_OLDER_CARDS = [
    "long_depth",
    "odd_filters",
    "short_last_group",
    "uneven_window",
    "attention_with_a_mask",
]
RUNS = [
    *((case, "sm_90", "fp16") for case in OF_FAMILIES + RARER_PATHS + WITH_SPARSITY),
    *((case, "sm_90", "fp32") for case in IN_FP32),
    *((case, features, "fp16") for case in FOR_OLDER_CARDS for features in ("sm_75", "sm_80")),
]
# Kernels that only large shapes or a cache reach, as the tests that run them.
OTHER_TESTS = {
    "test_paged_attention.py": "grouped or nonsense or one_long",
    "test_cuda_attention.py": "among_many_keys or more_items or keep_to_themselves or slices_with",
    "test_cuda_recurrent.py": "spread_over_the_card and sm_90",
}
KNOWN_FINDING = ("racecheck", "wide_recurrence", "fp16")


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize(("case", "features", "precision"), RUNS)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_the_sanitizer_finds_nothing(tool, case, features, precision, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    command = [*sanitizer, sys.executable, __file__, case, features, precision]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    if (tool, case, precision) == KNOWN_FINDING and "Race reported" in result.stdout:
        pytest.xfail("racecheck misses the mbarrier that orders a step's shares after the last's")
    assert result.returncode == 0, result.stdout[:5000] + result.stderr[-5000:]
    assert re.search("SUMMARY: 0 (errors|hazards)", result.stdout)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("file", OTHER_TESTS)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_the_sanitizer_finds_nothing_in_other_tests(tool, file):
    tests = [Path(__file__).with_name(file), "-m", "gpu"]
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    command = [*sanitizer, sys.executable, "-m", "pytest", *tests, "-k", OTHER_TESTS[file]]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout[:5000] + result.stderr[-5000:]
    assert re.search("SUMMARY: 0 (errors|hazards)", result.stdout)


def model_and_inputs(name):
    if name.startswith("chained_"):
        return CHAINS[name.removeprefix("chained_")]()
    if name in PRODUCTS:
        return PRODUCTS[name]()
    if name in SELF_ATTENTIONS:
        return SELF_ATTENTIONS[name]()
    if name in SPARSE:
        return SPARSE[name]()
    if name in CASES:
        return make(name, Graph(), dynamic=False)[:2]
    return general_cases.build(getattr(general_cases, name))


if __name__ == "__main__":
    case, features, precision = sys.argv[1:]
    options = {"optimization_level": 2, "max_features": features, "sparsity": "enable"}
    verify(*model_and_inputs(case), "cuda", precision, **options)
