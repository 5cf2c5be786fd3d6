"""Caffe's layers against their definitions and OpenCV's reader, and files as people have them."""

import numpy as np
import pytest

import tensorkiln as kiln
from formats.wire import caffemodel
from graphs import random, relative_error

X, Z = random(2, 4, 7, 9), random(2, 4, 7, 9, seed=1)
W, B, C = random(6, 2, 3, 2), random(6), random(4)
PER_CHANNEL = C[:, None, None]
INPUTS = """name: "test"
input: "x" input_shape { dim: 2 dim: 4 dim: 7 dim: 9 }
layer { name: "z" type: "Input" top: "z" input_param { shape { dim: [2, 4, 7, 9] } } }
"""


def layer(kind, settings="", bottoms="x", tops="y", name="layer"):
    links = [f'bottom: "{x}"' for x in bottoms] + [f'top: "{x}"' for x in tops]
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(links)} {settings} }}\n'


def windows(x, kernel, stride, pad, count, fill=0.0):
    """Shaped [N, C, H, W, kh, kw]."""
    x = np.pad(x, [(0, 0), (0, 0), (pad, pad + 9), (pad, pad + 9)], constant_values=fill)
    views = np.lib.stride_tricks.sliding_window_view(x, kernel, (2, 3))[:, :, ::stride, ::stride]
    return views[:, :, : count[0], : count[1]]


def grouped_convolution():
    taps = windows(X, (3, 2), 2, 1, (4, 5)).reshape(2, 2, 2, 4, 5, 3, 2)
    sums = np.einsum("ngchwij,gfcij->ngfhw", taps, W.reshape(2, 3, 2, 3, 2))
    return sums.reshape(2, 6, 4, 5) + B[:, None, None]


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def case(kind, settings, expected, *weights, bottoms="x", before=""):
    text = before + layer(kind, settings, bottoms)
    return pytest.param(text, weights, expected, id=f"{kind} {settings}")


