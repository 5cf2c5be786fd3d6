"""Builds and runs the fuzzers, under ASan and UBSan, in build/fuzz. It needs Clang.

    PYTHONPATH=python:tests python -m fuzz.fuzzing [READER...] [--seconds 600]

An input that shows a fault is saved there as READER-crash-..., and `build/fuzz/fuzz_READER FILE`
runs it again.
"""

import argparse
import re

import sanitizers
from fuzz.seeds import seeds

BUILD = sanitizers.ROOT / "build" / "fuzz"
# The sources whose coverage each fuzzer reports.
READERS = {
    "onnx": ["src/formats/onnx/", "src/lower/", "src/graph/"],
    "caffe": ["caffe/prototxt.c", "caffe/weights.c", "src/formats/caffe/"],
    "uff": ["src/formats/uff/"],
    "plan": ["src/plan/"],
    "side_files": ["cli/npy.c", "builder/timing_cache.c", "quantize/ranges.c"],
}
# With this many edges, libFuzzer's default bookkeeping takes ten times as long as the runs.
SEARCH = ["-entropic=0", "-use_counters=0", "-mutate_depth=2", "-reload=0", "-print_funcs=0"]
LIMITS = ["-max_len=16384", "-timeout=120", "-rss_limit_mb=3000", "-malloc_limit_mb=100000000"]


def run(reader, corpus, *options, with_onnx_suite=False):
    """Seeds the corpus folder if it is new, and fuzzes with libFuzzer's options."""
    if not corpus.exists():
        inputs = seeds(reader, with_onnx_suite)
        corpus.mkdir()
        for number, seed in enumerate(inputs):
            (corpus / f"seed{number}").write_bytes(seed)
    program, artifacts = BUILD / f"fuzz_{reader}", f"-artifact_prefix={BUILD}/{reader}-"
    return sanitizers.run(program, corpus, artifacts, *SEARCH, *LIMITS, *options)


def findings(log):
    """The log without its lines of progress and coverage."""
    return re.sub(r"(?m)^(#\d+\t|(UN)?COVERED_| +UNCOVERED_).*\n", "", log)[-8000:]


def coverage(log, source):
    functions = re.findall(r"COVERED_FUNC: hits: \d+ edges: (\d+)/(\d+) \S+ (\S+)", log)
    edges = [(int(hit), int(total)) for hit, total, path in functions if source in path]
    return f"{source}: {sum(x for x, _ in edges)} of {sum(x for _, x in edges)} edges"


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("readers", nargs="*", default=list(READERS))
    parser.add_argument("--seconds", type=int, default=600)
    arguments = parser.parse_args()
    sanitizers.build("fuzz", "fuzzers")
    for reader in arguments.readers:
        options = [f"-max_total_time={arguments.seconds}", "-print_coverage=1"]
        result = run(reader, BUILD / f"{reader}-corpus", *options, with_onnx_suite=True)
        if result.returncode:
            raise SystemExit(findings(result.stderr))
        print(reader, *re.findall(r"Done \d+ runs.*", result.stderr))
        for source in READERS[reader]:
            print(" ", coverage(result.stderr, source))


if __name__ == "__main__":
    main()
