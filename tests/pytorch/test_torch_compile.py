# ruff: noqa: F811
import copy
import warnings

import pytest
from torch_support import FallbackWarning, assert_same, builds, compiled, strict, torch  # noqa: F401

from tensorkiln.torch._weights import digests

nn, F = torch.nn, torch.nn.functional


def convnet():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)).eval()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.heads = nn.LayerNorm(32), nn.Linear(32, 96)

    def forward(self, x, mask=None):
        q, k, v = self.heads(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        return {"sum": x + y.transpose(1, 2).flatten(2), "parts": (y, None)}


def test_open_sizes_share_an_engine(device, builds):
    net = convnet().to(device)
    fast = compiled(net)
    for shape in (2, 3, 8, 8), (3, 3, 12, 10), (5, 3, 16, 6):
        x = torch.randn(shape, device=device)
        assert_same(fast(x), net(x))
    assert builds() <= 2
    x = torch.randn(70, 3, 4, 4, device=device)
    assert_same(fast(x), net(x))


def test_attention_with_keywords_and_nested_results(device):
    net = Attention().to(device)
    x, mask = torch.randn(2, 5, 32, device=device), torch.rand(2, 1, 5, 5, device=device) > 0.3
    assert_same(compiled(net)(x), net(x))
    assert_same(compiled(net)(x, mask=mask), net(x, mask=mask))


@pytest.mark.parametrize("is_norm_first", [False, True])
def test_pytorchs_fused_transformer_layers(is_norm_first):
    layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, norm_first=is_norm_first).eval()

    def function(x, padding):
        attended = layer.self_attn(x, x, x, key_padding_mask=padding)
        plain = layer.self_attn(x, x, x, need_weights=False)
        return layer(x), layer(x, src_key_padding_mask=padding), attended, plain

    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    assert_same(compiled(function)(x, padding), function(x, padding))


def test_autocast(device):
    net, x = Attention().to(device), torch.randn(2, 5, 32, device=device)
    image, vision = torch.randn(2, 3, 8, 8, device=device), convnet().to(device)
    with torch.autocast(device):
        assert_same(compiled(net)(x), net(x), 2e-2)
        assert_same(compiled(vision)(image), vision(image), 2e-2)


def test_strides_are_taken_and_kept():
    net = nn.Conv2d(3, 4, 3)
    last = torch.randn(2, 3, 8, 6).contiguous(memory_format=torch.channels_last)
    for x in last, torch.randn(2, 3, 16, 6)[:, :, 1::2], torch.randn(6).expand(2, 3, 8, 6):
        got = compiled(net, dynamic=False)(x)
        assert_same(got, net(x))
        assert got.stride() == net(x).stride()


def test_views_and_writes_to_arguments():
    def function(x, total):
        total.add_(x.sum())
        y = x * 2
        return x[1], y, y.t()[1:]

    x, total = torch.randn(3, 4), torch.zeros(())
    row, y, part = compiled(function)(x, total)
    assert_same((row, y, part, total), (*function(x, torch.zeros(())), x.sum()))
    assert row.data_ptr() == x[1].data_ptr() and part.data_ptr() == y[0, 1].data_ptr()


