"""Weights with the 2:4 pattern, on sparse tensor cores."""

import numpy as np
import pytest
from cuda_cases import case, dense
from sparse_cases import BUILDERS, SPARSE, encoder, layers, pruned
from tactics import build_verified, verify

import tensorkiln as kiln
from graphs import Graph, check, onnxruntime_outputs, random, relative_error, two_of_four

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("sparse_tensor_cores")]
OPTIONS = {"precision": "fp16", "sparsity": "enable", "optimization_level": 0}


@pytest.fixture(scope="module")
def sparse_tensor_cores():
    engine = kiln.build(layers([1], 4, 4)[0], device="cuda", optimization_level=0)
    if "sm_90" not in str(engine.describe()["targets"]):
        pytest.skip("needs sm_90")


def any_sparse(tactics):
    return any(tactic.startswith("sparse") for tactic in tactics)


def runs_sparse(engine):
    return any_sparse(kernel["tactic"] for kernel in engine.describe()["kernels"])


def deep_layer():
    """The cost model takes a sparse kernel for it."""
    g = Graph(20)
    return case(g, y=g.Softmax(dense(g, g.input("x", [1100, 768]), 768, 1536)))


@pytest.mark.parametrize(
    ("name", "precision"),
    [*((name, "fp16") for name in SPARSE), ("sparse_layers", "bf16")],
)
def test_the_likeliest_tactics(name, precision):
    tactics = verify(*SPARSE[name](), "cuda", precision, sparsity="enable", optimization_level=1)
    assert any_sparse(tactics)


@pytest.mark.slow
def test_every_tactic():
    model, inputs = pruned(*layers([71, 127], 48, 272, 8))
    tactics = verify(model, inputs, "cuda", "fp16", sparsity="enable")
    assert {"sparse 192x128 g1 t2 paired", "sparse 96x256 g4 t1 paired"} <= tactics


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("name", ["sparse_layers", "sparse_blocks"])
def test_8_bit_tactics(name, precision):
    model, inputs = SPARSE[name]()
    options = OPTIONS | {"precision": precision, "calibration": [inputs]}
    engine, tactics = build_verified(
        model, device="cuda", layer_precision=f"*={precision}", **options
    )
    assert any_sparse(tactics["verified"])
    assert relative_error(engine.run(inputs)["y"], onnxruntime_outputs(model, inputs)["y"]) < 0.06


def test_only_the_option_and_the_pattern_together_bring_sparse_kernels():
    def tactics_of(model, **options):
        return build_verified(model, device="cuda", **OPTIONS | options)[1]["verified"]

    assert not any_sparse(tactics_of(SPARSE["sparse_layers"]()[0], sparsity="disable"))
    assert not any_sparse(tactics_of(BUILDERS["sparse_layers"]()[0]))
    for place in [(0, 0), (28, 39)]:
        g, weights = Graph(), two_of_four(random(32, 40), 0)
        weights[place[0] : place[0] + 3, place[1]] = 1
        assert not any_sparse(tactics_of(g.model(y=g.MatMul(g.input("x", [70, 32]), weights))))


@pytest.mark.parametrize("mean", [0.0, 8.0])
def test_norms_dissolve_and_lose_no_accuracy(mean):
    model, inputs = pruned(*encoder([2, 100], 160, 272, mean))
    wanted = onnxruntime_outputs(model, inputs)["y"]
    sparse, centred = (
        kiln.build(model, device="cuda", **OPTIONS | {"sparsity": mode})
        for mode in ("enable", "disable")
    )
    assert not any("norm" in kernel["operations"] for kernel in sparse.describe()["kernels"])
    errors = [relative_error(engine.run(inputs)["y"], wanted) for engine in (sparse, centred)]
    assert errors[0] < 1.5 * errors[1]


def test_a_plan_keeps_its_bits_and_its_option(tmp_path):
    model, inputs = pruned(*deep_layer())
    engine = check(model, inputs, "cuda", 3e-3, **OPTIONS)
    assert runs_sparse(engine)
    engine.save(tmp_path / "plan")
    loaded = kiln.load(tmp_path / "plan", device="cuda", no_rebuild=True)
    np.testing.assert_array_equal(loaded.run(inputs)["y"], engine.run(inputs)["y"])
    kiln.build(model, device="cpu", **OPTIONS).save(tmp_path / "portable")
    assert runs_sparse(kiln.load(tmp_path / "portable", device="cuda", optimization_level=0))


def test_a_refit_may_keep_or_break_the_pattern():
    full, inputs = deep_layer()
    engine = kiln.build(pruned(*deep_layer())[0], device="cuda", **OPTIONS)
    for model, is_sparse in [(full, False), (pruned(*deep_layer())[0], True)]:
        engine = engine.refit(model)
        assert runs_sparse(engine) == is_sparse
        wanted = onnxruntime_outputs(model, inputs)["y"]
        assert relative_error(engine.run(inputs)["y"], wanted) < 3e-3


def test_an_overflow_is_reported():
    model, inputs = pruned(*deep_layer())
    engine = kiln.build(model, device="cuda", **OPTIONS)
    assert runs_sparse(engine)
    inputs["x"][1099] = np.sign(inputs["x"][1099]) * 60000
    with pytest.raises(kiln.Error, match="FP16"):
        engine.run(inputs)


def test_any_number_of_rows():
    model, inputs = pruned(*deep_layer())
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    del model.graph.value_info[:]
    engine = kiln.build(model, device="cuda", shapes={"rows": (600, 1100, 1200)}, **OPTIONS)
    assert runs_sparse(engine)
    for rows in (600, 1025):
        some = {"x": inputs["x"][:rows]}
        assert relative_error(engine.run(some)["y"], onnxruntime_outputs(model, some)["y"]) < 3e-3
