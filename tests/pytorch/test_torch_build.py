import pickle

import pytest
from torch_support import FallbackWarning, assert_same, strict, torch  # noqa: F401

import tensorkiln as kiln

nn = torch.nn


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)

    def forward(self, x, pair, *, scale=1, shift=None):
        y = self.linear(x + pair["a"]) * scale + shift
        return {"y": y, "more": [y, pair["b"], None, torch.tensor([1.0, 2.0]).to(x.device) + 1]}


def test_an_engine_is_called_like_its_module_after_saving_too(tmp_path):
    net = Nested()
    x, pair = torch.randn(2, 4), {"a": torch.randn(4), "b": torch.arange(3)}
    keywords = {"scale": 3, "shift": torch.randn(3)}
    engine = kiln.build(net, example_inputs=(x, pair), example_kwargs=keywords)
    engine.save(tmp_path / "net.plan")
    x = torch.randn(4, 2).t()
    for called in engine, kiln.load(tmp_path / "net.plan"), pickle.loads(pickle.dumps(engine)):
        assert_same(called(x, pair, **keywords), net(x, pair, **keywords))
        assert_same(called(**keywords, pair=pair, x=x), net(x, pair, **keywords))
        with pytest.raises(kiln.Error, match='built for "scale" = 3'):
            called(x, pair, **{**keywords, "scale": 2})
        with pytest.raises(kiln.Error, match="the engine takes"):
            called(x)
        with pytest.raises(kiln.Error, match="has shape"):
            called(x[:1], pair, **keywords)


def test_open_sizes(device):
    net, x = nn.Linear(4, 3).to(device), torch.randn(2, 4, device=device)
    program = torch.export.export(net, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    ranged = kiln.build(net, example_inputs=(x[:1],), shapes={"input": ((1, 4), (2, 4), (8, 4))})
    for engine in kiln.build(program), ranged, kiln.load(ranged.to_bytes(), device=device):
        for batch in 1, 7:
            x = torch.randn(batch, 4, device=device)
            assert_same(engine(x), net(x))


@pytest.mark.parametrize("is_shared", [False, True])
def test_calls_and_plans_follow_the_weights(is_shared):
    net, x = nn.Linear(4, 3), torch.randn(2, 4)
    weight = net.weight.detach().numpy() if is_shared else net.weight.data
    engine = kiln.build(net, example_inputs=(x,))
    for _ in range(4):
        weight += 1
        assert_same(engine(x), net(x))
        assert_same(kiln.load(engine.to_bytes())(x), net(x))
    assert_same(torch.from_numpy(engine.run({"input": x.numpy()})["output"]), net(x))


@pytest.mark.parametrize(
    "shapes", [{"in*": ("1x4", "2x4", "8x4")}, "input=1x4,2x4,8x4", ((1, 4), (2, 4), (8, 4))]
)
def test_shapes_are_taken_as_for_any_model(shapes):
    net, x = nn.Linear(4, 3), torch.randn(7, 4)
    assert_same(kiln.build(net, example_inputs=(x[:2],), shapes=shapes)(x), net(x))


def normed(device):
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval().to(device)


def test_replaced_and_rearranged_weights_are_followed(device):
    net, x = normed(device), torch.randn(2, 4, device=device)
    engine = kiln.build(net, example_inputs=(x,))
    net.load_state_dict(normed(device).state_dict(), assign=True)
    assert_same(engine(x), net(x))
    net[1].running_mean = torch.randn(4, device=device)
    assert_same(engine(x), net(x))
    net[0].weight.data = net[0].weight.data.t()
    assert_same(engine(x), net(x))
    net[0].weight.data = net[0].weight.data[:2]
    with pytest.raises(kiln.Error, match=r"\[4, 4\] .* now .* \[2, 4\]"):
        engine(x)


def test_a_module_that_is_converted_or_moved_away_needs_frozen_weights(device):
    net, x = normed(device), torch.randn(2, 4, device=device)
    following, frozen = (
        kiln.build(net, example_inputs=(x,), freeze_weights=freezes) for freezes in (False, True)
    )
    wanted = net(x)
    net.double() if device == "cpu" else net.cpu()
    with pytest.raises(kiln.Error, match="build the engine again"):
        following(x)
    assert_same(frozen(x), wanted)


def test_a_split_engine_runs_and_says_why_it_has_no_plan(tmp_path):
    class Split(nn.Linear):
        def forward(self, x):
            return super().forward(x).lgamma() + 1

    net, x = Split(4, 3), torch.randn(2, 4)
    with pytest.warns(FallbackWarning, match="lgamma"):
        engine = kiln.build(net, example_inputs=(x,))
    assert_same(engine(x), net(x))
    with pytest.raises(kiln.Error, match="lgamma"):
        engine.save(tmp_path / "net.plan")


def test_a_module_needs_examples():
    with pytest.raises(kiln.Error, match="example_inputs"):
        kiln.build(nn.ReLU())
