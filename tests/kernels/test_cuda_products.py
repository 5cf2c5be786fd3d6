"""Every candidate of the matmul and convolution families, against the reference evaluation."""

import numpy as np
import pytest
from cuda_cases import (
    PRODUCTS,
    batched,
    beyond_l2,
    block_with_shortcut,
    bottlenecks,
    case,
    dense,
    excited,
    layer_norm,
    normed_layers,
    perceptron,
)

import tensorkiln as kiln
from graphs import Graph, check, onnxruntime_outputs, random, relative_error

ERRORS = {"fp32": 2e-6, "tf32": 2e-3, "fp16": 3e-3, "bf16": 3e-2}
SAMPLE = ["residual", "batched", "uneven_window"]

LONG = ["norm_after_sum", "wide_norm", "modulated", "group_normed", "upsampled"]


def verify(name, precision, **options):
    model, inputs = PRODUCTS[name]()
    check(
        model,
        inputs,
        "cuda",
        ERRORS[precision],
        precision=precision,
        verify_tactics=True,
        **options,
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.slow if name in LONG else ()) for name in PRODUCTS],
)
def test_every_fp16_tactic(name):
    verify(name, "fp16")


@pytest.mark.gpu
@pytest.mark.parametrize("name", LONG)
def test_the_likeliest_tactics_of_many_products(name):
    verify(name, "fp16", optimization_level=2)


def open_batch(model, inputs):
    """Gives the first size a range, so that every kernel reads the packing that they share."""
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    del model.graph.value_info[:]
    name, x = next(iter(inputs.items()))
    return {name: (x.shape, x.shape, (len(x) + 1, *x.shape[1:]))}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        (name, "fp16")
        for name in (
            "one_row",
            "few_rows",
            "long_depth",
            "many_tiles",
            "uneven_window",
            "dilated",
            "uneven_volume",
            "short_last_group",
            "norm_after_sum",
            "gated_layer",
            "excited",
        )
    ]
    + [("few_rows", "tf32"), ("dilated", "tf32")],
)
def test_every_tactic_on_shared_weights(name, precision):
    model, inputs = PRODUCTS[name]()
    options = {"precision": precision, "shapes": open_batch(model, inputs), "optimization_level": 2}
    check(model, inputs, "cuda", ERRORS[precision], verify_tactics=True, **options)


@pytest.mark.gpu
def test_every_8_bit_tactic_on_shared_weights():
    model, inputs = perceptron()
    options = {
        "calibration": [inputs],
        "layer_precision": "*=int8",
        "shapes": open_batch(model, inputs),
    }
    engine = check(
        model,
        inputs,
        "cuda",
        0.1,
        precision="int8",
        verify_tactics=True,
        optimization_level=2,
        **options,
    )
    assert {"int8", "uint8"} & {k["precision"] for k in engine.describe()["kernels"]}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "fused"), [("gated", "mul+conv+add"), ("dense_layer", "mul+add+relu+conv+relu")]
)
def test_scaling_by_channel_joins_the_convolution(name, fused):
    model, _ = PRODUCTS[name]()
    built = kiln.build(model, device="cuda", precision="fp16", optimization_level=0).describe()
    is_fused = fused in [kernel["operations"] for kernel in built["kernels"]]
    assert is_fused == (built["target"] == "sm_90")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("norm_on_branch", 5),
        ("norm_after_sum", 5),
        ("wide_norm", 5),
        ("gated_layer", 4),
        ("modulated", 12),
        ("group_normed", 9),
        ("upsampled", 7),
        ("excited", 3),
        ("expanded", 3),
        ("expanded_and_excited", 3),
    ],
)
def test_work_between_products_joins_their_kernels(name, kernels):
    model, _ = PRODUCTS[name]()
    built = kiln.build(model, device="cuda", precision="fp16", optimization_level=0).describe()
    if built["target"] != "sm_90":
        pytest.skip("needs wgmma")
    operations = [kernel["operations"] for kernel in built["kernels"]]
    assert len(operations) == kernels, operations


@pytest.mark.gpu
@pytest.mark.parametrize("place", range(4))
def test_a_layer_of_a_block_may_add_its_own_input(place):
    options = {"precision": "fp16", "optimization_level": 0}
    check(*block_with_shortcut(place), "cuda", ERRORS["fp16"], **options)


