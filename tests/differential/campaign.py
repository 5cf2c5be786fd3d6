"""Compares Kiln with ONNX Runtime on random graphs, and saves a small model for each fault.

PYTHONPATH=python python tests/differential/campaign.py --device cpu --seeds 0:20000
"""

import argparse
import collections
import multiprocessing.connection
import os
import re
import signal
import sys
import time
from pathlib import Path

# Before ONNX Runtime is imported, or a thread of its own sends events, and makes forking unsafe.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
from child import Child, LostError
from random_cases import Case, random_case
from shrinking import shrink
from verdicts import FAULTS, Judge, Verdict

ROOT = Path(__file__).resolve().parents[2]


def operator_table():
    """The operators that docs/operators.md lists as supported, but for Kiln's own."""
    names = set()
    page = (ROOT / "docs/operators.md").read_text()
    for title, listed in re.findall(r"^## (.*) \(\d+\)\n\n([^#]*)", page, re.MULTILINE):
        prefix = "com.microsoft." if "com.microsoft" in title else ""
        if "refused" not in title and "Kiln" not in title:  # nothing else runs ours
            names |= {prefix + name for name in re.findall(r"[\w.]+", listed)}
    return names


class Worker:
    def __init__(self, options):
        self.options, self.judge = options, Judge(options.device, options.time_limit)

    def __call__(self, seed):
        # ONNX Runtime can spin on an empty tensor. The timer counts only this process's work.
        signal.setitimer(signal.ITIMER_PROF, 3)
        case = random_case(seed)
        signal.setitimer(signal.ITIMER_PROF, 60 + self.options.shrink_time)
        operators, verdict = set(case.operators()), self.judge(case)
        if verdict.kind in FAULTS:
            case, verdict = shrink(case, verdict, self.judge, self.options.shrink_time)
            verdict = self.judge.appeal(case, verdict)
            case.save(self.options.findings / f"{verdict.kind}-{seed}")
            verdict.detail = f"[{' '.join(case.operators())}] {verdict.detail}"
        return verdict, operators


def verdicts(options):
    """Yields each seed with its verdict and operators, as the workers finish them."""
    seeds = iter(options.seeds)
    idle = [Child(Worker(options), None) for _ in range(options.workers)]
    busy = {}
    try:
        while True:
            while idle and (seed := next(seeds, None)) is not None:
                idle[-1].send(seed)
                worker = idle.pop()
                busy[worker.pipe] = worker, seed
            if not busy:
                return
            for pipe in multiprocessing.connection.wait(list(busy)):
                worker, seed = busy.pop(pipe)
                idle.append(worker)
                yield seed, *_answer(worker, seed)
    finally:
        for worker in idle + [worker for worker, _ in busy.values()]:
            worker.stop()


def _answer(worker, seed):
    """Kiln runs in a child of the worker, so what kills the worker itself is ONNX Runtime."""
    try:
        return worker.receive()
    except LostError as loss:
        if str(loss).startswith("exit status"):
            raise SystemExit(f"the tester itself failed at seed {seed}") from None
        return Verdict("unjudged", f"ONNX Runtime was lost: {loss}"), set()


def campaign(options):
    start, counts, covered = time.monotonic(), collections.Counter(), set()
    for seed, verdict, operators in verdicts(options):
        counts[verdict.kind] += 1
        if verdict.kind == "agrees":
            covered |= operators
        elif verdict.kind in FAULTS or options.verbose:
            print(f"seed {seed}: {verdict.kind}: {verdict.detail[:400]}", flush=True)
    table = operator_table()
    if options.verbose:
        print("not covered:", *sorted(table - covered))
    print(
        f"{counts.total()} graphs on {options.device} in {time.monotonic() - start:.0f} s:",
        ", ".join(f"{counts[kind]} {kind}" for kind in ("agrees", "settled", "unjudged", *FAULTS))
        + f"; {len(table & covered)} of {len(table)} operators",
    )
    return any(counts[kind] for kind in FAULTS)


def replay(options):
    case, judge = Case.load(options.replay), Judge(options.device, options.time_limit)
    print(onnx.printer.to_text(case.model), case.shapes() or "no ranges", sep="\n")
    for feed in case.feeds:
        print({name: x.shape for name, x in feed.items()})
    verdict = judge.appeal(case, judge(case))
    judge.kiln.stop()
    print(verdict.kind, verdict.detail)
    return verdict.kind in FAULTS


def main():
    def seeds(text):
        return range(*map(int, text.split(":")))

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--device", default="cpu")
    add("--seeds", type=seeds, default=range(1000), metavar="FIRST:END")
    add("--workers", type=int, default=len(os.sched_getaffinity(0)))
    add("--time-limit", type=float, default=60, help="seconds after which a graph is a hang")
    add("--shrink-time", type=float, default=20, help="seconds to spend on shrinking a fault")
    add("--findings", type=Path, default=ROOT / "build/differential", help="for the small models")
    add("--replay", type=Path, metavar="FOLDER", help="prints a finding, and judges it again")
    add("--verbose", action="store_true", help="also lists what was settled or not judged")
    options = parser.parse_args()
    return (replay if options.replay else campaign)(options)


if __name__ == "__main__":
    sys.exit(main())
