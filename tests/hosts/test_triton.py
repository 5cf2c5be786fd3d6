"""The Triton back end, through a real server and client."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from triton_server import Client, Refusal, serving

from conftest import has_gpu
from graphs import Graph, onnxruntime_outputs, random

KILN = 'backend: "kiln"\n'
# A batch starts only when it is full, so the test decides what is joined.
WAITS = "max_batch_size: 8 dynamic_batching { max_queue_delay_microseconds: 60000000 }\n"
RANGE = {"n": (1, 4, 16)}
TABLE, WEIGHTS = random(10, 8), random(256, 8) / 16


def lookup(shift=0.0, batch="n"):
    """An index past the table is a fault that only the run can find."""
    g = Graph()
    product = g.MatMul(g.input("x", [batch, 256]), WEIGHTS)
    row = g.Gather(TABLE + np.float32(shift), g.input("i", [batch], np.int64), name="pick")
    return g.model(y=g.Add(product, row), total=g.ReduceSum(product, [1], keepdims=0))


def request(rows, seed=0):
    return {"x": random(rows, 256, seed=seed), "i": (np.arange(rows)[:, None] + seed) % 10}


def is_right(result, inputs, shift=0.0):
    y, wanted = result.as_numpy("y"), inputs["x"] @ WEIGHTS + TABLE[inputs["i"][:, 0]] + shift
    return y.shape == wanted.shape and np.allclose(y, wanted, atol=1e-4)


def together(name, requests, protocol="grpc"):
    """Sends them at once, and gives each one's result or refusal."""

    def send(inputs):
        try:
            with Client(protocol) as client:
                return client.infer(name, inputs)
        except Refusal as refusal:
            return refusal

    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(send, requests))


def ports(config, side):
    return {port["name"]: (port["data_type"], port["dims"]) for port in config[side]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("models")) as started:
        yield started


@pytest.fixture
def name(request):
    return "".join(filter(str.isalnum, request.node.name))[:100]


def test_a_plan_needs_no_configuration(server, name):
    config = server.load(name, lookup(), shapes=RANGE)
    assert config["max_batch_size"] == 16
    assert ports(config, "input") == {"x": ("TYPE_FP32", [256]), "i": ("TYPE_INT64", [1])}
    assert ports(config, "output") == {"y": ("TYPE_FP32", [8]), "total": ("TYPE_FP32", [1])}
    assert is_right(server.infer(name, request(16)), request(16))
    only = server.infer(name, request(3), ["total"])
    assert only.as_numpy("y") is None
    np.testing.assert_allclose(
        only.as_numpy("total"), (request(3)["x"] @ WEIGHTS).sum(1, keepdims=True), atol=1e-4
    )


def test_an_onnx_file_is_built_with_the_parameters(server, name):
    assert server.load(name, lookup(), KILN)["max_batch_size"] == 4  # the server's default
    assert is_right(server.infer(name, request(4)), request(4))
    parameters = """
        parameters { key: "shape" value { string_value: "x=1x256,2x256,32x256; i=1,2,32" } }
        parameters { key: "outputs" value { string_value: "y:float16" } }
        parameters { key: "for the client" value { string_value: "\\"[{\\\\" } }"""
    config = server.load(name, lookup(), KILN + parameters)
    assert (config["max_batch_size"], ports(config, "output")) == (32, {"y": ("TYPE_FP16", [8])})


