"""Sessions and CUDA graphs: Kiln's own, and the caller's."""

import numpy as np
import pytest
from decoders import PAIRS, concatenating, expected_steps, group_query

import gpu_driver as cuda
import tensorkiln as kiln
from graphs import Graph, onnxruntime_outputs, random, relative_error
from runs import parsed

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("form", [group_query, concatenating])
def test_one_graph_serves_every_token(form):
    count = cuda.double().double_count
    model = form()
    session = kiln.build(model, device="cuda", state=PAIRS, optimization_level=0).session()
    for index, (inputs, logits, _) in enumerate(expected_steps(model, 1, [3] + [1] * 12)):
        if index == 5:
            before = count(b"cuGraphLaunch"), count(b"cuGraphInstantiateWithFlags")
        assert relative_error(session.run(inputs)["logits"], logits) < 1e-5
    assert (count(b"cuGraphLaunch") - 8, count(b"cuGraphInstantiateWithFlags")) == before


@pytest.mark.parametrize(("places", "graphs"), [(2, 2), (3, 3), (4, 4), (24, 1)])
def test_addresses_that_come_back_get_a_graph_of_their_own(places, graphs):
    g = Graph()
    y = g.input("x", [4, 4])
    for axis in 0, 1, 0, 1:
        y = g.Softmax(g.Add(y, y), axis=axis)
    model = g.model(y=g.Add(y, "x"))
    engine = kiln.build(model, device="cuda", optimization_level=0)
    calls = b"cuGraphInstantiateWithFlags", b"cuGraphExecKernelNodeSetParams"
    wanted, counts = random(4, 4), []
    with cuda.primary_context():
        arrays = [cuda.Array(wanted) for _ in range(places)]
        for step in range(20):
            if cuda.is_double():
                counts.append([cuda.double().double_count(call) for call in calls])
            x, y = arrays[step % places], arrays[(step + 1) % places]
            engine.run({"x": x}, {"y": y})
            wanted = onnxruntime_outputs(model, {"x": wanted})["y"]
            assert relative_error(y.read(), wanted) < 1e-4
    if counts:
        assert counts[-1][0] - counts[0][0] == graphs
        assert (counts[-1] == counts[12]) == (places == graphs)


def test_each_replay_of_the_callers_graph_is_a_step():
    model = parsed(
        "g (float[4] x, float[4] h) => (float[4] y, float[4] h2) {h2 = Add(h, x) y = Neg(h2)}"
    )
    session = kiln.build(model, device="cuda", state={"h": "h2"}, optimization_level=0).session()
    with cuda.primary_context():
        x, y = cuda.Array(random(4)), cuda.Array(np.zeros(4, np.float32))
        with cuda.CudaGraph() as graph:
            session.run({"x": x}, {"y": y}, stream=graph.stream)
        for _ in range(2):
            graph.replay()
            graph.replay()
            np.testing.assert_array_equal(y.read(), -2 * random(4))
            session.reset()
        graph.destroy()


def test_replays_add_to_a_caches_length():
    model = group_query()
    session = kiln.build(model, device="cuda", state=PAIRS, optimization_level=0).session()
    (prompt, _, _), (inputs, logits, present) = expected_steps(model, 1, [3, 1])
    session.run(prompt)
    with cuda.primary_context():
        arrays, y = {name: cuda.Array(x) for name, x in inputs.items()}, cuda.Array(0 * logits)
        with cuda.CudaGraph() as graph:
            session.run(arrays, {"logits": y}, stream=graph.stream)
        assert session.length == 3
        graph.replay()
        assert relative_error(y.read(), logits) < 1e-5
        assert session.length == 4
        assert relative_error(session.get_state()["past.1.v"], present["past.1.v"]) < 1e-5
        session.reset()
        graph.replay()
        y.read()
        assert session.length == 1
        graph.destroy()


@pytest.mark.parametrize("form", [group_query, concatenating])
def test_pytorchs_tensors_stay_on_the_gpu(form):
    torch = pytest.importorskip("torch")
    model = form()
    session = kiln.build(model, device="cuda", state=PAIRS, optimization_level=0).session()
    results = []
    for inputs, logits, _ in expected_steps(model, 2, [3] + [1] * 20):
        tensors = {name: torch.from_numpy(x).cuda() for name, x in inputs.items()}
        tensors |= {name: x for name, x in inputs.items() if name in ("last", "total")}
        results.append((session.run(tensors)["logits"], logits))
    session.wait()
    assert max(relative_error(y.cpu(), logits) for y, logits in results) < 1e-5
