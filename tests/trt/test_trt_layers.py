"""Each layer of TensorRT's network API against NumPy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from trt_programs import finish, infer, start

import tensorkiln.trt.v8 as trt
from graphs import random

X = random(2, 4, 5, 6)
KERNEL, BIAS, CHANNELS = random(3, 4, 3, 3), random(3), random(4)
Activation, Operation, Matrix = trt.ActivationType, trt.ElementWiseOperation, trt.MatrixOperation


def edit(layer, **settings):
    for key, value in settings.items():
        setattr(layer, key, value)
    return layer


def feed(layer, index, tensor):
    layer.set_input(index, tensor)
    return layer


def constant(network, value):
    array = np.asarray(value)
    return network.add_constant(array.shape, trt.Weights(array)).get_output(0)


def windows(size, stride, before=0, after=0, fill=0.0):
    padded = np.pad(X, [(0, 0), (0, 0), (before, after), (before, after)], constant_values=fill)
    return sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride]


def normalized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def by_channel(values):
    return values.reshape(1, -1, 1, 1)


def integers(network, x):
    return network.add_cast(x, trt.int32).get_output(0)


def round_trip(network, x):
    scale = constant(network, np.float32(0.25))
    return network.add_dequantize(network.add_quantize(x, scale).get_output(0), scale)


CASES = {
    "convolution": (
        lambda n, x: edit(
            n.add_convolution_nd(x, 3, (3, 3), KERNEL, BIAS), stride_nd=(2, 2), padding_nd=(1, 1)
        ),
        np.einsum("nchwij,kcij->nkhw", windows(3, 2, 1, 1), KERNEL) + by_channel(BIAS),
    ),
    "convolution-8.6": (
        lambda n, x: edit(n.add_convolution(x, 3, (3, 3), KERNEL, trt.Weights()), stride=(2, 2)),
        np.einsum("nchwij,kcij->nkhw", windows(3, 2), KERNEL),
    ),
    "depthwise": (
        lambda n, x: edit(n.add_convolution_nd(x, 4, (1, 1), CHANNELS), num_groups=4),
        X * by_channel(CHANNELS),
    ),
    "deconvolution": (
        lambda n, x: edit(n.add_deconvolution_nd(x, 3, (3, 3), KERNEL), stride_nd=(3, 3)),
        np.einsum("nchw,ckij->nkhiwj", X, KERNEL.reshape(4, 3, 3, 3)).reshape(2, 3, 15, 18),
    ),
    "fully-connected": (
        lambda n, x: n.add_fully_connected(x, 3, random(3, 120), BIAS),
        (X.reshape(2, -1) @ random(3, 120).T + BIAS).reshape(2, 3, 1, 1),
    ),
    "max-pool": (
        lambda n, x: edit(
            n.add_pooling_nd(x, trt.PoolingType.MAX, (2, 2)),
            stride_nd=(2, 2),
            padding_mode=trt.PaddingMode.EXPLICIT_ROUND_UP,
        ),
        windows(2, 2, 0, 1, -np.inf).max((4, 5)),
    ),
    "average-pool": (
        lambda n, x: edit(n.add_pooling_nd(x, trt.PoolingType.AVERAGE, (3, 3)), padding_nd=(1, 1)),
        np.nanmean(windows(3, 1, 1, 1, np.nan), (4, 5)),
    ),
    "relu": (lambda n, x: n.add_activation(x, Activation.RELU), X.clip(0)),
    "leaky-relu": (
        lambda n, x: edit(n.add_activation(x, Activation.LEAKY_RELU), alpha=0.1),
        np.maximum(X, X / 10),
    ),
    "clip": (
        lambda n, x: edit(n.add_activation(x, Activation.CLIP), alpha=0, beta=1),
        X.clip(0, 1),
    ),
    "scaled-tanh": (
        lambda n, x: edit(n.add_activation(x, Activation.SCALED_TANH), alpha=2, beta=3),
        2 * np.tanh(3 * X),
    ),
    "prelu": (
        lambda n, x: n.add_parametric_relu(x, constant(n, by_channel(CHANNELS))),
        np.where(X > 0, X, X * by_channel(CHANNELS)),
    ),
    "product": (lambda n, x: n.add_elementwise(x, x, Operation.PROD), X * X),
    "floor-division": (
        lambda n, x: n.add_elementwise(
            integers(n, x), constant(n, np.int32([[[[2]]]])), Operation.FLOOR_DIV
        ),
        X.astype(np.int32) // 2,
    ),
    "unary": (lambda n, x: n.add_unary(x, trt.UnaryOperation.RECIP), 1 / X),
    "select": (
        lambda n, x: n.add_select(constant(n, X > 1), x, constant(n, -X)),
        np.where(X > 1, X, -X),
    ),
    "matrices": (
        lambda n, x: n.add_matrix_multiply(x, Matrix.NONE, x, Matrix.TRANSPOSE),
        X @ X.swapaxes(2, 3),
    ),
    "vector": (
        lambda n, x: n.add_matrix_multiply(
            x, Matrix.NONE, constant(n, random(1, 1, 6)), Matrix.VECTOR
        ),
        X @ random(1, 1, 6)[0, 0],
    ),
    "einsum": (lambda n, x: n.add_einsum([x, x], "nchw,nchw->nc"), (X * X).sum((2, 3))),
    "scale": (
        lambda n, x: n.add_scale(x, trt.ScaleMode.CHANNEL, CHANNELS, 2 * CHANNELS),
        (2 * X + 1) * by_channel(CHANNELS),
    ),
    "softmax": (lambda n, x: n.add_softmax(x), np.exp(X) / np.exp(X).sum(1, keepdims=True)),
    "layer-norm": (
        lambda n, x: n.add_normalization(
            x, constant(n, X[:1, :1, :1]), constant(n, X[1:, :1, :1]), 1 << 3
        ),
        normalized(X, 3) * X[0, 0, 0] + X[1, 0, 0],
    ),
    "group-norm": (
        lambda n, x: edit(
            n.add_normalization(x, *[constant(n, by_channel(CHANNELS[:2]))] * 2, 0b1100),
            num_groups=2,
        ),
        (normalized(X.reshape(2, 2, -1), 2).reshape(X.shape) + 1)
        * by_channel(CHANNELS[:2].repeat(2)),
    ),
    "lrn": (lambda n, x: n.add_lrn(x, 1, 0.5, 0.75, 2), X / (2 + X * X / 2) ** 0.75),
    "reduce": (
        lambda n, x: n.add_reduce(x, trt.ReduceOperation.AVG, 0b1010, False),
        X.mean((1, 3)),
    ),
    "top-k": (
        lambda n, x: n.add_topk(x, trt.TopKOperation.MIN, 2, 1 << 3),
        X.argsort(3)[..., :2].astype(np.int32),
    ),
    "quantize": (round_trip, np.round(X * 4) / 4),
    "identity": (lambda n, x: n.add_identity(x), X),
    "shape": (lambda n, x: n.add_shape(x), np.int64(X.shape)),
    "shuffle": (
        lambda n, x: edit(
            n.add_shuffle(x),
            first_transpose=(0, 2, 3, 1),
            reshape_dims=(0, -1),
            second_transpose=(1, 0),
        ),
        X.transpose(0, 2, 3, 1).reshape(2, -1).T,
    ),
    "shuffle-by-tensor": (
        lambda n, x: feed(n.add_shuffle(x), 1, constant(n, np.int32([8, 30]))),
        X.reshape(8, 30),
    ),
    "unsqueeze": (lambda n, x: n.add_unsqueeze(x, constant(n, np.int32([1]))), X[:, None]),
    "concatenation": (lambda n, x: n.add_concatenation([x, x]), np.concatenate([X, X], 1)),
    "slice": (
        lambda n, x: n.add_slice(x, (1, 0, 4, 1), (1, 2, 5, 3), (1, 2, -1, 2)),
        X[1:, ::2, ::-1, 1::2],
    ),
    "padding": (
        lambda n, x: n.add_padding_nd(x, (1, 0), (0, 2)),
        np.pad(X, [(0, 0), (0, 0), (1, 0), (0, 2)]),
    ),
    "gather": (lambda n, x: n.add_gather(x, constant(n, np.int32([3, 0])), 1), X[:, [3, 0]]),
    "blended-pool": (
        lambda n, x: edit(
            n.add_pooling_nd(x, trt.PoolingType.MAX_AVERAGE_BLEND, (2, 2)), blend_factor=0.25
        ),
        0.75 * windows(2, 1).max((4, 5)) + 0.25 * windows(2, 1).mean((4, 5)),
    ),
    "convolution-that-crops": (
        lambda n, x: edit(n.add_convolution_nd(x, 3, (3, 3), KERNEL), pre_padding=(-1, -1)),
        np.einsum("nchwij,kcij->nkhw", windows(3, 1), KERNEL)[..., 1:, 1:],
    ),
    "linspace": (
        lambda n, x: feed(
            feed(n.add_fill((3, 4), trt.FillOperation.LINSPACE), 1, constant(n, np.int32(1))),
            2,
            constant(n, np.int32([100, 10])),
        ),
        np.int32(1 + 100 * np.arange(3)[:, None] + 10 * np.arange(4)),
    ),
    "large-integers": (
        lambda n, x: edit(n.add_fill((2,), trt.FillOperation.LINSPACE, trt.int64), alpha=2**40 + 1),
        np.int64([2**40 + 1, 2**40 + 2]),
    ),
    "one-hot": (
        lambda n, x: n.add_one_hot(
            *(constant(n, v) for v in (np.int32([2, 0]), np.float32([5, 7]), np.int32(3))), 0
        ),
        np.float32([[5, 7], [5, 5], [7, 5]]),
    ),
    "scatter-rows": (
        lambda n, x: n.add_scatter(
            x, constant(n, np.int32([[1]])), constant(n, X[:1]), trt.ScatterMode.ND
        ),
        X[[0, 0]],
    ),
    "scatter-elements": (
        lambda n, x: edit(
            n.add_scatter(
                x,
                constant(n, np.full((2, 4, 5, 1), 5, np.int32)),
                constant(n, X[..., :1]),
                trt.ScatterMode.ELEMENT,
            ),
            axis=3,
        ),
        X[..., [0, 1, 2, 3, 4, 0]],
    ),
    "gather-by-batch": (
        lambda n, x: edit(
            n.add_gather(x, constant(n, np.int32([[4, 0], [1, 9]])), 2), num_elementwise_dims=1
        ),
        np.stack([X[0][:, [4, 0]], X[1][:, [1, 0]] * np.float32([[1], [0]])]),
    ),
    "grid-sample": (
        lambda n, x: edit(
            n.add_grid_sample(x, constant(n, np.float32([[[[-0.8, -1], [9, 1]]]] * 2))),
            align_corners=True,
            sample_mode=trt.SampleMode.CLAMP,
        ),
        np.stack([X[:, :, 0, :2].mean(2), X[:, :, -1, -1]], 2)[:, :, None],
    ),
    "cumulative": (
        lambda n, x: n.add_cumulative(
            x, constant(n, np.int32(3)), trt.CumulativeOperation.SUM, True, True
        ),
        X[..., ::-1].cumsum(3)[..., ::-1] - X,
    ),
    "reverse-sequence": (
        lambda n, x: edit(
            n.add_reverse_sequence(x, constant(n, np.int32([5, 2]))), batch_axis=0, sequence_axis=2
        ),
        np.stack([X[0, :, ::-1], X[1][:, [1, 0, 2, 3, 4]]]),
    ),
    "ragged-softmax": (
        lambda n, x: n.add_ragged_softmax(x, constant(n, np.full((2, 4, 5, 1), 2, np.int32))),
        np.exp(X) / np.exp(X[..., :2]).sum(3, keepdims=True) * (np.arange(6) < 2),
    ),
    "resize-by-a-fraction": (
        lambda n, x: edit(n.add_resize(x), scales=[1, 1, 0.7, 1]),
        X[:, :, np.arange(3) * 5 // 3],
    ),
    "resize-by-scales": (lambda n, x: edit(n.add_resize(x), scales=[1, 1, 2, 1]), X.repeat(2, 2)),
    "resize-to-shape": (lambda n, x: edit(n.add_resize(x), shape=(2, 4, 5, 18)), X.repeat(3, 3)),
}


@pytest.mark.parametrize("case", CASES)
def test_layer(case):
    add, expected = CASES[case]
    builder, network, config = start(api=trt)
    layer = add(network, network.add_input("x", trt.float32, X.shape))
    output = layer.get_output(layer.num_outputs - 1)
    assert output.shape == expected.shape
    network.mark_output(output)
    (actual,) = infer(finish(builder, network, config).create_execution_context(), X)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)


def test_a_layer_can_change_after_its_shape_was_asked_for():
    builder, network, config = start()
    shuffle = network.add_shuffle(network.add_input("x", trt.float32, X.shape))
    y = network.add_unary(shuffle.get_output(0), trt.UnaryOperation.NEG).get_output(0)
    network.mark_output(y)
    assert y.shape == X.shape
    edit(shuffle, reshape_dims=(8, 30), second_transpose=(1, 0))
    y.name = "y"
    assert y.shape == (30, 8)
    shuffle.second_transpose = None
    engine = finish(builder, network, config)
    assert list(engine) == ["x", "y"]
    np.testing.assert_array_equal(infer(engine.create_execution_context(), X)[0], -X.reshape(8, 30))


def test_a_setting_that_is_not_honoured_is_refused():
    _, network, _ = start()
    layer = network.add_slice(network.add_input("x", trt.float32, (4,)), (0,), (2,), (1,))
    with pytest.raises(AttributeError, match="blur"):
        layer.blur = 1


def run(define, *inputs):
    builder, network, config = start()
    tensors = [
        network.add_input(f"x{i}", trt.Weights(x).dtype, x.shape) for i, x in enumerate(inputs)
    ]
    network.mark_output(define(network, *tensors).get_output(0))
    return infer(finish(builder, network, config).create_execution_context(), *inputs)[0]


TABLE = np.arange(1, 7, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize(
    ("mode", "axis", "indices", "wanted"),
    [
        ("DEFAULT", 0, [1, 2, -2, -3], [[4, 5, 6], [0, 0, 0], [1, 2, 3], [0, 0, 0]]),
        ("DEFAULT", 1, [3, -1], [[0, 3], [0, 6]]),
        ("DEFAULT", 1, 9, [0, 0]),
        ("ELEMENT", 1, [[3, 2], [-4, -3]], [[0, 3], [0, 4]]),
        ("ND", 0, [[0, 3], [1, 2], [2, 0], [-1, -1]], [0, 6, 0, 6]),
        ("ND", 0, [[2], [1]], [[0, 0, 0], [4, 5, 6]]),
    ],
)
def test_a_gather_out_of_range_gives_zero(mode, axis, indices, wanted):
    def define(n, x, index=None):
        index = index or constant(n, np.int32(indices))
        return edit(n.add_gather_v2(x, index, trt.GatherMode[mode]), axis=axis)

    assert run(define, TABLE, np.array(indices, np.int32)).tolist() == wanted
    assert run(define, TABLE).tolist() == wanted


def test_gathered_and_sliced_sizes_stay_known():
    _, n, _ = start()
    x = n.add_input("x", trt.float32, (-1, 3, 4))
    shape = n.add_shape(x).get_output(0)
    picked = n.add_gather(shape, constant(n, np.int32([0, 2])), 0).get_output(0)
    sliced = n.add_slice(shape, (1,), (1,), (1,)).get_output(0)
    sizes = n.add_concatenation([picked, sliced]).get_output(0)
    assert feed(n.add_shuffle(x), 1, sizes).get_output(0).shape == (-1, 4, 3)


@pytest.mark.parametrize(
    ("mode", "padding"),
    [("WRAP", "wrap"), ("CLAMP", "edge"), ("REFLECT", "reflect"), ("FILL", "constant")],
)
def test_what_lies_outside_a_slice(mode, padding):
    def define(n, x):
        return edit(n.add_slice(x, (-3, 8), (7, 6), (1, -3)), mode=trt.SampleMode[mode])

    wanted = np.pad(TABLE, 9, padding)[6:13, 17:1:-3]
    np.testing.assert_array_equal(run(define, TABLE), wanted)


def test_a_slice_with_axes_and_a_fill_value():
    def define(n, x, start):
        layer = edit(n.add_slice(x, (0,), (3,), (1,)), mode=trt.SampleMode.FILL, axes=(1,))
        return feed(feed(layer, 1, start), 4, constant(n, np.float32(9)))

    assert run(define, TABLE, np.int32([-1])).tolist() == [[9, 1, 2], [9, 4, 5]]


@pytest.mark.parametrize(
    ("operation", "mean", "deviation"), [("RANDOM_UNIFORM", 3.5, 0.866), ("RANDOM_NORMAL", 2, 5)]
)
def test_a_random_fill(operation, mean, deviation):
    noise = run(
        lambda n: edit(n.add_fill((400, 400), trt.FillOperation[operation]), alpha=2, beta=5)
    )
    np.testing.assert_allclose([noise.mean(), noise.std()], [mean, deviation], 0.05)


def test_a_stride_of_zero_repeats():
    result = run(lambda n, x: n.add_slice(x, (1, 0), (3, 2), (0, 2)), TABLE)
    assert result.tolist() == [[4, 6]] * 3


@pytest.mark.parametrize(
    ("first", "count", "step"), [(-2, 1, 1), (2, 2, 1), (5, 1, -1), (0, 2, -1)]
)
def test_a_strict_slice_out_of_bounds_is_refused(first, count, step):
    builder, network, config = start()
    x = network.add_input("x", trt.float32, (3,))
    network.mark_output(network.add_slice(x, (first,), (count,), (step,)).get_output(0))
    assert builder.build_serialized_network(network, config) is None
    assert "Slice" in builder.logger.errors[0]


@pytest.mark.parametrize(
    ("kind", "excludes", "wanted"),
    [
        ("MAX", True, [1, 3, 5]),
        ("AVERAGE", True, [1, 2.5, 4.5]),
        ("AVERAGE", False, [0.5, 2.5, 4.5, 0]),
    ],
)
def test_rounding_up_keeps_a_last_window_in_the_padding(kind, excludes, wanted):
    def define(n, x):
        return edit(
            n.add_pooling_nd(x, trt.PoolingType[kind], (1, 2)),
            stride_nd=(1, 2),
            padding_nd=(0, 1),
            padding_mode=trt.PaddingMode.EXPLICIT_ROUND_UP,
            average_count_excludes_padding=excludes,
        )

    result = run(define, np.arange(1, 6, dtype=np.float32).reshape(1, 1, 1, 5)).ravel()
    assert len(result) == 4
    assert result[: len(wanted)].tolist() == wanted


@pytest.mark.parametrize(
    ("layer", "mode", "kernel", "wanted"),
    [
        ("deconvolution", "SAME_UPPER", [1], [1, 0, 2, 0, 3]),
        ("deconvolution", "SAME_UPPER", [1, 10, 100], [1, 10, 102, 20, 203, 30]),
        ("deconvolution", "SAME_LOWER", [1, 10, 100], [10, 102, 20, 203, 30, 300]),
        ("deconvolution", "EXPLICIT_ROUND_UP", [1, 10], [1, 10, 2, 20, 3, 30]),
        ("convolution", "EXPLICIT_ROUND_UP", [1, 10], [21, 3]),
    ],
)
def test_padding_modes(layer, mode, kernel, wanted):
    def define(n, x):
        added = getattr(n, f"add_{layer}_nd")(x, 1, (1, len(kernel)), np.float32(kernel))
        return edit(added, stride_nd=(1, 2), padding_mode=trt.PaddingMode[mode])

    assert run(define, np.float32([[[[1, 2, 3]]]])).ravel().tolist() == wanted


@pytest.mark.parametrize(("selector", "wanted"), [("FORMULA", 3.5), ("UPPER", 1)])
def test_resizing_to_one_pixel(selector, wanted):
    def define(n, x):
        return edit(
            n.add_resize(x),
            shape=(1, 1),
            resize_mode=trt.InterpolationMode.LINEAR,
            coordinate_transformation=trt.ResizeCoordinateTransformation.HALF_PIXEL,
            selector_for_single_pixel=trt.ResizeSelector[selector],
        )

    assert run(define, TABLE).item() == wanted


def test_an_identity_in_int8_does_not_truncate():
    def define(n, x):
        layer = n.add_identity(x)
        layer.set_output_type(0, trt.int8)
        return layer

    assert run(define, np.float32([0.5])).item() == 0.5


@pytest.mark.parametrize("kernel", [KERNEL[:, :3], KERNEL.ravel()[1:]])
def test_a_wrong_layer_is_named(kernel):
    builder, network, config = start()
    layer = network.add_convolution_nd(
        network.add_input("x", trt.float32, X.shape), 3, (3, 3), kernel
    )
    layer.name = "stem"
    network.mark_output(layer.get_output(0))
    assert builder.build_serialized_network(network, config) is None
    assert '"stem"' in builder.logger.errors[0]


def test_a_stock_plugin():
    builder, network, config = start()
    boxes = network.add_input("boxes", trt.float32, (1, 3, 4))
    scores = network.add_input("scores", trt.float32, (1, 3, 1))
    fields = {
        "max_output_boxes": np.int32([2]),
        "background_class": np.int32([-1]),
        "score_threshold": np.float32([0.1]),
        "iou_threshold": np.float32([0.5]),
    }
    creator = trt.get_plugin_registry().get_plugin_creator("EfficientNMS_TRT", "1")
    plugin = creator.create_plugin(
        "nms", trt.PluginFieldCollection(trt.PluginField(*item) for item in fields.items())
    )
    network.mark_output(network.add_plugin_v2([boxes, scores], plugin).get_output(2))
    inputs = (
        np.float32([[[0, 0, 4, 4], [0, 0, 4, 5], [9, 9, 12, 12]]]),
        np.float32([[[0.75], [0.5], [0.25]]]),
    )
    (kept,) = infer(finish(builder, network, config).create_execution_context(), *inputs)
    assert kept.tolist() == [[0.75, 0.25]]


def test_a_stock_plugin_with_weights_among_its_fields():
    builder, network, config = start()
    x = np.float32([[[[1, 3]], [[5, 9]]]])
    fields = {"epsilon": np.float32(0), "scales": np.float32([[2, 3]]), "bias": np.float32([0, 1])}
    creator = trt.get_plugin_registry().get_creator("InstanceNormalization_TRT", "3")
    plugin = creator.create_plugin(
        "norm", trt.PluginFieldCollection(trt.PluginField(*item) for item in fields.items())
    )
    layer = network.add_plugin_v2([network.add_input("x", trt.float32, x.shape)], plugin)
    network.mark_output(layer.get_output(0))
    (y,) = infer(finish(builder, network, config).create_execution_context(), x)
    np.testing.assert_allclose(y.ravel(), [-2, 2, -2, 4], 1e-5)
