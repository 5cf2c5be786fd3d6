"""Builds and runs the fuzzers, under ASan and UBSan, in build/fuzz. It needs Clang and LLVM.

    PYTHONPATH=python:tests python -m fuzz.fuzzing [READER...] [--seconds 600]

An input that shows a fault is saved there as READER-crash-..., and `build/fuzz/fuzz_READER FILE`
runs it again.
"""

import argparse
import json
import re
import subprocess

import sanitizers
from fuzz.seeds import seeds

BUILD = sanitizers.ROOT / "build" / "fuzz"
# The sources whose coverage each fuzzer reports.
READERS = {
    "onnx": ["src/formats/onnx/", "src/lower/", "src/graph/"],
    "caffe": ["caffe/prototxt.c", "caffe/weights.c", "src/formats/caffe/"],
    "uff": ["src/formats/uff/"],
    "plan": ["src/plan/", "engine/kept_network.c", "src/lower/tensorrt/"],
    "side_files": [
        "cli/npy.c",
        "cli/npz.c",
        "cli/inflate.c",
        "builder/timing_cache.c",
        "quantize/ranges.c",
    ],
    "cuda": ["src/schedule/", "src/cuda/emit/", "src/cuda/families/", "src/cuda/product/"],
}
# With this many edges, libFuzzer's default bookkeeping takes ten times as long as the runs.
SEARCH = ["-entropic=0", "-use_counters=0", "-mutate_depth=2", "-reload=0", "-print_funcs=0"]
LIMITS = ["-max_len=16384", "-timeout=120", "-rss_limit_mb=3000", "-malloc_limit_mb=100000000"]


def run(reader, corpus, *options, thorough=False):
    """Seeds the corpus folder if it is new, and fuzzes with libFuzzer's options."""
    if not corpus.exists():
        inputs = seeds(reader, thorough)
        corpus.mkdir()
        for number, seed in enumerate(inputs):
            (corpus / f"seed{number}").write_bytes(seed)
    program, artifacts = BUILD / f"fuzz_{reader}", f"-artifact_prefix={BUILD}/{reader}-"
    return sanitizers.run(program, corpus, artifacts, *SEARCH, *LIMITS, *options)


def findings(log):
    """The log without its lines of progress."""
    return re.sub(r"(?m)^#\d+\t.*\n", "", log)[-8000:]


def report_coverage(reader, corpus):
    """Runs the corpus in a build that counts lines, since half of UBSan's edges are its alarms."""
    folder = sanitizers.build("coverage", f"fuzz_{reader}")
    program, raw, merged = folder / f"fuzz_{reader}", folder / "counts.raw", folder / "counts"
    result = sanitizers.run("env", f"LLVM_PROFILE_FILE={raw}", program, corpus, "-runs=0", *LIMITS)
    assert result.returncode == 0, findings(result.stderr)
    subprocess.run(["llvm-profdata", "merge", raw, "-o", merged], check=True)
    export = ["llvm-cov", "export", "-summary-only", program, f"-instr-profile={merged}"]
    files = json.loads(subprocess.check_output(export))["data"][0]["files"]
    for source in READERS[reader]:
        lines = [file["summary"]["lines"] for file in files if source in file["filename"]]
        reached, total = (sum(x[key] for x in lines) for key in ("covered", "count"))
        print(f"  {source}: {reached} of {total} lines ({reached / total:.0%})")


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("readers", nargs="*", default=list(READERS))
    parser.add_argument("--seconds", type=int, default=600)
    arguments = parser.parse_args()
    sanitizers.build("fuzz", "fuzzers")
    for reader in arguments.readers:
        corpus = BUILD / f"{reader}-corpus"
        result = run(reader, corpus, f"-max_total_time={arguments.seconds}", thorough=True)
        if result.returncode:
            raise SystemExit(findings(result.stderr))
        print(reader, *re.findall(r"Done \d+ runs.*", result.stderr))
        report_coverage(reader, corpus)


if __name__ == "__main__":
    main()
