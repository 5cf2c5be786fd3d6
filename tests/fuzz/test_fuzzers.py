"""A short run of each fuzzer, with a fixed seed."""

import sanitizers
from fuzz import fuzzing

RUNS = {"onnx": 1500, "caffe": 2000, "uff": 1500, "plan": 2000, "side_files": 5000, "cuda": 500}


@sanitizers.needs_clang
def test_no_fuzzer_finds_a_fault(tmp_path):
    """One test, so that parallel workers do not share the build."""
    sanitizers.build("fuzz", "fuzzers")
    for reader, runs in RUNS.items():
        result = fuzzing.run(reader, tmp_path / reader, "-seed=1", f"-runs={runs}")
        assert result.returncode == 0, fuzzing.findings(result.stderr)
        assert f"Done {runs} runs" in result.stderr
