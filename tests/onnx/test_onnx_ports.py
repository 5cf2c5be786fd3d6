"""Inputs with defaults, optionals and sequences."""

import numpy as np
import onnx
import pytest
from onnx import helper

import tensorkiln as kiln
from graphs import Graph, random
from runs import agrees, parsed


def gained():
    return parsed("g (float[n] x, float gain) => (float[n] y) { y = Mul(x, gain) }", gain=2.0)


def test_a_default_is_replaced_only_for_the_runs_that_say_so(device):
    x = {"x": random(3)}
    engine = agrees(gained(), [x, {**x, "gain": np.array(5, np.float32)}, x], device)
    assert (list(engine.inputs), engine.defaults) == (["x"], {"gain": 2})


def test_a_default_can_be_fixed():
    engine = kiln.build(gained(), device="cpu", fix_input={"gain": [3]})
    assert engine.run({"x": np.float32([1, 2])})["y"].tolist() == [3, 6]
    with pytest.raises(kiln.Error, match="fixed to 3"):
        engine.run({"x": np.float32([1, 2]), "gain": 4.0})


def test_defaults_of_open_size_and_ones_that_decide_a_size(device):
    model = parsed(
        """g (float[6] x, float[m] tail, int64[1] k) => (float[] y) {
          all = Concat<axis = 0>(x, tail)
          y, places = TopK(all, k)
        }""",
        tail=np.zeros(0, np.float32),
        k=[2],
    )
    x = {"x": random(6)}
    agrees(model, [x, {**x, "tail": random(4) + 1}, {**x, "k": np.array([5])}, x], device)


def test_a_default_that_decides_an_axis_stays_a_constant_until_it_is_given():
    model = parsed(
        """g (float[2,3] x, int64[1] axes, float gain) => (float[] y) {
          sum = ReduceSum<keepdims = 0>(x, axes)
          y = Mul(sum, gain)
        }""",
        axes=[0],
        gain=2.0,
    )
    engine = agrees(model, [{"x": random(2, 3), "gain": np.array(3, np.float32)}], "cpu")
    assert list(engine.defaults) == ["gain"]


