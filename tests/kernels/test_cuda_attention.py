"""Every candidate of the fused attention kernel, and the masks that trouble such kernels."""

import numpy as np
import pytest
from cuda_cases import ATTENTIONS, SELF_ATTENTIONS, attention, self_attention

import tensorkiln as kiln
from graphs import Graph, random, relative_error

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


@pytest.fixture
def unsliced(monkeypatch):
    """Small cases would otherwise all get the kernel that splits the keys among warps."""
    monkeypatch.setenv("KILN_COSTS", "attention_slice=1000000")


@pytest.mark.parametrize("is_sliced", [False, True])
@pytest.mark.parametrize("hidden", [slice(70, None), slice(0, 330), slice(30, 390), slice(None)])
def test_padding_anywhere_or_everywhere(hidden, is_sliced, request):
    if not is_sliced:
        request.getfixturevalue("unsliced")
    model, inputs = attention(40, 400, 64, bias=[2, 1, 1, 400])
    inputs["the_bias"][0, ..., hidden] = np.finfo(np.float32).min
    compare_with_cpu(model, inputs, 2e-3, precision="fp16", optimization_level=0)


@pytest.mark.parametrize("features", ["sm_80", "sm_90"])
def test_causal_heads_whose_keys_outgrow_l2(features):
    model, inputs = attention(850, 850, 128, heads=(33, 33), causal=True)
    options = {"max_features": features, "optimization_level": 0}
    compare_with_cpu(model, inputs, 2e-3, precision="fp16", **options)


def long_engine(model, **options):
    engine = kiln.build(model, device="cuda", optimization_level=0, **options)
    built = engine.describe()
    assert any(" long " in k["tactic"] for k in built["kernels"]) == (built["target"] == "sm_90")
    return engine


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize(
    "levels", [(0, 150), (150, 0), (-150, -20), (-20, -150), (-30, 30)], ids=str
)
def test_scores_that_drift_far_over_many_keys(unsliced, levels, size):
    """A peak is raised only when it must be, by a test that treats negative scores apart."""
    model, inputs = attention(200, 4000, size, heads=(2, 2))
    inputs["q"][..., 0] = size**0.5
    inputs["keys"][..., 0] = np.linspace(*levels, 4000)
    inputs = {name: value.astype(np.float16).astype(np.float32) for name, value in inputs.items()}
    expected = kiln.build(model, device="cpu").run(inputs)["y"]
    assert relative_error(long_engine(model, precision="fp16").run(inputs)["y"], expected) < 2e-3


def test_special_values_among_many_keys(unsliced):
    model, inputs = attention(200, 4000, 64, heads=(4, 4))
    inputs["q"][..., 0] = 1
    inputs["q"][0, 0, 7, 1] = inputs["keys"][0, 1, 3000, 0] = np.nan
    inputs["keys"][0, 2, 2500, 0] = np.inf
    inputs["keys"][0, 3, :3000, 0] = inputs["keys"][1, 0, 100:, 0] = -np.inf
    actual = long_engine(model, precision="bf16").run(inputs)["y"]
    expected = kiln.build(model, device="cpu").run(inputs)["y"]
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    assert relative_error(np.nan_to_num(actual), np.nan_to_num(expected)) < 2e-2


@pytest.mark.parametrize("keys", [1, 32, 150, 700])
def test_slices_with_special_values_or_no_keys(keys):
    g = Graph(23)
    inputs = {name: random(1, 4, 20 if name == "q" else keys, 64, seed=ord(name)) for name in "qkv"}
    model = g.model(
        y=g.Attention(
            g.input("q", [1, 4, 20, 64]), *(g.input(name, [1, 4, "keys", 64]) for name in "kv")
        )
    )
    shapes = {name: [(1, 4, count, 64) for count in (1, 150, 700)] for name in "kv"}
    engine = kiln.build(model, device="cuda", precision="fp16", optimization_level=0, shapes=shapes)
    assert any("sliced" in k["tactic"] for k in engine.describe()["kernels"])
    inputs["q"][..., 0] = 1
    inputs["q"][0, 0, 7, 1] = inputs["k"][0, 1, -1, 0] = np.nan
    inputs["k"][0, 2, : keys - 1, 0] = -np.inf
    actual, expected = engine.run(inputs)["y"], kiln.build(model, device="cpu").run(inputs)["y"]
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    assert relative_error(np.nan_to_num(actual), np.nan_to_num(expected)) < 2e-3


@pytest.mark.parametrize("causal", [False, True])
def test_more_items_than_blocks(causal):
    model, inputs = attention(380, 380, 256, heads=(24, 12), causal=causal)
    expected = kiln.build(model, device="cpu").run(inputs)["y"]
    assert relative_error(long_engine(model, precision="fp16").run(inputs)["y"], expected) < 2e-3


