"""What people type and give at first: each has the clean result, or a message naming the cause."""

import io
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from graphs import Graph, random

ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "examples/digits/digits.onnx"
QUICK = {"device": "cpu", "optimization_level": 0}
QUICKLY = ["--device=cpu", "--optimization-level=0"]
SAMPLES = [
    random(2, 1, 8, 8, seed=i).astype(np.float16).astype(np.float32) * (i + 1) for i in range(3)
]


def identity(shape, dtype=np.float32, name="x"):
    g = Graph()
    return g.model(y=g.input(name, shape, dtype))


def difference():
    g = Graph()
    return g.model(y=g.Sub(g.input("a", ["n"]), g.input("b", ["n"])))


@pytest.fixture
def run(command, tmp_path):
    """The output y of `kiln run` in a folder that is also the home one; or else its message."""

    def run(model, *flags, status=0):
        onnx.save(model, tmp_path / "m.onnx")
        env = {**os.environ, "HOME": str(tmp_path), "KILN_PYTHON": sys.executable}
        line = ["run", "~/m.onnx", *QUICKLY, "--output-dir=~/out", *flags]
        result = command(*line, status=status, cwd=tmp_path, env=env)
        return result.stderr if status else np.load(tmp_path / "out/y.npy")

    return run


# Shapes and flags


@pytest.mark.parametrize(
    "shape",
    [
        *("x=2,3,5,4", "x:2x3x5x4", "2x3x5x4", "2,3,5,4", "x:[2,3,5,4]", "x=(2, 3, 5, 4)"),
        *("x=2X3X5X4", (2, 3, 5, 4), [2, 3, 5, 4], np.array([2, 3, 5, 4]), {"x": "2,3,5,4"}),
    ],
)
def test_spellings_of_a_shape(shape):
    engine = kiln.build(identity(["n", 3, "h", "w"]), shapes=shape, **QUICK)
    assert engine.inputs["x"].shape == (2, 3, 5, 4)


@pytest.mark.parametrize(
    "shape", ["1x3,2x3,4x3", "x:0:[1,3],[2,3],[4,3]", ((1, 3), (2, 3), (4, 3))]
)
def test_spellings_of_a_range(shape):
    engine = kiln.build(identity(["n", 3], name="x:0"), shapes=shape, **QUICK)
    (profile,) = engine.describe()["inputs"][0]["profiles"]
    assert [profile[key] for key in ("min", "opt", "max")] == [[1, 3], [2, 3], [4, 3]]


@pytest.mark.parametrize(
    ("axes", "shape", "expected"),
    [
        ("chw", "x=3,8,8", (3, 8, 8)),
        ("chw", "*=3,8,8", (3, 8, 8)),
        ("hwc", "8,8,3", (8, 8, 3)),
        ("n", "x=3,8,8", (-1,)),
    ],
)
def test_three_numbers_are_a_range_only_for_one_axis(axes, shape, expected):
    assert kiln.build(identity(list(axes)), shapes=shape, **QUICK).inputs["x"].shape == expected


