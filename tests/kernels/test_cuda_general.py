"""Every candidate of the general CUDA families, against the reference and ONNX Runtime."""

import pytest
from general_cases import ANY_PRECISION, EXACT_ONLY, build, random_movements

from graphs import check

pytestmark = pytest.mark.gpu


def name_of(case):
    return case.__name__


@pytest.mark.parametrize("case", ANY_PRECISION + EXACT_ONLY, ids=name_of)
def test_every_tactic(case):
    check(*build(case), "cuda", verify_tactics=True)


@pytest.mark.parametrize("case", ANY_PRECISION, ids=name_of)
def test_every_fp16_tactic(case):
    check(*build(case), "cuda", 4e-3, precision="fp16", verify_tactics=True)


@pytest.mark.parametrize("case", ANY_PRECISION[:3], ids=name_of)
def test_bf16_with_the_oldest_instructions(case):
    check(*build(case), "cuda", 2e-2, precision="bf16", max_features="sm_75", verify_tactics=True)


@pytest.mark.parametrize("seed", range(12))
def test_random_movements(seed):
    check(*random_movements(seed), "cuda", verify_tactics=True)
