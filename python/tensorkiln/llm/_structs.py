"""The structs of kiln/generate.h."""

import ctypes
from ctypes import POINTER, c_float, c_int32, c_int64, c_size_t, c_uint64, c_void_p

AllowFunction = ctypes.CFUNCTYPE(c_int32, c_void_p, POINTER(c_int32), c_size_t, c_void_p)
FINISHED_STOP, FINISHED_LENGTH, FINISHED_CANCELLED = 1, 2, 3
STATUS_FIELDS = (
    *("vocabulary", "max_length", "page_tokens", "pages", "free_pages", "running", "waiting"),
    *("steps", "prompt_tokens", "cached_tokens", "generated_tokens", "preemptions"),
    *("drafted_tokens", "accepted_tokens"),
)
CStatus = c_int64 * len(STATUS_FIELDS)


class CGeneratorOptions(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("max_sequences", c_int32),
        ("max_step_tokens", c_int32),
        ("max_length", c_int32),
        ("pages", c_int32),
        ("memory_fraction", c_float),
        ("no_prefix_sharing", c_int32),
        ("run_ahead", c_int32),
        ("draft_tokens", c_int32),
        ("draft", c_void_p),
    )


class CSampling(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("max_tokens", c_int32),
        ("min_tokens", c_int32),
        ("temperature", c_float),
        ("top_k", c_int32),
        ("top_p", c_float),
        ("min_p", c_float),
        ("repetition_penalty", c_float),
        ("presence_penalty", c_float),
        ("frequency_penalty", c_float),
        ("seed", c_uint64),
        ("ignore_eos", c_int32),
        ("stop_count", c_size_t),
        ("stop_tokens", c_void_p),
        ("bias_count", c_size_t),
        ("bias_tokens", c_void_p),
        ("biases", c_void_p),
        ("logprobs", c_int32),
        ("prompt_logprobs", c_int32),
        ("alternatives", c_int32),
        ("allow", AllowFunction),
        ("user", c_void_p),
    )


class CTokenEvent(ctypes.Structure):
    _fields_ = (
        ("request", c_uint64),
        ("token", c_int32),
        ("finish", c_int32),
        ("is_prompt", c_int32),
        ("logprob", c_float),
        ("alternatives", c_int32),
        ("cached", c_int32),
        ("alternative_tokens", POINTER(c_int32)),
        ("alternative_logprobs", POINTER(c_float)),
    )