@pytest.mark.parametrize(
    ("model", "shape", "cause"),
    [
        (identity(["n", 3, 8, 8]), "x=3,8,8", "has 3; is the batch axis missing"),
        (identity(["n", 3, 8, 8]), "x=1x8x8x3", "order of axes.*NCHW"),
        (identity(["n", "h", "w", 3]), "x=1x3x8x8", "order of axes.*NHWC"),
        (identity([3, "h", "w"]), "x=8x8x3", "order of axes"),
        (identity([1, 3, 8, 8]), "x=2x3x8x8", "export the model"),
        (identity(["n", 3, 8, 8]), {"x": (None, 3, 8, 8)}, "a size that varies needs"),
        (identity(["n", 3, 8, 8]), "x=-1x3x8x8", "a size that varies needs"),
        (identity(["n"]), "x=4,2,8", "MIN <= OPT <= MAX"),
        (difference(), (4,), 'several inputs, such as "a" and "b"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_shape_is_explained(model, shape, cause):
    with pytest.raises(kiln.Error, match=cause):
        kiln.build(model, shapes=shape, **QUICK)


@pytest.mark.parametrize("shape", ["2,3,4", "x:2x3x4", "x=[2,3,4]"])
def test_bench_runs_a_plan_at_a_shape_however_it_is_spelt(command, tmp_path, shape):
    kiln.build(identity(["n", 3, "w"]), **QUICK).save(tmp_path / "p")
    line = ["bench", tmp_path / "p", "--device=cpu", "--json", "--seconds=0", "--shape", shape]
    assert json.loads(command(*line).stdout)["shapes"] == {"x": [2, 3, 4]}


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        *((name, "fp16") for name in ("float16", "half", "FP16", np.float16, np.dtype("f2"))),
        *((name, "fp32") for name in ("float32", "float", np.float32)),
        ("bfloat16", "bf16"),
    ],
)
def test_spellings_of_a_precision(given, meant):
    assert kiln.build(identity([1]), precision=given, **QUICK).describe()["precision"] == meant


@pytest.mark.parametrize(("flags", "meant"), [("--fp16", "fp16"), ("--int8 --fp16", "fp16+int8")])
def test_precisions_as_flags(command, flags, meant):
    line = ["inspect", DIGITS, *QUICKLY, "--json", "--calibration_method=invent", *flags.split()]
    assert json.loads(command(*line).stdout)["precision"] == meant


def test_gpu_means_cuda(command):
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    gpu, cuda = (
        command("inspect", DIGITS, "--device", name, status=1, env=env)
        for name in ("gpu:0", "cuda:0")
    )
    assert gpu.stderr == cuda.stderr


def test_help(command):
    assert command("help").stdout == command("--help").stdout
    assert command("help", "build").stdout == command("build", "--help").stdout
    assert "--timing-cache" in command("help", "build").stdout
    for name in ("run", "bench", "inspect", "check"):
        page = command("help", name).stdout
        assert "--timing-cache" not in page
        assert "kiln build --help" in page


def test_a_build_for_an_absent_card_says_so(command, tmp_path, nvrtc):
    onnx.save(difference(), tmp_path / "m.onnx")
    built = command("build", "m.onnx", "-o", "p", *QUICKLY, "--target=sm_86", cwd=tmp_path).stdout
    assert "for sm_86, and" in built.splitlines()[-1]


def test_inspect_lists_an_absent_cards_kernels(command, tmp_path, nvrtc):
    g = Graph()
    model = g.model(y=g.Gate(g.input("x", [2, 6]), name="gate", domain="example"))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, [2, 3]))
    plugin = ROOT / "examples/plugin/gate.cu"
    kiln.build(model, target="sm_86", plugin=plugin, **QUICK).save(tmp_path / "p")
    line = ["inspect", tmp_path / "p", "--device=cpu", "--target"]
    assert "gate" in command(*line, "8.6").stdout.partition("Kernels for sm_86")[2]
    assert "no program for sm_89" in command(*line, "sm_89", status=1).stderr


def test_python_expands_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "m.onnx").write_bytes(DIGITS.read_bytes())
    options = {"precision": "int8", "calibration": SAMPLES, "calibration_cache": "~/ranges"}
    kiln.build("~/m.onnx", **options, **QUICK).save(Path("~/m.plan"))
    assert list(kiln.load("~/m.plan", device="cpu").inputs) == ["image"]
    assert sorted(os.listdir(tmp_path)) == ["m.onnx", "m.plan", "ranges"]


# Inputs


