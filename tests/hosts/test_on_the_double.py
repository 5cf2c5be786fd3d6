"""The hosts' tests of GPU memory, without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture
def passed(build_dir):
    if not os.environ.get("KILN_TEST_TRITON"):
        pytest.skip("run make test-hosts")

    def run(file, choice, **environment):
        double = [HERE / "isolated", HERE.parent / "cuda_double/run"]
        command = [*double, sys.executable, "-m", "pytest", "-q", HERE / file, "-k", choice]
        environment = os.environ | environment
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout
        return result.stdout.splitlines()[-1].split(",")[0]

    return run


def test_onnxruntime(passed):
    assert passed("test_onnxruntime_provider.py", "cuda or gpu") == "11 passed"


def test_triton(passed, build_dir):
    runtime = str(build_dir / "libcudart_double.so")
    choice = "ensemble or sequences or data_decides"
    assert passed("test_triton.py", choice, KILN_TEST_TRITON_PRELOAD=runtime) == "4 passed"