def test_a_repository_written_for_tensorrt(server, name):
    config = """
        platform: "tensorrt_plan"
        max_batch_size: 8
        input [{ name: "x" data_type: TYPE_FP32 dims: [16, 16] reshape { shape: [256] } },
               { name: "i" data_type: TYPE_INT64 dims: [1] reshape { shape: [] } }]
        output [{ name: "y" label_filename: "labels.txt" }]
        instance_group [{ count: 2 profile: ["0"] }]
        dynamic_batching { preferred_batch_size: [4, 8] max_queue_delay_microseconds: 100 }
        optimization { cuda { graphs: true } }
        parameters { key: "execution_context_allocation_strategy" value { string_value: "STATIC" } }
        model_warmup [{ batch_size: 2 inputs [
            { key: "x" value { data_type: TYPE_FP32 dims: [16, 16] zero_data: true } },
            { key: "i" value { data_type: TYPE_INT64 dims: [1] zero_data: true } }] }]"""
    (server.folder / name).mkdir()
    (server.folder / name / "labels.txt").write_text("\n".join("abcdefgh"))
    loaded = server.load(name, lookup(), config, shapes=RANGE)
    assert ports(loaded, "output") == {"y": ("TYPE_FP32", [8])}
    assert loaded["output"][0]["label_filename"] == "labels.txt"
    assert loaded["dynamic_batching"]["preferred_batch_size"] == [4, 8]
    inputs = request(5)
    assert is_right(server.infer(name, inputs | {"x": inputs["x"].reshape(5, 16, 16)}), inputs)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_requests_are_joined_and_counted(server, name, protocol):
    server.load(name, lookup(), KILN + WAITS)
    requests = [request(rows, rows) for rows in (1, 3, 4)]
    assert all(map(is_right, together(name, requests, protocol), requests))
    counts = server.statistics(name)
    assert (counts["inference_count"], counts["execution_count"]) == (8, 1)
    assert counts["inference_stats"]["success"]["count"] == 3
    assert counts["inference_stats"]["compute_infer"]["ns"] > 0
    assert [batch["batch_size"] for batch in counts["batch_stats"]] == [8]


def test_one_bad_request_in_a_batch_fails_alone(server, name):
    server.load(name, lookup(), KILN + WAITS)
    requests = [request(2), request(3, 1), request(3, 2)]
    requests[1]["i"][2] = 10
    first, refusal, last = together(name, requests)
    assert is_right(first, requests[0]) and is_right(last, requests[2])
    assert "pick" in refusal.message() and "INVALID_ARGUMENT" in refusal.status()
    assert server.statistics(name)["inference_stats"]["fail"]["count"] == 1


@pytest.mark.parametrize("kind", ["KIND_AUTO", "KIND_CPU"])
def test_an_ensemble_hands_tensors_on(server, name, kind):
    """Where there is a GPU, the second step gets its input in that memory."""
    g = Graph()
    server.write(f"{name}_negate", g.model(y=g.Neg(g.input("x", ["n", 256]))), KILN + WAITS)
    server.write(f"{name}_lookup", lookup(), KILN + WAITS + f"instance_group {{ kind: {kind} }}")
    config = """platform: "ensemble" max_batch_size: 8
        input [{ name: "x" data_type: TYPE_FP32 dims: [256] },
               { name: "i" data_type: TYPE_INT64 dims: [1] }]
        output [{ name: "y" data_type: TYPE_FP32 dims: [8] }]
        ensemble_scheduling { step [
            { model_name: "NAME_negate" model_version: -1 input_map { key: "x" value: "x" }
              output_map { key: "y" value: "negated" } },
            { model_name: "NAME_lookup" model_version: -1 input_map { key: "x" value: "negated" }
              input_map { key: "i" value: "i" } output_map { key: "y" value: "y" } }] }"""
    server.load(name, None, config.replace("NAME", name))
    (group,) = server.client.real.get_model_config(f"{name}_negate")["instance_group"]
    assert group["kind"] == ("KIND_GPU" if has_gpu() else "KIND_CPU")
    for requests in [request(8)], [request(5), request(3)]:
        for result, inputs in zip(together(name, requests), requests, strict=True):
            assert is_right(result, inputs | {"x": -inputs["x"]})


