import ctypes
import gc
import logging
import mmap
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest

import tensorkiln as kiln
import tensorkiln.trt as trt
from graphs import Graph, random

WEIGHTS = random(6, 4)


def dense_model():
    g = Graph()
    product = g.MatMul(g.input("x", ["n", 6]), WEIGHTS)
    return g.model(y=g.Relu(product), product=product)


def assert_dense(outputs, x):
    np.testing.assert_allclose(outputs["product"], x @ WEIGHTS, rtol=1e-5, atol=1e-5)
    np.testing.assert_array_equal(outputs["y"], np.maximum(outputs["product"], 0))


@pytest.fixture(scope="module")
def engine(device):
    return kiln.build(dense_model(), device=device)


def test_signature(engine, device):
    assert engine.device.startswith(device)
    assert engine.inputs == {"x": (np.float32, (-1, 6))}
    assert list(engine.outputs.items()) == [
        ("y", (np.float32, (-1, 4))),
        ("product", (np.float32, (-1, 4))),
    ]
    assert engine.describe()["device"] == engine.device


def test_models_come_from_paths_bytes_and_protos(tmp_path):
    path = tmp_path / "modèle 1.onnx"
    onnx.save(dense_model(), path)
    x = random(3, 6)
    for model in (path, str(path), path.read_bytes(), bytearray(path.read_bytes()), dense_model()):
        assert_dense(kiln.build(model, device="cpu").run({"x": x}), x)


def test_plans_travel_as_files_bytes_and_pickles(engine, device, tmp_path):
    engine.save(tmp_path / "a.plan")
    assert (tmp_path / "a.plan").read_bytes() == engine.to_bytes()
    x = random(2, 6)
    for copy in (
        kiln.load(tmp_path / "a.plan", device=device),
        kiln.load(engine.to_bytes(), device=device),
        kiln.build(tmp_path / "a.plan", device=device),
        pickle.loads(pickle.dumps(engine)),
    ):
        gc.collect()
        assert_dense(copy.run({"x": x}), x)


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        lambda x: x.astype(">f4"),
        lambda x: x.astype(np.float64),
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape),
        lambda x: x.tolist(),
    ],
    ids=["fortran", "big-endian", "float64", "strided", "unaligned", "list"],
)
def test_arrays_in_any_form_give_the_same_bits(engine, disguise):
    x = random(3, 6)
    np.testing.assert_array_equal(engine.run({"x": disguise(x)})["y"], engine.run({"x": x})["y"])


def test_an_empty_batch(engine):
    assert engine.run({"x": random(0, 6)})["y"].shape == (0, 4)


def test_scalars_keep_their_rank_and_python_integers_fit_the_input(device):
    g = Graph()
    engine = kiln.build(g.model(y=g.Neg(g.input("x", [], np.int32))), device=device)
    np.testing.assert_array_equal(engine.run({"x": 7})["y"], np.int32(-7), strict=True)
    with pytest.raises(kiln.Error, match='"x"'):
        engine.run({"x": 1.5})


def identity(dtype):
    g = Graph(opset=21)
    return kiln.build(g.model(y=g.Identity(g.input("x", [1, 2], dtype))), device="cpu")


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (np.uint8, [np.array([300, 1])]),
        (np.uint8, [[np.int64(-1), 1]]),
        (np.uint64, [np.array([-1, 1])]),
        (np.int64, [np.array([2**63, 1], np.uint64)]),
        (np.int32, [[2**31, 1]]),
        (np.int32, [[2**70, 1]]),
        (ml_dtypes.int4, [[8, 1]]),
        (ml_dtypes.uint4, [[16, 1]]),
        (np.float16, [[70000, 1]]),
        (np.float16, np.array([[1e5, 1]])),
        (np.float32, [[1e39, 1.0]]),
        (ml_dtypes.float8_e4m3fn, np.array([[500.0, 1]])),
        (ml_dtypes.float8_e4m3fn, np.array([[np.inf, 1]])),
        (np.float32, np.ma.array([[1, 2]], np.float32, mask=[[0, 1]])),
        (np.float32, [np.ma.array([1, 2], np.float32, mask=[0, 1])]),
    ],
)
def test_no_input_changes_its_value_on_the_way_in(dtype, value):
    with pytest.raises(kiln.Error, match='"x"'):
        identity(dtype).run({"x": value})


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (np.uint8, [np.array([255, 0])]),
        (np.uint64, [np.array([2**64 - 1, 0], np.uint64)]),
        (np.int8, [[-128, 127]]),
        (ml_dtypes.int4, [[-8, 7]]),
        (ml_dtypes.bfloat16, [[-3, 256]]),
        (np.float16, np.array([[-np.inf, 65504]])),
    ],
)
def test_numbers_that_the_type_holds_are_taken(dtype, value):
    assert identity(dtype).run({"x": value})["y"].tolist() == np.array(value).tolist()


