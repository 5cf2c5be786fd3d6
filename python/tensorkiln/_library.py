"""The C library, through ctypes, which releases the GIL for the length of each call."""

import ctypes
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

ERROR_ARGUMENT = 1
ERROR_DATA = 10
MEMORY_HOST, MEMORY_DEVICE = 0, 1
MAX_RANK = 8


class Error(Exception):
    """A failure in Kiln. `code` is the C library's kiln_status."""

    def __init__(self, message: str, code: int = ERROR_ARGUMENT) -> None:
        super().__init__(message)
        self.code = code


class CError(ctypes.Structure):
    _fields_ = (("code", c_int32), ("message", ctypes.c_char * 4092))


class CTensor(ctypes.Structure):
    _fields_ = (
        ("dtype", c_int32),
        ("rank", c_int32),
        ("shape", c_int64 * MAX_RANK),
        ("data", c_void_p),
        ("memory", c_int32),
    )

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(self.shape[: self.rank])


class CLayout(ctypes.Structure):
    _fields_ = (
        ("format", c_int32),
        ("components", c_int32),
        ("channel_axis", c_int32),
        ("channels", c_int64),
    )


class COption(ctypes.Structure):
    _fields_ = (
        ("key", c_char_p),
        ("value_hint", c_char_p),
        ("help", c_char_p),
        ("repeatable", c_int32),
    )


class CAttribute(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("kind", c_int32), ("count", c_size_t), ("values", c_void_p))


class CLayer(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("type", c_char_p),
        ("domain", c_char_p),
        ("opset", c_int32),
        ("input_count", c_size_t),
        ("output_count", c_size_t),
        ("attribute_count", c_size_t),
        ("inputs", POINTER(c_char_p)),
        ("outputs", POINTER(c_char_p)),
        ("attributes", POINTER(CAttribute)),
    )


class CKernelInfo(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("operations", c_char_p),
        ("tactic", c_char_p),
        ("precision", c_int32),
    )


class CKernelCost(ctypes.Structure):
    _fields_ = (
        ("microseconds", c_double),
        ("calls", c_int64),
        ("flops", c_double),
        ("bytes", c_double),
    )


class CBenchOptions(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("warmup_ms", c_double),
        ("duration_ms", c_double),
        ("min_runs", c_int64),
        ("transfers", c_int32),
    )


class CSample(ctypes.Structure):
    _fields_ = (
        ("context", c_int64),
        ("enqueue_start", c_double),
        ("enqueue_end", c_double),
        ("start", c_double),
        ("compute_start", c_double),
        ("compute_end", c_double),
        ("end", c_double),
    )


class CCheckOptions(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("max_error", c_double),
        ("reference_count", c_size_t),
        ("reference_names", POINTER(c_char_p)),
        ("references", POINTER(CTensor)),
    )


class CComparison(ctypes.Structure):
    _fields_ = (
        ("tensor", c_char_p),
        ("layer", c_char_p),
        ("fault", c_char_p),
        ("error", c_double),
        ("is_output", c_int32),
    )


ComparisonFunction = ctypes.CFUNCTYPE(None, c_void_p, POINTER(CComparison))
SampleFunction = ctypes.CFUNCTYPE(None, c_void_p, POINTER(CSample))
BatchFunction = ctypes.CFUNCTYPE(c_int32, c_void_p, c_size_t, POINTER(c_char_p), POINTER(CTensor))
WriteFunction = ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p, c_size_t, c_size_t)
StopFunction = ctypes.CFUNCTYPE(c_int32, c_void_p)
KeepFunction = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_size_t)
LogFunction = ctypes.CFUNCTYPE(None, c_void_p, c_int32, c_char_p)
ProgressFunction = ctypes.CFUNCTYPE(c_int32, c_void_p, c_char_p, c_int64, c_int64)

