"""A GGUF file's vocabulary as a tokenizer.json."""

import json
from typing import Any

from ._checkpoint import Checkpoint
from ._settings import Settings

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPACE = "\u2581"
_ENDS_OF_TURNS = ("<|im_end|>", "<|eot_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>")


def _byte_level(splits: bool) -> dict[str, Any]:
    return {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": splits,
    }


def _words(digits: str) -> list[dict[str, Any]]:
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    split = {
        "type": "Split",
        "pattern": {"Regex": pattern},
        "behavior": "Isolated",
        "invert": False,
    }
    return [split, _byte_level(False)]


_SPLITTERS = {
    "gpt-2": [_byte_level(True)],
    "smollm": [{"type": "Digits", "individual_digits": True}, _byte_level(True)],
    "llama-bpe": _words(r"\p{N}{1,3}"),
    "qwen2": _words(r"\p{N}"),
    "deepseek-r1-qwen": _words(r"\p{N}"),
}


def _byte_pairs(s: Settings) -> dict[str, Any]:
    splitter = s.take("tokenizer.ggml.pre")
    if splitter not in _SPLITTERS:
        s.refuse("tokenizer.ggml.pre", f'"{splitter}" is not among {", ".join(_SPLITTERS)}')
    merges = [merge.split(" ", 1) for merge in s.take("tokenizer.ggml.merges", [])]
    return {
        "model": {"merges": merges, "ignore_merges": splitter == "llama-bpe"},
        "normalizer": {"type": "NFC"} if "qwen" in splitter else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": _SPLITTERS[splitter]},
        "decoder": _byte_level(True),
    }


def _sentence_pieces(s: Settings, tokens: list[str], kinds: list[int]) -> dict[str, Any]:
    """SentencePiece joins the two neighbours that make the piece with the highest score."""
    scores = s.take("tokenizer.ggml.scores", [0] * len(tokens))
    pieces = {
        t: score for t, score, kind in zip(tokens, scores, kinds, strict=False) if kind == _NORMAL
    }
    merges = [
        [piece[:cut], piece[cut:]]
        for piece in sorted(pieces, key=lambda piece: -pieces[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
    normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if s.take("tokenizer.ggml.add_space_prefix", True):
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "model": {"merges": merges, "byte_fallback": True},
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _beginning_with(token: str, number: int) -> dict[str, Any]:
    first = {"SpecialToken": {"id": token, "type_id": 0}}
    a, b = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [first, a],
        "pair": [first, a, b],
        "special_tokens": {token: {"id": token, "ids": [number], "tokens": [token]}},
    }


def read_tokenizer(checkpoint: Checkpoint, s: Settings) -> None:
    """Also the chat template and the stop tokens."""
    ids = {name: s.take(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "eos", "eot", "eom")}
    checkpoint.stop_tokens = {ids["eos"], ids["eot"], ids["eom"]} - {None}
    kind = s.require("tokenizer.ggml.model", "none", "no_vocab", "gpt2", "llama")
    tokens = s.take("tokenizer.ggml.tokens")
    if not tokens or kind not in ("gpt2", "llama"):
        return
    s.require("tokenizer.ggml.add_eos_token", False)
    kinds = s.take("tokenizer.ggml.token_type", [_NORMAL] * len(tokens))
    special = {name: tokens[i] for name, i in ids.items() if i in range(len(tokens))}
    tokenizer = _byte_pairs(s) if kind == "gpt2" else _sentence_pieces(s, tokens, kinds)
    tokenizer["model"].update(type="BPE", vocab={token: i for i, token in enumerate(tokens)})
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": i, "content": token, "special": kind != _USER_DEFINED, **flags}
        for i, (token, kind) in enumerate(zip(tokens, kinds, strict=False))
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    usually_begins = kind == "llama" or s.take("tokenizer.ggml.pre") == "llama-bpe"
    if s.take("tokenizer.ggml.add_bos_token", usually_begins) and "bos" in special:
        tokenizer["post_processor"] = _beginning_with(special["bos"], ids["bos"])
    checkpoint.tokenizer = json.dumps({"version": "1.0", "added_tokens": added, **tokenizer})
    checkpoint.stop_tokens |= {t["id"] for t in added if t["content"] in _ENDS_OF_TURNS}
    checkpoint.chat = {
        "template": s.take("tokenizer.chat_template"),
        "special_tokens": {f"{name}_token": token for name, token in special.items()},
    }
