"""ONNX's own node tests, through `tensorkiln.backend`, at the suite's own tolerances."""

import re
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

import tensorkiln as kiln
from graphs import onnxruntime_outputs
from tensorkiln import backend

ORDINARY_TYPES = {
    getattr(TensorProto, name)
    for name in ["BOOL", "FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE"]
    + [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
}
# The suite's names for the inputs that decide a rank or an axis. No other may be fixed.
STRUCTURAL_INPUTS = {"axes", "axis", "block_shape", "pos_at"}
STRUCTURAL_IN_ONE_CASE = {"test_affine_grid_3d_align_corners_expanded": {"size"}}


def in_default_domain(case):
    return all(node.domain in ("", "ai.onnx") for node in case.model.graph.node)


def element_type(kind):
    for container in ("optional_type", "sequence_type"):
        if kind.HasField(container):
            kind = getattr(kind, container).elem_type
    return kind.tensor_type.elem_type


def is_ordinary(case):
    values = [*case.model.graph.input, *case.model.graph.output]
    return all(element_type(value.type) in ORDINARY_TYPES for value in values)


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = {case.name: case for case in collect_testcases(None) if in_default_domain(case)}
ORDINARY = [name for name, case in CASES.items() if is_ordinary(case)]


def expected_failures(device):
    """Name -> what happens: "refused: WORDS" of the error, or a word that the file explains."""
    lines = (Path(__file__).parent / "expected_failures.txt").read_text().splitlines()
    rows = [line.split(maxsplit=2) for line in lines if line and not line.startswith("#")]
    return {name: outcome for name, where, outcome in rows if where in ("all", device)}


EXPECTED_FAILURES = {device: expected_failures(device) for device in ("cpu", "cuda")}


def arrays(values):
    return [numpy_helper.to_array(x) if isinstance(x, TensorProto) else x for x in values]


def run_case(case, device):
    """Each output beside the one expected."""
    prepared = backend.prepare(case.model, device, optimization_level=0)
    for inputs, expected in case.data_sets:
        outputs = prepared.run(arrays(inputs))
        assert set(prepared.fixed_inputs) <= STRUCTURAL_IN_ONE_CASE.get(
            case.name, STRUCTURAL_INPUTS
        )
        for output, wanted in zip(outputs, arrays(expected), strict=True):
            if isinstance(wanted, list):
                yield from zip(output, wanted, strict=True)
            elif wanted is None:
                assert output is None
            else:
                yield output, np.asarray(wanted)


def assert_passes(case, pairs):
    for output, expected in pairs:
        Runner.assert_similar_outputs([expected], [output], case.rtol, case.atol)


def assert_differs_only_by_rounding(case, pairs):
    with pytest.raises(AssertionError):
        assert_passes(case, pairs)
    for output, expected in pairs:
        assert (output.dtype, output.shape) == (expected.dtype, expected.shape)
        last_place = {"float32": 2**-23, "float16": 2**-10, "bfloat16": 2**-7}[expected.dtype.name]
        output, expected = output.astype(np.float64), expected.astype(np.float64)
        peak = np.abs(expected[np.isfinite(expected)]).max()
        np.testing.assert_allclose(output, expected, rtol=0, atol=4 * last_place * peak)


@pytest.mark.parametrize("name", ORDINARY)
def test_node(name, device):
    case, outcome = CASES[name], EXPECTED_FAILURES[device].get(name)
    if outcome is None:
        assert_passes(case, run_case(case, device))
    elif outcome == "random":
        for output, expected in run_case(case, device):
            assert (output.dtype, output.shape) == (expected.dtype, expected.shape)
    elif outcome == "inexact":
        assert_differs_only_by_rounding(case, list(run_case(case, device)))
    elif outcome == "as ONNX Runtime":
        names = [value.name for value in case.model.graph.input]
        inputs = dict(zip(names, arrays(case.data_sets[0][0]), strict=True))
        (expected,) = onnxruntime_outputs(case.model, inputs).values()
        assert_passes(case, [(output, expected) for output, _ in run_case(case, device)])
    else:
        with pytest.raises(kiln.Error, match=outcome.removeprefix("refused: ")):
            list(run_case(case, device))


def where_defined(case, expected):
    """A float outside a 4-bit type casts to anything: the suite's answer varies with ml_dtypes."""
    if not re.match(r"test_cast(like)?_FLOAT(16)?_to_U?INT4", case.name):
        return ...
    source, limits = arrays(case.data_sets[0][0])[0], ml_dtypes.iinfo(expected.dtype)
    return (source >= limits.min) & (source <= limits.max)


@pytest.mark.parametrize("name", sorted(set(CASES) - set(ORDINARY)))
def test_other_types_are_right_or_refused(name, device):
    try:
        pairs = list(run_case(CASES[name], device))
    except kiln.Error as error:
        assert any(words in str(error) for words in ("support", "must saturate"))
        return
    for output, expected in pairs:
        assert output.dtype == expected.dtype
        defined = where_defined(CASES[name], expected)
        np.testing.assert_array_equal(
            output.astype(np.float64)[defined], expected.astype(np.float64)[defined]
        )


@pytest.mark.parametrize(("where", "share"), [("cpu", 0.97), ("cuda", 0.96)])
def test_the_expected_failures_are_few(where, share):
    assert set(EXPECTED_FAILURES[where]) <= set(ORDINARY)
    passing = set(ORDINARY) - set(EXPECTED_FAILURES[where])
    assert len(passing) >= share * len(ORDINARY)
    assert len({node.op_type for name in passing for node in CASES[name].model.graph.node}) >= 168


SUITE = Path(onnx.__file__).parent / "backend/test/data"


@pytest.mark.parametrize("folder", sorted(SUITE.glob("pytorch-*/test_*")), ids=lambda p: p.name)
def test_models_from_early_pytorch(folder, device):
    def load(kind):
        files = sorted((folder / "test_data_set_0").glob(f"{kind}_*.pb"))
        return arrays(onnx.load_tensor(file) for file in files)

    model = onnx.load(folder / "model.onnx")
    outputs = backend.run_model(model, load("input"), device, optimization_level=0)
    Runner.assert_similar_outputs(load("output"), outputs, rtol=1e-3, atol=1e-5)
