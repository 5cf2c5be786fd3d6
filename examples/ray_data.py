"""Runs a plan on each row of an array: python ray_data.py PLAN INPUT ROWS.npy OUTPUT_FOLDER"""

import sys
from pathlib import Path

import numpy as np
import ray

from tensorkiln.ray import Predictor

if len(sys.argv) != 5:
    sys.exit(__doc__)
plan, name, rows, destination = sys.argv[1:]
ray.init()  # joins the cluster that `ray start` made, or else starts one on this machine
dataset = ray.data.from_items([{"id": i, name: row} for i, row in enumerate(np.load(rows))])
dataset.map_batches(
    Predictor,
    fn_constructor_args=[ray.put(Path(plan).read_bytes())],
    batch_size=256,
    num_cpus=1,
    num_gpus=1 if ray.cluster_resources().get("GPU") else 0,
).write_parquet(Path(destination).resolve())
