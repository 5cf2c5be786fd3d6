"""Each family against transformers, and what is refused."""

import json

import ml_dtypes
import numpy as np
import pytest
from checkpoints import CONFIGS, PROMPT, RECORDED, prompt_logprobs, sample_of, seeded, write
from safetensors.numpy import save_file

import tensorkiln as kiln
from tensorkiln import LLM, SamplingParams

SMALL = {"pages": 16, "block_size": 16, "optimization_level": 0}
GREEDY = SamplingParams(temperature=0, ignore_eos=True)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_family_gives_the_logits_of_transformers(name, device, tmp_path):
    llm = LLM(
        write(tmp_path, *seeded(name)),
        device=device,
        precision="fp32",
        max_model_len=256 if name == "phi3-long" else None,
        max_num_batched_tokens=19,
        **SMALL,
    )
    expected = json.loads(RECORDED.read_text())[name]
    np.testing.assert_allclose(sample_of(prompt_logprobs(llm)), expected, atol=2e-4)


@pytest.mark.parametrize(("precision", "error"), [("fp16", 0.03), ("bf16", 0.25)])
def test_sixteen_bits_are_near(precision, error, device, tmp_path):
    llm = LLM(write(tmp_path, *seeded("qwen3")), device=device, precision=precision, **SMALL)
    expected = json.loads(RECORDED.read_text())["qwen3"]
    np.testing.assert_allclose(sample_of(prompt_logprobs(llm)), expected, atol=error)


def test_shards_of_bf16_beside_an_image_encoder(tmp_path):
    config, weights = seeded("gemma3")
    weights = {name: w.astype(ml_dtypes.bfloat16) for name, w in weights.items()}
    plain = write(tmp_path / "plain", config, {k: w.astype("f4") for k, w in weights.items()})
    named = {f"language_model.{name}": w for name, w in weights.items()}
    named["vision_tower.head.weight"] = np.zeros(3, np.float32)
    places = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(named)}
    for file in set(places.values()):
        save_file({k: w for k, w in named.items() if places[k] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    outer = json.dumps({"model_type": "gemma3", "text_config": config, "vision_config": {}})
    (tmp_path / "config.json").write_text(outer, encoding="utf-8-sig")
    found, expected = (prompt_logprobs(LLM(f, device="cpu", **SMALL)) for f in (tmp_path, plain))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mixtral"}, '"mixtral" is not among the families'),
        ({"hidden_act": "relu2"}, "hidden_act.*relu2"),
        ({"rope_scaling": {"rope_type": "mrope"}}, "rope_type.*mrope"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2, "alpha": 3}}, '"alpha"'),
        ({"residual_multiplier": 0.2}, '"residual_multiplier"'),
        ({"sliding_window": 8}, '"sliding_window"'),
        ({"architectures": ["LlamaForSequenceClassification"]}, '"architectures"'),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"num_key_value_heads": 4}, "must divide the 6 heads"),
        ({"hidden_size": None}, '"hidden_size": it is missing'),
        ({"intermediate_size": 101}, r'gate_proj" is \(100, 72\), but the config asks for'),
        ({"num_hidden_layers": 3}, 'no "model.layers.2.input_layernorm.weight"'),
        ({"num_hidden_layers": 1}, 'no place for "model.layers.1'),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(changes, message, tmp_path):
    config, weights = seeded()
    with pytest.raises(kiln.Error, match=message):
        LLM(write(tmp_path, {**config, **changes}, weights), device="cpu")


def test_damaged_and_pickled_weights_are_refused(tmp_path):
    file = write(tmp_path, *seeded()) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-5])
    with pytest.raises(kiln.Error, match=r"cannot read model\.safetensors"):
        LLM(tmp_path, device="cpu")
    file.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(kiln.Error, match="never unpickles"):
        LLM(tmp_path, device="cpu")
    with pytest.raises(kiln.Error, match="no such file or folder"):
        LLM(tmp_path / "absent")


def test_a_plan_generates_as_its_checkpoint_does(device, tmp_path):
    llm = LLM(
        write(tmp_path, *seeded(extra=1)), device=device, hf_overrides={"extra": None}, **SMALL
    )
    with pytest.raises(kiln.Error, match=r"model\.safetensors"):
        llm.save(tmp_path / "model.safetensors")
    llm.save(tmp_path / "model.plan")
    again = LLM(tmp_path / "model.plan", device=device, pages=16)
    assert again.generate(PROMPT, GREEDY) == llm.generate(PROMPT, GREEDY)
    with pytest.raises(kiln.Error, match="only token ids"):
        again.generate("text")
    with pytest.raises(kiln.Error, match="quantization is settled"):
        LLM(tmp_path / "model.plan", quantization="int4")


def test_another_kind_of_plan_is_refused(build_dir):
    engine = kiln.build(build_dir.parent / "examples/digits/digits.onnx", device="cpu")
    with pytest.raises(kiln.Error, match="not a language model"):
        LLM(engine)
