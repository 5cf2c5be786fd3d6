"""Building, loading and running engines."""

import ctypes
import functools
import json
import logging
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ._config import Config, Profile, Progress, Shape, encode_path
from ._context import Context
from ._defaults import Rebuilder, read_defaults
from ._interrupts import interruptible
from ._library import Error, Handle, decode, library, listed
from ._measure import KernelTime, Timing, bench, profile
from ._plans import open_plan_in_memory, plan_bytes
from ._pool import ContextPool
from ._ports import Ports
from ._progress import progress_or_bar
from ._run import HostArrays, arrays_for, bind_inputs, locate_inputs, run
from ._samples import Samples
from ._session import Session, read_states
from ._small_runs import SmallRuns
from ._tensors import Signature, read_signatures

Path = str | os.PathLike[str]
Bytes = bytes | bytearray | memoryview


class ModelProto(Protocol):
    def SerializeToString(self) -> bytes: ...  # noqa: N802


class Engine:
    """A network compiled for one device, made by `build` or `load`. Threads may share it.

    `inputs` and `outputs` map names to signatures, in the model's order. `defaults` holds the
    values of further inputs, which a run may leave out. `state` maps inputs to the outputs that
    are their next values. `device` is "cpu" or "cuda:N".
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self.device: str = library.kiln_engine_device(handle).decode()
        self.inputs: Mapping[str, Signature] = read_signatures(library.kiln_engine_input, handle)
        self.outputs: Mapping[str, Signature] = read_signatures(library.kiln_engine_output, handle)
        self.state: Mapping[str, str] = read_states(handle)
        self._gpu = None if self.device == "cpu" else int(self.device.partition(":")[2])
        self.defaults: Mapping[str, Any] = read_defaults(handle)
        self._all_inputs = {**self.inputs, **read_signatures(library.kiln_engine_default, handle)}
        self._ports = Ports(handle, self.inputs, self.outputs) or None
        self._rebuilder: Rebuilder[Engine] | None = None
        self._pool = ContextPool(handle, len(self._all_inputs), len(self.outputs))
        self._small_runs = SmallRuns(
            self._pool, self._all_inputs, self.outputs, is_on_cpu=self._gpu is None
        )

    def __repr__(self) -> str:
        return f"<Engine on {self.device}: {list(self.inputs)} -> {list(self.outputs)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return load, (self.to_bytes(),)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs an engine that was built from a PyTorch module, as that module is called."""
        return self._caller(*args, **kwargs)

    @functools.cached_property
    def _caller(self) -> Callable[..., Any]:
        if not library.kiln_engine_metadata(self._handle, b"torch.call"):
            raise Error("this engine was not built from a PyTorch module; use its run()")
        from .torch import caller_of

        return caller_of(self)

    def save(self, path: Path) -> None:
        """Writes the plan, whole or not at all, and never over a file that it was built from."""
        library.kiln_engine_save(self._handle, encode_path(path))

    def to_bytes(self) -> bytes:
        """The plan, as `save` would write it."""
        return plan_bytes(self._handle, bytes)

    def refit(
        self, model: Path | Bytes | ModelProto, *, weights: Path | None = None, **options: Any
    ) -> "Engine":
        """Builds this model with other weights, reusing the kernels: no timing, and no NVRTC."""
        network = read_network(model, weights)
        return Engine(Config(options).make_engine(library.kiln_refit, self._handle, network))

    def describe(self) -> dict[str, Any]:
        """The device, signature, kernels, arena and metadata, as `kiln inspect --json` has them."""
        text = ctypes.c_char_p()
        library.kiln_engine_describe(self._handle, text)
        return dict(json.loads(text.value or b""))

    def run(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any] | None = None,
        *,
        stream: Any = None,
    ) -> dict[str, Any]:
        """Runs the network, and returns every output by name.

        Inputs are arrays on the host, or GPU tensors, which are used in place. Outputs are NumPy
        arrays, unless a tensor given is on the GPU: then they stay there, as PyTorch tensors for
        PyTorch and as DeviceArrays otherwise. `outputs` may hold arrays to fill instead.

        With GPU tensors and a `stream`, the call returns before the run ends. PyTorch's tensors
        default to PyTorch's current stream.

        A sequence is a list, and an optional that is absent is None.
        """
        if not (outputs or self._ports) and stream is None and self._small_runs.suits(inputs):
            small = self._small_runs.run(inputs)
            if small is not None:
                return small
        if (
            self._rebuilder
            and isinstance(inputs, Mapping)
            and not self._rebuilder.names.isdisjoint(inputs)
        ):
            return self._rebuilder.engine_for(inputs).run(inputs, outputs, stream=stream)
        outputs = outputs or {}
        self._check_names(inputs, outputs)
        if self._ports:
            inputs = self._ports.pack(inputs)
        arrays = arrays_for(self._pool, self._gpu, stream, inputs, outputs)
        located = locate_inputs(arrays, inputs, self._all_inputs)
        context = self._pool.take(arrays.prepare_stream())
        try:
            results = run(context, arrays, located, self.outputs, outputs)
        finally:
            self._pool.give(context)
        return self._ports.unpack(results) if self._ports else results

    def session(self) -> Session:
        """A new owner of the state, which the build's `state` named."""
        return Session(self)

    def wait(self) -> None:
        """Waits for the runs that are queued, and raises an error that one met in its data.

        It also raises that of a CUDA graph's replay, if the replay has ended.
        """
        self._pool.wait()
        if self._rebuilder and self._rebuilder.engine:
            self._rebuilder.engine.wait()

    def bench(
        self,
        inputs: Mapping[str, Any],
        *,
        seconds: float = 1.0,
        transfers: bool = False,
        streams: int = 1,
    ) -> Timing:
        """Times runs on the device, with the copies of host inputs and outputs if `transfers`."""
        _arrays, contexts = self._prepared(inputs, streams)
        with interruptible():
            return bench([context.handle for context in contexts], seconds, transfers)

    def profile(self, inputs: Mapping[str, Any]) -> list[KernelTime]:
        """Times each kernel by itself, in running order."""
        _arrays, contexts = self._prepared(inputs, 1)
        with interruptible():
            return profile(self._handle, contexts[0].handle)

    def _prepared(self, inputs: Mapping[str, Any], count: int) -> tuple[HostArrays, list[Context]]:
        """Contexts that are bound to the inputs, and what keeps those alive."""
        self._check_names(inputs, {})
        if self._ports:
            inputs = self._ports.pack(inputs)
        arrays = arrays_for(self._pool, self._gpu, None, inputs)
        located = locate_inputs(arrays, inputs, self._all_inputs)
        if arrays.stream is not None:
            library.kiln_engine_copy(self._handle, None, None, 0, arrays.stream)
        contexts = [self._pool.create() for _ in range(count)]
        for context in contexts:
            bind_inputs(context, located)
            context.bind()
            context.watch.follow_thread()
        return arrays, contexts

    def _check_names(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        if not isinstance(inputs, Mapping):
            raise Error(f"run takes a dict of arrays by name; the inputs are {_names(self.inputs)}")
        for kind, given, known in (
            ("input", inputs, self._all_inputs),
            ("output", outputs, self.outputs),
        ):
            for name in given:
                if name not in known:
                    raise Error(
                        f'there is no {kind} "{name}"; the {kind}s are {_names(known)}. '
                        f"Building with {kind}s= makes one of any of the model's tensors"
                    )


def _names(signatures: Mapping[str, Signature]) -> str:
    return ", ".join(f'"{name}"' for name in signatures) or "none"


def read_network(model: Path | Bytes | ModelProto, weights: Path | None = None) -> Handle:
    release = library.kiln_network_release
    if isinstance(model, str | os.PathLike):
        weights_path = None if weights is None else encode_path(weights)
        return Handle(library.kiln_network_read, release, encode_path(model), weights_path)
    if weights is not None:
        raise Error("weights= goes with the path of a prototxt, not with a model in memory")
    if hasattr(model, "SerializeToString"):
        model = model.SerializeToString()
    if not isinstance(model, Bytes):
        raise Error(f"a model is a path, bytes or an onnx.ModelProto, not a {type(model).__name__}")
    data = np.frombuffer(model, np.uint8)
    return Handle(library.kiln_network_read_bytes, release, data.ctypes.data, data.size, None)


def build(
    model: Path | Bytes | ModelProto,
    *,
    device: str = "auto",
    precision: Any = None,
    shapes: Profile | Sequence[Profile] | Shape | Sequence[Shape] | None = None,
    state: Mapping[str, str] | None = None,
    weights: Path | None = None,
    calibration: Samples | None = None,
    tolerance: float | None = None,
    logger: logging.Logger | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Engine:
    """Compiles and tunes an ONNX, Caffe or UFF model, or the network in a plan file.

    `shapes` gives an input one shape or a range (min, opt, max); a list of such dicts makes several
    profiles. A key may also be a pattern with *, or the name of a size. `state` pairs inputs with
    the outputs that are their next values, as in {"past.*": "present.*"}.

    `weights` names a prototxt's caffemodel. Messages go to `logger`, or to the logger
    "tensorkiln". `progress(stage, done, total)` may raise to cancel the build. Every other flag of
    `kiln build` is a keyword too, with underscores for dashes.

    `calibration` gives sample inputs, for int8, fp8 or a `tolerance`: an iterable of dicts of
    arrays, a DataLoader, an ImageFolder, or .npy and .npz files as a folder or a list.

    A PyTorch module, with `example_inputs`, or an ExportedProgram gives an engine that is called
    like the module.
    """
    options.update(device=device, precision=precision, shapes=shapes, state=state)
    options.update(calibration=calibration, tolerance=tolerance)
    torch = sys.modules.get("torch")
    if torch and isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        from .torch import build as build_module

        return build_module(model, logger=logger, progress=progress, **options)
    with progress_or_bar(progress) as report:
        config = Config(options, logger.log if logger else None, report)
        if isinstance(model, str | os.PathLike) and library.kiln_is_plan(encode_path(model)):
            return Engine(config.make_engine(library.kiln_rebuild, encode_path(model)))
        network = read_network(model, weights)
        engine = Engine(config.make_engine(library.kiln_build, network))

    def rebuild(names: list[str]) -> Engine:
        wider = Config(options, logger.log if logger else None)
        wider.set("inputs", names)
        return Engine(wider.make_engine(library.kiln_build, network))

    if folded := set(map(decode, listed(library.kiln_network_default, network))) - set(
        engine.defaults
    ):
        engine._rebuilder = Rebuilder(folded, rebuild)
    return engine


def load(
    plan: Path | Bytes,
    *,
    device: str = "auto",
    logger: logging.Logger | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Engine:
    """Opens a plan on a device, rebuilding it if it holds no program for that device."""
    with progress_or_bar(progress) as report:
        config = Config({**options, "device": device}, logger.log if logger else None, report)
        return Engine(open_plan(plan, config))


def open_plan(plan: Path | Bytes, config: Config) -> Handle:
    if isinstance(plan, str | os.PathLike):
        return config.make_engine(library.kiln_engine_load, encode_path(plan))
    return open_plan_in_memory(plan, config)
