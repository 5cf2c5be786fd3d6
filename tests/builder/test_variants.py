"""A group over a range of sizes: its variants, and the one copy of the weights that they share."""

import re

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph, check, random
from plans import plan_file

ROWS = {"x": ((1, 2048), (64, 2048), (4096, 2048))}


def projection():
    g = Graph()
    return g.model(y=g.MatMul(g.input("x", ["rows", 2048]), random(2048, 2048) / 45))


def saved_target(engine, name):
    sections = plan_file.split(engine.to_bytes())
    graph = plan_file.Graph(sections[0])
    return next(t for t in (plan_file.Target(s, graph) for s in sections[3:]) if t.name == name)


@pytest.mark.parametrize("target", ["sm_86", "sm_90"])
def test_kernels_for_few_and_many_rows_share_their_weights(nvrtc, target):
    options = {"precision": "fp16", "optimization_level": 0, "shapes": ROWS}
    saved = saved_target(kiln.build(projection(), device="cpu", target=target, **options), target)
    families = {tactic.split()[0] for choice in saved.choices for tactic, _, _ in choice}
    assert families >= {"streaming", "wgmma" if target == "sm_90" else "mma"}
    assert saved.weight_bytes == 8 << 20


@pytest.mark.parametrize("depth", [2048, 8192])
def test_one_row_streams_large_weights(nvrtc, depth):
    g = Graph()
    model = g.model(y=g.MatMul(g.input("x", [1, depth]), random(depth, 2048)))
    saved = saved_target(kiln.build(model, device="cpu", target="sm_90", precision="fp16"), "sm_90")
    assert "streaming" in {tactic.split()[0] for choice in saved.choices for tactic, _, _ in choice}


def test_a_device_holds_one_copy_for_every_count_of_rows(device):
    options = {"precision": "fp16" if device == "cuda" else "fp32", "shapes": ROWS}
    engine = check(projection(), {"x": random(1, 2048)}, device, 3e-3, **options)
    assert engine.describe()["weight_bytes"] == pytest.approx(
        (8 if device == "cuda" else 16) << 20, 0.02
    )
    for rows in (3, 40, 700):
        x = random(rows, 2048)
        np.testing.assert_allclose(
            engine.run({"x": x})["y"], x @ random(2048, 2048) / 45, atol=2e-2
        )


@pytest.mark.parametrize("level", [0, 3])
def test_a_convolution_is_not_held_both_transformed_and_in_panels(level):
    g = Graph()
    filters = random(64, 64, 3, 3)
    model = g.model(y=g.Conv(g.input("x", [1, 64, "h", "w"]), filters, pads=[1] * 4))
    shapes = {"x": ((1, 64, 1, 1), (1, 64, 12, 12), (1, 64, 96, 96))}
    engine = check(model, {"x": random(1, 64, 5, 7)}, shapes=shapes, optimization_level=level)
    (kernel,) = engine.describe()["kernels"]
    assert len(set(re.findall(r"(?:tiles|winograd)-\d", kernel["tactic"]))) == 1


def test_a_constant_that_two_products_read_is_held_once(nvrtc):
    g = Graph()
    w = g.constant(random(512, 512))
    few, many = (g.MatMul(g.input(name, [rows, 512]), w) for name, rows in (("a", 1), ("b", 4096)))
    options = {"target": "sm_90", "precision": "fp16", "optimization_level": 0}
    engine = kiln.build(g.model(few=few, many=many), device="cpu", **options)
    assert saved_target(engine, "sm_90").weight_bytes == 512 << 10


def test_attention_is_chosen_by_queries_apart_from_keys(nvrtc):
    g = Graph(opset=23)
    lengths = {"q": "queries", "k": "keys", "v": "keys"}
    model = g.model(y=g.Attention(*(g.input(x, [1, 8, n, 64]) for x, n in lengths.items())))
    spans = {"queries": (1, 128, 1024), "keys": (16, 1024, 8192)}
    shapes = {x: [(1, 8, size, 64) for size in spans[n]] for x, n in lengths.items()}
    options = {"target": "sm_90", "precision": "fp16", "optimization_level": 0}
    engine = kiln.build(model, device="cpu", shapes=shapes, **options)

    def chosen(engine, queries, keys):
        choices = saved_target(engine, "sm_90").choices
        variants = next(c for c in choices if c[0][0].startswith("attention"))
        work = 4 * 8 * 64 * queries * keys
        return next(
            t
            for t, *most in variants
            if all(not m or size < m for size, m in zip((work, queries), most, strict=True))
        )

    assert chosen(engine, 1, 8192) != chosen(engine, 512, 16), "they do the same work"
    assert (
        saved_target(engine.refit(model), "sm_90").choices == saved_target(engine, "sm_90").choices
    )
