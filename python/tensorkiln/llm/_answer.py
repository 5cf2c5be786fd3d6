"""One answer under way: its request in C's terms, and its tokens turned into text."""

import ctypes
import secrets
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .._library import Error
from ._requests import Delta, Logprob, Logprobs, SamplingParams
from ._structs import FINISHED_CANCELLED, FINISHED_STOP, AllowFunction, CSampling, CTokenEvent

if TYPE_CHECKING:
    from ._text import Text

Masker = Callable[[list[int]], bytes]  # from the new tokens to the next one's mask
_ODD_CONSTANT = 0x9E3779B97F4A7C15  # keeps the seeds of a prompt's answers far from each other


def token_array(name: str, tokens: Any, vocabulary: int) -> NDArray[np.int32]:
    try:
        array = np.asarray(tokens)
    except ValueError:
        array = np.asarray(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise Error(f"{name} must be a list of token ids")
    if len(bad := array[(array < 0) | (array >= vocabulary)] if array.size else array):
        raise Error(f"{name} has the token {bad[0]}, but the model's are 0 to {vocabulary - 1}")
    return array.astype(np.int32)


class _Allower:
    """The callback for masks. An exception cannot cross C, so it is kept."""

    def __init__(self, masker: Masker, size: int) -> None:
        self._masker, self._size, self._seen = masker, size, 0
        self.failure: BaseException | None = None

    def __call__(self, _user: int, tokens: Any, count: int, mask: int) -> bool:
        try:
            ctypes.memmove(mask, self._masker(tokens[self._seen : count]), self._size)
        except BaseException as failure:
            self.failure = failure
        self._seen = count
        return self.failure is not None


class Answer:
    def __init__(
        self,
        place: tuple[int, int],
        prompt: NDArray[np.int32],
        params: SamplingParams,
        vocabulary: int,
        text: "Text | None",
        masker: Masker | None,
    ) -> None:
        self.place, self.prompt, self._params = place, prompt, params
        self._text = text if params.detokenize else None
        if params.stop_strings and not text:
            raise Error("stop strings need a tokenizer, and this model has none")
        self._stops = params.stop_strings
        self._step = self._text and self._text.stream(prompt.tolist(), params.skip_special_tokens)
        self._held = ""  # text that may be the start of a stop string
        self._unspelled: list[int] = []  # tokens that are part of a character
        self._count = 0
        self._allower = masker and _Allower(masker, -(-vocabulary // 8))
        self._wanted = [
            vocabulary if count == -1 else count
            for count in (params.logprobs, params.prompt_logprobs)
        ]
        self.sampling = self._sampling(vocabulary)

    def _sampling(self, vocabulary: int) -> CSampling:
        p, biases = self._params, self._params.logit_bias or {}
        stop_tokens = () if p.stop_token_ids is None else p.stop_token_ids
        self._lists = (
            token_array("stop_token_ids", stop_tokens, vocabulary),
            token_array("logit_bias", list(biases), vocabulary),
            np.array(list(biases.values()), np.float32),
        )
        stops, bias_tokens, bias_values = (array.ctypes.data for array in self._lists)
        seed = secrets.randbits(64) if p.seed is None else p.seed + self.place[1] * _ODD_CONSTANT
        return CSampling(
            *(ctypes.sizeof(CSampling), p.max_tokens or 0, p.min_tokens, p.temperature),
            *(max(p.top_k, 0), max(p.top_p, 1e-30), p.min_p),
            *(p.repetition_penalty, p.presence_penalty, p.frequency_penalty),
            *(int(seed) % 2**64, bool(p.ignore_eos), len(stop_tokens), stops),
            *(len(biases), bias_tokens, bias_values),
            p.logprobs is not None,
            p.prompt_logprobs is not None and self.place[1] == 0,
            max(count or 0 for count in self._wanted),
            AllowFunction(self._allower) if self._allower else AllowFunction(),
        )

    def take(self, event: CTokenEvent, delta: Delta) -> None:
        token, finish = event.token, event.finish
        if finish == FINISHED_CANCELLED:
            raise (self._allower and self._allower.failure) or Error("no token is allowed next")
        delta.num_cached_tokens = event.cached
        if event.is_prompt:
            delta.prompt_logprobs.append(self._logprobs(event, self._wanted[1] or 0))
            return
        self._count += 1
        delta.token_ids.append(token)
        if self._wanted[0] is not None:
            delta.logprobs.append(self._logprobs(event, self._wanted[0]))
        if finish:
            delta.finish_reason = "stop" if finish == FINISHED_STOP else "length"
            delta.stop_reason = token if token in self._lists[0] else None
        if self._step:
            is_spoken = finish != FINISHED_STOP or self._params.include_stop_str_in_output
            self._add_text(self._spell([token] * is_spoken, bool(finish)), delta)

    def _spell(self, tokens: Sequence[int], is_last: bool) -> str:
        assert self._step and self._text
        for token in tokens:
            if (piece := self._step(token)) is not None:
                self._unspelled.clear()
                return piece
            self._unspelled.append(token)
        if not is_last:
            return ""
        return self._text.decode(self._unspelled, self._params.skip_special_tokens)

    def _add_text(self, piece: str, delta: Delta) -> None:
        if not self._stops:
            delta.text += piece
            return
        text = self._held + piece
        found = [
            (at + len(stop), at, stop)
            for stop in self._stops
            if (at := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if found and self._count > self._params.min_tokens:
            end, start, delta.stop_reason = min(found)
            delta.finish_reason = "stop"
            delta.text += text[: end if self._params.include_stop_str_in_output else start]
            return
        safe = len(text)
        if not delta.finish_reason:
            starts = (i for i in range(safe) if any(s.startswith(text[i:]) for s in self._stops))
            safe = next(starts, safe)
        delta.text += text[:safe]
        self._held = text[safe:]

    def _logprobs(self, event: CTokenEvent, count: int) -> Logprobs:
        spell = self._text.piece if self._text else lambda _token: None
        position = {event.token: Logprob(event.logprob, None, spell(event.token))}
        pairs = zip(
            event.alternative_tokens[:count], event.alternative_logprobs[:count], strict=True
        )
        for rank, (token, logprob) in enumerate(pairs, 1):
            position[token] = Logprob(logprob, rank, spell(token))
        return position
