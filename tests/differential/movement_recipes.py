"""Recipes that move elements or compute with sizes, and those for sequences and control flow."""

import math

import numpy as np
from growth import RUNS, fixed, is_fixed
from onnx import TensorProto, numpy_helper
from oracle import element_type
from recipe_book import recipe
from unspecified import demand

END = 2**63 - 1
COMPUTED_ZERO = "Kiln refuses a computed size of 0 that would copy another size"


@recipe(14)
def transpose(g):
    x = g.anything(range(2, 7))
    return g.Transpose(x, perm=g.maybe(g.random.sample(range(x.rank), x.rank), 0.95))


@recipe(8)
def merge_axes(g):
    x = g.anything(range(2, 8))
    at = g.between(0, x.rank - 2)
    merged = -1 if g.chance(0.5) else g.Mul(g.size_of(x, at), g.size_of(x, at + 1))
    before = [0 if g.chance(0.5) else g.size_of(x, i) for i in range(at)]
    after = [g.size_of(x, i) for i in range(at + 2, x.rank)]
    product = tuple(a * b for a, b in zip(*x.sizes[at : at + 2], strict=True))
    y = g.Reshape(x, g.listed([*before, merged, *after]), allowzero=g.maybe(1, 0.2))
    demand(y.sizes == [*x.sizes[:at], product, *x.sizes[at + 2 :]], COMPUTED_ZERO)
    return y


