"""Builds and times one exported case, and prints a line of JSON.

python bench/gpu_case.py FOLDER/resnet50-b1.onnx precision=fp16 max_features=sm_80
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

import tensorkiln as kiln

Arrays = dict[str, np.ndarray]
Options = dict[str, Any]


def read_case(model: Path) -> tuple[Arrays, np.ndarray]:
    inputs = dict(np.load(model.with_suffix(".npz")))
    return inputs, inputs.pop("reference")


def error(output: np.ndarray, reference: np.ndarray) -> float:
    """zoo.error, without PyTorch."""
    size = np.abs(reference)
    return float(np.sqrt(np.mean(np.square((output - reference) / (size + np.median(size))))))


def median_ms(engine: kiln.Engine, inputs: Arrays) -> float:
    """The better of two medians over back-to-back replays, as in peers.py."""
    return min(engine.bench(inputs, seconds=0.2).latency_ms for _ in range(2))


def timed_build(model: Path, options: Options) -> tuple[kiln.Engine, float]:
    started = time.perf_counter()
    engine = kiln.build(model, device="cuda", **options)
    return engine, time.perf_counter() - started


def build_again(model: Path, options: Options, first: kiln.Engine) -> dict[str, Any]:
    again, seconds = timed_build(model, options)
    return {"warm_s": seconds, "same_plan": first.to_bytes() == again.to_bytes()}


def simulate(
    model: Path, options: Options, inputs: Arrays, reference: np.ndarray
) -> dict[str, Any]:
    """The error with the same scales and the same layers rounded, but all sums in FP32."""
    engine, _ = timed_build(
        model, options | {"simulate_quantization": True, "optimization_level": 0}
    )
    return {"simulated_error": error(engine.run(inputs)["output"], reference)}


def measure(model: Path, options: Options) -> dict[str, Any]:
    inputs, reference = read_case(model)
    is_quantized = options["precision"] in ("int8", "fp8")
    if is_quantized:
        ranges = model.with_suffix(f".{options['precision']}.ranges")
        options = options | {"calibration": [inputs], "calibration_cache": ranges}
    engine, cold = timed_build(model, options)
    output = engine.run(inputs)["output"]
    description = engine.describe()
    return {
        "ms": median_ms(engine, inputs),
        "error": error(output, reference),
        "cold_s": cold,
        "device_mb": (description["weight_bytes"] + description["arena_bytes"]) / 1e6,
        "same_output": all(np.array_equal(output, engine.run(inputs)["output"]) for _ in range(3)),
        "kernels": [row._asdict() for row in engine.profile(inputs)],
    } | (
        simulate(model, options, inputs, reference)
        if is_quantized
        else build_again(model, options, engine)
    )


if __name__ == "__main__":
    settings = dict(setting.split("=", 1) for setting in sys.argv[2:])
    print(json.dumps(measure(Path(sys.argv[1]), settings)))
