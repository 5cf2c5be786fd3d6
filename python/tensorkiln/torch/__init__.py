"""Kiln as a back end of torch.compile, and as a compiler of modules. See docs/pytorch.md."""

# ruff: noqa: E402  (the imports follow the check)

from .._library import Error

_OLDEST = (2, 11)
_INSTALL = "pip install 'tensorkiln[torch]'"

try:
    import torch as _host
except ModuleNotFoundError as failure:
    if failure.name != "torch":
        raise
    raise Error(f"this needs PyTorch, which is not installed; run: {_INSTALL}") from None

if tuple(map(int, _host.__version__.split(".")[:2])) < _OLDEST:
    raise Error(
        f"this needs PyTorch {_OLDEST[0]}.{_OLDEST[1]} or later, not {_host.__version__}; "
        f"run: {_INSTALL}"
    )

from ._backend import backend
from ._module import build, caller_of
from ._program import FallbackWarning

__all__ = ["FallbackWarning", "backend", "build", "caller_of"]
