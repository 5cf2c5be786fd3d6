"""State that keeps its shape or is replaced, scatters in place, and the options that name them."""

from random import Random

import numpy as np
import onnx
import pytest

import tensorkiln as kiln
from graphs import Graph, onnxruntime_outputs, random, relative_error
from runs import parsed


def streams(model, pairs, state, steps, device, error=1e-5, **options):
    """A session must give what ONNX Runtime does when it is passed the state."""
    engine = kiln.build(model, device=device, state=pairs, optimization_level=0, **options)
    session = engine.session()
    for inputs in steps:
        expected = onnxruntime_outputs(model, inputs | state)
        state = {name: expected.pop(output) for name, output in engine.state.items()}
        outputs = session.run(inputs)
        assert list(outputs) == list(expected)
        for name, value in (expected | state).items():
            assert relative_error((outputs | session.get_state())[name], value) <= error, name
    return engine


def kinds(engine):
    return [state["kind"] for state in engine.describe()["state"]]


def operations(engine):
    return [kernel["operations"] for kernel in engine.describe()["kernels"]]


@pytest.mark.parametrize(
    "body",
    [
        "a2 = Add(a, x) b2 = Mul(b, x) y = Add(a2, b2)",
        "a2 = Add(b, x) b2 = Identity(a) y = Sub(a, b)",
        "t = Transpose(a) a2 = Add(t, x) b2 = MatMul(a2, x) y = MatMul(a, b)",
        "a2 = Identity(x) b2 = Identity(b) s = Softmax(a) y = MatMul(s, a2)",
        "p = MatMul(a, b) q = Softmax(p) a2 = Add(q, x) b2 = Identity(a2) y = Neg(q)",
        "c = Concat<axis=0>(a, x) a2 = Slice(c, one, five) b2 = Add(b, a) y = Mul(a2, b)",
    ],
)
def test_an_old_value_outlives_its_readers(device, body):
    ports = (
        "float[4,4] x, float[4,4] a, float[4,4] b) => (float[4,4] y, float[4,4] a2, float[4,4] b2"
    )
    model = parsed(f"g ({ports}) {{ {body} }}", one=[1], five=[5])
    state = dict.fromkeys("ab", np.zeros((4, 4), np.float32))
    steps = [{"x": random(4, 4, seed=i)} for i in range(4)]
    assert kinds(streams(model, {"*": "*2"}, state, steps, device)) == ["updated"] * 2


def test_no_run_builds_on_what_a_failed_one_left(device):
    model = parsed(
        "g (float[2] x, int64 i, float h) => (float y, float h2)"
        "{ picked = Gather(x, i) h2 = Add(h, picked) y = Neg(h2) }"
    )
    session = kiln.build(model, device=device, state={"h": "h2"}, optimization_level=0).session()
    good, bad = ({"x": np.float32([1, 2]), "i": np.array(i)} for i in (1, 2))
    for mend in session.reset, lambda: session.set_state({"h": np.zeros((), np.float32)}):
        with pytest.raises(kiln.Error, match="out of range"):
            session.run(bad)
        with pytest.raises(kiln.Error, match=r'changed the state "h"; reset'):
            session.run(good)
        mend()
        assert session.run(good)["y"] == -2


def test_a_window_that_fills_up_and_then_slides(device):
    model = parsed(
        """g (float[n,s] x, float[n,p] old) => (float[n,1] y, float[n,q] new) {
          all = Concat<axis = 1>(old, x)
          new = Slice(all, start, end, axes)
          y = ReduceSum(all, axes)
        }""",
        start=[-5],
        end=[1 << 40],
        axes=[1],
    )
    steps = [{"x": random(3, 2, seed=i)} for i in range(5)]
    engine = streams(model, {"old": "new"}, {"old": np.zeros((3, 0), np.float32)}, steps, device)
    assert kinds(engine) == ["replaced"]


def test_a_state_whose_size_the_data_decides(device):
    model = parsed(
        """g (float[s] x, float[p] old) => (float[1] y, float[q] new) {
          all = Concat<axis = 0>(old, x)
          is_kept = Greater(all, zero)
          new = Compress(all, is_kept)
          y = ReduceSum(all)
        }""",
        zero=0.0,
    )
    steps = [{"x": random(70, seed=i)} for i in range(4)]
    streams(model, {"old": "new"}, {"old": np.zeros(0, np.float32)}, steps, device)


