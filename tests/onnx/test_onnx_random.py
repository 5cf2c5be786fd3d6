"""Random operators build only with a seed, and then follow their distributions."""

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph

COUNT = 40000
INPUTS = {"x": np.full(COUNT, 0.25, np.float32), "logits": np.log([[1, 3, 6]], dtype=np.float32)}


def model():
    g = Graph()
    x = g.input("x", ["n"])
    return g.model(
        normal=g.RandomNormalLike(x, mean=3.0, scale=2.0),
        other=g.RandomNormalLike(x, mean=3.0, scale=2.0),
        fixed=g.RandomNormal(shape=[200, 200]),
        uniform=g.RandomUniformLike(x, low=-1.0, high=3.0),
        unit=g.RandomUniform(shape=[COUNT]),
        coin=g.Bernoulli(x),
        choice=g.Multinomial(g.input("logits", [1, 3]), sample_size=COUNT),
    )


def test_without_a_seed_they_are_listed_with_the_remedy():
    with pytest.raises(kiln.Error, match=r"(?s)7 unsupported.*Multinomial.*--random-seed"):
        kiln.build(model(), device="cpu")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_they_follow_their_distributions(device, precision):
    y = kiln.build(model(), device=device, precision=precision, random_seed=1).run(INPUTS)
    moments = {
        "normal": (3, 2),
        "fixed": (0, 1),
        "uniform": (1, 4 / 12**0.5),
        "unit": (0.5, 1 / 12**0.5),
        "coin": (0.25, 3**0.5 / 4),
    }
    for name, (mean, deviation) in moments.items():
        np.testing.assert_allclose(
            [y[name].mean(), y[name].std()], [mean, deviation], atol=deviation / 50, err_msg=name
        )
    np.testing.assert_allclose(np.mean(y["fixed"] ** 4), 3, atol=0.2)
    np.testing.assert_allclose(np.bincount(y["choice"][0]) / COUNT, [0.1, 0.3, 0.6], atol=0.01)
    series = [y["normal"], np.roll(y["normal"], 1), y["other"], y["uniform"], y["coin"]]
    np.testing.assert_allclose(np.corrcoef(series), np.eye(5), atol=0.02)


def test_the_seed_alone_decides_the_noise():
    first, same, other = (
        kiln.build(model(), device="cpu", random_seed=seed).run(INPUTS)["normal"]
        for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, same)
    assert abs(np.corrcoef(first, other)[0, 1]) < 0.02
