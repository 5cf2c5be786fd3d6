"""Makes a failing case smaller while it fails in the same way."""

import copy
import dataclasses
import time

import numpy as np
from growth import names_read
from onnx import helper
from oracle import Interpreter, element_type
from unspecified import UnspecifiedError


def _values(case):
    interpreter = Interpreter(case.model.opset_import[0].version)
    return [interpreter.values(case.model.graph, feed) for feed in case.feeds]


def _keep(items, wanted):
    kept = [copy.copy(item) for item in items if wanted(item)]
    del items[:]
    items.extend(kept)


def _prune(graph):
    """Drops the nodes that no output needs, in subgraphs too, and returns the names in use."""
    needed = {each.name for each in graph.output}
    given = {each.name for each in graph.input}
    for node in reversed(graph.node):
        if needed.intersection(node.output) - given:
            for each in node.attribute:
                _prune(each.g) if each.HasField("g") else None
            needed |= names_read([node])
    _keep(graph.node, lambda node: needed.intersection(node.output) - given)
    return needed


def _edited(case, edit, *arguments):
    model, feeds = copy.deepcopy(case.model), [dict(feed) for feed in case.feeds]
    edit(model.graph, feeds, *arguments)
    needed = _prune(model.graph)
    _keep(model.graph.input, lambda x: x.name in needed)
    _keep(model.graph.initializer, lambda x: x.name in needed)
    feeds = [{name: x for name, x in feed.items() if name in needed} for feed in feeds]
    return dataclasses.replace(case, model=model, feeds=feeds)


def _end_at(graph, _, name, array):
    del graph.output[:]
    sizes = [None] * array.ndim
    graph.output.append(helper.make_tensor_value_info(name, element_type(array.dtype), sizes))


def _drop_output(graph, _, name):
    _keep(graph.output, lambda y: y.name != name)


def _start_at(graph, feeds, node, values, is_open):
    for name in node.output:
        arrays = [run[name] for run in values]
        by_axis = enumerate(zip(*(x.shape for x in arrays), strict=True))
        sizes = [f"{name}_{i}" if is_open or len(set(size)) > 1 else size[0] for i, size in by_axis]
        graph.input.append(
            helper.make_tensor_value_info(name, element_type(arrays[0].dtype), sizes)
        )
        for feed, array in zip(feeds, arrays, strict=True):
            feed[name] = array


def _bypass(graph, _, node, operand):
    for reader in graph.node:
        reader.input[:] = [operand if name == node.output[0] else name for name in reader.input]


def _smaller(case):
    """Cases to try, the boldest first."""
    graph, values = case.model.graph, _values(case)
    outputs = [y.name for y in graph.output]
    nodes = [n for n in graph.node if isinstance(values[0][n.output[0]], np.ndarray)]
    for name in (name for node in nodes for name in node.output if [name] != outputs):
        yield _edited(case, _end_at, name, values[0][name])
    for name in outputs if len(outputs) > 2 else ():
        yield _edited(case, _drop_output, name)
    for node in reversed(nodes):
        if node.op_type == "Optional" or set(node.output) & set(outputs):
            continue
        yield _edited(case, _start_at, node, values, False)
        yield _edited(case, _start_at, node, values, True)
        for operand in filter(None, node.input[:2]):
            x, y = values[0][operand], values[0][node.output[0]]
            if isinstance(x, np.ndarray) and (x.dtype, x.ndim) == (y.dtype, y.ndim):
                yield _edited(case, _bypass, node, operand)
    for feed in case.feeds if len(case.feeds) > 1 else ():
        yield dataclasses.replace(case, feeds=[feed])
    for plainer in ({"reloaded": False}, {"threads": 1}, {"tuned": False}):
        yield dataclasses.replace(case, **plainer)


def _size(case):
    graph = case.model.graph
    options = case.reloaded + case.threads + case.tuned
    return len(graph.node), len(graph.output), len(case.feeds), options


@np.errstate(all="ignore")
def shrink(case, verdict, judge, seconds):
    """The smallest case found in that time, and its verdict."""
    deadline = time.monotonic() + seconds
    candidates = _smaller(case)
    while time.monotonic() < deadline and (candidate := next(candidates, None)):
        if _size(candidate) >= _size(case):
            continue
        try:
            _values(candidate)
        except UnspecifiedError:
            continue
        outcome = judge(candidate)
        if outcome.kind == verdict.kind:
            case, verdict, candidates = candidate, outcome, _smaller(candidate)
    return case, verdict