def test_an_empty_batch_leaves_a_state_as_it_is(device):
    model = parsed(
        """g (float[n,s] x, bool is_first, float[n,p] old) => (float[n,1] y, float[m,q] new) {
          all = Concat<axis = 1>(old, x)
          y, new = If(is_first) <
            then_branch = t () => (a, b) { b = Neg(x) a = ReduceSum(x, axes) },
            else_branch = e () => (c, d) { d = Identity(nothing) c = ReduceSum(all, axes) }
          >
        }""",
        axes=[1],
        nothing=np.zeros((0, 1), np.float32),
    )
    session = kiln.build(model, device=device, state={"old": "new"}, optimization_level=0).session()
    steps = [{"x": np.float32([[1, 2 + i]]), "is_first": np.array(not i)} for i in range(3)]
    assert [session.run(inputs)["y"].item() for inputs in steps] == [3, 1, 2]


def test_tensor_scatter_writes_only_its_rows(device):
    g = Graph(opset=24)
    cache, x = g.input("cache", ["n", 2, 40, 8]), g.input("x", ["n", 2, "s", 8])
    new = g.TensorScatter(cache, x, g.input("at", ["n"], np.int64))
    model = g.model(y=g.ReduceSum(g.Mul(new, new), [2]), new=new)
    steps = [
        {"x": random(2, 2, count, 8, seed=at), "at": np.array([at, at + 3])}
        for at, count in [(0, 30), (30, 1), (5, 2)]
    ]
    state = {"cache": np.zeros((2, 2, 40, 8), np.float32)}
    assert "copy" not in operations(streams(model, {"cache": "new"}, state, steps, device))


@pytest.mark.parametrize("reduction", ["none", "add"])
@pytest.mark.parametrize(("count", "reads_old"), [(6, False), (200, False), (6, True)])
def test_scatters_on_state_apply_their_updates_in_order(device, count, reduction, reads_old):
    g = Graph(opset=18)
    old, x = g.input("old", [9, 4]), g.input("x", [count, 4])
    at = g.input("at", [count, 1], np.int64)
    new = g.ScatterND(
        g.ScatterND(old, at, x, reduction=reduction), g.Slice(at, [0], [1]), random(1, 4)
    )
    model = g.model(y=g.MatMul(new, g.Transpose(old if reads_old else new)), new=new)
    rows = np.random.default_rng(0).integers(-9, 4, (3, count, 1))
    steps = [{"x": random(count, 4, seed=i), "at": rows[i]} for i in range(3)]
    engine = streams(model, {"old": "new"}, {"old": np.zeros((9, 4), np.float32)}, steps, device)
    assert ("copy" in operations(engine)) == reads_old


def counter():
    return parsed(
        """g (float[n,4] x, float[n,4] h) => (float[n,4] y, float[n,4] h2) {
          h2 = Add(h, x)
          y = Neg(h)
        }"""
    )


def test_a_caller_may_keep_the_state_in_one_array_or_two(device):
    engine = kiln.build(counter(), device=device, state={"h": "h2"}, optimization_level=0)
    x, h = random(2, 4), random(2, 4, seed=1)
    before = h.copy()
    np.testing.assert_array_equal(engine.run({"x": x, "h": h})["h2"], before + x)
    np.testing.assert_array_equal(h, before)
    np.testing.assert_array_equal(engine.run({"x": x, "h": h}, {"h2": h})["y"], -before)
    np.testing.assert_array_equal(h, before + x)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"past.*": "present.*"}, r'pairs no input.*"x", "h".*"y", "h2"'),
        ({"h*": "h2"}, "as many"),
        ({"h": "h2", "x": "h2"}, 'both "x" and "h"'),
    ],
)
def test_bad_pairs_are_refused(state, message):
    with pytest.raises(kiln.Error, match=message):
        kiln.build(counter(), device="cpu", state=state)


def test_a_pair_must_have_one_type():
    model = parsed("g (float[4] h) => (int64[4] h2) { h2 = Cast<to = 7>(h) }")
    with pytest.raises(kiln.Error, match=r'"h2", int64.*"h", float32'):
        kiln.build(model, device="cpu", state={"h": "h2"})


def test_a_session_needs_state_and_keeps_it_to_itself():
    with pytest.raises(kiln.Error, match="no state; build it with"):
        kiln.build(counter(), device="cpu").session()
    session = kiln.build(counter(), device="cpu", state={"h": "h2"}).session()
    with pytest.raises(kiln.Error, match='keeps output "h2"'):
        session.run({"x": random(1, 4)}, {"h2": random(1, 4)})
    with pytest.raises(kiln.Error, match='"x" has not been given'):
        session.run({})
    with pytest.raises(kiln.Error, match="must have shape"):
        session.set_state({"h": random(1, 5)})
    with pytest.raises(kiln.Error, match="cannot be truncated"):
        session.truncate(0)


