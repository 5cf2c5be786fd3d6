"""Reads a digit, light on dark, with an MNIST network in ONNX:  mnist.py MODEL.onnx IMAGE

The ONNX Model Zoo has one, mnist-8.onnx. examples/digits/digits.onnx and its images serve too.
"""

import sys

import numpy as np
from PIL import Image

import tensorkiln as kiln

if len(sys.argv) != 3:
    sys.exit(__doc__)
engine = kiln.build(sys.argv[1])
((name, signature),) = engine.inputs.items()
height, width = signature.shape[-2:]

pixels = np.asarray(Image.open(sys.argv[2]).convert("L").resize((width, height))) / 255
(scores,) = engine.run({name: pixels[None, None]}).values()
print(f"{scores.argmax()}, on {engine.device}")
