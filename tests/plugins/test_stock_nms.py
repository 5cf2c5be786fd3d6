"""EfficientNMS_TRT and BatchedNMS_TRT against a greedy loop."""

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph

BATCH, BOXES, CLASSES = 2, 40, 3


def overlap(a, b, edge):
    shared = np.prod((np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]) + edge).clip(0))
    return shared / (np.prod(a[2:] - a[:2] + edge) + np.prod(b[2:] - b[:2] + edge) - shared)


def greedy(boxes, scores, threshold, limit, background=-1, agnostic=False, top=BOXES, edge=0):
    """One image's (box, score, class), best first."""
    boxes, kept = np.broadcast_to(boxes.reshape(BOXES, -1, 4), (BOXES, CLASSES, 4)), []
    for n, c in zip(*np.unravel_index(np.argsort(-scores, axis=None), scores.shape), strict=True):
        if (
            scores[n, c] < threshold
            or c == background
            or (scores[:, c] > scores[n, c]).sum() >= top
        ):
            continue
        rivals = [box for box, _, other in kept if agnostic or other == c]
        if all(overlap(boxes[n, c], box, edge) < 0.3 for box in rivals):
            kept.append((boxes[n, c], scores[n, c], c))
    return kept[:limit]


def detect(device, operator, inputs, **attributes):
    g = Graph()
    names = [g.input(name, ["b", *array.shape[1:]]) for name, array in inputs.items()]
    outputs = g.node(operator, *names, outputs=4, domain="TRT", **attributes)
    model = g.model(
        **dict(zip(("count", "boxes_out", "scores_out", "classes"), outputs, strict=True))
    )
    return list(kiln.build(model, device=device, optimization_level=0).run(inputs).values())


def assert_detections(outputs, image, expected, unused_class):
    count, boxes, scores, classes = (output[image] for output in outputs)
    padding = [(np.zeros(4), 0, unused_class)] * (len(scores) - len(expected))
    assert count == len(expected) > 0
    for actual, wanted in zip(
        (boxes, scores, classes), zip(*expected + padding, strict=True), strict=True
    ):
        np.testing.assert_allclose(actual, wanted, atol=1e-5)


def sample(per_class):
    generator = np.random.default_rng(0)
    shape = (BATCH, BOXES, CLASSES, 2) if per_class else (BATCH, BOXES, 2)
    low, size = generator.uniform(-0.1, 0.7, shape), generator.uniform(0.2, 0.5, shape)
    scores = generator.random((BATCH, BOXES, CLASSES), np.float32)
    return np.concatenate([low, low + size], -1).astype(np.float32), scores


@pytest.mark.parametrize(("per_class", "agnostic", "limit"), [(0, 0, 10), (1, 0, 200), (0, 1, 30)])
def test_efficient_nms(device, per_class, agnostic, limit):
    boxes, scores = sample(per_class)
    attributes = {"max_output_boxes": limit, "class_agnostic": agnostic, "background_class": 1}
    attributes |= {"iou_threshold": 0.3, "score_threshold": 0.4}
    outputs = detect(device, "EfficientNMS_TRT", {"boxes": boxes, "scores": scores}, **attributes)
    assert (outputs[0].shape, outputs[0].dtype, outputs[3].dtype) == ((2, 1), np.int32, np.int32)
    for i in range(BATCH):
        assert_detections(outputs, i, greedy(boxes[i], scores[i], 0.4, limit, 1, agnostic), 0)


def test_efficient_nms_decodes_anchors_and_logits(device):
    (anchors, scores), codes = sample(False), sample(False)[0][:, ::-1] / 2
    inputs = {"boxes": codes, "scores": np.log(scores / (1 - scores)), "anchors": anchors}
    attributes = {"max_output_boxes": 20, "box_coding": 1, "score_activation": 1}
    attributes |= {"iou_threshold": 0.3, "score_threshold": 0.4}
    outputs = detect(device, "EfficientNMS_TRT", inputs, **attributes)
    centre = codes[..., :2] * anchors[..., 2:] + anchors[..., :2]
    reach = np.exp(codes[..., 2:]) * anchors[..., 2:] / 2
    boxes = np.concatenate([centre - reach, centre + reach], -1)
    for i in range(BATCH):
        assert_detections(outputs, i, greedy(boxes[i], scores[i], 0.4, 20), 0)


@pytest.mark.parametrize("normalized", [1, 0])
def test_batched_nms(device, normalized):
    boxes, scores = sample(False)
    boxes = boxes[:, :, None] * (1 if normalized else 10)
    attributes = {"topK": 9, "keepTopK": 25, "isNormalized": normalized, "clipBoxes": normalized}
    attributes |= {"iouThreshold": 0.3, "scoreThreshold": 0.4, "backgroundLabelId": 0}
    outputs = detect(device, "BatchedNMS_TRT", {"boxes": boxes, "scores": scores}, **attributes)
    assert (outputs[0].shape, outputs[3].dtype) == ((BATCH,), np.float32)
    for i in range(BATCH):
        kept = greedy(boxes[i], scores[i], 0.4, 25, 0, top=9, edge=1 - normalized)
        expected = [(box.clip(0, 1) if normalized else box, *rest) for box, *rest in kept]
        assert_detections(outputs, i, expected, -1)


def test_efficient_nms_keeps_scores_from_a_half_by_default(device):
    boxes, scores = sample(False)
    inputs = {"boxes": boxes, "scores": scores}
    outputs = detect(device, "EfficientNMS_TRT", inputs, iou_threshold=0.3)
    assert_detections(outputs, 0, greedy(boxes[0], scores[0], 0.5, 100), 0)
