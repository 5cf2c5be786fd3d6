"""Buffers are sized by the ranges that a plan states, so a run must hold it to them."""

import numpy as np
import pytest

import tensorkiln as kiln
from plans.false_ranges import SOURCES, false_plans, true_plan


@pytest.mark.parametrize("source", SOURCES)
def test_a_false_range_is_refused_or_harmless(device, source):
    inputs = {"x": np.float32([3, 1, 2, 1]), "c": np.array(True)}

    def run(plan):
        engine = kiln.load(plan, device=device, portable_only=True, optimization_level=0)
        return engine.run(inputs)["y"]

    plan = true_plan(source)
    expected, refusals = run(plan), []
    for false_plan in false_plans(plan):
        try:
            np.testing.assert_array_equal(run(false_plan), expected, strict=True)
        except kiln.Error as error:
            refusals.append(str(error))
    assert any("outside" in refusal for refusal in refusals)
    assert not any("internal" in refusal for refusal in refusals)
