"""kiln bench --profile, --trace and --nvtx, and kiln inspect --html."""

import html.parser
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import tensorkiln as kiln
from graphs import Graph, random

ZOO = Path(__file__).parents[2] / "bench/zoo.py"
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


class Page(html.parser.HTMLParser):
    """The document as the browser left it."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.rows, self.in_cell = [], [], False
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.in_cell = tag == "td"
        if tag == "tr":
            self.rows.append([])

    def handle_endtag(self, tag):
        self.in_cell = False

    def handle_data(self, data):
        if self.in_cell:
            self.rows[-1].append(data)


def test_transformed_weights_are_counted():
    g, filters = Graph(), random(64, 64, 3, 3)
    model = g.model(y=g.Conv(g.input("x", [1, 64, 56, 56]), filters))
    described = kiln.build(model, device="cpu", optimization_level=0).describe()
    assert described["kernels"][0]["tactic"].startswith("winograd")
    assert described["weight_bytes"] > filters.nbytes


def render(path, tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("needs Chromium")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    shown = subprocess.run(
        [browser, *flags, "--dump-dom", path.as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    )
    return Page(shown.stdout)


def test_the_page_shows_names_as_text_and_sorts(command, model, tmp_path):
    path = tmp_path / "page.html"
    kernels = json.loads(
        command("inspect", model, "--device", "cpu", "--html", path, "--json").stdout
    )["kernels"]
    with path.open("a") as file:
        file.write('<script>const h = document.querySelector("th"); h.click(); h.click()</script>')
    page = render(path, tmp_path)
    assert [row[1] for row in page.rows[1:]] == [kernel["name"] for kernel in kernels]
    assert any(AWKWARD in row[1] for row in page.rows[1:])
    assert page.tags.count("script") == 3
    assert page.tags.count("g") == len(kernels)
    assert page.tags.count("path") == sum(len(kernel["reads_from"]) for kernel in kernels) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "needs"), [("resnet50", "torchvision"), ("bert-base", "transformers")]
)
def test_the_page_of_a_real_network(command, name, needs, tmp_path):
    pytest.importorskip(needs)
    subprocess.run([sys.executable, ZOO, tmp_path, f"{name}:1"], check=True)
    source, path = tmp_path / f"{name}-b1.onnx", tmp_path / "page.html"
    flags = ["--device", "cpu", "--optimization-level", 0, "--html", path, "--json"]
    engine = json.loads(command("inspect", source, *flags).stdout)
    page = render(path, tmp_path)
    assert len(page.rows) - 1 == page.tags.count("g") == len(engine["kernels"])
    shown = {layer for row in page.rows[1:] for layer in row[1].split(" + ")}
    folded = {layer["name"] for layer in engine["folded_layers"]}
    assert shown | folded >= {node.name for node in onnx.load(source).graph.node}
