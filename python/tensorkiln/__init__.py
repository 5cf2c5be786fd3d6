"""TensorKiln compiles a trained network into a tuned engine, and runs it.

>>> import tensorkiln as kiln
>>> engine = kiln.build("model.onnx", precision="fp16")
>>> outputs = engine.run({"x": array})
"""

from ._check import Comparison, Report, check
from ._dlpack import DeviceArray
from ._engine import Engine, build, load
from ._library import Error
from ._library import library as _c
from ._measure import KernelTime, Timing
from ._samples import ImageFolder
from ._session import Session
from ._tensors import Signature

__version__: str = _c.kiln_version().decode()
__all__ = [
    "Comparison",
    "DeviceArray",
    "Engine",
    "Error",
    "ImageFolder",
    "KernelTime",
    "Report",
    "Session",
    "Signature",
    "Timing",
    "__version__",
    "build",
    "check",
    "load",
]
