"""The best candidates of each CUDA family on random layers, with each generation's instructions."""

import itertools

import pytest
from random_layers import LAYERS, seeds
from tactics import verify

VARIANTS = list(itertools.product(["fp16", "fp32"], ["sm_90", "sm_80", "sm_75"]))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", seeds(len(VARIANTS)))
@pytest.mark.parametrize("layer", LAYERS)
def test_layers(layer, seed):
    # The shift keeps a variant from meeting only odd or only even seeds.
    precision, features = VARIANTS[(seed + seed // len(VARIANTS)) % len(VARIANTS)]
    verify(*LAYERS[layer](seed), "cuda", precision, max_features=features, optimization_level=1)
