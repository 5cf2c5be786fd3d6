"""Each converter against eager PyTorch. A case holds many operators, since tracing is slow."""

import pytest
from torch_support import assert_same, compiled, strict, torch  # noqa: F401

F = torch.nn.functional


def arithmetic(x, i):
    return [
        *(x.abs().sqrt(), x.sign(), (x * 3).trunc(), (x * 3).round(), x.abs().log1p(), i.sin()),
        *(x.abs().log2(), x.abs().rsqrt(), x**2, 2**x, i**2, x % 0.7, x.fmod(-0.7), 1 - x),
        *((i - 3) // 2, (i - 3) % -2, x // 0.3, i / 2, torch.div(i - 3, 2, rounding_mode="trunc")),
        *(x.add(x, alpha=2), x.clamp(min=0.1), x.clamp(x.mean(), x.max()), i > 1.5, x != x.relu()),
        *((x > 0) & (x < 1), (x > 0) + (x < -1), ~i, i ^ 1, torch.logical_or(i, i), x.isnan()),
        *(F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.hardswish(x), F.hardsigmoid(x)),
        *(F.elu(x), F.selu(x), F.celu(x, 2.0), F.softplus(x, 2, 1), F.mish(x), F.relu6(x * 9)),
        *(F.leaky_relu(x), x.masked_fill(x > 0, -torch.inf), (x.half() * 1e-3 * 1e5).isinf()),
    ]


def reductions(x, i):
    return [
        *(x.sum(), x.sum((0, -1), keepdim=True), x.mean(1), x.prod(1), x.amax((1, 2)), x.min()),
        *(*x.max(1), x.argmin(), x.argmax(2, keepdim=True), (x > 1).any(1), (x > -1).all()),
        *(
            x.var(1),
            x.std((2, 3), correction=0),
            *torch.var_mean(x, 0),
            x.norm(dim=1),
            (x > 0).sum(),
        ),
        *(x.cumsum(2), i.cumsum(0), *x.topk(2), *x.sort(1, descending=True), x.logsumexp(1)),
        *(x.softmax(1), x.log_softmax(-1), F.normalize(x)),
    ]


def movement(x, i):
    y, z = x.clone(), x.clone()
    y[:, 1:3] = 1
    y[0, :, ::2] += 2
    z[:, i[:1]] = x[:, :1]
    z[x > 1] = 0
    index = (x > 0).long()
    return [
        *(
            y,
            z,
            x[:, i],
            x[:, i, :, i],
            x[:, i, i],
            x[:, :, i[:, None], i],
            x[..., -1],
            x.flip(1, 2),
        ),
        *(x.roll((1, -2), (2, 3)), x.roll(3), x.repeat(2, 1, 1, 1, 2), torch.stack([x, y], -1)),
        *(torch.cat(x.chunk(2, 1)[::-1], 2), x.gather(1, index), x.scatter(1, index[:, :1], 2.0)),
        *(x.scatter_add(1, index, x), x.index_select(2, i), F.embedding(i, x[0, 0]), x.tril()),
        *(
            F.pad(x, (1, 2, -1, 0), value=3),
            F.pad(x, (1, 2, 2, 0), "reflect"),
            x.unfold(2, 3, 2) + 1,
        ),
        *(torch.arange(1, x.shape[2], 2), torch.linspace(0, 1, 5), torch.ones_like(x), F.glu(x, 1)),
        F.pixel_shuffle(x, 2),
    ]


def layers(x, i):
    weight = torch.arange(72.0).sin().view(4, 2, 3, 3)
    return [
        F.conv2d(x, weight, weight[:, 0, 0, 0], 2, 1, groups=2),
        F.conv_transpose2d(x, weight, None, 2, 1, 1),
        F.conv1d(x.flatten(2), weight[..., 0], dilation=2, groups=2),
        *(F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool1d(x[0], 2), F.avg_pool2d(x, 2)),
        *(F.avg_pool2d(x, 3, 2, 1, True, False), F.adaptive_avg_pool2d(x, (3, 2))),
        *(F.group_norm(x, 2), F.instance_norm(x), F.layer_norm(x.transpose(1, 3), [4])),
        *(F.rms_norm(x.transpose(1, 3), [4]), torch.einsum("bchw,bcvw->bhv", x, x)),
        *(F.interpolate(x, scale_factor=2), F.interpolate(x, (9, 5), mode="bilinear")),
        *(F.interpolate(x, (3, 8), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")),
        *(F.adaptive_max_pool2d(x, (1, 3)), F.adaptive_max_pool2d(x, (3, 4))),
        F.grid_sample(x, x[..., :2], align_corners=False),
        F.scaled_dot_product_attention(x, x[:, :2], x[:, :2], enable_gqa=True, scale=0.5),
    ]


@pytest.mark.parametrize("function", [arithmetic, reductions, movement, layers])
@pytest.mark.parametrize("is_open", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_operators(function, is_open):
    fast = compiled(function, fullgraph=True)
    for batch, height in [(2, 7), (3, 10)][: 1 + is_open]:
        x, i = torch.randn(batch, 4, height, 6), torch.tensor([3, 0, 2])
        if is_open:
            torch._dynamo.maybe_mark_dynamic(x, [0, 2])
        for number, pair in enumerate(zip(fast(x, i), function(x, i), strict=True)):
            print("result", number)
            assert_same(*pair)


def test_a_negative_token_is_an_error():
    with pytest.raises(Exception, match="index"):
        compiled(torch.nn.Embedding(4, 2))(torch.tensor([1, -1]))


@pytest.mark.parametrize("function", [torch.gather, lambda x, axis, i: x.scatter(axis, i, 1.0)])
def test_a_negative_place_is_an_error(function):
    with pytest.raises(Exception, match="index"):
        compiled(lambda x, i: function(x, 0, i))(torch.zeros(4), torch.tensor([1, -1]))


def test_floor_division_by_zero_infinity_and_a_near_multiple():
    values = torch.tensor([-7, -1, 0, 0.1, 1, 6, torch.inf, -torch.inf])
    a, b = values[:, None], values.clone()
    torch.testing.assert_close(compiled(lambda a, b: a // b)(a, b), a // b, equal_nan=True)
