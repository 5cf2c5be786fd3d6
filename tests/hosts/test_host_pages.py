"""Each host's page of the manual, run as it is written: in the checkout, and from the wheel."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SERVER = os.environ.get("KILN_TEST_TRITON")
LOCAL = "--http-address=127.0.0.1 --allow-grpc=false --allow-metrics=false"
LOCAL += " --allow-sagemaker=false --allow-vertex-ai=false"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S)


def output_of(script):
    command = [ROOT / "tests/hosts/isolated", "sh", "-ec", script]
    return subprocess.check_output(command, text=True, timeout=300).splitlines()[-1]


def python(program):
    return f"python -c {shlex.quote(program)}"


def follow_onnxruntime():
    (program,) = blocks("onnxruntime", "python")
    program += "print(session.get_providers()[0], probabilities.sum().round(3))"
    assert output_of(python(program)) == "KilnExecutionProvider 1.0"


def follow_triton():
    (commands,), (program,) = blocks("triton", "sh"), blocks("triton", "python")
    commands = commands.replace("tritonserver", f"{shlex.quote(SERVER)} {LOCAL} >&2").rstrip()
    wait = "until ss -Hltn | grep -q :8000; do kill -0 $!; sleep 0.1; done"
    client = python(program + "print(probabilities.sum().round(3))")
    assert output_of(f"{commands} &\n{wait}\n{client}") == "1.0"


def follow_torch():
    start = "import torch, warnings; module = torch.nn.Linear(3, 2).eval(); x = torch.randn(8, 3)\n"
    start += "warnings.filterwarnings('error', module='tensorkiln')\n"
    check = "print(bool((y - module(x)).abs().max() < 1e-2))"
    assert output_of(python(start + blocks("pytorch", "python")[0] + check)) == "True"


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    if not SERVER:
        pytest.skip("run make test-hosts")
    shutil.copy(ROOT / "examples/digits/digits.onnx", tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("follow", [follow_onnxruntime, follow_triton])
def test_in_the_checkout(follow, build_dir, monkeypatch):
    for folder in Path(sys.executable).parent, build_dir:
        monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    follow()


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT], cwd=folder, check=True
    )
    return next(folder.glob("*.whl"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("follow", "packages"),
    [
        (follow_onnxruntime, ["{}[onnxruntime]"]),
        (follow_triton, ["{}", "tritonclient[http]"]),
        (follow_torch, ["{}[torch]"]),
    ],
    ids=["onnxruntime", "triton", "torch"],
)
def test_from_the_wheel(follow, packages, wheel, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    subprocess.run([sys.executable, "-m", "venv", "venv"], check=True)
    monkeypatch.setenv("PATH", str(tmp_path / "venv/bin"), prepend=os.pathsep)
    wanted = [package.format(wheel) for package in packages]
    subprocess.run(["pip", "install", "--quiet", "--no-compile", *wanted], check=True)
    follow()
