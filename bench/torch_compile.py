"""Times `torch.compile` with Kiln beside Inductor's reduce-overhead, on the zoo in FP16.

    python bench/torch_compile.py [resnet50:1 bert-base:32 ...]

A call is timed from Python until its result is ready. Each figure comes from a process of its own,
one at a time. Kiln starts twice, with an empty cache and then with what that left. A start is the
time from `torch.compile` to the first result. Most of the second is Dynamo's, before and round any
back end, so Kiln's own part of each follows in brackets.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
import zoo

from tensorkiln.torch import backend

NETWORKS = "resnet50", "efficientnet-b0", "yolo11n", "vit-b16", "bert-base"
CASES = [f"{name}:{batch}" for name in NETWORKS for batch in (1, 32)]


class Timing(NamedTuple):
    start_s: float
    own_s: float
    ms: float
    error: float


def median_ms(call: Callable[[], object], wait: Callable[[], object], runs: int) -> float:
    times = []
    for _ in range(runs + runs // 4):
        started = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - started)
    return 1e3 * statistics.median(times[-runs:])


def measure(case: str, is_kiln: bool, cache: str, device: str, runs: int) -> Timing:
    os.environ["KILN_CACHE_DIR"] = cache
    torch.set_grad_enabled(False)
    name, batch = case.split(":")
    net, inputs = zoo.load(name, int(batch))
    args = [tensor.to(device) for tensor in inputs.values()]
    torch.backends.cudnn.allow_tf32 = False
    reference = net.to(device)(*args)
    net.half()
    args = [tensor.half() if tensor.is_floating_point() else tensor for tensor in args]
    wait = torch.get_device_module(device).synchronize
    wait()

    own: list[float] = []

    def timed_backend(module: torch.fx.GraphModule, examples: list[torch.Tensor]) -> object:
        """The engine is built or loaded by the first call, so that is made here."""
        started = time.perf_counter()
        run = backend(module, examples)
        run(*examples)
        own.append(time.perf_counter() - started)
        return run

    started = time.perf_counter()
    fast = torch.compile(
        net, **{"backend": timed_backend} if is_kiln else {"mode": "reduce-overhead"}
    )
    error = zoo.error(fast(*args), reference)
    start_s = time.perf_counter() - started
    return Timing(start_s, sum(own), median_ms(lambda: fast(*args), wait, runs), error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--runs", type=int, default=200)
    options = parser.parse_args()

    def apart(case: str, is_kiln: bool, cache: str) -> Timing:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(measure, case, is_kiln, cache, options.device, options.runs).result()

    print("| Case | Kiln, ms | Inductor, ms | Speed-up | Errors | First start, s | Second, s |")
    print("|---|---|---|---|---|---|---|")
    speed_ups, shares = [], []
    for case in options.cases:
        with tempfile.TemporaryDirectory() as cache:
            first, second, peer = (apart(case, is_kiln, cache) for is_kiln in (True, True, False))
        speed_ups.append(peer.ms / first.ms)
        shares.append(second.start_s / first.start_s)
        print(
            f"| {case} | {first.ms:.3f} | {peer.ms:.3f} | {speed_ups[-1]:.2f}"
            f" | {first.error:.4f}, {peer.error:.4f}"
            f" | {first.start_s:.1f} ({first.own_s:.1f})"
            f" | {second.start_s:.1f} ({second.own_s:.1f}) |",
            flush=True,
        )
    print(
        f"\nSpeed-up: {statistics.geometric_mean(speed_ups):.2f}, and at least {min(speed_ups):.2f}"
    )
    print(f"A second start takes at most {max(shares):.0%} of the first")


if __name__ == "__main__":
    main()
