"""FP16 and BF16. The reference evaluation rounds every node, which is the worst a device may do."""

import numpy as np
import pytest
from onnx import helper
from probing import optimized, probe

import tensorkiln as kiln
from graphs import Graph, check, random


def linear(g, x, depth=8, width=8, **attributes):
    return g.MatMul(x, random(depth, width, seed=len(g.nodes)) / depth**0.5, **attributes)


def agrees(g, y, inputs, device, error=3e-3):
    """On the reference evaluation, and on a device."""
    check(g.model(y=y), inputs, device, error, precision="fp16")
    return optimized(g, y, inputs=inputs, error=error, precision="fp16")


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", "float16"), ("bf16", "bfloat16")])
def test_casts_stand_only_at_the_borders(precision, dtype):
    g = Graph()
    x = g.Relu(g.Conv(g.input("x", ["n", 3, 6, 6]), random(8, 3, 3, 3), random(8)))
    x = g.Flatten(g.GlobalAveragePool(g.MaxPool(x, kernel_shape=[2, 2])))
    after = optimized(g, g.Gemm(x, random(8, 4), random(4)), precision=precision, error=2e-2)
    assert [node.dtype for node in after.nodes] == [dtype] * (len(after.nodes) - 1) + ["float32"]
    assert after.ops.count("cast") == 2


def test_an_output_is_cast_before_its_reshape(device):
    """So that the product's kernel writes it, as after TensorRT's fully connected layer."""
    g = Graph()
    y = g.Unsqueeze(g.Relu(linear(g, g.input("x", ["n", 8]))), [2, 3])
    assert agrees(g, y, {"x": random(3, 8)}, device).ops[-3:] == ["relu", "cast", "reshape"]


def test_a_spelt_out_layer_norm_does_not_overflow(device):
    g = Graph()
    x = linear(g, g.input("x", [1, 4, 8]), 8, 768)
    d = g.Sub(x, g.ReduceMean(x, axes=[-1]))
    y = g.Div(d, g.Sqrt(g.Add(g.ReduceMean(g.Pow(d, 2.0), axes=[-1]), 1e-5)))
    after = agrees(g, y, {"x": random(1, 4, 8) * 300}, device)
    assert after.outputs["y0"].var(axis=-1) == pytest.approx(1, abs=1e-2)


def test_linear_attention_does_not_overflow(device):
    """EfficientViT's form: a column of ones among the values gives the divisor."""
    g = Graph()
    x = g.input("x", [2, 512, 8])
    q, k, v = g.Relu(linear(g, x)), g.Relu(linear(g, x)), linear(g, x)
    memory = g.MatMul(g.Transpose(k, perm=[0, 2, 1]), g.Pad(v, [0, 0, 0, 0, 0, 1], 1.0))
    sums, divisor = g.Split(g.MatMul(q, memory), [8, 1], axis=2, outputs=2)
    y = linear(g, g.Div(sums, g.Add(divisor, 1e-5)))
    after = agrees(g, y, {"x": random(2, 512, 8) * 40}, device)
    assert [node.dtype for node in after.nodes if node.op == "matmul"][-3:] == [
        "float32",
        "float32",
        "float16",
    ]


def test_a_bias_computed_in_16_bits_is_not_widened_for_a_gpu():
    g = Graph(23)
    x = linear(g, g.input("x", [1, 2, 16, 8]))
    y = g.Attention(x, x, x, linear(g, x, 8, 16))
    assert optimized(g, y, stage="sm_90", precision="fp16", error=3e-3).ops.count("cast") == 2


@pytest.mark.parametrize("attends", [False, True])
def test_a_huge_mask_factor_stays_finite(device, attends):
    g = Graph()
    x = linear(g, g.input("x", [1, 4, 8]))
    bias = g.Mul(g.Sub(1.0, g.input("mask", [4])), -1e12)
    p = g.Softmax(g.Add(g.MatMul(x, g.Transpose(x, perm=[0, 2, 1])), bias))
    inputs = {"x": random(1, 4, 8) / 2, "mask": np.array([1, 1, 0, 0], np.float32)}
    after = agrees(
        g, g.MatMul(p, x) if attends else linear(g, g.Tile(p, [1, 1, 2])), inputs, device
    )
    assert ("attention" in after.ops) == attends


@pytest.mark.parametrize("as_constant", [False, True])
def test_a_row_masked_by_the_lowest_float_is_uniform(device, as_constant):
    g = Graph()
    mask = np.zeros((2, 8), np.float32)
    mask[1] = np.finfo(np.float32).min
    scores = g.MatMul(g.input("x", [2, 8]), np.eye(8, dtype=np.float32))
    p = g.Softmax(g.Add(scores, mask if as_constant else g.input("mask", [2, 8])))
    inputs = {"x": np.full((2, 8), -20, np.float32)} | ({} if as_constant else {"mask": mask})
    after = agrees(g, g.MatMul(p, np.eye(8, dtype=np.float32)), inputs, device)
    np.testing.assert_array_equal(after.outputs["y0"], np.full((2, 8), 0.125))


def test_an_unrecognised_sum_of_squares_is_wide(device):
    g = Graph()
    x = linear(g, g.input("x", [4, 8]))
    unit = g.Div(x, g.Max(g.ReduceL2(x, axes=[1]), 1e-12))
    after = agrees(g, linear(g, unit), {"x": random(4, 8) * 500}, device)
    assert [node.dtype for node in after.all("matmul")] == ["float16"] * 2


