"""The table of options: what people really type is accepted, and the rest gets a remedy."""

import pytest

import tensorkiln as kiln
from graphs import Graph


def model(name="x"):
    g = Graph()
    return g.model(y=g.Relu(g.input(name, ["n", "c"])))


@pytest.mark.parametrize("name", ["input:0", "a=b", 'it\'s "x"', "x,y", " x"])
def test_a_shape_finds_any_name(name):
    engine = kiln.build(model(name), device="cpu", shapes={name: (2, 3)})
    assert engine.describe()["inputs"][0]["shape"] == [2, 3]


@pytest.mark.parametrize("text", ["1x3,2x3,8x3", " 1X3 , 2 x 3 , 8\u00d73 "])
def test_a_range_as_typed(text):
    port = kiln.build(model(), device="CPU", shapes={"x": text}).describe()["inputs"][0]
    assert port["profiles"] == [{"min": [1, 3], "opt": [2, 3], "max": [8, 3]}]


@pytest.mark.parametrize(
    ("key", "value", "remedy"),
    [
        ("shape", "=1x3", "NAME=1x3x224x224"),
        ("shape", "x=1x-3", "NAME=1x3x224x224"),
        ("shape", "x=1x3,224", "NAME=1x3x224x224"),
        ("shape", "x=4x3,2x3,8x3", "MIN <= OPT <= MAX"),
        ("shape", "x=1x3,2,8x3", "same number of axes"),
        ("shape", "x=1x99999999999", r"below 2\^31"),
        ("precision", "fp64", "fp32, tf32, fp16"),
        ("precision", "fp16+bf16", "an 8-bit type"),
        ("layer_precision", "conv1", "one of fp32"),
        ("threads", "-1", "0 for every core"),
        ("optimization_level", "6", "0 to 5"),
        ("target", "sm_61", "sm_75"),
        ("device", "cuda:one", "cuda:N"),
        ("no_rebuild", "perhaps", "true or false"),
    ],
)
def test_a_bad_value_is_refused_with_the_remedy(key, value, remedy):
    with pytest.raises(kiln.Error, match=f"{key.replace('_', '-')} .* is not valid.*{remedy}"):
        kiln.build(model(), **{"device": "cpu", key: value})
