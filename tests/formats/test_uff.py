"""UFF's operations against what they mean in TensorFlow."""

import numpy as np
import pytest

import tensorkiln as kiln
from formats.wire import CK, HWCK, NC, NHWC, Uff
from graphs import random, relative_error

X, W, C = random(2, 6, 5, 3), random(3, 2, 3, 4), random(3)


def windows(x, kernel, stride, pads, fill=0.0):
    """Shaped [N, H, W, C, kh, kw]."""
    x = np.pad(x, [(0, 0), *pads, (0, 0)], constant_values=fill)
    return np.lib.stride_tricks.sliding_window_view(x, kernel, (1, 2))[:, ::stride, ::stride]


def convolved(stride, pads):
    return np.einsum("nhwcij,ijck->nhwk", windows(X, (3, 2), stride, pads), W)


def spread():
    y = np.zeros((2, 14, 11, 4))
    for i, j in np.ndindex(3, 2):
        y[:, i : i + 12 : 2, j : j + 10 : 2] += X @ W[i, j]
    return y


IMAGE, KERNEL = {"inputs_orders": [NHWC]}, {"inputs_orders": [NHWC, HWCK]}
SAME = {"strides": [2, 2], "implicit_padding": "same"}
CASES = {
    "conv": (lambda u: u.Conv("x", W, **KERNEL), convolved(1, [(0, 0), (0, 0)])),
    "conv same": (lambda u: u.Conv("x", W, **SAME, **KERNEL), convolved(2, [(0, 1), (0, 1)])),
    "conv padded": (
        lambda u: u.Conv("x", W, padding=[2, 1], **KERNEL),
        convolved(1, [(2, 2), (1, 1)]),
    ),
    "transposed": (
        lambda u: u.ConvTranspose("x", W.swapaxes(2, 3), [2, 14, 11, 4], strides=[2, 2], **KERNEL),
        spread(),
    ),
    "transposed same": (
        lambda u: u.ConvTranspose("x", W.swapaxes(2, 3), [12, 10], **SAME, **KERNEL),
        spread()[:, :12, :10],
    ),
    "max pool": (
        lambda u: u.Pool("x", func="max", kernel=[2, 2], strides=[2, 2], **IMAGE),
        windows(X, (2, 2), 2, [(0, 0), (0, 0)]).max((4, 5)),
    ),
    "mean pool": (
        lambda u: u.Pool("x", func="avg", kernel=[3, 3], **SAME, **IMAGE),
        np.nanmean(windows(X, (3, 3), 2, [(0, 1), (1, 1)], np.nan), (4, 5)),
    ),
    "dense": (
        lambda u: u.FullyConnected(u.Flatten("x"), random(90, 4), inputs_orders=[NC, CK]),
        X.reshape(2, 90) @ random(90, 4),
    ),
    "batch norm": (
        lambda u: u.BatchNorm("x", C, -C, 2 * C, C * C, epsilon=0.5, **IMAGE),
        (X - 2 * C) / np.sqrt(C * C + 0.5) * C - C,
    ),
    "arithmetic": (
        lambda u: u.Binary(u.Unary(u.Unary("x", func="square"), func="rsqrt"), C, func="sub"),
        1 / np.abs(X) - C,
    ),
    "activation": (lambda u: u.Activation(u.Identity("x"), func="tanh"), np.tanh(X)),
    "reduce": (lambda u: u.Reduce("x", func="mean", axes=[1, 2]), X.mean((1, 2))),
    "squeeze": (
        lambda u: u.Squeeze(u.Reduce("x", func="max", axes=[2], keepdims=True), axis=[2]),
        X.max(2),
    ),
    "softmax": (
        lambda u: u.Softmax("x", axis=0, **IMAGE),
        np.exp(X) / np.exp(X).sum(-1, keepdims=True),
    ),
    "concat": (lambda u: u.Concat("x", "x", axis=-1), np.concatenate([X, X], -1)),
    "transpose": (lambda u: u.Transpose("x", permutation=[0, 3, 1, 2]), X.transpose(0, 3, 1, 2)),
    "gather": (lambda u: u.GatherV2("x", [2, 0], axis=3), X[..., [2, 0]]),
    "slice": (
        lambda u: u.StridedSlice(
            "x", [1, 0, -1], [0, 1, 0], [1, -2, 1], begin_mask=3, end_mask=1, shrink_axis_mask=4
        ),
        X[:, :1:-2, -1],
    ),
    "computed shape": (
        lambda u: u.Reshape(
            "x", u.Stack(u.StridedSlice(u.Shape("x"), [0], [1], [1], shrink_axis_mask=1), -1)
        ),
        X.reshape(2, -1),
    ),
}


def model(make, shape=(-1, 6, 5, 3)):
    u = Uff()
    u.Input(name="x", dtype=np.float32, shape=shape)
    return u.file(make(u))


@pytest.mark.parametrize("name", CASES)
def test_an_operation_means_what_it_does_in_tensorflow(device, name):
    make, expected = CASES[name]
    (y,) = kiln.build(model(make), device=device).run({"x": X}).values()
    assert relative_error(y, expected) < 1e-5


def test_an_input_with_no_shape_asks_for_one():
    file = model(lambda u: u.Activation("x", func="relu", name="y"), shape=())
    with pytest.raises(kiln.Error, match="--shape x="):
        kiln.build(file, device="cpu")
    outputs = kiln.build(file, device="cpu", shapes={"x": X.shape}).run({"x": X})
    np.testing.assert_array_equal(outputs["y"], np.maximum(X, 0))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda u: u.node("_Tile", u.node("_NMS_TRT", "x")), "(?s)2 unsupported.*NMS_TRT.*Tile"),
        (lambda u: u.StridedSlice("x", [0], [1], [1], ellipsis_mask=1), 'field "ellipsis_mask"'),
        (
            lambda u: u.Unary("x", func="lgamma", name="odd"),
            'layer "odd" .Unary.: the function "lgamma"',
        ),
    ],
)
def test_what_is_not_known_is_refused_by_name(make, message):
    with pytest.raises(kiln.Error, match=message):
        kiln.build(model(make), device="cpu")


def test_a_cut_off_file_is_refused():
    file = model(CASES["conv"][0])
    for size in range(len(file)):
        with pytest.raises(kiln.Error):
            kiln.build(file[:size], device="cpu")
