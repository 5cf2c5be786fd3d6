"""A real tritonserver on loopback, and the real clients."""

import contextlib
import os
import re
import socket
import subprocess
import time
from pathlib import Path

import onnx
import pytest

import tensorkiln as kiln
from tensorkiln.triton import backend_directory

SERVER = os.environ.get("KILN_TEST_TRITON")
if SERVER:
    import tritonclient.grpc
    import tritonclient.http
    from tritonclient.utils import InferenceServerException, np_to_triton_dtype
else:
    pytest.skip("needs Triton: run make test-hosts", allow_module_level=True)

PRELOAD = os.environ.get("KILN_TEST_TRITON_PRELOAD", "")
Refusal = InferenceServerException
PROTOCOLS = {"http": (tritonclient.http, 18000), "grpc": (tritonclient.grpc, 18001)}
LOCAL = [
    "--http-address=127.0.0.1",
    "--grpc-address=127.0.0.1",
    "--allow-metrics=false",
    "--allow-sagemaker=false",
    "--allow-vertex-ai=false",
]


class Client:
    def __init__(self, protocol="http"):
        self.library, port = PROTOCOLS[protocol]
        self.real = self.library.InferenceServerClient(f"127.0.0.1:{port}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """The server does not stop while a connection is open."""
        self.real.close()

    def infer(self, name, inputs, outputs=None, **options):
        given = []
        for key, array in inputs.items():
            given.append(self.library.InferInput(key, array.shape, np_to_triton_dtype(array.dtype)))
            given[-1].set_data_from_numpy(array)
        wanted = outputs and [self.library.InferRequestedOutput(key) for key in outputs]
        return self.real.infer(name, given, outputs=wanted, **options)


class Server:
    def __init__(self, folder, process, client):
        self.folder, self.process, self.client = folder, process, client
        self.infer = self.client.infer

    def write(self, name, model, config=None, **options):
        """With options for the build, the repository gets a plan; with none, the ONNX file."""
        folder = self.folder / name / "1"
        folder.mkdir(parents=True, exist_ok=True)
        if options:
            plan = self.folder / "built.plan"
            kiln.build(model, device="cpu", optimization_level=0, **options).save(plan)
            (folder / "model.plan").write_bytes(plan.read_bytes())  # in place, as `cp` does
        elif model:
            onnx.save(model, folder / "model.onnx")
        if config is not None:
            (folder.parent / "config.pbtxt").write_text(config)

    def load(self, name, model, config=None, **options):
        """Gives the configuration as the server has it."""
        self.write(name, model, config, **options)
        self.client.real.load_model(name)
        return self.client.real.get_model_config(name)

    def statistics(self, name):
        return self.client.real.get_inference_statistics(name)["model_stats"][0]

    def megabytes(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"RssAnon:\s*(\d+)", status)[1]) / 1024


@contextlib.contextmanager
def serving(folder):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run under tests/hosts/isolated"
    command = [
        SERVER,
        f"--model-repository={folder}",
        f"--backend-directory={backend_directory()}",
        "--model-control-mode=explicit",
        *(f"--{protocol}-port={port}" for protocol, (_, port) in PROTOCOLS.items()),
        *LOCAL,
    ]
    # With one heap, resident memory follows what is in use rather than which threads have run.
    environment = os.environ | {"MALLOC_ARENA_MAX": "1", "LD_PRELOAD": PRELOAD}
    process = subprocess.Popen(command, env=environment)
    try:
        while True:
            assert process.poll() is None
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", PROTOCOLS["http"][1])):
                    break
            time.sleep(0.05)
        with Client() as client:
            yield Server(folder, process, client)
        process.terminate()
        assert process.wait(60) == 0
    finally:
        process.kill()