def classifier(lists_weights):
    g = Graph()
    x = g.Conv(g.input("x", [1, 3, 8, 8]), random(4, 3, 3, 3))
    x = g.Relu(g.BatchNormalization(x, random(4), random(4, seed=1), random(4), random(4) ** 2))
    y = g.Gemm(g.Reshape(x, [1, -1]), random(144, 5), random(5))
    for weight in g.constants if lists_weights else ():
        g.inputs.append(helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
    return g.model(y=y)


def test_listing_the_weights_as_inputs_changes_nothing():
    listed, plain = (kiln.build(classifier(x), device="cpu", optimization_level=0) for x in (1, 0))
    assert listed.to_bytes() == plain.to_bytes()


def test_a_listed_weight_can_still_be_replaced(device):
    model, x = classifier(True), {"x": random(1, 3, 8, 8)}
    runs = [x, {**x, "constant0": random(4, 3, 3, 3, seed=9)}, x]
    agrees(model, runs, device, inputs=["constant0"])
    engine = agrees(model, runs, device, reloads=False)
    with pytest.raises(kiln.Error, match="inputs="):
        kiln.load(engine.to_bytes(), device=device).run(runs[1])


def test_calibration_takes_defaults_as_they_are():
    model = parsed(
        "g (float[n,8] x, float gain) => (float[] y) { a = Mul(x, gain) y = MatMul(a, w) }",
        gain=2.0,
        w=random(8, 8),
    )
    samples = [{"x": random(4, 8)}]
    agrees(model, samples, "cpu", 0.03, precision="int8", calibration=samples)


def optional(shape="n"):
    return parsed(
        f"""g (optional(float[{shape}]) extra, float[n] x) => (float[n] y) {{
          has = OptionalHasElement(extra)
          y = If(has) <then_branch = a () => (float[] p) {{
                         e = OptionalGetElement(extra) p = Add(x, e) }},
                       else_branch = b () => (float[] q) {{ q = Neg(x) }}>
        }}"""
    )


@pytest.mark.parametrize("shape", ["n", "m", "3"])
def test_an_optional_input(device, shape):
    engine, x, extra = kiln.build(optional(shape), device=device), random(3), random(3, seed=1)
    for engine in (engine, kiln.load(engine.to_bytes(), device=device)):  # noqa: B020
        for given in ({"extra": extra}, {}, {"extra": extra}, {"extra": None}):
            wanted = -x if given.get("extra") is None else x + extra
            np.testing.assert_array_equal(engine.run({"x": x, **given})["y"], wanted)


def test_an_optional_that_is_needed_is_named(device):
    model = parsed(
        "g (optional(float[2]) x) => (float[2] y) { e = OptionalGetElement(x) y = Neg(e) }"
    )
    engine = agrees(model, [{"x": random(2)}], device)
    with pytest.raises(kiln.Error, match="cannot run"):
        engine.run({})


def test_an_optional_output(device):
    model = parsed("g (optional(float[2]) x) => (optional(float[2]) y) { y = Identity(x) }")
    engine = kiln.build(model, device=device)
    assert engine.run({}) == {"y": None}
    assert engine.run({"x": [1, 2]})["y"].tolist() == [1, 2]


def test_the_check_follows_what_a_run_was_given():
    x = {"x": random(3)}
    for model, extra in ((optional(), "extra"), (gained(), "gain")):
        for given in (x, {**x, extra: random(3, seed=1) if extra == "extra" else 7.0}):
            assert kiln.check(model, given, device="cpu").fault is None


def test_a_list_of_feature_maps(device):
    model = parsed(
        """g (float[n,4,6] x) => (seq(float[]) maps, float[] y, seq(float[]) none) {
          y = Relu(x)
          most = ReduceMax(x, one)
          maps = SequenceConstruct(y, most)
          none = SequenceEmpty()
        }""",
        one=[1],
    )
    engine = agrees(model, [{"x": random(n, 4, 6)} for n in (1, 2)], device)
    assert list(engine.outputs) == ["maps.0", "maps.1", "y", "none"]


@pytest.mark.parametrize("share", [1, 2])
def test_a_sequence_whose_length_the_run_decides(device, share):
    model = parsed(
        "g (float[n,3] x) => (seq(float[]) parts) { parts = SplitToSequence(x, share) }",
        share=share,
    )
    agrees(model, [{"x": random(n, 3)} for n in (5, 1, 4)], device)


@pytest.mark.parametrize("rows", ["n", "2"])
def test_a_sequence_as_an_input(device, rows):
    model = parsed(
        f"""g (seq(float[{rows},3]) xs, int64 at) => (float[] all, float[] one, int64 count,
                                                     seq(float[]) more) {{
          all = ConcatFromSequence<axis = 0>(xs)
          one = SequenceAt(xs, at)
          count = SequenceLength(xs)
          more = SequenceInsert(xs, all)
        }}"""
    )
    lengths = [(2, 4, 1), (3,), (0, 2)] if rows == "n" else [(2, 2, 2), (2,)]
    runs = [
        {"xs": [random(n, 3, seed=i) for i, n in enumerate(each)], "at": np.array(-1)}
        for each in lengths
    ]
    engine = agrees(model, runs, device)
    with pytest.raises(kiln.Error, match='"xs"'):
        engine.run({"xs": [random(2, 3), random(2)], "at": 0})
    with pytest.raises(kiln.Error, match='"xs"'):
        engine.run({"xs": [random(2, 3), random(2, 2)], "at": 0})


def test_an_empty_sequence_as_an_input(device):
    model = parsed("g (seq(float[n]) xs) => (int64 count) { count = SequenceLength(xs) }")
    agrees(model, [{"xs": []}, {"xs": [random(2)]}], device)


def test_a_map_over_sequences(device):
    model = parsed(
        """g (seq(float[?]) xs, seq(float[?]) ys, float[1] k) => (seq(float[]) a, seq(int64[]) b) {
          a, b = SequenceMap(xs, ys, k) <body = f (float[?] x, float[?] y, float[1] c) =>
              (float[] p, int64[] q) { s = Add(x, y) p = Mul(s, c) q = Shape(x) }>
        }"""
    )
    runs = [
        {"xs": [random(n) for n in each], "ys": [random(n, seed=1) for n in each], "k": random(1)}
        for each in ((3, 1, 4), (2,))
    ]
    agrees(model, runs, device)


@pytest.mark.parametrize(
    ("kind", "made"),
    [
        ("float[]", "Neg(x)"),
        ("float[]", "ReduceSum<keepdims = 0>(x)"),
        ("seq(float[])", "SequenceConstruct(x, x)"),
    ],
)
def test_data_decides_whether_an_output_is_there(device, kind, made):
    model = parsed(
        f"""g (bool wanted, float[n] x) => (optional({kind}) y) {{
          y = If(wanted) <
            then_branch = a () => (optional({kind}) p) {{ m = {made} p = Optional(m) }},
            else_branch = b () => (optional({kind}) q) {{ q = Optional() }}>
        }}"""
    )
    engine, x = (
        kiln.load(kiln.build(model, device=device).to_bytes(), device=device),
        np.float32([1, 2]),
    )
    wanted = {"N": -x, "R": 3, "S": [x, x]}[made[0]]
    for _ in range(2):
        np.testing.assert_array_equal(engine.run({"wanted": True, "x": x})["y"], wanted)
        assert engine.run({"wanted": False, "x": x}) == {"y": None}


def test_a_list_made_after_a_rank_that_varies(device):
    model = parsed(
        """g (float[n,4] x) => (seq(float[]) ys) {
          s = Squeeze(x)
          t = Softmax<axis = 0>(s)
          a = Add(x, t)
          b = Reshape(t, last)
          ys = SequenceConstruct(a, b)
        }""",
        last=[-1],
    )
    agrees(model, [{"x": random(n, 4)} for n in (1, 3)], device)


def test_the_command_runs_them(command, tmp_path):
    model = parsed(
        """g (optional(float[2]) extra, float[2] x, float gain)
            => (optional(float[2]) same, seq(float[]) ys) {
          same = Identity(extra)
          y = Mul(x, gain)
          ys = SequenceConstruct(y)
        }""",
        gain=2.0,
    )
    onnx.save(model, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", [1.0, 2.0])
    np.save(tmp_path / "gain.npy", 5.0)
    line = ["run", tmp_path / "m.onnx", "--device", "cpu", "--output-dir", tmp_path / "out"]
    line += [f"--input={name}={tmp_path / name}.npy" for name in ("x", "gain")]
    command(*line)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["ys.0.npy"]
    assert np.load(tmp_path / "out/ys.0.npy").tolist() == [5, 10]
    command("bench", tmp_path / "m.onnx", "--device", "cpu", "--seconds", "0.01")
