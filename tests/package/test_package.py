"""What is installed: the library, CMake's and pkg-config's files, and the wheel."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import tensorkiln as kiln
from graphs import Graph

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
PROGRAM = ROOT / "examples/network_api.c"
EDGES = "0 0 5 0 0 2 0 7\n"


def run(*line, **options):
    result = subprocess.run(list(map(str, line)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def check_sdk(command, installation, folder):
    """A TensorRT program and trtexec, each over the library of that installation."""
    environment = os.environ | {"XDG_DATA_HOME": str(folder / "data")}
    environment.pop("PYTHONPATH", None)
    outside = {"cwd": folder, "env": environment}
    sdk = Path(run(command, "sdk", **outside).strip())
    model = f"--onnx={ROOT}/examples/digits/digits.onnx"
    assert "PASSED" in run(sdk / "bin/trtexec", model, "--duration=0", "--warmUp=0", **outside)

    (folder / "own.cpp").write_text(
        "#include <NvInfer.h>\n#include <NvOnnxParser.h>\n#include <cstdio>\n"
        'int main() { std::printf("%d %s", getInferLibVersion(), kiln_version()); }\n'
    )
    flags = f"-I{sdk}/include", f"-L{sdk}/lib", "-lnvinfer", "-lnvonnxparser"
    run("c++", "own.cpp", *flags, "-o", "own", **outside)
    environment["LD_LIBRARY_PATH"] = str(sdk / "lib")
    assert run(folder / "own", **outside) == f"101601 {kiln.__version__}"
    assert all(path.resolve().is_relative_to(installation) for path in sdk.glob("lib/lib*"))


@pytest.fixture(scope="module")
def prefix(build_dir, tmp_path_factory):
    """An installation that was moved afterwards."""
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", build_dir, "--prefix", folder / "before")
    return (folder / "before").rename(folder / "after")


def test_exports_are_those_listed(build_dir):
    listed = (HERE / "exports.txt").read_text().split()
    symbols = run("nm", "--dynamic", "--defined-only", build_dir / "libkiln.so")
    assert sorted(line.split()[-1] for line in symbols.splitlines()) == listed
    assert all(name.startswith("kiln_") for name in listed)


def test_the_library_is_small_and_needs_only_libc(build_dir, tmp_path):
    run("strip", build_dir / "libkiln.so", "-o", tmp_path / "libkiln.so")
    assert (tmp_path / "libkiln.so").stat().st_size < 4_000_000
    needed = re.findall(
        r"NEEDED.*\[(lib\w+)", run("readelf", "--dynamic", build_dir / "libkiln.so")
    )
    assert {"libc"} <= set(needed) <= {"libc", "libm", "libpthread", "libdl"}


def test_the_installed_command_finds_its_library(prefix):
    assert run(prefix / "bin/kiln", "--version") == f"kiln {kiln.__version__}\n"
    assert str(prefix) in run("ldd", prefix / "bin/kiln")


def test_the_installed_sdk(prefix, tmp_path):
    check_sdk(prefix / "bin/kiln", prefix, tmp_path)


def test_find_package(prefix, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.18)
        project(user C)
        find_package(kiln {kiln.__version__} REQUIRED)
        foreach(library kiln kiln_static)
          add_executable(with_${{library}} "{PROGRAM}")
          target_link_libraries(with_${{library}} kiln::${{library}})
        endforeach()
    """)
    run("cmake", "-S", tmp_path, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path)
    assert run(tmp_path / "with_kiln") == run(tmp_path / "with_kiln_static") == EDGES


@pytest.mark.skipif(not shutil.which("pkg-config"), reason="needs pkg-config")
def test_pkg_config(prefix, tmp_path):
    (file,) = prefix.rglob("kiln.pc")
    flags = run("pkg-config", "--cflags", "--libs", file).split()
    run("cc", PROGRAM, *flags, f"-Wl,-rpath,{file.parents[1]}", "-o", tmp_path / "program")
    assert run(tmp_path / "program") == EDGES


def test_the_program_in_the_manual(prefix, tmp_path):
    manual = (ROOT / "docs/c-api.md").read_text()
    (tmp_path / "main.c").write_text(re.search(r"```c\n(.*?)```", manual, re.S)[1])
    g = Graph()
    onnx.save(g.model(y=g.Add(g.input("x", ["n", 3, 224, 224]), 2.0)), tmp_path / "model.onnx")
    (library,) = prefix.rglob("libkiln.so")
    flags = ["-Wall", "-Werror", f"-I{prefix}/include", f"-Wl,-rpath,{library.parent}"]
    run("cc", "main.c", *flags, library, "-o", "main", cwd=tmp_path)
    assert run(tmp_path / "main", cwd=tmp_path).endswith(" gives 2\n")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_gives_the_command_and_the_package(source, tmp_path):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    outside = {"cwd": tmp_path, "env": environment}
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    tools, package = tmp_path / "venv/bin", f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(tools / "pip", "wheel", "--no-deps", ROOT, **outside)
        (package,) = tmp_path.glob("tensorkiln-*-py3-none-*linux*.whl")
    run(tools / "pip", "install", package, **outside)

    run(tools / "kiln", "build", ROOT / "examples/digits/digits.onnx", "-o", "d.plan", **outside)
    (tmp_path / "trtexec").symlink_to(tools / "kiln")
    assert "PASSED" in run(tmp_path / "trtexec", "--loadEngine=d.plan", "--duration=0", **outside)
    program = """
import importlib.util, numpy, tensorkiln
assert not importlib.util.find_spec("tensorrt")
outputs = tensorkiln.load("d.plan").run({"image": numpy.ones((1, 1, 8, 8))})
print(outputs["probabilities"].sum().round(3))
"""
    assert run(tools / "python", "-c", program, **outside) == "1.0\n"
    assert run(tools / "python", "-m", "tensorkiln.trt", "-c", "import tensorrt", **outside) == ""
    check_sdk(tools / "kiln", tmp_path / "venv", tmp_path)
