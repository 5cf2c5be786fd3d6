"""The stock plugins that pool regions, against loops over their definitions."""

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import random
from nodes import assert_close, in_onnxruntime, run, sample, uniform

IMAGES = random(2, 3, 9, 12)
STRIDES = [4.0, 8.0, 16.0, 32.0, 64.0]
PYRAMID = [random(2, 3, 384 // int(s), 512 // int(s)) for s in STRIDES]
NUMBERS = np.float32([[0], [1], [1], [0], [1], [0]])
BINS = {"output_height": 2, "output_width": 3}
# One for each level, and two that hang over the edge.
LARGE = np.float32(
    [
        [10, 20, 60, 90],
        [100, 50, 250, 190],
        [30, 40, 330, 300],
        [1, 2, 510, 382],
        [-20, -9, 80, 70],
        [300, 200, 560, 400],
    ]
)


def pooled(image, start, extent, bins, ratio, offset=0.5, place=lambda *at: at, **how):
    counts = [ratio or max(int(np.ceil(e / n)), 1) for e, n in zip(extent, bins, strict=True)]
    values = np.zeros((len(image), *bins, *counts))
    for index in np.ndindex(values.shape[1:]):
        at = start + (index[:2] + (np.array(index[2:]) + offset) / counts) * extent / bins
        values[(..., *index)] = sample(image, *place(*at), how.get("border", "once"))
    return how.get("combine", np.mean)(values, (3, 4))


def upright(image, box, scale, aligned, ratio, **how):
    start, extent = box[1::-1] * scale - aligned / 2, (box[2:] - box[:2])[::-1] * scale
    return pooled(image, start, np.maximum(extent, 1 - aligned), (2, 3), ratio, **how)


def rotated(image, box, scale, angle, ratio):
    (x, y), extent = box[:2] * scale - 0.5, box[3:1:-1] * scale
    cos, sin = np.cos(angle), np.sin(angle)

    def place(v, u):
        return y + v * cos - u * sin, x + v * sin + u * cos

    return pooled(image, -extent / 2, extent, (2, 3), ratio, place=place)


@pytest.mark.parametrize(("aligned", "ratio", "mode"), [(1, 0, 1), (0, 2, 1), (1, 2, 0)])
def test_roi_align_is_the_standard_one(device, aligned, ratio, mode):
    inputs = IMAGES, LARGE / 20, NUMBERS.ravel().astype(np.int64)
    shared = {"spatial_scale": 0.5, "sampling_ratio": ratio, **BINS}
    expected = in_onnxruntime(
        "RoiAlign",
        *inputs,
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        mode="avg" if mode else "max",
        **shared,
    )
    settings = {"coordinate_transformation_mode": aligned, "mode": mode, **shared}
    assert_close(run(device, "ROIAlign_TRT", *inputs, **settings), expected)
    if mode:
        regions = np.hstack([NUMBERS, LARGE / 20])
        y = run(device, "mmcv.MMCVRoiAlign", IMAGES, regions, aligned=aligned, mode="avg", **shared)
        assert_close(y, expected)


@pytest.mark.parametrize(("ratio", "mode", "growth"), [(0, 1, -1.0), (2, 0, 1.5), (0, 0, -1.0)])
def test_multi_level_roi_align(device, ratio, mode, growth):
    settings = {"sampling_ratio": ratio, "pool_mode": mode, "roi_scale_factor": growth, **BINS}
    settings |= {"featmap_strides": STRIDES[:4], "finest_scale": 50, "aligned": 1}
    inputs = np.hstack([NUMBERS, LARGE]), *PYRAMID[:4]
    y = run(device, "mmdeploy.MMCVMultiLevelRoiAlign", *inputs, open_axes=[0], **settings)
    for actual, (image,), box in zip(y, NUMBERS.astype(int), LARGE, strict=True):
        size, centre = box[2:] - box[:2], (box[2:] + box[:2]) / 2
        level = int(np.clip(np.log2(np.sqrt(size.prod()) / 50 + 1e-6), 0, 3))
        reach = ((size + 1) * growth - 1 if growth > 0 else size) / 2
        grown, combine = np.r_[centre - reach, centre + reach], np.mean if mode else np.max
        expected = upright(
            PYRAMID[level][image], grown, 1 / STRIDES[level], 1, ratio, combine=combine
        )
        assert_close(actual, expected)


@pytest.mark.parametrize(("clockwise", "ratio"), [(0, 2), (1, 0)])
def test_rotated_roi_align(device, clockwise, ratio):
    boxes = np.hstack([(LARGE[:, :2] + LARGE[:, 2:]) / 2, LARGE[:, 2:] - LARGE[:, :2]])
    regions = np.hstack([NUMBERS, boxes, uniform(-3, 3, 6, 1)])
    settings = {"sampling_ratio": ratio, "clockwise": clockwise, "aligned": 1, **BINS}
    one = run(
        device,
        "mmdeploy.MMCVRoIAlignRotated",
        PYRAMID[3],
        regions,
        spatial_scale=1 / 32,
        **settings,
    )
    settings |= {"featmap_strides": STRIDES[:3], "finest_scale": 56, "roi_scale_factor": -1.0}
    many = run(device, "mmdeploy.MMCVMultiLevelRotatedRoiAlign", regions, *PYRAMID[:3], **settings)
    for i, (image, box) in enumerate(zip(NUMBERS.ravel().astype(int), boxes, strict=True)):
        angle = regions[i, 5] * (-1 if clockwise else 1)
        level = int(np.clip(np.log2(np.sqrt(box[2] * box[3]) / 56), 0, 2))
        assert_close(one[i], rotated(PYRAMID[3][image], box, 1 / 32, angle, ratio))
        assert_close(many[i], rotated(PYRAMID[level][image], box, 1 / STRIDES[level], angle, ratio))


def test_deformable_roi_pool(device):
    offsets, settings = random(6, 2, 2, 3), {"pooled_height": 2, "pooled_width": 3, "gamma": 0.2}
    inputs = IMAGES, np.hstack([NUMBERS, LARGE]), offsets
    y = run(
        device,
        "mmcv.MMCVDeformRoIPool",
        *inputs,
        spatial_scale=0.02,
        sampling_ratio=2.0,
        **settings,
    )
    for n, i, j in np.ndindex(6, 2, 3):
        move = np.tile(0.2 * (LARGE[n, 2:] - LARGE[n, :2]) * offsets[n, :, i, j], 2)
        expected = upright(IMAGES[int(NUMBERS[n, 0])], LARGE[n] + move, 0.02, 1, 2)
        assert_close(y[n, :, i, j], expected[:, i, j])


@pytest.mark.parametrize("points", [1, 5])
def test_rotated_feature_align(device, points):
    boxes = uniform(0, 20, 2, 9, 12, 5)
    y = run(device, "mmcv.MMCVRotatedFeatureAlign", IMAGES, boxes, spatial_scale=0.5, points=points)
    expected = IMAGES.copy()
    for n, i, j in np.ndindex(2, 9, 12):
        (row, column, w, h), turn = boxes[n, i, j, :4] / 2, np.exp(1j * boxes[n, i, j, 4])
        for corner in [0, w + 1j * h, -w + 1j * h, -w - 1j * h, w - 1j * h][:points]:
            at = column + 1j * row + corner / 2 * turn
            expected[n, :, i, j] += sample(IMAGES[n], at.imag, at.real)
    assert_close(y, expected)


@pytest.mark.parametrize(("rule", "ratio", "swap"), [(2, 0, 0), (1, 2, 1), (0, 1, 0), (-1, 1, 1)])
def test_pyramid_roi_align(device, rule, ratio, swap):
    boxes, size = LARGE.reshape(2, 3, 4), np.array([384, 512])
    given = boxes[..., [1, 0, 3, 2]] / np.tile(size, 2).astype(np.float32) if swap else boxes
    settings = {"pooled_size": 3, "image_size": size.tolist(), "fpn_scale": 200}
    settings |= {"roi_coords_transform": rule, "sampling_ratio": ratio}
    settings |= {"roi_coords_swap": swap, "roi_coords_absolute": 1 - swap}
    y = run(device, "PyramidROIAlign_TRT", given, *PYRAMID[:4], **settings)
    for n, i in np.ndindex(2, 3):
        low, high = boxes[n, i].reshape(2, 2)[:, ::-1].clip(0, size)
        image = PYRAMID[sum(np.sqrt((high - low).prod()) > [100, 200, 400])][n]
        scale = (np.array(image.shape[1:]) - (rule == -1)) / size
        start, extent = (
            low * scale - (rule == 2) / 2,
            (high - low) * scale * (1.5 if rule < 0 else 1),
        )
        assert_close(
            y[n, i], pooled(image, start, extent, (3, 3), ratio, (rule > 0) / 2, border="repeats")
        )


def test_multilevel_crop_and_resize(device):
    boxes = LARGE.reshape(2, 3, 4)[..., [1, 0, 3, 2]]
    y = run(
        device,
        "MultilevelCropAndResize_TRT",
        boxes,
        *PYRAMID,
        pooled_size=2,
        image_size=[3, 384, 512],
    )
    for n, i in [(0, 0), (0, 1), (0, 2), (1, 0)]:
        low, extent = boxes[n, i, :2], boxes[n, i, 2:] - boxes[n, i, :2]
        level = sum(np.sqrt(extent.prod()) > [112, 224, 448, 896])
        stride = STRIDES[level]
        assert_close(
            y[n, i],
            pooled(PYRAMID[level][n], low / stride, extent / stride, (2, 2), 1, border="repeats"),
        )
    assert not y[1, 1:].any()


@pytest.mark.parametrize("size", [(3, 4), (1, 2)])
def test_crop_and_resize(device, size):
    boxes, images = LARGE / 530, np.int32([0, 0, 0, 1, 1, 1])
    inputs = IMAGES, boxes, images, np.int32(size)
    expected = in_onnxruntime("com.microsoft.CropAndResize", *inputs)
    y = run(
        device,
        "CropAndResizeDynamic",
        IMAGES,
        boxes.reshape(2, 3, 4, 1),
        crop_height=size[0],
        crop_width=size[1],
    )
    assert_close(y, expected.reshape(2, 3, 3, *size))
    for settings in ({}, {"mode": "nearest", "extrapolation_value": 7.0}):
        expected = in_onnxruntime("com.microsoft.CropAndResize", *inputs, **settings)
        assert_close(run(device, "com.microsoft.CropAndResize", *inputs, **settings), expected)


def test_no_regions_and_a_wrong_image(device):
    assert run(
        device, "MMCVRoiAlign", IMAGES, np.zeros((0, 5), np.float32), open_axes=[1], **BINS
    ).shape == (0, 3, 2, 3)
    with pytest.raises(kiln.Error, match="MMCVRoiAlign0"):
        run(device, "MMCVRoiAlign", IMAGES, np.float32([[2, 0, 0, 4, 4]]), **BINS)


def test_precise_roi_pool_is_the_limit_of_many_samples(device):
    settings = {"pooled_height": 2, "pooled_width": 3, "spatial_scale": 0.025}
    y = run(device, "mmcv.PrRoIPool", IMAGES, np.hstack([NUMBERS, LARGE])[3:], **settings)
    for actual, (image,), box in zip(y, NUMBERS[3:].astype(int), LARGE[3:] * 0.025, strict=True):
        start, extent = box[1::-1], (box[2:] - box[:2])[::-1]
        assert_close(actual, pooled(IMAGES[image], start, extent, (2, 3), 30, border="zeros"), 5e-3)


def test_border_align(device):
    x, boxes = random(2, 8, 9, 12), LARGE.reshape(2, 3, 4) / 40
    y = run(device, "mmcv.MMCVBorderAlign", x, boxes, pool_size=3)
    for n, k, side in np.ndindex(2, 3, 4):
        x1, y1, x2, y2 = boxes[n, k]
        ends = [
            ((y1, x1), (y1, x2)),
            ((y1, x1), (y2, x1)),
            ((y2, x2), (y2, x1)),
            ((y2, x2), (y1, x2)),
        ]
        values = [sample(x[n, 2 * side : 2 * side + 2], *at) for at in np.linspace(*ends[side], 4)]
        assert_close(y[n, :, k, side], np.max(values, 0))
