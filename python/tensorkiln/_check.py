"""Finding the first layer where an engine goes wrong."""

import ctypes
import os
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from ._config import Config
from ._context import Context
from ._engine import Bytes, Engine, ModelProto, Path, read_network
from ._interrupts import interruptible
from ._library import (
    ERROR_DATA,
    CCheckOptions,
    ComparisonFunction,
    CTensor,
    Error,
    decode,
    encode,
    library,
)
from ._progress import progress_or_bar
from ._tensors import dense_array, describe_array


class Comparison(NamedTuple):
    """A tensor that the engine stores, and its relative L2 error: infinite if it is not finite."""

    tensor: str
    layer: str
    error: float
    is_output: bool


class Report(NamedTuple):
    """`fault` says what first went wrong and `layer` where; both are None for a sound engine."""

    fault: str | None
    layer: str | None
    tensors: list[Comparison]


def check(
    model: Path | Bytes | ModelProto,
    inputs: Mapping[str, Any] | None = None,
    *,
    reference: Literal["kiln", "onnxruntime"] = "kiln",
    max_error: float | None = None,
    weights: Path | None = None,
    **options: Any,
) -> Report:
    """Builds a model with `build`'s options, and compares what each kernel stores with a reference.

    An input that is not given is invented. `max_error` is the most that an output may differ, in
    relative L2; the default suits the precision.
    """
    if reference not in ("kiln", "onnxruntime"):
        raise Error(f'reference {reference!r} is not valid: give "kiln" or "onnxruntime"')
    with progress_or_bar(None) as progress:
        network, config = read_network(model, weights), Config(options, progress=progress)
        engine = Engine(config.make_engine(library.kiln_build, network))
    invented = _invented(engine, inputs or {})
    inputs = {**invented, **(inputs or {})}
    try:
        _arrays, (context,) = engine._prepared(inputs, 1)
        _try_out(context)
    except Error as refusal:
        remedy = "; give inputs= or shapes= in place of the invented ones" if invented else ""
        raise Error(f"{refusal}{remedy}", refusal.code) from None
    known = _onnxruntime_tensors(model, engine, inputs) if reference == "onnxruntime" else {}
    names = (ctypes.c_char_p * len(known))(*map(encode, known))
    tensors = (CTensor * len(known))(*(describe_array(*item) for item in known.items()))
    settings = CCheckOptions(
        ctypes.sizeof(CCheckOptions), max_error or 0, len(known), names, tensors
    )
    rows: list[Comparison] = []
    faults: list[tuple[str | None, str | None]] = [(None, None)]

    def note(_user: int, pointer: Any) -> None:
        row = pointer.contents
        if row.tensor is not None and row.error >= 0:
            rows.append(
                Comparison(decode(row.tensor), decode(row.layer), row.error, row.is_output > 0)
            )
        if row.fault:
            faults.append((decode(row.fault), decode(row.layer)))

    report = ComparisonFunction(note)
    with interruptible():
        library.kiln_context_check(context.handle, network, config, settings, report, None)
    return Report(*faults[-1], rows)


def _try_out(context: Context) -> None:
    """Raises if the model refuses the inputs. An overflow is left for the check to explain."""
    try:
        context.run()
    except Error as failure:
        if failure.code != ERROR_DATA:
            raise


def _invented(engine: Engine, given: Mapping[str, Any]) -> dict[str, Any]:
    """Floats uniform in [-1, 1] and other types all ones, at the usual shapes."""
    generator = np.random.default_rng(0)
    inputs = {}
    for port in engine.describe()["inputs"]:
        name = port["name"].removesuffix(".sizes") if port.get("in_sequence") else port["name"]
        if name in given or port.keys() & {"fixed", "has_default", "optional"}:
            continue
        usual = (
            port["profiles"][0]["opt"] if "profiles" in port else port.get("usual", port["shape"])
        )
        shape = [1 if size < 0 else size for size in usual]
        values = generator.uniform(-1, 1, shape) if "float" in port["dtype"] else np.ones(shape)
        inputs[port["name"]] = values.astype(engine.inputs[port["name"]].dtype)
    return inputs


def _onnxruntime_tensors(
    model: Path | Bytes | ModelProto, engine: Engine, inputs: Mapping[str, Any]
) -> dict[str, Any]:
    """Every tensor of the main graph, from ONNX Runtime on the CPU without its optimiser."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnx
        import onnxruntime
    except ImportError as missing:
        raise Error(f"this reference needs: pip install onnx onnxruntime ({missing})") from None
    if isinstance(model, str | os.PathLike):
        proto = onnx.load(os.path.expanduser(model))
    else:
        proto = onnx.load_from_string(
            bytes(model) if isinstance(model, Bytes) else model.SerializeToString()
        )
    made = (name for node in proto.graph.node for name in node.output)
    proto.graph.output.extend(
        onnx.ValueInfoProto(name=name) for name in made if name and name not in engine.outputs
    )
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.log_severity_level = 3
    session = onnxruntime.InferenceSession(
        proto.SerializeToString(), settings, ["CPUExecutionProvider"]
    )
    sequences = {value.name for value in proto.graph.input if value.type.HasField("sequence_type")}
    feed = {
        name: value
        if name in sequences
        else dense_array(name, value, engine._all_inputs[name].dtype)
        for name, value in inputs.items()
        if value is not None
    }
    results = zip(session.get_outputs(), session.run(None, feed), strict=True)
    return {
        output.name: np.asarray(value, order="C")
        for output, value in results
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    }
