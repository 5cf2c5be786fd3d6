"""Stock plugins for images, transformers and point clouds, against their definitions."""

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

import tensorkiln as kiln
from graphs import Graph, random
from nodes import assert_close, in_onnxruntime, run, sample, uniform

X = random(2, 4, 6, 8)
SCALE, BIAS = random(4), random(4, seed=1)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def normalised(x, epsilon=1e-12):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)


@pytest.mark.parametrize(
    ("operator", "settings"),
    [
        ("ModulatedDeformConv2d", {"group": 2, "deformable_group": 2, "padding": [1, 0]}),
        ("mmcv.MMCVModulatedDeformConv2d", {"groups": 2, "deform_groups": 2, "padding": [1, 0]}),
        ("mmdeploy.MMCVDeformConv2d", {"groups": 2, "deform_groups": 2, "padding": [1, 1, 0, 0]}),
    ],
)
def test_deformable_convolution(device, operator, settings):
    w, offsets = random(4, 2, 3, 2), random(2, 24, 3, 6)
    mask, bias = (random(2, 12, 3, 6), BIAS) if "Modulated" in operator else (None, None)
    standard = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 0]}
    expected = in_onnxruntime(
        "DeformConv", X, w, offsets, bias, mask, group=2, offset_group=2, **standard
    )
    inputs = [x for x in (X, offsets, mask, w, bias) if x is not None]
    assert_close(
        run(device, operator, *inputs, stride=[2, 1], dilation=[1, 2], **settings), expected
    )


@pytest.mark.parametrize(("mode", "padding", "corners"), [(0, 0, 0), (1, 1, 1), (2, 2, 0)])
def test_grid_sampler(device, mode, padding, corners):
    grid = uniform(-1.3, 1.3, 2, 3, 5, 2)
    names = {
        "mode": ["bilinear", "nearest", "bicubic"][mode],
        "padding_mode": ["zeros", "border", "reflection"][padding],
    }
    y = run(
        device,
        "mmcv.grid_sampler",
        X,
        grid,
        interpolation_mode=mode,
        padding_mode=padding,
        align_corners=corners,
    )
    assert_close(y, in_onnxruntime("GridSample", X, grid, align_corners=corners, **names))


def test_norms(device):
    expected = in_onnxruntime("InstanceNormalization", X, SCALE, BIAS, epsilon=0.1)
    assert_close(
        run(device, "mmdeploy.TRTInstanceNormalization", X, SCALE, BIAS, epsilon=0.1), expected
    )
    fields = {"scales": SCALE.tolist(), "bias": numpy_helper.from_array(BIAS), "epsilon": 0.1}
    y = run(device, "InstanceNormalization_TRT", X, relu=1, alpha=0.2, **fields)
    assert_close(y, np.maximum(expected, 0.2 * expected))
    expected = (
        normalised(X.reshape(2, 2, -1), 0.1).reshape(X.shape) * SCALE[:, None, None]
        + BIAS[:, None, None]
    )
    assert_close(
        run(device, "GroupNormalizationPlugin", X, SCALE, BIAS, eps=0.1, num_groups=2), expected
    )


def test_resizes(device):
    assert_close(run(device, "ResizeNearest_TRT", X, scale=2.0), X.repeat(2, 2).repeat(2, 3))
    for corners, rule in enumerate(["half_pixel", "align_corners"]):
        expected = in_onnxruntime(
            "Resize",
            X,
            None,
            np.float32([1, 1, 2, 3]),
            mode="cubic",
            coordinate_transformation_mode=rule,
        )
        y = run(
            device,
            "mmdeploy.TRTBicubicInterpolate",
            X,
            scale_factor=[2.0, 3.0],
            align_corners=corners,
        )
        assert_close(y, expected)


def test_movements(device):
    assert_close(
        run(device, "FlattenConcat_TRT", X, X[:, :1]), np.hstack([X, X[:, :1]]).reshape(2, -1, 1, 1)
    )
    y = run(device, "Reorg_TRT", np.arange(144, dtype=np.float32).reshape(1, 4, 6, 6), stride=2)
    assert y.shape == (1, 16, 3, 3)
    assert y[0, 0].tolist() == [[0, 2, 4], [6, 8, 10], [24, 26, 28]]
    assert y[0, :, 0, 0].tolist()[::4] == [0, 1, 12, 13]
    assert_close(run(device, "mmdeploy.Mark", X, func="detector", type="input"), X)
    y = run(device, "mmcv.ScatterND", X, np.int64([[1]]), X[:1])
    assert_close(y, X[[0, 0]])


