"""Every family, for every architecture, with each NVRTC that KILN_TEST_NVRTC lists like a PATH."""

import os
import warnings

import pytest
from cases import make
from tactics import build_verified
from test_compile_for_cuda import CASE_OF_FAMILY

import tensorkiln as kiln
from graphs import Graph

COMPILERS = [path for path in os.environ.get("KILN_TEST_NVRTC", "").split(os.pathsep) if path]


@pytest.mark.slow
@pytest.mark.parametrize("sm", [75, 80, 86, 87, 89, 90, 100, 120])
@pytest.mark.parametrize("compiler", COMPILERS)
def test_every_family_compiles(compiler, sm, monkeypatch):
    monkeypatch.setenv("KILN_NVRTC", compiler)
    options = {"device": "cpu", "target": f"sm_{sm}", "precision": "fp16", "optimization_level": 0}
    for name in sorted({name for name, _ in CASE_OF_FAMILY.values()}):
        model, _, _ = make(name, Graph(), dynamic=False)
        try:
            assert build_verified(model, **options)[1]["compiled"], name
        except kiln.Error as error:
            if "does not know the card" in str(error):
                pytest.skip(f"{compiler} does not know sm_{sm}")
            # An older ptxas compiles some wgmma pipelines badly; a build then takes another kernel.
            if "(C75" not in str(error):
                raise
            warnings.warn(str(error), stacklevel=1)
            kiln.build(model, **options)
