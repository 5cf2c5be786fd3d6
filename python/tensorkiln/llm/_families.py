"""The families of decoders, each as its differences from Llama."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ._rotary import Rotation, kind_of, read_rotation
from ._settings import Settings


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for what a config leaves out
    norms_heads: bool = False  # queries and keys, before the rotation
    norms_outputs: bool = False  # of attention and of the MLP, before they join the residual
    norm_offset: float = 0  # added to each norm's weights
    scales_embedding: bool = False
    joins_projections: bool = False  # it has qkv_proj and gate_up_proj
    caps_scores: bool = False
    has_local_rotation: bool = False  # sliding layers have their own base, and no scaling
    windows: str = "none"  # or "all", "late" or "pattern": which layers slide


_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_GEMMA = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}
_GEMMA_PARTS: dict[str, Any] = {
    "norms_outputs": True,
    "norm_offset": 1,
    "scales_embedding": True,
    "windows": "pattern",
}
FAMILIES = {
    "llama": Family(),
    "mistral": Family({"sliding_window": 4096, "max_position_embeddings": 131072}, windows="all"),
    "qwen2": Family(_QWEN, windows="late"),
    "qwen3": Family({**_QWEN, "head_dim": 128}, norms_heads=True, windows="late"),
    "gemma2": Family(
        {
            **_GEMMA,
            "max_position_embeddings": 8192,
            "sliding_window_pattern": 2,
            "attn_logit_softcapping": 50,
            "final_logit_softcapping": 30,
        },
        caps_scores=True,
        **_GEMMA_PARTS,
    ),
    "gemma3_text": Family(
        {
            **_GEMMA,
            "vocab_size": 262208,
            "max_position_embeddings": 131072,
            "sliding_window_pattern": 6,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
        norms_heads=True,
        has_local_rotation=True,
        **_GEMMA_PARTS,
    ),
    "phi3": Family(
        {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096},
        joins_projections=True,
        windows="all",
    ),
}
_ACTIVATIONS = ("silu", "swish", "gelu", "gelu_pytorch_tanh", "gelu_new")
_HARMLESS = (
    *("_*", "*_token_id", "*_token_ids", "*_version", "*dropout", "*_pdrop", "unsloth*"),
    *("auto_map", "dtype", "torch_dtype", "initializer_range", "use_cache", "pretraining_tp"),
    *("cache_implementation", "attn_implementation", "transformers.js_config", "is_llama_config"),
    *("id2label", "label2id", "return_dict", "output_*", "chunk_size_feed_forward", "max_length"),
    *("gradient_checkpointing", "tokenizer_class", "name_or_path", "quantization_config"),
    *("attention_bias", "mlp_bias", "lm_head_bias"),  # the weights say which there are
    *("interpolate_factor", "full_attn_mod", "sliding_window_size"),  # Phi-4's and Gemma 2's relics
)


@dataclass(frozen=True)
class Architecture:
    family: Family
    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    key_heads: int
    head_size: int
    context: int
    epsilon: float
    activation: str
    score_scale: float
    score_cap: float
    logit_cap: float
    ties_embedding: bool
    layers: list[tuple[int, Rotation]]  # each one's window, which is 0 if it sees everything


def _windows(s: Settings, family: Family, count: int) -> list[int]:
    if family.windows == "none":
        return [0] * count
    window, slides = s.count("sliding_window", 0), [True] * count
    if family.windows == "late":
        first = s.take("max_window_layers", 0)
        window *= bool(s.take("use_sliding_window"))
        slides = [i >= first for i in range(count)]
    elif family.windows == "pattern":
        period = s.count("sliding_window_pattern")
        slides = [(i + 1) % period != 0 for i in range(count)]
    if kinds := s.take("layer_types"):
        if len(kinds) != count or set(kinds) - {"sliding_attention", "full_attention"}:
            s.refuse("layer_types", "each layer must be sliding_attention or full_attention")
        slides = [kind == "sliding_attention" for kind in kinds]
    return [window * layer_slides for layer_slides in slides]


def _rotary_settings(s: Settings, family: Family) -> list[Settings]:
    """For full layers and for sliding ones, from either of the forms that configs have."""
    shared = {"rope_theta": s.number("rope_theta", 1e4)}
    for key in ("partial_rotary_factor", "original_max_position_embeddings"):
        shared[key] = s.take(key)
    given = s.table("rope_parameters")
    full = given.pop("full_attention", None) or {}
    sliding = given.pop("sliding_attention", None) or {}
    full = {**shared, **given, **full, **s.table("rope_scaling")}
    if trained := shared["original_max_position_embeddings"]:
        full["original_max_position_embeddings"] = trained
    local = s.take("rope_local_base_freq") if family.has_local_rotation else None
    sliding = {**shared, "rope_theta": local, **sliding} if local or sliding else full
    return [Settings(f"{s.source}, in its rotary settings", part) for part in (full, sliding)]


def _context(s: Settings, rotary: Settings, longest: int, wanted: int | None) -> int:
    usual = limit = longest
    trained = rotary.count("original_max_position_embeddings", longest)
    if kind_of(rotary) in ("longrope", "su"):
        usual = trained  # a longer context changes the rotation of short texts too
    elif kind_of(rotary) == "yarn":
        limit = max(longest, int(trained * rotary.number("factor", 1)))
    if wanted is not None and not 2 <= wanted <= limit:
        s.refuse("max_model_len", f"it must be from 2 to the model's {limit}")
    return wanted or usual


def read_architecture(source: str, config: Mapping[str, Any], context: int | None) -> Architecture:
    family = FAMILIES.get(str(config.get("model_type")))
    s = Settings(source, {**(family.defaults if family else {}), **config})
    kind = s.take("model_type")
    if not family:
        s.refuse("model_type", f'"{kind}" is not among the families {", ".join(FAMILIES)}')
    if any(not str(name).endswith("ForCausalLM") for name in s.take("architectures", [])):
        s.refuse("architectures", "it names a model that does not generate text")
    width, heads = s.count("hidden_size"), s.count("num_attention_heads")
    key_heads, head_size = (
        s.count("num_key_value_heads", heads),
        s.count("head_dim", width // heads),
    )
    if heads % key_heads:
        s.refuse("num_key_value_heads", f"it must divide the {heads} heads")
    longest, rotary = s.count("max_position_embeddings", 2048), _rotary_settings(s, family)
    context = _context(s, rotary[0], longest, context)
    rotations = [read_rotation(part, head_size, longest, context) for part in rotary]
    is_gemma = "hidden_activation" in family.defaults
    s.take("hidden_act")
    architecture = Architecture(
        *(family, s.count("vocab_size"), width, s.count("intermediate_size")),
        *(heads, key_heads, head_size, context),
        epsilon=s.number("rms_norm_eps", 1e-6),
        activation=s.require("hidden_activation", *_ACTIVATIONS[3:], *_ACTIVATIONS[:3])
        if is_gemma
        else s.require("hidden_act", *_ACTIVATIONS),
        score_scale=(s.number("query_pre_attn_scalar") if is_gemma else head_size) ** -0.5,
        score_cap=s.number("attn_logit_softcapping", 0) if family.caps_scores else 0.0,
        logit_cap=s.number("final_logit_softcapping", 0) if is_gemma else 0.0,
        ties_embedding=bool(s.take("tie_word_embeddings")),
        layers=[
            (window, rotations[window > 0])
            for window in _windows(s, family, s.count("num_hidden_layers"))
        ],
    )
    s.refuse_the_rest(_HARMLESS)
    return architecture
