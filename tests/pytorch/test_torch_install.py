"""How PyTorch finds Kiln, and what happens without it. Only the first test needs PyTorch."""

import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)


def test_the_manuals_programs_run(tmp_path, monkeypatch):
    """With the entry point as the wheel declares it."""
    torch = pytest.importorskip("torch")
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="tensorkiln"):
        project = (ROOT / "pyproject.toml").read_text()
        line = re.search(r"entry-points\.torch_dynamo_backends\]\n(.*)", project)[1]
        record = tmp_path / "tensorkiln-0.dist-info"
        record.mkdir()
        (record / "METADATA").write_text("Name: tensorkiln\nVersion: 0\n")
        (record / "entry_points.txt").write_text(
            f"[torch_dynamo_backends]\n{line}".replace('"', "")
        )
    monkeypatch.chdir(tmp_path)
    programs = re.findall(r"```python\n(.*?)```", (ROOT / "docs/pytorch.md").read_text(), re.S)
    start = "import torch; module = torch.nn.Linear(3, 2).eval(); x = torch.randn(8, 3)\n"
    check = (
        "\ntorch.testing.assert_close(torch.as_tensor(y), module(x), rtol=0, atol=1e-2); del y\n"
    )
    result = python(start + check.join([*programs, ""]))
    assert result.returncode == 0, (torch.__version__, result.stderr)
    assert "FallbackWarning" not in result.stderr


def test_the_core_does_not_import_pytorch():
    assert python("import sys, tensorkiln; print('torch' in sys.modules)").stdout == "False\n"


@pytest.mark.parametrize("host", ["None", "types.SimpleNamespace(__version__='2.4.1+cu121')"])
def test_a_missing_or_old_pytorch_gives_the_install_line(host):
    result = python(f"import sys, types; sys.modules['torch'] = {host}; import tensorkiln.torch")
    assert result.stderr.endswith("run: pip install 'tensorkiln[torch]'\n")