def test_an_integer_argument_is_open():
    def function(x, count):
        return x.repeat(count, 1)[count // 2 :] * count

    fast, x = compiled(function, dynamic=True), torch.randn(3, 4)
    for count in 2, 5, 6:
        assert_same(fast(x, count), function(x, count))


CHANGES = {
    "in place": lambda net: net.weight.mul_(2),
    "through data": lambda net: net.weight.data[1].add_(1),
    "new data": lambda net: setattr(net.weight, "data", torch.randn_like(net.weight)),
    "new parameter": lambda net: setattr(net, "bias", nn.Parameter(net.bias + 1)),
    "state": lambda net: net.load_state_dict(nn.Linear(4, 3).state_dict()),
}


def test_changed_weights_are_noticed(device):
    net, x = nn.Linear(4, 3).to(device), torch.randn(2, 4, device=device)
    fast = compiled(net)
    for change in CHANGES.values():
        fast(x)
        change(net)
        assert_same(fast(x), net(x))


@pytest.mark.parametrize("change", CHANGES)
def test_each_graph_notices_a_change(change):
    with torch.inference_mode():
        net, inputs = nn.Linear(4, 3), (torch.randn(2, 4), torch.randn(4))
        fast = compiled(net, dynamic=False)
        for _ in range(2):
            for x in inputs:
                assert_same(fast(x), net(x))
            CHANGES[change](net)


def test_weights_that_numpy_shares():
    net, x = nn.Linear(4, 3), torch.randn(2, 4)
    array = net.weight.detach().numpy()
    fast = compiled(net)
    fast(x)
    array += 1
    assert_same(fast(x), net(x))


def test_one_element_written_through_an_old_address(device):
    net, x = nn.Embedding(3000, 7).to(device), torch.tensor([0, 2999], device=device)
    alias = torch.from_dlpack(net.weight.detach())
    fast = compiled(net)
    for place in (2999, 6), (0, 0):
        fast(x)
        alias[place] += 1
        assert_same(fast(x), net(x))


@pytest.mark.gpu
def test_weights_that_a_cuda_graph_writes():
    net, x = nn.Linear(4, 3).cuda(), torch.randn(2, 4, device="cuda")
    fast, step = compiled(net), torch.cuda.CUDAGraph()
    with torch.cuda.graph(step):
        net.weight.mul_(2)
    fast(x)
    torch.cuda._sleep(50_000_000)  # so the write is still queued when the call begins
    step.replay()
    assert_same(fast(x), net(x))


def test_frozen_weights_are_not_read_again():
    nets, x = [nn.Linear(4, 3), nn.Linear(4, 3)], torch.randn(2, 4)
    wanted = [net(x) for net in nets]
    for net, y in zip(nets * 2, wanted * 2, strict=True):
        assert_same(compiled(net, options={"freeze_weights": True})(x), y)
        net.weight.zero_()


def test_restless_weights_stop_causing_builds(builds):
    net, x = nn.Linear(5, 3), torch.randn(2, 5)
    fast = compiled(net)
    for _ in range(8):
        net.bias.add_(1)
        assert_same(fast(x), net(x))
    assert builds() == 3


def test_modules_of_one_class_keep_their_own_weights(builds):
    nets, x = [nn.Linear(6, 3), nn.Linear(6, 3)], torch.randn(2, 6)
    for net in nets * 3:
        assert_same(compiled(net)(x), net(x))
    assert builds() == 2


def test_builds_are_cached_and_damage_is_repaired(builds, tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    net, x = convnet(), torch.randn(2, 3, 8, 8)
    for count in 1, 1, 2:
        torch._dynamo.reset()
        if count == 2:
            next(tmp_path.glob("torch/*.plan")).write_bytes(b"damaged")
        assert_same(compiled(copy.deepcopy(net))(x), net(x))
        assert builds() == count


def test_a_digest_follows_the_values_of_any_layout_and_length(device):
    long = torch.arange(3_000_000.0, device=device).view(1000, -1)  # of several pieces
    other = long.clone()
    other[-1, -1] = 0
    alike = [long, long.cpu(), long.t().contiguous().t()]
    unlike = [other, long.flip(0), long.view(-1), long[:0], long[5, 5], long[:1, 6], long[:1, 7]]
    assert len(set(digests(alike))) == 1
    assert len(set(digests(alike + unlike))) == 1 + len(unlike)


def test_traces_are_cached_by_all_that_decides_them(device, tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    net, x = Attention().to(device), torch.randn(2, 5, 32, device=device)
    counts = torch._dynamo.utils.counters["aot_autograd"]

    def traces(x, scale=2):
        def function(x):
            return net(x * scale)["sum"].mT + torch.tensor([1, -torch.inf, 3, 4, 5], device=device)

        torch._dynamo.reset()
        before = counts["total"]
        assert_same(compiled(function)(x), function(x), 2e-2)
        return counts["total"] - before

    assert (traces(x), traces(x + 1)) == (1, 0)
    (path,) = tmp_path.glob("torch/*.json")
    path.write_text(path.read_text().replace("aten.add", "aten.sub"))
    assert (traces(x), traces(x)) == (1, 0)
    assert traces(x, 3) == traces(x.mT.contiguous().mT) == 1
    with torch.autocast(device):
        assert traces(x) == 1


def test_what_kiln_lacks_stays_with_one_message(builds):
    def function(x):
        return torch.lgamma(x.exp() + 1).t().tanh().lgamma()

    fast, x = compiled(function), torch.randn(3, 4)
    with warnings.catch_warnings(record=True) as messages:
        warnings.simplefilter("always", FallbackWarning)
        for _ in range(2):
            assert_same(fast(x), function(x))
    (message,) = [str(m.message) for m in messages if m.category is FallbackWarning]
    assert "aten.lgamma" in message and "no such operator" in message
    assert builds() == 2


def test_gradients_stay_in_pytorch():
    net, x = nn.Linear(4, 3), torch.randn(2, 4)
    with torch.enable_grad(), pytest.warns(FallbackWarning, match="gradients"):
        compiled(net)(x).sum().backward()
    assert_same(net.weight.grad, x.sum(0).expand(3, 4))


def test_a_wrong_option_is_an_error():
    with pytest.raises(Exception, match="no option 'precison'"):
        compiled(nn.ReLU(), options={"precison": "fp16"})(torch.ones(2))


@pytest.mark.gpu
@pytest.mark.parametrize("is_frozen", [False, True])
def test_capture_in_a_cuda_graph(is_frozen):
    net, x = convnet().cuda(), torch.randn(2, 3, 8, 8, device="cuda")
    fast = compiled(net, options={"precision": "fp16", "freeze_weights": is_frozen})
    graph = torch.cuda.CUDAGraph()
    fast(x)
    with torch.cuda.graph(graph):
        y = fast(x)
    x.normal_()
    if not is_frozen:
        net[0].weight.normal_()
    graph.replay()
    assert_same(y, net(x), 1e-2)
