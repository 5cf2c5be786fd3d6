"""Engines on Ray: a predictor for Ray Data, and a Ray Serve deployment.

Both take the first axis of every input and output as the batch.
"""

import asyncio
import collections
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ._engine import Bytes, Engine, Path, load
from ._library import ERROR_ARGUMENT, ERROR_DATA, Error

_NEEDS = "tensorkiln.ray needs Ray 2.57 or later: pip install 'tensorkiln[ray]'"
try:
    import ray
    from ray import serve
    from starlette.requests import Request
    from starlette.responses import JSONResponse
except ModuleNotFoundError as missing:
    raise ImportError(_NEEDS) from missing
if tuple(map(int, ray.__version__.split(".")[:2])) < (2, 57):
    raise ImportError(_NEEDS)

__all__ = ["Predictor", "deployment"]

Columns = dict[str, Any]


class Predictor:
    """Runs a plan on batches, for `Dataset.map_batches`. Each worker loads it once.

    `plan` is an Engine, a plan's bytes or a Ray reference to them, or a path that every node can
    read. The engine runs on the GPU that Ray gave the worker, or else on its CPUs; `options` go to
    `tensorkiln.load`. Batches are split or padded to sizes that the plan accepts. The result has
    the outputs, and every column that is not an input.
    """

    def __init__(self, plan: Engine | Path | Bytes | Any, **options: Any) -> None:
        if isinstance(plan, ray.ObjectRef):
            plan = ray.get(plan)
        if isinstance(plan, Engine):
            plan = plan.to_bytes()
        self.engine = load(plan, **{**_assigned_hardware(), **options})
        ports = [port for port in self.engine.describe()["inputs"] if not port.get("fixed")]
        if not ports or not all(port["shape"] for port in ports):
            raise Error(
                "every input needs a first axis, for the batch; fix any other with fix_input"
            )
        self.names = [port["name"] for port in ports]
        size = ports[0]["shape"][0]
        ranges = [(p["min"][0], p["max"][0]) for p in ports[0].get("profiles", [])]
        self._batch_ranges = ranges or [(size, size) if size > 0 else (1, math.inf)]

    def __call__(self, batch: Mapping[str, Any]) -> Columns:
        missing = [name for name in self.names if name not in batch]
        if missing:
            raise Error(f'there is no column "{missing[0]}"; the columns are {", ".join(batch)}')
        inputs = {name: self._as_input(name, batch[name]) for name in self.names}
        count = len(inputs[self.names[0]])
        step = int(min(max(high for _, high in self._batch_ranges), max(count, 1)))
        pieces = [
            self._run({name: rows[start : start + step] for name, rows in inputs.items()})
            for start in range(0, count, step)
        ]
        outputs = (
            {name: np.concatenate([p[name] for p in pieces]) for name in self.engine.outputs}
            if pieces
            else {}
        )
        return {name: rows for name, rows in batch.items() if name not in inputs} | outputs

    def _as_input(self, name: str, values: Any) -> Any:
        """Converts numbers to the input's type, unless that would do more than round them."""
        dtype = np.dtype(self.engine.inputs[name].dtype)
        try:
            array = np.asarray(values)
            array = np.stack(list(array)) if array.dtype == object and array.ndim == 1 else array
        except ValueError:
            raise Error(f'the rows of input "{name}" differ in shape') from None
        if array.dtype == dtype:
            return array
        if array.dtype.kind not in "biuf":
            raise Error(f'input "{name}" must hold only numbers')
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        if dtype.kind in "biu" and not np.array_equal(converted, array):
            raise Error(f'input "{name}" holds a number that is not a valid {dtype}')
        return converted

    def _run(self, inputs: Columns) -> Columns:
        count = len(inputs[self.names[0]])
        size = min(max(low, count) for low, high in self._batch_ranges if high >= count)
        if size > count:
            inputs = {
                name: rows[np.minimum(np.arange(size), count - 1)] for name, rows in inputs.items()
            }
        outputs = self.engine.run(inputs)
        for name, rows in outputs.items():
            if rows.shape[:1] != (size,):
                raise Error(f'output "{name}" has the shape {rows.shape} for a batch of {size}')
        return {name: rows[:count] for name, rows in outputs.items()}


