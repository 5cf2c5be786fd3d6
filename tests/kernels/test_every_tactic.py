"""Every candidate kernel, not only the winner, against the reference."""

import pytest
from cases import CASES, make
from graphs import Graph
from tactics import PRECISIONS, verify


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", CASES)
def test_every_tactic_is_right(name, precision, dynamic, device):
    model, inputs, ranges = make(name, Graph(), dynamic)
    assert "plain" in verify(model, inputs, device, precision, shapes=ranges)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_every_tactic_for_older_cards_is_right(name):
    model, inputs, _ = make(name, Graph(), dynamic=False)
    assert "plain" in verify(model, inputs, "cuda", "fp16", max_features="sm_80")
