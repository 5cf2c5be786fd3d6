"""How a build scales: peak memory with large external weights, and time with many nodes.

python bench/large.py memory [--gigabytes 3] [--weights mixed] [--device cpu] [--precision fp32]
python bench/large.py nodes [--counts 5000 50000]
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from large_models import (  # noqa: E402
    GRAPH_FORMS,
    WEIGHT_FORMS,
    measure_command,
)


def measure_memory(arguments: argparse.Namespace, folder: Path, options: list[str]) -> None:
    save = WEIGHT_FORMS[arguments.weights]
    weight_bytes, expected = save(folder, int(arguments.gigabytes * 1e9), width=2048)
    run = ["--input", "x=x.npy", "--output-dir", "."]
    print(f"weights: {weight_bytes / 1e9:.2f} GB")
    for command in (
        ["build", "heavy.onnx", "-o", "heavy.plan", "--precision", arguments.precision],
        ["run", "heavy.plan", *run],
    ):
        peak, seconds = measure_command([ROOT / "build/kiln", *command, *options], folder)
        print(
            f"{command[0]}: {peak / 1e9:.2f} GB ({peak / weight_bytes:.2f}x), {seconds:.1f} CPU s"
        )
    error = np.linalg.norm(np.load(folder / "y.npy") - expected) / np.linalg.norm(expected)
    print(f"relative error: {error:.1e}")


def measure_nodes(arguments: argparse.Namespace, folder: Path, options: list[str]) -> None:
    for form in arguments.forms:
        times = []
        for count in arguments.counts:
            onnx.save(GRAPH_FORMS[form](count), folder / "long.onnx")
            command = [ROOT / "build/kiln", "build", "long.onnx", "-o", "long.plan", *options]
            times.append(min(measure_command(command, folder)[1] for _ in range(arguments.repeats)))
        listed = ", ".join(
            f"{n} nodes {t:.2f}" for n, t in zip(arguments.counts, times, strict=True)
        )
        print(f"{form}: {listed} CPU s; ratio {times[-1] / times[0]:.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("subject", choices=["memory", "nodes"])
    parser.add_argument("--gigabytes", type=float, default=3)
    parser.add_argument("--weights", default="mixed", choices=WEIGHT_FORMS)
    parser.add_argument("--counts", type=int, nargs="+", default=[5000, 50000])
    parser.add_argument("--forms", nargs="+", default=list(GRAPH_FORMS), choices=GRAPH_FORMS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="fp32")
    arguments = parser.parse_args()
    measure = measure_memory if arguments.subject == "memory" else measure_nodes
    with tempfile.TemporaryDirectory() as folder:
        measure(arguments, Path(folder), ["--device", arguments.device])


if __name__ == "__main__":
    main()