# Each row is a result type and the arguments. A function whose result is Error returns a status:
# its last argument, the kiln_error, is supplied for the caller, and a failure is raised.
_OUT = POINTER(c_void_p)
_TENSOR = POINTER(CTensor)
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "kiln_version": (c_char_p,),
    "kiln_dtype_name": (c_char_p, c_int32),
    "kiln_option_at": (POINTER(COption), c_size_t),
    "kiln_config_create": (Error, _OUT),
    "kiln_config_release": (None, c_void_p),
    "kiln_config_set": (Error, c_void_p, c_char_p, c_char_p),
    "kiln_config_add_input_file": (Error, c_void_p, c_char_p),
    "kiln_config_set_logger": (None, c_void_p, LogFunction, c_void_p),
    "kiln_config_set_progress": (None, c_void_p, ProgressFunction, c_void_p),
    "kiln_config_set_calibration": (None, c_void_p, BatchFunction, c_void_p, c_int64),
    "kiln_network_read": (Error, c_char_p, c_char_p, _OUT),
    "kiln_network_read_bytes": (Error, c_void_p, c_size_t, c_char_p, _OUT),
    "kiln_build_plan": (Error, c_void_p, c_void_p, WriteFunction, c_void_p),
    "kiln_network_create": (Error, _OUT),
    "kiln_network_set_input": (Error, c_void_p, c_char_p, _TENSOR),
    "kiln_network_set_constant": (Error, c_void_p, c_char_p, _TENSOR),
    "kiln_network_add_layer": (Error, c_void_p, POINTER(CLayer)),
    "kiln_network_replace_layer": (Error, c_void_p, c_size_t, POINTER(CLayer)),
    "kiln_network_mark_output": (Error, c_void_p, c_char_p, c_int32),
    "kiln_network_convert_input": (Error, c_void_p, c_char_p, c_int32),
    "kiln_network_lend_constant": (Error, c_void_p, c_char_p, _TENSOR, c_void_p, c_void_p),
    "kiln_network_name_size": (Error, c_void_p, c_char_p, c_int32, c_char_p),
    "kiln_network_set_scale": (Error, c_void_p, c_char_p, ctypes.c_float),
    "kiln_network_unmark_output": (Error, c_void_p, c_char_p),
    "kiln_network_rename_tensor": (Error, c_void_p, c_char_p, c_char_p),
    "kiln_network_input": (c_char_p, c_void_p, c_size_t, _TENSOR),
    "kiln_network_default": (c_char_p, c_void_p, c_size_t),
    "kiln_network_output": (c_char_p, c_void_p, c_size_t),
    "kiln_network_layer_at": (POINTER(CLayer), c_void_p, c_size_t),
    "kiln_network_infer": (Error, c_void_p, c_char_p, _TENSOR),
    "kiln_network_release": (None, c_void_p),
    "kiln_operator_at": (c_char_p, c_size_t),
    "kiln_build": (Error, c_void_p, c_void_p, _OUT),
    "kiln_engine_save": (Error, c_void_p, c_char_p),
    "kiln_engine_save_stream": (Error, c_void_p, WriteFunction, c_void_p),
    "kiln_engine_load": (Error, c_char_p, c_void_p, _OUT),
    "kiln_engine_load_bytes": (Error, c_void_p, c_size_t, c_void_p, _OUT),
    "kiln_engine_load_borrowed": (Error, c_void_p, c_size_t, c_void_p, _OUT),
    "kiln_engine_release": (None, c_void_p),
    "kiln_engine_device": (c_char_p, c_void_p),
    "kiln_engine_describe": (Error, c_void_p, POINTER(c_char_p)),
    "kiln_engine_default": (c_char_p, c_void_p, c_size_t, _TENSOR),
    "kiln_engine_input_flags": (ctypes.c_uint32, c_void_p, c_size_t),
    "kiln_engine_output_flags": (ctypes.c_uint32, c_void_p, c_size_t),
    "kiln_engine_input": (c_char_p, c_void_p, c_size_t, _TENSOR),
    "kiln_engine_output": (c_char_p, c_void_p, c_size_t, _TENSOR),
    "kiln_engine_input_range": (c_int32, c_void_p, c_size_t, c_size_t, *[POINTER(c_int64)] * 3),
    "kiln_engine_kernel": (POINTER(CKernelInfo), c_void_p, c_size_t),
    "kiln_engine_copy": (Error, c_void_p, c_void_p, c_void_p, c_size_t, c_void_p),
    "kiln_fingerprint_create": (Error, c_void_p, c_void_p, c_void_p, c_size_t, _OUT),
    "kiln_fingerprint_release": (None, c_void_p),
    "kiln_is_plan": (c_int32, c_char_p),
    "kiln_rebuild": (Error, c_char_p, c_void_p, _OUT),
    "kiln_refit": (Error, c_void_p, c_void_p, c_void_p, _OUT),
    "kiln_context_create": (Error, c_void_p, _OUT),
    "kiln_engine_state": (c_char_p, c_void_p, c_size_t, POINTER(c_char_p)),
    "kiln_session_create": (Error, c_void_p, _OUT),
    "kiln_session_reset": (Error, c_void_p),
    "kiln_session_set_state": (Error, c_void_p, c_char_p, _TENSOR),
    "kiln_session_get_state": (Error, c_void_p, c_char_p, _TENSOR),
    "kiln_session_length": (c_int64, c_void_p),
    "kiln_session_truncate": (Error, c_void_p, c_int64),
    "kiln_context_release": (None, c_void_p),
    "kiln_context_set_input": (Error, c_void_p, c_char_p, _TENSOR),
    "kiln_context_set_output": (Error, c_void_p, c_char_p, c_void_p, c_size_t, c_int32),
    "kiln_context_get_output": (Error, c_void_p, c_char_p, _TENSOR),
    "kiln_context_arena_size": (Error, c_void_p, POINTER(c_size_t)),
    "kiln_context_set_arena": (Error, c_void_p, c_void_p, c_size_t),
    "kiln_context_enqueue": (Error, c_void_p, c_void_p),
    "kiln_context_wait": (Error, c_void_p, c_void_p),
    "kiln_context_run": (Error, c_void_p),
    "kiln_context_drain": (Error, c_void_p),
    "kiln_context_query": (Error, c_void_p, POINTER(c_int32)),
    "kiln_context_set_stop": (None, c_void_p, StopFunction, c_void_p),
    "kiln_engine_capture_id": (c_uint64, c_void_p, c_void_p),
    "kiln_gpu_of": (Error, c_void_p, POINTER(c_int32)),
    "kiln_context_profile": (Error, c_void_p, POINTER(CKernelCost), c_size_t),
    "kiln_context_check": (
        Error,
        *[c_void_p] * 3,
        POINTER(CCheckOptions),
        ComparisonFunction,
        c_void_p,
    ),
    "kiln_bench": (Error, _OUT, c_size_t, POINTER(CBenchOptions), SampleFunction, c_void_p),
    "kiln_allocation_create": (Error, c_void_p, c_size_t, _OUT, _OUT),
    "kiln_network_set_metadata": (Error, c_void_p, c_char_p, c_char_p),
    "kiln_engine_metadata": (c_char_p, c_void_p, c_char_p),
    "kiln_generator_create": (Error, c_void_p, c_void_p, _OUT),
    "kiln_generator_release": (None, c_void_p),
    "kiln_generator_submit": (Error, c_void_p, c_void_p, c_size_t, c_void_p, POINTER(c_uint64)),
    "kiln_generator_cancel": (None, c_void_p, c_uint64),
    "kiln_generator_step": (Error, c_void_p, c_void_p, POINTER(c_size_t)),
    "kiln_generator_query": (c_void_p, c_void_p),
    "kiln_allocation_release": (None, c_void_p),
    "kiln_config_add_plugin": (Error, c_void_p, c_void_p),
    "kiln_config_set_timing_cache": (Error, c_void_p, c_char_p, c_size_t, KeepFunction, c_void_p),
    "kiln_config_set_calibration_cache": (
        Error,
        c_void_p,
        c_char_p,
        c_size_t,
        KeepFunction,
        c_void_p,
    ),
    "kiln_context_output_bound": (Error, c_void_p, c_char_p, POINTER(c_size_t)),
    "kiln_engine_is_refittable": (c_int32, c_void_p),
    "kiln_engine_network": (Error, c_void_p, _OUT),
    "kiln_network_add_plugin": (Error, c_void_p, c_void_p),
    "kiln_network_constant": (c_char_p, c_void_p, c_size_t, _TENSOR),
    "kiln_network_take_weights": (Error, c_void_p, c_void_p),
    "kiln_plugin_register": (Error, c_void_p),
    "kiln_plugin_deregister": (None, c_void_p),
    "kiln_trt_layer_kind": (c_char_p, c_char_p),
    "kiln_trt_stock_plugin": (c_char_p, c_size_t, POINTER(c_int32), POINTER(c_int32)),
    "kiln_trt_weights_role": (c_int32, POINTER(CLayer), c_size_t),
    "kiln_trt_format_name": (c_char_p, c_int32),
    "kiln_trt_set_format": (Error, c_void_p, c_char_p, c_int32),
    "kiln_trt_layout_for": (CLayout, c_int32, _TENSOR),
    "kiln_trt_layout_of": (CLayout, c_void_p, c_char_p),
    "kiln_trt_to_stored": (None, POINTER(CLayout), _TENSOR),
    "kiln_trt_from_stored": (None, POINTER(CLayout), _TENSOR),
    "kiln_trt_strides": (None, POINTER(CLayout), _TENSOR, POINTER(c_int64)),
}

