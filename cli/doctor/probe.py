"""Run by `kiln doctor` in the user's Python: reports on the interpreter or on one package."""

# ruff: noqa: E402
import sys

sys.path[:] = [folder for folder in sys.path if folder]  # so that the current folder hides nothing

import glob
import importlib.util
import os
from importlib import metadata

# An ONNX model that negates one float.
MODEL = (
    b'\x08\x07B\x02\x10\x0d:2\n\x0b\n\x01x\x12\x01y"\x03Neg\x12\x01g'
    b"Z\x0f\n\x01x\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x01"
    b"b\x0f\n\x01y\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x01"
)


def answer(key: str, value: object) -> None:
    os.write(3, os.fsencode(f"{key}={value}".replace("\n", " ") + "\n"))


def interpreter() -> None:
    answer("version", "{}.{}".format(*sys.version_info))
    for folder in sys.path:
        for pattern in ("nvidia/*/lib", "tensorrt*_libs", "torch/lib"):
            for match in sorted(glob.glob(os.path.join(glob.escape(folder), pattern))):
                answer("libraries", match)


def distributions(package: str) -> None:
    """The wheels that make up the package, and any that was built for another Python."""
    own_tag = "cp{}{}".format(*sys.version_info)
    for wheel in metadata.distributions():
        name = (wheel.metadata["Name"] or "").replace("_", "-")
        if name != package and not name.startswith(package + "-"):
            continue
        answer("wheel", name)
        lines = (wheel.read_text("WHEEL") or "").splitlines()
        tags = [line.split()[-1].split("-") for line in lines if line.startswith("Tag: ")]
        if tags and all(
            x[0].startswith("cp") and x[0] != own_tag and "abi3" not in x for x in tags
        ):
            answer("built_for", f"{tags[0][0][2:3]}.{tags[0][0][3:]}")


def examine(package: str) -> None:
    if not importlib.util.find_spec(package):
        return
    answer("installed", 1)
    distributions(package)
    module = importlib.import_module(package)
    answer("version", module.__version__)
    if package == "torch":
        answer("has_cuda", int(bool(module.version.cuda)))
        answer("cuda", module.version.cuda or "")
        answer("sees_gpu", int(bool(module.version.cuda) and module.cuda.is_available()))
    elif package == "onnxruntime":
        provider = "CUDAExecutionProvider"
        has_cuda = provider in module.get_available_providers()
        answer("has_cuda", int(has_cuda))
        if has_cuda:
            module.disable_telemetry_events()
            session = module.InferenceSession(MODEL, providers=[provider, "CPUExecutionProvider"])
            answer("sees_gpu", int(provider in session.get_providers()))
    else:
        answer("has_cuda", 1)
        if sys.argv[2] == "gpu":
            answer("sees_gpu", int(bool(module.Builder(module.Logger()))))


try:
    if sys.argv[1] == "python":
        interpreter()
    else:
        examine(sys.argv[1])
except Exception as error:
    answer("error", error)