@pytest.mark.gpu
@pytest.mark.parametrize("place", [1, 3])
def test_the_layers_of_a_block_may_differ_in_type(place):
    model, inputs = block_with_shortcut(None)
    pinned = [node.name for node in model.graph.node if node.op_type == "Conv"][place]
    options = {"precision": "fp16", "layer_precision": f"{pinned}=bf16", "optimization_level": 0}
    check(model, inputs, "cuda", ERRORS["bf16"], **options)


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [96, 3072])
def test_equal_rows_get_equal_bits_wherever_they_lie(depth):
    """Else the rows that two tiles share would vary from run to run."""
    g = Graph(20)
    x = dense(g, g.input("x", [197, depth]), depth, 384)
    model, inputs = case(g, y=g.Softmax(g.Gelu(dense(g, layer_norm(g, x, 384, 2), 384, 200, 4))))
    engine = kiln.build(model, device="cuda", precision="fp16", optimization_level=0)
    y = engine.run({"x": np.repeat(inputs["x"][:1], 197, axis=0)})["y"]
    np.testing.assert_array_equal(y, np.repeat(y[:1], 197, axis=0))


@pytest.mark.gpu
@pytest.mark.parametrize("epsilon", [1e-5, 1e-12])
def test_a_row_of_equal_numbers_normalises_to_beta(epsilon):
    g = Graph(20)
    x = g.Add(g.MatMul(g.input("x", [70, 64]), random(64, 768)), np.full(768, 3.1, np.float32))
    beta, weights = random(768, seed=1), random(768, 64) / 28
    y = g.MatMul(g.LayerNormalization(x, 1 + random(768) / 4, beta, epsilon=epsilon), weights)
    engine = kiln.build(g.model(y=y), device="cuda", precision="fp16", optimization_level=0)
    y = engine.run({"x": np.zeros((70, 64), np.float32)})["y"]
    assert abs(y - beta @ weights).max() < 4e-3


@pytest.mark.gpu
def test_a_large_and_deep_expansion_keeps_its_own_kernel():
    model, _ = excited([32, 672, 14, 14], 0, depth=112)
    built = kiln.build(model, device="cuda", precision="fp16", optimization_level=0).describe()
    assert not any(kernel["tactic"].startswith("expansion") for kernel in built["kernels"])


@pytest.mark.gpu
def test_a_norm_stays_where_its_neighbour_has_two_results():
    model, inputs = normed_layers([2, 75], 96, after=False, shows_hidden=True)
    engine = check(model, inputs, "cuda", ERRORS["fp16"], precision="fp16", optimization_level=0)
    assert sum("norm" in kernel["operations"] for kernel in engine.describe()["kernels"]) >= 1


@pytest.mark.gpu
@pytest.mark.parametrize("features", ["sm_80", "sm_90"])
def test_a_large_product_of_activations(features):
    model, inputs = batched([2, 1, 1030, 1004], [2, 1, 1004, 530])
    check(
        model,
        inputs,
        "cuda",
        ERRORS["fp16"],
        precision="fp16",
        max_features=features,
        optimization_level=0,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("features", ["sm_80", "sm_90"])
def test_large_layers_are_right_in_both_directions(features):
    check(*beyond_l2(3), "cuda", ERRORS["fp16"], precision="fp16", max_features=features)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
@pytest.mark.parametrize("name", SAMPLE)
def test_every_tactic_of_other_types(name, precision):
    verify(name, precision)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["grouped", "depthwise", "one_row", "grey_stem"])
def test_every_fp32_tactic_of_special_layers(name):
    verify(name, "fp32")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["uneven_window", "grey_stem", "odd_filters"])
def test_every_tactic_with_the_oldest_instructions(name):
    verify(name, "fp16", max_features="sm_75")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("make", "precision", "features"),
    [
        (bottlenecks, "int8", "sm_90"),
        (bottlenecks, "int8", "sm_75"),
        (perceptron, "int8", "sm_90"),
        (perceptron, "fp8", "sm_90"),
    ],
)
def test_every_8_bit_tactic(make, precision, features):
    model, inputs = make()
    options = {"precision": precision, "calibration": [inputs], "layer_precision": f"*={precision}"}
    engine = kiln.build(
        model,
        device="cuda",
        verify_tactics=True,
        max_features=features,
        optimization_level=2,
        **options,
    )
    assert {"int8", "uint8", "float8_e4m3fn"} & {
        k["precision"] for k in engine.describe()["kernels"]
    }
    simulated = kiln.build(
        model, device="cuda", simulate_quantization=True, optimization_level=0, **options
    )
    expected = onnxruntime_outputs(model, inputs)["y"]
    errors = [relative_error(e.run(inputs)["y"], expected) for e in (engine, simulated)]
    assert errors[0] < 1.5 * errors[1]
