"""Sessions, which keep an engine's state from one run to the next."""

import ctypes
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ._context import Context
from ._library import CTensor, Error, Handle, decode, encode, library
from ._pool import Capture
from ._run import TorchArrays, arrays_for, locate_inputs, run
from ._tensors import copy_to_array

if TYPE_CHECKING:
    from ._engine import Engine


def read_states(engine: Handle) -> dict[str, str]:
    states: dict[str, str] = {}
    output = ctypes.c_char_p()
    while (name := library.kiln_engine_state(engine, len(states), output)) is not None:
        states[decode(name)] = decode(output.value or b"")
    return states


def _is_gpu_tensor(x: Any) -> bool:
    return isinstance(x, sys.modules["torch"].Tensor) and bool(x.is_cuda)


class _Repeat:
    """A run on PyTorch's GPU tensors that the context is still bound to. While the types and shapes
    stay as they are, the next one needs only new addresses."""

    def __init__(
        self,
        session: "Session",
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any],
        results: Mapping[str, Any],
    ) -> None:
        context = self.context = session._context
        self.torch, self.gpu = sys.modules["torch"], session.engine._gpu
        slots = dict(zip(session._all_inputs, context.inputs, strict=True))
        given = [(name, slots[name], x.dtype, x.shape) for name, x in inputs.items()]
        self.inputs = [entry for entry in given if type(inputs[entry[0]]) is not np.ndarray]
        self.arrays = [entry for entry in given if type(inputs[entry[0]]) is np.ndarray]
        made = [
            (name, slot, y.dtype, y.shape)
            for (name, y), slot in zip(results.items(), context.outputs, strict=True)
        ]
        self.filled = [entry for entry in made if entry[0] in outputs]
        self.made = [entry for entry in made if entry[0] not in outputs]
        self.results = dict.fromkeys(results)
        self.device = self.torch.device("cuda", self.gpu)

    def bind(self, expected: list[Any], given: Mapping[str, Any]) -> bool:
        kind, gpu = self.torch.Tensor, self.gpu
        for name, slot, dtype, shape in expected:
            x: Any = given.get(name)
            if type(x) is not kind or x.dtype is not dtype or x.shape != shape:
                return False
            if x.get_device() != gpu or not x.is_contiguous() or x.is_neg():
                return False
            slot.data = x.data_ptr()
        return True

    def run(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> dict[str, Any] | None:
        if len(inputs) != len(self.inputs) + len(self.arrays) or len(outputs) != len(self.filled):
            return None
        for name, slot, dtype, shape in self.arrays:
            x = inputs.get(name)
            if type(x) is not np.ndarray or x.dtype != dtype or x.shape != shape:
                return None
            if not x.flags.carray:
                return None
            slot.data = x.ctypes.data
        if not self.bind(self.inputs, inputs) or not self.bind(self.filled, outputs):
            return None
        results = {**self.results, **outputs}
        for name, slot, dtype, shape in self.made:
            y = results[name] = self.torch.empty(shape, dtype=dtype, device=self.device)
            slot.data = y.data_ptr()
        self.context.bind()
        self.context.enqueue(self.torch._C._cuda_getCurrentRawStream(self.gpu))
        return results


class Session:
    """Owns an engine's state, which starts empty or as zeros. It serves one thread at a time.

    `inputs` and `outputs` are the engine's, less the state.
    """

    def __init__(self, engine: "Engine") -> None:
        self.engine = engine
        nexts = set(engine.state.values())
        self.inputs = {name: x for name, x in engine.inputs.items() if name not in engine.state}
        self._all_inputs = {
            name: x for name, x in engine._all_inputs.items() if name not in engine.state
        }
        self.outputs = {name: y for name, y in engine.outputs.items() if name not in nexts}
        handle = Handle(library.kiln_session_create, library.kiln_context_release, engine._handle)
        self._context = Context(handle, len(engine._all_inputs), len(engine.outputs))
        self._context.restrict(
            [name in self._all_inputs for name in engine._all_inputs],
            [name in self.outputs for name in engine.outputs],
        )
        self._has_steady_shapes = all(
            state["kind"] in ("updated", "filled") for state in engine.describe()["state"]
        )
        self._repeat: _Repeat | None = None
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"<Session of length {self.length}: {list(self.inputs)} -> {list(self.outputs)}>"

    def run(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any] | None = None,
        *,
        stream: Any = None,
    ) -> dict[str, Any]:
        """As `Engine.run`, with the state left out. An input that is state replaces its value."""
        with self._lock:
            if self._repeat and stream is None and type(inputs) is dict:
                results = self._repeat.run(inputs, outputs or {})
                if results is not None:
                    return results
            return self._bind_and_run(inputs, outputs or {}, stream)

    def _bind_and_run(
        self, inputs: Mapping[str, Any], outputs: Mapping[str, Any], stream: Any
    ) -> dict[str, Any]:
        engine, context = self.engine, self._context
        self._repeat = None
        engine._check_names(inputs, outputs)
        if owned := [name for name in outputs if name not in self.outputs]:
            raise Error(f'the session keeps output "{owned[0]}"; read it with get_state()')
        self._set_state({name: x for name, x in inputs.items() if name in engine.state})
        inputs = {name: x for name, x in inputs.items() if name not in engine.state}
        if engine._ports:
            inputs = engine._ports.pack(inputs)
        arrays = arrays_for(engine._pool, engine._gpu, stream, inputs, outputs)
        located = locate_inputs(arrays, inputs, self._all_inputs)
        context.queued_on = arrays.prepare_stream()
        if not self._has_steady_shapes:
            context.forget_forms()
        results = run(context, arrays, located, self.outputs, outputs)
        if engine._ports:
            return engine._ports.unpack(results)
        if (
            type(arrays) is TorchArrays
            and stream is None
            and self._has_steady_shapes
            and type(context.queued_on) is not Capture
            and all(slot.data for slot in context.outputs)
            and all(_is_gpu_tensor(y) for y in results.values())
            and all(_is_gpu_tensor(x) or self._is_as_wanted(name, x) for name, x in inputs.items())
        ):
            self._repeat = _Repeat(self, inputs, outputs, results)
        return results

    def _is_as_wanted(self, name: str, x: Any) -> bool:
        dtype = self._all_inputs[name].dtype
        return type(x) is np.ndarray and x.dtype == dtype and dtype.isbuiltin == 1

    def reset(self) -> None:
        """Starts the state again, so that the next run may have another batch size."""
        with self._lock:
            self._unbind()
            library.kiln_session_reset(self._context.handle)

    def wait(self) -> None:
        """Waits for the runs that are queued, and raises an error that one met in its data."""
        with self._lock:
            library.kiln_context_drain(self._context.handle)

    @property
    def length(self) -> int:
        """How many positions the caches hold."""
        return int(library.kiln_session_length(self._context.handle))

    def truncate(self, length: int) -> None:
        """Keeps only the first `length` positions, as when drafted tokens are rejected."""
        with self._lock:
            library.kiln_session_truncate(self._context.handle, length)

    def get_state(self) -> dict[str, NDArray[Any]]:
        """A copy of the state, by the names of its inputs."""
        with self._lock:
            return dict(self._copies())

    def _copies(self) -> Iterator[tuple[str, NDArray[Any]]]:
        tensor = CTensor()
        for name in self.engine.state:
            library.kiln_session_get_state(self._context.handle, encode(name), tensor)
            yield name, copy_to_array(tensor)

    def set_state(self, values: Mapping[str, Any]) -> None:
        """Copies arrays into the state, by the names of its inputs."""
        with self._lock:
            self._set_state(values)

    def _set_state(self, values: Mapping[str, Any]) -> None:
        engine = self.engine
        for name, value in values.items():
            if name not in engine.state:
                raise Error(
                    f'"{name}" is no input that is state, as "{next(iter(engine.state))}" is'
                )
            self._unbind()
            arrays = arrays_for(engine._pool, engine._gpu, None, {name: value})
            (dtype, shape, memory), address = arrays.input(name, value, engine._all_inputs[name])
            if arrays.stream is not None:
                library.kiln_engine_copy(engine._handle, None, None, 0, arrays.stream)
            tensor = CTensor(dtype, len(shape), shape, address, memory)
            tensor.data = address or ctypes.addressof(tensor)  # NULL would ask for a capacity
            library.kiln_session_set_state(self._context.handle, encode(name), tensor)

    def _unbind(self) -> None:
        self._repeat = None
        self._context.forget_forms()
