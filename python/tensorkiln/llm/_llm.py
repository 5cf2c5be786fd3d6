"""A language model that is ready to generate."""

import ctypes
import functools
import json
import logging
import math
import os
import queue
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._engine import Engine
from .._library import Error, Handle, library
from ._answer import Answer, Masker, token_array
from ._build import extra, metadata, open_model
from ._requests import CompletionOutput, Delta, RequestOutput, SamplingParams
from ._structs import CGeneratorOptions
from ._worker import Job, News, Worker

if TYPE_CHECKING:
    from ._grammar import Grammars
    from ._text import Message, Text

Model = str | os.PathLike[str] | Engine
Prompt = str | Sequence[int] | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None


def _count(name: str, value: int | None) -> int:
    if value is not None and not 0 < value < 2**31:
        raise Error(f"{name} must be positive, not {value}")
    return value or 0


class LLM:
    """A checkpoint's folder or hub name, a GGUF file, or a plan. Threads may share it, and their
    requests are batched together. docs/language-models.md describes the options."""

    def __init__(
        self,
        model: Model,
        *,
        device: str = "auto",
        precision: str | None = None,
        quantization: str | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        memory_fraction: float | None = None,
        pages: int | None = None,
        enable_prefix_caching: bool = True,
        run_ahead: bool | None = None,
        num_speculative_tokens: int | None = None,
        draft_model: Model | None = None,
        **options: Any,
    ) -> None:
        if memory_fraction is not None and not 0 < memory_fraction <= 1:
            raise Error(f"memory_fraction must be above 0 and at most 1, not {memory_fraction}")
        settings = CGeneratorOptions(
            ctypes.sizeof(CGeneratorOptions),
            _count("max_num_seqs", max_num_seqs),
            _count("max_num_batched_tokens", max_num_batched_tokens),
            _count("max_model_len", max_model_len),
            _count("pages", pages),
            memory_fraction or 0,
            not enable_prefix_caching,
            0 if run_ahead is None else 1 if run_ahead else -1,
            _count("num_speculative_tokens", num_speculative_tokens or None),
        )
        options.update(precision=precision, quantization=quantization, max_model_len=max_model_len)
        self.engine = open_model(model, device=device, **options)
        if draft_model is not None:
            draft = self._open_draft(draft_model, options)
            settings.draft = draft._handle._as_parameter_
        self._worker = Worker(
            Handle(
                *(library.kiln_generator_create, library.kiln_generator_release),
                *(self.engine._handle, ctypes.byref(settings)),
            )
        )
        self._close = weakref.finalize(self, self._worker.close)
        self.max_model_len: int = self.status["max_length"]
        if not max_model_len and self.max_model_len < int(metadata(self.engine, "context") or 0):
            logging.getLogger("tensorkiln").warning(
                "there is room for sequences of only %d tokens", self.max_model_len
            )
        self._chat = json.loads(metadata(self.engine, "chat") or "{}")
        tokenizer = metadata(self.engine, "tokenizer")
        self._text: Text | None = (
            extra("._text").Text(tokenizer, self._chat, model) if tokenizer else None
        )

    def _open_draft(self, model: Model, options: dict[str, Any]) -> Engine:
        is_built = isinstance(model, Engine) or library.kiln_is_plan(os.fsencode(model))
        shared = ("threads",) if is_built else ("threads", "precision", "block_size")
        return open_model(model, device=self.engine.device, **{k: options.get(k) for k in shared})

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the requests under way, and frees the cache."""
        self._close()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan, which has the tokenizer, chat template and stop tokens in it."""
        self.engine.save(path)

    @property
    def status(self) -> dict[str, int]:
        """The fields of kiln_generator_status, as of the last step."""
        return self._worker.status

    def get_default_sampling_params(self, **changes: Any) -> SamplingParams:
        """With the temperature and the like that the checkpoint recommends."""
        return SamplingParams(**{**self._chat.get("sampling", {}), **changes})

    @property
    def text(self) -> "Text":
        """The tokenizer, with `encode(text)` and `decode(token_ids)`."""
        if not self._text:
            raise Error("this model came with no tokenizer.json, so it takes only token ids")
        return self._text

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None
    ) -> list[RequestOutput]:
        """Continues each prompt, which is a text or a list of token ids."""
        results, job = self._prepare(prompts, sampling_params)
        for delta in self._deltas(job):
            results[delta.prompt_index].add(delta)
        return results

    def stream(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None
    ) -> Generator[Delta, None, None]:
        """As `generate`, piece by piece. Closing the iterator cancels what is left."""
        return self._deltas(self._prepare(prompts, sampling_params)[1])

    def chat_prompt(self, messages: "Sequence[Message]", /, **variables: Any) -> dict[str, Any]:
        """A conversation as a prompt. `variables` go to the model's template."""
        text = self.text.render(messages, **variables)
        return {"prompt": text, "prompt_token_ids": self.text.encode(text, False)}

    def chat(
        self,
        messages: "Sequence[Message] | Sequence[Sequence[Message]]",
        sampling_params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers a conversation, or a list of them; by default, until the model stops."""
        is_many = len(messages) and isinstance(messages[0], list | tuple)
        conversations: Any = messages if is_many else [messages]
        prompts = [self.chat_prompt(c, **(chat_template_kwargs or {})) for c in conversations]
        params = sampling_params or self.get_default_sampling_params(max_tokens=None)
        return self.generate(prompts, params)

    def perplexity(self, text: str | Sequence[int], window: int = 512) -> float:
        """Over windows of so many tokens, which do not overlap."""
        tokens = self.text.encode(text) if isinstance(text, str) else list(text)
        if min(len(tokens), window) < 2:
            raise Error("perplexity needs at least two tokens, in the text and in a window")
        window = min(window, self.max_model_len - 1)
        windows = [tokens[first : first + window] for first in range(0, len(tokens), window)]
        params = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0, detokenize=False)
        logprobs = [
            next(iter(position.values())).logprob
            for delta in self.stream(windows, params)
            for position in delta.prompt_logprobs
        ]
        return math.exp(-math.fsum(logprobs) / len(logprobs))

    @functools.cached_property
    def _grammars(self) -> "Grammars":
        stops = list(map(int, (metadata(self.engine, "stop_tokens") or "").split()))
        made: Grammars = extra("._grammar").Grammars(
            self.text.json, self.status["vocabulary"], stops
        )
        return made

    def _maskers(self, params: SamplingParams) -> Sequence[Masker | None]:
        if params.json_schema is not None or params.regex is not None:
            grammar = self._grammars.start(params)
            return [grammar.copy().mask_after for _ in range(params.n)]
        if params.allowed_token_ids is None:
            return [None] * params.n
        allowed = np.zeros(self.status["vocabulary"], bool)
        allowed[token_array("allowed_token_ids", params.allowed_token_ids, len(allowed))] = True
        mask = np.packbits(allowed, bitorder="little").tobytes()
        return [lambda _tokens: mask] * params.n

    def _prepare(self, prompts: Any, params: Params) -> tuple[list[RequestOutput], list[Answer]]:
        """Empty results, and the answers that will fill them."""
        is_one = isinstance(prompts, str | Mapping)
        prompts = [prompts] if is_one else list(prompts)
        if prompts and isinstance(prompts[0], int | np.integer):
            prompts = [prompts]
        if params is None or isinstance(params, SamplingParams):
            params = [params or self.get_default_sampling_params()] * len(prompts)
        if len(params) != len(prompts):
            raise Error(f"there are {len(prompts)} prompts, but {len(params)} SamplingParams")
        results, answers, vocabulary = [], [], self.status["vocabulary"]
        for number, (prompt, p) in enumerate(zip(prompts, params, strict=True)):
            if not isinstance(prompt, Mapping):
                prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
            text, given = prompt.get("prompt"), prompt.get("prompt_token_ids")
            given = self.text.encode(text) if given is None and isinstance(text, str) else given
            tokens = token_array("the prompt", given, vocabulary)
            for index, masker in enumerate(self._maskers(p)):
                answers.append(Answer((number, index), tokens, p, vocabulary, self._text, masker))
            outputs = [
                CompletionOutput(index, logprobs=None if p.logprobs is None else [])
                for index in range(p.n)
            ]
            scores: Any = None if p.prompt_logprobs is None else [None]
            results.append(RequestOutput(text, tokens.tolist(), outputs, scores))
        return results, answers

    def _submit(self, answers: list[Answer], deliver: Callable[[News], object]) -> Job:
        job = Job(answers, deliver)
        self._worker.submit(job)
        return job

    def _deltas(self, answers: list[Answer]) -> Generator[Delta, None, None]:
        inbox: queue.SimpleQueue[News] = queue.SimpleQueue()
        job, left = self._submit(answers, inbox.put), len(answers)
        try:
            while left:
                for _, item in inbox.get():
                    if isinstance(item, BaseException):
                        raise item
                    left -= item.finish_reason is not None
                    yield item
        finally:
            self._worker.cancel(job)
