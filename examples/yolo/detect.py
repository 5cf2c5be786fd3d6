"""Draws what a YOLOv8 or YOLO11 export finds:  detect.py MODEL.onnx IMAGE OUTPUT.png"""

import ast
import sys

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import tensorkiln as kiln

MIN_SCORE, MAX_OVERLAP = 0.25, 0.45


def overlap(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Intersection over union, for boxes given by their corners."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = sides.clip(0).prod(1)
    areas = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1)
    return np.asarray(shared / (areas - shared))


if len(sys.argv) != 4:
    sys.exit(__doc__)
model, image_path, output_path = sys.argv[1:]
engine = kiln.build(model, precision="fp16")
names = ast.literal_eval(engine.describe()["metadata"].get("names", "{}"))
((input_name, signature),) = engine.inputs.items()
height, width = (size if size > 0 else 640 for size in signature.shape[2:])

image = ImageOps.exif_transpose(Image.open(image_path)).convert("RGB")
padded = ImageOps.pad(image, (width, height), color=(114, 114, 114), centering=(0, 0))
(output,) = engine.run({input_name: np.asarray(padded).transpose(2, 0, 1)[None] / 255}).values()

# Each column is a centre, a size, and a score for every class.
centres, sizes, scores = np.split(output[0].T.astype(np.float32), [2, 4], axis=1)
boxes = np.hstack([centres - sizes / 2, centres + sizes / 2])
boxes *= max(image.width / width, image.height / height)
classes, scores = scores.argmax(1), scores.max(1)

pen = ImageDraw.Draw(image)
left = np.argsort(-scores)[: np.sum(scores > MIN_SCORE)]
while left.size:
    best, left = left[0], left[1:]
    left = left[
        (classes[left] != classes[best]) | (overlap(boxes[best], boxes[left]) < MAX_OVERLAP)
    ]
    label = f"{names.get(classes[best], classes[best])} {scores[best]:.2f}"
    corners = [round(value) for value in boxes[best]]
    pen.rectangle(corners, outline="red", width=2)
    pen.text((corners[0] + 4, corners[1] + 2), label, fill="red")
    print(label, corners)
image.save(output_path)
