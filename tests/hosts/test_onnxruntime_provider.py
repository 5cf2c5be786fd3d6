"""The execution provider, through a real InferenceSession."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import tensorkiln as kiln
import tensorkiln.onnxruntime
from graphs import Graph, onnxruntime_outputs, random, relative_error
from tensorkiln.onnxruntime import PROVIDER

MODELS = [
    "dtln-denoiser",
    "gtcrn-denoiser",
    "mnist",
    "ppocr-angle-cls",
    "resnet8-qdq",
    "selfie-segmentation",
    "silero-vad",
    "super-resolution",
    "swift-f0",
    "ultraface-rfb320",
    "vit-tracker",
    "yunet-dynamic",
]

pytestmark = pytest.mark.skipif(
    tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 30), reason="an old ONNX Runtime"
)


def open_session(model, profile=None, settings=None, **options):
    settings = settings or onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    if profile:
        settings.enable_profiling, settings.profile_file_prefix = True, str(profile / "profile")
    source = str(model) if isinstance(model, Path) else model.SerializeToString()
    providers = [(tensorkiln.onnxruntime.register(), {"device": "cpu", **options})]
    session = onnxruntime.InferenceSession(source, settings, providers, enable_fallback=False)
    assert session.get_providers()[0] == PROVIDER
    return session


def run(session, inputs):
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def nodes_run(session):
    """In order: "Kiln" for a partition, or else the operator."""
    events = json.loads(Path(session.end_profiling()).read_text())
    nodes = [event["args"] for event in events if event["name"].endswith("_kernel_time")]
    return ["Kiln" if node["op_name"].startswith(PROVIDER) else node["op_name"] for node in nodes]


def assert_agrees(session, model, inputs):
    outputs = run(session, inputs)
    for name, wanted in onnxruntime_outputs(model, inputs).items():
        assert outputs[name].dtype == wanted.dtype
        assert relative_error(outputs[name], wanted) < 1e-5


def dense(seed=0, alpha=0.1):
    g = Graph()
    product = g.MatMul(g.input("x", ["n", 16]), random(16, 8, seed=seed))
    return g.model(y=g.LeakyRelu(product, alpha=alpha))


@pytest.mark.parametrize("name", MODELS)
def test_recorded_outputs(name, models, tmp_path):
    session = open_session(models / name / "model.onnx", tmp_path, optimization_level="0")
    outputs = run(session, dict(np.load(models / name / "inputs.npz")))
    share = 2e-2 if name == "resnet8-qdq" else 1e-3
    for key, wanted in np.load(models / name / "outputs.npz").items():
        assert (outputs[key].dtype, outputs[key].shape) == (wanted.dtype, wanted.shape)
        assert np.abs(outputs[key] - wanted).max() <= share * np.abs(wanted).max()
    nodes = nodes_run(session)
    assert {"Kiln", "If"} <= set(nodes) if name == "silero-vad" else nodes == ["Kiln"]


def test_a_model_is_split_around_what_kiln_lacks(device, tmp_path):
    g = Graph()
    before = g.Tanh(g.Add(g.input("x", ["n", 3]), g.input("z", [3])))
    signs = g.Binarizer(before, domain="ai.onnx.ml", threshold=0.0)
    model = g.model(y=g.Mul(g.Sigmoid(signs), before), side=g.Exp(before))
    session = open_session(model, tmp_path, device=device, shapes="x=1x3,4x3,8x3")
    assert_agrees(session, model, {"x": random(5, 3), "z": random(3)})
    nodes = [node for node in nodes_run(session) if not node.startswith("Memcpy")]
    assert nodes == ["Kiln", "Binarizer", "Kiln"]


def test_sizes_that_the_data_decides_and_empty_tensors(device):
    g = Graph()
    x = g.input("x", ["n"])
    model = g.model(places=g.NonZero(g.Relu(x)), y=g.Neg(x))
    session = open_session(model, device=device)
    for x in ([1, -1, 2], [-1], [], [3] * 100):
        assert_agrees(session, model, {"x": np.array(x, np.float32)})


@pytest.mark.gpu
def test_io_binding_keeps_tensors_on_the_gpu(tmp_path):
    g = Graph()
    session = open_session(g.model(y=g.Neg(g.input("x", ["n"]))), tmp_path, device="auto")
    for memories in session.get_input_memory_infos(), session.get_output_memory_infos():
        assert [memory.name for memory in memories] == ["Cuda"]
    x, y = (onnxruntime.OrtValue.ortvalue_from_numpy(random(9, seed=i), "cuda") for i in (0, 1))
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, [9], x.data_ptr())
    binding.bind_output("y", "cuda", 0, np.float32, [9], y.data_ptr())
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(y.numpy(), -random(9))

    kept = []  # the provider's own allocations, none of which may be handed out twice
    for _ in range(3):
        binding = session.io_binding()
        binding.bind_ortvalue_input("x", kept[-1] if kept else x)
        binding.bind_output("y", "cuda")
        session.run_with_iobinding(binding)
        kept += binding.get_outputs()
    for value, sign in zip(kept, [-1, 1, -1], strict=True):
        assert value.device_name() == "cuda"
        np.testing.assert_array_equal(value.numpy(), sign * random(9))
    assert nodes_run(session) == ["Kiln"] * 4


@pytest.mark.gpu
def test_a_gpu_is_chosen_by_number_or_declined():
    for options, memory in ({"device": "cuda", "device_id": 0}, "Cuda"), ({}, "Cpu"):
        session = open_session(dense(), **options)
        assert session.get_input_memory_infos()[0].name == memory
        assert_agrees(session, dense(), {"x": random(4, 16)})


def test_attributes_of_every_kind(tmp_path):
    g = Graph()
    x = g.input("x", ["t", 1, 4])
    weights = random(1, 4, 4), random(1, 4, 4, seed=1)
    y = g.RNN(x, *weights, hidden_size=4, activations=["Relu"], direction="reverse", clip=2.0)
    fill = g.constants[int(g.constant([2.5]).removeprefix("constant"))]
    model = g.model(
        y=g.Transpose(y, perm=[3, 1, 2, 0]), z=g.ConstantOfShape(g.Shape(x), value=fill)
    )
    session = open_session(model, tmp_path)
    assert_agrees(session, model, {"x": random(3, 1, 4)})
    assert nodes_run(session) == ["Kiln"]


def test_the_body_of_an_operator_that_the_host_expands():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 17]>
        main (seq(float[n]) xs) => (seq(float[n]) ys) {
            ys = SequenceMap <body = each (float[n] x) => (float[n] y) { y = Neg(x) }> (xs)
        }""")
    (ys,) = open_session(model).run(None, {"xs": [random(2), random(3)]})
    np.testing.assert_array_equal(np.concatenate(ys), -np.concatenate([random(2), random(3)]))