# These keep the GIL: winning it back from a busy server takes far longer than they do.
_BRIEF = {"kiln_generator_submit", "kiln_generator_cancel", "kiln_generator_query"}

LIBRARY_FILE, COMMAND_FILE = (
    ("kiln.dll", "kiln.exe") if sys.platform == "win32" else ("libkiln.so", "kiln")
)


def find_built(name: str) -> Path:
    """A compiled file: the wheel's copy, or else the one that `make` left in a checkout."""
    package = Path(__file__).resolve().parent
    for folder in (package, package.parent.parent / "build"):
        if (folder / name).is_file():
            return folder / name
    raise ImportError(f"{name} is not built: run `make` in the checkout, or install the wheel")


def _raising(function: Callable[..., int]) -> Callable[..., None]:
    def call(*arguments: object) -> None:
        error = CError()
        if function(*arguments, error):
            raise Error(error.message.decode(errors="replace"), error.code)

    return call


class _Library:
    """Binds each function when it is first used."""

    def __init__(self) -> None:
        self._shared = ctypes.CDLL(str(find_built(LIBRARY_FILE)))
        self._holding = ctypes.PyDLL(self._shared._name)

    def unchecked(self, name: str) -> Callable[..., int]:
        """A function that returns its status, and whose arguments must be ctypes' objects."""
        return self._shared[name]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _PROTOTYPES:
            raise AttributeError(name)
        result, *arguments = _PROTOTYPES[name]
        function = (self._holding if name in _BRIEF else self._shared)[name]
        function.restype = c_int32 if result is Error else result
        function.argtypes = [*arguments, POINTER(CError)] if result is Error else arguments
        bound = _raising(function) if result is Error else function
        setattr(self, name, bound)
        return bound


library = _Library()


class Handle:
    """Owns the object that `create(*arguments, &object)` makes, and passes as its pointer."""

    def __init__(
        self, create: Callable[..., None], release: Callable[..., None], *arguments: object
    ) -> None:
        self._as_parameter_ = c_void_p()
        create(*arguments, self._as_parameter_)
        # At exit the object may still be in use by a daemon thread, or its CUDA context gone.
        weakref.finalize(self, release, self._as_parameter_).atexit = False


class Allocation(Handle):
    """Memory on an engine's device."""

    def __init__(self, engine: Handle, size: int) -> None:
        data = c_void_p()
        super().__init__(
            lambda allocation: library.kiln_allocation_create(engine, size, allocation, data),
            library.kiln_allocation_release,
        )
        self.address = data.value or 0


def new_context(engine: Handle) -> Handle:
    return Handle(library.kiln_context_create, library.kiln_context_release, engine)


def listed(item_at: Callable[..., Any], *owner: object) -> Iterator[Any]:
    """The items of one of the library's lists, each of which ends with NULL."""
    for index in itertools.count():
        item = item_at(*owner, index)
        if not item and item != b"":
            return
        yield item


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def decode(text: bytes) -> str:
    return text.decode(errors="surrogateescape")