@pytest.mark.parametrize(
    "value", ["x=~/dir/a=b.npy", "dir/a=b.npy", "x=dir/a=b.npy", "~/dir/a=b.npy"]
)
def test_paths_of_inputs(run, tmp_path, value):
    (tmp_path / "dir").mkdir()
    np.save(tmp_path / "dir/a=b.npy", random(3))
    np.testing.assert_array_equal(run(identity([3]), "--input", value), random(3))


@pytest.mark.parametrize(("given", "wanted"), [("f2", "f4"), ("f4", "f2"), ("f4", "f8")])
def test_any_float_serves_for_another(run, tmp_path, given, wanted):
    x = random(3).astype(given)
    np.save(tmp_path / "x.npy", x)
    y = run(identity([3], wanted), "--input=x.npy")
    np.testing.assert_array_equal(y, x.astype(wanted), strict=True)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_archives(run, tmp_path, save):
    a, b = random(5), random(5, seed=1)
    save(tmp_path / "all.npz", b=b, a=a, label=np.arange(2), title="words")
    save(tmp_path / "one.npz", a)
    np.testing.assert_array_equal(run(difference(), "--input=all.npz"), a - b)
    np.testing.assert_array_equal(
        run(difference(), "--input=a=one.npz", "--input=b=all.npz"), a - b
    )
    np.testing.assert_array_equal(run(identity([5]), "--input=one.npz"), a)
    assert 'lacks input "x": it has "b", "a"' in run(identity([5]), "--input=x=all.npz", status=1)


