"""Decodes and prefills from GGUF files on the CPU, beside llama.cpp, and prints a Markdown table.

    python bench/llama_cpp.py FOLDER [MODEL-F16.gguf | 1b | 135m] ... [--text book.txt]

llama-quantize writes each model's Q4_0, Q4_K_M and Q8_0 to FOLDER, unless they are there. 1b and
135m are seeded weights in the shapes of Llama-3.2-1B and SmolLM2-135M. llama.cpp's programs must be
on the PATH, and built for this processor: a build for any x86-64 is several times slower.
"""

import argparse
import json
import math
import os
import re
import resource
import statistics
import subprocess
import time
from pathlib import Path

import gguf
import numpy as np

from tensorkiln import LLM, SamplingParams

FORMS = ["Q4_0", "Q4_K_M", "Q8_0"]
PROMPT, STEPS, WINDOWS, HEAD = 512, 64, 4, 64
# Layers; the widths of the model, its perceptron and its keys; and the vocabulary.
SEEDED = {"1b": (16, 2048, 8192, 512, 128256), "135m": (30, 576, 1536, 192, 49152)}


def write_seeded(path: Path, model: str) -> None:
    layers, width, inner, shared, vocabulary = SEEDED[model]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(width // HEAD)
    writer.add_head_count_kv(shared // HEAD)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(5e5)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("none")
    block = {"attn_q": (width, width), "attn_k": (shared, width), "attn_v": (shared, width)}
    block |= {"attn_output": (width, width), "ffn_down": (width, inner)}
    block |= {"ffn_gate": (inner, width), "ffn_up": (inner, width)}
    shapes = {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in block.items()}
    dice = np.random.default_rng(0)
    numbers = dice.normal(0, 0.02, 1 << 22).astype(np.float16)
    for name, shape in {"token_embd": (vocabulary, width), **shapes}.items():
        drawn = np.resize(numbers[dice.integers(1 << 20) :], shape)
        writer.add_tensor(f"{name}.weight", drawn)
    norms = [f"blk.{i}.{part}_norm" for i in range(layers) for part in ("attn", "ffn")]
    for name in [*norms, "output_norm"]:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def output_of(*command: object) -> str:
    words = list(map(str, command))
    return subprocess.check_output(words, stderr=subprocess.STDOUT, text=True, errors="replace")


def quantized(folder: Path, model: str, form: str) -> Path:
    source = folder / f"{model}-F16.gguf" if model in SEEDED else Path(model)
    path = folder / f"{source.stem.removesuffix('-F16')}-{form}.gguf"
    if not path.exists():
        if model in SEEDED and not source.exists():
            write_seeded(source, model)
        output_of("llama-quantize", source, path.with_suffix(".part"), form)
        path.with_suffix(".part").rename(path)
    return path


def their_speed(path: Path, threads: int, prompt: int, steps: int, cpu_time: bool) -> float:
    """Processor time is that of the whole process, less that of one that takes a single token."""

    def run(prompt: int, steps: int, repetitions: int) -> tuple[float, float]:
        before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
        sizes = "-t", threads, "-p", prompt, "-n", steps, "-r", repetitions
        text = output_of("llama-bench", "-m", path, *sizes, "-fa", 1, "--no-warmup", "-o", "jsonl")
        result = next(json.loads(line) for line in text.splitlines() if line.startswith("{"))
        used = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before
        return used, min(result["samples_ns"]) / 1e9

    if cpu_time:
        return (prompt + steps) / (run(prompt, steps and steps + 1, 1)[0] - run(0, 1, 1)[0])
    return (prompt + steps) / run(prompt, steps, 2)[1]


def our_speed(llm: LLM, prompt: int, steps: int, cpu_time: bool) -> float:
    clock = time.process_time if cpu_time else time.perf_counter
    tokens = np.random.default_rng(0).integers(100, 10000, max(prompt, 1)).tolist()
    params = SamplingParams(max_tokens=max(steps, 1), temperature=0, ignore_eos=True)
    start = clock()
    llm.generate([tokens], params)
    return (prompt + steps) / (clock() - start)


def perplexities(path: Path, llm: LLM, text: Path, threads: int) -> list[float]:
    """llama-perplexity scores the second half of each window."""
    sizes = "-c", PROMPT, "-b", PROMPT, "--chunks", WINDOWS, "-t", threads
    report = output_of(
        "llama-perplexity", "--offline", "--no-escape", "-m", path, "-f", text, *sizes
    )
    tokens = llm.text.encode(text.read_text(encoding="utf-8"))
    beginning = llm.text.encode("")
    starts = range(0, WINDOWS * PROMPT, PROMPT)
    windows = [[*beginning, *tokens[at + len(beginning) : at + PROMPT]] for at in starts]
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    logprobs = [
        next(iter(position.values())).logprob
        for result in llm.generate(windows, params)
        for position in (result.prompt_logprobs or [])[PROMPT // 2 + 1 :]
        if position
    ]
    return [math.exp(-statistics.fmean(logprobs)), float(re.findall(r"PPL = (\S+)", report)[-1])]


def compare(path: Path, threads: int, arguments: argparse.Namespace, text: Path | None) -> None:
    cells = [path.stem, str(threads)]
    options = {"max_model_len": 2 * PROMPT, "max_num_seqs": 1, "enable_prefix_caching": False}
    with LLM(path, device="cpu", threads=threads, **options) as llm:  # type: ignore[arg-type]
        our_speed(llm, 0, 2, arguments.cpu_time)
        for sizes in ((0, STEPS), (PROMPT, 0)):
            rounds = [
                (
                    our_speed(llm, *sizes, arguments.cpu_time),
                    their_speed(path, threads, *sizes, arguments.cpu_time),
                )
                for _ in range(arguments.rounds)
            ]
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            cells += [f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}"]
        cells += [f"{p:.2f}" for p in perplexities(path, llm, text, threads)] if text else ["", ""]
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--forms", nargs="+", default=FORMS)
    parser.add_argument("--text", type=Path, help="for perplexity; at least 2048 tokens")
    cores = len(os.sched_getaffinity(0))
    parser.add_argument("--threads", nargs="+", type=int, default=sorted({1, cores}))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine, with one thread"
    )
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print(f"Tokens a second, for {STEPS} steps from an empty context and a prompt of {PROMPT}.\n")
    heads = "Decode | llama.cpp | Ratio | Prefill | llama.cpp | Ratio | Perplexity | llama.cpp"
    print(f"| File | Threads | {heads} |\n{'|---' * 10}|", flush=True)
    for model in arguments.models:
        for form in arguments.forms:
            path = quantized(arguments.folder, model, form)
            for threads in arguments.threads:
                is_scored = model not in SEEDED and threads == arguments.threads[0]
                compare(path, threads, arguments, arguments.text if is_scored else None)


if __name__ == "__main__":
    main()
