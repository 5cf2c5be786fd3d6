"""Measures start-up, plans that travel, and dynamic shapes on a GPU, in FP16.

python bench/gpu_cases.py FOLDER resnet50:1 bert-base:1 bert-base:dynamic
python bench/gpu_runtime.py FOLDER [OPTION=VALUE ...]

Each part runs in a new process, so that it starts cold and survives another's failure.
"""

import ctypes
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from gpu_case import error, median_ms, read_case

import tensorkiln as kiln
from tensorkiln._library import MEMORY_DEVICE, Handle, library, new_context
from tensorkiln._tensors import make_tensor

CASES = ("bert-base-b1", "resnet50-b1")
BERT_INPUTS = ("input_ids", "attention_mask")
SMALLEST, USUAL, LARGEST = (1, 8), (8, 128), (32, 512)
COMPARED = (USUAL, (1, 128), (32, 384))
NO_NVRTC = {"KILN_NVRTC": os.devnull}
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}

Options = dict[str, Any]


def build(model: str, plan: str, options: Options) -> None:
    kiln.build(model, **options).save(plan)


def start_driver() -> None:
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    if driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0):
        raise RuntimeError("the CUDA driver does not start")


def load_and_time(model: str, plan: str, options: Options) -> None:
    inputs, reference = read_case(Path(model))
    if options["device"] == "cuda":
        start_driver()
    started = time.perf_counter()
    engine = kiln.load(plan, **options)
    output = engine.run(inputs)["output"]
    seconds = time.perf_counter() - started
    timing = f", {median_ms(engine, inputs):.4f} ms a run" if engine.device != "cpu" else ""
    print(
        f"{Path(plan).stem} on {engine.device}: first result in {seconds:.3f} s{timing},"
        f" error {error(output, reference):.1e}, plan {Path(plan).stat().st_size / 1e6:.1f} MB"
        f" = {Path(plan).stat().st_size / (Path(model).stat().st_size / 2):.3f} x FP16 weights"
    )


