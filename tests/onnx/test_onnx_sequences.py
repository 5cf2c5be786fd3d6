"""Sequences whose length or order the run decides, against ONNX Runtime at several shapes."""

import onnx
import pytest

import tensorkiln as kiln
from graphs import onnxruntime_outputs, random, relative_error

PRELUDE = """
    <ir_version: 10, opset_import: ["": 18]>
    main (float[n, h] x) => (y, z)
    <int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 back = {-1}, int64[1] first = {0},
     int64[1] second = {1}, float nothing = {0}, bool yes = {1}> {
        empty = SequenceEmpty()
        rows = SplitToSequence<keepdims = 0>(x)
        count = SequenceLength(rows)
        sums = ReduceSum<keepdims = 0>(x, second)
        best = ArgMax<keepdims = 0>(sums)
"""
CASES = {
    "rows_in_a_late_order": """
        top = SequenceAt(rows, best)
        rest = SequenceErase(rows, best)
        moved = SequenceInsert(rest, top)
        twice = SequenceInsert(moved, top, back)
        y = ConcatFromSequence<axis = -1, new_axis = 1>(twice)
        z = ConcatFromSequence<axis = 0>(moved)""",
    "unbind_as_pytorch_writes_it": """
        columns = SplitToSequence<axis = 1, keepdims = 0>(x, one)
        y = SequenceAt(columns, back)
        z = SequenceLength(columns)""",
    "a_short_last_part": """
        parts = SplitToSequence<axis = 1>(x, two)
        y = SequenceAt(parts, back)
        rest = SequenceErase(parts, zero)
        z = ConcatFromSequence<axis = 1>(rest)""",
    "parts_of_listed_lengths": """
        steps = Range(zero, count, one)
        total = ReduceSum(steps)
        long = Expand(nothing, total)
        ramp = Cos(long)
        counted = CumSum(ramp, zero)
        parts = SplitToSequence(counted, steps)
        y = SequenceAt(parts, best)
        z = ConcatFromSequence<axis = 0>(parts)""",
    "repeat_interleave_as_pytorch_writes_it": """
        length = Shape(sums)
        ones = ConstantOfShape<value = int64[1] {1}>(length)
        steps = Range(zero, count, one)
        repeats = SplitToSequence(steps, ones)
        values = SplitToSequence(sums, ones)
        list = Loop(count, yes, empty) <body = turn (int64 i, bool c, seq(float[k]) old)
                => (bool more, seq(float[k]) new) {
            more = Identity(c)
            value = SequenceAt(values, i)
            times = SequenceAt(repeats, i)
            copies = Expand(value, times)
            new = SequenceInsert(old, copies)
        }>
        y = ConcatFromSequence<axis = 0>(list)
        z = SequenceLength(list)""",
    "a_known_list_at_a_late_position": """
        turned = Transpose(x)
        pair = SequenceConstruct(x, turned)
        which = Mod(best, two)
        y = SequenceAt(pair, which)
        z = SequenceLength(pair)""",
    "a_loop_that_collects_what_it_finds": """
        none = SequenceEmpty<dtype = 7>()
        list = Loop(count, yes, none) <body = turn (int64 i, bool c, seq(int64) old)
                => (bool more, seq(int64) new) {
            more = Identity(c)
            row = SequenceAt(rows, i)
            positive = Greater(row, nothing)
            found = NonZero(positive)
            new = SequenceInsert(old, found)
        }>
        y = ConcatFromSequence<axis = 1>(list)
        z = SequenceAt(list, best)""",
    "a_loop_that_stops_by_its_data": """
        nine = Constant<value_int = 9>()
        start = SequenceConstruct(x)
        list, z = Loop(nine, yes, start) <body = turn (int64 i, bool c, seq(float[a, b]) old)
                => (bool more, seq(float[a, b]) new, int64 index) {
            last = SequenceAt(old, back)
            part = Slice(last, first, second)
            next = Sin(part)
            new = SequenceInsert(old, next)
            more = LessOrEqual(i, best)
            index = Identity(i)
        }>
        y = ConcatFromSequence<axis = 0>(list)""",
    "a_branch_that_appends": """
        list = Loop(count, yes, empty) <body = turn (int64 i, bool c, seq(float) old)
                => (bool more, seq(float) new) {
            more = Identity(c)
            wanted = LessOrEqual(i, best)
            new = If(wanted) <
                then_branch = a () => (seq(float) longer) {
                    row = SequenceAt(rows, i)
                    longer = SequenceInsert(old, row)
                },
                else_branch = b () => (seq(float) same) { same = Identity(old) }>
        }>
        y = ConcatFromSequence<axis = 0, new_axis = 1>(list)
        z = SequenceLength(list)""",
    "bounds_from_a_slice_of_open_length": """
        steps = Range(zero, count, one)
        starts = Slice(steps, first, second)
        ends = Add(starts, two)
        y = Slice(x, starts, ends, second)
        z = Identity(best)""",
}


@pytest.mark.parametrize("name", CASES)
def test_a_late_sequence(device, name):
    model = onnx.parser.parse_model(f"{PRELUDE} {CASES[name]} }}")
    engine = kiln.build(model, device=device, optimization_level=0)
    engine = kiln.load(engine.to_bytes(), device=device)
    for shape in [(4, 7), (2, 4), (9, 3)]:
        inputs = {"x": random(*shape)}
        outputs = engine.run(inputs)
        for key, expected in onnxruntime_outputs(model, inputs).items():
            assert relative_error(outputs[key], expected) < 1e-6, key


def test_items_that_do_not_fit_together_are_refused():
    ragged = """
        parts = SplitToSequence<axis = 1>(x, two)
        [joint] y = ConcatFromSequence<axis = 0>(parts)
        z = Identity(x)
    }"""
    engine = kiln.build(onnx.parser.parse_model(PRELUDE + ragged), device="cpu")
    assert engine.run({"x": random(3, 4)})["y"].shape == (6, 2)
    with pytest.raises(kiln.Error, match=r'"joint".*must have one size'):
        engine.run({"x": random(3, 5)})
