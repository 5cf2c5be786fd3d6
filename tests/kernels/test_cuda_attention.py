"""Every candidate of the fused attention kernel, and the masks that trouble such kernels."""

import numpy as np
import pytest
from cuda_cases import ATTENTIONS, attention

import tensorkiln as kiln
from graphs import random, relative_error

pytestmark = pytest.mark.gpu


def compare_with_cpu(model, inputs, error, **options):
    engine = kiln.build(model, device="cuda", **options)
    assert any(k["tactic"].startswith("attention") for k in engine.describe()["kernels"])
    expected = kiln.build(model, device="cpu").run(inputs)["y"]
    assert relative_error(engine.run(inputs)["y"], expected) < error


@pytest.mark.parametrize("name", ATTENTIONS)
def test_every_tactic(name):
    compare_with_cpu(*ATTENTIONS[name](), 2e-3, precision="fp16", verify_tactics=True)


@pytest.mark.parametrize("name", ["key_bias", "full_bias"])
def test_with_the_oldest_instructions(name):
    options = {"max_features": "sm_75", "verify_tactics": True, "optimization_level": 2}
    compare_with_cpu(*ATTENTIONS[name](), 2e-3, precision="fp16", **options)


def test_bf16():
    compare_with_cpu(*ATTENTIONS["key_bias"](), 2e-2, precision="bf16")


@pytest.mark.parametrize("hidden", [slice(70, None), slice(0, 330), slice(30, 390), slice(None)])
def test_padding_anywhere_or_everywhere(hidden):
    model, inputs = attention(40, 400, 64, bias=[2, 1, 1, 400])
    inputs["the_bias"][0, ..., hidden] = np.finfo(np.float32).min
    compare_with_cpu(model, inputs, 2e-3, precision="fp16", optimization_level=0)


@pytest.mark.parametrize("features", ["sm_80", "sm_90"])
def test_causal_heads_whose_keys_outgrow_l2(features):
    model, inputs = attention(850, 850, 128, heads=(33, 33), causal=True)
    options = {"max_features": features, "optimization_level": 0}
    compare_with_cpu(model, inputs, 2e-3, precision="fp16", **options)


def test_a_repacked_bias_survives_saving(tmp_path):
    model, inputs = attention(133, 133, 32, bias=random(1, 3, 133, 133))
    engine = kiln.build(model, device="cuda", precision="fp16", optimization_level=0)
    built = engine.describe()
    assert any("staged" in k["tactic"] for k in built["kernels"]) == (built["target"] == "sm_90")
    engine.save(tmp_path / "model.plan")
    loaded = kiln.load(tmp_path / "model.plan", device="cuda", no_rebuild=True)
    np.testing.assert_array_equal(loaded.run(inputs)["y"], engine.run(inputs)["y"])