def test_grid_priors(device):
    base, rows, columns = random(3, 4), np.zeros(2, np.float32), np.zeros(5, np.float32)
    y = run(
        device,
        "mmdeploy.GridPriorsTRT",
        base,
        rows,
        columns,
        open_axes=[1, 2],
        stride_h=8,
        stride_w=4,
    )
    assert_close(y, np.vstack([base + [4 * j, 8 * i] * 2 for i, j in np.ndindex(2, 5)]))


@pytest.mark.parametrize(
    ("mode", "axis", "backwards"), [(0, 2, 1), (1, 2, 0), (2, 3, 1), (3, 3, 0)]
)
def test_corner_pool(device, mode, axis, backwards):
    flipped = (axis,) * backwards
    expected = np.flip(np.maximum.accumulate(np.flip(X, flipped), axis), flipped)
    assert_close(run(device, "mmcv.MMCVCornerPool", X, mode=mode), expected)


def test_carafe(device):
    masks, expected = random(2, 18, 12, 16), np.zeros((2, 4, 12, 16))
    padded = np.pad(X, [(0, 0), (0, 0), (1, 1), (1, 1)])
    for n, c, i, j in np.ndindex(expected.shape):
        window = padded[n, c, i // 2 : i // 2 + 3, j // 2 : j // 2 + 3]
        expected[n, c, i, j] = window.ravel() @ masks[n, :, i, j].reshape(2, 9)[c // 2]
    assert_close(
        run(device, "mmcv.MMCVCARAFE", X, masks, kernel_size=3, group_size=2, scale_factor=2.0),
        expected,
    )


@pytest.mark.parametrize(
    "operator", ["MultiscaleDeformableAttnPlugin_TRT", "mmdeploy.MMCVMultiScaleDeformableAttention"]
)
def test_deformable_attention(device, operator):
    sizes, starts = np.int64([[4, 6], [2, 3]]), np.int64([0, 24])
    values, places, weights = (
        random(2, 30, 3, 8),
        uniform(-0.2, 1.2, 2, 5, 3, 2, 4, 2),
        random(2, 5, 3, 2, 4),
    )
    expected = np.zeros((2, 5, 3, 8))
    for index in np.ndindex(weights.shape):
        n, query, head, level, _ = index
        image = values[n, starts[level] :, head][: sizes[level].prod()].T.reshape(8, *sizes[level])
        at = places[index][::-1] * sizes[level] - 0.5
        expected[n, query, head] += weights[index] * sample(image, *at, "zeros")
    assert_close(
        run(device, operator, values, sizes, starts, places, weights, open_axes=[0, 3, 4]), expected
    )
    with pytest.raises(kiln.Error, match="Deformable"):
        run(device, operator, values, sizes + 1, starts, places, weights)


def test_disentangled_attention(device):
    plain, by_query, by_key = random(2, 20, 20), random(2, 20, 16), random(2, 20, 16, seed=1)
    i, j = np.indices((20, 20))
    far = np.ceil(np.log(np.maximum(abs(i - j), 4) / 4) / np.log(15 / 4) * 3 - 1e-6) + 4
    bucket = (np.where(abs(i - j) <= 4, i - j, np.sign(i - j) * far).astype(int) + 8).clip(0, 15)
    y = run(device, "DisentangledAttention_TRT", plain, by_query, by_key, span=8, factor=0.3)
    assert_close(y, 0.3 * (plain + by_query[:, i, bucket] + by_key[:, j, bucket]))


def test_scaled_dot_product_attention(device):
    q, k, v, mask = random(4, 5, 8), random(4, 7, 8), random(4, 7, 8, seed=1), random(5, 7)
    y, weights = run(device, "mmdeploy.ScaledDotProductAttentionTRT", q, k, v, mask, outputs=2)
    assert_close(weights, softmax(q @ k.swapaxes(1, 2) / 8**0.5 + mask))
    assert_close(y, weights @ v)


def test_a_bert_layer_of_plugins(device):
    g = Graph()
    tables = {"word": random(11, 8), "token_type": random(2, 8), "position": random(9, 8)}
    gamma, beta, bias, w = random(8), random(8, seed=1), random(8, seed=2), random(8, 24) / 3
    fields = {f"bert_embeddings_{k}_embeddings": v.ravel().tolist() for k, v in tables.items()}
    norm = {"gamma": gamma.tolist(), "beta": beta.tolist()}
    fields |= {f"bert_embeddings_layernorm_{k}": v for k, v in norm.items()}
    ids = np.random.default_rng(0).integers(0, 11, (5, 2), np.int32)
    inputs = {"ids": ids, "segments": ids % 2, "mask": np.int32(np.arange(5)[:, None] < [5, 3])}
    names = [g.input(name, ["s", "b"], np.int32) for name in inputs]
    x, counts = g.CustomEmbLayerNormPluginDynamic(*names, outputs=2, **fields)
    y = g.CustomFCPluginDynamic(x, out_dims=24, W=w.ravel().tolist())
    y = g.CustomQKVToContextPluginDynamic(y, counts, hidden_size=8, num_heads=2, has_mask=1)
    y = g.CustomGeluPluginDynamic(
        g.CustomSkipLayerNormPluginDynamic(y, x, bias=bias.tolist(), **norm)
    )
    actual = kiln.build(g.model(y=y), device=device, optimization_level=0).run(inputs)["y"]

    x = (
        normalised(
            tables["word"][ids] + tables["token_type"][ids % 2] + tables["position"][:5, None]
        )
        * gamma
        + beta
    )
    q, k, v = (x @ w).reshape(5, 2, 2, 3, 4).transpose(3, 1, 2, 0, 4)
    weights = softmax(q @ k.swapaxes(2, 3) / 2 - 1e4 * (1 - inputs["mask"].T[:, None, None]))
    y = normalised((weights @ v).transpose(2, 0, 1, 3).reshape(5, 2, 8) + x + bias) * gamma + beta
    y *= (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3))) / 2
    assert_close(actual, y[..., None, None])


