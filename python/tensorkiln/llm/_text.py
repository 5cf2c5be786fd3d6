"""Tokens and text: the tokenizer, and the chat template."""

import datetime
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
import tokenizers

from .._library import Error
from ._settings import ERROR_MODEL

Message = Mapping[str, Any]
_CONTEXT = 8  # tokens of a prompt that decide how its answer's first is spelled


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _plain_content(message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise Error('each message is a dict with a "role" and a "content"')
    content = message.get("content") or ""
    if not isinstance(content, str):
        for part in content if isinstance(content, list) else [None]:
            if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
                raise Error("a message's content must be text, or a list of parts of text")
        content = "\n".join(part["text"] for part in content)
    role = "system" if message["role"] == "developer" else message["role"]
    return {**message, "role": role, "content": content}


class Text:
    def __init__(self, tokenizer_json: str, chat: Mapping[str, Any], source: object) -> None:
        try:
            tokenizer: Any = tokenizers.Tokenizer.from_str(tokenizer_json)
        except Exception as failure:  # the library raises nothing narrower
            raise Error(f"{source}: cannot read its tokenizer: {failure}", ERROR_MODEL) from None
        # transformers holds its users to versions before 1.0, whose calls differ.
        self._is_compiled = hasattr(tokenizer, "compile")
        if self._is_compiled:
            tokenizer.padding = tokenizer.truncation = None
        else:
            tokenizer.no_padding()
            tokenizer.no_truncation()
        self.json = tokenizer_json
        self._tokenizer = tokenizer.compile() if self._is_compiled else tokenizer
        self._chat = chat
        self.piece = functools.cache(self._piece)

    def end_tokens(self) -> set[int]:
        token = self._chat.get("special_tokens", {}).get("eos_token")
        return {self._tokenizer.token_to_id(token)} - {None} if token else set()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeError as failure:
            raise Error(f"the prompt is not Unicode text: {failure}") from None
        # The call for a batch lets other threads run.
        batch = self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        return list(batch[0].ids)

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
        known = [token for token in tokens if self._tokenizer.id_to_token(token) is not None]
        return str(self._tokenizer.decode(known, skip_special_tokens=skip_special_tokens))

    def _piece(self, token: int) -> str:
        """As it is spelled within a text: a decoder may drop the first token's space."""
        alone, twice = self.decode([token]), self.decode([token, token])
        return twice[len(alone) :] if twice.startswith(alone) else alone

    def stream(
        self, prompt: Sequence[int], skip_special_tokens: bool
    ) -> Callable[[int], str | None]:
        """Gives each token's text, or None while a character is unfinished. A model's vocabulary
        may be padded beyond its tokenizer's, with tokens that have no text."""
        tokenizer, context = self._tokenizer, list(prompt[-_CONTEXT:])
        if self.decode(context).endswith("\ufffd") or None in map(tokenizer.id_to_token, context):
            context = []
        if self._is_compiled:
            step = tokenizer.decode_stream(context, skip_special_tokens).step
        else:
            older: Any = tokenizers.decoders.DecodeStream
            step = functools.partial(older(context, skip_special_tokens).step, tokenizer)
        return lambda token: "" if tokenizer.id_to_token(token) is None else step(token)

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        if not self._chat.get("template"):
            raise Error("this model has no chat template; give it plain prompts instead")
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
        return environment.from_string(self._chat["template"])

    def render(self, messages: Sequence[Message], /, **variables: Any) -> str:
        if not messages:
            raise Error("there are no messages")
        given = {**self._chat.get("special_tokens", {}), "add_generation_prompt": True, **variables}
        try:
            given["messages"] = list(map(_plain_content, messages))
            return str(self._template.render(given))
        except (jinja2.TemplateError, TypeError, ValueError) as failure:
            raise Error(f"the chat template refuses these messages: {failure}") from None
