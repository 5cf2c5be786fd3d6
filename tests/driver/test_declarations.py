"""Kiln declares the driver's interface itself; NVIDIA's headers and stub library check it."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "src"
TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))


def test_declarations_match_the_headers():
    header = TOOLKIT / "include/cuda.h"
    if not shutil.which("c++") or not header.exists() or "CUDA_VERSION 11" in header.read_text():
        pytest.skip("needs a C++ compiler and the headers of CUDA 12 or newer")
    check = Path(__file__).with_name("declarations.cpp")
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{SOURCE}", f"-I{header.parent}", check]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_the_driver_exports_every_entry_point():
    stub = TOOLKIT / "lib64/stubs/libcuda.so"
    if not stub.exists():
        pytest.skip("needs the CUDA toolkit's stub of the driver")
    names = re.findall(r"X\((cu\w+),", (SOURCE / "cuda/driver/entry_points.h").read_text())
    symbols = subprocess.check_output(["nm", "-D", stub], text=True).split()
    assert names
    assert set(names) <= set(symbols)
