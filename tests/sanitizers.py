"""Builds of the library under Clang's sanitizers, each in a folder of its own in build/."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
# Optimising instrumented code takes longer than any of our runs gains by it.
FLAGS = {
    "fuzz": "-O0 -gline-tables-only -DKILN_SANITIZED -fsanitize=fuzzer-no-link,address,undefined",
    "coverage": "-O0 -fprofile-instr-generate -fcoverage-mapping -fsanitize=fuzzer-no-link",
    "threads": "-O0 -gline-tables-only -fsanitize=thread",
}
# Too large a request must come back as an error, as it does from the real allocator.
ENVIRONMENT = {
    "ASAN_OPTIONS": "allocator_may_return_null=1:max_allocation_size_mb=64:quarantine_size_mb=32"
    ":malloc_context_size=8",
    "UBSAN_OPTIONS": "halt_on_error=1:print_stacktrace=1",
    "TSAN_OPTIONS": "halt_on_error=1",
}

needs_clang = pytest.mark.skipif(not shutil.which("clang"), reason="needs Clang")


def build(kind, *targets):
    """Returns the folder."""
    folder = ROOT / "build" / kind
    options = [
        "-DCMAKE_C_COMPILER=clang",
        "-DCMAKE_BUILD_TYPE=None",
        f"-DCMAKE_C_FLAGS={FLAGS[kind]}",
    ]
    jobs = str(len(os.sched_getaffinity(0)))
    for arguments in (
        ["-S", ROOT, "-B", folder, *options],
        ["--build", folder, "--parallel", jobs, "--target", *targets],
    ):
        subprocess.run(["cmake", *arguments], check=True, stdout=subprocess.PIPE)
    return folder


def run(*command):
    return subprocess.run(
        command, env=ENVIRONMENT | os.environ, capture_output=True, text=True, errors="replace"
    )
