"""Builds and times one exported case from a cold cache, and prints a line of JSON.

python bench/gpu_case.py FOLDER/resnet50-b1.onnx precision=fp16 max_features=sm_80
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import tensorkiln as kiln


def read_case(model: Path) -> tuple[dict[str, np.ndarray], np.ndarray]:
    inputs = dict(np.load(model.with_suffix(".npz")))
    return inputs, inputs.pop("reference")


def error(output: np.ndarray, reference: np.ndarray) -> float:
    """zoo.error, without PyTorch."""
    size = np.abs(reference)
    return float(np.sqrt(np.mean(np.square((output - reference) / (size + np.median(size))))))


def median_ms(engine: kiln.Engine, inputs: dict[str, np.ndarray]) -> float:
    """The better of two medians over back-to-back replays, as in peers.py."""
    return min(engine.bench(inputs, seconds=0.2).latency_ms for _ in range(2))


def timed_build(model: Path, options: dict[str, Any]) -> tuple[kiln.Engine, float]:
    started = time.perf_counter()
    engine = kiln.build(model, device="cuda", **options)
    return engine, time.perf_counter() - started


def measure(model: Path, options: dict[str, Any]) -> dict[str, Any]:
    inputs, reference = read_case(model)
    if options["precision"] in ("int8", "fp8"):
        options = options | {"calibration": [inputs]}
    engine, cold = timed_build(model, options)
    again, warm = timed_build(model, options)
    output = engine.run(inputs)["output"]
    description = engine.describe()
    return {
        "ms": median_ms(engine, inputs),
        "error": error(output, reference),
        "cold_s": cold,
        "warm_s": warm,
        "device_mb": (description["weight_bytes"] + description["arena_bytes"]) / 1e6,
        "same_plan": engine.to_bytes() == again.to_bytes(),
        "same_output": all(np.array_equal(output, engine.run(inputs)["output"]) for _ in range(5)),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["KILN_CACHE_DIR"] = cache
        os.environ["CUDA_CACHE_DISABLE"] = "1"
        settings = dict(setting.split("=", 1) for setting in sys.argv[2:])
        print(json.dumps(measure(Path(sys.argv[1]), settings)))
