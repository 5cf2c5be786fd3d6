"""Grows a random graph, running each node as it is added.

A graph is made for a few runs of different sizes, and a value knows its array in each. A *size* is
a tuple with a number for each run. Operands fit together if they do so in every run, whatever the
reason, so sizes meet that are related, equal by chance, or 1 in some runs only.
"""

import contextlib
import functools
import math
import random

import numpy as np
import onnx
from onnx import helper, numpy_helper
from oracle import Interpreter, element_type, make_model
from unspecified import UnspecifiedError, demand, is_tame

RUNS = 3
INTEGERS = [np.int64, np.int64, np.int32, np.int32, np.int8, np.uint8]


def fixed(number):
    return (number,) * RUNS


def is_fixed(size):
    return min(size) == max(size)


def number(size):
    demand(is_fixed(size))
    return size[0]


def broadcasts(first, second):
    pairs = zip(reversed(first), reversed(second), strict=False)
    return all(a == b or 1 in (a, b) for x, y in pairs for a, b in zip(x, y, strict=True))


class Value:
    def __init__(self, name, arrays):
        self.name, self.arrays = name, arrays
        self.is_tensor = all(isinstance(each, np.ndarray) for each in arrays)
        if self.is_tensor:
            demand(len({each.ndim for each in arrays}) == 1)
            self.dtype, self.rank = arrays[0].dtype, arrays[0].ndim
            self.sizes = list(zip(*(each.shape for each in arrays), strict=True))
            self.is_tame = all(map(is_tame, arrays))

    def declaration(self):
        return helper.make_tensor_value_info(
            self.name, element_type(self.dtype), [None] * self.rank
        )


@functools.cache
def _signature(operator, opset):
    """The names of a standard operator's inputs, and of its attributes."""
    try:
        schema = onnx.defs.get_schema(operator, opset)
    except onnx.defs.SchemaError:
        return None
    return [each.name.lower() for each in schema.inputs], set(schema.attributes)


