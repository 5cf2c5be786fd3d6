"""Calibration as users reach it: from Python, from the command, and through TensorRT's cache."""

import logging
import struct

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from graphs import Graph, onnxruntime_outputs, random, relative_error

SAMPLES = [{"x": random(2, 3, 16, 16, seed=seed)} for seed in range(4)]
UNSEEN = {"x": random(2, 3, 16, 16, seed=9)}


def network(batch="n"):
    g = Graph()
    x, channels = g.input("x", [batch, 3, 16, 16]), 3
    for i in range(3):
        weights = random(64, channels, 3, 3, seed=i) / 2 / channels**0.5
        x, channels = g.Relu(g.Conv(x, weights, random(64) / 4, pads=[1] * 4), name=f"relu:{i}"), 64
    return g.model(y=x)


MODEL = network()


def build(model=MODEL, device="cpu", **options):
    return kiln.build(model, device=device, precision="int8", optimization_level=0, **options)


def result(engine):
    return engine.run(UNSEEN)["y"]


def ranges_in(path):
    entries = (line.rpartition(": ") for line in path.read_text().splitlines()[1:])
    return {name: 127 * struct.unpack(">f", bytes.fromhex(bits))[0] for name, _, bits in entries}


@pytest.fixture(scope="module")
def cached(tmp_path_factory):
    """A cache's text, and the result of the build that wrote it."""
    path = tmp_path_factory.mktemp("calibration") / "ranges.cache"
    expected = result(build(calibration=SAMPLES, calibration_cache=path))
    return path.read_text(), expected


def test_a_simulation_stays_one_when_it_is_saved():
    simulated = build(calibration=SAMPLES, simulate_quantization=True)
    loaded = kiln.load(simulated.to_bytes(), device="cpu")
    assert not any(
        "int8" in row.precision and "conv" in row.operations for row in loaded.profile(UNSEEN)
    )
    np.testing.assert_array_equal(result(loaded), result(simulated))
    assert 2e-3 < relative_error(result(loaded), onnxruntime_outputs(MODEL, UNSEEN)["y"]) < 3e-2


@pytest.mark.parametrize("method", ["mse", "entropy", "minmax", "percentile"])
def test_a_calibrated_plan_runs_in_int8_near_fp32(device, method):
    shapes = {"x": ((1, 3, 16, 16), (256, 3, 16, 16), (256, 3, 16, 16))}
    engine = build(
        device=device, shapes=shapes, calibration=iter(SAMPLES), calibration_method=method
    )
    engine = kiln.load(engine.to_bytes(), device=device)
    assert sum("int8" in row.precision for row in engine.profile(UNSEEN)) == 2
    assert 2e-3 < relative_error(result(engine), onnxruntime_outputs(MODEL, UNSEEN)["y"]) < 3e-2


def test_each_method_chooses_its_own_range(tmp_path):
    g = Graph()
    model = g.model(y=g.MatMul(g.input("x", ["n", 64]), random(64, 64)))
    samples = [random(4000, 64, seed=seed) for seed in range(4)]
    samples[2][0, 0] = 12

    def range_by(method):
        path = tmp_path / method.replace(":", "")
        build(model, calibration=samples, calibration_method=method, calibration_cache=path)
        return ranges_in(path)["x"]

    assert range_by("minmax") == pytest.approx(12)
    assert range_by("percentile:99") == pytest.approx(2.576, rel=0.01)  # of a normal distribution
    assert 3.7 < range_by("mse") < 5.5
    assert 3.5 < range_by("entropy") < 6


def test_a_few_values_leave_room_for_larger_ones():
    g = Graph()
    model = g.model(y=g.MatMul(g.input("x", ["n", 256]), random(256, 256)))
    unseen = {"x": random(512, 256, seed=9)}
    expected = onnxruntime_outputs(model, unseen)["y"]

    def error(method):
        options = {"calibration_method": method, "layer_precision": "*=int8"}
        engines = [build(model, calibration=[random(1, 256, seed=i)], **options) for i in range(4)]
        return np.mean([relative_error(e.run(unseen)["y"], expected) for e in engines])

    assert error("mse") < min(0.016, 0.7 * error("minmax"))


@pytest.mark.parametrize(("pins", "rounded"), [({}, 1), ({"head": "int8"}, 2)])
def test_a_layer_with_next_to_none_of_the_work_stays_in_floats(pins, rounded):
    g = Graph()
    x = g.Relu(g.MatMul(g.input("x", [256, 256]), random(256, 1024)))
    model = g.model(y=g.MatMul(g.ReduceMax(x, axes=[0]), random(1024, 192), name="head"))
    x = {"x": random(256, 256)}
    rows = build(model, calibration=[x], layer_precision=pins).profile(x)
    assert sum("matmul" in row.operations and "int8" in row.precision for row in rows) == rounded


