"""Kiln among the caller's own contexts, streams and graphs."""

import ctypes
import gc

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph, onnxruntime_outputs, random, relative_error

pytestmark = pytest.mark.gpu


def layers():
    g = Graph()
    y = g.input("x", ["n", 64])
    for seed in range(4):
        y = g.Tanh(g.MatMul(y, random(64, 64, seed=seed) / 8))
    return g.model(y=y)


def assert_right(x, y):
    assert relative_error(y, onnxruntime_outputs(layers(), {"x": x})["y"]) < 1e-2


@pytest.fixture(scope="module")
def engine():
    return kiln.build(layers(), device="cuda", precision="fp16", optimization_level=0)


def test_a_run_can_be_captured(engine):
    torch = pytest.importorskip("torch")
    x, y = torch.zeros(8, 64, device="cuda"), torch.zeros(8, 64, device="cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    engine.run({"x": x}, {"y": y}, stream=stream)
    with torch.cuda.graph(graph, stream=stream):
        engine.run({"x": x}, {"y": y}, stream=stream)
    for seed in range(2):
        x.copy_(torch.from_numpy(random(8, 64, seed=seed)))
        graph.replay()
        assert_right(x.cpu().numpy(), y.cpu().numpy())


@pytest.mark.parametrize("warm_ups", [0, 3])
def test_torch_cuda_graph_as_its_manual_shows(engine, warm_ups):
    torch = pytest.importorskip("torch")
    engine = kiln.load(engine.to_bytes(), device="cuda")
    x, side = torch.zeros(64, 8, device="cuda").T, torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(warm_ups):
            engine.run({"x": x})
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = engine.run({"x": x})["y"]
    engine.run({"x": torch.zeros(4096, 64, device="cuda")})
    del engine
    gc.collect()
    for seed in range(2):
        x.copy_(torch.from_numpy(random(8, 64, seed=seed)))
        graph.replay()
        assert_right(x.cpu().numpy(), y.cpu().numpy())


def test_queued_runs_keep_their_own_addresses(engine):
    torch = pytest.importorskip("torch")
    inputs = [torch.from_numpy(random(8 + i % 2, 64, seed=i)).cuda() for i in range(12)]
    torch.cuda._sleep(50_000_000)
    outputs = [engine.run({"x": x})["y"] for x in inputs]
    for x, y in zip(inputs, outputs, strict=True):
        assert_right(x.cpu().numpy(), y.cpu().numpy())


def test_more_shapes_than_the_cache_holds(engine):
    x = random(80, 64)
    whole = engine.run({"x": x})["y"]
    assert_right(x, whole)
    for rows in [*range(1, 80), *range(1, 80)]:
        for _ in range(3):
            np.testing.assert_allclose(engine.run({"x": x[:rows]})["y"], whole[:rows], atol=1e-2)


def test_the_callers_own_context_is_used_and_left_current(engine):
    driver, own, current = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    x = random(8, 64)
    assert not driver.cuCtxCreate_v2(ctypes.byref(own), 0, 0)
    try:
        inside = kiln.load(engine.to_bytes(), device="cuda")
        for _ in range(3):
            assert_right(x, inside.run({"x": x})["y"])
            assert_right(x, engine.run({"x": x})["y"])
        del inside
        assert not driver.cuCtxGetCurrent(ctypes.byref(current))
        assert current.value == own.value
    finally:
        driver.cuCtxDestroy_v2(own)
