"""The NEON kernels, cross-compiled and run under qemu-user.

`kiln check` compares every tactic with the reference evaluation, and then the whole engine with a
plain evaluation of the model.
"""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from cpu_cases import case_named, cases_for


def write_check(folder, name):
    """Saves a case, and returns the arguments that check it from within the folder."""
    model, inputs = case_named(name)
    (folder / f"{name}.onnx").write_bytes(model.SerializeToString())
    arguments = ["check", f"{name}.onnx", "--device", "cpu", "--threads", "1", "--verify-tactics"]
    for key, array in inputs.items():
        np.save(folder / f"{name}.{key}.npy", array)
        arguments += ["--input", f"{key}={name}.{key}.npy"]
    return [*arguments, "--timing-cache", "none", "--max-error", "1e-5"]


@pytest.fixture(scope="module")
def arm_command(build_dir):
    if not shutil.which("aarch64-linux-gnu-gcc") or not shutil.which("qemu-aarch64"):
        pytest.skip("needs gcc-aarch64-linux-gnu and qemu-user")
    folder = build_dir / "aarch64"
    settings = ["SYSTEM_NAME=Linux", "SYSTEM_PROCESSOR=aarch64", "C_COMPILER=aarch64-linux-gnu-gcc"]
    root = Path(__file__).parents[2]
    subprocess.run(
        ["cmake", "-S", root, "-B", folder, *(f"-DCMAKE_{s}" for s in settings)], check=True
    )
    subprocess.run(["cmake", "--build", folder, "--target", "kiln_command"], check=True)
    return ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", folder / "kiln"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("isa", "name"), [(isa, name) for isa in ("neon", "neon-dot") for name in cases_for(isa)]
)
def test_neon_under_qemu(arm_command, isa, name, tmp_path):
    command = [*arm_command, *write_check(tmp_path, name)]
    subprocess.run(command, cwd=tmp_path, env={**os.environ, "KILN_CPU_ISA": isa}, check=True)