def _assigned_hardware() -> dict[str, Any]:
    if not ray.is_initialized() or ray.get_runtime_context().get_actor_id() is None:
        return {}
    resources = ray.get_runtime_context().get_assigned_resources()
    return {
        "device": "cuda" if resources.get("GPU") else "cpu",
        "threads": max(1, int(resources.get("CPU", 1))),
    }


class _Server:
    def __init__(self, plan: Any, max_batch_size: int, wait_s: float, options: Columns) -> None:
        self._predictor = Predictor(plan, **options)
        self._batched.set_max_batch_size(max_batch_size)
        self._batched.set_batch_wait_timeout_s(wait_s)

    async def __call__(self, request: Request) -> JSONResponse:
        try:
            body = await request.json()
        except (ValueError, RecursionError) as fault:
            return JSONResponse({"error": f"the body is not JSON: {fault}"}, 400)
        try:
            result, batch_size = await self._batched(self._parse(body))
        except Error as fault:
            result = fault
        if isinstance(result, Error):
            return JSONResponse(
                {"error": str(result)}, 400 if result.code in (ERROR_ARGUMENT, ERROR_DATA) else 500
            )
        reply = {name: _as_json(row) for name, row in result.items()}
        return JSONResponse(reply, headers={"x-kiln-batch-size": str(batch_size)})

    def _parse(self, body: object) -> Columns:
        names = self._predictor.names
        if not isinstance(body, dict) or set(body) != set(names):
            raise Error(f"the body must be a JSON object with the keys {', '.join(names)}")
        rows = {name: self._predictor._as_input(name, [body[name]]) for name in names}
        for name, row in rows.items():
            axes = len(self._predictor.engine.inputs[name].shape)
            if row.ndim == axes + 1:
                raise Error(
                    f'input "{name}" has {axes} axes, but a request holds one row, which has '
                    f"{axes - 1}: leave out the batch axis"
                )
        return rows

    @serve.batch  # type: ignore[untyped-decorator]
    async def _batched(self, requests: list[Columns]) -> list[tuple[Columns | Error, int]]:
        alike = collections.defaultdict(list)
        for index, request in enumerate(requests):
            alike[tuple(rows.shape for rows in request.values())].append(index)
        results: dict[int, tuple[Columns | Error, int]] = {}
        for indices in alike.values():
            answers = await asyncio.to_thread(self._answer, [requests[i] for i in indices])
            results.update(zip(indices, answers, strict=True))
        return [results[index] for index in range(len(requests))]

    def _answer(self, requests: list[Columns]) -> list[tuple[Columns | Error, int]]:
        """If a batch fails, each of its requests runs alone, so that only the guilty fail."""
        try:
            outputs = self._predictor(
                {name: np.concatenate([r[name] for r in requests]) for name in requests[0]}
            )
        except Error as fault:
            return [self._answer([r])[0] for r in requests] if len(requests) > 1 else [(fault, 1)]
        return [
            ({name: rows[i] for name, rows in outputs.items()}, len(requests))
            for i in range(len(requests))
        ]


def _as_json(row: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if row.dtype.kind in "biu":
        return row.tolist()
    row = np.asarray(row, np.float64)
    return np.where(np.isfinite(row), row.astype(object), np.array(None)).tolist()


def deployment(
    plan: Engine | Path | Bytes,
    *,
    max_batch_size: int = 1,
    batch_wait_timeout_s: float = 0.005,
    load_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """An application for `serve.run`; `options` go to `serve.deployment`.

    A request is a JSON object with one row of each input, without the batch axis, and so is its
    answer. A malformed request gets a 400. Raise `max_batch_size` to have requests share a run,
    if the model's rows do not affect each other.
    """
    source = plan.to_bytes() if isinstance(plan, Engine) else plan
    ongoing = max(2 * max_batch_size, 64)
    options = {"name": "tensorkiln", "max_ongoing_requests": ongoing, **options}
    return serve.deployment(**options)(_Server).bind(
        source, max_batch_size, batch_wait_timeout_s, dict(load_options or {})
    )
