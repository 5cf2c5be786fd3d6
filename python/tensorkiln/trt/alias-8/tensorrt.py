"""Only `python -m tensorkiln.trt --v8` puts this folder on the path."""

import sys

import tensorkiln.trt.v8

sys.modules[__name__] = tensorkiln.trt.v8
