"""GGUF files, written and expanded by the gguf library."""

import gguf
import numpy as np
import pytest
from checkpoints import EVEN, prompt_logprobs, seeded, write
from gguf import GGMLQuantizationType as Type

import tensorkiln as kiln
from tensorkiln import LLM
from tensorkiln.llm._gguf_blocks import repack

SMALL = {"pages": 16, "optimization_level": 0, "device": "cpu"}
HALVES = {"Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q5_1": [0, 2], "Q8_0": [0]}
HALVES.update({"Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]})


@pytest.mark.parametrize("name", HALVES)
def test_blocks_keep_their_values(name):
    random, size = np.random.default_rng(0), gguf.GGML_QUANT_SIZES[Type[name]][1]
    blocks = random.integers(0, 256, (15, size), np.uint8)
    for at in HALVES[name]:
        blocks[:, at : at + 2] = random.normal(0, 0.01, (15, 1)).astype("f2").view(np.uint8)
    blocks[1, HALVES[name][0] :][:2] = 0
    data = blocks.reshape(5, -1)
    expected = gguf.dequantize(data, Type[name])
    found = repack(data, Type[name]).expand()
    np.testing.assert_allclose(found, expected, atol=1e-6 * np.abs(expected).max())


def write_gguf(path, config, weights, type_of, add_more=lambda writer: None):
    """Leaves in `weights` what the file stands for."""
    kind = config["model_type"].removesuffix("_text")
    architecture = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}[kind]
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    writer = gguf.GGUFWriter(path, kind)
    for key, add in {
        "max_position_embeddings": writer.add_context_length,
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "num_hidden_layers": writer.add_block_count,
        "num_attention_heads": writer.add_head_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "head_dim": writer.add_key_length,
        "sliding_window": writer.add_sliding_window,
        "rope_theta": writer.add_rope_freq_base,
        "attn_logit_softcapping": writer.add_attn_logit_softcapping,
        "final_logit_softcapping": writer.add_final_logit_softcapping,
    }.items():
        if config.get(key):
            add(config[key])
    add_more(writer)
    for key, w in weights.items():
        stored = type_of(key) if w.ndim == 2 else Type.F32
        data = gguf.quantize(w + ("gemma" in kind and "norm" in key), stored)
        if w.ndim == 2:
            weights[key] = gguf.dequantize(data, stored)
        if kind == "llama" and key.endswith(("q_proj.weight", "k_proj.weight")):
            heads = config["num_attention_heads" if "q_proj" in key else "num_key_value_heads"]
            data = data.reshape(heads, 2, -1, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(names.get_name(key, (".weight", ".bias")), data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


PLAIN = {"rope_scaling": None, "sliding_window": None, "use_sliding_window": None}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "rope_scaling": None}


@pytest.mark.parametrize(
    ("name", "changes", "table"),
    [
        ("llama", {**PLAIN, "tie_word_embeddings": True}, Type.Q4_0),
        ("qwen2", PLAIN, Type.Q8_0),
        ("qwen3", {}, Type.Q4_1),
        ("gemma2", GEMMA, Type.F16),
        ("gemma3", {**GEMMA, "sliding_window_pattern": 6, "rope_local_base_freq": 1e4}, Type.Q5_1),
        ("phi3", {**PLAIN, "partial_rotary_factor": 1}, Type.BF16),
    ],
)
def test_a_file_gives_what_its_floats_would(name, changes, table, tmp_path):
    config, weights = seeded(name, **EVEN, **changes)
    types = {"embed_tokens": table, "v_proj": Type.Q5_0, "down_proj": Type.TQ2_0}
    path = write_gguf(
        tmp_path / "model.gguf",
        config,
        weights,
        lambda key: types.get(key.split(".")[-2], Type.Q4_0),
    )
    expected = prompt_logprobs(LLM(write(tmp_path / "plain", config, weights), **SMALL))
    exact = LLM(path, precision="fp32", **SMALL)
    np.testing.assert_allclose(prompt_logprobs(exact), expected, atol=1e-3)
    # With no precision named, activations may be rounded to 8 bits.
    assert np.abs(np.subtract(prompt_logprobs(LLM(path, **SMALL)), expected)).mean() < 0.05


def test_a_sentencepiece_vocabulary(tmp_path):
    pieces = ["▁", "a", "b", "c", "bc", "ab", "▁a"]

    def add_vocabulary(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(
            ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), *pieces]
        )
        writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * len(pieces))
        writer.add_token_scores([0.0] * 259 + [-float(i) for i in range(len(pieces))])
        writer.add_bos_token_id(1)
        writer.add_eos_token_id(2)
        writer.add_chat_template("{{ bos_token }}{{ messages[0].content }}")

    path = write_gguf(tmp_path / "m.gguf", *seeded(**PLAIN), lambda _: Type.F32, add_vocabulary)
    llm = LLM(path, **SMALL)
    tokens = llm.text.encode("abc é")
    assert tokens == [1, 265, 263, 259, 3 + 0xC3, 3 + 0xA9]
    assert llm.text.decode(tokens[1:]) == "abc é"
    assert llm.chat_prompt([{"role": "user", "content": "a"}])["prompt_token_ids"] == [1, 265]


def test_bad_files_are_refused(tmp_path):
    path = tmp_path / "model.gguf"
    write_gguf(
        path, *seeded(**PLAIN), lambda _: Type.F32, lambda writer: writer.add_expert_count(8)
    )
    with pytest.raises(kiln.Error, match='"expert_count"'):
        LLM(path, **SMALL)
    whole = path.read_bytes()
    for size in (0, 3, 100, len(whole) // 2):
        path.write_bytes(whole[:size])
        with pytest.raises(kiln.Error, match="cannot be read as GGUF"):
            LLM(path, **SMALL)
