"""What test_ray.py runs, in a network namespace that has only loopback: scenarios.py NAME FOLDER"""

import concurrent.futures
import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pyarrow.parquet
import ray
from ray.cluster_utils import Cluster

import tensorkiln as kiln
from tensorkiln.ray import Predictor

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
ROWS = np.random.default_rng(0).standard_normal((10000, 16)).astype(np.float32)


def expected(folder, rows):
    engine = kiln.load(folder / "model.plan", device="cpu")
    return np.concatenate(
        [engine.run({"x": rows[i : i + 50]})["y"] for i in range(0, len(rows), 50)]
    )


def check_rows(folder, result):
    order = np.argsort(result["id"])
    np.testing.assert_array_equal(np.asarray(result["id"])[order], np.arange(len(ROWS)))
    np.testing.assert_allclose(np.stack(result["y"])[order], expected(folder, ROWS), atol=1e-5)
    return result


def data(folder):
    class Mortal(Predictor):
        def __call__(self, batch):
            if 5000 in batch["id"] and not (folder / "killed").exists():
                (folder / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            node = ray.get_runtime_context().get_node_id()
            return super().__call__(batch) | {"node": np.full(len(batch["id"]), node)}

    cluster = Cluster(
        initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False}
    )
    try:
        cluster.add_node(num_cpus=1)
        ray.init(cluster.address)
        rows = ray.data.from_items(
            [{"id": i, "x": row} for i, row in enumerate(ROWS)], override_num_blocks=40
        )
        engine = kiln.load(folder / "model.plan", device="cpu")
        pool = ray.data.ActorPoolStrategy(size=2)
        result = check_rows(
            folder,
            rows.map_batches(
                Mortal, fn_constructor_args=[engine], batch_size=250, compute=pool, num_cpus=1
            ).take_batch(2 * len(ROWS)),
        )
        assert (folder / "killed").exists()
        assert len(set(result["node"])) == 2
    finally:
        ray.shutdown()
        cluster.shutdown()


def data_example(folder):
    np.save(folder / "rows.npy", ROWS)
    paths = [folder / "model.plan", "x", folder / "rows.npy", folder / "out"]
    subprocess.run([sys.executable, EXAMPLES / "ray_data.py", *paths], check=True)
    table = pyarrow.parquet.read_table(folder / "out")
    check_rows(folder, {"id": table["id"], "y": np.reshape(table["y"].to_pylist(), (-1, 4))})


def post(body):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open("http://127.0.0.1:8000", body, timeout=60) as reply:
            return reply.status, json.load(reply), int(reply.headers["x-kiln-batch-size"])
    except urllib.error.HTTPError as refusal:
        return refusal.code, refusal.read(), 0
    except (urllib.error.URLError, ConnectionError):
        return None, None, 0


def serve_example(folder):
    good = [json.dumps({"x": row.tolist()}).encode() for row in ROWS[:100]]
    bad = [
        b"{",
        b"[]",
        b'{"z": [1]}',
        b'{"x": [1, 2]}',
        b'{"x": "text"}',
        b'{"x": [[1], [1, 2]]}',
        b'{"x": null}',
    ]
    server = subprocess.Popen([sys.executable, EXAMPLES / "ray_serve.py", folder / "model.plan"])
    try:
        while post(good[0])[0] != 200:
            assert server.poll() is None
            time.sleep(0.5)
        with concurrent.futures.ThreadPoolExecutor(32) as pool:
            replies = list(pool.map(post, good[:50] + bad + good[50:]))
    finally:
        server.send_signal(signal.SIGINT)
        server.wait(60)
    assert [status for status, _, _ in replies] == [200] * 50 + [400] * len(bad) + [200] * 50
    answers = [body["y"] for status, body, _ in replies if status == 200]
    np.testing.assert_allclose(answers, expected(folder, ROWS[:100]), atol=1e-5)
    assert max(size for _, _, size in replies) > 1


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
