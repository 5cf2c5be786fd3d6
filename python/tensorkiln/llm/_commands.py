"""kiln chat, kiln serve, and kiln build of a checkpoint."""

import argparse
import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._config import _options
from .._library import Error
from ._build import extra, open_model
from ._llm import LLM
from ._matrices import QUANTIZERS

_SAMPLING = {"temperature": float, "top_p": float, "top_k": int, "seed": int, "max_tokens": int}
_BUILD_OPTIONS = ("threads", "optimization_level", "timing_cache", "target")


def _overrides(text: str) -> dict[str, Any]:
    return dict(json.loads(text))


def _parser(command: str, summary: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"kiln {command}", description=summary, allow_abbrev=False)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a checkpoint's folder or hub name, a GGUF file, or a plan")
    add("--device", default="auto", metavar="auto|cpu|cuda[:N]")
    add("--precision", metavar="fp32|fp16|bf16", help="16 bits on a GPU, else fp32")
    add(
        "--quantization",
        choices=list(QUANTIZERS),
        help="rounds the weights; the last, activations too",
    )
    add("--max-model-len", type=int, metavar="N", help="tokens in a prompt and its answer")
    add("--block-size", type=int, metavar="N", help="tokens in a page of the cache: 64")
    add("--hf-overrides", type=_overrides, metavar="JSON", help="changes to the model's config")
    for name in _BUILD_OPTIONS:
        option = _options()[name]
        text = option.help.decode().replace("%", "%%")
        add(f"--{option.key.decode()}", metavar=option.value_hint.decode(), help=text)
    if command == "build":
        return parser
    add("--max-num-seqs", type=int, metavar="N", help="sequences in a step")
    add("--max-num-batched-tokens", type=int, metavar="N", help="tokens in a step")
    add("--memory-fraction", type=float, metavar="F", help="the cache's share of free memory")
    add("--pages", type=int, metavar="N", help="the cache's size, instead")
    add("--no-prefix-caching", dest="enable_prefix_caching", action="store_false")
    add("--num-speculative-tokens", type=int, metavar="N", help="guesses to check in each step")
    add("--draft-model", metavar="MODEL", help="makes the guesses, instead of n-grams")
    return parser


def _build(arguments: list[str]) -> None:
    parser = _parser("build", "Compiles a language model, and saves its plan with its tokenizer.")
    parser.add_argument("-o", "--output", metavar="PLAN", required=True, help="the plan to write")
    options = vars(parser.parse_args(arguments))
    path, start = Path(options.pop("output")), time.monotonic()
    if not path.parent.is_dir() or path.is_dir():
        raise Error(f"{path} must name a file in a folder that exists")
    engine = open_model(**options)
    engine.save(path)
    size, seconds = path.stat().st_size / 1e6, time.monotonic() - start
    print(f"Built {path} ({size:.2f} MB) for {engine.device} in {seconds:.1f} s")


def _lines() -> Iterator[str]:
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401
        end = "Ctrl-Z" if os.name == "nt" else "Ctrl-D"
        print(f"/clear starts again, Ctrl-C stops an answer, and {end} leaves.")
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line


def _fitting_prompt(llm: LLM, first: list[Any], turns: list[Any]) -> dict[str, Any]:
    """Forgets the oldest turns, until a quarter of the context is left for the answer."""
    while True:
        prompt = llm.chat_prompt(first + turns)
        if len(turns) == 1 or len(prompt["prompt_token_ids"]) < 0.75 * llm.max_model_len:
            return prompt
        print("(the context is full, so the oldest turn is forgotten)", file=sys.stderr)
        del turns[:2]


def _chat(arguments: list[str]) -> None:
    parser = _parser("chat", "Talks with a language model, a line at a time.")
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    for name, kind in _SAMPLING.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N")
    parser.set_defaults(max_num_seqs=1)
    options = vars(parser.parse_args(arguments))
    given = {name: value for name in _SAMPLING if (value := options.pop(name)) is not None}
    first = [{"role": "system", "content": text} for text in [options.pop("system")] if text]
    llm = LLM(**options)
    params = llm.get_default_sampling_params(**{"max_tokens": None, **given})
    llm.chat_prompt([*first, {"role": "user", "content": "?"}])  # fails now, if it will
    turns: list[Any] = []
    for line in _lines():
        if line == "/clear":
            turns.clear()
            continue
        turns.append({"role": "user", "content": line})
        answer = ""
        try:
            with contextlib.closing(
                llm.stream(_fitting_prompt(llm, first, turns), params)
            ) as deltas:
                for delta in deltas:
                    print(delta.text, end="", flush=True)
                    answer += delta.text
        except (KeyboardInterrupt, Error) as failure:
            if not sys.stdin.isatty():
                raise
            print(failure, end="", file=sys.stderr, flush=True)
        print(flush=True)
        turns = [*turns, {"role": "assistant", "content": answer}] if answer else turns[:-1]


def _serve(arguments: list[str]) -> None:
    parser = _parser("serve", "Serves a language model with OpenAI's API.")
    add, keys = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("--host", default="127.0.0.1", help="127.0.0.1; any other than loopback needs a key")
    add("--port", type=int, default=8000, help="8000; 0 takes any that is free")
    keys("--api-key", metavar="KEY", help="what clients must give; or set KILN_API_KEY")
    keys("--no-api-key", action="store_true", help="lets in anyone who can reach the port")
    add("--served-model-name", metavar="NAME", help="what clients call it: MODEL")
    add("--max-queue", type=int, default=1024, metavar="N", help="answers under way: 1024")
    add("--max-body-bytes", type=int, default=4 << 20, metavar="N", help="of a request: 4 MiB")
    options = vars(parser.parse_args(arguments))
    host, is_open, key = (options.pop(name) for name in ("host", "no_api_key", "api_key"))
    key = os.environ.get("KILN_API_KEY") if key is None and not is_open else key
    name = options.pop("served_model_name") or options["model"]
    limits = options.pop("max_queue"), options.pop("max_body_bytes")
    http = extra("._server")
    if key == "":
        parser.error("the API key is empty")
    if min(limits) < 1:
        parser.error("--max-queue and --max-body-bytes must be positive")
    if not (key or is_open or http.is_loopback(host)):
        parser.error(f'other machines can reach "{host}": give --api-key KEY, or --no-api-key')
    with http.reserve(host, options.pop("port")) as listener, LLM(**options) as llm:
        address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        print(f"Serving {name} on {llm.engine.device} at http://{address}/v1", flush=True)
        http.run(http.Server(llm, name, key, is_open, *limits), listener)


def main(command: str, arguments: list[str]) -> int:
    try:
        {"build": _build, "chat": _chat, "serve": _serve}[command](arguments)
    except Error as failure:
        print(f"kiln: error: {failure}", file=sys.stderr)
        return 1
    except (KeyboardInterrupt, BrokenPipeError) as cause:
        return 130 if isinstance(cause, KeyboardInterrupt) else 141
    return 0
