"""Plans with right checksums that misstate the range of a size that is set during a run."""

import onnx

import tensorkiln as kiln
from plans import plan_file

MODEL = """
<ir_version: 10, opset_import: ["": 18]>
main (float[4] x, bool c) => (float[?] y)
    <int64 nine = {9}, int64[1] flat = {-1}, int64[1] some = {30}, int64[1] more = {50}> {
    %s
    y = Concat<axis = 0>(late, x)
}
"""
SOURCES = {
    "branches": """late = If(c) <then_branch = t () => (float[?] p) { p = Tile(x, some) },
        else_branch = e () => (float[?] q) { q = Tile(x, more) }>""",
    "carried": """late = Loop(nine, c, x) <body = turn (int64 i, bool go, float[?] v)
        => (bool on, float[?] next) { on = Identity(go) next = Concat<axis = 0>(v, v) }>""",
    "stacked": """last, turns = Loop(nine, c, x) <body = turn (int64 i, bool go, float[4] v)
        => (bool on, float[4] next, float[4] kept) {
        on = Identity(go) next = Neg(v) kept = Exp(v) }> late = Reshape(turns, flat)""",
    "counted": "late = Unique(x)",
}
RANGES = [(-6, 0), (0, 0), (0, 1), (1, 1), (0, 2), (40, 50)]


def true_plan(source):
    model = onnx.parser.parse_model(MODEL % SOURCES[source])
    return kiln.build(model, device="cpu", optimization_level=0).to_bytes()


def false_plans(plan):
    graph, *others = plan_file.split(plan)
    stream = plan_file.Stream(graph)
    stream.file.seek(0)
    for _ in range(stream.read("number number")[1]):
        stream.bytes()
        start, _, end = stream.file.tell(), stream.read("int int int"), stream.file.tell()
        for low, high in RANGES if stream.number() else []:
            zigzags = bytes(n << 1 ^ n >> 63 for n in (low, high, high))
            data = graph.data[:start] + zigzags + graph.data[end:]
            changed = plan_file.Section(graph.kind, graph.version, data + bytes(-len(data) % 64))
            yield plan_file.join([changed, *others])
