"""Published decoders give ONNX Runtime's tokens in a session.

KILN_TEST_WHISPER is a folder as examples/transcribe.py describes. KILN_TEST_DECODERS lists, between
colons, ONNX files of language models such as ONNX Runtime GenAI's builder writes. Leave out
MatMulNBits's accuracy_level, which lets each engine round activations in its own way.
"""

import os
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import tensorkiln as kiln
from graphs import random

pytestmark = pytest.mark.slow
PAIRS = {"past_key_values.*": "present.*"}
TOKENS = 24


def reference(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def as_past(outputs):
    return {n.replace("present", "past_key_values"): x for n, x in outputs.items() if n != "logits"}


def passing_the_past(path, past):
    run = reference(path)

    def step(inputs):
        outputs = run(past | inputs)
        past.update(as_past(outputs))
        return outputs

    return step


def greedy(step, prompt, other_inputs):
    tokens, known = list(prompt), 0
    for _ in range(TOKENS):
        inputs = {"input_ids": np.array([tokens[known:]]), **other_inputs(known, len(tokens))}
        known = len(tokens)
        tokens.append(int(step(inputs)["logits"][0, -1].argmax()))
    return tokens


def kinds(engine):
    return {state["kind"] for state in engine.describe()["state"]}


@pytest.mark.parametrize("path", os.environ.get("KILN_TEST_DECODERS", "").split(":"))
def test_a_language_model(device, path):
    if not path:
        pytest.skip("needs KILN_TEST_DECODERS")
    engine = kiln.build(path, device=device, state=PAIRS)
    assert kinds(engine) <= {"filled", "appended"}

    def other_inputs(known, total):
        inputs = {"attention_mask": np.ones((1, total), np.int64)}
        inputs["position_ids"] = np.arange(known, total)[None]
        return {name: x for name, x in inputs.items() if name in engine.inputs}

    dtype, (_, heads, _, width) = engine.inputs[next(iter(engine.state))]
    past = dict.fromkeys(engine.state, np.zeros((1, heads, 0, width), dtype))
    prompt = [504, 3575, 282, 4649, 314]
    expected = greedy(passing_the_past(path, past), prompt, other_inputs)
    assert greedy(engine.session().run, prompt, other_inputs) == expected


def test_whispers_decoder(device):
    if "KILN_TEST_WHISPER" not in os.environ:
        pytest.skip("needs KILN_TEST_WHISPER")
    folder = Path(os.environ["KILN_TEST_WHISPER"])
    path = folder / "decoder_with_past_model.onnx"
    first = {"input_ids": np.array([[50258, 50259]]), "encoder_hidden_states": random(1, 100, 384)}
    past = as_past(reference(folder / "decoder_model.onnx")(first))
    engine = kiln.build(path, device=device, state=PAIRS)
    assert kinds(engine) == {"appended"}
    session = engine.session()
    session.set_state({name: past[name] for name in engine.state})
    heard = {name: x for name, x in past.items() if name not in engine.state}
    expected = greedy(passing_the_past(path, past), [50359], lambda *_: heard)
    assert greedy(session.run, [50359], lambda *_: heard) == expected
