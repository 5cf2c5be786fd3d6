"""What the zip holds, and programs that are built against it."""

import filecmp
import re
import shutil

import numpy as np
import onnx
import pytest

from graphs import Graph, random
from tensorrt_cpp import test_programs as tensorrt
from windows.wine import BUILT, ROOT, TRIPLE, host, run

pytestmark = pytest.mark.windows
DIGITS = ROOT / "examples/digits"
TOOLCHAIN = ROOT / "cmake/windows/toolchain.cmake"


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("tests/unit/*.c")))
def test_a_c_test(name, tmp_path):
    result = run(BUILT / f"{name}.exe", cwd=tmp_path, env={"CONDA_PREFIX": BUILT / "python"})
    assert "skipped" not in result.stdout


def test_the_dll_exports_the_api_and_needs_only_windows(unzipped):
    imports, exports = host(f"{TRIPLE}-objdump", "-p", unzipped / "bin/kiln.dll").split(
        "Export Tables"
    )
    listed = host(
        "nm", "--dynamic", "--defined-only", "--format=just-symbols", ROOT / "build/libkiln.so"
    )
    assert re.findall(r"^\t\[ *\d+\] (\w+)$", exports, re.M) == sorted(listed.split())
    needed = re.findall(r"DLL Name: (\S+)", imports)
    assert {x for x in needed if not x.startswith("api-ms-win-crt-")} == {
        "KERNEL32.dll",
        "ADVAPI32.dll",
    }


def test_the_demo_compiled_for_microsofts_abi(unzipped, kiln_exe, tmp_path):
    """MinGW's headers and start-up code stand in for Microsoft's, which cannot be had here."""
    mingw = f"/usr/{TRIPLE}"
    target = "--target=x86_64-pc-windows-msvc", "-mno-stack-arg-probe"
    headers = "-isystem", f"{mingw}/include", "-D_UCRT", "-fgnuc-version=12"
    dialect = "-fms-compatibility-version=0", "-fno-ms-compatibility"
    source = f"-I{unzipped}/include", DIGITS / "classify.c"
    host("clang", *target, *headers, *dialect, "-c", *source, "-o", "classify.obj", cwd=tmp_path)
    runtime = [f"{mingw}/lib/lib{name}.a" for name in ("mingw32", "mingwex", "ucrt", "kernel32")]
    runtime += f"{mingw}/lib/crt2.o", host(f"{TRIPLE}-gcc-posix", "-print-libgcc-file-name").strip()
    start = "-lldmingw", "/nodefaultlib", "/entry:mainCRTStartup", "/subsystem:console"
    marks = [f"/alternatename:{name}=__ImageBase" for name in ("__image_base__", "_fltused")]
    own = "classify.obj", unzipped / "lib/kiln.lib", "/out:classify.exe"
    host("lld-link", *start, *marks, *own, *runtime, cwd=tmp_path)

    kiln_exe("build", DIGITS / "digits.onnx", "--shape", "image=1x1x8x8", "-o", tmp_path / "d.plan")
    images = sorted(DIGITS.glob("images/*.pgm"))
    printed = run(tmp_path / "classify.exe", tmp_path / "d.plan", *images, path=[unzipped / "bin"])
    assert re.findall(r"is a (\d)", printed.stdout) == list("0123456789")


def test_a_plugin_finds_the_zip_with_cmake(unzipped, kiln_exe, tmp_path):
    host(
        "cmake",
        "-S",
        ROOT / "examples/plugin",
        "-B",
        tmp_path,
        "--toolchain",
        TOOLCHAIN,
        f"-DCMAKE_PREFIX_PATH={unzipped}",
    )
    host("cmake", "--build", tmp_path)
    (plugin,) = tmp_path.glob("*repeat_rows.dll")
    g = Graph()
    onnx.save(
        g.model(y=g.RepeatRows(g.input("x", [2, 3]), domain="example", times=2)),
        tmp_path / "m.onnx",
    )
    np.save(tmp_path / "x.npy", random(2, 3))
    kiln_exe(
        "run",
        "m.onnx",
        "--plugin",
        plugin.name,
        "--input",
        "x.npy",
        "--output-dir",
        "out",
        cwd=tmp_path,
    )
    np.testing.assert_array_equal(np.load(tmp_path / "out/y.npy"), np.tile(random(2, 3), (2, 1)))


def test_a_tensorrt_program_against_the_sdk_folder(unzipped, tmp_path):
    sdk = unzipped / "tensorrt"
    tensorrt.write_models(tmp_path)
    compiler = [
        f"{TRIPLE}-g++-posix",
        "-std=c++17",
        "-Wall",
        "-Werror",
        "-static",
        f"-I{sdk}/include",
        f"-I{tensorrt.HERE}/cuda",
    ]
    links = [sdk / "lib/nvinfer_10.lib", sdk / "lib/nvonnxparser_10.lib"]
    program, library = tmp_path / "program.exe", tmp_path / "plugins.dll"
    host(*compiler, tensorrt.HERE / "style_10.cpp", "-o", program, *links)
    host(*compiler, "-shared", tensorrt.HERE / "plugin_library.cpp", "-o", library, *links)
    run(program, tmp_path, library, path=[sdk / "lib"])
    brief = "--duration=0", "--warmUp=0", "--staticPlugins=plugins.dll"
    assert (
        "PASSED"
        in run(sdk / "bin/trtexec.exe", "--loadEngine=scale.plan", *brief, cwd=tmp_path).stdout
    )


def files_under(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_the_sdk_folder_is_what_the_command_writes(unzipped, kiln_exe):
    printed = kiln_exe("sdk").stdout.strip()
    assert "\\AppData\\Local\\kiln\\sdk\\" in printed
    written = ROOT / host("winepath", "--unix", printed).strip()
    names = files_under(unzipped / "tensorrt")
    assert files_under(written) == names
    assert filecmp.cmpfiles(written, unzipped / "tensorrt", names, shallow=False)[0] == names
    before = (written / "lib/nvinfer.lib").stat().st_ino
    kiln_exe("sdk")
    assert (written / "lib/nvinfer.lib").stat().st_ino == before
    shutil.rmtree(written.parent)
