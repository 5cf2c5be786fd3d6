"""Small decoders, in the two forms that exporters write, and ONNX Runtime's runs of them."""

import numpy as np

from graphs import Graph, onnxruntime_outputs, random

HEADS, GROUPS, WIDTH, WORDS, LAYERS = 4, 2, 16, 50, 2
MODEL = HEADS * WIDTH
PAIRS = {"past.*": "present.*"}


def _project(g, x, columns, seed):
    return g.MatMul(x, random(MODEL, columns, seed=seed) / 8)


def _decoder(g, attend):
    x = g.Gather(random(WORDS, MODEL), g.input("ids", ["batch", "new"], np.int64))
    presents = {}
    for layer in range(LAYERS):
        past = [g.input(f"past.{layer}.{i}", ["batch", GROUPS, "past", "width"]) for i in "kv"]
        counts = enumerate([HEADS, GROUPS, GROUPS])
        heads = [_project(g, x, count * WIDTH, 3 * layer + i) for i, count in counts]
        y, presents[f"present.{layer}.k"], presents[f"present.{layer}.v"] = attend(heads, past)
        x = g.Add(x, _project(g, y, MODEL, 10 + layer))
    return g.model(logits=_project(g, x, WORDS, 20), **presents)


def group_query(**attributes):
    g = Graph()
    lengths = g.input("last", ["batch"], np.int32), g.input("total", [], np.int32)
    angles = random(600, WIDTH // 2)
    tables = g.constant(np.cos(angles)), g.constant(np.sin(angles))
    attributes |= {"num_heads": HEADS, "kv_num_heads": GROUPS, "do_rotary": 1}

    def attend(heads, past):
        operands = *heads, *past, *lengths, *tables
        return g.GroupQueryAttention(*operands, outputs=3, domain="com.microsoft", **attributes)

    return _decoder(g, attend)


def concatenating():
    g = Graph()
    mask = g.input("mask", ["batch", 1, "new", "total"])

    def split(x, count):
        return g.Transpose(g.Reshape(x, [0, 0, count, WIDTH]), perm=[0, 2, 1, 3])

    def repeated(x):
        copies = g.Expand(g.Unsqueeze(x, [2]), [1, 1, HEADS // GROUPS, 1, 1])
        return g.Reshape(copies, [0, HEADS, -1, WIDTH])

    def attend(heads, past):
        k, v = (g.Concat(past[i], split(heads[1 + i], GROUPS), axis=2) for i in range(2))
        scores = g.MatMul(split(heads[0], HEADS), g.Transpose(repeated(k), perm=[0, 1, 3, 2]))
        y = g.MatMul(g.Softmax(g.Add(g.Mul(scores, 0.25), mask)), repeated(v))
        return g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, MODEL]), k, v

    return _decoder(g, attend)


def step_inputs(model, batch, past, new):
    inputs = {"ids": np.random.default_rng([past, new]).integers(0, WORDS, (batch, new))}
    if model.graph.input[0].name == "mask":
        mask = np.triu(np.full((new, past + new), -np.inf, np.float32), past + 1)
        return inputs | {"mask": np.tile(mask, (batch, 1, 1, 1))}
    last = np.full(batch, past + new - 1, np.int32)
    return inputs | {"last": last, "total": np.array(past + new, np.int32)}


def expected_steps(model, batch, counts):
    """The inputs, the logits and the state after, for runs of so many tokens each."""
    names = [x.name for x in model.graph.input if x.name.startswith("past")]
    state = dict.fromkeys(names, np.zeros((batch, GROUPS, 0, WIDTH), np.float32))
    for new in counts:
        inputs = step_inputs(model, batch, state[names[0]].shape[2], new)
        outputs = onnxruntime_outputs(model, inputs | state)
        state = {name: outputs[name.replace("past", "present")] for name in names}
        yield inputs, outputs["logits"], state
