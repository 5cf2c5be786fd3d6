"""Hugging Face's folders: a config, safetensors files and a tokenizer."""

import json
import math
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from .._library import Error
from ._checkpoint import Checkpoint
from ._matrices import Array, Matrix
from ._quantized import has_fp8_activations, matrix_reader
from ._settings import ERROR_FILE, ERROR_UNSUPPORTED, Settings

FILE_PATTERNS = ("*config.json", "tokenizer.json", "special_tokens_map.json", "chat_template.*")
INDEX, WEIGHTS = "model.safetensors.index.json", "model*.safetensors"
_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    "U8": "uint8",
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
}
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_TEXT_PREFIXES = {"language_model.": "", "model.language_model.": "model."}
_NOT_TEXT = ("vision_tower.", "multi_modal_projector.", "rotary_emb.inv_freq")


class Folder(Checkpoint):
    def __init__(self, path: Path, overrides: dict[str, Any]) -> None:
        super().__init__(path)
        if not (path / "config.json").is_file():
            raise Error(f"{path} has no config.json, so it is not a checkpoint", ERROR_FILE)
        config = self._json("config.json")
        self.config = {**self._text_config(config), **overrides}
        self._tensors: dict[str, Array] = {}
        settings = Settings(str(path / "config.json"), config)
        self._read_matrix = matrix_reader(settings)
        self.rounds_to_fp8 = has_fp8_activations(settings)
        self._read_text_parts(config)

    def _text(self, name: str) -> str | None:
        path = self.source / name
        if not path.is_file():
            return None
        self.files.append(path)
        try:
            return path.read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as failure:
            raise self.damaged(f"cannot read {name}: {failure}") from None

    def _json(self, name: str) -> dict[str, Any]:
        text = self._text(name)
        try:
            return dict(json.loads("{}" if text is None else text))
        except (TypeError, ValueError) as failure:
            raise self.damaged(f"{name} is not a JSON object: {failure}") from None

    @staticmethod
    def _text_config(config: dict[str, Any]) -> dict[str, Any]:
        """Gemma 3's larger models keep theirs beside an image encoder's."""
        if config.get("model_type") != "gemma3":
            return config
        return {"model_type": "gemma3_text", **config.get("text_config", {})}

    def _read_text_parts(self, config: dict[str, Any]) -> None:
        generation = self._json("generation_config.json")
        settings = {**self._json("special_tokens_map.json"), **self._json("tokenizer_config.json")}
        self.tokenizer = self._text("tokenizer.json")
        template = self._text("chat_template.jinja") or settings.get("chat_template")
        template = template or self._json("chat_template.json").get("chat_template")
        if isinstance(template, list):
            template = {item["name"]: item["template"] for item in template}.get("default")
        special = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in settings.items()
            if key.endswith("_token") and isinstance(value, dict | str)
        }
        sampling = {key: generation[key] for key in _SAMPLING if generation.get(key) is not None}
        self.chat = {"template": template, "special_tokens": special, "sampling": sampling}
        stops: Any = generation.get("eos_token_id", config.get("eos_token_id"))
        self.stop_tokens = set(
            stops if isinstance(stops, list) else [] if stops is None else [stops]
        )

    def _map_weights(self) -> None:
        shards = set(self._json(INDEX).get("weight_map", {}).values())
        paths = [self.source / Path(name).name for name in sorted(shards)]
        paths = (
            paths or sorted(self.source.glob(WEIGHTS)) or sorted(self.source.glob("*.safetensors"))
        )
        if not paths:
            raise Error(
                f"{self.source} has no .safetensors file. Kiln never unpickles a .bin or .pt file, "
                "as that can run its code; save the model again as safetensors",
                ERROR_UNSUPPORTED,
            )
        for path in paths:
            self.files.append(path)
            try:
                self._map_file(path)
            except (OSError, safetensors.SafetensorError) as failure:
                raise self.damaged(f"cannot read {path.name}: {failure}") from None
        self.unread = {name for name in self._tensors if not any(p in name for p in _NOT_TEXT)}

    def _map_file(self, path: Path) -> None:
        """The library would copy each tensor. It has checked that they fill the file's end."""
        with safetensors.safe_open(path, "numpy") as file:
            slices = [(name, file.get_slice(name)) for name in file.offset_keys()]
            forms = [(name, part.get_dtype(), part.get_shape()) for name, part in slices]
        data = np.asarray(np.memmap(path, mode="r"))
        end = len(data)
        for name, type_name, shape in reversed(forms):
            if type_name not in _DTYPES:
                raise Error(f'{path}: "{name}" has the type {type_name}', ERROR_UNSUPPORTED)
            dtype = np.dtype(_DTYPES[type_name])
            start = end - math.prod(shape) * dtype.itemsize
            for prefix, plain in _TEXT_PREFIXES.items():
                name = plain + name.removeprefix(prefix) if name.startswith(prefix) else name
            self._tensors[name], end = data[start:end].view(dtype).reshape(shape), start

    def has(self, name: str) -> bool:
        if not self._tensors:
            self._map_weights()
        return name in self._tensors

    def tensor(self, name: str) -> Array:
        if not self.has(name):
            raise self.damaged(f'the weights have no "{name}"')
        self.unread.discard(name)
        return self._tensors[name]

    def matrix(self, layer: str) -> Matrix:
        try:
            return self._read_matrix(self, layer)
        except (ValueError, IndexError) as failure:
            raise self.damaged(f'the tensors of "{layer}" do not fit together: {failure}') from None
