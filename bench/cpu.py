"""Times Kiln on the CPU beside ONNX Runtime and OpenVINO, and prints Markdown tables.

    python bench/cpu.py --zoo ZOO_DIR [--models DIR] [--only NAME ...] [--tables TABLE ...]

The zoo's networks are exported to ZOO_DIR if they are not there. Each folder under --models holds a
model.onnx and an inputs.npz. OpenVINO is timed if it is installed; the table "narrow", of BF16 and
INT8 beside both peers, needs it.
"""

import argparse
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

ZOO = ["resnet50", "efficientnet-b0", "yolo11n", "vit-b16", "bert-base"]
TRANSFORMERS = ["vit-b16", "bert-base", "swin-tiny"]
OTHER_FAMILIES = ["convnext-tiny", "mobilenet-v3", "regnet-y", "swin-tiny", "densenet121"]
TABLES = ["footprint", "time", "int8", "narrow"]
ROUNDS = 7
# Lets the last engine's threads stop spinning before the next one's turn.
PAUSE_SECONDS = 0.05

Inputs = dict[str, Any]
Runner = Callable[[], Any]


class Case(NamedTuple):
    name: str
    model: Path
    inputs: Inputs
    plan: Path


def kiln_runner(plan: Path, inputs: Inputs, threads: int) -> Runner:
    import tensorkiln as kiln

    engine = kiln.load(plan, device="cpu", threads=threads)
    return lambda: list(engine.run(inputs).values())


def onnxruntime_runner(model: Path, inputs: Inputs, threads: int) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)


def openvino_runner(model: Path, inputs: Inputs, threads: int, floats: str = "f32") -> Runner:
    # Without its converter, the package does not start its usage reporting.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": floats,
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,  # the engines share the calling thread
    }
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda: list(request.infer(inputs, share_inputs=True, share_outputs=True).values())


def zoo_inputs(name: str, seed: int = 0) -> Inputs:
    generator = np.random.default_rng(seed)
    if name == "bert-base":
        mask = (np.arange(128) < 112).astype(np.int64)[None]
        return {"input_ids": generator.integers(1000, 30000, (1, 128)), "attention_mask": mask}
    size = 640 if name == "yolo11n" else 224
    return {"images": generator.standard_normal((1, 3, size, size), np.float32)}


def build(model: Path, plan: Path, **options: Any) -> float:
    """Builds with an empty timing cache, and returns the seconds that it took."""
    import tensorkiln as kiln

    os.environ["KILN_CACHE_DIR"] = tempfile.mkdtemp(dir=plan.parent)
    start = time.perf_counter()
    kiln.build(model, device="cpu", **options).save(plan)
    return time.perf_counter() - start


