"""Runs a plan over a folder of Parquet files: python ray_data.py PLAN INPUT_FOLDER OUTPUT_FOLDER"""

import sys
from pathlib import Path

import ray

from tensorkiln.ray import Predictor

plan, source, destination = sys.argv[1:]
ray.init()  # joins the cluster that `ray start` made, or else starts one on this machine
has_gpus = ray.cluster_resources().get("GPU", 0) > 0
ray.data.read_parquet(source).map_batches(
    Predictor,
    fn_constructor_args=[ray.put(Path(plan).read_bytes())],
    batch_size=256,
    num_cpus=1,
    num_gpus=1 if has_gpus else 0,
).write_parquet(destination)
