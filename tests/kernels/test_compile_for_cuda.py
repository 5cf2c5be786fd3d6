"""Without a GPU, every family of CUDA kernels still goes through NVRTC."""

import re
from pathlib import Path

import numpy as np
import pytest
from cases import make
from chain_cases import CHAINS
from cuda_cases import PRODUCTS, SELF_ATTENTIONS, attention, beyond_l2, conv
from paged_cases import Layer
from sparse_cases import SPARSE
from tactics import build_verified
from test_cuda_recurrent import layer

import tensorkiln as kiln
from graphs import Graph

FAMILIES = Path(__file__).parents[2] / "src" / "cuda" / "families"
CASE_OF_FAMILY = {
    "attention": ("attention_with_a_mask", "sm_80"),
    "attention_wgmma": ("attention_with_a_mask", "sm_90"),
    "batched": ("matmul_of_aligned_activations", "sm_90"),
    "depthwise": ("conv_depthwise_and_grouped", "sm_75"),
    "gemv": ("matmul_of_one_row", "sm_120"),
    "image_norm": ("group_norm", "sm_86"),
    "loops": ("movement", "sm_86"),
    "mma": ("conv_strided_and_dilated", "sm_80"),
    "plain": ("gather_and_scatter", "sm_75"),
    "pool": ("conv_stem_and_pool", "sm_90"),
    "recurrent": ("recurrent_cells", "sm_90"),
    "recurrent_mma": ("wide_recurrent_cell", "sm_90"),
    "rows": ("softmaxes", "sm_90"),
    "scan": ("scans_and_sorts", "sm_100"),
    "sorted": ("scans_and_sorts", "sm_100"),
    "stem": ("conv_stem_and_pool", "sm_90"),
    "wgmma": ("matmul_with_gelu", "sm_90"),
}


def packed_product(rows):
    g = Graph(21)
    x = g.input("x", [rows, 256], np.float16)
    codes, scales = np.arange(64 * 128).astype(np.uint8), np.full((64, 8), 0.1, np.float16)
    y = g.PackedMatMul(x, codes.reshape(64, 128), scales, domain="kiln", code="int4", block=32)
    return g.model(y=y)


def fp8_product():
    g = Graph(23)
    x = g.RMSNormalization(g.input("x", [200, 256], np.float16), np.ones(256, np.float16))
    codes, scales = np.full((64, 256), 56, np.uint8), np.full((64, 1), 0.1, np.float16)
    form = {"code": "e4m3", "block": 256, "accuracy_level": 4}
    return g.model(y=g.PackedMatMul(x, codes, scales, domain="kiln", **form))


def spectrum():
    g = Graph(17)
    return g.model(y=g.DFT(g.input("x", [2, 512, 1])))


# Families that no general case reaches: a model, a target, and how the tactic begins.
MODEL_OF_FAMILY = {
    "attention_long": (lambda: attention(70, 3000, 64, heads=(1, 1))[0], "sm_90", "attention long"),
    "attention_projected": (
        lambda: SELF_ATTENTIONS["in_eights"]()[0],
        "sm_90",
        "attention projected",
    ),
    "attention_sliced": (lambda: attention(70, 70, 64)[0], "sm_75", "attention sliced"),
    "chain": (lambda: CHAINS["last"]()[0], "sm_90", "chain"),
    "excite": (lambda: PRODUCTS["excited_alone"]()[0], "sm_90", "excite"),
    "expansion": (lambda: PRODUCTS["expanded"]()[0], "sm_75", "expansion"),
    "fft": (spectrum, "sm_80", "plain"),
    "moments": (lambda: PRODUCTS["norm_on_branch"]()[0], "sm_90", "plain"),
    "narrow": (lambda: PRODUCTS["narrow_strided"]()[0], "sm_80", "narrow"),
    "packed_mma": (lambda: packed_product(40), "sm_80", "packed mma"),
    "packed_wgmma": (lambda: packed_product(40), "sm_90", "packed wgmma"),
    "paged": (Layer(fp8=True, window=100).model, "sm_75", "paged"),
    "pipelined": (fp8_product, "sm_90", "pipelined fp8"),
    "plain_packed": (lambda: packed_product(1), "sm_86", "plain"),
    "plain_paged": (Layer(size=7).model, "sm_86", "plain"),
    "pooled_stem": (lambda: PRODUCTS["pooled_stem"]()[0], "sm_90", "pooled_stem"),
    "recurrent_mma": (lambda: layer("LSTM", 1024, 2)[0], "sm_75", "recurrent mma cluster=32"),
    "separable": (lambda: PRODUCTS["separable"]()[0], "sm_86", "separable"),
    "sparse": (lambda: SPARSE["sparse_pointwise"]()[0], "sm_90", "sparse"),
    "streaming": (lambda: packed_product(1), "sm_90", "streaming"),
}


