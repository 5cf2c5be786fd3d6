import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from trt_programs import Buffer, Log, finish, infer, start

import tensorkiln as kiln
import tensorkiln.trt as trt
from graphs import Graph, random, relative_error
from tensorkiln.trt import v8

WEIGHTS = random(32, 16)


def dense_model():
    g = Graph()
    return g.model(y=g.Relu(g.MatMul(g.input("x", ["n", 32]), WEIGHTS, name="dense"), name="relu"))


def dense(x):
    return np.maximum(x @ WEIGHTS, 0)


def start_dense(api=trt):
    builder, network, config = start(dense_model(), api)
    for low, usual, high in ((1, 2, 4), (8, 8, 16)):
        profile = builder.create_optimization_profile()
        profile.set_shape("x", min=(low, 32), opt=(usual, 32), max=(high, 32))
        config.add_optimization_profile(profile)
    return builder, network, config


@pytest.fixture(scope="module")
def engine():
    return finish(*start_dense())


def test_a_parsed_network_can_be_read_and_edited():
    builder, network, config = start_dense()
    x, y, product = network.get_input(0), network.get_output(0), network[0].get_output(0)
    assert (x.name, x.shape, x.dtype, y.shape) == ("x", (-1, 32), trt.float32, (-1, 16))
    assert [(layer.name, layer.type) for layer in network][:2] == [
        ("dense", trt.LayerType.MATRIX_MULTIPLY),
        ("relu", trt.LayerType.ACTIVATION),
    ]
    network.unmark_output(y)
    negated = network.add_unary(product, trt.UnaryOperation.NEG).get_output(0)
    network.mark_output(negated)
    negated.name, negated.dtype, x.dtype = "negated", trt.float16, trt.int8
    x.dynamic_range = (-127, 127)
    engine = finish(builder, network, config)
    assert [(name, engine.get_tensor_dtype(name)) for name in engine] == [
        ("x", trt.int8),
        ("negated", trt.float16),
    ]
    data = (random(3, 32) * 9).astype(np.int8)
    assert (
        relative_error(infer(engine.create_execution_context(), data)[0], -(data @ WEIGHTS)) < 1e-3
    )


def test_parser_errors():
    g = Graph()
    builder, network, _ = start()
    parser = trt.OnnxParser(network, builder.logger)
    assert not parser.parse(g.model(y=g.Frobnicate(g.input("x", [1]))).SerializeToString())
    assert not parser.parse_from_file("absent.onnx")
    assert "Frobnicate" in str(parser.get_error(0))
    assert "absent.onnx" in parser.get_error(1).desc()
    assert (parser.num_errors, network.num_layers) == (2, 0)
    g = Graph()
    assert not parser.parse(
        g.model(y=g.Softmax(g.input("x", [1]), axis=3, name="n")).SerializeToString()
    )
    assert [parser.get_error(i).code() for i in range(3)] == [
        trt.ErrorCode.UNSUPPORTED_NODE,
        trt.ErrorCode.MODEL_DESERIALIZE_FAILED,
        trt.ErrorCode.INVALID_NODE,
    ]
    assert (parser.get_error(2).node_name(), parser.get_error(2).node_operator()) == (
        "n",
        "Softmax",
    )


def test_an_engine_describes_itself(engine):
    assert not hasattr(engine, "num_bindings")
    assert [engine.get_tensor_mode(name) for name in engine] == [
        trt.TensorIOMode.INPUT,
        trt.TensorIOMode.OUTPUT,
    ]
    assert engine.get_tensor_shape("y") == (-1, 16)
    assert engine.num_optimization_profiles == 2
    assert engine.get_tensor_profile_shape("x", 1) == [(8, 32), (8, 32), (16, 32)]
    assert kiln.load(engine.serialize()).inputs["x"].shape == (-1, 32)
    report = json.loads(
        engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON)
    )
    assert report["Bindings"] == ["x", "y"]
    assert "dense" in report["Layers"][0]["Name"]


def test_shapes_change_between_runs(engine):
    with engine.create_execution_context() as context:
        assert context.get_tensor_shape("y") == (-1, 16)
        for rows in (1, 16, 4):
            x = random(rows, 32)
            assert relative_error(infer(context, x)[0], dense(x)) < 1e-5
            assert context.get_tensor_strides("y") == (16, 1)


