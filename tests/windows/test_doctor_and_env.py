"""`kiln doctor` and `kiln env` on made-up Windows machines."""

import json
import shutil

import pytest

from doctor.fakes import CUDNN
from windows.wine import BUILT, compile_dll, run, windows_path

pytestmark = pytest.mark.windows


class Machine:
    def __init__(self, root):
        self.root, self.env = root, {}
        self.old, self.new = self.toolkit("12.1"), self.toolkit("12.4")
        self.path = [self.new / "bin", self.old / "bin"]
        self.env["CUDA_PATH"] = self.new

    def toolkit(self, version):
        folder = self.root / f"Program Files/NVIDIA GPU Computing Toolkit/CUDA/v{version}"
        major, minor = map(int, version.split("."))
        source = f"int cudaRuntimeGetVersion(int *v) {{ *v = {major}0{minor}0; return 0; }}"
        compile_dll(source, folder / f"bin/cudart64_{major}.dll")
        (folder / "bin/nvcc.exe").touch()
        (folder / "version.json").write_text(json.dumps({"cuda": {"version": f"{version}.1"}}))
        self.env[f"CUDA_PATH_V{major}_{minor}"] = folder
        return folder

    def cudnn(self, folder, version):
        major = 9 if version >= 90000 else 8
        compile_dll(CUDNN % (version, 12020), folder / f"cudnn64_{major}.dll")
        if folder not in self.path:
            self.path.append(folder)


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path / "it's $x & 100%PATH% é")


@pytest.fixture
def examine(kiln_exe):
    def findings(m):
        result = kiln_exe("doctor", "--json", "--root", m.root, path=m.path, env=m.env, status=None)
        found = {x["id"]: x for x in json.loads(result.stdout)["findings"] if x["id"] != "no-gpu"}
        assert result.returncode == any(x["severity"] == "fault" for x in found.values())
        assert found.pop("cuda-path-several")["severity"] == "note"
        return found

    return findings


def test_a_healthy_machine(machine, examine):
    machine.cudnn(machine.root / "cudnn", 90500)
    assert examine(machine) == {}


def stray_cudnn(m):
    m.cudnn(m.new / "bin", 90100)
    m.cudnn(m.root / "cudnn", 90500)


def stray_tensorrt(m):
    compile_dll("int getInferLibVersion(void) { return 100300; }", m.new / "bin/nvinfer_10.dll")


def in_the_system_folder(m):
    compile_dll(CUDNN % (90100, 12020), m.root / "Windows/System32/cudnn64_9.dll")


def without_zlib(m):
    m.cudnn(m.root / "cudnn", 8600)
    (m.root / "cudnn/cudnn_cnn_infer64_8.dll").write_bytes(bytes((1 << 20) - 5) + b"zlibwapi.dll")


def old_programs_first(m):
    m.path.reverse()


def old_libraries_first(m):
    m.path.reverse()
    (m.old / "bin/nvcc.exe").unlink()


def new_libraries_first(m):
    m.env["CUDA_PATH"] = m.old
    (m.new / "bin/nvcc.exe").unlink()


def uninstalled(m):
    shutil.rmtree(m.old)


TROUBLES = [
    (stray_cudnn, "library-stray", "fault", "Remove-Item cudnn*.dll"),
    (stray_tensorrt, "library-stray", "warning", "Remove-Item nvinfer*.dll"),
    (in_the_system_folder, "library-stray", "warning", "System32"),
    (without_zlib, "zlibwapi-missing", "fault", "zlib-wapi"),
    (old_programs_first, "cuda-home-mismatched", "fault", 'v12.4" | Invoke-Expression'),
    (old_libraries_first, "library-shadowed", "fault", "$env:PATH = "),
    (new_libraries_first, "path-order", "warning", 'v12.1" | Invoke-Expression'),
    (uninstalled, "cuda-path-stale", "warning", "CUDA_PATH_V12_1"),
]


@pytest.mark.parametrize(("damage", "name", "severity", "fix"), TROUBLES)
def test_a_trouble_is_named_with_its_fix(machine, examine, damage, name, severity, fix):
    damage(machine)
    found = examine(machine)
    assert list(found) == [name]
    assert found[name]["severity"] == severity
    assert fix in found[name]["fix"]


def test_zlib_on_the_path_mends_it(machine, examine):
    without_zlib(machine)
    (machine.old / "bin/zlibwapi.dll").touch()
    assert examine(machine) == {}


def test_pips_command_examines_its_python_and_tries_the_driver(python):
    doubles = BUILT / "cuda_double"
    settings = {"KILN_NVRTC": doubles / "libnvrtc_double.dll"}
    result = run(
        BUILT / "python/Scripts/kiln.exe", "doctor", "--json", path=[doubles], env=settings
    )
    report = json.loads(result.stdout)
    assert [(x["name"], x["state"][:15]) for x in report["trials"]] == [
        ("cpu", "builds and runs"),
        ("cuda:0", "builds and runs"),
    ]
    assert [x["name"] for x in report["python"]] == ["python", "onnxruntime"]
    assert [x["name"] for x in report["libraries"]] == ["NVRTC"]


def test_env_in_cmd(unzipped, tmp_path):
    """The name is in ASCII, as Wine's cmd has no code page without a console."""
    machine = Machine(tmp_path / "it's & 100%PATH%")
    tensorrt = machine.root / "TensorRT-10.3.0.26"
    compile_dll("int x;", tensorrt / "lib/nvinfer_10.dll")
    shutil.copytree(unzipped / "bin", machine.root, dirs_exist_ok=True)
    step = """for /f "delims=" %%i in ('kiln env {} --root . --shell cmd') do @set "%%i" """
    shown = [f"set {start}" for start in ("PATH", "CUDA", "KILN", "CMAKE")]

    def after(*commands):
        lines = "@echo off", *(step.format(words).strip() for words in commands), *shown
        (machine.root / "try.bat").write_text("\r\n".join(lines))
        settings = {"cwd": machine.root, "path": machine.path, "env": machine.env, "status": None}
        printed = run("cmd", "/c", "try.bat", **settings).stdout
        return dict(line.split("=", 1) for line in printed.splitlines() if "=" in line)

    before, chosen = after(), after("use 12.4 --tensorrt 10", "use 12.1")
    assert chosen["CUDA_PATH"] == windows_path(machine.old)
    added = map(windows_path, [tensorrt / "lib", tensorrt / "bin", machine.old / "bin"])
    assert chosen["PATH"] == ";".join([*added, before["PATH"]])
    assert after("use 12.1 --tensorrt 10", "reset") == before


def test_env_speaks_powershell_in_ascii(kiln_exe, machine):
    lines = kiln_exe(
        "env", "use", "12.1", "--root", machine.root, path=machine.path, env=machine.env
    ).stdout
    spelt = (
        windows_path(machine.old)
        .replace("$", "`$")
        .replace("é", "$([char]::ConvertFromUtf32(0xE9))")
    )
    assert f'$env:CUDA_PATH = "{spelt}";\n' in lines
    assert lines.isascii()
