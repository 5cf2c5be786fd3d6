"""Every kernel, for every architecture, with each NVRTC that KILN_TEST_NVRTC lists like a PATH.

pip install --target /tmp/11 nvidia-cuda-nvrtc-cu11
KILN_TEST_NVRTC=/tmp/11/nvidia/cuda_nvrtc pytest -m slow tests/kernels/test_nvrtc_versions.py
"""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from cases import make
from cuda_cases import attention, perceptron
from paged_cases import Layer
from tactics import build_verified
from test_compile_for_cuda import MODEL_OF_FAMILY

import tensorkiln as kiln
from graphs import Graph, random

COMPILERS = [path for path in os.environ.get("KILN_TEST_NVRTC", "").split(os.pathsep) if path]
KERNELS = {path.name for path in (Path(__file__).parents[2] / "src/cuda/kernels").glob("*.cu")}
CASES = {
    "attention_with_a_mask": ["fp16", "bf16"],
    "conv_depthwise_and_grouped": ["fp16"],
    "conv_stem_and_pool": ["fp16"],
    "group_norm": ["fp16"],
    "matmul_of_aligned_activations": ["fp16"],
    "matmul_of_one_row": ["fp16"],
    "matmul_with_gelu": ["fp32", "tf32", "fp16", "bf16"],
    "recurrent_cells": ["fp16"],
    "wide_recurrent_cell": ["fp16"],
}


def rows_and_sorts():
    g = Graph()
    x = g.input("x", [2, 5000])
    places = g.input("places", [3, 1], np.int64)
    return g.model(
        mean=g.ReduceMean(x, axes=[1]),
        best=g.ArgMax(x, axis=1),
        norm=g.LayerNormalization(x, random(5000)),
        softmax=g.Softmax(x),
        sums=g.CumSum(x, np.int64(1)),
        top=g.TopK(x, [4000], outputs=2)[0],
        found=g.NonZero(x),
        scattered=g.ScatterND(x, places, g.input("updates", [3, 5000]), reduction="add"),
        kept=g.NonMaxSuppression(g.input("boxes", [1, 9, 4]), g.input("scores", [1, 1, 9]), [5]),
    )


def builds(sm):
    yield rows_and_sorts(), {"precision": "fp16"}
    for name, precisions in CASES.items():
        for precision in precisions:
            yield make(name, Graph(), dynamic=False)[0], {"precision": precision}
    yield attention(200, 700, 64, bias=[1, 3, 200, 700])[0], {"precision": "fp16"}
    for model, _, _ in MODEL_OF_FAMILY.values():
        yield model(), {"precision": "fp16"}
    yield Layer().model(), {}
    if sm == 90:  # where wgmma's attention would stand in for the other
        model = make("attention_with_a_mask", Graph(), dynamic=False)[0]
        yield model, {"precision": "fp16", "max_features": "sm_80"}
        yield Layer().model(), {"max_features": "sm_80"}  # and clusters for the merging kernel
    model, inputs = perceptron()
    for precision in ("int8", "fp8"):
        forced = {"precision": precision, "layer_precision": f"*={precision}"}
        yield model, {**forced, "calibration": [inputs]}


@pytest.mark.slow
@pytest.mark.parametrize("sm", [75, 80, 86, 87, 89, 90, 100, 120])
@pytest.mark.parametrize("compiler", COMPILERS)
def test_every_kernel_compiles(compiler, sm, monkeypatch, tmp_path):
    monkeypatch.setenv("KILN_NVRTC", compiler)
    monkeypatch.setenv("KILN_DUMP_KERNELS", str(tmp_path))
    for model, options in builds(sm):
        try:
            build_verified(model, device="cpu", target=f"sm_{sm}", optimization_level=0, **options)
        except kiln.Error as error:
            if "does not know the card" in str(error):
                pytest.skip(f"{compiler} does not know sm_{sm}")
            raise
    sources = "".join(path.read_text() for path in tmp_path.glob("*.cu"))
    missing = KERNELS - {
        "plugin.cu",
        "fingerprint.cu",
        *re.findall(r'#include "(\w+\.cu)"', sources),
    }
    # Only sm_90 has wgmma, and it needs CUDA 12.1.
    has_wgmma = sm == 90 and "#define HAS_WGMMA 1" in sources
    by_wgmma = {name for name in KERNELS if "wgmma" in name}
    by_wgmma |= {"attention_long.cu", "attention_merge.cu", "batched.cu"}
    assert missing == (set() if has_wgmma else by_wgmma)