def test_failures_are_logged_and_returned(engine):
    context, errors = engine.create_execution_context(), engine.logger.errors
    x = Buffer.of(engine, random(2, 32))
    for call, word in (
        (lambda: context.execute_async_v3(0), "set_input_shape"),
        (lambda: context.set_input_shape("x", (17, 32)), "(16, 32)"),
        (lambda: context.set_tensor_address("z", 1), '"z"'),
        (lambda: context.set_input_shape("x", (2, 32)) and context.execute_v2([x, 0]), '"y"'),
        (lambda: context.execute_v2([0, x]), '"x"'),
        (lambda: trt.Runtime(engine.logger).deserialize_cuda_engine(b"no plan"), "plan"),
    ):
        errors.clear()
        assert not call()
        assert word in errors[0]


def test_output_allocators():
    class Allocator(trt.IOutputAllocator):
        def reallocate_output(self, tensor_name, memory, size, alignment):
            self.buffer = Buffer(engine, size)
            return int(self.buffer)

        def notify_shape(self, tensor_name, shape):
            self.shape = shape

    g = Graph()
    x = g.input("x", [4])
    engine = finish(*start(g.model(where=g.NonZero(x), negated=g.Neg(x))))
    context, where, negated = engine.create_execution_context(), Allocator(), Allocator()
    assert context.set_output_allocator("where", where)
    assert context.set_output_allocator("negated", negated)
    for data in np.float32([[0, 1, 0, 2], [3, 4, 5, 0]]):
        buffer = Buffer.of(engine, data)
        context.set_tensor_address("x", buffer)
        assert context.execute_async_v3(0)
        np.testing.assert_array_equal(where.buffer.read(where.shape, trt.int64), data.nonzero())
        np.testing.assert_array_equal(negated.buffer.read(negated.shape, trt.float32), -data)


def test_a_profiler_and_the_callers_arena(engine):
    class Profiler(trt.IProfiler):
        def report_layer_time(self, layer_name, ms):
            times[layer_name] = ms

    times, context = {}, engine.create_execution_context_without_device_memory()
    arena = Buffer(engine, engine.device_memory_size)
    context.profiler, context.device_memory = Profiler(), int(arena)
    assert relative_error(infer(context, random(16, 32))[0], dense(random(16, 32))) < 1e-5
    assert any("dense" in name and ms > 0 for name, ms in times.items())


def test_a_timing_cache_round_trips():
    content, plans = b"another builder's cache", []
    for _ in range(2):
        builder, network, config = start_dense()
        assert config.set_timing_cache(config.create_timing_cache(content), ignore_mismatch=False)
        plans.append(builder.build_serialized_network(network, config))
        content = config.get_timing_cache().serialize()
    assert None not in plans
    assert plans[0] == plans[1]


def test_timing_caches_combine():
    config = start()[2]
    cache = config.create_timing_cache(b"kiln timing cache 1\na\nb\n")
    for other in (b"kiln timing cache 1\nb\nc\n", b"another builder's cache"):
        assert cache.combine(config.create_timing_cache(other), ignore_mismatch=True)
    assert cache.serialize() == b"kiln timing cache 1\na\nb\nc\n"


def test_a_progress_monitor_cancels():
    class Monitor(trt.IProgressMonitor):
        def step_complete(self, phase_name, step):
            return False

    builder, network, config = start_dense()
    config.progress_monitor = Monitor()
    assert builder.build_serialized_network(network, config) is None
    assert "cancelled" in builder.logger.errors[0]


class Calibrator(trt.IInt8MinMaxCalibrator):
    def __init__(self, engine, batches, cache=None):
        trt.IInt8MinMaxCalibrator.__init__(self)
        self.batches, self.cache = [Buffer.of(engine, batch) for batch in batches], cache

    def get_batch(self, names):
        assert names == ["x"]
        self.current = self.batches and self.batches.pop()
        return [int(self.current)] if self.current else None

    def read_calibration_cache(self):
        return self.cache

    def write_calibration_cache(self, cache):
        self.cache = bytes(cache)


def build_int8(calibrator):
    builder, network, config = start_dense()
    config.set_flag(trt.BuilderFlag.INT8)
    config.int8_calibrator = calibrator
    return finish(builder, network, config)


