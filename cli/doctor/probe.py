"""Run by `kiln doctor` in the user's Python: reports on the interpreter or on one package."""

# ruff: noqa: E402
import sys

sys.path[:] = [folder for folder in sys.path if folder]  # so that the current folder hides nothing

import glob
import importlib.util
import os
import re
from importlib import metadata
from typing import Any

# An ONNX model that negates one float.
MODEL = (
    b'\x08\x07B\x02\x10\x0d:2\n\x0b\n\x01x\x12\x01y"\x03Neg\x12\x01g'
    b"Z\x0f\n\x01x\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x01"
    b"b\x0f\n\x01y\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x01"
)


# Answers have a descriptor of their own, as libraries print what they like.
ANSWERS = os.dup(1)
os.dup2(2, 1)


def answer(key: str, value: object) -> None:
    os.write(ANSWERS, os.fsencode("\n" + f"{key}={value}".replace("\n", " ") + "\n"))


def interpreter() -> None:
    answer("version", "{}.{}".format(*sys.version_info))
    for folder in sys.path:
        for pattern in (
            "nvidia/*/lib",
            "nvidia/*/bin",
            "nvidia/*/bin/x86_64",
            "tensorrt*_libs",
            "torch/lib",
        ):
            for match in sorted(glob.glob(os.path.join(glob.escape(folder), pattern))):
                answer("libraries", match)


def distributions(package: str) -> None:
    """The wheels that make up the package, and any that was built for another Python."""
    own_tag = "cp{}{}".format(*sys.version_info)
    for wheel in metadata.distributions():
        name = (wheel.metadata["Name"] or "").replace("_", "-")
        if not re.fullmatch(package + r"(-gpu|-cu\d+)?(-libs|-bindings)?", name):
            continue
        answer("wheel", name)
        lines = (wheel.read_text("WHEEL") or "").splitlines()
        tags = [line.split()[-1].split("-") for line in lines if line.startswith("Tag: ")]
        if tags and all(
            x[0].startswith("cp") and x[0] != own_tag and "abi3" not in x for x in tags
        ):
            answer("built_for", f"{tags[0][0][2:3]}.{tags[0][0][3:]}")


def examine_torch(torch: Any) -> None:
    answer("has_cuda", int(bool(torch.version.cuda)))
    answer("cuda", torch.version.cuda or "")
    if not (torch.version.cuda and torch.cuda.is_available()):
        return
    try:
        torch.ones(1, device="cuda").item()
    except RuntimeError as failure:  # a busy or full card is no fault of PyTorch's
        if "no kernel image" in str(failure):
            raise RuntimeError("it has no kernels for this card") from None
    answer("sees_gpu", 1)


def examine_onnxruntime(onnxruntime: Any) -> None:
    cuda = "CUDAExecutionProvider"

    def sees_gpu() -> bool:
        session = onnxruntime.InferenceSession(MODEL, providers=[cuda, "CPUExecutionProvider"])
        return cuda in session.get_providers()

    if cuda not in onnxruntime.get_available_providers():
        return
    answer("has_cuda", 1)
    onnxruntime.disable_telemetry_events()
    if not sees_gpu():
        getattr(onnxruntime, "preload_dlls", lambda: None)()
        if not sees_gpu():
            return
        answer("needs_preload", 1)
    answer("sees_gpu", 1)


def examine_tensorrt(tensorrt: Any) -> None:
    answer("has_cuda", 1)
    if sys.argv[2] == "gpu":
        answer("sees_gpu", int(bool(tensorrt.Builder(tensorrt.Logger()))))


def examine(package: str) -> None:
    found = importlib.util.find_spec(package)
    if not (found and found.origin):  # a bare folder of that name has no origin
        return
    answer("installed", 1)
    distributions(package)
    module = importlib.import_module(package)
    answer("version", module.__version__)
    steps = {"torch": examine_torch, "onnxruntime": examine_onnxruntime}
    steps.get(package, examine_tensorrt)(module)


try:
    if sys.argv[1] == "python":
        interpreter()
    else:
        examine(sys.argv[1])
except Exception as error:
    answer("error", error)