def tokens(shape: tuple[int, int]) -> dict[str, np.ndarray]:
    mask = np.ones(shape, np.int64)
    mask[:, shape[1] - shape[1] // 8 :] = 0
    ids = np.random.default_rng(0).integers(1000, 30000, shape)
    return dict(zip(BERT_INPUTS, (ids, mask), strict=True))


def against_static_plans(model: str, plan: str, options: Options) -> None:
    dynamic = kiln.load(plan, device="cuda")
    for shape in COMPARED:
        inputs = tokens(shape)
        static = kiln.build(model, shapes=dict.fromkeys(BERT_INPUTS, shape), **options)
        ours, theirs = median_ms(dynamic, inputs), median_ms(static, inputs)
        apart = error(dynamic.run(inputs)["output"], static.run(inputs)["output"])
        print(
            f"dynamic BERT at {shape[0]}x{shape[1]}: {ours:.4f} ms, static {theirs:.4f} ms"
            f" ({ours / theirs - 1:+.1%}), outputs {apart:.1e} apart"
        )


class Enqueuer:
    """Times the C calls of one run on the host, with every tensor on the GPU, which is idle."""

    def __init__(self, plan: str) -> None:
        self.engine = kiln.load(plan, device="cuda")._handle
        self.context = new_context(self.engine)
        self.memory, self.ones = self.allocate(np.ones(LARGEST, np.int64))
        library.kiln_context_set_output(self.context, b"output", None, 0, MEMORY_DEVICE)

    def allocate(self, array: np.ndarray) -> tuple[Handle, int]:
        address = ctypes.c_void_p()

        def create(result: object) -> None:
            library.kiln_allocation_create(self.engine, array.nbytes, result, address)

        memory = Handle(create, library.kiln_allocation_release)
        library.kiln_engine_copy(self.engine, address, array.ctypes.data, array.nbytes, None)
        return memory, address.value or 0

    def microseconds(self, shape: tuple[int, int]) -> float:
        """Setting an input only records it; the work for a new shape is in the enqueue."""
        for name in BERT_INPUTS:
            tensor = make_tensor(name, "int64", shape, self.ones, MEMORY_DEVICE)
            library.kiln_context_set_input(self.context, name.encode(), tensor)
        started = time.perf_counter()
        library.kiln_context_enqueue(self.context, None)
        elapsed = time.perf_counter() - started
        library.kiln_engine_copy(self.engine, None, None, 0, None)
        return 1e6 * elapsed


def host_costs(_model: str, plan: str, _options: Options) -> None:
    run = Enqueuer(plan)
    print(f"host time of the first run, at the largest shape: {run.microseconds(LARGEST):.0f} us")
    shapes = [(1 + i * 7 % LARGEST[0], SMALLEST[1] + i * 37 % LARGEST[1] // 2) for i in range(12)]
    for turn in ("first", "second (makes the graph)", "third", "fourth"):
        times = [run.microseconds(shape) for shape in shapes]
        print(
            f"host time of a shape's {turn} run: median {statistics.median(times):.1f} us,"
            f" most {max(times):.1f} us"
        )
    repeated = statistics.median(run.microseconds(shapes[0]) for _ in range(50))
    print(f"host time of a repeated run, with ctypes' own: {repeated:.1f} us")


Part = Callable[[str, str, Options], None]
PARTS = {part.__name__: part for part in (build, load_and_time, against_static_plans, host_costs)}


def start(
    part: Part, model: Path, plan: Path, options: Options, **environment: str
) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-u", __file__, part.__name__, model, plan, json.dumps(options)]
    return subprocess.Popen(list(map(str, command)), env=os.environ | environment)


def main(folder: Path, plans: Path, extra: Options) -> None:
    fp16 = {"precision": "fp16"} | extra
    gpu, cpu = {"device": "cuda"}, {"device": "cpu"}
    strict = gpu | {"no_rebuild": True}
    models = [folder / f"{case}.onnx" for case in CASES]
    dynamic_model, dynamic_plan = folder / "bert-base-dynamic.onnx", plans / "dynamic.plan"

    def plan_of(model: Path, kind: str) -> Path:
        return plans / f"{model.stem}-{kind}.plan"

    # These need no GPU, so they are built while the others are tuned.
    untimed = fp16 | cpu | {"optimization_level": 0}
    builds = [
        start(build, model, plan_of(model, "target"), untimed | {"target": "sm_90"}, **NO_GPU)
        for model in models
    ]
    builds.append(start(build, models[-1], plan_of(models[-1], "cpu"), untimed, **NO_GPU))
    for model in models:
        start(build, model, plan_of(model, "tuned"), fp16 | gpu).wait()
    ranges = {"shapes": dict.fromkeys(BERT_INPUTS, (SMALLEST, USUAL, LARGEST))}
    builds.append(start(build, dynamic_model, dynamic_plan, fp16 | gpu | ranges))
    for process in builds:
        process.wait()

    for model in models:
        for kind in ("tuned", "target"):
            start(load_and_time, model, plan_of(model, kind), strict, **NO_NVRTC).wait()
    start(host_costs, dynamic_model, dynamic_plan, {}).wait()
    start(against_static_plans, dynamic_model, dynamic_plan, fp16 | gpu).wait()
    start(load_and_time, models[-1], plan_of(models[-1], "cpu"), gpu | extra).wait()
    start(load_and_time, models[-1], plan_of(models[-1], "tuned"), cpu).wait()


if __name__ == "__main__":
    if sys.argv[1] in PARTS:
        PARTS[sys.argv[1]](sys.argv[2], sys.argv[3], json.loads(sys.argv[4]))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            settings = dict(setting.split("=", 1) for setting in sys.argv[2:])
            main(Path(sys.argv[1]), Path(temporary), settings)
