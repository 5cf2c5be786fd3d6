"""mmdeploy's and mmcv's kinds of NMS, and the other stock plugins that give indices."""

import numpy as np
import pytest

from graphs import random
from nodes import assert_close, run, uniform

LOW, SIZE = uniform(0, 20, 2, 50, 3, 2), uniform(4, 12, 2, 3, 50, 2).swapaxes(1, 2)
CORNERS = np.concatenate([LOW, LOW + SIZE], -1)
ROTATED = np.concatenate([LOW, SIZE, uniform(-4, 4, 2, 50, 3, 1)], -1)
SCORES = uniform(0, 1, 2, 50, 3)


def overlap(a, b, edge=0):
    if len(a) == 5:
        cv2 = pytest.importorskip("cv2")
        _, points = cv2.rotatedRectangleIntersection(
            *((x[:2], x[2:4], float(np.degrees(x[4]))) for x in (a, b))
        )
        shared = 0 if points is None else cv2.contourArea(cv2.convexHull(points))
        return shared / (a[2] * a[3] + b[2] * b[3] - shared)
    shared = np.prod((np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]) + edge).clip(0))
    return shared / (np.prod(a[2:] - a[:2] + edge) + np.prod(b[2:] - b[:2] + edge) - shared)


def groups(boxes, scores, least=0.0, top=None, edge=0):
    """Each kept box, best first, with those that it suppressed."""
    found = {}
    for i in np.argsort(-scores)[:top]:
        leader = next((k for k in found if overlap(boxes[k], boxes[i], edge) > 0.3), None)
        if leader is not None:
            found[leader].append(i)
        elif scores[i] > least:
            found[i] = []
    return found


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize(
    ("operator", "boxes"),
    [("TRTBatchedNMS", CORNERS), ("TRTBatchedRotatedNMS", ROTATED)],
    ids=["upright", "rotated"],
)
def test_batched_nms(device, operator, boxes, shared):
    settings = {"topk": 20, "keep_topk": 45, "iou_threshold": 0.3, "score_threshold": 0.5}
    settings |= {"background_label_id": 1, "clip_boxes": 0, "is_normalized": 0, "return_index": 1}
    given = boxes[:, :, :1] if shared else boxes
    found, labels, indices = run(
        device, f"mmdeploy.{operator}", given, SCORES, outputs=3, open_axes=[0, 1], **settings
    )
    assert (labels.dtype, indices.dtype) == (np.int32, np.int32)
    for n, image in enumerate(np.broadcast_to(given, boxes.shape)):
        kept = [
            (SCORES[n, i, c], i, c)
            for c in (0, 2)
            for i in groups(image[:, c], SCORES[n, :, c], 0.5, 20)
        ]
        kept, rest = sorted(kept, reverse=True), 45 - len(kept)
        assert_close(found[n], np.pad([[*image[i, c], s] for s, i, c in kept], [(0, rest), (0, 0)]))
        assert labels[n].tolist() == [c for _, _, c in kept] + [-1] * rest
        assert (
            indices[n].tolist() == [i if shared else 50 * c + i for _, i, c in kept] + [-1] * rest
        )


def test_rotated_nms(device):
    boxes, scores = ROTATED[:, :, 0].copy(), SCORES.swapaxes(1, 2)
    boxes[0, 1], boxes[0, 2] = boxes[0, 0], boxes[0, 0] + np.float32([0, 0, 0, 0, np.pi])
    boxes[1, :20, 4] = np.arange(20) * np.pi / 2
    y = run(device, "mmdeploy.NMSRotated", boxes, scores, iou_threshold=0.3, score_threshold=0.2)
    assert y.tolist() == [
        [n, c, i] for n, c in np.ndindex(2, 3) for i in groups(boxes[n], scores[n, c], 0.2)
    ]


@pytest.mark.parametrize("edge", [0, 1])
def test_mmcv_nms(device, edge):
    boxes, scores = CORNERS[0, :, 0], SCORES[0, :, 0] - 0.5
    y = run(
        device,
        "mmcv.NonMaxSuppression",
        boxes,
        scores,
        open_axes=[0, 1],
        iou_threshold=0.3,
        offset=edge,
    )
    assert y.tolist() == list(groups(boxes, scores, -1, edge=edge))


def test_nms_match(device):
    boxes, scores = CORNERS[:, :, 0], SCORES.swapaxes(1, 2)
    y = run(device, "mmdeploy.NMSMatch", boxes, scores, np.float32([0.3]), np.float32([0.4]))
    assert y.tolist() == [
        [n, c, i, j]
        for n, c in np.ndindex(2, 3)
        for i, others in groups(boxes[n], scores[n, c], 0.4).items()
        for j in others
    ]


@pytest.mark.parametrize("method", [0, 1, 2])
def test_soft_nms(device, method):
    boxes, scores = CORNERS[0, :, 0], SCORES[0, :, 0]
    settings = {"iou_threshold": 0.3, "sigma": 0.5, "min_score": 0.2, "method": method, "offset": 1}
    found, indices = run(
        device, "mmcv.SoftNonMaxSuppression", boxes, scores, outputs=2, open_axes=[0, 1], **settings
    )
    left, expected = dict(enumerate(scores)), []
    while left:
        best = max(left, key=left.get)
        expected.append([*boxes[best], left.pop(best), best])
        for i in list(left):
            o = overlap(boxes[best], boxes[i], 1)
            left[i] *= np.exp(-o * o / 0.5) if method == 2 else 1 if o < 0.3 else method * (1 - o)
            if left[i] < 0.2:
                del left[i]
    assert_close(np.column_stack([found, indices]), expected)


def test_top_k_and_its_gather(device):
    x, rows = random(2, 9), random(2, 9, 4)
    values, indices = run(device, "TopkLastDim", x, outputs=2, k=3, is_largest=0, type_id=0)
    np.testing.assert_array_equal(indices, np.argsort(x)[:, :3].astype(np.int32), strict=True)
    assert_close(values, np.sort(x)[:, :3])
    assert_close(
        run(device, "mmdeploy.GatherTopk", rows, indices, open_axes=[0, 1]),
        rows[[[0], [1]], indices],
    )
    assert_close(run(device, "mmdeploy.GatherTopk", x, indices), values)


@pytest.mark.parametrize(("operator", "sign"), [("cummax", 1), ("cummin", -1)])
def test_running_extremes(device, operator, sign):
    values, indices = run(
        device, f"mmcv.{operator}", sign * np.float32([[1, 3, 3, 2, 5]]), outputs=2, dim=-1
    )
    assert ((sign * values).tolist(), indices.tolist()) == ([[1, 3, 3, 3, 5]], [[0, 1, 2, 2, 4]])
