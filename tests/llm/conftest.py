"""These tests need the llm extra, which `make test-llm` installs."""

import importlib.util
from pathlib import Path

import pytest

_NEEDS = {
    "test_*.py": ["safetensors"],
    "test_gguf.py": ["gguf"],
    "test_s*.py": ["llguidance", "openai"],
}
collect_ignore_glob = [
    files for files, modules in _NEEDS.items() if not all(map(importlib.util.find_spec, modules))
]
# On a GPU each model takes long to compile, so the other cases are slow there.
_QUICK_ON_A_GPU = ("gemma2", "bf16", "tokens': 21", "'top_k': 70", "own_quantisation[cuda-int4")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.path.parent != Path(__file__).parent:
            continue
        if not item.get_closest_marker("gpu"):
            item.add_marker("llm")
            if "llm" not in config.option.markexpr:
                item.add_marker(pytest.mark.skip(reason="run with make test-llm"))
        elif not any(part in item.name for part in _QUICK_ON_A_GPU):
            item.add_marker("slow")