def median_ms(runner: Runner, seconds: float) -> float:
    time.sleep(PAUSE_SECONDS)
    runner()
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        runner()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def interleaved_ms(runners: list[Runner], seconds: float) -> list[float]:
    rounds = [[median_ms(runner, seconds) for runner in runners] for _ in range(ROUNDS)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def worst_error(actual: list[Any], expected: list[Any]) -> float:
    return max(
        float(np.linalg.norm(a.astype(np.float64) - b) / (np.linalg.norm(b) or 1))
        for a, b in zip(actual, expected, strict=True)
    )


def peak_megabytes(runner: str, file: Path, name: str) -> float:
    """The peak resident size of a new process that loads one engine and runs it three times."""
    script = (
        f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n"
        f"import cpu; run = cpu.{runner}({str(file)!r}, cpu.zoo_inputs({name!r}), {cores()})\n"
        "run(), run(), run()\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    output = subprocess.check_output([sys.executable, "-c", script])
    return int(output) / 1024


def cores() -> int:
    return len(os.sched_getaffinity(0))


def print_row(*cells: str | float) -> None:
    texts = [c if isinstance(c, str) else f"{c:.3g}" if c < 1000 else f"{c:.0f}" for c in cells]
    print("|", " | ".join(texts), "|", flush=True)


def print_head(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def print_footprints(cases: list[Case], build_seconds: list[float]) -> None:
    print_head("Network", "Build, s", "Kiln's peak, MB", "ONNX Runtime's peak, MB")
    for case, seconds in zip(cases, build_seconds, strict=True):
        ours = peak_megabytes("kiln_runner", case.plan, case.name)
        theirs = peak_megabytes("onnxruntime_runner", case.model, case.name)
        print_row(case.name, seconds, ours, theirs)


def print_times(cases: list[Case], threads: int, is_zoo: bool) -> None:
    peers = {"ONNX Runtime": onnxruntime_runner}
    if is_zoo and importlib.util.find_spec("openvino"):
        peers["OpenVINO"] = openvino_runner
    print_head(f"Threads: {threads}", "Kiln", *peers, "Kiln / ONNX Runtime", "Difference")
    ratios = []
    for case in cases:
        runners = [kiln_runner(case.plan, case.inputs, threads)]
        runners += [make(case.model, case.inputs, threads) for make in peers.values()]
        error = worst_error(runners[0](), runners[1]())
        times = interleaved_ms(runners, 0.15 if is_zoo else 0.04)
        ratios.append(times[0] / times[1])
        print_row(case.name, *times, f"{ratios[-1]:.2f}", f"{error:.0e}")
    mean = statistics.geometric_mean(ratios)
    print_row("geometric mean", *[""] * (len(peers) + 1), f"{mean:.2f}", "")


def build_int8(case: Case, plan: Path) -> list[float]:
    """Returns its zoo.error from the FP32 engine, and that of the same rounding in floats."""
    from gpu_case import error

    import tensorkiln as kiln

    options: dict[str, Any] = {"precision": "int8", "calibration": [zoo_inputs(case.name, seed=1)]}
    build(case.model, plan, **options)
    simulated = kiln.build(case.model, device="cpu", simulate_quantization=True, **options)
    reference = kiln.load(case.plan, device="cpu").run(case.inputs)["output"]
    engines = [kiln.load(plan, device="cpu"), simulated]
    return [error(engine.run(case.inputs)["output"], reference) for engine in engines]


def print_int8_times(cases: list[Case], thread_counts: list[int]) -> None:
    print_head("Network", "Threads", "FP32", "INT8", "Speed-up", "Error", "Simulated error")
    for case in cases:
        int8 = case.plan.with_suffix(".int8")
        errors = build_int8(case, int8)
        for threads in thread_counts:
            runners = [kiln_runner(plan, case.inputs, threads) for plan in (case.plan, int8)]
            wide, narrow = interleaved_ms(runners, 0.15)
            print_row(case.name, threads, wide, narrow, f"{wide / narrow:.2f}", *errors)


def quantize_for_peers(case: Case, path: Path) -> None:
    """By ONNX Runtime's tool, on the same sample as Kiln. Sums and pools are in 8 bits where every
    activation is a ReLU, which both peers then fuse; elsewhere only the products' inputs are."""
    from onnxruntime import quantization

    samples = iter([zoo_inputs(case.name, seed=1)])
    kinds = ["MatMul", "Gemm"] if case.name in TRANSFORMERS else ["Conv", "Gemm"]
    is_rectified = case.name == "resnet50"
    quantization.quantize_static(
        case.model,
        path,
        SimpleNamespace(get_next=lambda: next(samples, None)),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=kinds + is_rectified * ["Add", "Relu", "MaxPool", "GlobalAveragePool"],
        extra_options={
            "MatMulConstBOnly": True,
            "OpTypesToExcludeOutputQuantization": [] if is_rectified else kinds,
        },
    )
    if case.name in TRANSFORMERS:
        dynamic = path.with_suffix(".dynamic.onnx")
        quantization.quantize_dynamic(case.model, dynamic, kinds, per_channel=True)


def prepare_narrow(case: Case) -> None:
    build(case.model, case.plan.with_suffix(".bf16"), precision="bf16")
    samples = [zoo_inputs(case.name, seed=1)]
    build(case.model, case.plan.with_suffix(".mixed"), precision="bf16+int8", calibration=samples)
    quantize_for_peers(case, case.plan.with_suffix(".onnx"))


def narrow_runners(case: Case, threads: int) -> dict[str, list[Runner]]:
    """Kiln's, OpenVINO's and ONNX Runtime's, which has no BF16 on x86-64 and stays in FP32."""
    static = case.plan.with_suffix(".onnx")
    # ONNX Runtime's transformers are faster when it quantises their inputs during the run.
    dynamic = case.plan.with_suffix(".dynamic.onnx") if case.name in TRANSFORMERS else static
    files = {"BF16": (".bf16", case.model, case.model), "INT8": (".mixed", static, dynamic)}
    return {
        precision: [
            kiln_runner(case.plan.with_suffix(suffix), case.inputs, threads),
            openvino_runner(for_openvino, case.inputs, threads, "bf16"),
            onnxruntime_runner(for_onnxruntime, case.inputs, threads),
        ]
        for precision, (suffix, for_openvino, for_onnxruntime) in files.items()
    }


def print_narrow_times(cases: list[Case], thread_counts: list[int]) -> None:
    from gpu_case import error

    engines = "Kiln", "OpenVINO", "ONNX Runtime"
    print_head("Network", "Type", "Threads", *engines, "Ratio", *(f"{e}'s error" for e in engines))
    for case in cases:
        prepare_narrow(case)
        reference = onnxruntime_runner(case.model, case.inputs, 1)()[0]
        for threads in thread_counts:
            for precision, runners in narrow_runners(case, threads).items():
                errors = [error(runner()[0], reference) for runner in runners]
                times = interleaved_ms(runners, 0.15)
                print_row(case.name, precision, threads, *times, times[0] / min(times[1:]), *errors)


def zoo_cases(zoo: Path, names: list[str], folder: Path) -> list[Case]:
    cases = [Case(n, zoo / f"{n}-b1.onnx", zoo_inputs(n), folder / f"{n}.plan") for n in names]
    missing = [f"{case.name}:1" for case in cases if not case.model.exists()]
    if missing:
        subprocess.run(
            [sys.executable, Path(__file__).with_name("zoo.py"), zoo, *missing], check=True
        )
    return cases


def stored_case(model: Path, folder: Path) -> Case:
    name = model.parent.name
    return Case(name, model, dict(np.load(model.with_name("inputs.npz"))), folder / f"{name}.plan")


def report(cases: list[Case], tables: list[str], thread_counts: list[int], is_zoo: bool) -> None:
    build_seconds = [build(case.model, case.plan) for case in cases]
    if is_zoo and "footprint" in tables:
        print_footprints(cases, build_seconds)
    if "time" in tables:
        for threads in thread_counts:
            print_times(cases, threads, is_zoo)
    if is_zoo and "int8" in tables:
        print_int8_times(cases, thread_counts)
    if is_zoo and "narrow" in tables:
        print_narrow_times(cases, thread_counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--zoo", type=Path, help="the folder for the zoo's ONNX files")
    parser.add_argument("--models", type=Path, help="a folder of model folders")
    parser.add_argument(
        "--only", nargs="+", metavar="NAME", help="the networks to time, any of zoo.py's among them"
    )
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES[:3])
    parser.add_argument("--threads", nargs="+", type=int, default=sorted({1, cores()}))
    arguments = parser.parse_args()
    wanted = (arguments.only or ZOO) if arguments.zoo else []
    names = [name for name in ZOO + OTHER_FAMILIES if name in wanted]
    models = sorted(arguments.models.glob("*/model.onnx")) if arguments.models else []
    models = [m for m in models if not arguments.only or m.parent.name in arguments.only]
    if not names and not models:
        parser.error("there is nothing to time; give --zoo or --models")
    print("Times are in milliseconds. Difference is the relative L2 from ONNX Runtime's outputs.")
    with tempfile.TemporaryDirectory() as folder:
        if names:
            cases = zoo_cases(arguments.zoo.resolve(), names, Path(folder))
            report(cases, arguments.tables, arguments.threads, is_zoo=True)
        if models:
            cases = [stored_case(model, Path(folder)) for model in models]
            report(cases, arguments.tables, arguments.threads, is_zoo=False)


if __name__ == "__main__":
    main()
