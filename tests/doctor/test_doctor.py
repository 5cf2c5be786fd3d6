"""`kiln doctor` names each fault of a fake machine, and no other."""

import json
import shutil
import subprocess
import sys

import pytest

from doctor.fakes import (
    CPU,
    CUDA,
    NO_KERNELS,
    ONNXRUNTIME,
    PRELOAD,
    TENSORRT,
    TORCH,
    Machine,
    compiled,
)


@pytest.fixture
def machine(tmp_path):
    """A healthy one with a GPU."""
    m = Machine(tmp_path / "a $machine's [root]")
    m.driver(12020)
    for version in ("11.8", "12.4", "13.0"):
        m.toolkit(version)
    m.link("12.4")
    m.prepend("PATH", "usr/local/cuda/bin")
    m.cudnn("cudnn", 90500, 12060)
    m.prepend("LD_LIBRARY_PATH", "cudnn")
    return m


@pytest.fixture
def examine(command):
    def run(m):
        result = command("doctor", "--json", "--root", m.root, env=m.environment, status=None)
        report = json.loads(result.stdout)
        for kind in ("fault", "warning", "note"):
            report[f"{kind}s"] = {x["id"]: x for x in report["findings"] if x["severity"] == kind}
        assert result.returncode == bool(report["faults"]) != report["healthy"]
        return report

    return run


