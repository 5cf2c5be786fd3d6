"""Times decoders of Llama's shapes in sessions, beside compiled PyTorch with a static cache.

    python bench/decode.py [--device cuda] MODEL:WEIGHTS:BATCH:CONTEXT ...
    python bench/decode.py 1b:fp16:1:512 1b:torch:1:512 8b:int4:1:512 8b:attention:32:4096

MODEL is 1b (Llama-3.2-1B), 8b (Llama-3.1-8B) or tiny. WEIGHTS is fp16, fp8 or int4; torch times
PyTorch in FP16. Kiln gets ONNX with GroupQueryAttention, prefills the context, and then decodes
greedily. Weights are random, so this times the work and says nothing of the answer. With attention
for WEIGHTS, the layers have nothing else, and a lone layer is timed too. Prints a line of JSON for
each case.
"""

import argparse
import functools
import json
import math
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch.nn import functional

import tensorkiln as kiln

STEPS, WARM_STEPS, BLOCK = 64, 4, 32
Facts = dict[str, float]
Step = Callable[[], float]  # returns the seconds that the host spent on the model
Ports = list[onnx.ValueInfoProto]


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int
    kv_heads: int
    head: int
    inner: int
    words: int

    @property
    def qkv(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head


MODELS = {
    "tiny": Shape(2, 256, 4, 2, 64, 512, 1000),
    "1b": Shape(16, 2048, 32, 8, 64, 8192, 128256),
    "8b": Shape(32, 4096, 32, 8, 128, 14336, 128256),
}


class Writer:
    """Each weight is its own stretch of a file of noise, so a large model is quick to write."""

    PERIOD, STAGGER = 4_194_301, 4096

    def __init__(self, folder: Path, shape: Shape, weights: str) -> None:
        self.folder, self.weights, self.bytes = folder, weights, 0
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: list[TensorProto] = []
        random = np.random.default_rng(0)
        noise: dict[str, Any] = {"halves": random.normal(0, 0.02, self.PERIOD).astype(np.float16)}
        if weights == "int4":
            low, high = random.integers(1, 16, (2, self.PERIOD), np.uint8)
            noise["codes"] = low + 16 * high
            noise["scales"] = random.uniform(0.003, 0.005, self.PERIOD).astype(np.float16)
        if weights == "fp8":
            noise["codes"] = random.integers(0, 256, self.PERIOD, np.uint8) & 0xBF
        for name, values in noise.items():
            largest = shape.words * shape.width // (BLOCK if name == "scales" else 1)
            with (folder / name).open("wb") as file:
                for _ in range(largest // self.PERIOD + 3):
                    file.write(values)

    def noise(self, name: str, dtype: int, *shape: int) -> str:
        size = math.prod(shape) * helper.tensor_dtype_to_np_dtype(dtype).itemsize
        tensor = TensorProto(name=f"w{len(self.tensors)}", dims=shape, data_type=dtype)
        tensor.data_location = TensorProto.EXTERNAL
        place = {"location": name, "offset": len(self.tensors) * self.STAGGER, "length": size}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self.tensors.append(tensor)
        self.bytes += size
        return tensor.name

    def constant(self, value: np.ndarray) -> str:
        self.tensors.append(numpy_helper.from_array(value, f"w{len(self.tensors)}"))
        self.bytes += value.nbytes
        return self.tensors[-1].name

    def scales(self, size: float, *shape: int) -> str:
        """Each tensor has its own, or else the plan would hold one for all."""
        values = np.full(shape, size, np.float16)
        values.flat[len(self.tensors) % values.size] *= 0.5
        return self.constant(values)

    def node(self, kind: str, *inputs: str, outputs: Sequence[str] = (), **attributes: Any) -> str:
        outputs = outputs or [f"t{len(self.nodes)}"]
        self.nodes.append(helper.make_node(kind, inputs, outputs, **attributes))
        return outputs[0]

    def linear(self, x: str, k: int, n: int, *, is_head: bool = False) -> str:
        if self.weights == "int4":
            codes = self.noise("codes", TensorProto.UINT8, n, k // BLOCK, BLOCK // 2)
            scales = self.noise("scales", TensorProto.FLOAT16, n * k // BLOCK)
            sizes: dict[str, Any] = {"K": k, "N": n, "bits": 4, "block_size": BLOCK}
            return self.node("MatMulNBits", x, codes, scales, domain="com.microsoft", **sizes)
        if self.weights == "fp8" and not is_head:
            codes, scales = self.noise("codes", TensorProto.UINT8, n, k), self.scales(0.03, n, 1)
            return self.node("PackedMatMul", x, codes, scales, domain="kiln", code="e4m3", block=k)
        return self.node("MatMul", x, self.noise("halves", TensorProto.FLOAT16, k, n))

    def norm(self, x: str, width: int) -> str:
        gains = self.scales(1, width)
        return self.node("SimplifiedLayerNormalization", x, gains, axis=-1, epsilon=1e-5)

    def save(self, inputs: Ports, outputs: Ports) -> Path:
        graph = helper.make_graph(self.nodes, "decoder", inputs, outputs, self.tensors)
        opsets = [helper.make_opsetid(*x) for x in (("", 21), ("com.microsoft", 1), ("kiln", 1))]
        onnx.save(helper.make_model(graph, opset_imports=opsets), self.folder / "model.onnx")
        return self.folder / "model.onnx"


def caches(name: str, s: Shape) -> Ports:
    shape: list[str | int] = ["batch", s.kv_heads, name, s.head]
    names = [f"{name}.{i}.{part}" for i in range(s.layers) for part in ("key", "value")]
    return [helper.make_tensor_value_info(x, TensorProto.FLOAT16, shape) for x in names]


def attend(w: Writer, s: Shape, qkv: Sequence[str], layer: int, tables: Sequence[str] = ()) -> str:
    past, present = ([f"{n}.{layer}.key", f"{n}.{layer}.value"] for n in ("past", "present"))
    return w.node(
        "GroupQueryAttention",
        *(*qkv, *past, "lengths", "total", *tables),
        outputs=[f"attended{layer}", *present],
        domain="com.microsoft",
        num_heads=s.heads,
        kv_num_heads=s.kv_heads,
        do_rotary=len(tables) // 2,
    )


def length_inputs() -> Ports:
    value = helper.make_tensor_value_info
    return [value("lengths", TensorProto.INT32, ["batch"]), value("total", TensorProto.INT32, [])]


def write_decoder(w: Writer, s: Shape, capacity: int) -> Path:
    angles = np.arange(capacity)[:, None] * 5e5 ** (-np.arange(0, s.head, 2) / s.head)
    tables = [w.constant(wave(angles).astype(np.float16)) for wave in (np.cos, np.sin)]
    x = w.node("Gather", w.noise("halves", TensorProto.FLOAT16, s.words, s.width), "ids")
    for i in range(s.layers):
        mixed = attend(w, s, (w.linear(w.norm(x, s.width), s.width, s.qkv), "", ""), i, tables)
        x = w.node("Add", x, w.linear(mixed, s.width, s.width))
        normed = w.norm(x, s.width)
        gate = w.linear(normed, s.width, s.inner)
        gate = w.node("Mul", gate, w.node("Sigmoid", gate))
        gated = w.node("Mul", gate, w.linear(normed, s.width, s.inner))
        x = w.node("Add", x, w.linear(gated, s.inner, s.width))
    last = w.node("Slice", x, *(w.constant(np.array([k], np.int64)) for k in (-1, 2**62, 1)))
    logits = w.linear(w.norm(last, s.width), s.width, s.words, is_head=True)
    w.node("ArgMax", logits, outputs=["next"], axis=-1, keepdims=0)
    value = helper.make_tensor_value_info
    ids = value("ids", TensorProto.INT64, ["batch", "new"])
    chosen = value("next", TensorProto.INT64, ["batch", 1])
    return w.save([ids, *length_inputs(), *caches("past", s)], [chosen, *caches("present", s)])


def build(path: Path, device: str, capacity: int) -> kiln.Engine:
    shapes, state = {"past": (0, min(512, capacity), capacity)}, {"past.*": "present.*"}
    return kiln.build(path, device=device, precision="fp16", state=state, shapes=shapes)


def used_bytes(device: str) -> int:
    return -int(torch.cuda.mem_get_info()[0]) if device == "cuda" else 0


@functools.lru_cache(1)
def engine_for(device: str, s: Shape, weights: str, capacity: int) -> tuple[kiln.Engine, Facts]:
    with tempfile.TemporaryDirectory() as folder:
        writer = Writer(Path(folder), s, weights)
        path = write_decoder(writer, s, capacity)
        before, started = used_bytes(device), time.perf_counter()
        engine = build(path, device, capacity)
        facts = {"build_s": time.perf_counter() - started, "model_mb": writer.bytes / 1e6}
        facts["device_mb"] = (used_bytes(device) - before) / 1e6
        facts["weights_mb"] = engine.describe()["weight_bytes"] / 1e6
        if weights == "int4" and writer.bytes < 2e9:
            facts["plan_mb"] = len(engine.to_bytes()) / 1e6
    return engine, facts


def wait(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def kiln_step(
    engine: kiln.Engine, device: str, s: Shape, batch: int, context: int
) -> tuple[Step, Facts]:
    session = engine.session()
    prompt = torch.randint(s.words, (batch, context), device=device)
    lengths = torch.full((batch,), context - 1, dtype=torch.int32, device=device)
    feed = {"ids": prompt, "lengths": lengths, "total": lengths[0]}  # the total is never read
    for _ in range(3):
        session.truncate(0)
        wait(device)
        started = time.perf_counter()
        ids = session.run(feed)["next"]
        wait(device)
    facts = {"prefill_ms": 1e3 * (time.perf_counter() - started)}
    feed["ids"] = ids

    def step() -> float:
        lengths.add_(1)
        started = time.perf_counter()
        feed["ids"] = session.run(feed)["next"]
        return time.perf_counter() - started

    return step, facts


def torch_step(device: str, s: Shape, batch: int, context: int) -> tuple[Step, Facts]:
    def noise(*shape: int) -> torch.Tensor:
        return 0.02 * torch.randn(*shape, device=device, dtype=torch.half)

    room, started = context + 2 * STEPS, time.perf_counter()
    table, head = noise(s.words, s.width), noise(s.words, s.width)
    sizes = [(s.qkv, s.width), (s.width, s.width), (2 * s.inner, s.width), (s.width, s.inner)]
    cache = batch, s.kv_heads, room, s.head
    layers = [[noise(*size) for size in (*sizes, cache, cache)] for _ in range(s.layers)]
    cos, sin = noise(room, s.head), noise(room, s.head)
    ids = torch.ones(batch, 1, dtype=torch.int64, device=device)
    place = torch.tensor([context], device=device)

    def turn(x: torch.Tensor) -> torch.Tensor:
        first, second = x.chunk(2, -1)
        return x * cos[place] + torch.cat([-second, first], -1) * sin[place]

    def project(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return functional.linear(functional.rms_norm(x, [s.width]), weights)

    @torch.compile(options={"coordinate_descent_tuning": True})
    def forward() -> None:
        x, seen = table[ids], (torch.arange(room, device=device) <= place).view(1, 1, 1, room)
        for qkv, out, gate_up, down, keys, values in layers:
            heads = project(x, qkv).view(batch, -1, 1, s.head)
            q, k, v = heads.split([s.heads, s.kv_heads, s.kv_heads], 1)
            keys[:, :, place], values[:, :, place] = turn(k), v
            q = turn(q).view(batch, s.kv_heads, -1, s.head)
            mixed = functional.scaled_dot_product_attention(q, keys, values, seen)
            x = x + functional.linear(mixed.reshape(batch, 1, s.width), out)
            gate, up = project(x, gate_up).chunk(2, -1)
            x = x + functional.linear(functional.silu(gate) * up, down)
        ids.copy_(project(x, head).argmax(-1))
        place.add_(1)

    forward()
    forward()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        forward()

    def step(_alive: object = forward) -> float:
        started = time.perf_counter()
        graph.replay()
        return time.perf_counter() - started

    return step, {"build_s": time.perf_counter() - started}


def attention_alone(
    device: str, s: Shape, batch: int, context: int
) -> tuple[kiln.Engine, dict[str, Any]]:
    """Each layer's result is the next one's query, so they cannot run side by side."""
    with tempfile.TemporaryDirectory() as folder:
        w, x = Writer(Path(folder), s._replace(words=0), "fp16"), "q"
        for i in range(s.layers):
            x = attend(w, s, (x, "k", "v"), i)
        sizes = {"q": s.width, "k": s.kv_heads * s.head, "v": s.kv_heads * s.head, x: s.width}
        *inputs, y = (
            helper.make_tensor_value_info(name, TensorProto.FLOAT16, ["batch", 1, size])
            for name, size in sizes.items()
        )
        path = w.save([*inputs, *length_inputs(), *caches("past", s)], [y, *caches("present", s)])
        shapes = {"batch": batch, "past": context}
        engine = kiln.build(path, device=device, state={"past.*": "present.*"}, shapes=shapes)
    feed: dict[str, Any] = {
        name: torch.randn(x.shape, device=device).half() for name, x in engine.inputs.items()
    }
    feed["lengths"] = torch.full((batch,), context - 1, dtype=torch.int32, device=device)
    return engine, feed | {"total": np.array(context, np.int32)}


def time_attention(device: str, s: Shape, batch: int, context: int) -> Facts:
    facts = {}
    for prefix, layers in ("", s.layers), ("lone_", 1):
        engine, feed = attention_alone(device, s._replace(layers=layers), batch, context)
        seconds = engine.bench(feed, seconds=0.2).latency_ms / 1e3 / layers
        facts[f"{prefix}us"] = 1e6 * seconds
        facts[f"{prefix}tb_per_s"] = 2 * feed["past.0.key"].nbytes / seconds / 1e12
    return facts


@torch.no_grad()
def measure(device: str, case: str, capacity: int) -> Facts:
    model, weights, *sizes = case.split(":")
    s, (batch, context) = MODELS[model], map(int, sizes)
    if weights == "attention":
        return time_attention(device, s, batch, context)
    if weights == "torch":
        step, facts = torch_step(device, s, batch, context)
    else:
        engine, built = engine_for(device, s, weights, capacity)
        step, facts = kiln_step(engine, device, s, batch, context)
        facts = built | facts
    for _ in range(WARM_STEPS):
        step()
    wait(device)
    started = time.perf_counter()
    host = [step() for _ in range(STEPS)]
    wait(device)
    rate = batch * STEPS / (time.perf_counter() - started)
    return facts | {"tokens_per_s": rate, "host_us": 1e6 * float(np.median(host))}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("cases", nargs="+")
    arguments = parser.parse_args()
    capacity = max(int(case.rpartition(":")[2]) for case in arguments.cases) + 2 * STEPS
    for case in arguments.cases:
        row: dict[str, Any]
        try:
            row = {k: round(v, 2) for k, v in measure(arguments.device, case, capacity).items()}
        except (kiln.Error, RuntimeError) as failure:
            row = {"failed": str(failure)[:400]}
        print(json.dumps({"case": case} | row), flush=True)


if __name__ == "__main__":
    main()
