"""Runs on the caller's streams and in its CUDA graphs. These also run on the double."""

import gc
import logging
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest

import gpu_driver as cuda
import tensorkiln as kiln
import tensorkiln.trt as trt
from gpu_driver import Array, CudaGraph
from graphs import Graph, random
from tensorkiln import _pool

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _in_context():
    with cuda.primary_context():
        yield


def build(model):
    if isinstance(model, str):
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {model}')
    return kiln.build(model, device="cuda", optimization_level=0)


WEIGHTS = random(16)


@pytest.fixture(scope="module")
def plan():
    g = Graph()
    y = g.input("x", ["n", 16])
    for _ in range(3):
        y = g.CumSum(g.Mul(y, WEIGHTS), np.int64(1))
    return build(g.model(y=y)).to_bytes()


@pytest.fixture
def engine(plan):
    return kiln.load(plan, device="cuda")


def assert_right(x, y):
    for _ in range(3):
        x = np.cumsum(x * WEIGHTS, 1)
    np.testing.assert_allclose(y, x, rtol=1e-4, atol=1e-3)


def assert_replays(graph, x, y):
    for seed in (1, 2):
        x.write(random(*x.like.shape, seed=seed))
        graph.replay()
        assert_right(x.read(), y.read())


def pair(rows):
    return Array(random(rows, 16)), Array(np.zeros((rows, 16), np.float32))


def captured(engine, x, y):
    with CudaGraph() as graph:
        engine.run({"x": x}, {"y": y}, stream=graph.stream)
    return graph


@pytest.mark.parametrize("warm_ups", [0, 3])
def test_a_capture_needs_no_warm_up_and_may_follow_one_on_another_stream(engine, warm_ups):
    (x, y), side = pair(8), cuda.new_stream()
    for _ in range(warm_ups):
        engine.run({"x": x}, {"y": y}, stream=side)
    assert_replays(captured(engine, x, y), x, y)


def test_graphs_survive_larger_runs_and_the_engine(plan):
    engine = kiln.load(plan, device="cuda")
    pairs = [pair(rows) for rows in (2, 40, 300)]
    graphs = [captured(engine, *arrays) for arrays in pairs]
    for graph in graphs:
        large = random(700, 16)
        assert_right(large, engine.run({"x": Array(large)}, stream=graph.stream)["y"].numpy())
    del engine
    gc.collect()
    for graph, arrays in zip(graphs, pairs, strict=True):
        assert_replays(graph, *arrays)


def test_a_graph_keeps_the_outputs_that_kiln_made_in_it(plan):
    engine, (x, y) = kiln.load(plan, device="cuda"), pair(8)
    with CudaGraph() as graph:
        between = engine.run({"x": x}, stream=graph.stream)["y"]
        engine.run({"x": between}, {"y": y}, stream=graph.stream)
        del between
    expected = engine.run({"x": engine.run({"x": x.read()})["y"]})["y"]
    del engine
    gc.collect()
    graph.replay()
    np.testing.assert_array_equal(y.read(), expected)


def test_a_tensorrt_context_may_grow_and_die_under_a_graph(plan):
    context = trt.Runtime(trt.Logger()).deserialize_cuda_engine(plan).create_execution_context()

    def execute(x, y, stream):
        assert context.set_input_shape("x", x.like.shape)
        context.set_tensor_address("x", x.address.value)
        context.set_tensor_address("y", y.address.value)
        assert context.execute_async_v3(stream)

    small, large = pair(8), pair(512)
    with CudaGraph() as graph:
        execute(*small, graph.stream)
    execute(*large, graph.stream)
    assert_replays(graph, *small)
    context = None
    gc.collect()
    assert_replays(graph, *small)


def test_memory_comes_back_when_the_graph_is_destroyed(plan):
    x, y = pair(64)
    kiln.load(plan, device="cuda")
    gc.collect()
    before = cuda.used_bytes()
    graph = captured(kiln.load(plan, device="cuda"), x, y)
    gc.collect()
    assert cuda.used_bytes() > before
    graph.destroy()
    kiln.load(plan, device="cuda")
    gc.collect()
    assert cuda.used_bytes() == before


def test_eager_runs_never_take_a_graphs_memory(engine):
    x, y = pair(64)
    graph = captured(engine, x, y)
    before = cuda.used_bytes()
    engine.run({"x": x}, {"y": y}, stream=graph.stream)
    assert cuda.used_bytes() > before


