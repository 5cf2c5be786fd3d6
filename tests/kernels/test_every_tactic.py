"""Every candidate kernel, not only the winner, against the reference."""

import pytest
from cases import CASES, make
from tactics import PRECISIONS, verify

from graphs import Graph


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", CASES)
def test_every_tactic_is_right(name, precision, dynamic, device):
    model, inputs, ranges = make(name, Graph(), dynamic)
    # A GPU's candidates are slow to compile, so most variants take the best of each family.
    level = 3 if device == "cpu" or (precision in ("fp32", "fp16") and not dynamic) else 1
    assert "plain" in verify(
        model, inputs, device, precision, shapes=ranges, optimization_level=level
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_every_tactic_for_older_cards_is_right(name):
    model, inputs, _ = make(name, Graph(), dynamic=False)
    assert "plain" in verify(
        model, inputs, "cuda", "fp16", max_features="sm_80", optimization_level=2
    )