def test_sizes_that_the_data_decides_are_not_a_batch(server, name):
    g = Graph()
    config = server.load(name, g.model(y=g.Transpose(g.NonZero(g.input("x", ["n"])))), KILN)
    assert (config["max_batch_size"], config["output"][0]["dims"]) == (0, [-1, 1])
    for x in [0, 3, 0, 2], [0], []:
        y = server.infer(name, {"x": np.array(x, np.float32)}).as_numpy("y")
        np.testing.assert_array_equal(y, np.argwhere(x))


@pytest.mark.parametrize(
    ("batch", "config"), [(3, ""), ("n", 'input { name: "x" dims: [-1, 256] }')], ids=["a", "b"]
)
def test_a_model_with_no_batch_axis(server, name, batch, config):
    assert server.load(name, lookup(batch=batch), KILN + config)["max_batch_size"] == 0
    inputs = request(3)
    assert is_right(server.infer(name, inputs | {"i": inputs["i"][:, 0]}), inputs)


def test_requests_share_a_run_only_if_that_is_asked_for(server, name):
    """These rows affect each other only where they are large, which no trial would find."""
    g = Graph()
    x = g.input("x", ["n", 4])
    model = g.model(y=g.Add(x, g.Relu(g.Sub(g.ReduceMax(x, axes=[0]), 1000.0))))
    assert "dynamic_batching" not in server.load(name, model, KILN)
    requests = [{"x": random(1, 4, seed=seed) + 1000 * seed} for seed in range(32)]
    for result, inputs in zip(together(name, requests), requests, strict=True):
        np.testing.assert_allclose(result.as_numpy("y"), onnxruntime_outputs(model, inputs)["y"])
    assert server.statistics(name)["execution_count"] == 32
    assert server.load(name, model, KILN + "sequence_batching {}")["max_batch_size"] == 1
    for asks in "max_batch_size: 4", "dynamic_batching {}":
        config = server.load(name, model, KILN + asks)
        assert config["max_batch_size"] == 4 and "dynamic_batching" in config


@pytest.mark.parametrize("folder", ["ppocr-angle-cls", "super-resolution"])
def test_published_models_have_a_batch_axis(server, name, models, folder):
    model = onnx.load(models / folder / "model.onnx")
    options = {"shapes": {"x": ((1, 3, 48, 192), (2, 3, 48, 192), (4, 3, 48, 192))}}
    config = server.load(name, model, KILN, **options if folder.startswith("ppocr") else {})
    assert config["max_batch_size"] == 4


def test_every_type_and_odd_names(server, name):
    g = Graph()
    types = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
    types += ["bool", "float16", "float32", "float64"]
    inputs = {f'{t} "\\\té': np.array([[0, 1, 1]], t) for t in types}
    values = {f"{k}!": g.input(k, ["n", 3], v.dtype) for k, v in inputs.items()}
    assert server.load(name, g.model(**values), KILN)["max_batch_size"] == 4
    (result,) = together(name, [inputs])
    for key, array in inputs.items():
        np.testing.assert_array_equal(result.as_numpy(f"{key}!"), array, strict=True)