def test_no_family_is_left_out():
    assert {path.stem for path in FAMILIES.glob("*.c")} == {*CASE_OF_FAMILY, *MODEL_OF_FAMILY}


@pytest.mark.parametrize("family", MODEL_OF_FAMILY)
def test_candidates_of_special_families_compile(nvrtc, family):
    model, target, wanted = MODEL_OF_FAMILY[family]
    options = {"target": target, "precision": "fp16", "optimization_level": 0}
    _, tactics = build_verified(model(), device="cpu", sparsity="enable", **options)
    assert any(tactic.startswith(wanted) for tactic in tactics["compiled"])


@pytest.mark.parametrize("level", [0, pytest.param(3, marks=pytest.mark.slow)], ids=["best", "all"])
@pytest.mark.parametrize("family", CASE_OF_FAMILY)
def test_candidates_compile(family, level):
    name, target = CASE_OF_FAMILY[family]
    model, _, _ = make(name, Graph(), dynamic=False)
    try:
        _, tactics = build_verified(
            model, device="cpu", target=target, precision="fp16", optimization_level=level
        )
    except kiln.Error as error:
        if "NVRTC" in str(error) and "faulty" not in str(error):
            pytest.skip(f"needs NVRTC: {error}")
        raise
    # The sorted family has the only kernels for its operations, and so they are the plain ones.
    wanted = "plain" if family == "sorted" else family
    assert any(f"{t} ".replace(" ", "_").startswith(f"{wanted}_") for t in tactics["compiled"])


@pytest.mark.parametrize("size", [208, 256])
def test_wide_heads_fit_a_small_shared_memory(nvrtc, size):
    model, _ = attention(70, 200, size)
    options = {"target": "sm_75", "precision": "fp16", "optimization_level": 0}
    _, tactics = build_verified(model, device="cpu", **options)
    assert any(name.startswith("attention") for name in tactics["compiled"])


@pytest.mark.parametrize("target", ["sm_75", "sm_90"])
@pytest.mark.parametrize(
    ("shape", "filters", "window", "group"),
    [
        ([32, 672, 14, 14], 672, 5, 672),
        ([32, 96, 28, 28], 96, 7, 96),
        ([32, 512, 7, 7], 2048, 1, 1),
    ],
    ids=["depthwise_5", "depthwise_7", "wide"],
)
def test_an_untimed_choice_keeps_its_arrays_in_registers(
    nvrtc, tmp_path, monkeypatch, target, shape, filters, window, group
):
    """A loop too long to unroll, or a tile too large, runs many times slower than its estimate."""
    monkeypatch.setenv("KILN_DUMP_KERNELS", str(tmp_path))
    model, _ = conv(shape, filters, [window] * 2, "SiLU", group=group, pads=[window // 2] * 4)
    kiln.build(model, device="cpu", target=target, precision="fp16", optimization_level=0)
    logs = "".join(path.read_text() for path in tmp_path.glob("*.log"))
    assert set(re.findall(r"(\d+) bytes stack frame", logs)) == {"0"}


def test_equal_layers_share_their_code_whichever_way_they_walk(nvrtc, tmp_path, monkeypatch):
    def count_modules(layers):
        monkeypatch.setenv("KILN_DUMP_KERNELS", str(tmp_path / str(layers)))
        model, _ = beyond_l2(layers)
        kiln.build(model, device="cpu", target="sm_90", precision="fp16", optimization_level=0)
        return len(list((tmp_path / str(layers)).glob("*.cu")))

    assert count_modules(10) == count_modules(6) > 0


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_norms_weights_may_be_of_any_width(nvrtc, dtype):
    g, weights = Graph(17), np.arange(4, dtype=dtype)
    y = g.LayerNormalization(g.input("x", [2, 4], dtype), weights, -weights)
    engine = kiln.build(g.model(y=y), device="cpu", target="sm_90", optimization_level=0)
    assert "sm_90" in str(engine.describe()["targets"])
