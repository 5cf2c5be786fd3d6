"""One plan for a range of batch sizes."""

from pathlib import Path

import numpy as np
from PIL import Image

import tensorkiln as kiln

digits = Path(__file__).parent / "digits"
images = np.stack([Image.open(digits / f"images/{i}.pgm") for i in range(10)])[:, None] / 255

smallest, usual, largest = (1, 1, 8, 8), (4, 1, 8, 8), (8, 1, 8, 8)
engine = kiln.build(digits / "digits.onnx", shapes={"image": (smallest, usual, largest)})

for batch in (1, 3, 8):  # a new shape compiles nothing
    print(engine.run({"image": images[:batch]})["probabilities"].argmax(1))

try:
    engine.run({"image": images})
except kiln.Error as refusal:
    print(refusal)
