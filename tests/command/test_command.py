import json
import os
import signal
import subprocess

import ml_dtypes
import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from graphs import Graph, random

WEIGHTS = random(4, 300)
X = random(2, 3, 4)


@pytest.fixture(scope="module")
def files(tmp_path_factory, command):
    """A folder, with spaces and accents in its name, of good and bad files."""
    folder = tmp_path_factory.mktemp("command") / "mes modèles"
    folder.mkdir()
    g = Graph()
    onnx.save(
        g.model(y=g.MatMul(g.input("x", ["n", 3, 4]), WEIGHTS, name="dense")), folder / "m.onnx"
    )
    g = Graph()
    onnx.save(g.model(y=g.Frobnicate(g.input("x", [1]), name="odd")), folder / "unknown.onnx")
    np.save(folder / "x.npy", X)
    np.save(folder / "narrow.npy", X[:, :2])
    np.save(folder / "integers.npy", X.astype(np.int32))
    np.save(folder / "words.npy", np.array(["a"]))
    np.savez(folder / "x.npz", x=X)
    command(
        "build",
        "m.onnx",
        "-o",
        "m.plan",
        "--device=cpu",
        "--shape",
        "x=1x3x4,2x3x4,8x3x4",
        cwd=folder,
    )
    for name in ("m.onnx", "m.plan", "x.npy", "x.npz"):
        whole = (folder / name).read_bytes()
        (folder / f"cut-{name}").write_bytes(whole[: len(whole) * 2 // 3])
    return folder


def run_one(command, folder, model, x):
    onnx.save(model, folder / "m.onnx")
    np.save(folder / "x.npy", x)
    command("run", "m.onnx", "--device=cpu", "--input", "x.npy", "--output-dir", "out", cwd=folder)
    return {path.name: np.load(path) for path in (folder / "out").iterdir()}


@pytest.mark.parametrize("source", ["m.onnx", "m.plan"])
def test_run(command, files, device, source, tmp_path):
    out = tmp_path / "new/folder"
    command("run", source, "--device", device, "--input", "x=x.npy", "--output-dir", out, cwd=files)
    assert os.listdir(out) == ["y.npy"]
    np.testing.assert_allclose(np.load(out / "y.npy"), X @ WEIGHTS, atol=1e-5, strict=True)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f8", ">f8"])
@pytest.mark.parametrize("order", "CF")
def test_npy_files_as_people_save_them(command, files, tmp_path, version, dtype, order):
    with open(tmp_path / "x.npy", "wb") as file:
        np.lib.format.write_array(file, X.astype(dtype, order), version)
    command(
        "run", files / "m.plan", "--device=cpu", "--input=x=x.npy", "--output-dir=.", cwd=tmp_path
    )
    expected = kiln.load(files / "m.plan", device="cpu").run({"x": X})["y"]
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), expected)


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f8"])
@pytest.mark.parametrize("shape", [(), (0, 2), (5,)])
def test_every_type_passes_through(command, tmp_path, dtype, shape):
    g, x = Graph(), (np.abs(random(*shape)) * 50).astype(dtype)
    outputs = run_one(command, tmp_path, g.model(y=g.input("x", shape, dtype)), x)
    np.testing.assert_array_equal(outputs["y.npy"], x, strict=True)