def test_bfloat16(device):
    g = Graph()
    engine = kiln.build(g.model(y=g.Neg(g.input("x", [5], ml_dtypes.bfloat16))), device=device)
    x = random(5, dtype=ml_dtypes.bfloat16)
    np.testing.assert_array_equal(engine.run({"x": x})["y"], -x, strict=True)


def test_int4(device):
    g = Graph(opset=21)
    x = g.input("x", [16], ml_dtypes.int4)
    engine = kiln.build(g.model(same=x, wide=g.Cast(x, to=onnx.TensorProto.INT32)), device=device)
    values = np.arange(-8, 8).astype(ml_dtypes.int4)
    outputs = engine.run({"x": values})
    assert outputs["wide"].tolist() == outputs["same"].tolist() == list(range(-8, 8))
    assert (outputs["same"] == values).all()


@pytest.mark.parametrize("form", [list, np.float32])
def test_outputs_survive_later_runs(device, form):
    g = Graph()
    x = g.input("x", [4])
    engine = kiln.build(g.model(where=g.NonZero(x), negated=g.Neg(x)), device=device)
    results = [engine.run({"x": form(x)}) for x in ([0, 1, 0, 2], [3, 0, 0, 0], [0, 0, 0, 0])]
    assert [r["where"].tolist() for r in results] == [[[1, 3]], [[0]], [[]]]
    assert results[0]["negated"].tolist() == [0, -1, 0, -2]


@pytest.mark.parametrize("kept", [4, 2**15])
def test_large_inputs_are_read_anew_on_every_run(device, kept):
    g = Graph()
    x = g.Add(g.input("x", ["n", 2**15]), g.input("shift", [1]))
    engine = kiln.build(g.model(y=g.Slice(x, [0], [kept], [1])), device=device)
    images = [random(rows, 2**15, seed=seed) for seed, rows in enumerate([2, 2, 3, 1, 2])]
    images += [images[0][::-1], images[1]]
    results = [engine.run({"x": x, "shift": np.float32([i])})["y"] for i, x in enumerate(images)]
    for i, (x, y) in enumerate(zip(images, results, strict=True)):
        np.testing.assert_array_equal(y, x[:, :kept] + i)


def test_values_that_decide_a_shape_are_read_on_every_run(device):
    g = Graph()
    model = g.model(y=g.Expand(g.input("x", [1]), g.input("shape", [2], np.int64)))
    engine = kiln.build(model, device=device)
    for value, shape in enumerate([(2, 3), (3, 2), (0, 4), (1, 1), (300, 400), (2, 2)]):
        y = engine.run({"x": np.float32([value]), "shape": np.int64(shape)})["y"]
        np.testing.assert_array_equal(y, np.full(shape, value, np.float32), strict=True)


def test_preallocated_outputs(engine):
    x, y = random(3, 6), np.empty((3, 4), np.float32)
    outputs = engine.run({"x": x}, {"y": y})
    assert outputs["y"] is y
    assert_dense(outputs, x)
    kept = y.copy()
    engine.run({"x": -x})
    np.testing.assert_array_equal(y, kept)


@pytest.mark.parametrize(
    ("inputs", "outputs", "words"),
    [
        ({"z": random(1, 6)}, None, ['"z"', '"x"']),
        ({}, None, ['"x"']),
        (random(1, 6), None, ["dict", '"x"']),
        ({"x": random(1, 5)}, None, ['"x"', "5", "6"]),
        ({"x": random(6)}, None, ['"x"']),
        ({"x": np.ones((1, 6), np.int64)}, None, ['"x"', "int64", "float32"]),
        ({"x": "text"}, None, ['"x"']),
        ({"x": None}, None, ['"x"']),
        ({"x": random(1, 6)}, {"q": random(1, 4)}, ['"q"', '"y"']),
        ({"x": random(1, 6)}, {"y": random(2, 4)}, ['"y"', "[1, 4]", "[2, 4]"]),
        ({"x": random(1, 6)}, {"y": np.ones((1, 4))}, ['"y"', "float64"]),
        ({"x": random(1, 6)}, {"y": random(1, 8)[:, ::2]}, ['"y"', "contiguous"]),
    ],
)
def test_wrong_arguments_are_named_and_harm_nothing(engine, inputs, outputs, words):
    x = random(2, 6)
    engine.run({"x": x})
    with pytest.raises(kiln.Error) as failure:
        engine.run(inputs, outputs)
    assert all(word in str(failure.value) for word in words), failure.value
    assert_dense(engine.run({"x": x}), x)