def test_calibration_and_its_cache(engine):
    batches = random(5, 2, 32)
    calibrator = Calibrator(engine, batches)
    for _ in ("from the batches", "from the cache"):
        (y,) = infer(build_int8(calibrator).create_execution_context(), batches[0])
        assert relative_error(y, dense(batches[0])) < 0.03
    header, *lines = calibrator.cache.decode().splitlines()
    assert header.endswith("-MinMaxCalibration")
    scale = np.frombuffer(bytes.fromhex(dict(line.split(": ") for line in lines)["x"]), ">f4")
    assert scale * 127 == pytest.approx(np.abs(batches).max())


def test_an_exception_in_a_calibrator_reaches_the_program(engine):
    calibrator = Calibrator(engine, [])
    calibrator.get_batch = lambda names: 1 / 0
    with pytest.raises(ZeroDivisionError):
        build_int8(calibrator)


def test_dynamic_ranges_stand_in_for_a_calibrator():
    builder, network, config = start_dense()
    config.set_flag(trt.BuilderFlag.INT8)
    assert builder.build_serialized_network(network, config) is None
    network.get_input(0).dynamic_range = (-4, 4)
    (y,) = infer(finish(builder, network, config).create_execution_context(), random(2, 32))
    assert relative_error(y, dense(random(2, 32))) < 0.03


def test_a_stated_range_overrides_calibration(engine):
    x = np.full((2, 32), 4, np.float32)
    builder, network, config = start_dense()
    config.set_flag(trt.BuilderFlag.INT8)
    config.int8_calibrator = Calibrator(engine, [x / 100])
    network.get_input(0).dynamic_range = (-4, 4)
    (y,) = infer(finish(builder, network, config).create_execution_context(), x)
    assert relative_error(y, dense(x)) < 0.03


def start_negation(input_type, output_type):
    builder, network, config = start()
    config.set_flag(trt.BuilderFlag.INT8)
    x = network.add_input("x", input_type, (4,))
    y = network.add_unary(x, trt.UnaryOperation.NEG).get_output(0)
    network.mark_output(y)
    y.name, y.dtype = "y", output_type
    return (builder, network, config), x, y


@pytest.mark.parametrize(
    ("types", "given", "wanted"),
    [
        (
            (trt.int8, trt.float32),
            np.int8([127, 64, -128, 0]),
            np.float32([-127, -64, 128, 0]) / 127,
        ),
        ((trt.float32, trt.int8), np.float32([9, 0.5, -0.9, -9]), [-128, -32, 57, 127]),
        ((trt.int8, trt.int8), np.int8([126, 64, -128, 0]), [-63, -32, 64, 0]),
    ],
)
def test_int8_edges_are_quantised(types, given, wanted):
    parts, x, y = start_negation(*types)
    x.dynamic_range, y.dynamic_range = (-1, 0.5), (-2, 2)
    (result,) = infer(finish(*parts).create_execution_context(), given)
    np.testing.assert_allclose(result, wanted, 1e-6)


@pytest.mark.parametrize(
    ("types", "name"), [((trt.int8, trt.float32), "x"), ((trt.float32, trt.int8), "y")]
)
def test_an_int8_edge_needs_a_range(types, name):
    (builder, network, config), *_ = start_negation(*types)
    assert builder.build_serialized_network(network, config) is None
    assert f'"{name}" is an INT8 input or output' in builder.logger.errors[0]


def test_an_int8_input_takes_its_scale_from_calibration(engine):
    x = random(2, 32)
    builder, network, config = start_dense()
    config.set_flag(trt.BuilderFlag.INT8)
    config.int8_calibrator, network.get_input(0).dtype = Calibrator(engine, [x]), trt.int8
    codes = np.round(x / np.abs(x).max() * 127).astype(np.int8)
    (y,) = infer(finish(builder, network, config).create_execution_context(), codes)
    assert relative_error(y, dense(x)) < 0.03


def test_an_int8_input_to_a_dequantize_layer_is_scaled_once():
    builder, network, config = start()
    config.set_flag(trt.BuilderFlag.INT8)
    x = network.add_input("x", trt.int8, (2,))
    x.dynamic_range = (-1, 1)
    scale = network.add_constant((), np.float32([0.5])).get_output(0)
    network.mark_output(network.add_dequantize(x, scale).get_output(0))
    (y,) = infer(finish(builder, network, config).create_execution_context(), np.int8([3, -8]))
    assert y.tolist() == [1.5, -4]