@pytest.mark.parametrize(
    "mess",
    [
        lambda text: text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: "\n" + text.replace("\n", "  \n\n").rstrip(),
        lambda text: (
            text.replace("100300-Legacy", "8601-Entropy") + "(Unnamed Layer* 7): 3C010A14\n"
        ),
    ],
    ids=["clean", "crlf", "cr", "bom", "blanks", "foreign"],
)
def test_a_cache_stands_in_for_the_data(cached, tmp_path, mess):
    text, expected = cached
    (tmp_path / "cache").write_bytes(mess(text).encode())
    np.testing.assert_array_equal(result(build(calibration_cache=tmp_path / "cache")), expected)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: "", "line 1"),
        (lambda text: "\n".join(text.splitlines()[:4])[:-4], "line 4"),
        (lambda text: text.replace(": ", " ", 1), "line 2"),
    ],
)
def test_a_damaged_cache_is_replaced_if_there_are_samples(
    cached, tmp_path, caplog, damage, message
):
    path, text = tmp_path / "cache", damage(cached[0])
    path.write_text(text)
    with pytest.raises(kiln.Error, match=f"cache is damaged at {message}.*sample inputs"):
        build(calibration_cache=path)
    assert path.read_text() == text
    engine = build(calibration=SAMPLES, calibration_cache=path)
    np.testing.assert_array_equal(result(engine), cached[1])
    assert f"damaged at {message}" in caplog.text
    assert path.read_text() == cached[0]
    assert (tmp_path / "cache.damaged").read_text() == text
    (tmp_path / "cache.damaged").write_text("mended by hand")
    path.write_text(text)
    build(calibration=SAMPLES, calibration_cache=path)
    assert (tmp_path / "cache.damaged").read_text() == "mended by hand"
    assert (tmp_path / "cache.damaged-2").read_text() == text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: network\n", "not a calibration cache"),
        ("\0" * 64, "not a calibration cache"),
        ("\n\0weights", "not a calibration cache"),
        ("TRT-8601-EntropyCalibration2\nother: 3c010a14\n", "no scale for any tensor"),
    ],
)
def test_a_file_that_belongs_elsewhere_is_refused_and_left_alone(tmp_path, text, message):
    path = tmp_path / "cache"
    path.write_text(text)
    with pytest.raises(kiln.Error, match=message):
        build(calibration=SAMPLES, calibration_cache=path)
    assert path.read_text() == text


def test_a_layer_that_a_cache_lacks_stays_in_floats(cached, tmp_path, caplog):
    (tmp_path / "cache").write_text("\n".join(cached[0].splitlines()[:3]))
    engine = build(calibration_cache=tmp_path / "cache")
    assert 'no scale for 1 of 3 tensors, such as "relu:1_output0"' in caplog.text
    assert sum("int8" in row.precision for row in engine.profile(UNSEEN)) == 1


def test_int8_with_nothing_to_go_by_is_refused_with_the_remedy(caplog):
    with pytest.raises(kiln.Error, match=r"--calibration.*--calibration-cache.*QuantizeLinear"):
        build()
    with caplog.at_level(logging.WARNING):
        build(calibration_method="invent")
    assert "ranges are invented" in caplog.text


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], 'is empty.*"x"'),
        ([{"x": random(0, 3, 16, 16)}], '"x" is empty'),
        ([*SAMPLES, {"x": random(2, 16, 16, 3)}], 'batch 5: input "x" must have shape'),
        ([{"x": np.full((1, 3, 16, 16), np.nan)}], '"x" is not finite'),
        ([{"x": np.full((1, 3, 16, 16), 1e300)}], '"x".*1e.300 is out of that type'),
        ([{"x": np.full((1, 3, 16, 16), 3e38, np.float32)}], 'tensor "relu:._output0" infinite'),
        ([{"x": np.ones((1, 3, 16, 16), np.uint8)}], '"x" is uint8, but the model takes float32'),
        ([{"image": random(1, 3, 16, 16)}], 'lacks input "x"'),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_bad_samples_are_refused_by_name(samples, message):
    with pytest.raises(kiln.Error, match=message):
        build(calibration=samples)


def test_an_exception_from_the_samples_comes_through():
    def failing():
        yield SAMPLES[0]
        raise KeyError("lost")

    with pytest.raises(KeyError, match="lost"):
        build(calibration=failing())


