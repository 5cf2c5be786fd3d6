"""Lays out machines that have CUDA, or seem to, under a folder."""

import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

DRIVER = """
#include <string.h>
int cuDriverGetVersion(int *version) { *version = %d; return 0; }
int cuInit(unsigned flags) { return %d; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "Old GPU"); return 0; }
/* It is sm_61, so that Kiln does not try to run on it. */
int cuDeviceGetAttribute(int *value, int what, int device) {
    *value = what == 75 ? 6 : 1;
    return 0;
}
"""
CUDNN = "long cudnnGetVersion(void) { return %d; } long cudnnGetCudartVersion(void) { return %d; }"
TORCH = """
from types import SimpleNamespace
__version__ = "2.5.1"
version = SimpleNamespace(cuda=%r)
cuda = SimpleNamespace(is_available=lambda: %r)
ones = lambda size, device: SimpleNamespace(item=lambda: 1)
"""
NO_KERNELS = "def ones(size, device): raise RuntimeError('CUDA error: no kernel image')"
ONNXRUNTIME = """
from types import SimpleNamespace
__version__ = "1.20.0"
get_available_providers = lambda: %r
disable_telemetry_events = lambda: None
working = %r
InferenceSession = lambda model, providers: SimpleNamespace(get_providers=lambda: working)
"""
PRELOAD = "preload_dlls = lambda: working.append('CUDAExecutionProvider')"
TENSORRT = "__version__ = '10.3.0'\nLogger = object\nBuilder = lambda logger: logger\n"
CUDA, CPU = ["CUDAExecutionProvider"], ["CPUExecutionProvider"]


@functools.cache
def compiled(source, *flags):
    with tempfile.NamedTemporaryFile() as library:
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library.name, *flags]
        subprocess.run(command, input=source, text=True, check=True)
        return Path(library.name).read_bytes()


class Machine:
    def __init__(self, root):
        self.root = root
        self.environment = {"HOME": str(root / "home"), "PATH": str(root / "bin")}

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        path.chmod(0o755)
        return path

    def prepend(self, variable, folder):
        earlier = self.environment.get(variable)
        self.environment[variable] = f"{self.root / folder}" + (f":{earlier}" if earlier else "")

    def card(self):
        self.write("sys/bus/pci/devices/0000:01:00.0/vendor", "0x10de\n")
        self.write("sys/bus/pci/devices/0000:01:00.0/class", "0x030200\n")

    def driver(self, version=12020, status=0, folder="driver"):
        self.card()
        self.write(f"{folder}/libcuda.so.1", compiled(DRIVER % (version, status)))
        self.prepend("LD_LIBRARY_PATH", folder)

    def toolkit(self, version, name=None):
        folder = f"usr/local/{name or 'cuda-' + version}"
        self.write(f"{folder}/version.json", json.dumps({"cuda": {"version": f"{version}.1"}}))
        self.write(f"{folder}/bin/nvcc", "#!/bin/sh\n")
        self.write(f"{folder}/lib64/libcudart.so.{version}.89", compiled(""))
        return self.root / folder

    def link(self, version):
        (self.root / "usr/local/cuda").unlink(missing_ok=True)
        (self.root / "usr/local/cuda").symlink_to(f"cuda-{version}")

    def cudnn(self, folder, version, cuda):
        self.write(f"{folder}/libcudnn.so.9", compiled(CUDNN % (version, cuda)))

    def package(self, name, source, tag="py3-none-any"):
        self.write("bin/python3", f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
        self.environment["PYTHONPATH"] = str(self.root / "site")
        self.write(f"site/{name}/__init__.py", source)
        self.wheel(name, tag)

    def wheel(self, name, tag="py3-none-any"):
        self.write(f"site/{name}-1.dist-info/METADATA", f"Name: {name}\nVersion: 1\n")
        self.write(f"site/{name}-1.dist-info/WHEEL", f"Tag: {tag}\n")