CASES = [
    case("AbsVal", "", np.abs(X)),
    case("BNLL", "", np.logaddexp(X, 0)),
    case("Sigmoid", "", 1 / (1 + np.exp(-X))),
    case("TanH", "", np.tanh(X)),
    case("Dropout", "dropout_param { dropout_ratio: .5 }", X),
    case("ReLU", "relu_param { negative_slope: 0.1 }", np.maximum(X, 0.1 * X)),
    case("ELU", "elu_param { alpha: 2 }", np.where(X > 0, X, 2 * np.expm1(X))),
    case("PReLU", "", np.where(X > 0, X, PER_CHANNEL * X), C),
    case("PReLU", "prelu_param { channel_shared: true }", np.where(X > 0, X, 3 * X), [3]),
    case("Clip", "clip_param { min: -0.5 max: 1 }", X.clip(-0.5, 1)),
    case("Power", "power_param { power: 2 scale: 3 shift: -1 }", (3 * X - 1) ** 2),
    case("Softmax", "softmax_param { axis: 2 }", softmax(X, 2)),
    case("SoftmaxWithLoss", "", softmax(X, 1), bottoms=["x", "label"]),
    case("Eltwise", "eltwise_param { coeff: 2 coeff: -1 }", 2 * X - Z, bottoms="xz"),
    case("Eltwise", "eltwise_param { operation: PROD }", X * Z * X, bottoms="xzx"),
    case("Eltwise", "eltwise_param { operation: MAX }", np.maximum(X, Z), bottoms="xz"),
    case("Concat", "concat_param { axis: -1 }", np.concatenate([X, Z], -1), bottoms="xz"),
    case(
        "BatchNorm",
        "batch_norm_param { eps: 0.5 }",
        (X - PER_CHANNEL / 4) / np.sqrt(PER_CHANNEL**2 / 4 + 0.5),
        C,
        C**2,
        [4],
    ),
    case("Scale", "scale_param { bias_term: true }", X * PER_CHANNEL - PER_CHANNEL, C, -C),
    case("Scale", "scale_param { num_axes: 2 }", X * Z[0, :, :, :1], Z[0, :, :, 0]),
    case(
        "Scale",
        "scale_param { axis: 0 }",
        X * Z.sum((2, 3), keepdims=True),
        bottoms="xs",
        before=layer("Reduction", "reduction_param { axis: 2 }", "z", "s", "sum"),
    ),
    case("Bias", "", X + PER_CHANNEL, C),
    case(
        "Crop",
        "crop_param { offset: 1 offset: 2 }",
        X[:, :, 1:5, 2:7],
        bottoms="xs",
        before=layer("Pooling", "pooling_param { kernel_size: 2 stride: 2 }", "z", "s", "small"),
    ),
    case(
        "Reduction",
        "reduction_param { operation: ASUM axis: 2 coeff: 2 }",
        2 * np.abs(X).sum((2, 3)),
    ),
    case("Reduction", "reduction_param { operation: SUMSQ axis: -1 }", (X * X).sum(3)),
    case("Reduction", "reduction_param { operation: MEAN axis: 1 }", X.mean((1, 2, 3))),
    case("Reshape", "reshape_param { shape { dim: 0 dim: -1 dim: 3 } }", X.reshape(2, -1, 3)),
    case(
        "Reshape",
        "reshape_param { shape { dim: 2 dim: -1 } axis: 1 num_axes: 1 }",
        X.reshape(2, 2, 2, 7, 9),
    ),
    case("Flatten", "flatten_param { end_axis: 2 }", X.reshape(2, 28, 9)),
    case("Permute", "permute_param { order: 0 order: 3 }", X.transpose(0, 3, 1, 2)),
    case("Permute", "permute_param { order: [0, 2, 3, 1] }", X.transpose(0, 2, 3, 1)),
    case(
        "InnerProduct",
        "inner_product_param { num_output: 6 }",
        X.reshape(2, -1) @ random(6, 252).T + B,
        random(6, 252),
        B,
    ),
    case(
        "InnerProduct",
        "inner_product_param { num_output: 5 axis: 3 transpose: true bias_term: false }",
        X @ random(9, 5),
        random(9, 5),
    ),
    case(
        "Convolution",
        "convolution_param { num_output: 6 kernel_h: 3 kernel_w: 2 stride: 2 pad: 1 group: 2 }",
        grouped_convolution(),
        W,
        B,
    ),
    case(
        "Deconvolution",
        "convolution_param { num_output: 4 kernel_size: 2 stride: 2 group: 4 bias_term: false }",
        X.repeat(2, 2).repeat(2, 3) * PER_CHANNEL,
        np.ones((4, 1, 2, 2)) * C[:, None, None, None],
    ),
    case(
        "Pooling",
        "pooling_param { pool: MAX kernel_size: 2 stride: 2 }",
        windows(X, (2, 2), 2, 0, (4, 5), -np.inf).max((4, 5)),
    ),
    case(
        "Pooling",
        "pooling_param { pool: AVE kernel_size: 2 stride: 2 }",
        np.nanmean(windows(X, (2, 2), 2, 0, (4, 5), np.nan), (4, 5)),
    ),
    case(
        "Pooling",
        "pooling_param { pool: AVE kernel_size: 2 stride: 2 pad: 1 }",
        windows(X, (2, 2), 2, 1, (4, 5)).mean((4, 5)),
    ),
    case(
        "Pooling", "pooling_param { pool: AVE global_pooling: true }", X.mean((2, 3), keepdims=True)
    ),
    case(
        "LRN",
        "lrn_param { local_size: 7 alpha: 7 beta: 0.5 }",
        X / np.sqrt(1 + (X * X).sum(1, keepdims=True)),
    ),
    case(
        "LRN",
        "lrn_param { local_size: 3 alpha: 1 norm_region: WITHIN_CHANNEL }",
        X / (1 + windows(X * X, (3, 3), 1, 1, (7, 9)).mean((4, 5))) ** 0.75,
    ),
    case(
        "Eltwise",
        "",
        X[:, :2] + X[:, 2:],
        bottoms="ab",
        before=layer("Slice", "", "x", "ab", "halves"),
    ),
    case(
        "Concat",
        "",
        np.roll(X, 1, 1),
        bottoms="ba",
        before=layer("Slice", "slice_param { slice_point: 3 }", "x", "ab", "parts"),
    ),
    case(
        "Eltwise",
        "",
        X + np.abs(X),
        bottoms="ab",
        before=layer("Split", "", "x", "ab", "copies") + layer("AbsVal", "", "a", "a", "in place"),
    ),
]


@pytest.fixture
def files(tmp_path):
    def write(text, **weights):
        prototxt, model = tmp_path / "net.prototxt", tmp_path / "net.caffemodel"
        prototxt.write_bytes(text.encode())
        model.write_bytes(caffemodel(weights))
        return prototxt, model

    return write


def run(prototxt, weights, device="cpu", **options):
    return kiln.build(prototxt, weights=weights, device=device, **options).run({"x": X, "z": Z})


@pytest.mark.parametrize(("text", "weights", "expected"), CASES)
def test_a_layer_follows_its_definition(files, device, text, weights, expected):
    outputs = run(*files(INPUTS + text, layer=weights), device)
    assert list(outputs) == ["y"]
    assert relative_error(outputs["y"], expected) < 1e-5