class Grower:
    """`g.Operator(*inputs, **keywords)` adds a node, or raises UnspecifiedError.

    A keyword becomes an input or an attribute, as the graph's opset has it, and is dropped if the
    opset has neither or it is None. Python's floats take the first input's type.
    """

    def __init__(self, seed, recipes, opsets):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.recipes = recipes
        self.opset = self.choice(opsets)
        self.interpreter = Interpreter(self.opset)
        self.float = np.dtype(self.choice([np.float32] * 10 + [np.float16] * 2 + [np.float64]))
        self.is_large, self.has_ties = self.chance(0.15), self.chance(0.3)
        self.most_elements = 100_000 if self.is_large else 10_000
        self.nodes, self.inputs, self.constants, self.pool = [], [], [], []
        self.scopes = [{} for _ in range(RUNS)]
        self.count = self.depth = 0
        self.names = {}
        self.open_sizes = self._open_sizes()

    # Chance

    def choice(self, items):
        demand(len(items))
        return self.random.choice(items)

    def chance(self, probability):
        return self.random.random() < probability

    def between(self, low, high):
        demand(low <= high)
        return self.random.randint(low, high)

    def several(self, count, low, high):
        return [self.between(low, high) for _ in range(count)]

    def maybe(self, value, probability=0.5):
        return value if self.chance(probability) else None

    def axis(self, x):
        return self.spelt(x, self.between(0, x.rank - 1))

    def axes(self, x):
        chosen = self.random.sample(range(x.rank), self.between(1, x.rank))
        return [self.spelt(x, axis) for axis in chosen]

    def spelt(self, x, axis):
        return axis - x.rank if self.opset >= 11 and self.chance(0.3) else axis

    # Sizes

    def _open_sizes(self):
        if self.chance(0.15):
            return []
        sizes = []
        for _ in range(self.between(1, 4)):
            unit, most = self.choice([1, 1, 2, 2, 4]), 40 if self.is_large else 9
            size = [unit * n for n in self.several(RUNS, 1, most // unit + 1)]
            if sizes and self.chance(0.3):
                scale, more = self.choice([(1, 0), (2, 0), (1, 1)])
                size = [scale * n + more for n in self.choice(sizes)]
            if self.chance(0.3):
                size[self.between(0, RUNS - 1)] = 1
            if self.chance(0.08):
                size[self.between(1, RUNS - 1)] = 0
            sizes.append(tuple(size))
        return sizes

    def width(self):
        return self.choice(
            [8, 16, 17, 24, 32, 64] if self.is_large else [1, 2, 2, 3, 4, 4, 6, 8, 16]
        )

    def any_size(self):
        if self.open_sizes and self.chance(0.6):
            return self.choice(self.open_sizes)
        return fixed(self.width() if self.chance(0.6) else self.between(1, 7))

    def any_sizes(self, rank):
        sizes = [self.any_size() for _ in range(rank)]
        if rank >= 3 and self.chance(0.7):
            sizes[1 if rank > 3 else self.choice([1, 2])] = fixed(self.width())
        while math.prod(map(max, sizes)) > self.most_elements // 4:
            sizes[self.between(0, rank - 1)] = fixed(self.between(1, 3))
        return sizes

    def _declared(self, size):
        """A number or a name. Equal sizes often have different names."""
        if is_fixed(size) and not (self.open_sizes and self.chance(0.06)):
            return size[0]
        if size not in self.names or self.chance(0.25):
            self.names[size] = self._name("n")
        return self.names[size]

    # Inputs and constants

    def _name(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def _define(self, name, arrays):
        for scope, array in zip(self.scopes, arrays, strict=True):
            scope[name] = array
        return Value(name, arrays)

    def data(self, shape, dtype=None, scale=1.0):
        dtype = np.dtype(dtype or self.float)
        demand(math.prod(shape) <= self.most_elements)
        if dtype.kind == "b":
            return np.asarray(self.numbers.random(shape) < 0.5)
        if dtype.kind != "f":
            return np.asarray(self.numbers.integers(-9 * (dtype.kind == "i"), 10, shape), dtype)
        x = self.numbers.standard_normal(shape)
        return np.asarray((np.round(x * 4) / 2 if self.has_ties else x) * scale, dtype)

    def positive(self, shape, dtype=None):
        return np.asarray(self.numbers.uniform(0.25, 2, shape), dtype or self.float)

    def weights(self, shape, dtype=None, depth=1):
        """Usually a constant, scaled so that a sum of `depth` products stays near 1."""
        array = self.data(shape, dtype, 2.0 ** -(max(depth, 1).bit_length() // 2))
        if self.chance(0.1):
            return self.input(list(map(fixed, shape)), lambda *_: array)
        return array

    def constant(self, array):
        name = self._name("c")
        self.constants.append(numpy_helper.from_array(array, name))
        return self._define(name, [array] * RUNS)

    def input(self, sizes, make):
        """`make(shape, run)` gives the elements."""
        shapes = [tuple(size[run] for size in sizes) for run in range(RUNS)]
        demand(max(map(math.prod, shapes)) <= self.most_elements)
        arrays = [np.array(make(shape, run), order="C") for run, shape in enumerate(shapes)]
        x = self._define(self._name("x"), arrays)
        declared = [self._declared(size) for size in sizes]
        self.inputs.append(helper.make_tensor_value_info(x.name, element_type(x.dtype), declared))
        return x

    def fresh(self, sizes, dtype=None):
        return self.input(sizes, lambda shape, _: self.data(shape, dtype))

    def given(self, sizes, make):
        """A constant or an input. A constant is made for run None, and must suit them all."""
        if all(map(is_fixed, sizes)) and self.chance(0.6):
            return self.constant(np.array(make(tuple(map(number, sizes)), None), order="C"))
        return self.input(sizes, make)

    def indices(self, sizes, limit, negative=True, dtype=np.int64):
        def make(shape, run):
            end = min(limit) if run is None else limit[run]
            demand(end or not math.prod(shape))
            return self.numbers.integers(-end * negative, max(end, 1), shape).astype(dtype)

        negative = negative and self.opset >= 11
        return self.given(sizes, make)

    # Choosing operands

    def _recent(self, candidates):
        return candidates[-1 - int(self.random.expovariate(0.8)) % len(candidates)]

    def pick(self, kinds="f", ranks=range(6), where=lambda x: True, wild=False):
        """A value that suits, usually a recent one; `kinds` are NumPy's."""
        suiting = [x for x in self.pool if x.rank in ranks and (wild or x.is_tame) and where(x)]
        candidates = [x for x in suiting if x.dtype.kind in kinds]
        if candidates:
            return self._recent(candidates)
        dtype = {"f": self.float, "b": np.bool_, "u": np.uint8}.get(kinds[0])
        dtype = dtype or self.choice([np.int32, np.int64])
        if suiting and self.chance(0.7):
            return self.Cast(self._recent(suiting), to=element_type(dtype))
        for _ in range(8):
            sizes = self.any_sizes(self.choice(ranks))
            shapes = [[size[run] for size in sizes] for run in range(RUNS)]
            if where(Value("", [np.zeros(shape, dtype) for shape in shapes])):
                self.pool.append(self.fresh(sizes, dtype))
                return self.pool[-1]
        raise UnspecifiedError("no value suits")

    def anything(self, ranks=range(1, 6), where=lambda x: True):
        return self.pick("fiub", ranks, where, wild=True)

    def like(self, sizes, dtype, fits=None):
        """A value of these sizes, or an earlier one that `fits`."""
        fits = fits or (lambda y: y.sizes == sizes)
        candidates = [y for y in self.pool if y.dtype == dtype and fits(y)]
        if candidates and self.chance(0.6):
            return self.choice(candidates)
        return self.given(sizes, lambda shape, _: self.data(shape, dtype))

    def partner(self, x, dtype=None):
        """A value that broadcasts with x."""
        dtype, kind = np.dtype(dtype or x.dtype), self.random.random()
        if kind < 0.15:
            return self.constant(np.array(self.choice([0, 1, 1, 2, 3, 0.5, -1, 6])).astype(dtype))
        sizes = x.sizes[self.between(0, x.rank) if self.chance(0.4) else 0 :]
        if kind < 0.4:
            shape = [size[0] if is_fixed(size) and self.chance(0.6) else 1 for size in sizes]
            return self.constant(self.data(shape, dtype))
        sizes = [self._stretching(size) for size in sizes]
        return self.like(sizes, dtype, lambda y: broadcasts(x.sizes, y.sizes))

    def _stretching(self, size):
        if size == fixed(1) and self.chance(0.3):
            return self.any_size()
        if self.chance(0.1):
            return tuple(self.choice([n, 1]) for n in size)
        return fixed(1) if self.chance(0.2) else size

    def size_of(self, x, axis):
        """A list of one size, as exporters compute it."""
        if is_fixed(x.sizes[axis]) and self.chance(0.6):
            return self.constant(np.array([x.sizes[axis][0]]))
        if self.opset >= 15 and self.chance(0.3):
            return self.Shape(x, start=axis % x.rank, end=axis % x.rank + 1)
        return self.Gather(self.Shape(x), [axis % x.rank])

    def listed(self, items):
        """A list of sizes, from numbers and lists of one."""
        if not any(isinstance(item, Value) for item in items):
            return np.array(items, np.int64)
        return self.Concat(*(x if isinstance(x, Value) else [x] for x in items), axis=0)

    # Nodes

    def _operand(self, x, first):
        if x is None or isinstance(x, Value):
            return x
        array = np.asarray(x)
        if array.dtype.kind == "f" and not hasattr(x, "dtype"):
            array = array.astype(getattr(first, "dtype", self.float) if array.size else np.int64)
        return self.constant(array)

    def node(self, operator, *inputs, outputs=1, domain="", **keywords):
        inputs = list(inputs)
        keywords = {name: value for name, value in keywords.items() if value is not None}
        if not domain and onnx.defs.has(operator):
            signature = _signature(operator, self.opset)
            demand(signature)
            for at, name in enumerate(signature[0]):
                if name in keywords:
                    inputs += [None] * (at + 1 - len(inputs))
                    inputs[at] = keywords.pop(name)
            keywords = {name: value for name, value in keywords.items() if name in signature[1]}
        demand(not any(isinstance(value, Value) for value in keywords.values()))
        attributes = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in keywords.items()}
        demand([] not in attributes.values())
        while inputs and inputs[-1] is None:
            inputs.pop()
        names = [x.name if x else "" for x in (self._operand(x, inputs[0]) for x in inputs)]
        results = [self._name("v") for _ in range(outputs)]
        node = helper.make_node(operator, names, results, domain=domain, **attributes)
        by_run = [self.interpreter.run(node, scope) for scope in self.scopes]
        values = [self._define(name, [run[i] for run in by_run]) for i, name in enumerate(results)]
        for y in (y for y in values if y.is_tensor):
            demand(y.rank <= 7 and max(each.size for each in y.arrays) <= self.most_elements)
            demand(y.is_tame or y.dtype != np.float16, "overflow in FP16 is an error")
        self.nodes.append(node)
        return values[0] if outputs == 1 else values

    def __getattr__(self, operator):
        if not operator[0].isupper():
            raise AttributeError(operator)
        return functools.partial(self.node, operator)

    def vendor(self, operator, *inputs, **keywords):
        return self.node(operator, *inputs, domain="com.microsoft", **keywords)

    def grow(self, steps):
        """Follows that many recipes, undoing each one that fails."""
        for _ in range(10 * steps):
            lists = self.nodes, self.inputs, self.constants, self.pool
            lengths = list(map(len, lists))
            try:
                made = self.choice(self.recipes)(self)
            except UnspecifiedError:
                for items, length in zip(lists, lengths, strict=True):
                    del items[length:]
                continue
            self.pool += made if isinstance(made, list) else [made]
            steps -= 1
            if not steps:
                break

    def parameter(self, arrays):
        return self._define(self._name("p"), [np.array(each, order="C") for each in arrays])

    @contextlib.contextmanager
    def region(self, *parameters):
        """Yields a subgraph that gets the nodes added meanwhile, for `finish` to complete."""
        outer = self.nodes, self.pool
        self.nodes, self.pool = [], list(self.pool)
        self.depth += 1
        try:
            yield helper.make_graph([], self._name("g"), [x.declaration() for x in parameters], [])
        finally:
            self.nodes, self.pool = outer
            self.depth -= 1

    def finish(self, graph, *results):
        graph.output.extend([self.Identity(y).declaration() for y in results])
        graph.node.extend(self.nodes)

    def model(self):
        """The model, and a feed for each run. Its outputs are the leaves and a few other values."""
        read = names_read(self.nodes)
        made = {name for node in self.nodes for name in node.output}
        results = {y.name: y for y in self.pool if y.name in made}.values()
        outputs = [y.declaration() for y in results if y.name not in read or self.chance(0.1)]
        inputs = [x for x in self.inputs if x.name in read]
        constants = [x for x in self.constants if x.name in read]
        graph = helper.make_graph(self.nodes, "random", inputs, outputs, constants)
        feeds = [{x.name: scope[x.name] for x in inputs} for scope in self.scopes]
        return make_model(graph, self.opset), feeds


def all_nodes(nodes):
    for node in nodes:
        yield node
        for each in node.attribute:
            yield from all_nodes(each.g.node)


def names_read(nodes):
    return {name for node in all_nodes(nodes) for name in node.input}
