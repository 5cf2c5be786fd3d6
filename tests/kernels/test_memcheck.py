"""Every family of CUDA kernels under compute-sanitizer, which also sees stray reads."""

import shutil
import subprocess
import sys

import pytest
from cases import make
from cuda_cases import PRODUCTS
from tactics import verify
from test_compile_for_cuda import CASE_OF_FAMILY

from graphs import Graph

MEMCHECK = ["compute-sanitizer", "--tool", "memcheck", "--error-exitcode", "1"]
# These reach the prologue in which wgmma scales its input by channel.
SCALED = ["gated", "gated_narrow", "dense_layer"]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which(MEMCHECK[0]), reason="needs compute-sanitizer")
@pytest.mark.parametrize("case", sorted({case for case, _ in CASE_OF_FAMILY.values()}) + SCALED)
def test_memcheck_is_clean(case, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    result = subprocess.run(
        [*MEMCHECK, sys.executable, __file__, case], capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stdout[:5000] + result.stderr[-5000:]
    assert "ERROR SUMMARY: 0 errors" in result.stdout


if __name__ == "__main__":
    name = sys.argv[1]
    model, inputs, *_ = PRODUCTS[name]() if name in SCALED else make(name, Graph(), dynamic=False)
    verify(model, inputs, "cuda", "fp16", optimization_level=2)
