"""Fits the cost model's constants, those of src/target/costs.h, to timings of every candidate.

    python bench/fit_costs.py timings.json [MODEL.onnx ...]

If the file is missing, the models' layers, or a spread of its own, are timed on the GPU first. The
fit itself needs none. It prints a value for KILN_COSTS, and how well both sets rank the candidates.
"""

import argparse
import contextlib
import json
import logging
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser

import tensorkiln as kiln

TABLES = Path(__file__).parents[1] / "src/target/costs.h"
TIMED = re.compile(r"(.*): estimate \S+ us, timed (\S+) us.*")
LISTED = re.compile(r"(.*): listed at (\S+) us")
CAUTION = 1.0  # the pull towards today's values, which holds those that the timings say nothing of

Model = onnx.ModelProto | str
Times = dict[str, float]  # by "layer: tactic"


def layer(inputs: dict[str, list[int]], body: str, **weights: list[int]) -> onnx.ModelProto:
    ports = ", ".join(f"float16{shape} {name}" for name, shape in inputs.items())
    head = '<ir_version: 10, opset_import: ["": 23]>'
    model = onnx.parser.parse_model(f"{head} g ({ports}) => (y) {{ {body} }}")
    for name, shape in weights.items():
        values = np.random.default_rng(0).uniform(-0.05, 0.05, shape).astype(np.float16)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def own_layers() -> list[Model]:
    products = [(1, 2048, 1000), (128, 768, 768), (512, 3072, 768), (6304, 768, 2304)]
    convolutions = [(1, 64, 56, 3), (1, 512, 7, 3), (32, 128, 28, 3), (32, 256, 14, 1)]
    attentions = [[1, 12, 128, 64], [32, 12, 197, 64], [4, 16, 2048, 128]]
    return [
        *(layer({"x": [m, k]}, "y = MatMul(x, w)", w=[k, n]) for m, k, n in products),
        *(
            layer({"x": [n, c, side, side]}, f"y = Conv<pads={[k // 2] * 4}>(x, w)", w=[c, c, k, k])
            for n, c, side, k in convolutions
        ),
        *(layer(dict.fromkeys("qkv", shape), "y = Attention(q, k, v)") for shape in attentions),
        *(layer({"x": [rows, 1024]}, "y = Softmax(x)") for rows in (8, 65536)),
        layer(
            {"x": [64, 8, 256]},
            "y = LSTM<hidden_size=256>(x, w, r)",
            w=[1, 1024, 256],
            r=[1, 1024, 256],
        ),
    ]


class Lines(logging.Logger):
    def __init__(self, pattern: re.Pattern[str]) -> None:
        super().__init__("lines")
        self.pattern = pattern
        self.times: Times = {}

    def handle(self, record: logging.LogRecord) -> None:
        if found := self.pattern.fullmatch(record.getMessage()):
            self.times[found[1]] = float(found[2])


class ListedError(Exception):
    """Ends a build once its candidates are listed."""


def stop_before_compiling(stage: str, done: int, total: int) -> None:
    if stage in ("making kernels", "compiling kernels"):
        raise ListedError


def build(model: Model, log: Lines, **options: Any) -> kiln.Engine:
    return kiln.build(
        model, precision="fp16", optimization_level=5, timing_cache="none", logger=log, **options
    )


def measure(models: list[Model]) -> dict[str, Any]:
    log = Lines(TIMED)
    for model in models:
        target = build(model, log, device="cuda").describe()["target"]
    return {"target": target, "times": log.times}


def spelt(costs: dict[str, float], digits: int) -> str:
    return ",".join(f"{name}={value:.{digits}g}" for name, value in costs.items())


def estimate(models: list[Model], target: str, costs: dict[str, float]) -> Times:
    os.environ["KILN_COSTS"] = spelt(costs, 9)
    log = Lines(LISTED)
    for model in models:
        with contextlib.suppress(ListedError):
            build(model, log, device="cpu", target=target, progress=stop_before_compiling)
    return log.times


def fit(
    models: list[Model], target: str, times: Times, start: dict[str, float], rounds: int
) -> dict[str, float]:
    """Gauss-Newton on logarithms, so that errors are relative and constants stay positive."""
    origin = np.log(list(start.values()))

    def costs_at(point: np.ndarray) -> dict[str, float]:
        return dict(zip(start, np.exp(point).tolist(), strict=True))

    def errors_at(point: np.ndarray) -> np.ndarray:
        """NaN for a candidate that is no longer listed."""
        estimates = estimate(models, target, costs_at(point))
        return np.log([estimates.get(key, np.nan) / time for key, time in times.items()])

    def loss(errors: np.ndarray, point: np.ndarray) -> float:
        return float(np.nanmean(errors**2) * len(errors) + CAUTION * np.sum((point - origin) ** 2))

    point, errors, nudge = origin, errors_at(origin), 0.02
    for _ in range(rounds):
        columns = [
            (errors_at(point + nudge * axis) - errors) / nudge for axis in np.eye(len(point))
        ]
        slopes = np.nan_to_num(np.stack(columns, 1))
        gradient = slopes.T @ np.nan_to_num(errors) + CAUTION * (point - origin)
        step = np.linalg.solve(slopes.T @ slopes + CAUTION * np.eye(len(point)), -gradient)
        tried = [
            (errors, point),
            *((errors_at(point + step * s), point + step * s) for s in (1, 0.5, 0.2)),
        ]
        errors, point = min(tried, key=lambda pair: loss(*pair))
    return costs_at(point)


def judge(estimates: Times, times: Times) -> str:
    layers = defaultdict(list)
    for key in sorted(estimates.keys() & times.keys(), key=estimates.__getitem__):
        layers[key.rpartition(": ")[0]].append(times[key])
    errors = np.log([estimates[key] / time for key, time in times.items() if key in estimates])
    first, four = (np.mean([min(t[:n]) / min(t) - 1 for t in layers.values()]) for n in (1, 4))
    return (
        f"typical error {np.expm1(np.median(np.abs(errors))):.1%}; the best by estimate is "
        f"{first:.1%} slower than the best, and the best of four {four:.1%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("timings", type=Path)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    models = arguments.models or own_layers()
    if not arguments.timings.exists():
        arguments.timings.write_text(json.dumps(measure(models)))
    measured = json.loads(arguments.timings.read_text())
    target = measured["target"]
    times = {key: time for key, time in measured["times"].items() if not key.endswith(": plain")}
    start = {
        name: float(value)
        for name, value in re.findall(r"X\((\w+), ([\d.e-]+)", TABLES.read_text())
    }
    print("before:", judge(estimate(models, target, {}), times))
    fitted = fit(models, target, times, start, arguments.rounds)
    print("after: ", judge(estimate(models, target, fitted), times))
    print(f"KILN_COSTS={spelt(fitted, 3)}")


if __name__ == "__main__":
    main()
