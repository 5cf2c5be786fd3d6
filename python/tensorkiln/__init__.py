"""TensorKiln compiles a trained network into a tuned engine, and runs it.

>>> import tensorkiln as kiln
>>> engine = kiln.build("model.onnx", precision="fp16")
>>> outputs = engine.run({"x": array})
"""

import importlib
from typing import TYPE_CHECKING

from ._check import Comparison, Report, check
from ._dlpack import DeviceArray
from ._engine import Engine, build, load
from ._library import Error
from ._library import library as _c
from ._measure import KernelTime, Timing
from ._samples import ImageFolder
from ._session import Session
from ._tensors import Signature

if TYPE_CHECKING:
    from .llm import LLM, SamplingParams

__version__: str = _c.kiln_version().decode()
__all__ = [
    "LLM",
    "Comparison",
    "DeviceArray",
    "Engine",
    "Error",
    "ImageFolder",
    "KernelTime",
    "Report",
    "SamplingParams",
    "Session",
    "Signature",
    "Timing",
    "__version__",
    "build",
    "check",
    "load",
]


if not TYPE_CHECKING:

    def __getattr__(name):
        """Programs that run no language model do not pay for its import."""
        if name in ("LLM", "SamplingParams"):
            return getattr(importlib.import_module(".llm", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