def test_shape_ranges_and_profiles():
    profiles = [{"x": ((1, 6), (2, 6), (3, 6))}, {"x": np.array([8, 6])}]
    engine = kiln.build(dense_model(), device="cpu", shapes=profiles, optimization_level=0)
    for rows in (1, 3, 8):
        assert_dense(engine.run({"x": random(rows, 6)}), random(rows, 6))
    with pytest.raises(kiln.Error, match='"x"'):
        engine.run({"x": random(5, 6)})


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"precison": "fp16"}, "precison"),
        ({"precision": "fp17"}, "fp17"),
        ({"shapes": {"q": (1,)}}, '"q"'),
    ],
)
def test_wrong_options_are_named(options, word):
    with pytest.raises(kiln.Error, match=word):
        kiln.build(dense_model(), device="cpu", **options)


def test_errors_pickle_with_their_code(tmp_path):
    with pytest.raises(kiln.Error, match=r"absent\.plan") as failure:
        kiln.load(tmp_path / "absent.plan")
    copy = pickle.loads(pickle.dumps(failure.value))
    assert (str(copy), copy.code) == (str(failure.value), 2)


def test_threads_share_an_engine(engine):
    def work(seed):
        for rows in range(1, 20):
            x = random(rows, 6, seed=seed)
            assert_dense(engine.run({"x": x}), x)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


def test_a_run_releases_the_gil():
    g = Graph()
    x = g.input("x", [512, 512])
    engine = kiln.build(g.model(y=g.MatMul(x, x)), device="cpu", threads=1)
    inputs, started, seen = {"x": random(512, 512)}, threading.Event(), []
    other = threading.Thread(target=lambda: started.wait() and seen.append(True))
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # now only a call that lets go of the GIL lets the other thread run
    try:
        started.set()
        assert any(engine.run(inputs) and seen for _ in range(200))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_messages_go_to_logging(caplog):
    with caplog.at_level(logging.INFO, "tensorkiln"):
        engine = kiln.build(dense_model())
    assert engine.device.partition(":")[0] in caplog.text.lower()


def test_progress_may_cancel_a_build():
    def cancel(stage, done, total):
        raise TimeoutError(stage)

    with pytest.raises(TimeoutError):
        kiln.build(dense_model(), device="cpu", progress=cancel)


def test_control_c_cancels_a_build():
    with pytest.raises(KeyboardInterrupt):
        kiln.build(
            dense_model(), device="cpu", progress=lambda *_: signal.raise_signal(signal.SIGINT)
        )
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_bench_and_profile(engine):
    timing = engine.bench({"x": random(2, 6)}, seconds=0, streams=2, transfers=True)
    assert timing.runs >= 20
    assert timing.latency_ms > 0
    assert "MatMul0" in " ".join(kernel.name for kernel in engine.profile({"x": random(2, 6)}))


def test_importing_brings_in_no_framework():
    check = "import sys, tensorkiln; assert not {'torch', 'onnx', 'tensorrt'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_an_input_above_an_output_of_unknown_capacity_is_read_in_place():
    resource = pytest.importorskip("resource")
    if kiln.build(dense_model()).device != "cpu":
        pytest.skip("needs TensorRT's API to run on the CPU")
    g, count = Graph(), 1 << 24
    engine = kiln.build(g.model(y=g.Slice(g.input("x", [count]), [0], [4])), device="cpu")
    context = trt.Runtime(trt.Logger()).deserialize_cuda_engine(engine.to_bytes())
    context = context.create_execution_context()
    with mmap.mmap(-1, 4 * count + mmap.PAGESIZE) as pages:
        y = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        x = y + mmap.PAGESIZE
        pages[mmap.PAGESIZE : mmap.PAGESIZE + 16] = np.float32([1, 2, 3, 4]).tobytes()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        assert context.execute_v2([x, y])
        assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 1000
        assert np.frombuffer(pages[:16], np.float32).tolist() == [1, 2, 3, 4]
