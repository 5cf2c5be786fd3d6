"""Times models through ONNX Runtime's session with Kiln's provider, beside Kiln's own engine.

    python bench/provider.py MODELS_DIR [--device cuda]

Each folder there holds model.onnx and inputs.npz. The two take turns, on one thread, and each
figure is the median time of a call from Python: on the CPU, that thread's processor time.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import onnxruntime

import tensorkiln as kiln
import tensorkiln.onnxruntime


def measure(folder: Path, device: str, runs: int) -> list[float]:
    model, inputs = str(folder / "model.onnx"), dict(np.load(folder / "inputs.npz"))
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    settings.log_severity_level = 3
    provider = tensorkiln.onnxruntime.register(), {"device": device, "threads": 1}
    session = onnxruntime.InferenceSession(model, settings, [provider], enable_fallback=False)
    engine = kiln.build(model, device=device, threads=1)
    clock = time.thread_time if device == "cpu" else time.perf_counter
    times = np.empty((runs, 2))
    for row in times:
        started = clock()
        engine.run(inputs)
        between = clock()
        session.run(None, inputs)
        row[:] = between - started, clock() - between
    return list(1e3 * np.median(times, axis=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--runs", type=int, default=30)
    options = parser.parse_args()
    print("| Model | Kiln, ms | Provider, ms | Ratio |\n|---|---|---|---|")
    for path in sorted(options.models.glob("*/model.onnx")):
        own, hosted = measure(path.parent, options.device, options.runs)
        print(f"| {path.parent.name} | {own:.3f} | {hosted:.3f} | {hosted / own:.2f} |", flush=True)


if __name__ == "__main__":
    main()
