"""Reads and rewrites plans by docs/plan-format.md alone, so that tests hold Kiln to that page."""

import io
import struct
from dataclasses import dataclass

HEADER, ENTRY = struct.Struct("<8sQIIQ"), struct.Struct("<4sIQQQ")


def hash_of(data):
    def absorb(state, word):
        mixed = (state ^ word) * 0x9E3779B97F4A7C15 % 2**64
        return mixed ^ mixed >> 29

    lanes = [1, 2, 3, 4]
    for i, (word,) in enumerate(struct.iter_unpack("<Q", data + bytes(32 - len(data) % 32))):
        lanes[i % 4] = absorb(lanes[i % 4], word)
    result = absorb(0, len(data))
    for lane in lanes:
        result = absorb(absorb(result, lane), 0)
    return result


@dataclass
class Section:
    kind: bytes
    version: int
    data: bytes

    def checksum(self):
        hashes = [hash_of(self.data[at : at + 2**20]) for at in range(0, len(self.data), 2**20)]
        return hash_of(struct.pack(f"<{len(hashes)}Q", *hashes))


def split(plan):
    table = plan[HEADER.size :][: HEADER.unpack_from(plan)[3] * ENTRY.size]
    return [
        Section(kind, version, plan[offset : offset + size])
        for kind, version, offset, size, _ in ENTRY.iter_unpack(table)
    ]


def join(sections, version=1):
    padding = bytes(-(HEADER.size + len(sections) * ENTRY.size) % 64)
    table, end = b"", HEADER.size + len(sections) * ENTRY.size + len(padding)
    for x in sections:
        table += ENTRY.pack(x.kind, x.version, end, len(x.data), x.checksum())
        end += len(x.data)
    head = struct.pack("<IIQ", version, len(sections), end) + table + padding
    return (
        b"KILNPLAN" + struct.pack("<Q", hash_of(head)) + head + b"".join(x.data for x in sections)
    )


def from_another_release(plan):
    """With targets in a format that this release cannot read, and a section that it never saw."""
    sections = [Section(x.kind, 99, b"\xff" * 64) if x.kind == b"TRGT" else x for x in split(plan)]
    return join([*sections, Section(b"NEWS", 1, b"\xff" * 64)])


class Stream:
    """A method for each term of the encoding. `read("string size")` reads those in turn."""

    def __init__(self, section):
        self.file = io.BytesIO(section.data)
        self.strings, self.sizes, self.layers = [], [], []
        self.read("number")
        self.each("bytes int int int number")

    def read(self, terms):
        return [getattr(self, term)() for term in terms.split()]

    def each(self, terms):
        return [self.read(terms) for _ in range(self.number())]

    def one_of(self, *alternatives):
        kind = self.number()
        return kind, self.read(alternatives[kind])

    def number(self):
        (byte,) = self.file.read(1)
        return byte if byte < 128 else byte - 128 + (self.number() << 7)

    def int(self):
        zigzag = self.number()
        return zigzag >> 1 ^ -(zigzag & 1)

    def real(self):
        return struct.unpack("<d", self.file.read(8))[0]

    def bytes(self):
        return self.file.read(self.number())

    def reference(self, catalog, define):
        number = self.number()
        if number != 1:
            return catalog[number - 2] if number else None
        catalog.append(define())
        return catalog[-1]

    def string(self):
        return self.reference(self.strings, lambda: self.bytes().decode())

    def size(self):
        def define():
            form = self.string()
            if form == "sum":
                return form, self.int(), self.each("int size")
            return form, *self.read("number" if form == "symbol" else "size size")

        return self.reference(self.sizes, define)

    def layer(self):
        return self.reference(self.layers, lambda: self.read("string string"))

    def origin(self):
        return self.each("layer")

    def blob(self):
        return self.read("number number number")

    def assert_ended(self):
        rest = self.file.read()
        assert len(rest) < 64
        assert not any(rest)


class Graph(Stream):
    def __init__(self, section):
        super().__init__(section)
        self.nodes = []
        self.precision = self.string()
        self.metadata = dict(self.each("string string"))
        self.each("layer")
        ranks, result_count = self.region()
        self.inputs = [self.input(rank) for rank in ranks]
        self.outputs = self.read("string " * result_count)
        self.assert_ended()

    def region(self):
        ranks = [rank for rank, _ in self.each("tensor string")]
        self.each("node")
        return ranks, len(self.each("use"))

    def tensor(self):
        self.string()
        return len(self.each("size"))

    def use(self):
        return self.number() or self.read("tensor blob string")

    def item(self):
        return self.one_of("int", "real", "size", "string")[1][0]

    def node(self):
        primitive, _ = self.read("string origin")
        self.each("use")
        attributes = {name: [x for (x,) in self.each("item")] for name in iter(self.string, None)}
        self.nodes.append((primitive, attributes))
        count = self.number()
        if regions := {"if": 2, "loop": 1}.get(primitive):
            self.read("region " * regions + "tensor " * count)
        self.read("string " * count)

    def input(self, rank):
        name = self.string()
        self.each("int int int " * rank)
        self.one_of("", "blob")
        return name


class Target(Stream):
    def __init__(self, section, graph):
        super().__init__(section)
        self.choices, self.weight_bytes = [], 0
        self.shared_layers, self.version = graph.layers, section.version
        self.kinds = {"buffer": set(), "argument": set(), "step": set()}
        self.name, _ = self.read("string number")
        self.each("group")
        if self.name != "cpu":
            faults = ["number number origin"] * (section.version >= 2)
            for part in ("buffer", "bytes", *faults, "launch", "check", "step"):
                self.each(part)
        self.assert_ended()

    def layer(self):
        return self.reference([*self.shared_layers], lambda: self.read("string string"))

    def group(self):
        self.read("origin string string")
        if self.version == 1:
            self.choices.append(self.string())
        else:
            self.choices.append(self.each("string number number"))
        self.read("string size size real")
        self.each("number")

    def buffer(self):
        kind, size = self.read("number size")
        self.weight_bytes += size[1] if kind == 2 else 0
        self.kinds["buffer"].add(kind)
        self.read(["number", "number", "packs", "number number", ""][kind])

    def packs(self):
        for _ in range(self.number()):
            self.read("blob string string number int int")
            self.each("number int int")
            if self.version >= 3:
                self.one_of("", "int", "int")

    def launch(self):
        self.read("size number number")
        self.each("number")
        self.each("argument")
        self.read(
            "string" if self.string() else "number size size size number number number number"
        )

    def argument(self):
        kind, _ = self.one_of("address", "size", "size", "address map", "address size", "number")
        self.kinds["argument"].add(kind)

    def address(self):
        self.read("number size")

    def map(self):
        _, im2col, _, _, rank = self.read("string number number number number")
        self.read("size number number " + "size size number number " * (rank - 1))
        self.read("size size " * (rank - 2) * im2col)

    def check(self):
        self.read("origin size number size string")

    def step(self):
        kind, _ = self.one_of(
            "number number",
            "number number string address origin",
            "number size origin",
            "number size origin",
            "check",
            "number size address origin",
        )
        self.kinds["step"].add(kind)


def parse(plan):
    sections = split(plan)
    graph = Graph(sections[0])
    targets = [Target(section, graph) for section in sections[3:]]
    return graph, {target.name: target for target in targets}