@pytest.mark.parametrize(
    "dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_narrow_floats_round_as_numpy_does(command, tmp_path, dtype):
    exact = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    x = np.concatenate([exact, exact * np.float32(1 + 2**-11), exact * np.float32(1e-37)])
    g = Graph(opset=21)
    outputs = run_one(
        command, tmp_path, g.model(y=g.input("x", x.shape, dtype)), x.astype(np.float64)
    )
    np.testing.assert_array_equal(outputs["y.npy"], x.astype(dtype).astype(np.float32))


def test_output_names_stay_inside_the_folder_and_apart(command, tmp_path):
    g = Graph()
    x = g.input("x", [1])
    model = g.model(**{"../a": g.Neg(x), ".._a": x})
    outputs = run_one(command, tmp_path, model, np.float32([1]))
    assert outputs == {".._a.npy": -1, ".._a-2.npy": 1}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("build absent.onnx", ["absent.onnx"]),
        ("build cut-m.onnx", ["cut-m.onnx"]),
        ("build unknown.onnx", ["Frobnicate", "odd"]),
        ("build m.onnx --shape q=1x3x4", ['"q"', '"x"']),
        ("build m.onnx --shape x=1x5x4", ['"x"', "5"]),
        ("build m.onnx --device cuda", ["GPU"]),
        ("run absent.plan --input x=x.npy", ["absent.plan"]),
        ("run cut-m.plan --input x=x.npy", ["cut-m.plan"]),
        ("run m.plan --input x=absent.npy", ["absent.npy"]),
        ("run m.plan --input x=cut-x.npy", ["cut-x.npy", "cut off"]),
        ("run m.plan --input x=cut-x.npz", ["cut-x.npz", "cut off"]),
        ("run m.plan --input x=m.onnx", ["m.onnx", "not a .npy"]),
        ("run m.plan --input x=words.npy", ["words.npy"]),
        ("run m.plan --input q=x.npy", ['"q"', '"x"']),
        ("run m.plan --input x=narrow.npy", ["narrow.npy", '"x"', "2x2x4"]),
        ("run m.plan --input x=integers.npy", ['"x"', "int32", "float32"]),
        ("run m.plan", ['"x"']),
        ("run m.plan --input x=x.npy --device cuda", ["GPU"]),
    ],
)
def test_a_failure_gives_one_message_and_no_output(command, files, tmp_path, line, words):
    output = ["-o" if line.startswith("build") else "--output-dir", tmp_path / "out"]
    no_gpu = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    message = command(*line.split(), *output, status=1, cwd=files, env=no_gpu).stderr
    assert message.startswith("kiln: error: ")
    assert message.count("kiln: ") == 1
    assert all(word in message for word in words), message
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "line", ["build m.onnx -o OUT/y.npy", "run m.plan --input x.npy --output-dir OUT"]
)
def test_a_full_disk_leaves_the_old_file(command, files, tmp_path, line):
    resource = pytest.importorskip("resource")

    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    (tmp_path / "y.npy").write_text("old")
    words = [word.replace("OUT", str(tmp_path)) for word in line.split()]
    result = command(*words, "--device=cpu", status=1, cwd=files, preexec_fn=limit_file_size)
    assert "y.npy" in result.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"y.npy": "old"}


@pytest.mark.parametrize(
    ("line", "word"),
    [
        ("bild", "bild"),
        ("build", "MODEL"),
        ("build m.onnx", "-o"),
        ("build m.onnx -o", "value"),
        ("build m.onnx -o m.onnx", "overwrite"),
        ("inspect m.plan --html ./m.plan", "overwrite"),
        ("bench m.onnx --trace m.onnx", "overwrite"),
        ("build m.onnx extra -o p", "extra"),
        ("build m.onnx -o p --fp17", "--fp17"),
        ("build m.onnx -o p --precision fp17", "fp17"),
        ("run m.plan --input x=x.npy --input x=x.npy", "twice"),
        ("bench m.plan --streams many", "many"),
    ],
)
def test_wrong_usage(command, files, line, word):
    assert word in command(*line.split(), status=2, cwd=files).stderr


def test_help(command):
    overview = command("--help").stdout
    for name in ("build", "run", "bench", "inspect"):
        assert name in overview
        page = command(name, "--help").stdout
        assert page.startswith(f"Usage: kiln {name}")
        assert "--precision TYPE" in page
        assert max(map(len, page.splitlines())) <= 100
    assert command("--version").stdout == f"kiln {kiln.__version__}\n"


def test_bench(command, files, device):
    flags = ["--device", device, "--seconds=0", "--streams=2", "--shape=x=5x3x4"]
    report = json.loads(command("bench", files / "m.plan", "--json", *flags).stdout)
    assert report["shapes"] == {"x": [5, 3, 4]}
    assert report["streams"] == 2
    assert report["runs_per_second"] > 0
    for key in ("latency_ms", "latency_with_transfers_ms"):
        assert 0 < report[key]["min"] <= report[key]["median"] <= report[key]["max"]
    assert "x, float32 2x3x4" in command("bench", files / "m.plan", "--seconds=0").stdout


def test_inspect(command, files):
    text = command("inspect", files / "m.plan").stdout
    assert "from 1x3x4 to 8x3x4, tuned for 2x3x4" in text
    assert "dense" in text
    assert (
        json.loads(command("inspect", files / "m.plan", "--json").stdout)["inputs"][0]["name"]
        == "x"
    )


def test_inspect_lists_targets_that_are_not_present(command, files, tmp_path, nvrtc):
    command("build", files / "m.onnx", "-o", tmp_path / "p", "--device=cpu", "--target=sm_86")
    lines = command("inspect", tmp_path / "p", "--device=cpu").stdout.splitlines()
    (targets,) = (line.split()[1:] for line in lines if line.startswith("Targets:"))
    assert sorted(targets) == ["cpu", "sm_86"]


def test_only_a_terminal_gets_a_progress_bar(command, build_dir, files, tmp_path):
    line = ["build", files / "m.onnx", "--device=cpu", "-o", tmp_path / "m.plan"]
    assert not command(*line).stderr
    screen, terminal = pytest.importorskip("pty").openpty()
    subprocess.run([build_dir / "kiln", *line], stderr=terminal, check=True)
    os.close(terminal)
    drawn = os.read(screen, 1 << 16)
    os.close(screen)
    assert b"[" in drawn.replace(b"\033[K", b"")
    assert drawn.endswith(b"\r\033[K")
