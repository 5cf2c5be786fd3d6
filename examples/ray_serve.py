"""Serves a plan on http://127.0.0.1:8000: python ray_serve.py PLAN"""

import sys
from pathlib import Path

from ray import serve

from tensorkiln.ray import deployment

if len(sys.argv) != 2:
    sys.exit(__doc__)
serve.run(deployment(Path(sys.argv[1]).read_bytes(), max_batch_size=32), blocking=True)