def test_progress_is_reported_for_each_batch():
    calls = []
    build(calibration=SAMPLES, progress=lambda *call: calls.append(call))
    assert {(done, total) for stage, done, total in calls if stage == "calibrating"} == {
        (i, 4) for i in range(5)
    }


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_gets_a_bar(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    monkeypatch.setattr("tensorkiln._progress._REDRAW_SECONDS", -1)
    with pytest.raises(kiln.Error, match="batch 5"):
        build(calibration=[*SAMPLES, {"x": random(7)}])
    drawn = capsys.readouterr().err
    assert ("] 3/5" in drawn and drawn.endswith("\r\033[K")) if is_terminal else not drawn


def test_samples_are_cut_or_completed_to_fit_a_fixed_batch(tmp_path):
    everything = np.concatenate([sample["x"] for sample in SAMPLES])

    def cache_of(samples):
        path = tmp_path / "cache"
        path.unlink(missing_ok=True)
        build(network(2), calibration=samples, calibration_method="minmax", calibration_cache=path)
        return path.read_text()

    expected = cache_of(SAMPLES)
    assert cache_of([everything]) == cache_of(everything.astype(np.float64)) == expected
    # Repeated rows move the means, but no range.
    assert cache_of(np.split(everything, [3])).split("(moments")[0] == expected.split("(moments")[0]


@pytest.fixture
def folder(tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    (tmp_path / "my samples").mkdir()
    for i, sample in enumerate(SAMPLES):
        np.save(tmp_path / "my samples" / f"{i}.npy", sample["x"])
    (tmp_path / "my samples" / "._0.npy").write_text("left by macOS")
    return tmp_path / "my samples"


@pytest.mark.parametrize("prefix", ["", "x="])
def test_a_folder_of_arrays(command, folder, cached, prefix):
    plan = folder.parent / "model.plan"
    flags = "--device", "cpu", "--precision", "int8", "--optimization-level", 0
    command(
        "build",
        folder.parent / "model.onnx",
        "-o",
        plan,
        *flags,
        "--calibration",
        f"{prefix}{folder}",
    )
    for engine in (kiln.load(plan, device="cpu"), build(calibration=folder)):
        np.testing.assert_array_equal(result(engine), cached[1])


@pytest.mark.parametrize(
    ("sample", "fault"),
    [
        (np.full((1, 3, 16, 16), np.inf, np.float32), "is not finite"),
        (random(1, 16, 16, 3), "must have shape"),
        (random(0, 3, 16, 16), "is empty"),
    ],
)
def test_a_bad_file_is_named_and_leaves_no_plan(command, folder, sample, fault):
    np.save(folder / "2.npy", sample)
    message = f'2.npy: calibration batch 3: input "x" {fault}'
    model, plan = folder.parent / "model.onnx", folder.parent / "model.plan"
    flags = "--device", "cpu", "--precision", "int8", "--calibration"
    assert message in command("build", model, "-o", plan, *flags, folder, status=1).stderr
    (empty := folder.parent / "empty").mkdir()
    assert "is empty" in command("build", model, "-o", plan, *flags, empty, status=1).stderr
    assert not plan.exists()
    with pytest.raises(kiln.Error, match=message):
        build(calibration=folder)


def test_a_folder_of_images(tmp_path):
    image = pytest.importorskip("PIL.Image")
    image.new("RGB", (40, 20), (255, 128, 0)).save(tmp_path / "a.png")
    image.new("L", (9, 30), 64).save(tmp_path / "b.JPG")
    image.fromarray(np.full((8, 8), 64 << 8, np.uint16)).save(tmp_path / "c.png")
    (tmp_path / "labels.txt").write_text("not an image")
    images = kiln.ImageFolder(
        tmp_path, (16, 16), mean=(1, 2, 3), scale=0.5, channels="BGR", batch_size=3
    )
    (batch,) = images
    np.testing.assert_array_equal(batch[:, :, 8, 8], [[-0.5, 63, 126], *[[31.5, 31, 30.5]] * 2])
    build(calibration=images, calibration_method="minmax", calibration_cache=tmp_path / "cache")
    assert ranges_in(tmp_path / "cache")["x"] == pytest.approx(126)

    (tmp_path / "d.png").write_bytes(b"cut off")
    with pytest.raises(kiln.Error, match=r"d\.png"):
        build(calibration=images)


def test_the_kernels_give_what_the_simulation_does(device):
    options = {"device": device, "calibration": SAMPLES, "layer_precision": {"Conv2": "int8"}}
    real, simulated = build(**options), build(simulate_quantization=True, **options)
    assert any("int8" in row.precision for row in real.profile(UNSEEN))
    assert not any("int8" in row.precision for row in simulated.profile(UNSEEN))
    expected = onnxruntime_outputs(MODEL, UNSEEN)["y"]
    assert (
        relative_error(result(real), result(simulated)) < relative_error(result(real), expected) / 5
    )


def test_average_pools_read_what_the_layers_beside_them_do(device):
    g = Graph()
    x = g.input("x", [2, 32, 6, 6])
    x = g.Relu(g.Conv(x, random(32, 32, 1, 1) / 6))
    shortcut = g.AveragePool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = g.Add(g.Conv(x, random(32, 32, 2, 2) / 12, strides=[2, 2]), shortcut)
    y = g.MatMul(g.Flatten(g.GlobalAveragePool(g.Relu(y))), random(32, 4))
    model, inputs = g.model(y=y), {"x": random(2, 32, 6, 6)}
    engine = build(model, device, calibration=[inputs], layer_precision={"Conv*": "int8"})
    assert relative_error(engine.run(inputs)["y"], onnxruntime_outputs(model, inputs)["y"]) < 0.02
    if device == "cuda":
        assert sum("dequantize+pool" in row.operations for row in engine.profile(inputs)) == 1