def test_long_attention_of_open_sizes():
    """Each shape leaves another remainder of items to split."""
    g, shape = Graph(23), [1, 5, "tokens", 64]
    model = g.model(y=g.Attention(*(g.input(name, shape) for name in "qkv")))
    ranges = {name: [(1, 5, tokens, 64) for tokens in (1, 5500, 6000)] for name in "qkv"}
    engine, cpu = (
        long_engine(model, precision="fp16", shapes=ranges),
        kiln.build(model, device="cpu"),
    )
    for tokens in (1, 130, 3001, 5500):
        inputs = {name: random(1, 5, tokens, 64, seed=i) for i, name in enumerate("qkv")}
        assert relative_error(engine.run(inputs)["y"], cpu.run(inputs)["y"]) < 2e-3


def test_a_repacked_bias_survives_saving(unsliced, tmp_path):
    model, inputs = attention(133, 133, 32, bias=random(1, 3, 133, 133))
    engine = kiln.build(model, device="cuda", precision="fp16", optimization_level=0)
    built = engine.describe()
    assert any("staged" in k["tactic"] for k in built["kernels"]) == (built["target"] == "sm_90")
    engine.save(tmp_path / "model.plan")
    loaded = kiln.load(tmp_path / "model.plan", device="cuda", no_rebuild=True)
    np.testing.assert_array_equal(loaded.run(inputs)["y"], engine.run(inputs)["y"])


def projected_engine(model, precision="fp16", **options):
    engine = kiln.build(model, device="cuda", precision=precision, **options)
    if engine.describe()["target"] != "sm_90":
        pytest.skip("needs sm_90")
    assert any(" projected " in k["tactic"] for k in engine.describe()["kernels"])
    return engine


@pytest.fixture
def dear_launches(monkeypatch):
    """So that the cost model fuses at any size."""
    monkeypatch.setenv("KILN_COSTS", "launch_us=1000")


@pytest.mark.parametrize("name", SELF_ATTENTIONS)
def test_attention_with_its_projection(dear_launches, name):
    model, inputs = SELF_ATTENTIONS[name]()
    actual = projected_engine(model, verify_tactics=True, optimization_level=2).run(inputs)["y"]
    assert relative_error(actual, kiln.build(model, device="cpu").run(inputs)["y"]) < 4e-3


@pytest.mark.parametrize(("precision", "error"), [("bf16", 3e-2), ("int8", 0.1), ("fp8", 0.2)])
def test_projections_of_other_types(dear_launches, precision, error):
    model, inputs = self_attention(3, 90, 2, 64, depth=528, norm=False)
    options = (
        {}
        if precision == "bf16"
        else {"calibration": [inputs], "layer_precision": f"MatMul*={precision}"}
    )
    actual = projected_engine(
        model, precision, verify_tactics=True, optimization_level=1, **options
    ).run(inputs)["y"]
    assert relative_error(actual, kiln.build(model, device="cpu").run(inputs)["y"]) < error


@pytest.mark.parametrize(("tokens", "size"), [(197, 64), (40, 32)])
def test_projected_sequences_keep_to_themselves(dear_launches, tokens, size):
    """With more items than blocks, and a NaN in one sequence."""
    model, inputs = self_attention(431 * 40 // tokens, tokens, 4, size, depth=256)
    inputs["x"][4, 0, 0] = np.nan
    engine = projected_engine(model, optimization_level=0)
    actual, expected = engine.run(inputs)["y"], kiln.build(model, device="cpu").run(inputs)["y"]
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    assert relative_error(np.nan_to_num(actual), np.nan_to_num(expected)) < 4e-3
    np.testing.assert_array_equal(engine.run(inputs)["y"], actual)


def test_longer_sequences_than_usual_are_left_to_the_parts(dear_launches):
    model, _ = self_attention("batch", "tokens", 2, 64, bias=["batch", 1, 1, "tokens"])
    sizes = [(1, 1), (4, 100), (9, 300)]
    shapes = {"x": [(*size, 40) for size in sizes], "the_bias": [(b, 1, 1, t) for b, t in sizes]}
    options = {"optimization_level": 0, "shapes": shapes}
    engine, cpu = projected_engine(model, **options), kiln.build(model, device="cpu")
    for batch, tokens in [*sizes, (3, 7), (5, 64), (2, 104), (2, 105)]:
        inputs = {"x": random(batch, tokens, 40), "the_bias": random(batch, 1, 1, tokens)}
        assert relative_error(engine.run(inputs)["y"], cpu.run(inputs)["y"]) < 4e-3


def test_a_projection_that_overflows_is_reported(dear_launches):
    model, inputs = self_attention(2, 128, 2, 64, norm=False)
    engine = projected_engine(model, optimization_level=0)
    inputs["x"][1, 77] = 6e4
    with pytest.raises(kiln.Error, match="MatMul"):
        engine.run(inputs)
