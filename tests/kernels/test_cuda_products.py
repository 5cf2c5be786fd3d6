"""Every candidate of the matmul and convolution families, against the reference evaluation."""

import pytest
from cuda_cases import PRODUCTS
from graphs import check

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
@pytest.mark.parametrize("name", ["uneven_window", "grey_stem"])
def test_every_tactic_with_the_oldest_instructions(name):
    verify(name, "fp16", max_features="sm_75")