def test_the_python_that_started_the_command_is_examined(machine, examine):
    python = machine.write("venv/bin/python", f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    machine.environment["KILN_PYTHON"] = str(python)
    assert str(python) in json.dumps(examine(machine))


def old_cudnn_first(m):
    m.cudnn("old", 90100, 12020)
    m.prepend("LD_LIBRARY_PATH", "old")


def newer_cudnn_in_a_wheel(m):
    m.package("torch", TORCH % ("12.4", True))
    m.cudnn("site/nvidia/cudnn/lib", 91000, 12080)


def another_nvcc_first(m):
    m.prepend("PATH", "usr/local/cuda-11.8/bin")
    m.environment["LD_LIBRARY_PATH"] = str(m.root / "driver")


def hidden_gpu(m):
    m.driver(status=100)
    m.environment["CUDA_VISIBLE_DEVICES"] = ""


def too_new(m):
    m.link("13.0")
    m.environment["LD_LIBRARY_PATH"] = str(m.root / "driver")


def tensorrt_without_its_cudnn(m):
    cudnn = m.write(
        "usr/local/cuda-11.8/lib64/libcudnn.so.8", compiled("", "-Wl,-soname,libcudnn.so.8")
    )
    m.write("trt/libnvinfer.so.8", compiled("", "-Wl,--no-as-needed", "-xnone", cudnn))
    m.prepend("LD_LIBRARY_PATH", "trt")


def both_onnxruntimes(m):
    m.package("onnxruntime", ONNXRUNTIME % (CPU, CPU))
    m.wheel("onnxruntime_gpu")


def tensorrt_for_python_3_6(m):
    m.package("tensorrt", "raise ImportError")
    m.wheel("tensorrt_cu12_bindings", "cp36-none-linux_x86_64")
    m.wheel("tensorrt_llm")


FAULTS = [
    (
        "driver-too-old",
        lambda m: (m.driver(11040), m.link("11.8"), m.cudnn("cudnn", 90500, 11080)),
        "driver",
    ),
    ("driver-failed", lambda m: m.driver(status=999), "modprobe"),
    ("cuda-home-missing", lambda m: m.environment.update(CUDA_HOME="/gone"), "unset CUDA_HOME"),
    ("library-broken", tensorrt_without_its_cudnn, "cuda-11.8/lib64"),
    ("onnxruntime-overwritten", both_onnxruntimes, "onnxruntime-gpu"),
    (
        "torch-broken",
        lambda m: m.package("torch", TORCH % ("12.8", True) + NO_KERNELS),
        "whl/cu126",
    ),
    ("no-driver", lambda m: m.write("driver/libcuda.so.1", ""), "driver"),
    ("driver-shadowed", lambda m: m.driver(status=34, folder="stubs"), "LD_LIBRARY_PATH"),
    ("gpu-hidden", hidden_gpu, "unset CUDA_VISIBLE_DEVICES"),
    ("toolkit-too-new", too_new, "cuda-12.4"),
    ("cudnn-for-other-cuda", lambda m: m.cudnn("cudnn", 90500, 11080), "cudnn9-cuda-12"),
    ("library-shadowed", old_cudnn_first, "export LD_LIBRARY_PATH"),
    ("library-shadowed", newer_cudnn_in_a_wheel, "export LD_LIBRARY_PATH"),
    ("cuda-link-dangling", lambda m: m.link("12.1"), "sudo ln -sfn"),
    ("cuda-link-mismatched", another_nvcc_first, "kiln env use"),
    ("torch-too-new", lambda m: m.package("torch", TORCH % ("13.0", False)), "whl/cu126"),
    ("torch-broken", lambda m: m.package("torch", "import os; os.abort()"), "reinstall"),
    (
        "onnxruntime-without-gpu",
        lambda m: m.package("onnxruntime", ONNXRUNTIME % (CUDA, CPU)),
        "onnxruntime-gpu",
    ),
    ("tensorrt-for-other-python", tensorrt_for_python_3_6, "install tensorrt-cu12"),
]


@pytest.mark.parametrize(("name", "damage", "fix"), FAULTS, ids=[x[0] for x in FAULTS])
def test_a_fault_is_named_with_its_fix(machine, examine, name, damage, fix):
    damage(machine)
    faults = examine(machine)["faults"]
    assert list(faults) == [name]
    assert fix in faults[name]["fix"]


def test_cpu_only_packages_beside_a_gpu_are_warned_of(machine, examine, command):
    machine.driver(13000)
    machine.package("torch", TORCH % (None, False))
    machine.package("onnxruntime", ONNXRUNTIME % (CPU, CPU))
    machine.wheel("onnxruntime_extensions")
    report = examine(machine)
    assert report["healthy"]
    assert list(report["warnings"]) == ["torch-cpu-only", "onnxruntime-cpu-only"]
    assert "whl/cu126" in report["warnings"]["torch-cpu-only"]["fix"]  # CUDA 13 dropped this card
    assert "uninstall -y onnxruntime &&" in report["warnings"]["onnxruntime-cpu-only"]["fix"]
    text = command("doctor", "--root", machine.root, env=machine.environment).stdout
    assert "Warning: torch 2.5.1 is a CPU-only build" in text


def test_onnxruntime_may_need_to_preload(machine, examine):
    machine.package("onnxruntime", ONNXRUNTIME % (CUDA, CPU) + PRELOAD)
    report = examine(machine)
    assert report["healthy"]
    assert "onnxruntime-needs-preload" in report["notes"]


@pytest.mark.parametrize(
    "damage",
    [
        old_cudnn_first,
        newer_cudnn_in_a_wheel,
        another_nvcc_first,
        too_new,
        tensorrt_without_its_cudnn,
    ],
)
def test_a_fix_mends_its_fault(machine, examine, build_dir, damage):
    damage(machine)
    (fault,) = examine(machine)["faults"].values()
    machine.write("bin/kiln", f'#!/bin/sh\nexec "{build_dir}/kiln" "$@"\n')
    script = fault["fix"] + "; /usr/bin/env -0"
    mended = subprocess.check_output(["/bin/sh", "-c", script], env=machine.environment, text=True)
    machine.environment = dict(x.split("=", 1) for x in mended.split("\0") if x)
    assert examine(machine)["healthy"]


def test_a_healthy_machine_is_described_and_left_alone(machine, examine, command):
    machine.package("torch", TORCH % ("12.4", True))
    machine.package("onnxruntime", ONNXRUNTIME % (CUDA, CUDA))
    machine.package("tensorrt", TENSORRT)
    machine.cudnn("usr/lib64", 90100, 12020)
    before = set(machine.root.rglob("*"))
    report = examine(machine)
    assert not report["faults"] | report["warnings"]
    assert [x["version"] for x in report["toolkits"]] == ["13.0", "12.4", "11.8"]
    assert [x["state"] for x in report["python"][1:]] == ["sees the GPU"] * 3
    taken = {
        x["version"]: "loader" in x["state"] for x in report["libraries"] if x["name"] == "cuDNN"
    }
    assert taken == {"9.5": True, "9.1": False}
    assert [(x["name"], x["state"]) for x in report["trials"]] == [("cpu", "builds and runs")]
    text = command("doctor", "--root", machine.root, env=machine.environment).stdout
    assert "is a ceiling" in text
    assert set(machine.root.rglob("*")) == before


def test_a_machine_with_no_gpu_needs_nothing(tmp_path, examine):
    m = Machine(tmp_path)
    m.package("torch", TORCH % (None, False))
    m.write("site/tensorrt/notes.txt", "")
    m.toolkit("13.0")
    m.link("13.0")
    m.write("driver/libcuda.so.1", "")  # hides a real one
    m.prepend("LD_LIBRARY_PATH", "driver")
    report = examine(m)
    assert [x["id"] for x in report["findings"]] == ["no-gpu"]
    assert [x["name"] for x in report["python"]] == ["python", "torch"]


def test_the_small_network_runs_on_a_usable_gpu_or_says_why_not(tmp_path, examine, build_dir):
    doubles = build_dir / "cuda_double"
    if not (doubles / "libcuda.so.1").exists():
        pytest.skip("needs the double of the CUDA driver")
    m = Machine(tmp_path)
    m.environment |= {"LD_LIBRARY_PATH": str(doubles), "KILN_NVRTC": str(tmp_path)}
    assert list(examine(m)["faults"]) == ["no-nvrtc"]
    m.environment |= {"KILN_NVRTC": str(doubles / "libnvrtc_double.so")}
    for tool in ("as", "ld"):
        m.write(f"bin/{tool}", f'#!/bin/sh\nexec {shutil.which(tool)} "$@"\n')
    assert examine(m)["trials"][1]["state"].startswith("builds and runs, with NVRTC")


@pytest.mark.gpu
def test_a_real_gpu_runs_the_small_network(command):
    report = json.loads(command("doctor", "--json", status=None).stdout)
    assert report["trials"][1]["state"].startswith("builds and runs, with NVRTC"), report
