"""Plans and caches that the first release wrote still open, and mean what they meant."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import relative_error
from plans import make_fixtures, plan_file

ROOT = Path(__file__).parents[2]
FROZEN = Path(__file__).parent / "version-1"
ERRORS = {"primitives": 1e-5, "classifier": 1e-2}

NEWER_PRIMITIVES = [
    "bitcast",
    "fft",
    "packed_matmul",
    "paged_attention",
    "seed",
    "validate",
]  # than the frozen plans


def frozen(name):
    return (FROZEN / f"{name}.plan").read_bytes()


def assert_right(engine, name):
    arrays = dict(np.load(FROZEN / f"{name}.npz"))
    for case in "01":
        inputs, expected = (
            {k.split(".")[2]: x for k, x in arrays.items() if k.startswith(f"{case}.{part}.")}
            for part in ("input", "output")
        )
        outputs = engine.run(inputs)
        assert list(outputs) == list(expected)
        for key, wanted in expected.items():
            assert outputs[key].dtype == wanted.dtype, key
            if wanted.dtype.kind == "f":
                assert relative_error(outputs[key], wanted) <= ERRORS[name], key
            else:
                np.testing.assert_array_equal(outputs[key], wanted, key, strict=True)


def has_int8(engine):
    return bool({"int8", "uint8"} & {x["precision"] for x in engine.describe()["kernels"]})


@pytest.mark.parametrize("name", ERRORS)
def test_a_frozen_plan_gives_its_recorded_outputs(name, device):
    assert_right(kiln.load(frozen(name), device=device, optimization_level=0), name)


def test_a_frozen_plan_opens_whole():
    engine = kiln.load(frozen("classifier"), device="cpu", no_rebuild=True)
    assert sorted(engine.describe()["targets"]) == ["cpu", "sm_90"]
    assert has_int8(engine)
    with pytest.raises(kiln.Error, match="4x64x8x8"):
        engine.run({"image": np.zeros((5, 64, 8, 8), "f"), "x": np.zeros((5, 6), "f")})
    described = kiln.load(frozen("primitives"), device="cpu").describe()
    assert described["metadata"] == {"made by": "make_fixtures.py"}


@pytest.mark.gpu
def test_frozen_gpu_code_runs_as_it_is(monkeypatch):
    if kiln.load(frozen("classifier"), device="cuda").describe()["target"] != "sm_90":
        pytest.skip("needs an sm_90 card")
    monkeypatch.setenv("KILN_NVRTC", "/nowhere")
    assert_right(kiln.load(frozen("classifier"), device="cuda", no_rebuild=True), "classifier")


@pytest.mark.parametrize("name", ERRORS)
def test_old_and_new_plans_follow_the_specification(name):
    saved_again = kiln.load(frozen(name), device="cpu").to_bytes()
    for plan in (frozen(name), saved_again):
        assert plan_file.join(plan_file.split(plan)) == plan
    (old, old_targets), (new, new_targets) = (
        plan_file.parse(frozen(name)),
        plan_file.parse(saved_again),
    )
    assert (old.inputs, old.outputs, [*old_targets]) == (new.inputs, new.outputs, [*new_targets])


def test_the_specification_lists_each_primitive_with_its_attributes():
    page = (ROOT / "docs/plan-format.md").read_text()
    table = page.split("| Primitives | Attributes |")[1].split("\n\n")[0]
    window = "`size` `stride` `dilation` `pad` `out`"
    listed = {}
    for row in table.replace("a window", window).splitlines()[2:]:
        primitives, attributes = (re.findall(r"`(\w+)`", cell) for cell in row.split("|")[1:3])
        listed |= dict.fromkeys(primitives, attributes)
    macro = (ROOT / "src/graph/ops.h").read_text().split("#define KILN_OPS(X)")[1].split("\n\n")[0]
    known = re.findall(r"X\(\w+, (\w+)\)", macro)
    assert set(listed) == set(known)
    graph, _ = plan_file.parse(kiln.load(frozen("primitives"), device="cpu").to_bytes())
    for absent in ("plugin", *NEWER_PRIMITIVES):
        del listed[absent]
    assert {name: list(attributes) for name, attributes in graph.nodes} == listed


def test_the_frozen_plans_use_most_of_the_format():
    graph, _ = plan_file.parse(frozen("primitives"))
    assert len({x["function"][0] for _, x in graph.nodes if "function" in x}) == 48
    assert {size[0] for size in graph.sizes} == {"symbol", "sum", "product", "div", "min", "max"}
    kinds = plan_file.parse(frozen("classifier"))[1]["sm_90"].kinds
    assert kinds == {"buffer": {*range(5)}, "argument": {0, 1, 3, 4}, "step": {*range(6)}}


def test_targets_from_another_release_are_rebuilt_once(device, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    plan = plan_file.from_another_release(frozen("classifier"))
    with pytest.raises(kiln.Error, match="without rebuilding"):
        kiln.load(plan, device=device, no_rebuild=True)
    for is_first in (True, False):
        caplog.clear()
        assert_right(kiln.load(plan, device=device, optimization_level=0), "classifier")
        assert ("another release" in caplog.text) == (is_first and device == "cuda")


@pytest.mark.parametrize(
    ("known", "unknown"),
    [
        (b"top_k", b"top_q"),
        (b"gelu_tanh", b"gelu_next"),
        (b"epsilon", b"upsilon"),
        (b"uint32", b"uint24"),
    ],
)
def test_a_later_vocabulary_asks_for_an_upgrade(known, unknown):
    sections = plan_file.split(frozen("primitives"))
    sections[0].data = sections[0].data.replace(known, unknown)
    with pytest.raises(kiln.Error, match="needs a newer release"):
        kiln.load(plan_file.join(sections), device="cpu")


def test_tactics_that_are_gone_are_chosen_again():
    sections = plan_file.split(frozen("classifier"))
    tactics = {
        x["tactic"] for x in kiln.load(frozen("classifier"), device="cpu").describe()["kernels"]
    }
    for tactic in tactics:
        sections[-1].data = sections[-1].data.replace(tactic.encode(), tactic.upper().encode())
    assert plan_file.join(sections) != frozen("classifier")
    assert_right(kiln.load(plan_file.join(sections), device="cpu"), "classifier")


def test_a_refit_takes_no_code_from_another_library(nvrtc, tmp_path, monkeypatch):
    """Its kernels may want other arguments, blocks or shared memory than this one gives them."""
    earlier = kiln.load(frozen("product"), device="cpu")
    monkeypatch.setenv("KILN_DUMP_KERNELS", str(tmp_path))
    refitted = kiln.load(earlier.refit(make_fixtures.product(1)).to_bytes(), device="cpu")
    assert list(tmp_path.glob("*.cubin"))
    monkeypatch.setenv("KILN_NVRTC", "/nowhere")
    refitted.refit(make_fixtures.product(2))


def test_variants_that_were_text_keep_their_tactics_and_bounds(nvrtc):
    old = plan_file.parse(frozen("variants"))[1]["sm_90"].choices
    assert any(text.count(" up to ") > 1 for text in old)
    loaded = kiln.load(frozen("variants"), device="cpu")
    for engine in (loaded, loaded.refit(make_fixtures.product(1, "rows"))):
        new = plan_file.parse(engine.to_bytes())[1]["sm_90"].choices
        assert old == [
            "; ".join(f"{t} up to {work - 1}" if work else t for t, work, _ in variants)
            for variants in new
        ]


def test_the_frozen_caches_are_read(tmp_path, caplog):
    for name in ("calibration.cache", "timings.cache"):
        shutil.copy(FROZEN / name, tmp_path)
    timings = tmp_path / "timings.cache"
    options = make_fixtures.classifier_options(tmp_path)
    engine = kiln.build(make_fixtures.classifier()[0], timing_cache=timings, threads=3, **options)
    assert "timing cache" not in caplog.text
    assert has_int8(engine)
    assert_right(engine, "classifier")
    lines = (FROZEN / "timings.cache").read_text().splitlines()
    assert len(lines) > 1
    assert timings.read_text().splitlines()[: len(lines)] == lines
    for line in lines[1:]:
        assert int(line[:16], 16) == plan_file.hash_of(line[16:].encode())
