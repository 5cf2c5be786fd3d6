"""Every candidate of the matmul and convolution families, against the reference evaluation."""

import pytest
from cuda_cases import PRODUCTS, batched, beyond_l2, bottlenecks, perceptron

import tensorkiln as kiln
from graphs import check, onnxruntime_outputs, relative_error

ERRORS = {"fp32": 2e-6, "tf32": 2e-3, "fp16": 3e-3, "bf16": 3e-2}
SAMPLE = ["residual", "batched", "uneven_window"]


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
@pytest.mark.parametrize("name", PRODUCTS)
def test_every_fp16_tactic(name):
    verify(name, "fp16")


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
