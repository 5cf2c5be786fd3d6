"""Whatever indices the input data holds, a run stays inside its tensors."""

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph, random

ROWS = 6
TABLE = random(ROWS, 8)


def wild(dtype):
    """Eight indices; the last of them are 1 and -2 if only their low 32 bits are read."""
    limits = np.iinfo(dtype)
    wrapping = [2**32 + 1, -(2**32) - 2] if dtype == np.int64 else [2**29 + 1, -(2**29) - 2]
    return np.array([2, -1, ROWS, -ROWS - 1, limits.max, limits.min, *wrapping], dtype)


def run(g, outputs, inputs, device):
    engine = kiln.build(g.model(**outputs), device=device, optimization_level=0)
    return engine.run(inputs)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_gathers_and_scatters_stay_inside(device, dtype):
    g = Graph(18)
    x, i, u = g.input("x", [ROWS, 8]), g.input("i", [8], dtype), g.input("u", [8, 8])
    row, column = g.Unsqueeze(i, [0]), g.Unsqueeze(g.Cast(i, to=7), [1])
    outputs = {
        "rows": g.Gather(x, i),
        "columns": g.Gather(g.Transpose(x), i, axis=1),
        "embedded": g.MatMul(g.Gather(TABLE, i), np.eye(8, dtype=np.float32)[::-1]),
        "summed": g.ReduceSum(g.Gather(TABLE, i), [1], keepdims=0),
        "elements": g.GatherElements(x, row),
        "by_tuples": g.GatherND(x, column),
        "put_rows": g.ScatterND(x, column, u),
        "put_larger": g.ScatterND(x, column, u, reduction="max"),
        "put_elements": g.ScatterElements(x, row, g.Slice(u, [0], [1])),
        "hot": g.OneHot(i, ROWS, [0.0, 1.0]),
    }
    updates = random(8, 8)
    y = run(g, outputs, {"x": TABLE, "i": wild(dtype), "u": updates}, device)

    nearest = [2, ROWS - 1, ROWS - 1, 0, ROWS - 1, 0, ROWS - 1, 0]
    expected = {
        "rows": TABLE[nearest],
        "columns": TABLE[nearest].T,
        "embedded": TABLE[nearest, ::-1],
        "summed": TABLE[nearest].sum(1),
        "hot": np.eye(ROWS)[nearest] * (np.arange(8) < 2)[:, None],
    }
    for name, wanted in expected.items():
        np.testing.assert_allclose(y.pop(name), wanted, atol=1e-5, err_msg=name)
    for name, elements in y.items():
        assert np.isin(elements, [*TABLE, *updates] if "put" in name else TABLE).all(), name
    assert y["elements"][0, 0] == TABLE[2, 0] and y["put_elements"][2, 0] == updates[0, 0]


def test_other_operators_read_only_their_own_tensor(device):
    """Every element that they may read is 1, or 0 for padding."""
    g = Graph(19)
    x, i, f = g.input("x", [8, 1, 4, 4]), g.input("i", [8], np.int64), g.input("f", [8])
    sequences = g.Reshape(x, [2, 8, 8])
    gates = np.full((1, 8, 8), 1 / 64, np.float32)
    outputs = {
        "sampled": g.GridSample(
            x, g.Expand(g.Reshape(f, [1, 2, 2, 2]), [8, 2, 2, 2]), mode="nearest"
        ),
        "aligned": g.RoiAlign(x, np.tile(np.float32([0, 0, 3, 3]), (8, 1)), i, sampling_ratio=1),
        "unpooled": g.MaxUnpool(
            g.Reshape(g.Slice(x, [0, 0], [1, 2], [0, 2]), [1, 1, 2, 4]),
            g.Reshape(i, [1, 1, 2, 4]),
            kernel_shape=[1, 1],
        ),
        "reversed": g.ReverseSequence(sequences, i),
        "recurred": g.RNN(
            sequences, gates, gates, None, g.Cast(i, to=6), direction="reverse", hidden_size=8
        ),
        "loss": g.Neg(g.NegativeLogLikelihoodLoss(g.Flatten(x), i, reduction="none")),
    }
    places = np.float32([np.nan, 0, np.inf, -np.inf, 3e38, -3e9, 2**31, 0])
    inputs = {"x": np.ones((8, 1, 4, 4), np.float32), "i": wild(np.int64), "f": places}
    for name, y in run(g, outputs, inputs, device).items():
        assert 0 <= y.min() <= y.max() <= 1.0001, name
