"""Programs in the styles of TensorRT 7, 8.6 and 10, compiled with `kiln sdk`: `make test-tensorrt`.

On the CPU they run over a stand-in for the CUDA runtime, and on a GPU over the toolkit's own.
"""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from formats.wire import Uff, caffemodel, field
from graphs import Graph, random

HERE = Path(__file__).parent
KERNEL = random(3, 2, 1, 1)
STANDARDS = {7: "c++11", 8: "c++14", 10: "c++17"}
PROTOTXT = """input: "data" input_shape { dim: 10 dim: 2 dim: 2 dim: 2 }
layer { name: "mix" type: "Convolution" bottom: "data" top: "mixed"
        convolution_param { num_output: 3 kernel_size: 1 bias_term: false } }
layer { name: "relu" type: "ReLU" bottom: "mixed" top: "mixed" }"""

heavy = pytest.mark.tensorrt_cpp


def run(*command, **environment):
    result = subprocess.run(
        list(map(str, command)), env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="session")
def sdk(command, tmp_path_factory):
    environment = os.environ | {"XDG_DATA_HOME": str(tmp_path_factory.mktemp("data"))}
    return lambda *version: Path(command("sdk", *version, env=environment).stdout.strip())


def write_models(folder):
    KERNEL.tofile(folder / "kernel")
    for name, kernel in ("net", KERNEL), ("doubled", 2 * KERNEL):
        g = Graph()
        y = g.Relu(g.Conv(g.input("x", ["n", 2, 2, 2]), kernel, name="mix"))
        onnx.save(g.model(y=y), folder / f"{name}.onnx")
    g = Graph()
    halves = g.Cast(g.input("x", ["n"]), to=TensorProto.FLOAT16)
    thin = g.Thin(halves, domain="own", step=3, plugin_version="2", plugin_namespace="tests")
    onnx.save(g.model(y=thin), folder / "thin.onnx")
    g = Graph()
    onnx.save(
        g.model(y=g.Scale2(g.input("x", [2, 2]), domain="own", factor=5.0)), folder / "scale.onnx"
    )
    (folder / "net.prototxt").write_text(PROTOTXT)
    (folder / "net.caffemodel").write_bytes(caffemodel({"mix": [KERNEL]}))
    sizes = b"".join(field(number, size) for number, size in enumerate([1, 2, 2, 2], 1))
    mean = np.arange(8, dtype=np.float32).tobytes()
    (folder / "mean.binaryproto").write_bytes(sizes + field(5, mean))
    u = Uff()
    u.Input(name="x", shape=[1, 1, 3, 2])
    y = u.Binary("x", np.float32([10, 20]), func="add", name="y")
    (folder / "net.uff").write_bytes(u.file(y))


def compile_and_run(root, version, folder, compiler, **environment):
    write_models(folder)
    compiler = [*compiler, f"-std={STANDARDS[version]}", f"-I{root}/include"]
    links = [f"-L{root}/lib", "-lnvinfer", "-lnvinfer_plugin", "-lnvonnxparser", "-lnvparsers"]
    program, library = folder / "program", folder / "libplugins.so"
    environment["LD_LIBRARY_PATH"] = f"{root}/lib:{os.environ.get('LD_LIBRARY_PATH', '')}"
    run(*compiler, HERE / f"style_{version}.cpp", "-o", program, *links)
    if version == 10:
        run(*compiler, "-shared", HERE / "plugin_library.cpp", "-o", library, *links)
    run(program, folder, library, **environment)
    return library


@heavy
@pytest.mark.parametrize("version", STANDARDS)
@pytest.mark.parametrize("compiler", ["g++", "clang++ -fsanitize=address,undefined"])
def test_a_program_on_the_cpu(sdk, tmp_path, version, compiler):
    flags = ["-Wall", "-Wextra", "-Werror", "-fPIC", "-fvisibility=hidden", f"-I{HERE}/cuda"]
    root, settings = sdk(version), {"CUDA_VISIBLE_DEVICES": "", "UBSAN_OPTIONS": "halt_on_error=1"}
    library = compile_and_run(root, version, tmp_path, [*compiler.split(), *flags], **settings)
    if version == 10 and compiler == "g++":
        plan = f"--loadEngine={tmp_path}/scale.plan"
        brief = "--duration=0", "--warmUp=0", f"--staticPlugins={library}"
        assert "PASSED" in run(root / "bin/trtexec", plan, *brief, **settings)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit")
@pytest.mark.parametrize("version", STANDARDS)
def test_a_program_on_the_gpu(sdk, tmp_path, version):
    compile_and_run(sdk(version), version, tmp_path, ["nvcc", "-Xcompiler", "-fPIC"])


@heavy
def test_a_cmake_project_needs_only_the_path(sdk, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.18)\nproject(own CXX)\n"
        "find_package(TensorRT 8.5 REQUIRED)\nadd_executable(own own.cpp)\n"
        "target_link_libraries(own TensorRT::TensorRT)\n"
    )
    (tmp_path / "own.cpp").write_text(
        "#include <NvInferRuntimeBase.h>\n#include <cstdio>\n"
        'int main() { std::printf("%d %s", getInferLibVersion(), kiln_dtype_name(1)); }\n'
    )
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={sdk(8)}")
    run("cmake", "--build", tmp_path / "build")
    assert run(tmp_path / "build/own") == "8601 float32"


def test_the_folder_is_mended_but_not_rewritten(sdk):
    root = sdk()
    header, library = root / "include/NvInferVersion.h", root / "lib/libnvinfer.so.10"
    assert "#define NV_TENSORRT_MAJOR 10\n" in header.read_text()
    written = header.stat().st_mtime_ns
    library.unlink()
    (root / "include/kiln/kiln.h").write_text("damaged")
    assert sdk(10) == root != sdk(7)
    assert library.exists() and header.stat().st_mtime_ns == written
    assert "KILN_KILN_H" in (root / "include/kiln/kiln.h").read_text()


def test_an_unknown_version_is_refused(command):
    assert "7, 8 or 10" in command("sdk", "9", status=2).stderr
