"""GGUF files, in the terms of a Hugging Face checkpoint."""

from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np

from .._library import Error
from ._checkpoint import Checkpoint
from ._gguf_blocks import repack
from ._gguf_tokenizer import read_tokenizer
from ._matrices import Array, Matrix
from ._settings import ERROR_UNSUPPORTED, Settings

_FAMILIES = {name: name for name in ("llama", "qwen2", "qwen3", "gemma2", "phi3")}
_FAMILIES["gemma3"] = "gemma3_text"
_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
_WIDE_GEMMAS = {("gemma2", 46), ("gemma3", 62)}  # by layers: these scale scores by width / heads


class File(Checkpoint):
    def __init__(self, path: Path, overrides: dict[str, Any]) -> None:
        super().__init__(path)
        self.rounds_inputs = True
        self.files.append(path)
        try:
            reader = gguf.GGUFReader(path)
            values = {name: field.contents() for name, field in reader.fields.items()}
        except (OSError, ValueError, KeyError, IndexError, OverflowError) as failure:
            raise self.damaged(f"it is not a plan, and cannot be read as GGUF: {failure}") from None
        s = Settings(str(path), values)
        s.require("split.count", 0, 1)
        if reader.byte_order != "I":
            s.refuse("byte order", "it is not this machine's")
        self._kind = s.take("general.architecture")
        if self._kind not in _FAMILIES:
            s.refuse("general.architecture", f'"{self._kind}" is not among {", ".join(_FAMILIES)}')
        self._tensors = {tensor.name: tensor for tensor in reader.tensors}
        self.unread, self.has_offset_norms = set(self._tensors), True
        self.config = {**self._config(values), **overrides}
        kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
        layers = Settings(str(path), self.config).count("num_hidden_layers")
        self._names = gguf.get_tensor_name_map(kinds[self._kind], min(layers, len(self._tensors)))
        read_tokenizer(self, s)

    def _config(self, values: dict[str, Any]) -> dict[str, Any]:
        prefix = f"{self._kind}."
        own = {key.removeprefix(prefix): v for key, v in values.items() if key.startswith(prefix)}
        s = Settings(str(self.source), {key: value or None for key, value in own.items()})
        config = {name: s.take(key) for key, name in _KEYS.items() if key in own}
        width, heads = s.count("embedding_length"), s.count("attention.head_count")
        size = s.count("attention.key_length", width // heads)
        s.require("attention.value_length", size)
        config.update(
            model_type=_FAMILIES[self._kind],
            vocab_size=int(self._find("token_embd.weight").shape[-1]),
            tie_word_embeddings="output.weight" not in self._tensors,
            partial_rotary_factor=(s.count("rope.dimension_count", size) + 0.5) / size,
            rope_scaling=self._rope_scaling(s),
        )
        if "gemma" in self._kind:
            is_wide = (self._kind, s.count("block_count")) in _WIDE_GEMMAS
            config["query_pre_attn_scalar"] = width // heads if is_wide else size
        s.refuse_the_rest(["vocab_size", "rope.scaling.finetuned"])
        return config

    def _rope_scaling(self, s: Settings) -> dict[str, Any]:
        def listed(name: str) -> Any:
            return self._floats(self._find(f"{name}.weight")).tolist()

        kind = s.require("rope.scaling.type", "none", "linear", "yarn", "longrope")
        if "rope_freqs.weight" in self._tensors:
            return {"rope_type": "divided", "divisors": listed("rope_freqs")}
        if "rope_factors_long.weight" in self._tensors:
            factors = {
                f"{part}_factor": listed(f"rope_factors_{part}") for part in ("long", "short")
            }
            gain = s.take("rope.scaling.attn_factor")
            return {"rope_type": "longrope", "attention_factor": gain, **factors}
        return (
            {} if kind == "none" else {"rope_type": kind, "factor": s.take("rope.scaling.factor")}
        )

    def _own_name(self, name: str) -> str:
        return str(self._names.get_name(name, try_suffixes=(".weight", ".bias")) or name)

    def _find(self, name: str) -> Any:
        if name not in self._tensors:
            raise self.damaged(f'it has no tensor "{name}"')
        self.unread.discard(name)
        return self._tensors[name]

    def _floats(self, tensor: Any) -> Array:
        data: Array = np.asarray(tensor.data)
        kind = tensor.tensor_type
        if data.dtype.kind == "f":
            return data
        if kind.name == "BF16":
            return np.asarray(data.view(ml_dtypes.bfloat16))
        try:
            return np.asarray(gguf.dequantize(data, kind))
        except NotImplementedError:
            problem = f'{self.source}: "{tensor.name}" has the type {kind.name}, which is not read'
            raise Error(problem, ERROR_UNSUPPORTED) from None

    def _in_halves(self, name: str, w: Any) -> Any:
        """GGUF's Llama keeps the two channels of each rotary pair in neighbouring rows."""
        key = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}.get(
            name.split(".")[-2]
        )
        heads = key and (self.config.get(key) or self.config["num_attention_heads"])
        if self._kind != "llama" or not heads or w.shape[0] % (2 * heads):
            return w
        return w[np.arange(w.shape[0]).reshape(heads, -1, 2).swapaxes(1, 2).reshape(-1)]

    def has(self, name: str) -> bool:
        return self._own_name(name) in self._tensors

    def tensor(self, name: str) -> Array:
        return np.asarray(self._in_halves(name, self._floats(self._find(self._own_name(name)))))

    def matrix(self, layer: str) -> Matrix:
        name = f"{layer}.weight"
        tensor = self._find(self._own_name(name))
        packed = repack(np.asarray(tensor.data), tensor.tensor_type)
        w: Matrix = self._in_halves(name, packed or self._floats(tensor))
        return w