def test_an_input_with_a_default_may_be_left_out(server, name):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 17]>
        main (float[2] x, float[2] k) => (float[2] y) <float[2] k = {2, 3}> { y = Mul(x, k) }""")
    server.load(name, model, KILN + 'input { name: "k" optional: true }')
    x = np.array([5, 7], np.float32)
    assert server.infer(name, {"x": x, "k": x}).as_numpy("y").tolist() == [25, 49]
    assert server.infer(name, {"x": x}).as_numpy("y").tolist() == [10, 21]


def test_sequences_keep_their_state(server, name):
    g = Graph()
    total = g.Add(g.input("x", ["n", 1]), g.input("before", ["n", 1]))
    model = g.model(y=g.Add(total, g.input("start", ["n", 1])), after=total)
    config = """max_batch_size: 4 sequence_batching {
        max_sequence_idle_microseconds: 60000000
        control_input { name: "start"
            control { kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 100] } }
        state { input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: [1]
            initial_state { data_type: TYPE_FP32 dims: [1] zero_data: true name: "zero" } } }"""
    loaded = server.load(name, model, KILN + config)
    assert (list(ports(loaded, "input")), list(ports(loaded, "output"))) == (["x"], ["y"])
    for step, wanted in enumerate([(101, 102), (2, 4), (3, 6)]):
        for number in 1, 2:
            marks = {"sequence_id": number, "sequence_start": not step, "sequence_end": step == 2}
            result = server.infer(name, {"x": np.full((1, 1), number, np.float32)}, **marks)
            assert result.as_numpy("y").item() == wanted[number - 1]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("max_batch_size: 17", "at most 16 rows"),
        ('input { name: "w" }', 'has no input "w"'),
        ('output { name: "y" data_type: TYPE_FP16 }', 'output "y" must be TYPE_FP32'),
        ('input { name: "x" dims: [255] }', 'dims of input "x"'),
        ('max_batch_size: 2 input { name: "x" allow_ragged_batch: true }', "allow_ragged_batch"),
        ('default_model_filename: "other.plan"', "has no other.plan"),
        ('parameters { key: "threads" value { string_value: "many" } }', "give 1 to 1024"),
        ('parameters { key: "device" value { string_value: "cpu" } }', "instance_group"),
        ("instance_group { kind: KIND_MODEL }", "KIND_GPU or KIND_CPU"),
    ],
)
def test_a_wrong_configuration_is_named(server, name, config, message):
    with pytest.raises(Refusal, match=message):
        server.load(name, lookup(), KILN + config, shapes=RANGE)


def test_a_plan_of_tensorrts_own_is_told_so(server, name):
    server.write(name, None)
    (server.folder / name / "1/model.plan").write_bytes(b"ftrt" + bytes(100))
    with pytest.raises(Refusal, match="TensorRT"):
        server.client.real.load_model(name)


def test_many_clients_and_reloads(server, name):
    """Each reload adds one to the table, so an answer shows which plan gave it."""
    config = KILN + "instance_group { count: 2 } dynamic_batching {}"
    server.load(name, lookup(), config, shapes=RANGE)
    rounds, requests_each = 6, 12
    barrier = threading.Barrier(65, timeout=200)
    faults = [
        lambda inputs: inputs | {"i": inputs["i"] + 10},
        lambda inputs: inputs | {"x": inputs["x"][:, 1:]},
        lambda inputs: inputs | {"x": inputs["x"].astype(np.float64)},
        lambda inputs: {"x": inputs["x"]},
    ]

    def work(number):
        client, rng, wrong = Client(["http", "grpc"][number % 2]), np.random.default_rng(number), []
        for turn in range(rounds):
            barrier.wait()
            for _ in range(requests_each):
                inputs, fault = request(rng.integers(1, 9), rng.integers(99)), rng.integers(32)
                try:
                    result = client.infer(name, faults[fault](inputs) if fault < 4 else inputs)
                    if fault < 4 or not any(is_right(result, inputs, turn + k) for k in (0, 1)):
                        wrong.append((turn, fault))
                except Refusal as refusal:
                    wrong += [refusal.message()] * int(fault >= 4)
            barrier.wait()
        client.real.close()
        return wrong

    sizes = []
    with ThreadPoolExecutor(64) as pool:
        results = pool.map(work, range(64))
        for turn in range(rounds):
            server.write(name, lookup(turn + 1), shapes=RANGE)
            barrier.wait()
            server.client.real.load_model(name)
            barrier.wait()
            assert is_right(server.infer(name, request(1)), request(1), turn + 1)
            sizes.append(server.megabytes())
        assert [fault for wrong in results for fault in wrong] == []
    # The requests of those rounds hold 14 MB.
    assert sizes[-1] - sizes[1] < 3, sizes
