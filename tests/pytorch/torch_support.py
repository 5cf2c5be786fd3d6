"""What the PyTorch tests share. Importing it skips a test file where PyTorch is missing."""

# ruff: noqa: E402  (the imports follow the check)

import contextlib
import logging
import warnings

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch; run make test-torch")
from tensorkiln.torch import FallbackWarning, backend


def compiled(module, **settings):
    return torch.compile(module, backend=backend, **settings)


@contextlib.contextmanager
def all_in_kiln():
    """Runs without gradients, from a clean slate, and fails if anything stays in PyTorch."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("error", FallbackWarning)
        yield


@pytest.fixture(autouse=True)
def strict():
    with all_in_kiln(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def builds(caplog):
    """Counts the engines that were built, rather than found in the cache."""
    caplog.set_level(logging.INFO, "tensorkiln")
    return lambda: sum("built an engine for PyTorch" in line for line in caplog.messages)


def assert_same(got, wanted, tolerance=2e-4):
    """Compares nested results, relative to the largest value of each tensor."""
    (got, structure), (wanted, wanted_structure) = map(
        torch.utils._pytree.tree_flatten, (got, wanted)
    )
    assert structure == wanted_structure
    for a, b in zip(got, wanted, strict=True):
        if isinstance(b, torch.Tensor) and b.is_floating_point() and b.numel():
            limit = tolerance * b.nan_to_num(0, 0, 0).abs().max().item()
            torch.testing.assert_close(a, b, rtol=0, atol=limit, equal_nan=True)
        elif isinstance(b, torch.Tensor):
            torch.testing.assert_close(a, b, rtol=0, atol=0)
        else:
            assert a == b
