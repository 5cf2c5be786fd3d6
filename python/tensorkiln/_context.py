"""A context, with its tensors as the C library takes them: all at once, by index."""

import ctypes
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

from ._interrupts import Watch, cause_of
from ._library import CError, CTensor, Error, Handle, library
from ._tensors import Form

IDLE, RUNNING, CAPTURED = range(3)

_bind = library.unchecked("kiln_context_bind")
_describe = library.unchecked("kiln_context_get_outputs")
_run = library.unchecked("kiln_context_run")
_enqueue = library.unchecked("kiln_context_enqueue")


def _set_form(tensor: CTensor, form: Form) -> None:
    tensor.dtype, shape, tensor.memory = form
    tensor.rank = len(shape)
    tensor.shape[: len(shape)] = shape


class Context:
    """Callers set the `data` of `inputs` and `outputs`, and `bind` before they run."""

    def __init__(self, handle: Handle, input_count: int, output_count: int) -> None:
        self.handle = handle
        self.queued_on: Hashable = None  # the stream of a run that may not have ended
        self.last_used = 0.0
        self.kept: list[object] = []  # for as long as a CUDA graph holds a run
        self.stage: Any = None  # the arrays that it stays bound to, for small runs
        self.watch = Watch(self.handle)

        inputs, outputs = (CTensor * input_count)(), (CTensor * output_count)()
        self.inputs: list[CTensor] = list(inputs)
        self.outputs: list[CTensor] = list(outputs)
        self.described = (CTensor * output_count)()
        self.results: list[CTensor] = list(self.described)
        self._forms: Sequence[Form] | None = None
        self._output_types: list[tuple[int, tuple[int, ...]]] = []

        # Made once, as converting arguments costs more than a call.
        self._error = CError()
        self._pointer, self._report = self.handle._as_parameter_, ctypes.byref(self._error)
        counts = ctypes.c_size_t(input_count), ctypes.c_size_t(output_count)
        self._all = self._pointer, inputs, counts[0], outputs, counts[1], self._report
        self._results = self._pointer, self.described, counts[1], self._report

    def restrict(self, inputs: Sequence[bool], outputs: Sequence[bool]) -> None:
        """Lists only these tensors from now on, and leaves the others unset."""
        self.inputs = list(itertools.compress(self.inputs, inputs))
        self.outputs = list(itertools.compress(self.outputs, outputs))
        self.results = list(itertools.compress(self.results, outputs))

    def forget_forms(self) -> None:
        """For when the same inputs may give outputs of other shapes."""
        self._forms = None

    def _failure(self) -> BaseException:
        return cause_of(Error(self._error.message.decode(errors="replace"), self._error.code))

    def accept(self, forms: Sequence[Form]) -> list[tuple[int, tuple[int, ...]]]:
        """Takes the inputs' forms, and gives each output's type and shape before the run."""
        if forms != self._forms:
            self._forms = None
            for tensor, form in zip(self.inputs, forms, strict=True):
                _set_form(tensor, form)
            for tensor in self.outputs:
                tensor.data = None
            self.bind()
            self.describe_outputs()
            self._output_types = [(result.dtype, result.sizes) for result in self.results]
            for tensor, (dtype, shape) in zip(self.outputs, self._output_types, strict=True):
                _set_form(tensor, (dtype, shape, tensor.memory))
            self._forms = forms
        return self._output_types

    def bind(self) -> None:
        if _bind(*self._all):
            raise self._failure()

    def describe_outputs(self) -> None:
        """Fills `results`."""
        if _describe(*self._results):
            raise self._failure()

    def run(self) -> None:
        self.watch.follow_thread()
        if _run(self._pointer, self._report):
            raise self._failure()

    def enqueue(self, stream: int) -> None:
        self.watch.follow_thread()
        if _enqueue(self._pointer, ctypes.c_void_p(stream), self._report):
            raise self._failure()

    def query(self) -> int:
        """IDLE, RUNNING or CAPTURED. Raises the error of a run that has ended."""
        state = ctypes.c_int32()
        library.kiln_context_query(self.handle, state)
        if state.value == IDLE:
            self.queued_on = None
        return state.value
