"""Output tokens a second, and the time to the first, with a number of requests always under way.

    python bench/serve.py                  # Llama-3.1-8B's shape in FP8, with seeded weights
    python bench/serve.py --http           # the same through the server too
    python bench/serve.py --model HuggingFaceTB/SmolLM2-135M-Instruct --requests 1 8

Prompts are random tokens, so no prefix is shared. Seeded weights come with no tokenizer.
"""

import argparse
import asyncio
import functools
import json
import multiprocessing
import queue
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np

from tensorkiln import LLM, SamplingParams
from tensorkiln.llm._build import build_checkpoint, extra
from tensorkiln.llm._checkpoint import Checkpoint
from tensorkiln.llm._matrices import Array, Matrix, Packed
from tensorkiln.llm._worker import Job, News

WIDTH, MLP_WIDTH, KEY_WIDTH, VOCABULARY = 4096, 14336, 1024, 128256
Prompts = list[list[int]]
Result = tuple[float, list[float]]  # seconds for all, and to each one's first token
Way = Callable[[Prompts, int, int], Result]


class SeededLlama(Checkpoint):
    """Each matrix is a different window on one run of noise."""

    def __init__(self, layers: int) -> None:
        super().__init__(Path("seeded"))
        self.config = {
            "model_type": "llama",
            "vocab_size": VOCABULARY,
            "hidden_size": WIDTH,
            "intermediate_size": MLP_WIDTH,
            "num_hidden_layers": layers,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "max_position_embeddings": 8192,
        }
        self.rounds_to_fp8 = True  # as the published FP8 checkpoints do
        noise = np.random.default_rng(0).standard_normal(1_000_003, np.float32)
        self._codes = np.tile((noise * 64).astype(ml_dtypes.float8_e4m3fn).view(np.uint8), 60)
        self._floats = np.tile((noise / 64).astype(ml_dtypes.bfloat16), 527)
        self._start = 0

    def has(self, name: str) -> bool:
        return not name.endswith(".bias")

    def tensor(self, name: str) -> Array:
        return np.ones(WIDTH, np.float32)

    def matrix(self, layer: str) -> Matrix:
        kind = layer.rpartition(".")[2].removesuffix("_proj")
        sizes = {"q": WIDTH, "o": WIDTH, "down": WIDTH, "k": KEY_WIDTH, "v": KEY_WIDTH}
        rows = {**sizes, "gate": MLP_WIDTH, "up": MLP_WIDTH}.get(kind, VOCABULARY)
        columns = MLP_WIDTH if kind == "down" else WIDTH
        self._start += 256
        source = self._floats if rows == VOCABULARY else self._codes
        w = source[self._start :][: rows * columns].reshape(rows, columns)
        scales = np.full((rows, 1), columns**-0.5 / 64, np.float32)
        return w if rows == VOCABULARY else Packed("e4m3", w, scales)


def directly(llm: LLM, prompts: Prompts, at_once: int, new_tokens: int) -> Result:
    params = SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)
    inbox: queue.SimpleQueue[News] = queue.SimpleQueue()
    waiting, sent, firsts = list(prompts), dict[Job, float](), list[float]()

    def send() -> None:
        if waiting:
            sent[llm._submit(llm._prepare(waiting.pop(), params)[1], inbox.put)] = time.monotonic()

    start, left = time.monotonic(), len(prompts)
    for _ in range(at_once):
        send()
    while left:
        for job, delta in inbox.get():
            if isinstance(delta, BaseException):
                raise delta
            if job in sent:
                firsts.append(time.monotonic() - sent.pop(job))
            if delta.finish_reason:
                left -= 1
                send()
    return time.monotonic() - start, firsts


def over_http(port: int, prompts: Prompts, at_once: int, new_tokens: int) -> Result:
    """With a bare client, so that it is the server that is measured."""
    firsts = []

    async def client() -> None:
        while prompts:
            request = {"prompt": prompts.pop(), "max_tokens": new_tokens, "temperature": 0}
            body, sent = (
                json.dumps({**request, "ignore_eos": True, "stream": True}),
                time.monotonic(),
            )
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close"
            writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            reply = await reader.readuntil(b"data: ")
            firsts.append(time.monotonic() - sent)
            reply += await reader.read()
            assert b'"finish_reason": "length"' in reply, reply
            writer.close()

    async def crowd() -> None:
        await asyncio.gather(*(client() for _ in range(at_once)))

    start = time.monotonic()
    asyncio.run(crowd())
    return time.monotonic() - start, firsts


def start_server(llm: LLM) -> int:
    http = extra("._server")
    listener = http.reserve("127.0.0.1", 0)
    server = http.Server(llm, "bench", None, False, 4096, 1 << 20)
    threading.Thread(target=http.run, args=(server, listener), daemon=True).start()
    return int(listener.getsockname()[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--model", help="instead of the seeded one")
    parser.add_argument("--quantization", help="for --model")
    parser.add_argument("--layers", type=int, default=32, help="of the seeded model")
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 32, 512])
    parser.add_argument("--rounds", type=int, default=3, help="requests, for each one under way")
    parser.add_argument("--tokens", type=int, nargs=2, default=[128, 128], metavar=("IN", "OUT"))
    parser.add_argument("--optimization-level", type=int)
    parser.add_argument("--http", action="store_true")
    arguments = parser.parse_args()
    (given, new), start = arguments.tokens, time.monotonic()
    options = {"optimization_level": arguments.optimization_level}
    model = arguments.model or build_checkpoint(SeededLlama(arguments.layers), **options)
    limits = {"max_num_seqs": max(arguments.requests), "max_model_len": given + new}
    llm = LLM(model, quantization=arguments.quantization, **limits, **options)
    print(f"built for {llm.engine.device} in {time.monotonic() - start:.0f} s", flush=True)
    port, random = arguments.http and start_server(llm), np.random.default_rng(0)

    def prompts(count: int) -> Prompts:
        return list(random.integers(0, llm.status["vocabulary"], (count, given)).tolist())

    print("requests  through   tokens/s   of LLM's   first token: median ms, slowest ms")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients:
        ways: dict[str, Way] = {"LLM": functools.partial(directly, llm)}
        if port:
            ways["HTTP"] = lambda *load: clients.submit(over_http, port, *load).result()
        for at_once in arguments.requests:
            count, rates = at_once * arguments.rounds, {}
            for way, run in ways.items():
                run(prompts(at_once), at_once, min(new, 8))  # warms the graphs
                seconds, firsts = run(prompts(count), at_once, new)
                rates[way] = count * new / seconds
                rate = f"{rates[way]:10.0f} {rates[way] / rates['LLM']:10.0%}"
                times = f"{statistics.median(firsts) * 1e3:24.1f} {max(firsts) * 1e3:11.1f}"
                print(f"{at_once:8}  {way:7} {rate} {times}", flush=True)


if __name__ == "__main__":
    main()
