import gc

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def model():
    g = Graph()
    return g.model(y=g.Add(g.input("x", ["n", 8]), 1.0))


@pytest.fixture(scope="module")
def engine():
    return kiln.build(model(), device="cuda")


class Foreign:
    """A tensor of some other library, of which Kiln knows only DLPack."""

    def __init__(self, tensor):
        self.__dlpack__ = tensor.__dlpack__
        self.__dlpack_device__ = tensor.__dlpack_device__


def test_torch_tensors_stay_on_the_gpu(torch, engine):
    x = torch.randn(8, 5, device="cuda", requires_grad=True).T
    y = engine.run({"x": x})["y"]
    assert torch.equal(y, x + 1)


def test_preallocated_tensors_are_filled_in_place(torch, engine):
    x, y = torch.randn(3, 8, device="cuda"), torch.zeros(3, 8, device="cuda")
    for wrap in (lambda tensor: tensor, Foreign):
        engine.run({"x": wrap(x)}, {"y": wrap(y.zero_())})
        assert torch.equal(y, x + 1)


def test_a_run_waits_for_its_inputs_on_another_stream(torch, engine):
    stream, x = torch.cuda.Stream(), torch.zeros(3, 8, device="cuda")
    for value, wrap in enumerate((lambda tensor: tensor, Foreign) * 2):
        torch.cuda._sleep(20_000_000)
        x.fill_(value)
        y = engine.run({"x": wrap(x)}, stream=stream)["y"]
        stream.synchronize()
        assert torch.equal(torch.from_dlpack(y), torch.full_like(x, value + 1))


def test_other_libraries_get_device_arrays(torch, engine):
    x = torch.randn(4, 8, device="cuda")
    y = engine.run({"x": Foreign(x)})["y"]
    np.testing.assert_array_equal(y.numpy(), (x + 1).cpu())
    np.testing.assert_array_equal(engine.run({"x": y})["y"].numpy(), (x + 1 + 1).cpu())
    shared = torch.from_dlpack(y)
    assert shared.data_ptr() == y.data_ptr()
    del y
    gc.collect()
    assert torch.equal(shared, x + 1)
    with pytest.raises(kiln.Error, match="contiguous"):
        engine.run({"x": Foreign(torch.randn(8, 4, device="cuda").T)})


def test_outputs_that_the_data_sizes(torch):
    g = Graph()
    engine = kiln.build(g.model(y=g.NonZero(g.input("x", [3]))), device="cuda")
    inputs = torch.tensor([[1.0, 0, 2], [0, 3, 0], [0, 0, 0]], device="cuda")
    outputs = [engine.run({"x": x})["y"] for x in inputs]
    assert [y.tolist() for y in outputs] == [[[0, 2]], [[1]], [[]]]


def test_a_cpu_engine_refuses_gpu_tensors(torch):
    with pytest.raises(kiln.Error, match=r'"x" is on cuda:0.*CPU'):
        kiln.build(model(), device="cpu").run({"x": torch.ones(1, 8, device="cuda")})