@pytest.mark.parametrize(
    "shapes", [{"n": (1, 2, 3)}, {"n": "1,2,3"}, {"*": ((1, 4), (2, 4), (3, 4))}], ids=str
)
def test_a_key_of_shapes_may_be_a_size_or_a_pattern(shapes):
    engine = kiln.build(counter(), device="cpu", shapes=shapes)
    for port in engine.describe()["inputs"]:
        assert port["profiles"] == [{"min": [1, 4], "opt": [2, 4], "max": [3, 4]}]


def test_a_named_size_leaves_the_others_open():
    model = parsed("g (float[n,s] x) => (float[n,s] y) { y = Neg(x) }")
    assert kiln.build(model, device="cpu", shapes={"s": 7}).inputs["x"].shape == (-1, 7)
    engine = kiln.build(model, device="cpu", shapes={"s": (1, 2, 4)})
    engine.run({"x": random(100, 4)})
    with pytest.raises(kiln.Error, match="outside the range 1 to 4"):
        engine.run({"x": random(1, 5)})
    with pytest.raises(kiln.Error, match='"s" names a size'):
        kiln.build(model, device="cpu", shapes={"s": (4, 2)})


def test_the_command_runs_a_session_step_by_step(command, tmp_path):
    onnx.save(counter(), tmp_path / "m.onnx")
    x, h = random(5, 2, 4), random(2, 4)
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "h.npy", h)
    command("build", "m.onnx", "--state", "h=h2", "--device", "cpu", "-o", "m.plan", cwd=tmp_path)
    run = "run", "m.plan", "--device", "cpu", "--steps", "--output-dir", "out"
    command(*run, "--input", "x.npy", cwd=tmp_path)
    np.testing.assert_allclose(np.load(tmp_path / "out/y.npy"), x - x.cumsum(0), atol=1e-6)
    command(*run, "--input", "x=x.npy", "--input", "h=h.npy", cwd=tmp_path)
    np.testing.assert_allclose(np.load(tmp_path / "out/h2.npy"), h + x.sum(0), atol=1e-6)


AUDIO = {
    "dtln-denoiser": {"input_3": "tf_op_layer_stack_2"},
    "gtcrn-denoiser": {"*_cache": "*_cache_out"},
    "silero-vad": {"state": "stateN"},
}


@pytest.mark.parametrize("name", AUDIO)
def test_streaming_audio_models(device, models, name):
    folder = models / name
    inputs = dict(np.load(folder / "inputs.npz"))
    prefix = next(iter(AUDIO[name])).strip("*")
    state = {key: np.zeros_like(inputs.pop(key)) for key in list(inputs) if key.endswith(prefix)}
    streams(folder / "model.onnx", AUDIO[name], state, [inputs] * 3, device, 1e-4)


def tangle(seed):
    """Random work on three square states and one that grows, any of which may be read late."""
    choose, g = Random(seed).choice, Graph(opset=18)
    at, log = g.input("at", [2, 1], np.int64), g.input("log", [4, "past"])
    values = [g.input(name, [4, 4]) for name in "xabc"]

    def last(x):
        return g.Slice(x, [-4], [99], [1])

    makers = [
        g.Add,
        lambda x, y: g.Tanh(g.MatMul(x, y)),
        lambda x, _: g.Transpose(x),
        lambda x, _: g.Softmax(x),
        lambda x, y: g.Slice(g.Concat(x, y, axis=0), [2], [6]),
        lambda x, y: g.ScatterND(x, at, g.Slice(y, [0], [2]), reduction="add"),
        lambda x, y: g.ScatterND(x, at, g.Slice(y, [2], [4])),
        lambda x, y: g.ScatterND(x, at, g.Slice(y, [2], [4])),
        lambda x, y: g.Sub(x, last(g.Concat(log, y, axis=1))),
    ]
    for _ in range(choose(range(2, 10))):
        values.append(choose(makers)(choose(values), choose(values)))
    outputs = {name: choose(values) for name in ("y", "a2", "b2", "c2")}
    return g.model(z=values[-1], **outputs, log2=g.Concat(log, choose(values), axis=1))


def test_random_graphs_with_state(device):
    state = dict.fromkeys("abc", np.zeros((4, 4), "f4")) | {"log": np.zeros((4, 0), "f4")}
    steps = [{"x": random(4, 4, seed=i), "at": np.array([[i], [3]])} for i in range(3)]
    for seed in range(60 if device == "cpu" else 4):
        streams(tangle(seed), {"*": "*2"}, state, steps, device, 1e-4)
