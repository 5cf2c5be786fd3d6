"""`kiln env` in real shells."""

import shutil
import subprocess

import pytest

from doctor.fakes import Machine

WATCHED = ("PATH", "LD_LIBRARY_PATH", "CUDA_HOME", "CMAKE_PREFIX_PATH", "KILN_ENV")


@pytest.fixture
def machine(tmp_path):
    m = Machine(tmp_path / 'it\'s a "$HOME" `folder` \\ *')
    m.old, m.new = m.toolkit("11.8"), m.toolkit("12.2")
    m.link("12.2")
    m.tensorrt = m.write("opt/TensorRT-8.6.1.6/lib/libnvinfer.so.8.6.1", "").parents[1]
    m.environment["PATH"] = "/usr/bin:/bin"
    return m


@pytest.fixture(params=["bash", "zsh", "fish"])
def after(request, machine, build_dir):
    """The variables after each of the `kiln env` commands has been applied in one shell."""
    shell = shutil.which(request.param)
    if not shell:
        pytest.skip(f"needs {request.param}")
    step = '"$KILN" env {} --root "$ROOT"'
    step = step + " | source" if request.param == "fish" else f'eval "$({step})"'

    def run(*commands):
        script = "; ".join([*map(step.format, commands), "/usr/bin/env -0"])
        environment = machine.environment | {
            "KILN": str(build_dir / "kiln"),
            "ROOT": str(machine.root),
        }
        output = subprocess.check_output(
            [shell, "-c", script], env=environment, text=True, stdin=subprocess.DEVNULL
        )
        return dict(x.split("=", 1) for x in output.split("\0") if x.startswith(WATCHED))

    return run


def test_a_choice_replaces_the_one_before(machine, after):
    variables = after("use 12 --tensorrt 8.6", "use 11.8")
    assert variables["CUDA_HOME"] == str(machine.old)
    assert variables["PATH"] == f"{machine.tensorrt}/bin:{machine.old}/bin:{after()['PATH']}"
    assert variables["LD_LIBRARY_PATH"] == f"{machine.tensorrt}/lib:{machine.old}/lib64"
    assert variables["CMAKE_PREFIX_PATH"] == f"{machine.tensorrt}:{machine.old}"
    assert after("use 11.8", "use 12.2", "use 11.8") == after("use 11.8")
    assert (
        after("use 11.8.0 --tensorrt 8.6.1.6")["CMAKE_PREFIX_PATH"]
        == variables["CMAKE_PREFIX_PATH"]
    )


@pytest.mark.parametrize("own", ["nothing", "empty", "toolkit"])
def test_switching_back_restores_the_variables(machine, after, own):
    if own == "empty":
        machine.environment |= {"LD_LIBRARY_PATH": "", "CUDA_HOME": ""}
    if own == "toolkit":
        machine.prepend("PATH", "usr/local/cuda/bin")
        machine.environment["CUDA_HOME"] = str(machine.root / "usr/local/cuda")
        machine.environment["LD_LIBRARY_PATH"] = f"/mine:{machine.new}/lib64:{machine.old}/lib64"
        assert after("use 11.8", "use 12.2") == after()
    assert after("use 11.8", "use --tensorrt 8", "use 12.2", "reset") == after()


def test_the_list_marks_the_toolkit_in_use(machine, command):
    machine.prepend("PATH", "usr/local/cuda/bin")
    lines = command(
        "env", "list", "--root", machine.root, env=machine.environment
    ).stdout.splitlines()
    assert [line.split("/")[0].split() for line in lines] == [
        ["*", "CUDA", "12.2"],
        ["CUDA", "11.8"],
        ["TensorRT", "8.6.1"],
    ]


def test_a_missing_version_changes_nothing(machine, command):
    result = command("env", "use", "1", "--root", machine.root, env=machine.environment, status=1)
    assert not result.stdout
    assert "CUDA 1 was not found (found: 12.2, 11.8)" in result.stderr
