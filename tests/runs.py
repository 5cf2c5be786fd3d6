"""Models written in ONNX's text syntax, and comparison with ONNX Runtime over several runs."""

import numpy as np
import onnx.parser
from onnx import numpy_helper

import tensorkiln as kiln
from graphs import onnxruntime_outputs, relative_error


def parsed(text, **weights):
    """Python's floats become float32."""
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 18, "local": 1]>' + text)
    for name, value in weights.items():
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def _compare(actual, wanted, error):
    if isinstance(wanted, list):
        for pair in zip(actual, wanted, strict=True):
            _compare(*pair, error)
    elif wanted.dtype.kind == "f":
        assert actual.dtype == wanted.dtype
        assert relative_error(actual, wanted) <= error
    else:
        np.testing.assert_array_equal(actual, wanted, strict=True)


def agrees(model, runs, device, error=1e-5, reloads=True, **options):
    """One engine, and then its plan, must take every run. Returns the engine."""
    engine = kiln.build(model, device=device, **options)
    expected = [onnxruntime_outputs(model, inputs) for inputs in runs]
    for each in (engine, kiln.load(engine.to_bytes(), device=device))[: 1 + reloads]:
        for inputs, wanted in zip(runs, expected, strict=True):
            outputs = each.run(inputs)
            assert list(outputs) == list(wanted)
            _compare(list(outputs.values()), list(wanted.values()), error)
    return engine
