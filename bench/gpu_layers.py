"""Times single FP16 layers that the zoo lacks beside PyTorch's, and prints the table.

python bench/gpu_layers.py
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from gpu_case import Arrays
from onnx import NodeProto, TensorProto, helper, numpy_helper
from peers import median_ms
from torch.nn.functional import scaled_dot_product_attention

import tensorkiln as kiln

# The node, its inputs, its weights, and the same work in PyTorch.
Layer = tuple[NodeProto, Arrays, Arrays, Callable[[], object]]
RANDOM = np.random.default_rng(0)
STEPS = 100


def normal(*shape: int, scale: float = 1) -> np.ndarray:
    return (RANDOM.standard_normal(shape, np.float32) * scale).astype(np.float16)


def on_gpu(arrays: Arrays) -> list[torch.Tensor]:
    return [torch.from_numpy(array).cuda() for array in arrays.values()]


def attention(*shape: int, causal: bool = False, biased: bool = False) -> Layer:
    _, heads, tokens, _ = shape
    inputs = {name: normal(*shape) for name in "qkv"}
    weights = {"bias": normal(1, heads, tokens, tokens)} if biased else {}
    node = helper.make_node("Attention", [*inputs, *weights], ["y"], is_causal=int(causal))
    peer = partial(scaled_dot_product_attention, *on_gpu(inputs | weights), is_causal=causal)
    return node, inputs, weights, peer


def lstm(hidden: int, batch: int) -> Layer:
    inputs = {"x": normal(STEPS, batch, hidden)}
    weights = {name: normal(1, 4 * hidden, hidden, scale=hidden**-0.5) for name in "wr"}
    node = helper.make_node("LSTM", [*inputs, *weights], ["y"], hidden_size=hidden)
    peer = torch.nn.LSTM(hidden, hidden, bias=False).cuda().half()
    return node, inputs, weights, partial(peer, *on_gpu(inputs))


def matmul(batch: int, rows: int, depth: int, columns: int) -> Layer:
    inputs = {"a": normal(batch, rows, depth), "b": normal(batch, depth, columns)}
    node = helper.make_node("MatMul", list(inputs), ["y"])
    return node, inputs, {}, partial(torch.matmul, *on_gpu(inputs))


LAYERS: dict[str, Callable[[], Layer]] = {
    "Attention, 4x6x1500x64": lambda: attention(4, 6, 1500, 64),
    "Attention, 4x16x4096x64": lambda: attention(4, 16, 4096, 64),
    "Attention, 4x8x4096x128": lambda: attention(4, 8, 4096, 128),
    "Causal attention, 4x12x1024x64": lambda: attention(4, 12, 1024, 64, causal=True),
    "Attention with a bias, 8x8x512x64": lambda: attention(8, 8, 512, 64, biased=True),
    "LSTM of 256, batch 64": lambda: lstm(256, 64),
    "LSTM of 512, batch 1": lambda: lstm(512, 1),
    "LSTM of 1024, batch 32": lambda: lstm(1024, 32),
    "Matmul, 4096x4096 by 4096x512": lambda: matmul(1, 4096, 4096, 512),
    "Matmul, 8 of 100x256 by 256x16384": lambda: matmul(8, 100, 256, 16384),
}


def in_kiln(node: NodeProto, inputs: Arrays, weights: Arrays) -> Callable[[], object]:
    def port(name: str, shape: Any = None) -> Any:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT16, shape)

    ports = [port(name, array.shape) for name, array in inputs.items()]
    constants = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph([node], "layer", ports, [port("y")], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)])
    engine = kiln.build(model, device="cuda", precision="fp16")
    return partial(engine.run, dict(zip(inputs, on_gpu(inputs), strict=True)))


def captured(run: Callable[[], object]) -> torch.cuda.CUDAGraph:
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph


def time_in_turns(*runs: Callable[[], object]) -> list[float]:
    """A card slows as it heats, so each gets as many replays, and is first as often as last."""
    graphs = [captured(run) for run in runs]
    there, back = ([median_ms(graph) for graph in order] for order in (graphs, graphs[::-1]))
    return [min(pair) for pair in zip(there, back[::-1], strict=True)]


def main() -> None:
    torch.set_grad_enabled(False)
    print("| Layer | Kiln, µs | PyTorch, µs | Speed-up |\n|---|---|---|---|")
    for title, make in LAYERS.items():
        node, inputs, weights, peer = make()
        ours, theirs = time_in_turns(in_kiln(node, inputs, weights), peer)
        print(f"| {title} | {ours * 1e3:.1f} | {theirs * 1e3:.1f} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    main()
