"""A quantised checkpoint gives what its weights would give as floats."""

import ml_dtypes
import numpy as np
import pytest
from checkpoints import EVEN, prompt_logprobs, seeded, write

from tensorkiln import LLM
from tensorkiln.llm._build import _rounding_codes, open_checkpoint
from tensorkiln.llm._matrices import quantize

SMALL = {"pages": 16, "optimization_level": 0}
GROUP = 64


def words(fields, bits):
    """Packs the last axis into int32, the first field lowest."""
    fields = fields.reshape(len(fields), -1, 32 // bits).astype(np.uint32)
    return (fields << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, dtype=np.uint32).view("i4")


def integers(random, shape, bits, groups):
    codes = random.integers(0, 2**bits, shape[::-1])
    zeros = random.integers(2**bits * 3 // 8, 2**bits * 5 // 8 + 1, (shape[1] // GROUP, shape[0]))
    scales = (random.uniform(0.1, 0.3, zeros.shape) / 2**bits).astype(np.float16)
    return codes, zeros, scales, ((codes - zeros[groups]) * scales[groups].astype("f4")).T


def awq(random, w):
    codes, zeros, scales, floats = integers(random, w.shape, 4, np.arange(w.shape[1]) // GROUP)
    order = (np.arange(0, len(w), 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).ravel()
    parts = {"qweight": words(codes[:, order], 4), "qzeros": words(zeros[:, order], 4)}
    return {**parts, "scales": scales}, floats


def gptq(bits, shuffles=False, zero_offset=1):
    def make(random, w):
        groups = np.arange(w.shape[1], dtype=np.int32) // GROUP
        groups = random.permutation(groups) if shuffles else groups
        codes, zeros, scales, floats = integers(random, w.shape, bits, groups)
        parts = {"qweight": words(codes.T, bits).T, "qzeros": words(zeros - zero_offset, bits)}
        return {**parts, "scales": scales, "g_idx": groups}, floats

    return make


def fp8(name, rows, columns):
    def make(random, w):
        tall, wide = rows or len(w), columns or w.shape[1]
        scales = random.uniform(0.001, 0.002, (-(-len(w) // tall), w.shape[1] // wide)).astype("f4")
        spread = np.kron(scales, np.ones((tall, wide), "f4"))[: len(w)]
        codes = (w / spread).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
        parts = {"weight": codes, name: scales if rows else scales[0]}
        return {**parts, "input_scale": np.ones(1, "f4")}, codes.astype("f4") * spread

    return make


FORMATS = {
    "awq": (awq, {"quant_method": "awq", "bits": 4, "version": "gemm"}),
    "gptq": (gptq(4), {"quant_method": "gptq", "bits": 4}),
    "gptq-act-order": (gptq(4, shuffles=True), {"quant_method": "gptq", "desc_act": True}),
    "gptq-8-v2": (gptq(8, zero_offset=0), {"quant_method": "gptq", "bits": 8, "format": "gptq_v2"}),
    "fp8-whole": (fp8("weight_scale", 0, 0), {"quant_method": "fp8"}),
    "fp8-rows": (
        fp8("weight_scale", 1, 0),
        {"quant_method": "compressed-tensors", "format": "float-quantized"},
    ),
    "fp8-blocks": (
        fp8("weight_scale_inv", 96, 128),
        {"quant_method": "fp8", "weight_block_size": [96, 128]},
    ),
}


def assert_same_model(found, expected, device, **options):
    precision, error = ("fp32", 1e-3) if device == "cpu" else ("fp16", 0.05)
    packed = LLM(found, device=device, precision=precision, **SMALL, **options)
    plain = LLM(expected, device="cpu", **SMALL)
    np.testing.assert_allclose(prompt_logprobs(packed), prompt_logprobs(plain), atol=error)
    assert "packed_matmul" in str(packed.engine.describe())


@pytest.mark.parametrize("name", FORMATS)
def test_a_format(name, device, tmp_path):
    (make, settings), random = FORMATS[name], np.random.default_rng(0)
    config, weights = seeded("phi3" if name == "gptq" else "qwen2", **EVEN, rope_scaling=None)
    stored = dict(weights)
    for key in [key for key in weights if key.endswith("_proj.weight")]:
        parts, floats = make(random, stored.pop(key))
        weights[key] = floats.astype(np.float32)
        stored.update({key.replace("weight", part): value for part, value in parts.items()})
    quantized = write(tmp_path / "packed", {**config, "quantization_config": settings}, stored)
    assert_same_model(quantized, write(tmp_path / "plain", config, weights), device)


@pytest.mark.parametrize("method", ["int4", "int8", "fp8"])
def test_our_own_quantisation(method, device, tmp_path):
    config, weights = seeded("qwen3", **EVEN, num_hidden_layers=8 if device == "cpu" else 2)
    delicate = ("0.mlp.down_proj.weight", "7.mlp.down_proj.weight") if device == "cpu" else ()
    original = write(tmp_path / "original", config, weights)
    for key, w in weights.items():
        if key.endswith("_proj.weight"):
            is_wider = method == "int4" and key.endswith(delicate)
            weights[key] = quantize(w, "int8" if is_wider else method).expand()
        elif w.ndim == 2 and method != "fp8":
            weights[key] = quantize(w, "int8").expand()
    rounded = write(tmp_path / "rounded", config, weights)
    assert_same_model(original, rounded, device, quantization=method)


@pytest.mark.parametrize(("method", "error"), [("int4", 0.08), ("int8", 0.007), ("fp8", 0.028)])
def test_rounding_is_fine_at_any_scale(method, error):
    for scale in (1e-8, 1, 1e7):
        w = (np.random.default_rng(0).standard_normal((64, 256)) * scale).astype(np.float32)
        w[0], w[1] = 0, scale
        rounded = quantize(w, method).expand()
        assert np.linalg.norm(rounded - w) < error * np.linalg.norm(w)
        np.testing.assert_allclose(rounded[:2], w[:2], rtol=1e-3)


def test_the_cpu_rounds_activations_unless_a_precision_is_given(tmp_path):
    folder = write(tmp_path, *seeded("qwen3", **EVEN))
    exact, rounded = (
        prompt_logprobs(LLM(folder, device="cpu", quantization="int8", precision=p, **SMALL))
        for p in ("fp32", None)
    )
    assert 1e-3 < np.abs(rounded - exact).mean() < 0.05


def compressed(activations):
    group = {"weights": {"type": "float"}, "input_activations": activations}
    return {**FORMATS["fp8-rows"][1], "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("settings", "quantization", "precision", "is_rounded"),
    [
        (None, "fp8", None, False),
        (None, "fp8_dynamic", "fp16", True),
        ({"quant_method": "fp8"}, None, None, True),
        ({"quant_method": "fp8"}, None, "bf16", False),
        (compressed({"type": "float", "dynamic": True}), None, None, True),
        (compressed(None), None, None, False),
    ],
)
def test_activations_are_fp8_only_if_the_checkpoint_or_the_user_says(
    settings, quantization, precision, is_rounded, tmp_path
):
    config, weights = seeded("qwen2")
    folder = write(tmp_path, {**config, "quantization_config": settings}, weights)
    checkpoint = open_checkpoint(str(folder), {}, None)
    on_gpu, on_cpu = (_rounding_codes(checkpoint, quantization, precision, x) for x in (0, 1))
    assert (on_gpu, on_cpu) == (["e4m3"] * is_rounded, [])


@pytest.mark.gpu
def test_the_size_of_a_step_moves_fp8_answers_only_by_the_rounding_in_use(tmp_path):
    folder = write(tmp_path, *seeded("qwen3", **EVEN))

    def in_steps(quantization, device, *sizes):
        engine = LLM(folder, device=device, quantization=quantization, **SMALL).engine
        return [prompt_logprobs(LLM(engine, pages=16, max_num_batched_tokens=n)) for n in sizes]

    def distance(a, b):
        return np.abs(a - b).mean()

    (exact,), (wide,) = (in_steps(quantization, "cpu", 64) for quantization in (None, "fp8"))
    single, whole = in_steps("fp8", "cuda", 1, 64)
    assert distance(single, whole) < distance(whole, wide)  # what 16 bits cost
    assert distance(*in_steps("fp8_dynamic", "cuda", 1, 64)) < 1.5 * distance(wide, exact)


@pytest.mark.gpu
def test_fp8_activations_cost_about_what_fp8_weights_do(tmp_path):
    folder = write(tmp_path, *seeded("qwen3", **EVEN))
    exact, weights_only = (
        prompt_logprobs(LLM(folder, device="cpu", quantization=q, **SMALL)) for q in (None, "fp8")
    )
    llm = LLM(folder, device="cuda", quantization="fp8_dynamic", **SMALL)
    assert np.abs(prompt_logprobs(llm) - exact).mean() < 2 * np.abs(weights_only - exact).mean()
    description = llm.engine.describe()
    assert ("pipelined fp8" in str(description)) == ("sm_90" in description["target"])