@pytest.mark.parametrize(("level", "count"), [(0, 70_000), (1, 70_000), (9, 70_000), (9, 0)])
def test_every_kind_of_compressed_block(run, tmp_path, monkeypatch, level, count):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1000)
    x = (random(count) * np.linspace(0, 40, count)).astype(np.int16)
    file = io.BytesIO()
    np.save(file, x)
    with zipfile.ZipFile(tmp_path / "x.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=level) as zip:
        zip.writestr("x.npy", file.getvalue())
    np.testing.assert_array_equal(run(identity([count], np.int16), "--input=x.npz"), x)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_archive_is_refused(run, tmp_path, save):
    save(tmp_path / "x.npz", x=random(500))
    whole = (tmp_path / "x.npz").read_bytes()
    for broken in (whole[:-30], whole[:900] + bytes([whole[900] ^ 1]) + whole[901:]):
        (tmp_path / "x.npz").write_bytes(broken)
        assert "x.npz: the archive is damaged" in run(identity([500]), "--input=x.npz", status=1)


@pytest.fixture
def pixels(tmp_path):
    image = pytest.importorskip("PIL.Image")
    pixels = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    image.fromarray(pixels).save(tmp_path / "my photo.PNG")
    return pixels


def test_an_image_takes_the_inputs_layout(run, pixels):
    photo = "--input=my photo.PNG"
    planes = run(identity(["n", 3, "h", "w"]), photo)
    np.testing.assert_allclose(planes, pixels.transpose(2, 0, 1)[None] / 255, rtol=1e-6)
    np.testing.assert_array_equal(
        run(identity([6, 8, 3], np.uint8), photo, "--channels=BGR"), pixels[..., ::-1]
    )
    np.testing.assert_array_equal(
        run(identity([1, 3, 6, 8]), photo, "--image-input=x=0:1"), pixels.transpose(2, 0, 1)[None]
    )


def test_an_image_is_prepared_as_for_calibration(run, pixels, tmp_path):
    (expected,) = kiln.ImageFolder(
        tmp_path, (4, 4), mean=127.5, scale=1 / 128, resize="crop", channels="L"
    )
    y = run(
        identity([1, 1, 4, 4]), "--input=x=my photo.PNG", "--pixels=127.5:1/128", "--resize=crop"
    )
    np.testing.assert_array_equal(y, expected)


def test_an_image_that_cannot_serve_is_explained(run, pixels, tmp_path):
    (tmp_path / "cut.jpg").write_bytes(b"\xff\xd8\xff")
    assert "cut.jpg" in run(identity([1, 3, 4, 4]), "--input=cut.jpg", status=1)
    assert "1 or 3 channels" in run(identity([1, 7, 4, 4]), "--input=my photo.PNG", status=1)
    assert "MEAN:SCALE" in run(
        identity([1, 3, 4, 4]), "--input=my photo.PNG", "--pixels=255", status=1
    )


# Calibration


def ranges_from(samples, cache):
    cache.unlink(missing_ok=True)
    kiln.build(DIGITS, precision="int8", calibration=samples, calibration_cache=cache, **QUICK)
    return cache.read_bytes()


@pytest.fixture(scope="module")
def clean_ranges(tmp_path_factory):
    return ranges_from(SAMPLES, tmp_path_factory.mktemp("clean") / "cache")


@pytest.fixture
def sample_paths(tmp_path):
    names = ("0.NPZ", "b/1 один.npy", "b/c/2.Npz")
    paths = [tmp_path / "мои данные" / name for name in names]
    paths[2].parent.mkdir(parents=True)
    with paths[0].open("wb") as first, paths[2].open("wb") as last:
        np.savez(first, image=SAMPLES[0], label=np.arange(2))
        np.save(paths[1], SAMPLES[1].astype(np.float16))
        np.savez_compressed(last, SAMPLES[2])
    (paths[2].parent / "loop").symlink_to(paths[0].parent)
    return paths


@pytest.mark.parametrize("newline", [None, "\n", "\r\n", " \r\n\r\n"])
def test_folders_and_lists_of_samples(command, tmp_path, sample_paths, clean_ranges, newline):
    source = sample_paths[0].parent
    if newline:
        lines = [sample_paths[0].name, str(sample_paths[1]), "./b/c/2.Npz", ""]
        source = source / "список 1.TXT"
        source.write_bytes(newline.join(lines).encode("utf-8" if newline == "\n" else "utf-8-sig"))
    assert ranges_from(source, tmp_path / "cache") == clean_ranges
    flags = ["--int8", "--calibration", source, "--calibration-cache", tmp_path / "other"]
    command("inspect", DIGITS, *QUICKLY, *flags)
    assert (tmp_path / "other").read_bytes() == clean_ranges


def test_samples_as_python_has_them(tmp_path, sample_paths, clean_ranges):
    labels = np.arange(2)
    for samples in (
        sample_paths,
        map(str, sample_paths),
        [[x, labels] for x in SAMPLES],
        [(x, x) for x in SAMPLES],
        [[x] for x in SAMPLES],
        [({"image": x}, labels) for x in SAMPLES],
    ):
        assert ranges_from(samples, tmp_path / "cache") == clean_ranges


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"absent.npy\n", "lists absent.npy, which"),
        (b"a.png", "ImageFolder"),
        (b"\n", "is empty"),
        ("a.npy".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_wrong_list_is_explained(command, tmp_path, text, cause):
    (tmp_path / "list.txt").write_bytes(text)
    (tmp_path / "a.png").write_bytes(b"\x89PNG")
    with pytest.raises(kiln.Error, match=cause):
        ranges_from(tmp_path / "list.txt", tmp_path / "cache")
    assert (
        cause in command("inspect", DIGITS, "--calibration", tmp_path / "list.txt", status=1).stderr
    )


def test_a_list_of_images(tmp_path, pixels):
    (tmp_path / "list.txt").write_bytes("\r\nmy photo.PNG\r\n".encode("utf-8-sig"))
    (batch,) = kiln.ImageFolder(tmp_path / "list.txt", (6, 8), mean=0, scale=1, layout="NHWC")
    np.testing.assert_array_equal(batch[0], pixels)


def test_a_calibration_cache_as_editors_save_it(tmp_path, clean_ranges):
    def outputs(path, content):
        path.write_bytes(content)
        engine = kiln.build(DIGITS, precision="int8", calibration_cache=path, **QUICK)
        return engine.run({"image": SAMPLES[0]})

    edited = b"\xef\xbb\xbf\r\n" + clean_ranges.replace(b"\n", b"\r\n\r\n")
    np.testing.assert_equal(
        outputs(tmp_path / "範囲 1.CACHE", edited), outputs(tmp_path / "clean", clean_ranges)
    )


@pytest.mark.parametrize("name", ["a\nb", "a\rb", " a ", "a: 1"])
def test_the_cache_keeps_any_name(tmp_path, name):
    g, x = Graph(), {name: random(8, 64)}
    model = g.model(y=g.MatMul(g.input(name, [8, 64]), random(64, 64)))
    options = {"precision": "int8", "calibration_cache": tmp_path / "cache", **QUICK}
    first, second = kiln.build(model, calibration=[x], **options), kiln.build(model, **options)
    assert "int8" in [kernel["precision"] for kernel in second.describe()["kernels"]]
    np.testing.assert_equal(first.run(x), second.run(x))


# Models


def prefaced(engine):
    return (11).to_bytes(4, "little") + b'{"task": 1}' + engine


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (prefaced(b"ftrt\0\0\0\0"), "TensorRT engine that Ultralytics"),
        (prefaced(b"KILNPLAN"), "plan behind Ultralytics"),
        (b"2\r\nconv.weight 2 3f800000 3f800000\r\n", ".wts"),
        (b"\n\x10\n\x01x\x12\x0bPlaceholder", "frozen TensorFlow"),
        (b'node {\n  name: "x"\n}', "TensorFlow graph as text"),
        (b'name: "m"\nplatform: "tensorrt_plan"\n', "Triton"),
        (b"# YOLO\n[net]\nbatch=1\n", "Darknet"),
        (b'# Solver\nnet: "train.prototxt"\n', "Caffe solver"),
        (b"base_lr: 0.01\n", "Caffe solver"),
        (b'<?xml version="1.0"?>\n<net name="m">', "OpenVINO"),
        ('name: "m"'.encode("utf-16"), "UTF-16"),
        ('name: "m"\ninput： "x"'.encode(), r'line 2: .* not "：" \(U\+FF1A\)'),  # noqa: RUF001
        (b'name: "m"\n\xa0input: "x"', "line 2: .*0xA0"),
    ],
)
def test_a_file_that_is_no_model_is_named(content, cause):
    with pytest.raises(kiln.Error, match=cause):
        kiln.build(content, **QUICK)