def test_the_fp8_flag_counts():
    builder, network, config = start_dense()
    config.set_flag(trt.BuilderFlag.FP8)
    network.get_input(0).dynamic_range = (-4, 4)
    engine = builder.build_engine_with_config(network, config)
    assert "fp8" in engine._engine.describe()["precision"]
    (y,) = infer(engine.create_execution_context(), random(2, 32))
    assert relative_error(y, dense(random(2, 32))) < 0.1


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("allowed_formats", 1 << int(trt.TensorFormat.DLA_HWC4)),
        ("location", trt.TensorLocation.HOST),
    ],
)
def test_an_edge_that_cannot_be_honoured_is_refused(setting, value):
    builder, network, config = start_dense()
    setattr(network.get_input(0), setting, value)
    assert builder.build_serialized_network(network, config) is None
    assert setting in builder.logger.errors[0]


@pytest.mark.parametrize("shapes", [((4,), (2,), (8,)), ((1,), (1, 1), (1,)), ((-1,), (1,), (1,))])
def test_a_wrong_profile_is_refused(shapes):
    with pytest.raises(RuntimeError, match='"x"'):
        start()[0].create_optimization_profile().set_shape("x", *shapes)


def test_float64_is_narrowed_at_the_edges():
    g = Graph()
    engine = finish(*start(g.model(y=g.Neg(g.input("x", [2], np.float64)))))
    assert [engine.get_tensor_dtype(name) for name in engine] == [trt.float32] * 2
    assert infer(engine.create_execution_context(), np.float32([1, 2]))[0].tolist() == [-1, -2]


@pytest.mark.parametrize("kind", ["product", "transposed", "convolution"])
def test_serialising_makes_one_copy_of_the_weights(kind):
    line = [sys.executable, Path(__file__).with_name("peak_memory.py"), kind]
    assert float(subprocess.run(line, capture_output=True, check=True).stdout) < 2.3


def test_an_engine_does_not_follow_the_callers_arrays():
    builder, network, config = start()
    table = random(64, 8)
    rows = network.add_input("rows", trt.int32, (1,))
    constant = network.add_constant(table.shape, table).get_output(0)
    network.mark_output(network.add_gather(constant, rows, 0).get_output(0))
    engine = builder.build_engine_with_config(network, config)
    table[:] = 0
    for each in (engine, trt.Runtime(Log()).deserialize_cuda_engine(engine.serialize())):
        (row,) = infer(each.create_execution_context(), np.int32([3]))
        np.testing.assert_array_equal(row, random(64, 8)[3:4])


def test_bindings_are_an_opt_in():
    g = Graph()
    builder, network, config = start(g.model(y=g.Neg(g.input("x", ["n"], np.int64))), v8)
    config.max_workspace_size = 1 << 30
    plan = builder.build_engine(network, config).serialize()
    engine = v8.Runtime(Log()).deserialize_cuda_engine(plan)
    assert (engine.num_bindings, engine.get_binding_index("y"), engine.binding_is_input("x")) == (
        2,
        1,
        True,
    )
    assert engine.get_binding_dtype(0) == engine.get_binding_dtype(1) == v8.int32
    context = engine.create_execution_context()
    assert context.set_binding_shape(0, (3,))
    x, y = Buffer.of(engine, np.int32([1, 2, 3])), Buffer(engine, 12)
    assert context.execute_async_v2(bindings=[int(x), int(y)], stream_handle=0)
    assert y.read(context.get_binding_shape(1), v8.int32).tolist() == [-1, -2, -3]


@pytest.mark.parametrize(
    ("arguments", "version"), [(["program.py"], "10.16.1"), (["--v8", "-m", "program"], "8.6.1")]
)
def test_an_unchanged_program_imports_us(tmp_path, arguments, version):
    program = "import sys, tensorrt as trt\nprint(__name__, trt.__version__, sys.argv[1:])\nexit(3)"
    (tmp_path / "program.py").write_text(program)
    line = [sys.executable, "-m", "tensorkiln.trt", *arguments, "--help"]
    result = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (3, f"__main__ {version} ['--help']\n")