NOT_IN_OPENCV = ('"Clip"', '"Bias"', '"Reduction"', '"SoftmaxWithLoss"', "transpose", "order: 3 }")


@pytest.mark.parametrize(
    ("text", "weights", "expected"),
    [x for x in CASES if not any(word in x.values[0] for word in NOT_IN_OPENCV)],
)
def test_a_layer_agrees_with_opencv(files, text, weights, expected):
    cv2 = pytest.importorskip("cv2")
    if not hasattr(cv2.dnn, "readNetFromCaffe"):
        pytest.skip("OpenCV reads Caffe only up to version 4")
    uses_both = layer("Eltwise", "", "xz", "u", "OpenCV wants every input used")
    prototxt, model = files(INPUTS + uses_both + text, layer=weights)
    net = cv2.dnn.readNetFromCaffe(str(prototxt), str(model))
    net.setInput(X, "x")
    net.setInput(Z, "z")
    assert (
        relative_error(
            run(prototxt, model)["y"].ravel(), net.forward(net.getLayerNames()[-1]).ravel()
        )
        < 1e-5
    )


def test_invented_weights_fit_every_layer(files):
    for text, weights, expected in (x.values for x in CASES):
        if weights:
            y = run(files(INPUTS + text)[0], "")["y"]
            assert y.shape == expected.shape
            assert 0.01 < y.std() < 100


def test_a_file_as_people_save_it_reads_the_same(files):
    text = "\ufeff# caf\u00e9 {\r\n" + INPUTS.replace("\n", " # note\r\n")
    text += "layers: < name: 'r\\303\\251' type: RELU, bottom: 'x'; top: \"y\" "
    text += "relu_param { negative_slope: 5e-1f } >"
    text += layer("Data", "include { phase: TRAIN }", [], "y") + layer(
        "AbsVal", "exclude { phase: TEST }", "y"
    )
    assert relative_error(run(files(text)[0], None)["y"], np.maximum(X, X / 2)) < 1e-6


def test_an_input_may_be_given_another_shape(files):
    text = INPUTS + layer("Flatten", "", "x", "f") + layer("ReLU", "", "f", "f")
    engine = kiln.build(
        files(text)[0], device="cpu", shapes={"x": ((1, 4, 1, 1), (2, 4, 7, 9), (5, 4, 9, 9))}
    )
    x = random(5, 4, 3, 2)
    np.testing.assert_array_equal(
        engine.run({"x": x, "z": Z})["f"], np.maximum(x, 0).reshape(5, -1)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('layer { type: "ReLU"', 'line 4: expected "}" to close "layer" of line 4'),
        ("a {" * 99, "nest at most 32"),
        (layer("ReLU", "", "w"), 'no input or earlier layer makes "w"'),
        (
            layer("Pooling", "pooling_param { kernel_size: 2 strides: 2 }"),
            r"\(Pooling\): line 4: strides",
        ),
        (
            layer("Pooling", "pooling_param { kernel_size: two }"),
            "kernel_size must be a 32-bit integer",
        ),
        (layer("PReLU", name="other"), "the caffemodel has no weights for it"),
        (layer("InnerProduct", "inner_product_param { num_output: 3 }"), "has 4 elements"),
        (layer("Data", "", []), "deploy prototxt"),
        (
            layer("PriorBox", "", "x", "p") + layer("Normalize", "", "p"),
            "(?s)2 unsupported.*PriorBox.*Normalize",
        ),
    ],
)
def test_a_fault_is_named(files, text, message):
    with pytest.raises(kiln.Error, match=message):
        run(*files(INPUTS + text, layer=[C]))


def test_the_two_files_are_told_apart(files):
    prototxt, model = files(INPUTS + layer("PReLU"), layer=[C])
    for arguments, message in [
        ((prototxt, None), "name the caffemodel with --weights"),
        ((model, prototxt), "give its prototxt as the model"),
        ((prototxt, prototxt), "where a caffemodel was expected"),
    ]:
        with pytest.raises(kiln.Error, match=message):
            run(*arguments)
    model.write_bytes(model.read_bytes()[:-3])
    with pytest.raises(kiln.Error, match=r"net\.caffemodel: .*cut off"):
        run(prototxt, model)


@pytest.mark.parametrize(("method", "empty"), [("MAX", np.finfo(np.float32).min), ("AVE", 0)])
def test_unpadded_pooling_keeps_a_window_that_starts_past_the_input(files, method, empty):
    settings = f"pooling_param {{ pool: {method} kernel_size: 1 stride: 4 }}"
    expected = windows(X, (1, 1), 4, 0, (3, 3), empty)[..., 0, 0]
    np.testing.assert_array_equal(run(*files(INPUTS + layer("Pooling", settings)))["y"], expected)
