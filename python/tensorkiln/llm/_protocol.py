"""The requests and replies of OpenAI's API. A field that is not honoured is refused by name."""

import itertools
import time
import uuid
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from .._library import Error
from ._llm import LLM
from ._requests import Delta, Logprob, Logprobs, SamplingParams

Json = dict[str, Any]
StopString = Annotated[str, StringConstraints(max_length=1024)]
_PASSED_ON = {
    *("n", "max_tokens", "min_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "stop_token_ids"),
    *("ignore_eos", "allowed_token_ids", "skip_special_tokens", "include_stop_str_in_output"),
    "regex",
}
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class StreamOptions(_Strict):
    include_usage: bool | None = None
    continuous_usage_stats: Literal[False] | None = None
    include_obfuscation: Literal[False] | None = None


class NamedSchema(_Strict):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    definition: Json = Field({}, alias="schema")


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Request(_Strict):
    ID_PREFIX: ClassVar[str]
    OBJECTS: ClassVar[tuple[str, str]]  # of a whole reply, and of a chunk

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = Field(None, ge=1, le=128)
    max_tokens: int | None = None
    temperature: float | None = Field(None, le=2)
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: StopString | Annotated[list[StopString], Field(max_length=32)] | None = None
    logit_bias: dict[Annotated[str, StringConstraints(pattern="^[0-9]{1,9}$")], float] | None = None
    response_format: ResponseFormat | None = None
    user: str | None = None
    # These go beyond OpenAI's.
    min_tokens: int | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    stop_token_ids: list[int] | None = Field(None, max_length=1024)
    ignore_eos: bool | None = None
    allowed_token_ids: list[int] | None = None
    regex: str | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, body: Any) -> Any:
        """Clients send null for what they leave unset, and that asks for nothing."""
        return {k: v for k, v in body.items() if v is not None} if isinstance(body, dict) else body

    @property
    def answer_count(self) -> int:
        return self.n or 1

    @property
    def only_echoes(self) -> bool:
        """Then each answer has one token, which is left out of the reply."""
        return False

    @property
    def has_grammar(self) -> bool:
        return self.response_format is not None or self.regex is not None

    @abstractmethod
    def prepare(self, llm: LLM) -> tuple[list[Any], SamplingParams]: ...

    @abstractmethod
    def choice(self, delta: Delta, progress: "Choice") -> Json:
        """For a chunk, or for a whole answer as one delta."""

    def _params(self, llm: LLM, **own: Any) -> SamplingParams:
        given = {**self.model_dump(include=_PASSED_ON, exclude_none=True), **own}
        given["logit_bias"] = {int(token): b for token, b in (self.logit_bias or {}).items()}
        form = self.response_format
        if form and form.type == "json_object":
            given["json_schema"] = {"type": "object"}
        elif form and form.type == "json_schema":
            if not form.json_schema:
                raise Error("a response_format of the type json_schema needs a json_schema")
            given["json_schema"] = form.json_schema.definition
        return llm.get_default_sampling_params(**given)

    def envelope(self, model: str) -> Json:
        return {
            "id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}",
            "object": self.OBJECTS[bool(self.stream)],
            "created": int(time.time()),
            "model": model,
        }


class Choice:
    """How far one answer has been written."""

    def __init__(self, prompt_text: str, first_piece: str) -> None:
        self.prompt_text, self.first_piece = prompt_text, first_piece
        self.has_begun, self.offset = False, 0


def _own(position: Logprobs) -> Logprob:
    return next(iter(position.values()))


def _likeliest(position: Logprobs) -> list[Logprob]:
    return sorted((x for x in position.values() if x.rank), key=lambda x: x.rank or 0)


def _entry(x: Logprob) -> Json:
    text = x.decoded_token or ""
    spelled = None if "\ufffd" in text else list(text.encode())
    return {"token": text, "logprob": max(x.logprob, _LEAST_LOGPROB), "bytes": spelled}


class ChatRequest(Request):
    ID_PREFIX = "chatcmpl"
    OBJECTS = "chat.completion", "chat.completion.chunk"

    messages: list[Json]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    chat_template_kwargs: Json | None = None
    tools: list[Any] | None = None
    tool_choice: Literal["none", "auto"] | None = None
    parallel_tool_calls: bool | None = None
    store: Literal[False] | None = None
    metadata: Json | None = None

    def prepare(self, llm: LLM) -> tuple[list[Any], SamplingParams]:
        if self.tools:
            raise Error("tools are not supported; response_format can give JSON of a schema")
        if self.top_logprobs and not self.logprobs:
            raise Error("top_logprobs needs logprobs to be true")
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        most = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        params = self._params(llm, max_tokens=most, logprobs=logprobs)
        return [llm.chat_prompt(self.messages, **self.chat_template_kwargs or {})], params

    def choice(self, delta: Delta, progress: Choice) -> Json:
        message = {"content": delta.text} | ({} if progress.has_begun else {"role": "assistant"})
        entries = [
            {**_entry(_own(position)), "top_logprobs": list(map(_entry, _likeliest(position)))}
            for position in delta.logprobs
        ]
        return {
            "delta" if self.stream else "message": message,
            "logprobs": {"content": entries} if self.logprobs else None,
        }


class CompletionRequest(Request):
    ID_PREFIX = "cmpl"
    OBJECTS = "text_completion", "text_completion"

    prompt: str | Annotated[list[int] | list[str] | list[list[int]], Field(min_length=1)]
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool | None = None
    best_of: Literal[1] | None = None
    suffix: None = None

    @property
    def _prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    @property
    def answer_count(self) -> int:
        return len(self._prompts) * (self.n or 1)

    @property
    def only_echoes(self) -> bool:
        return bool(self.echo) and self.max_tokens == 0

    def prepare(self, llm: LLM) -> tuple[list[Any], SamplingParams]:
        scored = self.logprobs if self.echo else None
        if scored is not None and (self.n or 1) > 1:
            raise Error("echo with logprobs needs n to be 1")
        own = {"logprobs": self.logprobs, "prompt_logprobs": scored}
        return self._prompts, self._params(
            llm, **own, **{"max_tokens": 1} if self.only_echoes else {}
        )

    def choice(self, delta: Delta, progress: Choice) -> Json:
        echoes = self.echo and not progress.has_begun
        text = progress.prompt_text + delta.text if echoes else delta.text
        if self.logprobs is None:
            return {"text": text, "logprobs": None}
        positions = delta.prompt_logprobs + delta.logprobs
        own = [_entry(_own(position)) for position in positions]
        unscored = [None] if echoes else []  # nothing comes before a prompt's first token
        tokens = [progress.first_piece] * len(unscored) + [entry["token"] for entry in own]
        *offsets, progress.offset = itertools.accumulate(map(len, tokens), initial=progress.offset)
        tops = [{e["token"]: e["logprob"] for e in map(_entry, p.values())} for p in positions]
        logprobs = {
            "tokens": tokens,
            "token_logprobs": [*unscored, *(entry["logprob"] for entry in own)],
            "top_logprobs": [*unscored, *tops],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}
