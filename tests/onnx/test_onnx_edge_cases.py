"""Ties, defaults and odd parameters, where a formula that is right on paper picks another value."""

import itertools

import numpy as np
import onnxruntime
import pytest

import tensorkiln as kiln
from graphs import Graph, check, random

RULES = [
    "half_pixel",
    "asymmetric",
    "pytorch_half_pixel",
    "align_corners",
    "half_pixel_symmetric",
    "tf_half_pixel_for_nn",
]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
MODES = [{"nearest_mode": rounding} for rounding in ROUNDINGS] + [{"mode": "linear"}]
# Each has a coordinate that is whole or half-way on paper, and a little off in floats.
PAIRS = [(20, 6), (2, 82), (14, 46), (26, 22), (22, 13), (4, 14), (10, 3), (7, 1), (9, 9), (1, 5)]
SCALES = [0.3, 0.6, 1.05, 1.1, 1.5, 2, 2.2, 3, 10 / 3]


def resize_every_way(g, x, scales, sizes, prefix=""):
    return {
        f"{prefix} {rule} {mode}": g.Resize(
            x, None, scales, sizes, coordinate_transformation_mode=rule, **mode
        )
        for rule, mode in itertools.product(RULES, MODES)
    }


def assert_same_samples(model, runs, device, **options):
    engine = kiln.build(model, device=device, optimization_level=0, **options)
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    for inputs in runs:
        outputs = engine.run(inputs).items()
        for (name, y), expected in zip(outputs, session.run(None, inputs), strict=True):
            where = f"{name} of {inputs['x'].shape} to {expected.shape}"
            np.testing.assert_allclose(y, expected, atol=1e-3, strict=True, err_msg=where)


def ramp(length):
    return np.arange(length, dtype=np.float32).reshape(1, 1, 1, -1)


@pytest.mark.parametrize(("length", "size"), PAIRS)
def test_resize_to_fixed_sizes(length, size):
    g = Graph(19)
    outputs = resize_every_way(g, g.input("x", [1, 1, 1, length]), None, [1, 1, 1, size])
    assert_same_samples(g.model(**outputs), [{"x": ramp(length)}], "cpu")


def test_resize_to_open_sizes(device):
    g = Graph(19)
    sizes = g.Shape(g.input("like", [1, 1, 1, "size"]))
    outputs = resize_every_way(g, g.input("x", [1, 1, 1, "length"]), None, sizes)
    pairs = PAIRS + np.random.default_rng(0).integers(1, 130, (40, 2)).tolist()
    runs = [{"x": ramp(length), "like": ramp(size)} for length, size in pairs]
    assert_same_samples(g.model(**outputs), runs, device)


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("length", [5, 35, "length"])
def test_resize_by_scales(scale, length):
    g = Graph(19)
    outputs = resize_every_way(g, g.input("x", [1, 1, 1, length]), [1.0, 1, 1, scale], None)
    lengths = range(4, 60, 3) if length == "length" else [length]
    assert_same_samples(g.model(**outputs), [{"x": ramp(n)} for n in lengths], "cpu")


def test_resize_of_opset_10_rounds_up_when_this_run_shrinks(device):
    g = Graph(10)
    model = g.model(y=g.Resize(g.input("x", [1, 1, 1, "n"]), g.input("scales", [4])))
    runs = [{"x": ramp(11), "scales": np.float32([1, 1, 1, s])} for s in (0.6, 1.7)]
    assert_same_samples(model, runs, device)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_crop_and_resize_keeps_the_far_edge(device, mode):
    g = Graph(19)
    sizes = g.Shape(g.input("like", [1, 1, 1, "size"]))
    x, region = g.input("x", [1, 1, 1, "n"]), [0, 0, 0, 0.1, 1, 1, 1, 1]
    rule = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": -9.0}
    model = g.model(y=g.Resize(x, region, None, sizes, mode=mode, **rule))
    runs = [{"x": ramp(n), "like": ramp(m)} for n in range(2, 40, 3) for m in range(1, 40, 3)]
    assert_same_samples(model, runs, device)


@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 3, 4, 5), (2, 3, 4, 2, 5)], ids=str)
def test_mean_variance_normalization_defaults_to_three_axes(device, shape):
    g = Graph()
    model = g.model(y=g.MeanVarianceNormalization(g.input("x", shape)))
    x, axes = random(*shape), (0, 2, 3)[: len(shape) - 1]
    expected = (x - x.mean(axes, keepdims=True)) / x.std(axes, keepdims=True)
    np.testing.assert_allclose(
        kiln.build(model, device=device).run({"x": x})["y"], expected, atol=1e-5
    )


def test_activations_with_negative_parameters(device):
    g = Graph(19)
    x = g.input("x", [9])
    model = g.model(
        shrink=g.Shrink(x, lambd=-3.0, bias=1.0),
        shrink_bias=g.Shrink(x, lambd=2.0, bias=-1.0),
        threshold=g.ThresholdedRelu(x, alpha=-1.0),
        leaky=g.LeakyRelu(x, alpha=-2.0),
        elu=g.Elu(x, alpha=-2.0),
        celu=g.Celu(x, alpha=-2.0),
        selu=g.Selu(x, alpha=-2.0, gamma=-1.0),
        hard_sigmoid=g.HardSigmoid(x, alpha=-0.3, beta=-0.1),
        clip=g.Clip(x, 2.0, -1.0),
    )
    check(model, {"x": np.float32([-9, -3, -2, -1, 0, 1, 2, 3, 9])}, device)


def test_max_unpool_puts_maxima_back_where_they_were(device):
    g = Graph()
    x, window = g.input("x", [2, 3, 5, 7]), {"kernel_shape": [2, 2], "strides": [2, 2]}
    y = g.MaxUnpool(*g.MaxPool(x, outputs=2, **window), g.Shape(x), **window)
    check(g.model(y=y), {"x": random(2, 3, 5, 7)}, device, error=0)


def test_a_same_transposed_convolution_multiplies_the_size_by_the_stride(device):
    g = Graph()
    w = np.ones((1, 1, 1, 1), np.float32)
    y = g.ConvTranspose(g.input("x", [1, 1, 5, 6]), w, strides=[2, 2], auto_pad="SAME_UPPER")
    x, expected = random(1, 1, 5, 6), np.zeros((1, 1, 10, 12), np.float32)
    expected[..., ::2, ::2] = x
    np.testing.assert_array_equal(
        kiln.build(g.model(y=y), device=device).run({"x": x})["y"], expected
    )
