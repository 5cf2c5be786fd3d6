"""Kiln as an execution provider of ONNX Runtime."""

import sys
import threading

from ._library import find_built

__all__ = ["PROVIDER", "register"]

PROVIDER = "KilnExecutionProvider"

_OLDEST = (1, 30)
_NEEDS = "Kiln's provider needs ONNX Runtime 1.30 or later: pip install 'tensorkiln[onnxruntime]'"
_lock = threading.Lock()


def register() -> str:
    """Makes the provider known to ONNX Runtime, if it is not yet, and returns its name."""
    if sys.platform == "win32":
        raise ImportError("Kiln's provider for ONNX Runtime is for Linux only")
    try:
        import onnxruntime
    except ModuleNotFoundError:
        raise ImportError(_NEEDS) from None
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < _OLDEST:
        raise ImportError(_NEEDS)
    with _lock:
        if all(device.ep_name != PROVIDER for device in onnxruntime.get_ep_devices()):
            library = find_built("libkiln_onnxruntime.so")
            onnxruntime.register_execution_provider_library(PROVIDER, str(library))
    return PROVIDER
