"""JSON schemas and regular expressions as masks of allowed tokens, by llguidance."""

import json
from typing import Any

import llguidance

from .._library import Error
from ._requests import SamplingParams

# With free white space, a small model can pad until its tokens run out.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """One answer's place in its grammar."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def mask_after(self, tokens: list[int]) -> bytes:
        """Takes the tokens that are new since the last call."""
        self._matcher.consume_tokens(tokens)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise Error(f"the grammar cannot go on: {self._matcher.get_error()}")
        return bytes(mask)


class Grammars:
    def __init__(self, tokenizer_json: str, vocabulary: int, stop_tokens: list[int]) -> None:
        try:
            self._tokenizer = llguidance.LLTokenizer(
                tokenizer_json, vocabulary, stop_tokens or None
            )
        except ValueError as failure:
            raise Error(f"this model's tokenizer cannot follow a grammar: {failure}") from None

    def start(self, params: SamplingParams) -> Grammar:
        if params.ignore_eos:
            raise Error("ignore_eos cannot go with a schema or a regex, which ends the answer")
        kind, matchers = "regex" if params.regex is not None else "schema", llguidance.LLMatcher
        try:
            if params.regex is not None:
                grammar = matchers.grammar_from_regex(params.regex)
            else:
                schema = params.json_schema
                text = schema if isinstance(schema, str) else json.dumps(schema)
                grammar = matchers.grammar_from_json_schema(text, defaults=_LAYOUT)
        except (TypeError, ValueError) as failure:
            raise Error(f"cannot use this {kind}: {failure}") from None
        matcher = matchers(self._tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise Error(f"cannot use this {kind}: {matcher.get_error()}")
        return Grammar(matcher)
