"""What docs/limits.md says of sizes, memory, files and names."""

import numpy as np
import onnx
import pytest
from onnx import helper

import tensorkiln as kiln
from formats.wire import field
from graphs import Graph, random
from large_models import WEIGHT_FORMS, measure_command

ROW = np.arange(4096, dtype=np.float32)


def chain_of_functions(depth, calls):
    """Each calls the next `calls` times, and the last negates."""
    header = '<domain: "own", opset_import: ["": 18, "own": 1]>\n'
    text = '<ir_version: 10, opset_import: ["": 18, "own": 1]>\n'
    text += "main (float[1] x) => (float[1] y) { y = own.F1(x) }\n"
    for level in range(1, depth):
        body = " ".join(f"x{i + 1} = own.F{level + 1}(x{i})" for i in range(calls))
        text += f"{header} F{level}(x0) => (x{calls}) {{ {body} }}\n"
    return onnx.parser.parse_model(f"{text}{header} F{depth}(x) => (y) {{ y = Neg(x) }}")


def nested_ifs(depth):
    """As bytes, since protobuf's own library refuses such depths."""

    def graph(node, name):
        return field(1, node) + field(12, field(1, name))

    plain = graph(helper.make_node("Neg", ["x"], ["z"]).SerializeToString(), "z")
    inner = plain
    for level in range(depth):
        node = helper.make_node("If", ["c"], [f"y{level}"]).SerializeToString()
        for name, branch in [("then_branch", inner), ("else_branch", plain)]:
            node += field(5, field(1, name) + field(6, branch))
        inner = graph(node, f"y{level}")
    for name, dtype in [("x", onnx.TensorProto.FLOAT), ("c", onnx.TensorProto.BOOL)]:
        inner += field(11, helper.make_tensor_value_info(name, dtype, []).SerializeToString())
    return field(1, 10) + field(7, inner) + field(8, field(2, 18))


def one_node(shape, operator, *operands):
    g = Graph()
    model = g.model(y=g.node(operator, g.input("x", shape), *operands))
    model.graph.output[0].ClearField("type")
    return model


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: nested_ifs(65), "nest deeper than the limit of 64"),
        (lambda: chain_of_functions(65, 1), "nest deeper than the limit of 64"),
        (lambda: chain_of_functions(60, 2), "more than the limit of 2097152 nodes"),
        (lambda: one_node([1] * 9, "Neg"), '"x" has more than the limit of 8 axes'),
        (lambda: one_node([1] * 8, "Unsqueeze", [0]), "Unsqueeze.*9 axes, and the limit is 8"),
        (lambda: one_node([2**16, 2**15], "CumSum", 0), r"CumSum.*limit of 2\^31 - 1"),
        (lambda: one_node([1], "Expand", [2**30] * 3), r"Expand.*limit of 2\^31 - 1"),
        (lambda: b"layer " + b"{ a " * 100_000, "nest at most 32 deep"),
    ],
)
def test_a_refusal_names_the_limit(make, words):
    with pytest.raises(kiln.Error, match=words):
        kiln.build(make(), device="cpu")


def test_nesting_up_to_the_limit_works():
    x = np.float32([3])
    assert kiln.build(chain_of_functions(64, 1), device="cpu").run({"x": x})["y"] == -3
    plan = kiln.build(nested_ifs(64), device="cpu").to_bytes()
    assert kiln.load(plan, device="cpu").run({"x": x[0], "c": np.True_})["y63"] == -3


def test_a_run_past_the_size_limit_is_refused():
    g = Graph()
    x = g.input("x", ["n", 1])
    engine = kiln.build(g.model(y=g.Add(x, g.Transpose(x), name="outer")), device="cpu")
    with pytest.raises(kiln.Error, match=r"outer.*fewer than 2\^31 elements"):
        engine.run({"x": np.zeros((2**16, 1), np.float32)})
    assert engine.run({"x": np.float32([[1], [2]])})["y"].tolist() == [[2, 3], [3, 4]]


def pick_from(g, large):
    model = g.model(y=g.Gather(large, g.input("i", [], np.int64)))
    return kiln.build(model, device="cpu", optimization_level=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda g: g.Range(0.0, 2.0**24, 1.0),
        lambda g: g.Tile(ROW, [4096]),
        lambda g: g.Reshape(g.Add(ROW[:, None] * 4096, ROW), [-1]),
    ],
)
def test_what_is_too_large_to_fold_is_left_for_the_run(make):
    g = Graph()
    engine = pick_from(g, make(g))
    assert len(engine.to_bytes()) < 100_000
    assert engine.run({"i": np.int64(4095)})["y"] == 4095


@pytest.mark.slow
def test_folding_stops_doubling_a_constant():
    g = Graph()
    large = g.constant(ROW)
    for _ in range(18):
        large = g.Concat(large, large, axis=0)
    assert len(pick_from(g, large).to_bytes()) < 513 << 20


@pytest.mark.parametrize(
    ("form", "megabytes", "level"),
    [
        ("mixed", 200, 0),
        pytest.param("one_tensor", 600, 3, marks=pytest.mark.slow),
        pytest.param("transposed", 1200, 3, marks=pytest.mark.slow),
    ],
)
def test_peak_memory_is_under_twice_the_weights(build_dir, tmp_path, form, megabytes, level):
    weight_bytes, expected = WEIGHT_FORMS[form](tmp_path, megabytes * 10**6, width=1024)
    for arguments in (
        f"build heavy.onnx -o heavy.plan --optimization-level {level}",
        "run heavy.plan --input x=x.npy --output-dir .",
    ):
        command = [build_dir / "kiln", *arguments.split(), "--device=cpu"]
        assert measure_command(command, tmp_path)[0] < 2 * weight_bytes, arguments
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, atol=1e-4)
    for name in ("heavy.data", "heavy.plan"):
        (tmp_path / name).unlink()


def test_no_name_reaches_kernel_source(nvrtc, tmp_path, monkeypatch):
    def name(what):
        return f'MARK {what} */ "\\\n#error %s%n'

    g = Graph()
    g.constants.append(onnx.numpy_helper.from_array(random(16, 16), name("weight")))
    x = g.input(name("input"), [name("size"), 16])
    y = g.Softmax(g.MatMul(x, name("weight"), name=name("product")), name=name("softmax"))
    model = g.model(**{name("output"): g.Concat(y, x, axis=0, name=name("concat"))})
    helper.set_model_props(model, {name("key"): name("value")})
    monkeypatch.setenv("KILN_DUMP_KERNELS", str(tmp_path))
    kiln.build(model, device="cpu", target="sm_90", optimization_level=0)
    assert len(list(tmp_path.glob("*.cu"))) >= 2
    assert not any(b"MARK" in path.read_bytes() for path in tmp_path.iterdir())
