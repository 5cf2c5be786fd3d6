"""Timing an engine, as a whole and by kernel."""

import ctypes
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ._library import (
    CBenchOptions,
    CKernelCost,
    CKernelInfo,
    CSample,
    Handle,
    SampleFunction,
    decode,
    library,
    listed,
)
from ._tensors import DTYPE_NAMES

_MIN_RUNS = 10
_WARMUP_SHARE = 0.2


class Timing(NamedTuple):
    """Medians over the runs, and the throughput of all streams together."""

    latency_ms: float
    enqueue_ms: float
    runs_per_second: float
    runs: int


class KernelTime(NamedTuple):
    """A kernel's share of one run. `name` joins the layers that it stands for."""

    name: str
    operations: str
    tactic: str
    precision: str
    microseconds: float
    calls: int
    flops: float
    bytes: float


def bench(contexts: Sequence[Handle], seconds: float, transfers: bool) -> Timing:
    samples: list[CSample] = []
    report = SampleFunction(lambda _, sample: samples.append(CSample.from_buffer_copy(sample[0])))
    duration = seconds * 1000
    options = CBenchOptions(
        ctypes.sizeof(CBenchOptions), duration * _WARMUP_SHARE, duration, _MIN_RUNS, transfers
    )
    pointers = (ctypes.c_void_p * len(contexts))(*(c._as_parameter_ for c in contexts))
    library.kiln_bench(pointers, len(contexts), options, report, None)
    elapsed = max(sample.end for sample in samples) - samples[0].start
    return Timing(
        statistics.median(
            s.end - s.start if transfers else s.compute_end - s.compute_start for s in samples
        ),
        statistics.median(s.enqueue_end - s.enqueue_start for s in samples),
        len(samples) * 1000 / elapsed,
        len(samples),
    )


def kernels(engine: Handle) -> list[CKernelInfo]:
    return [row.contents for row in listed(library.kiln_engine_kernel, engine)]


def profile(engine: Handle, context: Handle) -> list[KernelTime]:
    rows = kernels(engine)
    costs = (CKernelCost * len(rows))()
    library.kiln_context_profile(context, costs, len(rows))
    return [
        KernelTime(
            decode(row.name),
            decode(row.operations),
            decode(row.tactic),
            DTYPE_NAMES.get(row.precision, ""),
            cost.microseconds,
            cost.calls,
            cost.flops,
            cost.bytes,
        )
        for row, cost in zip(rows, costs, strict=True)
    ]