@recipe(8)
def split_an_axis(g):
    x = g.anything()
    at = g.between(0, x.rank - 1)
    factor = g.choice([n for n in (2, 3, 4, 8) if math.gcd(*x.sizes[at]) % n == 0])
    rest = -1 if g.chance(0.5) else g.Div(g.size_of(x, at), [factor])
    sizes = [g.size_of(x, i) for i in range(x.rank) if i != at]
    order = g.choice([1, -1])
    sizes[at:at] = [factor, rest][::order]
    y = g.Reshape(x, g.listed(sizes), allowzero=g.maybe(int(rest != -1)))
    parts = [fixed(factor), tuple(n // factor for n in x.sizes[at])][::order]
    demand(y.sizes == [*x.sizes[:at], *parts, *x.sizes[at + 1 :]], COMPUTED_ZERO)
    return y


@recipe(5)
def reshape_like_another(g):
    def counts(y):
        return [each.size for each in y.arrays]

    x = g.anything(range(6))
    demand(g.opset >= 14 or all(counts(x)), COMPUTED_ZERO)
    others = [y for y in g.pool if y.sizes != x.sizes and counts(y) == counts(x)]
    if others:
        return g.Reshape(x, g.Shape(g.choice(others)), allowzero=1)
    if x.rank and g.chance(0.6):
        order = g.random.sample(range(x.rank), x.rank)
        return g.Reshape(x, g.listed([g.size_of(x, i) for i in order]), allowzero=1)
    return g.Reshape(x, g.choice([[-1], [1, -1], [-1, 1], [2, -1]]))


@recipe(8)
def unit_axes(g):
    x = g.anything(range(6))
    ones = [g.spelt(x, i) for i, size in enumerate(x.sizes) if size == fixed(1)]
    if ones and g.chance(0.6):
        return g.Squeeze(x, axes=g.random.sample(ones, g.between(1, len(ones))))
    if x.rank and g.chance(0.4):
        return g.Flatten(x, axis=g.between(0, x.rank))
    return g.Unsqueeze(x, axes=[g.between(-x.rank - 1 if g.opset >= 11 else 0, x.rank)])


@recipe(14)
def slice_(g):
    x = g.anything()
    axes, bounds = g.axes(x)[:2], []
    for axis in axes:
        step = g.choice([1, 1, 1, 2, 3, -1, -2]) if g.opset >= 10 else 1
        start, end = g.choice([0, 0, 1, 2, -2, -3, -99]), g.choice([END, END, -1, 2, 3, 5, 99])
        if step < 0:
            start, end = g.choice([-1, -1, -2, 3, END]), g.choice([-END, -END, 0, -4])
        elif g.chance(0.15):
            other = g.anything()
            end = g.size_of(other, g.axis(other))
        elif g.chance(0.2):
            half = g.Div(g.size_of(x, axis), [2])
            start, end = g.choice([(0, half), (half, END)])
        elif g.chance(0.06):
            start = g.input([fixed(1)], lambda *_: [g.between(-2, 2)])
        bounds.append((start, end, step))
    starts, ends, steps = (g.listed(list(each)) for each in zip(*bounds, strict=True))
    y = g.Slice(x, starts=starts, ends=ends, axes=axes, steps=steps)
    demand(any(each.size for each in y.arrays) or g.chance(0.1))
    return y


def joined(g, x, axis):
    def fits(y):
        return y.rank == x.rank and all(y.sizes[i] == x.sizes[i] for i in others)

    others, parts = [i for i in range(x.rank) if i != axis % x.rank], [x]
    for _ in range(g.choice([1, 1, 1, 2, 3])):
        sizes = list(x.sizes)
        sizes[axis] = g.choice([sizes[axis], g.any_size(), fixed(1)])
        parts.append(g.like(sizes, x.dtype, fits))
    g.random.shuffle(parts)
    return g.Concat(*parts, axis=axis)


@recipe(16)
def concat(g):
    x = g.anything()
    return joined(g, x, g.axis(x))


@recipe(6)
def split(g):
    x = g.anything()
    axis, count = g.axis(x), g.between(2, 3)
    if g.chance(0.5):
        return g.Split(x, axis=axis, outputs=count, num_outputs=count)
    size = x.sizes[axis]
    first = g.between(0, min(size))
    rest = size[0] - first if is_fixed(size) else g.Sub(g.size_of(x, axis), [first])
    return g.Split(x, split=g.listed([first, rest]), axis=axis, outputs=2)


@recipe(6)
def tile(g):
    x = g.anything(range(1, 5))
    repeats = [g.choice([1, 1, 2, 2, 3]) for _ in x.sizes]
    if g.chance(0.15):
        repeats[g.axis(x)] = g.size_of(x, g.axis(x))
    y = g.Tile(x, g.listed(repeats))
    return joined(g, y, g.axis(y)) if g.chance(0.5) else y


@recipe(6)
def expand(g):
    x = g.anything(range(5))
    if g.chance(0.6):
        return g.Expand(x, g.Shape(g.partner(x)))
    sizes = [g.between(1, 3) if size == fixed(1) else 1 for size in x.sizes]
    return g.Expand(x, [g.between(1, 3), *sizes][g.between(0, 1) :])


@recipe(8)
def pad(g):
    x = g.anything(range(1, 5))
    mode = g.choice(["constant"] * 3 + ["reflect", "edge"] + ["wrap"] * (g.opset >= 19))
    pads = [g.choice([0, 0, 1, 2] + [-1] * (mode == "constant")) for _ in range(2 * x.rank)]
    for i, size in enumerate(x.sizes):
        demand(min(size) + min(pads[i], 0) + min(pads[i + x.rank], 0) >= 0)
        demand(mode == "constant" or min(size) >= max(pads[i], pads[i + x.rank]) + (mode != "edge"))
    if mode == "constant" and g.chance(0.2):
        pads[-1] = g.Mod(g.Neg(g.size_of(x, -1)), [4])
    fill = g.maybe(g.like([], x.dtype))
    return g.Pad(x, pads=g.listed(pads), constant_value=fill, mode=mode)


@recipe(3)
def crop(g):
    if g.opset < 10 and g.chance(0.5):
        return g.Crop(g.pick("f", [4]), border=g.several(4, 0, 1))
    x = g.anything()
    if g.opset < 10:
        return g.DynamicSlice(x, [g.between(0, 1)], [g.choice([-1, 3])], [g.between(0, x.rank - 1)])
    axes = g.axes(x)
    return g.CenterCropPad(x, g.several(len(axes), 1, 7), axes=axes)


@recipe(4)
def blocks(g):
    if g.chance(0.5):
        x = g.anything([4], lambda x: math.gcd(*x.sizes[1]) % 4 == 0)
        return g.DepthToSpace(x, blocksize=2, mode=g.choice(["DCR", "CRD"]))
    x = g.anything([4], lambda x: math.gcd(*x.sizes[2], *x.sizes[3]) % 2 == 0)
    return g.SpaceToDepth(x, blocksize=2)


@recipe(2)
def triangle(g):
    x = g.anything(range(2, 5))
    return g.Trilu(x, g.maybe(g.indices([], fixed(3))), upper=g.between(0, 1))


@recipe(10)
def gather(g):
    x = g.anything()
    axis, dtype = g.axis(x), g.choice([np.int64, np.int64, np.int32])
    if g.chance(0.15):
        indices = g.Mod(
            g.Cast(g.pick("iu", range(3)), to=TensorProto.INT64),
            g.Squeeze(g.size_of(x, axis), axes=[0]),
        )
    else:
        indices = g.indices(g.any_sizes(g.between(0, 2)), x.sizes[axis], dtype=dtype)
    return g.Gather(x, indices, axis=axis)


@recipe(3)
def gather_elements(g):
    x = g.anything()
    axis = g.axis(x)
    sizes = [size if g.chance(0.8) else tuple(min(n, 2) for n in size) for size in x.sizes]
    sizes[axis] = g.any_size()
    return g.GatherElements(x, g.indices(sizes, x.sizes[axis]), axis=axis)


def coordinates(g, sizes, limits):
    def make(shape, run):
        ends = [min(limit) if run is None else limit[run] for limit in limits]
        demand(all(ends))
        return g.numbers.integers(np.negative(ends), ends, shape)

    return g.given([*sizes, fixed(len(limits))], make)


@recipe(3)
def gather_nd(g):
    x = g.anything()
    batch = g.between(0, x.rank - 1) if g.opset >= 12 else 0
    limits = x.sizes[batch : g.between(batch + 1, x.rank)]
    sizes = x.sizes[:batch] + g.any_sizes(g.between(0, 2))
    return g.GatherND(x, coordinates(g, sizes, limits), batch_dims=batch)


def reduction(g):
    return g.choice(["none"] + ["add", "mul"] * (g.opset >= 16) + ["max", "min"] * (g.opset >= 18))


def distinct(g, sizes, axis, limit):
    """Indices that do not repeat along an axis."""

    def make(shape, run):
        whole = list(shape)
        whole[axis] = min(limit) if run is None else limit[run]
        return np.argsort(g.numbers.random(whole), axis).take(range(shape[axis]), axis)

    return g.given(sizes, make)


@recipe(4)
def scatter_elements(g):
    x = g.pick("fi", range(1, 5))
    axis, sizes, how = g.axis(x), list(x.sizes), reduction(g)
    sizes[axis] = tuple(min(n, 3) for n in sizes[axis])
    limit = x.sizes[axis]
    indices = distinct(g, sizes, axis, limit) if how == "none" else g.indices(sizes, limit)
    operator = "ScatterElements" if g.opset >= 11 else "Scatter"
    return g.node(operator, x, indices, g.like(sizes, x.dtype), axis=axis, reduction=how)


@recipe(3)
def scatter_nd(g):
    x, how = g.pick("fi", range(1, 5)), reduction(g)
    if how == "none":
        depth, sizes = 1, [tuple(min(n, 2) for n in x.sizes[0])]
        indices = distinct(g, [*sizes, fixed(1)], 0, x.sizes[0])
    else:
        depth, sizes = g.between(1, x.rank), g.any_sizes(1)
        indices = coordinates(g, sizes, x.sizes[:depth])
    return g.ScatterND(x, indices, g.like(sizes + x.sizes[depth:], x.dtype), reduction=how)


@recipe(2)
def tensor_scatter(g):
    x = g.pick("fi", range(2, 5))
    axis, sizes = g.between(1, x.rank - 1), list(x.sizes)
    sizes[axis] = tuple(min(n, 2) for n in sizes[axis])
    room = tuple(n - taken + 1 for n, taken in zip(x.sizes[axis], sizes[axis], strict=True))
    starts = g.indices(sizes[:1], room, negative=False)
    mode = g.choice(["linear", "circular"])
    return g.TensorScatter(x, g.like(sizes, x.dtype), g.maybe(starts, 0.8), axis=axis, mode=mode)


@recipe(2)
def one_hot(g):
    x, depth = g.Cast(g.pick("i", range(4)), to=TensorProto.INT64), np.array(g.between(1, 6))
    if g.opset < 11:
        x = g.Abs(x)
    return g.OneHot(x, depth, g.data([2], np.float32), axis=g.between(-1, x.rank))


@recipe(2)
def reverse_sequence(g):
    x, batch = g.anything(range(2, 5)), g.between(0, 1)
    limit = tuple(n + 1 for n in x.sizes[1 - batch])
    lengths = g.indices([x.sizes[batch]], limit, negative=False)
    return g.ReverseSequence(x, lengths, batch_axis=batch, time_axis=1 - batch)


# Values made from sizes


def computed_size(g, y):
    for _ in range(g.between(0, 4)):
        other = g.anything()
        operand = np.array(g.choice([-3, -1, 1, 2, 2, 3, 4, 5]))
        operand = g.size_of(other, g.axis(other)) if g.chance(0.4) else operand
        a, b = [y, operand][:: g.choice([1, 1, -1])]
        if g.chance(0.75):
            y = g.node(
                g.choice(["Add", "Sub", "Sub", "Mul", "Div", "Div", "Mod", "Min", "Max"]), a, b
            )
        elif g.chance(0.5):
            y = g.Where(g.node(g.choice(["Less", "Equal", "Greater"]), a, b), g.Abs(b), g.Neg(a))
        else:  # as PyTorch exports a size that was scaled
            scaled = g.node(
                g.choice(["Mul", "Div"]),
                g.Cast(y, to=TensorProto.FLOAT),
                g.choice([0.5, 2.0, 1.5, 4.0]),
            )
            y = g.Cast(
                g.node(g.choice(["Floor", "Ceil", "Identity"]), scaled), to=TensorProto.INT64
            )
    return y


@recipe(5)
def size_arithmetic(g):
    x = g.anything()
    y = g.Size(x) if g.chance(0.2) else g.Shape(x) if g.chance(0.3) else g.size_of(x, g.axis(x))
    y = computed_size(g, y)
    return g.Cast(y, to=element_type(g.float)) if g.chance(0.4) else y


@recipe(4)
def sized_by_arithmetic(g):
    """A computed size decides a shape, so a wrong simplification or bound shows."""
    x = g.anything()
    axis = g.axis(x)
    size = computed_size(g, g.size_of(x, axis))
    demand(all(abs(each.item()) < 50 for each in size.arrays))
    if g.chance(0.6):
        start, end = g.choice([(size, [END]), ([0], size), (size, computed_size(g, size))])
        return g.Slice(x, starts=start, ends=end, axes=[axis], steps=[g.choice([1, 1, 2, -1])])
    demand(all(each.item() >= 0 for each in size.arrays))
    if g.chance(0.5):
        return g.Expand(g.Unsqueeze(x, axes=[x.rank]), size)
    pads = [0] * (2 * x.rank)
    pads[axis % x.rank + x.rank * g.between(0, 1)] = size
    return g.Pad(x, pads=g.listed(pads))


@recipe(3)
def range_(g):
    x = g.anything()
    size = g.Squeeze(g.size_of(x, g.axis(x)), axes=[0])
    operands = g.choice([(0, size, 1), (0, size, 1), (1, size, 2), (size, 0, -1), (-2, size, 3)])
    to = element_type(g.choice([np.int64, np.int32, np.float32]))
    return g.Range(*(g.Cast(each, to=to) for each in operands))


@recipe(4)
def filled(g):
    if g.chance(0.25):
        return g.Constant(value=numpy_helper.from_array(g.data(g.several(g.between(0, 2), 1, 4))))
    if g.chance(0.3):
        return g.EyeLike(g.pick("fi", [2]), k=g.between(-2, 2))
    x = g.anything()
    return g.ConstantOfShape(g.Shape(x), value=numpy_helper.from_array(g.data([1], x.dtype)))


# Sizes that the data decides


@recipe(3)
def non_zero(g):
    x = g.pick("fib", range(1, 4))
    found = g.NonZero(g.Greater(x, g.partner(x)) if x.dtype.kind != "b" and g.chance(0.7) else x)
    return g.GatherND(x, g.Transpose(found)) if g.chance(0.5) else found


@recipe(2)
def compress(g):
    x = g.anything()
    axis = g.axis(x)
    return g.Compress(x, g.like([x.sizes[axis]], np.dtype(bool)), axis=g.maybe(axis, 0.8))


@recipe(2)
def unique(g):
    x = g.pick("fi", range(1, 4))
    return g.Unique(x, sorted=g.between(0, 1), outputs=g.choice([1, 4]))


@recipe(2)
def suppress(g):
    batch, classes, count = g.any_sizes(3)
    boxes = g.input([batch, count, fixed(4)], lambda shape, _: g.positive(shape, np.float32))
    scores = g.like([batch, classes, count], np.dtype(np.float32))
    limits = [g.between(1, 5)], np.float32([0.3]), g.maybe(np.float32([0.1]))
    return g.NonMaxSuppression(boxes, scores, *limits, center_point_box=g.between(0, 1))


# Sequences and optionals


@recipe(5)
def sequence(g):
    x = g.pick("f", range(1, 5))
    axis = g.axis(x)
    if g.chance(0.4):
        demand(min(x.sizes[axis]))
        items = g.SplitToSequence(x, g.maybe(np.array(2)), axis=axis)
    elif g.chance(0.3):
        items = g.SequenceInsert(g.SequenceEmpty(dtype=element_type(x.dtype)), x)
    else:
        items = g.SequenceConstruct(x, g.like(x.sizes, x.dtype))
    if g.chance(0.5):
        items = g.SequenceInsert(items, g.like(x.sizes, x.dtype), g.maybe(np.array(0)))
        if g.chance(0.5):
            items = g.SequenceErase(items, g.maybe(np.array(g.choice([0, -1]))))
    if g.chance(0.5):
        return g.ConcatFromSequence(items, axis=axis, new_axis=g.between(0, 1))
    return [g.SequenceLength(items), g.SequenceAt(items, np.array(g.choice([0, -1])))]


@recipe(1)
def optional(g):
    demand(g.opset >= 18)
    held = g.Optional(g.pick())
    return [g.OptionalHasElement(held), g.OptionalGetElement(held)]


# Control flow


def grown_from(g, x, fits):
    """The last of a few new values that fits, or else x."""
    g.pool.append(x)
    g.grow(g.between(1, 3))
    return next(y for y in reversed(g.pool) if y.dtype == x.dtype and fits(y))


def predicate(g, x):
    if g.chance(0.4):
        return g.fresh([], bool)
    if g.chance(0.5):
        size = g.Squeeze(g.size_of(x, g.axis(x)), axes=[0])
        return g.Greater(size, np.array(g.between(1, 5)))
    return g.Less(g.ReduceSum(x, keepdims=0), np.zeros([], x.dtype))


@recipe(4)
def if_(g):
    demand(g.depth < 2 and g.opset >= 11)
    x, branches = g.pick("fi", range(1, 5)), {}
    condition = predicate(g, x)
    for name in ("then_branch", "else_branch"):
        with g.region() as branches[name]:
            g.finish(branches[name], grown_from(g, x, lambda y: y.rank == x.rank))
    return g.If(condition, **branches)


@recipe(4)
def loop(g):
    demand(g.depth < 2 and g.opset >= 11)
    x, scans = g.pick("fi", range(1, 5)), g.between(0, 1)
    trips = g.given([], lambda *_: g.between(scans, 3))
    turn, going = g.parameter([0] * RUNS), g.parameter([True] * RUNS)
    carried = g.parameter(x.arrays)
    with g.region(turn, going, carried) as body:
        y = g.Add(carried, g.Cast(turn, to=element_type(x.dtype))) if g.chance(0.3) else carried
        y = grown_from(g, y, lambda y: y.sizes == x.sizes)
        rows = [g.pool[-1]] * scans
        if not scans and g.chance(0.2):
            y = g.Concat(y, x, axis=g.axis(x))
        g.finish(body, predicate(g, y) if g.chance(0.3) else going, y, *rows)
    return g.Loop(trips, np.array(True), x, body=body, outputs=1 + scans)


@recipe(2)
def scan(g):
    demand(g.depth < 2 and g.opset >= 11)
    x = g.pick("f", range(2, 5))
    axis = g.between(0, x.rank - 1)
    demand(min(x.sizes[axis]) and max(x.sizes[axis]) < 10)
    item = g.parameter([each.take(0, axis) for each in x.arrays])
    initial = g.like(item.sizes, x.dtype)
    state = g.parameter(initial.arrays)
    with g.region(state, item) as body:
        y = grown_from(g, g.Add(state, item), lambda y: y.sizes == item.sizes)
        g.finish(body, y, g.pool[-1])
    order = {"scan_input_axes": [axis], "scan_input_directions": [g.between(0, 1)]}
    return g.Scan(initial, x, body=body, num_scan_inputs=1, outputs=2, **order)
