import numpy as np

import tensorkiln as kiln
from graphs import Graph, random


def test_equal_weights_are_stored_once_and_those_that_only_end_alike_are_not():
    first, second = random(1 << 14), random(1 << 14)
    second[1 << 13] += 1
    weights = {f"y{i}": w for i, w in enumerate([first, second, second, first])}
    g = Graph()
    model = g.model(**{y: g.Max(g.input(f"x{y}", [1 << 14]), w) for y, w in weights.items()})
    plan = kiln.build(model, device="cpu", optimization_level=0).to_bytes()
    assert 2 * first.nbytes < len(plan) < 3 * first.nbytes
    lowest = np.full(1 << 14, -100, np.float32)
    outputs = kiln.load(plan, device="cpu").run({f"x{y}": lowest for y in weights})
    for y, w in weights.items():
        np.testing.assert_array_equal(outputs[y], w)
