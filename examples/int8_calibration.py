"""Calibrates the digit network to INT8, and compares it with FP32."""

from pathlib import Path

import numpy as np
from PIL import Image

import tensorkiln as kiln

digits = Path(__file__).parent / "digits"
images = np.stack([Image.open(digits / f"images/{i}.pgm") for i in range(10)])[:, None] / 255

# Any iterable of inputs will do. A real network wants a few hundred typical ones.
batches = ({"image": image[None]} for image in images)
quantized = kiln.build(digits / "digits.onnx", precision="int8", calibration=batches)
exact = kiln.build(digits / "digits.onnx")

actual, expected = (e.run({"image": images})["probabilities"] for e in (quantized, exact))
print("digits:", actual.argmax(1))
print(f"largest change in a probability: {np.abs(actual - expected).max():.4f}")
