"""Reads a digit, light on dark, with an MNIST network in ONNX:  mnist.py MODEL.onnx IMAGE"""

import sys

import numpy as np
from PIL import Image

import tensorkiln as kiln

engine = kiln.build(sys.argv[1])
((name, signature),) = engine.inputs.items()
height, width = signature.shape[-2:]

pixels = np.asarray(Image.open(sys.argv[2]).convert("L").resize((width, height))) / 255
(scores,) = engine.run({name: pixels[None, None]}).values()
print(f"{scores.argmax()}, on {engine.device}")
