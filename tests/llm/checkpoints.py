"""Small seeded checkpoints with odd sizes. Run this file, with transformers installed, to record
what it computes for each in transformers.json."""

import json
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

RECORDED = Path(__file__).with_name("transformers.json")
VOCABULARY = 301
PROMPT = np.random.RandomState(1).randint(0, VOCABULARY, 41).tolist()
BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
# Sizes that can be quantised.
EVEN = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
TRAINED = {"original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [1.5, 3.0, 7.0]}
GEMMA = {"head_dim": 20, "query_pre_attn_scalar": 17, "sliding_window": 7}
CONFIGS = {
    "llama": {"model_type": "llama", "rope_scaling": {**LLAMA3, **TRAINED}, "rope_theta": 500.0},
    "llama-biased": {
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "hidden_act": "gelu",
        "rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 900.0},
    },
    "mistral": {"model_type": "mistral", "sliding_window": 9, "head_dim": 10},
    "qwen2": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 11,
        "max_window_layers": 1,
        "rope_scaling": {"type": "yarn", "factor": 8.0, **TRAINED},
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
    "gemma2": {
        "model_type": "gemma2",
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 4.0,
        **GEMMA,
    },
    "gemma3": {
        "model_type": "gemma3_text",
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 50.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        **GEMMA,
    },
    "phi3": {
        "model_type": "phi3",
        "partial_rotary_factor": 0.5,
        "rope_scaling": LONG,
        "original_max_position_embeddings": 64,
        "sliding_window": 30,
    },
    "phi3-long": {
        "model_type": "phi3",
        "partial_rotary_factor": 0.5,
        "rope_scaling": LONG,
        **TRAINED,
    },
}


def shapes_of(config):
    kind, width, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    size = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = (size * config[f"num_{part}_heads"] for part in ("attention", "key_value"))
    linear = {"self_attn.o_proj": (width, queries), "mlp.down_proj": (width, inner)}
    if kind == "phi3":
        linear["self_attn.qkv_proj"] = queries + 2 * keys, width
        linear["mlp.gate_up_proj"] = 2 * inner, width
    else:
        for part, rows in zip("qkv", (queries, keys, keys), strict=True):
            linear[f"self_attn.{part}_proj"] = rows, width
        linear["mlp.gate_proj"] = linear["mlp.up_proj"] = inner, width
    layer = {f"{name}.weight": shape for name, shape in linear.items()}
    for name, (rows, _) in linear.items():
        if config.get("mlp_bias") or (kind == "qwen2" and name[-7:-5] in (".q", ".k", ".v")):
            layer[f"{name}.bias"] = (rows,)
    norms = ["input", "post_attention"] + ["pre_feedforward", "post_feedforward"] * (
        "gemma" in kind
    )
    layer.update({f"{name}_layernorm.weight": (width,) for name in norms})
    if kind in ("qwen3", "gemma3_text"):
        layer.update({f"self_attn.{part}_norm.weight": (size,) for part in "qk"})
    table = config["vocab_size"], width
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": (width,)}
    if not config.get("tie_word_embeddings", "gemma" in kind):
        shapes["lm_head.weight"] = table
    for index in range(config["num_hidden_layers"]):
        shapes.update({f"model.layers.{index}.{name}": shape for name, shape in layer.items()})
    return shapes


def seeded(name="llama", seed=0, **changes):
    """A config and its weights."""
    config, random = {**BASE, **CONFIGS[name], **changes}, np.random.RandomState(seed)
    weights = {}
    for key, shape in shapes_of(config).items():
        spread = 0.2 if len(shape) == 1 else 1.5 * shape[1] ** -0.5
        centre = "norm" in key and "gemma" not in name
        weights[key] = (centre + spread * random.standard_normal(shape)).astype(np.float32)
    return config, weights


def write(folder, config, weights):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    dense = {name: np.ascontiguousarray(array) for name, array in weights.items()}
    save_file(dense, folder / "model.safetensors", {"format": "pt"})
    return folder


def prompt_logprobs(llm, prompt=PROMPT):
    """Of every token, after each of the prompt's but the last."""
    from tensorkiln import SamplingParams

    result = llm.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=-1))[0]
    return np.array([[row[t].logprob for t in sorted(row)] for row in result.prompt_logprobs[1:]])


def sample_of(logprobs):
    """A few from each position, which keeps the record small."""
    return logprobs[:, ::101]


def record():
    import torch
    import transformers

    lines = []
    for name in CONFIGS:
        with tempfile.TemporaryDirectory() as folder:
            model = transformers.AutoModelForCausalLM.from_pretrained(
                write(Path(folder), *seeded(name)), attn_implementation="eager"
            )
            with torch.no_grad():
                logprobs = model(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1)
        lines.append(f'"{name}": {sample_of(logprobs.double().numpy()).round(5).tolist()}')
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()
