"""Looks at a model's graph at each stage, and runs it by the reference evaluation."""

import collections
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from graphs import onnxruntime_outputs, random, relative_error
from tensorkiln._tensors import DTYPE_CODES, numpy_dtype

PROBE = Path(__file__).resolve().parents[2] / "build" / "passes_probe"
VIEWS = {"reshape", "transpose", "slice", "broadcast", "check"}
ODD = ([np.nan, -0.0], [np.inf], [-np.inf])
NODE = re.compile(
    r"^ +(?:%.*?: (\w+)\[(.*?)\].*? = )?(?!return)(\w+)(?: function=(\w+))?(.*)$", re.M
)

Node = collections.namedtuple("Node", "op dtype shape text")


@dataclass
class Probed:
    nodes: list
    rules: set
    outputs: dict

    @property
    def ops(self):
        return [node.op for node in self.nodes]

    @property
    def work(self):
        """The nodes that are not views."""
        return [op for op in self.ops if op not in VIEWS]

    def all(self, op):
        return [node for node in self.nodes if node.op == op]

    def only(self, op):
        (node,) = self.all(op)
        return node


def encode(array):
    header = [DTYPE_CODES[array.dtype.name], array.ndim, *array.shape] + [0] * (8 - array.ndim)
    return np.array(header, np.int64).tobytes() + array.tobytes()


def decode(data):
    while data:
        code, rank, *sizes = np.frombuffer(data, np.int64, 10).tolist()
        array = np.frombuffer(data, numpy_dtype(code), int(np.prod(sizes[:rank])), 80)
        yield array.reshape(sizes[:rank])
        data = data[80 + array.nbytes :]


def probe(model, stage="portable", inputs=None, **options):
    flags = [
        f"{key.replace('_', '-')}={value}"
        for key, values in options.items()
        for value in (values if isinstance(values, list) else [values])
    ]
    data = (
        b"".join(encode(np.asarray(inputs[x.name])) for x in model.graph.input) if inputs else b""
    )
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        Path(file.name).write_bytes(model.SerializeToString())
        command = [PROBE, file.name, stage, *flags, *(["run"] if inputs else [])]
        result = subprocess.run(command, input=data, capture_output=True, timeout=60)
    text = result.stderr.decode()
    assert result.returncode == 0, text
    nodes = [
        Node(function or op, dtype, shape, rest)
        for dtype, shape, op, function, rest in NODE.findall(text)
        if op != "return"
    ]
    names = [y.name for y in model.graph.output] if inputs else []
    outputs = dict(zip(names, decode(result.stdout), strict=True))
    return Probed(nodes, set(re.findall(r"^rule ([\w-]+):", text, re.M)), outputs)


def random_inputs(model, open_size=3):
    """Normal floats, bools that are mostly true, and integers from 0 to 3."""
    inputs = {}
    for seed, x in enumerate(model.graph.input):
        shape = [
            d.dim_value if d.HasField("dim_value") else open_size
            for d in x.type.tensor_type.shape.dim
        ]
        dtype = numpy_dtype(x.type.tensor_type.elem_type)
        values = random(*shape, seed=seed)
        if dtype.kind != "f":
            values = values > -0.5 if dtype.kind == "b" else np.minimum(np.abs(values) * 2, 3)
        inputs[x.name] = np.asarray(values).astype(dtype)
    return inputs


def assert_close(actual, expected, error):
    for name, wanted in expected.items():
        assert actual[name].dtype == wanted.dtype
        finite = np.isfinite(wanted)
        np.testing.assert_array_equal(actual[name][~finite], wanted[~finite])
        assert relative_error(actual[name][finite], wanted[finite]) <= error, name


def with_odd_numbers(inputs, odd):
    """Floats become whole numbers, which tie and divide exactly, and a few become `odd`."""
    changed = dict(inputs)
    for seed, (name, x) in enumerate(inputs.items()):
        if x.dtype.kind == "f" and x.size:
            changed[name] = np.array(np.round(x), order="C")
            places = np.random.default_rng(seed).integers(x.size, size=len(odd))
            changed[name].reshape(-1)[places] = odd
    return changed


def assert_same_kinds(actual, expected):
    """Integers and bools are equal, and floats are finite in the same places."""
    for name, wanted in expected.items():
        kind = np.isfinite if wanted.dtype.kind == "f" else np.asarray
        np.testing.assert_array_equal(kind(actual[name]), kind(wanted), name)


def optimized(g, *results, stage="portable", inputs=None, error=2e-6, odd=ODD, **options):
    """Probes a graph, after checking that it gives what it did before the passes.

    That is checked with each of the `odd` sets of numbers among its inputs too.
    """
    model = g.model(**{f"y{i}": y for i, y in enumerate(results)})
    inputs = random_inputs(model) | (inputs or {})
    after = probe(model, stage, inputs, **options)
    assert_close(after.outputs, probe(model, "lowered", inputs).outputs, error)
    assert_close(after.outputs, onnxruntime_outputs(model, inputs), max(error, 1e-5))
    for numbers in odd:
        strange = with_odd_numbers(inputs, numbers)
        before = probe(model, "lowered", strange).outputs
        assert_same_kinds(probe(model, stage, strange, **options).outputs, before)
    return after
