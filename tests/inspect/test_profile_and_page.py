"""kiln bench --profile, --trace and --nvtx, and kiln inspect --html."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import onnx
import pytest

import tensorkiln as kiln
from graphs import Graph, random

ZOO = Path(__file__).parents[2] / "bench/zoo.py"
USER = Path(__file__).with_name("user.js")
QUICKLY = ["--device", "cpu", "--optimization-level", 0]
AWKWARD = '</script><script>document.body.remove()</script><!-- "&'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    g = Graph()
    x = g.Relu(g.Conv(g.input("x", [1, 16, 12, 12]), random(16, 16, 3, 3), name="<script>"))
    y = g.Add(g.Conv(x, random(16, 16, 1, 1), name=AWKWARD), x)
    path = tmp_path_factory.mktemp("page") / "a&b.onnx"
    onnx.save(g.model(y=g.Softmax(g.Flatten(g.Dropout(y)))), path)
    return path


def test_every_layer_is_in_a_row_or_listed_as_folded(command, model, device):
    flags = [model, "--device", device, "--json"]
    rows = json.loads(command("bench", *flags, "--profile", "--seconds", 0).stdout)["profile"]
    folded = json.loads(command("inspect", *flags).stdout)["folded_layers"]
    named = {name for row in rows for name in row["name"].split(" + ")} | {
        f["name"] for f in folded
    }
    assert named >= {node.name for node in onnx.load(model).graph.node}
    # A GPU also has a kernel that lays out the layer's input.
    assert (
        sum(row["flops"] for row in rows if row["name"].startswith("<script>"))
        == (2 * 16 * 9 + 1) * 16 * 10 * 10
    )
    assert all(row["microseconds"] > 0 and row["calls"] == 1 for row in rows)


def test_the_trace_has_an_event_for_each_row(command, model, tmp_path):
    table = command(
        "bench", model, "--profile", "--trace", tmp_path / "trace.json", "--seconds", 0
    ).stdout
    events = [
        e
        for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        if e["ph"] == "X"
    ]
    assert f"in {len(events)} kernels" in table
    assert all(event["name"] in table for event in events)


def test_nvtx_ranges_bear_the_layers_names(command, model, tmp_path):
    source = """#include <stdio.h>
    int nvtxRangePushA(const char *name) { return fprintf(stderr, "push %s\\n", name); }
    int nvtxRangePop(void) { return fprintf(stderr, "pop\\n"); }"""
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libnvtx3interop.so.1"]
    subprocess.run(compiler, input=source, text=True, check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    log = command(
        "bench", model, "--device", "cpu", "--nvtx", "--seconds", 0, env=environment
    ).stderr
    assert "push <script>" in log
    assert log.count("push ") == log.count("pop\n")


def test_transformed_weights_are_counted():
    g, filters = Graph(), random(64, 64, 3, 3)
    model = g.model(y=g.Conv(g.input("x", [1, 64, 56, 56]), filters))
    described = kiln.build(model, device="cpu", optimization_level=0).describe()
    assert described["kernels"][0]["tactic"].startswith("winograd")
    assert described["weight_bytes"] > filters.nbytes


def browse(path, script):
    """Opens the page with no network, and returns what `script` does, in the words of user.js."""
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("needs Chromium")
    used = path.with_name("used.html")
    watched = path.read_text().replace("<style>", f"<script>{USER.read_text()}</script><style>", 1)
    used.write_text(f"{watched}<script>report(() => {{ {script} }})</script>")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={path.parent / 'profile'}"]
    shown = subprocess.run(
        [browser, *flags, "--window-size=1500,1000", "--dump-dom", used.as_uri()],
        capture_output=True,
        text=True,
        timeout=300,
        check=True,
    )
    report = json.loads(unquote(re.search(r"RESULT (%\S+) END", shown.stdout)[1]))
    assert report["errors"] == report["fetched"] == []
    return report["result"]


def test_the_page_links_layers_to_kernels_and_shows_names_as_text(command, model, tmp_path):
    path = tmp_path / "page.html"
    kernels = json.loads(
        command("inspect", model, "--device", "cpu", "--html", path, "--json").stdout
    )["kernels"]
    script = """const [left, right] = graphs(), start = seen(right);
    press("#"); press("#");
    const rows = rowsOf(0);
    click(left, "Conv");
    const layer = details(), marked = seen(right).marked;
    press("#", all("#details")[0]);
    const kernel = details(), fused = seen(left).marked;
    find("body.REMOVE");
    return {start, rows, layer, marked, kernel, fused, hit: details(), filtered: rowsOf(0),
            scripts: all("script").length};"""
    page = browse(path, script)
    assert [row[1] for row in page["rows"]] == [kernel["name"] for kernel in kernels]
    assert page["start"]["edges"] == sum(len(kernel["reads_from"]) for kernel in kernels) > 0
    assert page["layer"]["title"] == "<script>"
    assert page["layer"]["facts"] == {
        "x": "float32 1x16x12x12",
        "constant0": "float32 16x16x3x3",
        "<script>_output0": "float32 1x16x10x10",
    }
    holders = [k for k in kernels if "<script>" in [layer["name"] for layer in k["layers"]]]
    assert page["marked"] == len(page["layer"]["links"]) == len(holders) > 0
    assert page["kernel"]["links"] == [f"{x['name']} ({x['type']})" for x in holders[0]["layers"]]
    assert page["fused"] == len(holders[0]["layers"])
    assert page["hit"]["title"] == AWKWARD
    assert 0 < len(page["filtered"]) < len(kernels)
    assert page["scripts"] == 4


def test_two_plans_side_by_side(command, tmp_path):
    g = Graph()
    x = g.Conv(g.input("x", [1, 16, 12, 12]), random(16, 16, 3, 3), strides=[2, 1], name="first")
    x = g.Clip(g.LeakyRelu(x, alpha=0.25), float("-inf"), 6.0, name="__proto__")
    source, path = tmp_path / "m.onnx", tmp_path / "page.html"
    onnx.save(g.model(y=g.Softmax(g.Conv(x, random(16, 16, 1, 1), name="second"))), source)
    plans = [tmp_path / f"{precision}.plan" for precision in ("fp32", "fp16")]
    for plan in plans:
        command("build", source, *QUICKLY, "--precision", plan.stem, "--output", plan)
    command("inspect", *plans, "--device", "cpu", "--model", source, "--html", path)
    script = """const rows = [0, 1, 2].map(rowsOf);
    find("__proto__");
    const clip = details();
    find("first");
    return {rows, clip, conv: details(), marked: graphs().map((graph) => seen(graph).marked)};"""
    page = browse(path, script)
    pairs, *tables = page["rows"]
    for column, table in enumerate(tables, 1):
        compared = [number for row in pairs for number in re.findall(r"#(\d+) ", row[column])]
        assert sorted(compared) == sorted(row[0] for row in table)
    (first,) = (row for row in pairs if "first" in row[0])
    assert "second" not in first[0]
    assert "float32" in first[1]
    assert first[2]
    assert page["conv"]["facts"]["strides"] == "2, 1"
    assert page["clip"]["facts"]["constant1"] == "float32 scalar = -inf"
    assert len(page["marked"]) == 3
    assert all(page["marked"])

    command("inspect", plans[0], "--device", "cpu", "--html", path)
    layer, count = browse(path, 'find("second"); return [details(), graphs().length];')
    assert (layer["title"], count) == ("second", 1)
    assert layer["links"]

    assert "only --html" in command("inspect", *plans, status=2).stderr
    for spared in (plans[1], source):
        line = ["inspect", *plans, "--device", "cpu", "--model", source, "--html", spared]
        assert "overwrite" in command(*line, status=2).stderr


def test_only_what_is_in_view_of_5000_nodes_is_drawn(command, tmp_path):
    g = Graph()
    x, weights = g.input("x", [2, 8]), g.constant(random(8, 8) / 8)
    for block in range(1250):
        x = g.Softmax(g.Add(g.Relu(g.MatMul(x, weights)), x), axis=1, name=f"block{block}")
    source, path = tmp_path / "deep.onnx", tmp_path / "page.html"
    onnx.save(g.model(y=x), source)
    command("inspect", source, *QUICKLY, "--html", path)
    script = """const [left] = graphs(), start = graphs().map(seen), rows = rowsOf(0).length;
    press("Show more");
    const more = rowsOf(0).length;
    find("block1200");
    const hit = details(), far = graphs().map(seen), before = placeOf(left, "Softmax").x;
    drag(left, 30, 0);
    const moved = placeOf(left, "Softmax").x - before;
    left.dispatchEvent(new WheelEvent("wheel", {deltaY: 50, ctrlKey: true}));
    const wider = seen(left);
    press("Fit");
    return {start, rows, more, hit, far, moved, wider, whole: seen(left)};"""
    page = browse(path, script)
    for view in page["start"] + page["far"]:
        assert 0 < view["boxes"] < 60
        assert 0 < view["edges"] < 60
    assert (page["rows"], page["more"]) == (200, 400)
    assert page["hit"]["title"] == "block1200"
    assert page["hit"]["facts"]["axis"] == "1"
    assert page["hit"]["facts"]["block1200_output0"] == "float32 2x8"
    assert all(view["marked"] for view in page["far"])
    assert page["moved"] == pytest.approx(30, abs=0.1)
    assert page["far"][0]["boxes"] < page["wider"]["boxes"] < 60
    assert page["whole"]["boxes"] > 5000
    assert page["whole"]["texts"] == []


def check_real_network(command, source, path):
    engine = json.loads(command("inspect", source, *QUICKLY, "--html", path, "--json").stdout)
    nodes = [node for node in onnx.load(source).graph.node if node.op_type != "Constant"]
    last = [node for node in nodes if node.op_type in ("Conv", "MatMul")][-1]
    script = f"""while (!all(".rows button")[0].hidden) press("Show more");
    const rows = rowsOf(0);
    press("Fit");
    const whole = seen(graphs()[0]);
    find({json.dumps(last.name)});
    return {{rows, whole, hit: details(), marked: graphs().map((graph) => seen(graph).marked)}};"""
    page = browse(path, script)
    assert len(page["rows"]) == len(engine["kernels"])
    assert page["whole"]["boxes"] == len(nodes) + len(engine["inputs"]) + len(engine["outputs"])
    assert page["hit"]["title"] == last.name
    assert page["hit"]["facts"][last.output[0]].startswith("float32 ")
    assert set(page["hit"]["facts"]) >= {attribute.name for attribute in last.attribute}
    assert all(page["marked"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "needs"),
    [("yolo11n", "ultralytics"), ("resnet50", "torchvision"), ("bert-base", "transformers")],
)
def test_the_page_of_a_real_network(command, name, needs, tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    pytest.importorskip(needs)
    subprocess.run([sys.executable, ZOO, tmp_path, f"{name}:1"], check=True)
    check_real_network(command, tmp_path / f"{name}-b1.onnx", tmp_path / "page.html")