def test_runs_in_one_capture_share_their_memory(engine):
    x, y = pair(64)
    with CudaGraph() as graph:
        engine.run({"x": x}, {"y": y}, stream=graph.stream)
        before = cuda.used_bytes()
        engine.run({"x": x}, {"y": y}, stream=graph.stream)
        assert cuda.used_bytes() == before


def test_other_work_does_not_spoil_a_capture(plan, engine):
    (x, y), doomed = pair(8), kiln.load(plan, device="cuda")
    doomed.run({"x": random(8, 16)})
    with CudaGraph() as graph, ThreadPoolExecutor(1) as thread:
        engine.run({"x": x}, {"y": y}, stream=graph.stream)
        other = random(30, 16)
        assert_right(other, thread.submit(engine.run, {"x": other}).result()["y"])
        del doomed
        gc.collect()
    assert_replays(graph, x, y)


def test_what_needs_the_host_is_refused_and_the_capture_goes_on(engine):
    (x, y), host = pair(8), random(8, 16)
    counter = build("(float[n, 16] x) => (int64[2, m] y) { y = NonZero(x) }")
    with CudaGraph() as graph:
        with pytest.raises(kiln.Error, match=r'captured.*input "x"'):
            engine.run({"x": host}, {"y": y}, stream=graph.stream)
        with pytest.raises(kiln.Error, match=r'captured.*output "y"'):
            engine.run({"x": x}, {"y": host}, stream=graph.stream)
        with pytest.raises(kiln.Error, match=r"captured.*NonZero"):
            counter.run({"x": x}, stream=graph.stream)
        engine.run({"x": x}, {"y": y}, stream=graph.stream)
    assert_replays(graph, x, y)


def test_a_scan_whose_output_grows_can_be_captured():
    engine = build("""(float[16] s, float[40, 16] x) => (float[40, 16] y) {
        last, y = Scan<num_scan_inputs = 1, body = b(float[16] a, float[16] r)
            => (float[16] sum, float[16] out) { sum = Add(a, r) out = Neg(sum) }>(s, x) }""")
    start, (x, y) = Array(np.zeros(16, np.float32)), pair(40)
    with CudaGraph() as graph:
        engine.run({"s": start, "x": x}, {"y": y}, stream=graph.stream)
    graph.replay()
    np.testing.assert_allclose(y.read(), -np.cumsum(x.read(), 0), atol=1e-4)


def test_each_replay_draws_fresh_noise():
    engine, (x, y) = (
        build("(float[n, 16] x) => (float[n, 16] y) { y = RandomNormalLike(x) }"),
        pair(64),
    )
    graph, draws = captured(engine, x, y), []
    for _ in range(3):
        graph.replay()
        draws.append(y.read().ravel())
    np.testing.assert_allclose(np.corrcoef(draws), np.eye(3), atol=0.2)


def test_threads_on_the_per_thread_stream_do_not_share_a_context(engine):
    x, y = pair(64)

    def run():
        with cuda.primary_context():
            engine.run({"x": x}, {"y": y}, stream=cuda.PER_THREAD_STREAM)
            return cuda.used_bytes()

    with cuda.busy_streams(), ThreadPoolExecutor(1) as thread:
        first = run()
        assert run() == first
        assert thread.submit(run).result() > first


def test_threads_on_the_per_thread_stream_get_their_own_results(engine):
    def run(seed):
        with cuda.primary_context():
            inputs = [Array(random(64, 16, seed=seed + 10 * turn)) for turn in range(4)]
            stream = cuda.PER_THREAD_STREAM
            return [(x, engine.run({"x": x}, stream=stream)["y"]) for x in inputs]

    with ThreadPoolExecutor(4) as threads:
        for results in threads.map(run, range(4)):
            for x, y in results:
                assert_right(x.read(), y.numpy())


def test_streams_share_finished_contexts_and_idle_ones_are_dropped(engine, monkeypatch):
    (x, y), streams = pair(64), [cuda.new_stream() for _ in range(6)]

    def run_on_each():
        for stream in streams:
            engine.run({"x": x}, {"y": y}, stream=stream)
        return cuda.used_bytes()

    engine.run({"x": x}, {"y": y}, stream=streams[0])
    one = cuda.used_bytes()
    assert run_on_each() == one
    with cuda.busy_streams():
        assert run_on_each() > one
    later = time.monotonic() + 2 * _pool.IDLE_SECONDS
    monkeypatch.setattr(time, "monotonic", lambda: later)
    engine.run({"x": x}, {"y": y}, stream=streams[0])
    assert cuda.used_bytes() == one


@pytest.fixture(scope="module")
def lookup_plan():
    g = Graph()
    return build(g.model(y=g.Gather(WEIGHTS, g.input("x", [2], np.int64), name="embed"))).to_bytes()