@pytest.mark.parametrize(
    ("kind", "shape", "settings"),
    [
        ("FP8", (), {}),
        ("FP8", (6,), {}),
        ("FP8", (8,), {"axis": 1}),
        ("INT4", (6,), {}),
        ("INT4", (6, 2), {}),
        ("INT4", (3, 8), {}),
    ],
    ids=str,
)
def test_quantize_and_dequantize(device, kind, shape, settings):
    g = Graph()
    x, scale = (
        3 * random(6, 8),
        np.asarray(uniform(0.3, 0.6, *shape) / (64 if kind == "FP8" else 1)),
    )
    q = g.node(f"TRT_{kind}QuantizeLinear", g.input("x", x.shape), scale, domain="trt", **settings)
    y = g.node(f"TRT_{kind}DequantizeLinear", q, scale, domain="trt", **settings)
    if len(shape) == 2:
        scale = scale.repeat(6 // shape[0], 0).repeat(8 // shape[1], 1)
    elif shape == (6,):
        scale = scale[:, None]
    fp8 = (x / scale).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    levels = fp8 if kind == "FP8" else (x / scale).round().clip(-8, 7)
    assert_close(kiln.build(g.model(y=y), device=device).run({"x": x})["y"], levels * scale, 1e-6)


RANGE = [0.0, -2.0, -1.0, 4.0, 1.0, 1.0]


@pytest.mark.parametrize("most", [5, 14])
def test_pillars_are_generated_and_scattered(device, most):
    points, counts = (
        uniform(-0.1, 1.1, 2, 40, 4) * np.float32([4, 3, 2, 1]) - np.float32([0, 2, 1, 0]),
        np.int32([40, 9]),
    )
    settings = {"point_cloud_range": RANGE, "voxel_size": [1.0, 1.0, 2.0], "voxel_feature_num": 10}
    settings |= {"max_voxels": most, "max_num_points_per_voxel": 3}
    voxels, cells, found = run(
        device, "VoxelGeneratorPlugin", points, counts, outputs=3, **settings
    )
    dense = run(device, "PillarScatterPlugin", voxels[:, :, 0], cells, found, dense_shape=[3, 4])
    expected, expected_dense = np.zeros((2, most, 3, 10)), np.zeros((2, 10, 3, 4))
    for n in range(2):
        pillars = {}
        for point in points[n, : counts[n]]:
            if (point[:3] >= RANGE[:3]).all() and (point[:3] < RANGE[3:]).all():
                pillars.setdefault((int(point[1] + 2), int(point[0])), []).append(point)
        assert found[n] == min(len(pillars), most)
        for i, (y, x) in enumerate(sorted(pillars)[:most]):
            p = np.array(pillars[y, x][:3])
            expected[n, i, : len(p)] = np.hstack(
                [p, p[:, :3] - p[:, :3].mean(0), p[:, :3] - [x + 0.5, y - 1.5, 0]]
            )
            expected_dense[n, :, y, x] = expected[n, i, 0]
            assert cells[n, i].tolist() == [0, 0, y, x]
    assert_close(voxels, expected)
    assert_close(dense, expected_dense)


def test_boxes_in_three_dimensions_are_decoded(device):
    logits, codes, directions = (
        random(2, 3, 5, 4, 2),
        random(2, 3, 5, 4, 7),
        random(2, 3, 5, 4, 2, seed=1),
    )
    anchors, bottoms = uniform(0.5, 2, 4, 4), [-1.0, -0.5]
    settings = {
        "point_cloud_range": RANGE,
        "anchors": anchors.ravel().tolist(),
        "anchor_bottom_height": bottoms,
    }
    settings |= {"dir_offset": 0.7, "dir_limit_offset": 0.1, "num_dir_bins": 2, "score_thresh": 0.7}
    inputs = [x.reshape(2, 3, 5, -1) for x in (logits, codes, directions)]
    boxes, counts = run(device, "DecodeBbox3DPlugin", *inputs, outputs=2, **settings)
    expected = [[], []]
    for index in np.ndindex(2, 3, 5, 4):
        (n, row, column, a), code, score = (
            index,
            codes[index],
            1 / (1 + np.exp(-logits[index].max())),
        )
        centre = code[:2] * np.hypot(*anchors[a, :2]) + [column, 1.5 * row - 2]
        z, angle = (code[2] + 0.5) * anchors[a, 2] + bottoms[a // 2], code[6] + anchors[a, 3]
        angle += np.pi * (directions[index].argmax() - np.floor((angle - 0.7) / np.pi + 0.1))
        if score >= 0.7:
            expected[n].append(
                [
                    *centre,
                    z,
                    *np.exp(code[3:6]) * anchors[a, :3],
                    angle,
                    logits[index].argmax(),
                    score,
                ]
            )
    for n in range(2):
        assert_close(boxes[n, : counts[n]], expected[n])


@pytest.mark.parametrize(
    ("operator", "settings", "message"),
    [
        ("InstanceNormalization_TRT", {}, 'needs the attribute "scales"'),
        ("TRTBicubicInterpolate", {"scale_factor": [2.0]}, "has 1 values, but needs 2"),
        ("grid_sampler", {"padding_mode": 3}, "must be 0, 1 or 2"),
        ("CustomSkipLayerNormPluginDynamic", {}, "packed sequences"),
        ("other.NonMaxSuppression", {}, "unsupported node"),
    ],
)
def test_a_wrong_node_is_named(operator, settings, message):
    with pytest.raises(kiln.Error, match=message):
        run("cpu", operator, X, **settings)


def test_masked_convolution(device):
    w, mask = random(4, 4, 3, 3), random(2, 6, 8)
    y = run(device, "mmcv.MMCVMaskedConv2d", X, mask, w, BIAS, padding=[1, 1], stride=[1, 1])
    assert_close(y, in_onnxruntime("Conv", X, w, BIAS, pads=[1] * 4) * (mask[:, None] > 0))


@pytest.mark.parametrize("distributes", [0, 1])
def test_psa_mask(device, distributes):
    x, expected = random(2, 15, 4, 5), np.zeros((2, 4, 5, 4, 5))
    for i, j, row, column in np.ndindex(3, 5, 4, 5):
        if 0 <= row + i - 1 < 4 and 0 <= column + j - 2 < 5:
            expected[:, row + i - 1, column + j - 2, row, column] = x[:, 5 * i + j, row, column]
    expected = expected.transpose(0, 3, 4, 1, 2) if distributes else expected
    y = run(device, "mmcv.MMCVPSAMask", x, psa_type=distributes, mask_size=[3, 5])
    assert_close(y, expected.reshape(2, 20, 4, 5))
