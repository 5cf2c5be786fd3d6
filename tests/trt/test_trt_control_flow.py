"""Loops, conditionals and assertions, and the layers whose sizes the data decides."""

import numpy as np
import pytest
from trt_programs import start

import tensorkiln as kiln
import tensorkiln.trt as trt
from graphs import random

Op = trt.ElementWiseOperation


class Network:
    """Layers by their results, and a build on a chosen device."""

    def __init__(self, **inputs):
        self.builder, self.n, self.config = start()
        self.inputs = inputs
        self.tensors = [self.n.add_input(k, trt.float32, v.shape) for k, v in inputs.items()]

    def constant(self, value, dtype=np.float32):
        array = np.asarray(value, dtype)
        return self.n.add_constant(array.shape, array).get_output(0)

    def apply(self, x, op, y):
        return self.n.add_elementwise(x, y, op).get_output(0)

    def counted_loop(self, turns):
        loop = self.n.add_loop()
        loop.add_trip_limit(self.constant(turns, np.int32), trt.TripLimit.COUNT)
        return loop

    def build(self, *outputs):
        for tensor in outputs:
            self.n.mark_output(tensor)
        return self.builder.build_serialized_network(self.n, self.config)

    def run(self, device, *outputs):
        plan = self.build(*outputs)
        assert plan, self.builder.logger.errors
        return list(kiln.load(bytes(plan), device=device).run(self.inputs).values())


def last_value(loop, recurrence):
    return loop.add_loop_output(recurrence.get_output(0), trt.LoopOutput.LAST_VALUE).get_output(0)


@pytest.mark.parametrize("kind", [trt.LoopOutput.CONCATENATE, trt.LoopOutput.REVERSE])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_running_sum(device, kind, reverse):
    x = random(2, 5)
    net = Network(x=x)
    loop = net.counted_loop(4)
    total = loop.add_recurrence(net.constant([0, 0]))
    column = loop.add_iterator(*net.tensors, 1, reverse).get_output(0)
    total.set_input(1, step := net.apply(total.get_output(0), Op.SUM, column))
    steps = loop.add_loop_output(step, kind, 1)
    steps.set_input(1, net.constant(6, np.int32))
    assert (step.shape, steps.get_output(0).shape) == ((2,), (2, 6))

    last, all_steps = net.run(device, last_value(loop, total), steps.get_output(0))
    sums = (x[:, ::-1] if reverse else x)[:, :4].cumsum(1)
    np.testing.assert_allclose(last, sums[:, -1], atol=1e-6)
    ordered = sums[:, ::-1] if kind is trt.LoopOutput.REVERSE else sums
    np.testing.assert_allclose(all_steps, np.pad(ordered, [(0, 0), (0, 2)]), atol=1e-6)


@pytest.mark.parametrize(("first", "wanted"), [(1, 16), (3, 12), (50, 50), (0.001, 0.064)])
def test_a_condition_is_tested_before_each_turn(device, first, wanted):
    net = Network(x=np.array(first, np.float32))
    loop = net.counted_loop(6)
    value = loop.add_recurrence(*net.tensors)
    x = value.get_output(0)
    loop.add_trip_limit(net.apply(x, Op.LESS, net.constant(10)), trt.TripLimit.WHILE)
    value.set_input(1, net.apply(x, Op.SUM, x))
    assert net.run(device, last_value(loop, value)) == [np.float32(wanted)]


def test_a_conditional_in_a_loop_in_a_loop(device):
    x = random(3, 4)
    net = Network(x=x)
    rows, columns = net.counted_loop(3), net.counted_loop(4)
    outer = rows.add_recurrence(net.constant(0))
    inner = columns.add_recurrence(outer.get_output(0))
    element = columns.add_iterator(rows.add_iterator(*net.tensors).get_output(0)).get_output(0)
    choice = net.n.add_if_conditional()
    choice.set_condition(net.apply(element, Op.GREATER, net.constant(0)))
    so_far = choice.add_input(inner.get_output(0)).get_output(0)
    inner.set_input(1, choice.add_output(net.apply(so_far, Op.SUM, element), so_far).get_output(0))
    outer.set_input(1, last_value(columns, inner))
    np.testing.assert_allclose(net.run(device, last_value(rows, outer)), [x[x > 0].sum()], 1e-6)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [("limit", "no trip limit"), ("next", "no next value"), ("short", "must last for every turn")],
)
def test_a_broken_loop_is_refused(mistake, message):
    net = Network(x=random(2))
    loop = net.n.add_loop() if mistake == "limit" else net.counted_loop(3)
    value = loop.add_recurrence(net.constant(0))
    if mistake != "next":
        value.set_input(1, loop.add_iterator(*net.tensors).get_output(0))
    assert net.build(last_value(loop, value)) is None
    assert message in net.builder.logger.errors[0]


def test_an_assertion_on_a_shape_fails_the_build():
    net = Network(x=random(2, 3))
    shape = net.n.add_shape(*net.tensors).get_output(0)
    net.n.add_assertion(net.apply(shape, Op.LESS, net.constant([3, 3], np.int64)), "too wide")
    assert net.build(shape) is None
    assert "too wide" in net.builder.logger.errors[0]


def test_non_zero(device):
    x = random(3, 4).clip(0)
    net = Network(x=x)
    (found,) = net.run(device, net.n.add_non_zero(*net.tensors).get_output(0))
    np.testing.assert_array_equal(found, np.int32(np.nonzero(x)), strict=True)


def overlap(a, b):
    common = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod()
    return common / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - common)


@pytest.mark.parametrize("boxes_per_class", [1, 3])
@pytest.mark.parametrize("form", trt.BoundingBoxFormat)
def test_nms(device, boxes_per_class, form):
    centres, sizes = (
        random(2, 20, boxes_per_class, 2),
        1 + abs(random(2, 20, boxes_per_class, 2, seed=1)),
    )
    corners = np.concatenate([centres - sizes / 2, centres + sizes / 2], 3)
    given = np.concatenate([centres, sizes], 3) if int(form) else corners
    scores = random(2, 20, 3)
    net = Network(boxes=given[:, :, 0] if boxes_per_class == 1 else given, scores=scores)
    layer = net.n.add_nms(*net.tensors, net.constant(4, np.int32))
    layer.set_input(3, net.constant(0.2))
    layer.set_input(4, net.constant(-0.1))
    layer.bounding_box_format, layer.topk_box_limit = form, 15

    wanted = []
    for image in range(2):
        for box, kind in (divmod(i, 3) for i in np.argsort(-scores[image].ravel())[:15]):
            own = corners[image, :, kind % boxes_per_class]
            kept = [b for i, k, b in wanted if (i, k) == (image, kind)]
            is_apart = all(overlap(own[box], own[other]) <= 0.2 for other in kept)
            if scores[image, box, kind] > -0.1 and len(kept) < 4 and is_apart:
                wanted.append([image, kind, box])
    rows, count = net.run(device, layer.get_output(0), layer.get_output(1))
    assert (rows.tolist(), count) == (wanted, len(wanted))
