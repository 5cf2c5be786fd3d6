"""A decoder over a pool of pages that the caller owns, against PyTorch."""

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph, random, relative_error

torch = pytest.importorskip("torch")

LAYERS, HEADS, GROUPS, WIDTH, WORDS, SLOTS = 2, 4, 2, 64, 96, 64
MODEL, PROMPTS, STEPS = HEADS * WIDTH, (63, 1, 128), 200
SIZES = {"q": HEADS * WIDTH, "k": GROUPS * WIDTH, "v": GROUPS * WIDTH, "out": MODEL, "head": WORDS}
TABLE = random(WORDS, MODEL, dtype=np.float16)


def weight(name, layer):
    return (random(MODEL, SIZES[name], seed=8 * layer + list(SIZES).index(name)) / 16).astype("f2")


def paged_decoder():
    g = Graph(opset=23)
    x = g.Gather(TABLE, g.input("ids", ["tokens"], np.int64))
    shapes = {"starts": [4], "lengths": [3], "pages": [3, "width"]}
    tables = [g.input(name, shape, np.int32) for name, shape in shapes.items()]
    outputs = {}
    for i in range(LAYERS):
        normed = g.RMSNormalization(x, np.ones(MODEL, np.float16))
        heads = [g.Reshape(g.MatMul(normed, weight(n, i)), [0, -1, WIDTH]) for n in "qkv"]
        pools = [g.input(f"old{i}{n}", ["pool", GROUPS, SLOTS, WIDTH], np.float16) for n in "kv"]
        y, outputs[f"new{i}k"], outputs[f"new{i}v"] = g.PagedAttention(
            *heads, *pools, *tables, outputs=3, domain="kiln"
        )
        x = g.Add(x, g.MatMul(g.Reshape(y, [0, MODEL]), weight("out", i)))
    return g.model(logits=g.MatMul(x, weight("head", 0)), **outputs)


def torch_logits(ids, dtype, device):
    def project(x, name, layer):
        return x @ torch.from_numpy(weight(name, layer)).to(device, dtype)

    x = torch.from_numpy(TABLE[ids]).to(device, dtype)
    for i in range(LAYERS):
        normed = torch.nn.functional.rms_norm(x, [MODEL], eps=1e-5)
        heads = [project(normed, n, i).view(1, len(ids), -1, WIDTH).transpose(1, 2) for n in "qkv"]
        y = torch.nn.functional.scaled_dot_product_attention(
            *heads, is_causal=True, enable_gqa=True
        )
        x = x + project(y.transpose(1, 2).reshape(-1, MODEL), "out", i)
    return project(x, "head", 0).float().cpu().numpy()


def test_each_step_is_as_close_to_fp32_as_eager_fp16_is(device):
    generator = np.random.default_rng(0)
    ids = [generator.integers(0, WORDS, length + STEPS) for length in PROMPTS]
    exact, eager = ([torch_logits(x, t, device) for x in ids] for t in (torch.float32, torch.half))
    engine = kiln.build(
        paged_decoder(), device=device, state={"old*": "new*"}, optimization_level=0
    )
    assert "copy" not in [kernel["operations"] for kernel in engine.describe()["kernels"]]
    session = engine.session()
    pool = np.full((20, GROUPS, SLOTS, WIDTH), np.nan, np.float16)
    session.set_state(dict.fromkeys(engine.state, pool))
    pages = generator.permutation(20)[:18].reshape(3, 6).astype(np.int32)

    def errors(firsts, lengths):
        spans = [slice(*span) for span in zip(firsts, lengths, strict=True)]

        def taken(rows):
            return np.concatenate([row[span] for row, span in zip(rows, spans, strict=True)])

        starts = np.int32([0, *np.cumsum(lengths - firsts)])
        inputs = {"ids": taken(ids), "starts": starts, "lengths": lengths, "pages": pages}
        logits = session.run(inputs)["logits"]
        return relative_error(logits, taken(exact)), relative_error(taken(eager), taken(exact))

    prompts = np.int32(PROMPTS)
    steps = [errors(0 * prompts, prompts)]
    steps += [errors(prompts + i, prompts + i + 1) for i in range(STEPS)]
    ours, theirs = np.transpose(steps)
    print(f"error: mean {ours.mean():.2e}, worst {ours.max():.2e}")
    print(f"eager FP16's: mean {theirs.mean():.2e}, worst {theirs.max():.2e}")
    assert ours.mean() <= 1.05 * theirs.mean()
    assert ours.max() <= 1.2 * theirs.max()