PROTOTXT = """name: "net"
input: "x"
input_shape { dim: 1 dim: 3 }
# The only layer
layer { name: "relu" type: 'ReLU' bottom: "x" top: "y" }
"""


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff\r\n" + PROTOTXT.replace("\n", "\r\n\r\n"),
        PROTOTXT.replace(" ", "\xa0").replace("\n", "\n\u3000\u200b"),
        PROTOTXT.replace(' "', " \u201c")
        .replace('"', "\u201d")
        .replace(" '", " \u2018")
        .replace("'", "\u2019"),
    ],
)
def test_a_prototxt_as_people_save_it(tmp_path, text):
    (tmp_path / "моя сеть.PROTOTXT").write_bytes(text.encode())
    engine = kiln.build(tmp_path / "моя сеть.PROTOTXT", **QUICK)
    assert engine.run({"x": np.float32([[-1, 0, 2]])})["y"].tolist() == [[0, 0, 2]]


def test_external_data_that_is_an_lfs_pointer(tmp_path):
    g = Graph()
    model = g.model(y=g.Add(g.input("x", [4]), random(4)))
    onnx.save(
        model, tmp_path / "m.onnx", save_as_external_data=True, location="w", size_threshold=0
    )
    (tmp_path / "w").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    with pytest.raises(kiln.Error, match='"w" is a Git LFS pointer'):
        kiln.build(tmp_path / "m.onnx", **QUICK)


