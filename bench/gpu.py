"""Times Kiln on a GPU beside PyTorch, prints the table, and draws the README's chart.

    python bench/gpu.py --chart docs/images/speed.svg
    python bench/gpu.py --set max_features=sm_80
    python bench/gpu.py --set precision=int8 resnet50:32
    python bench/gpu.py --set sparsity=enable bert-base:32 bert-base-pruned:32
    python bench/gpu.py --peers eager,compile convnext-tiny:1

Without --peers, PyTorch's times are those recorded on an H100, in peers_h100.json.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
PEERS = ("eager", "compile", "autotune")
CASE_SECONDS = 300

Row = dict[str, Any]


def run_script(script: str, *arguments: object, **options: Any) -> list[Row]:
    command = [sys.executable, str(HERE / script), *map(str, arguments)]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options)
    return [json.loads(line) for line in output.stdout.splitlines() if line.startswith("{")]


def model_of(folder: Path, case: str) -> Path:
    return folder / f"{case.replace(':', '-b')}.onnx"


def time_peers(peers: list[str], cases: list[str]) -> dict[str, Row]:
    times: dict[str, Row] = {case: {} for case in cases}
    for peer in peers:
        for row in run_script("peers.py", peer, *cases):
            if "failed" in row:
                print(f"{peer} fails on {row['case']}: {row['failed']}", file=sys.stderr)
                continue
            times[row["case"]][peer] = row["ms"]
            if peer == "eager":
                times[row["case"]]["error"] = row["error"]
    return times


def time_kiln(model: Path, settings: list[str], cache: Path | None) -> Row:
    with tempfile.TemporaryDirectory() as empty:
        folder = cache / model.stem if cache else empty
        environment = os.environ | {"KILN_CACHE_DIR": str(folder), "CUDA_CACHE_DISABLE": "1"}
        return run_script("gpu_case.py", model, *settings, env=environment, timeout=CASE_SECONDS)[0]


def best_peer(row: Row) -> float | None:
    return min((row["peers"][peer] for peer in PEERS if peer in row["peers"]), default=None)


def speed_up(row: Row) -> float | None:
    best = best_peer(row)
    return best and best / row["ms"]


COLUMNS: dict[str, tuple[Callable[[Row], object], str]] = {
    "Case": (lambda row: row["case"], ""),
    "Kiln": (lambda row: row["ms"], ".3f"),
    "Eager": (lambda row: row["peers"].get("eager"), ".3f"),
    "Best peer": (best_peer, ".3f"),
    "Speed-up": (speed_up, ".2f"),
    "Error": (lambda row: row["error"], ".4f"),
    "Eager's": (lambda row: row["peers"].get("error"), ".4f"),
    "Simulated": (lambda row: row.get("simulated_error"), ".4f"),
    "Cold, s": (lambda row: row["cold_s"], ".1f"),
    "Warm, s": (lambda row: row.get("warm_s"), ".1f"),
    "Device MB": (lambda row: row["device_mb"], ".0f"),
}


def print_table(rows: list[Row]) -> None:
    columns = {
        title: ["" if value(row) is None else format(value(row), form) for row in rows]
        for title, (value, form) in COLUMNS.items()
    }
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    for line in [columns, ["---"] * len(columns), *zip(*columns.values(), strict=True)]:
        print(f"| {' | '.join(line)} |")
    if gains := [gain for gain in map(speed_up, rows) if gain]:
        print(f"\nGeometric mean speed-up: {statistics.geometric_mean(gains):.2f}")


def draw_chart(rows: list[Row], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kiln"})
    figure, axes = pyplot.subplots(figsize=(7.5, 0.9 + 0.3 * len(rows)), layout="constrained")
    names = [row["case"].replace(":", ", batch ") for row in rows]
    gains = [speed_up(row) or 0 for row in rows]
    bars = axes.barh(names, gains, color="#d9662b")
    labels = [f"{gain:.2f}x  ({row['ms']:.2f} ms)" for gain, row in zip(gains, rows, strict=True)]
    axes.bar_label(bars, labels, padding=4)
    axes.axvline(1, color="#333333", linewidth=1)
    axes.set(xlabel="Speed-up over the faster of eager PyTorch and torch.compile")
    axes.margins(x=0.33, y=0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def parse_arguments(recorded: dict[str, Row]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("cases", nargs="*", default=list(recorded), metavar="NETWORK:BATCH")
    add("--set", action="append", default=["precision=fp16"], metavar="OPTION=VALUE")
    add("--peers", type=lambda text: text.split(","), help=f"measures any of {','.join(PEERS)}")
    add("--folder", type=Path, default=Path("build/zoo"), help="where exported models are kept")
    add("--cache", type=Path, help="where each case keeps its cache, instead of starting cold")
    add("--chart", type=Path, help="an image to draw")
    add("--json", type=Path, help="a file for every figure, with the time of each kernel")
    return parser.parse_args()


def main() -> int:
    peers = json.loads((HERE / "peers_h100.json").read_text())
    arguments = parse_arguments(peers)
    cases, folder = arguments.cases, arguments.folder
    if missing := [c for c in cases if not model_of(folder, c).with_suffix(".npz").exists()]:
        run_script("gpu_cases.py", folder, *missing)
    if arguments.peers:
        peers = time_peers(arguments.peers, cases)

    rows, faults = [], []
    for case in cases:
        try:
            row = time_kiln(model_of(folder, case), arguments.set, arguments.cache)
        except subprocess.SubprocessError as failure:
            faults.append(f"{case}: {failure}")
            continue
        rows.append(row | {"case": case, "peers": peers.get(case, {})})
        faults += [
            f"{case}: another {kind} the second time"
            for kind in ("plan", "output")
            if row.get(f"same_{kind}") is False
        ]
        if arguments.json:
            arguments.json.write_text(json.dumps(rows))
    print_table(rows)
    if arguments.chart:
        draw_chart(rows, arguments.chart)
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