def test_a_power_spectrum_reaches_its_filter_bank_in_fp32(device):
    g = Graph()
    real, imaginary = (linear(g, x) for x in [g.input("x", [4, 8])] * 2)
    power = g.Add(g.Mul(real, real), g.Mul(imaginary, imaginary))
    y = linear(g, g.Log(g.MatMul(power, abs(random(8, 8)))))
    after = agrees(g, y, {"x": random(4, 8) * 500}, device)
    assert [node.dtype for node in after.all("matmul")][-2:] == ["float32", "float16"]


def test_boxes_are_decoded_to_a_fraction_of_a_pixel():
    g = Graph()
    offsets = g.Sigmoid(g.Add(linear(g, g.input("x", [8, 8])), random(8)))
    y = g.Mul(g.Add(offsets, np.arange(120, 128, dtype=np.float32)), 32.0)
    assert optimized(g, y, precision="fp16", error=5e-6).only("matmul").dtype == "float16"


def test_positions_stay_exact_on_their_way_to_a_layer():
    g = Graph()
    positions = g.Cast(g.input("positions", [4, 1], np.int64), to=1)
    y = linear(g, g.Sin(g.MatMul(positions, abs(random(1, 8)))))
    inputs = {"positions": np.arange(4097, 4101).reshape(4, 1)}
    optimized(g, y, inputs=inputs, precision="fp16", error=2e-3)


def test_a_large_table_is_stored_narrow():
    g = Graph()
    y = linear(g, g.Gather(random(1000, 8), g.input("ids", [5], np.int64)))
    assert optimized(g, y, precision="fp16", error=2e-3).only("gather").dtype == "float16"


def test_a_bound_beyond_the_range_saturates():
    g = Graph()
    y = linear(g, g.Clip(linear(g, g.input("x", [4, 8])), 0.0, 3e38))
    assert optimized(g, y, precision="fp16", error=2e-3).only("min").dtype == "float16"


def test_a_branch_keeps_its_types(device):
    g = Graph()
    x = linear(g, g.input("x", [4, 8]))
    branches = {
        f"{side}_branch": helper.make_graph(
            [helper.make_node(op, [x], [side])],
            side,
            [],
            [helper.make_tensor_value_info(side, 1, [4, 8])],
        )
        for side, op in (("then", "Relu"), ("else", "Neg"))
    }
    y = linear(g, g.If(g.input("c", [], bool), **branches))
    agrees(g, y, {"x": random(4, 8), "c": np.array(False)}, device)


def three_layers():
    g = Graph()
    x = g.input("x", [4, 8])
    for name in ("/body[0]/fc", "/body[1]/fc", "/head/fc"):
        x = g.Relu(linear(g, x, name=name))
    return g.model(y=x)


@pytest.mark.parametrize(
    ("precision", "patterns", "bits"),
    [
        ("fp16", ["/body[1]/fc=fp32"], ["float16", "float32", "float16"]),
        ("fp16", ["*fc=fp32", "/head*=bf16"], ["float32", "float32", "bfloat16"]),
        ("fp32", ["/body*=fp16"], ["float16", "float16", "float32"]),
    ],
)
def test_layers_are_given_precisions_by_pattern(precision, patterns, bits):
    after = probe(three_layers(), precision=precision, layer_precision=patterns)
    assert [node.dtype for node in after.all("matmul")] == bits


def test_tf32_spares_a_layer_that_asks_for_fp32():
    after = probe(three_layers(), precision="tf32", layer_precision="/head/fc=fp32")
    assert ["tf32=1" in node.text for node in after.all("matmul")] == [True, True, False]


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(kiln.Error, match='no layer matches "head"'):
        kiln.build(three_layers(), device="cpu", layer_precision={"head": "fp32"})


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_images_are_taken_as_bytes(device, precision):
    g = Graph()
    model = g.model(y=g.Conv(g.input("x", ["n", 3, "h", 8]), random(16, 3, 3, 3), pads=[1] * 4))
    mean, scale = [120, 110, 100], 1 / 58
    pixels = np.random.default_rng(0).integers(0, 256, (2, 6, 8, 3), np.uint8)
    shapes = {"x": ((1, 3, 4, 8), (2, 3, 6, 8), (4, 3, 9, 8))}
    engine = kiln.build(
        model, device=device, precision=precision, shapes=shapes, image_input={"x": (mean, scale)}
    )
    assert engine.inputs["x"] == (np.uint8, (-1, -1, 8, 3))
    floats = ((pixels - mean) * scale).transpose(0, 3, 1, 2).astype(np.float32)
    expected = kiln.build(model, device="cpu").run({"x": floats})["y"]
    np.testing.assert_allclose(
        engine.run({"x": pixels})["y"], expected, atol=1e-4 if precision == "fp32" else 3e-2
    )


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("y=0:1", "no such input"),
        ("x=1,2:1", "one for each"),
        ("x=0", "MEAN:SCALE"),
        ("x=0:1/0", "MEAN:SCALE"),
    ],
)
def test_a_wrong_image_input_is_refused(option, message):
    g = Graph()
    with pytest.raises(kiln.Error, match=message):
        kiln.build(g.model(y=g.Neg(g.input("x", [1, 3, 8, 8]))), device="cpu", image_input=option)