def test_a_saved_model_is_named(tmp_path):
    graph = b"\n\x07\x22\x05serve\x12\x00"
    (tmp_path / "saved_model.pb").write_bytes(b"\x08\x01\x12" + bytes([len(graph)]) + graph)
    with pytest.raises(kiln.Error, match="TensorFlow SavedModel"):
        kiln.build(tmp_path / "saved_model.pb", **QUICK)


def test_a_squeeze_of_open_sizes_runs_at_any():
    g = Graph()
    engine = kiln.build(g.model(y=g.Squeeze(g.input("x", ["n", 1, 3]))), **QUICK)
    assert [engine.run({"x": random(n, 1, 3)})["y"].shape for n in (1, 2)] == [(3,), (2, 3)]


# Reports


def test_json_is_valid_whatever_the_names(command, tmp_path):
    name = b"\xff\n\xc3\xa9\xed\xa0\x80\xe2"
    g, blank = Graph(), "n" * len(name)
    proto = g.model(**{f"{blank}y": g.Relu(g.input(blank, [2]), name=f"{blank}r")})
    model = proto.SerializeToString().replace(blank.encode(), name)
    (tmp_path / "m.onnx").write_bytes(model)
    line = ["bench", "m.onnx", *QUICKLY, "--json", "--seconds=0", "--trace=trace.json"]
    shapes = json.loads(command(*line, cwd=tmp_path).stdout)["shapes"]
    assert list(shapes) == [name.decode(errors="replace")]
    assert json.loads((tmp_path / "trace.json").read_text("utf-8"))
    exports = [f"--export{kind}={kind}.json" for kind in ("Output", "Profile", "LayerInfo")]
    flags = ["--onnx=m.onnx", "--duration=0", "--warmUp=0", "--iterations=1", *exports]
    command(
        "exec",
        *flags,
        cwd=tmp_path,
        errors="replace",
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
    )
    assert all(json.loads(path.read_text("utf-8")) for path in tmp_path.glob("*.json"))


def test_check_blames_the_layer_where_the_error_jumps(monkeypatch):
    """Rounding to FP16 passes the limit at once, and a sine of a large phase magnifies it."""
    g = Graph()
    early = g.Cast(g.MatMul(g.input("x", [8, 16]), random(16, 16), name="early"), to=1)
    phase = g.MatMul(early, random(16, 16) * 3000, name="phase")
    model = g.model(early=early, phase=phase, y=g.Sin(phase, name="wave"))
    report = kiln.check(model, precision="bf16", max_error=1e-5, **QUICK)
    assert report.layer == "wave"
    assert "jumps" in report.fault
    assert "early" in report.fault


@pytest.mark.parametrize(("given", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_check_turns_off_telemetry_before_it_imports_onnxruntime(tmp_path, given, expected):
    (tmp_path / "onnxruntime.py").write_text(
        "import os; raise SystemExit(os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    env = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    code = f"import tensorkiln as k; k.check({str(DIGITS)!r}, reference='onnxruntime', **{QUICK})"
    result = subprocess.run(
        [sys.executable, "-c", code], env=env | given, cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stderr == f"{expected}\n"


def test_the_wheels_command_hands_on_its_python(monkeypatch):
    from tensorkiln import __main__

    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(__main__, "become", lambda *_: None)
    __main__.main()
    assert os.environ["KILN_PYTHON"] == sys.executable


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(ROOT.glob("examples/**/*.py")) if "sys.argv" in path.read_text()],
    ids=lambda path: path.name,
)
def test_an_example_with_no_arguments_says_how_it_is_run(path):
    result = subprocess.run([sys.executable, path], capture_output=True, text=True)
    if "ModuleNotFoundError" in result.stderr:
        pytest.skip(result.stderr.splitlines()[-1])
    assert result.returncode == 1
    assert path.name in result.stderr
    assert "Traceback" not in result.stderr