@pytest.mark.parametrize("how", ["same stream", "other stream", "host", "wait", "numpy", "replay"])
def test_a_queued_run_reports_its_error_once(lookup_plan, how):
    engine, stream = kiln.load(lookup_plan, device="cuda"), cuda.new_stream()
    bad, good = Array([1, 99]), Array([1, 2])
    if how == "replay":
        captured(engine, bad, Array(WEIGHTS[:2])).replay()
    else:
        y = engine.run({"x": bad}, stream=stream)["y"]
        cuda.synchronize(stream)
    collect = {
        "same stream": lambda: engine.run({"x": good}, stream=stream),
        "other stream": lambda: engine.run({"x": good}, stream=cuda.new_stream()),
        "host": lambda: engine.run({"x": np.array([1, 2])}),
        "numpy": lambda: y.numpy(),
    }.get(how, engine.wait)
    with pytest.raises(kiln.Error, match=r'earlier run.*"embed".*99'):
        collect()
    engine.wait()
    np.testing.assert_array_equal(engine.run({"x": good})["y"].numpy(), WEIGHTS[1:3])


def test_a_run_that_waits_raises_its_own_error_and_a_dropped_engine_logs(lookup_plan, caplog):
    engine, bad, y = kiln.load(lookup_plan, device="cuda"), Array([1, 99]), Array(WEIGHTS[:2])
    with pytest.raises(kiln.Error, match=r'^node "embed".*99'):
        engine.run({"x": bad})
    engine.run({"x": bad}, {"y": y}, stream=cuda.new_stream())
    with caplog.at_level(logging.ERROR, "tensorkiln"):
        del engine
        gc.collect()
    assert '"embed"' in caplog.text


def test_the_cuda_array_interface_goes_in_and_out(engine):
    x = random(5, 16)
    y = engine.run({"x": Array(x, stream=cuda.new_stream(), strides=(64, 4))})["y"]
    assert_right(x, y.numpy())
    only_interface = Array(x)
    only_interface.__cuda_array_interface__ = y.__cuda_array_interface__
    assert_right(y.numpy(), engine.run({"x": only_interface})["y"].numpy())
    assert engine.run({"x": Array(x[:0], data=(0, False))})["y"].shape == (0, 16)
    given = Array(x)
    with ThreadPoolExecutor(1) as thread:  # which has no CUDA context
        assert_right(x, thread.submit(engine.run, {"x": given}).result()["y"].numpy())


def test_a_wrong_cuda_array_interface_is_refused(plan, engine):
    x = random(16, 16)
    for changes, words in [
        ({"strides": (4, 64)}, "contiguous"),
        ({"mask": Array(x > 0)}, "mask"),
        ({"typestr": ">f4"}, ">f4"),
        ({"data": (x.ctypes.data, False)}, "GPU memory"),
    ]:
        with pytest.raises(kiln.Error, match=words):
            engine.run({"x": Array(x, **changes)})
    y = Array(x)
    with pytest.raises(kiln.Error, match="written"):
        engine.run({"x": x}, {"y": Array(x, data=(y.address.value, True))})
    with pytest.raises(kiln.Error, match="CPU"):
        kiln.load(plan, device="cpu").run({"x": y})


@pytest.mark.parametrize("step", ["r = Identity(w)", "r = Gather(x, i)"], ids=["plain", "indexed"])
def test_a_long_loop_replays_its_body(step):
    engine = build(f"""(int64 n, float[16] w, float[100, 16] x) => (float[16] y) {{
        y = Loop(n, , w)<body = b(int64 i, bool c, float[16] a) => (bool d, float[16] o) {{
            d = Identity(c) axis = Constant<value_int = 0>() {step}
            p = Add(a, r) q = CumSum(p, axis) s = Sin(q) t = CumSum(s, axis)
            o = Softmax(t) }}> }}""")
    inputs = {"n": np.int64(100), "w": WEIGHTS, "x": random(100, 16) / 50}
    # The loop is chaotic, so its last turn is compared alone.
    before, y = (engine.run({**inputs, "n": np.int64(turns)})["y"] for turns in (99, 100))
    r = WEIGHTS if "Identity" in step else inputs["x"][99]
    t = np.cumsum(np.sin(np.cumsum(before + r)))
    np.testing.assert_allclose(y, np.exp(t) / np.exp(t).sum(), atol=1e-3)
    if cuda.is_double():
        replays = cuda.double().double_count(b"cuGraphLaunch")
        engine.run(inputs)
        assert cuda.double().double_count(b"cuGraphLaunch") - replays >= 100
