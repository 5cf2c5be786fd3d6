"""A checkpoint's perplexity on a text: in FP32, in each of our quantisations, and in Q4_0.

    python bench/perplexity.py HuggingFaceTB/SmolLM2-135M-Instruct book.txt

Q4_0 is llama.cpp's rounding, by its gguf package, with the embedding and output in Q8_0.
"""

import argparse
from pathlib import Path
from unittest import mock

import gguf
import numpy as np

from tensorkiln import LLM
from tensorkiln.llm._build import build_checkpoint, open_checkpoint
from tensorkiln.llm._gguf_blocks import repack
from tensorkiln.llm._matrices import Matrix


def in_q4_0(model: str, device: str) -> LLM:
    checkpoint = open_checkpoint(model, {}, None)
    read = checkpoint.matrix

    def matrix(layer: str) -> Matrix | None:
        kind = gguf.GGMLQuantizationType["Q4_0" if ".layers." in layer else "Q8_0"]
        return repack(gguf.quantize(np.asarray(read(layer), np.float32), kind), kind)

    with mock.patch.object(checkpoint, "matrix", matrix):
        return LLM(build_checkpoint(checkpoint, device=device), max_num_seqs=4)


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=4096, help="from the text's start")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--forms", nargs="+", default=["fp32", "int8", "fp8", "int4", "Q4_0"])
    arguments = parser.parse_args()
    text = arguments.text.read_text(encoding="utf-8")
    for form in arguments.forms:
        if form == "Q4_0":
            llm = in_q4_0(arguments.model, arguments.device)
        else:
            options = {"precision" if form == "fp32" else "quantization": form}
            llm = LLM(arguments.model, device=arguments.device, max_num_seqs=4, **options)
        with llm:
            tokens = llm.text.encode(text)[: arguments.tokens]
            print(f"{form:5} {llm.perplexity(tokens):8.3f}", flush=True)


if __name__ == "__main__":
    main()