@pytest.mark.parametrize(("freezes", "wanted"), [(False, [25, 49]), (True, [10, 21])])
def test_an_input_with_a_default_is_an_input_unless_frozen(freezes, wanted):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 17]>
        main (float[2] x, float[2] k) => (float[2] y) <float[2] k = {2, 3}> { y = Mul(x, k) }""")
    session, x = open_session(model, freeze_defaults=freezes), np.array([5, 7], np.float32)
    assert run(session, {"x": x})["y"].tolist() == [10, 21]
    assert run(session, {"x": x, "k": x})["y"].tolist() == wanted


def test_weights_listed_as_inputs_are_built_in_and_may_be_replaced(device, tmp_path):
    g, x, w = Graph(), random(2, 8), random(8, 8)
    name = g.input(g.constant(w), w.shape)
    model = g.model(y=g.MatMul(g.input("x", x.shape), name))
    session = open_session(model, device=device, plan_cache=str(tmp_path))
    (plan,) = tmp_path.iterdir()
    assert list(kiln.load(plan, device=device).inputs) == ["x"]
    given = w.copy()
    for change in None, None, 0, 0, 1, 0, None, -1, 1, None:
        given[7, 7] = w[7, 7] + (change or 0)
        feed = {"x": x} if change is None else {"x": x, name: given}
        np.testing.assert_allclose(run(session, feed)["y"], x @ given, atol=1e-5)


@pytest.mark.parametrize("is_external", [False, True])
def test_defaults_of_any_size_may_be_replaced_one_at_a_time(is_external, tmp_path):
    """ONNX Runtime keeps small, large and external ones in different ways."""
    g, x, usual = Graph(), random(2, 8), [random(8, 8), random(8, 8, seed=1), random(8)]
    names = [g.input(g.constant(w), w.shape) for w in usual]
    y = g.Add(g.MatMul(g.MatMul(g.input("x", x.shape), names[0]), names[1]), names[2])
    path = tmp_path / "model.onnx"
    onnx.save(g.model(y=y), path, save_as_external_data=is_external, size_threshold=100)
    session = open_session(path, device="cpu")
    for index, name in enumerate(names):
        given = [w.copy() for w in usual]
        for change in 0, 0, 1:
            given[index][-1] += change
            y = run(session, {"x": x, name: given[index]})["y"]
            np.testing.assert_allclose(y, x @ given[0] @ given[1] + given[2], atol=1e-4)
        y = run(session, {"x": x})["y"]
        np.testing.assert_allclose(y, x @ usual[0] @ usual[1] + usual[2], atol=1e-4)


def test_weights_that_the_session_supplies_are_built_in():
    g, x, w = Graph(), random(2, 32), random(32, 32)
    model = g.model(y=g.MatMul(g.input("x", x.shape), np.zeros_like(w)))
    (weight,) = model.graph.initializer
    onnx.external_data_helper.set_external_data(weight, "absent.bin")
    weight.ClearField("raw_data")
    settings, value = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(w)
    settings.add_external_initializers([weight.name], [value])
    session = open_session(model, settings=settings)
    np.testing.assert_allclose(run(session, {"x": x})["y"], x @ w, atol=1e-4)


def holding(name, array, device):
    """The value must outlast the session."""
    tensorkiln.onnxruntime.register()
    owner = onnxruntime.OrtValue.ortvalue_from_numpy(array, device)
    value = onnxruntime.OrtValue.from_dlpack(owner)  # it takes only what it does not own
    settings = onnxruntime.SessionOptions()
    settings.add_initializer(name, value)
    return settings, value


@pytest.mark.parametrize("size", [2, 32])
@pytest.mark.parametrize("change", [0, 1])
def test_a_weight_that_the_session_replaces_is_used(size, change, device, tmp_path):
    g, x, w = Graph(), random(2, size), random(size, size)
    name = g.constant(w)
    model, given = g.model(y=g.MatMul(g.input("x", x.shape), name)), w.copy()
    given[-1, -1] += change
    settings, _value = holding(name, given, device)
    session = open_session(model, settings=settings, device=device, plan_cache=str(tmp_path))
    with ThreadPoolExecutor(4) as threads:
        for outputs in threads.map(lambda _: run(session, {"x": x}), range(8)):
            np.testing.assert_allclose(outputs["y"], x @ given, atol=1e-4)
    assert len(list(tmp_path.iterdir())) == 1 + change


@pytest.mark.parametrize("order", [(0, 1, 0), (1, 0, 1)])
def test_a_replaced_weight_beside_a_default(order, device, tmp_path):
    g, x, w, bias = Graph(), random(2, 8), random(8, 8), random(8, seed=1)
    default, constant = g.input(g.constant(w), w.shape), g.constant(random(8))
    model = g.model(y=g.Mul(g.MatMul(g.input("x", x.shape), default), constant))
    settings, _value = holding(constant, bias, device)
    session = open_session(model, settings=settings, device=device, plan_cache=str(tmp_path))
    (plan,) = tmp_path.iterdir()
    assert list(kiln.load(plan, device=device).inputs) == ["x"]
    for change in order:
        feed = {"x": x, default: w + change} if change else {"x": x}
        np.testing.assert_allclose(run(session, feed)["y"], x @ (w + change) * bias, atol=1e-4)


def test_runs_may_overlap():
    model = dense()
    session = open_session(model)
    batches = [{"x": random(1 + i % 9, 16, seed=i)} for i in range(64)]
    expected = [run(session, batch)["y"] for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        for outputs, wanted in zip(
            pool.map(lambda x: run(session, x), batches), expected, strict=True
        ):
            np.testing.assert_array_equal(outputs["y"], wanted)


def test_a_failed_run_names_the_node_and_leaves_the_session_sound():
    g = Graph()
    model = g.model(y=g.Gather(random(4), g.input("i", [1], np.int64), name="pick"))
    session = open_session(model)
    with pytest.raises(Exception, match="pick"):
        run(session, {"i": np.array([9])})
    assert_agrees(session, model, {"i": np.array([2])})


def test_the_plan_cache_is_reused_and_never_stale(tmp_path):
    folder = tmp_path / "new" / "plans"

    def plans_after(model, **options):
        session = open_session(model, plan_cache=str(folder), **options)
        assert_agrees(session, model, {"x": random(4, 16)})
        return {path: path.stat().st_ino for path in folder.iterdir()}

    first = plans_after(dense())
    assert len(first) == 1
    assert plans_after(dense()) == first
    assert len(plans_after(dense(seed=1))) == 2
    assert len(plans_after(dense(alpha=0.2))) == 3
    ranged = plans_after(dense(), shapes="x=1x16,4x16,8x16")
    assert len(ranged) == 4
    assert plans_after(dense(), shapes="x=1x16,4x16,8x16") == ranged
    (damaged,) = first
    damaged.write_bytes(b"not a plan")
    plans_after(dense())
    assert tensorkiln.load(damaged, device="cpu").run({"x": random(2, 16)})["y"].shape == (2, 8)


def test_precision_reaches_the_build():
    inputs = {"x": random(4, 16)}
    full, half = (run(open_session(dense(), precision=p), inputs)["y"] for p in ("fp32", "fp16"))
    assert half.dtype == np.float32
    assert 0 < relative_error(half, full) < 1e-2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precison": "fp16"}, 'no option "precison"'),
        ({"precision": "fp17"}, "fp17"),
        ({"freeze_defaults": "maybe"}, "true or false"),
        ({"device": "cuda:1"}, "device_id"),
        ({"shapes": "w=1x16"}, 'no input "w"'),
        ({"shapes": "1x16"}, "INPUT=SHAPE"),
        ({"shapes": "x=1x16x3"}, '"x"'),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(Exception, match=message):
        open_session(dense(), **options)


@pytest.mark.parametrize("is_missing", [True, False])
def test_a_missing_or_old_host_gives_the_install_line(is_missing, monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", "1.29.0")
    if is_missing:
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match=r"pip install 'tensorkiln\[onnxruntime\]'"):
        tensorkiln.onnxruntime.register()
