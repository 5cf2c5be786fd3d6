"""Only `python -m tensorkiln.trt` puts this folder on the path."""

import sys

import tensorkiln.trt

sys.modules[__name__] = tensorkiln.trt
