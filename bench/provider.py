"""Times models through ONNX Runtime's session with Kiln's provider, beside Kiln's own engine.

    python bench/provider.py MODELS_DIR [--device cuda]

Each folder there holds model.onnx and inputs.npz. The two take turns, on one thread, and each
figure is the median time of a call from Python: on the CPU, that thread's processor time.
An empty session has the same inputs and outputs and no nodes, so no provider can take less.
A bound run has its inputs and outputs bound beforehand, which spares most of that.
"""

import argparse
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import tensorkiln as kiln
import tensorkiln.onnxruntime


def empty_model(inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> bytes:
    given, made = (
        [numpy_helper.from_array(array, name) for name, array in side.items()]
        for side in (inputs, outputs)
    )
    ports = (
        [helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in side]
        for side in (given, made)
    )
    graph = helper.make_graph([], "empty", next(ports), next(ports), made)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    return bytes(model.SerializeToString())


def measure(folder: Path, device: str, runs: int) -> list[float]:
    model, inputs = str(folder / "model.onnx"), dict(np.load(folder / "inputs.npz"))
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    settings.log_severity_level = 3
    provider = tensorkiln.onnxruntime.register(), {"device": device, "threads": 1}
    session = onnxruntime.InferenceSession(model, settings, [provider], enable_fallback=False)
    engine = kiln.build(model, device=device, threads=1)
    outputs = engine.run(inputs)
    empty = onnxruntime.InferenceSession(empty_model(inputs, outputs), settings)
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    for name, array in outputs.items():
        binding.bind_ortvalue_output(name, onnxruntime.OrtValue.ortvalue_from_numpy(array))
    calls: tuple[Callable[[], object], ...] = (
        lambda: engine.run(inputs),
        lambda: session.run(None, inputs),
        lambda: empty.run(None, inputs),
        lambda: session.run_with_iobinding(binding),
    )
    clock = time.thread_time if device == "cpu" else time.perf_counter
    times = np.empty((runs, len(calls)))
    for row in times:
        for column, call in enumerate(calls):
            call()  # brings back into the caches what the others pushed out
            started = clock()
            call()
            row[column] = clock() - started
    return list(1e3 * np.median(times, axis=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--runs", type=int, default=30)
    options = parser.parse_args()
    print("| Model | Kiln, ms | Provider, ms | Ratio | Empty session, ms | Bound, ms | Ratio |")
    print("|---|---|---|---|---|---|---|")
    for path in sorted(options.models.glob("*/model.onnx")):
        own, hosted, empty, bound = measure(path.parent, options.device, options.runs)
        figures = f"{own:.3f} | {hosted:.3f} | {hosted / own:.2f} | {empty:.3f}"
        print(f"| {path.parent.name} | {figures} | {bound:.3f} | {bound / own:.2f} |", flush=True)


if __name__ == "__main__":
    main()
