"""What a request asks for, and what it gets. The names are those that vLLM's users know."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._library import Error

_MOST = 2**31 - 1
_WHOLE = {
    "n": (1, 1024),
    "max_tokens": (1, _MOST),
    "min_tokens": (0, _MOST),
    "top_k": (-1, _MOST),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (-1, _MOST),
    "prompt_logprobs": (-1, _MOST),
}
_REAL = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-3, 1e3),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}
_OPTIONAL = ("max_tokens", "seed", "logprobs", "prompt_logprobs")


@dataclass(kw_only=True)
class SamplingParams:
    """How to generate. docs/language-models.md describes each field."""

    n: int = 1
    max_tokens: int | None = 16
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False

    def __post_init__(self) -> None:
        for name, (least, most) in {**_WHOLE, **_REAL}.items():
            value, kind = getattr(self, name), numbers.Integral if name in _WHOLE else numbers.Real
            if value is None and name in _OPTIONAL:
                continue
            if not isinstance(value, kind) or not least <= value <= most:  # type: ignore[operator]
                what = "a whole number" if name in _WHOLE else "a number"
                raise Error(f"{name} must be {what} from {least} to {most}, not {value!r}")
        if not all(isinstance(text, str) and text for text in self.stop_strings):
            raise Error("stop must be strings that are not empty")
        if self.stop_strings and not self.detokenize:
            raise Error("stop strings need detokenize=True")
        if self.allowed_token_ids is not None and not len(self.allowed_token_ids):
            raise Error("allowed_token_ids is empty")
        if sum(x is not None for x in (self.allowed_token_ids, self.json_schema, self.regex)) > 1:
            raise Error("give only one of allowed_token_ids, json_schema and regex")

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None  # 1 for the likeliest; None for a token beyond those asked for
    decoded_token: str | None


# For one position: its own token, and then the likeliest.
Logprobs = dict[int, Logprob]


@dataclass(slots=True)
class Delta:
    """What one answer has gained. Its last has a `finish_reason`."""

    prompt_index: int
    index: int  # among the prompt's n answers
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    finish_reason: str | None = None  # "stop" or "length"
    stop_reason: str | int | None = None  # the request's own stop string or token
    num_cached_tokens: int = 0


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        pairs = zip(self.logprobs, self.token_ids, strict=True)
        return math.fsum(position[token].logprob for position, token in pairs)


@dataclass
class RequestOutput:
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[Logprobs | None] | None = None  # the first token has none
    num_cached_tokens: int = 0

    def add(self, delta: Delta) -> None:
        output = self.outputs[delta.index]
        output.text += delta.text
        output.token_ids += delta.token_ids
        output.finish_reason, output.stop_reason = delta.finish_reason, delta.stop_reason
        if output.logprobs is not None:
            output.logprobs += delta.logprobs
        if delta.index == 0:
            self.num_cached_tokens = delta.num_cached_tokens
            if self.prompt_logprobs is not None:
                self.prompt_logprobs += delta.prompt_logprobs
