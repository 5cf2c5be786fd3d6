"""Running and compiling programs for Windows."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILT = ROOT / "build/windows"
TRIPLE = "x86_64-w64-mingw32"


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


def _spelt(value):
    return windows_path(value) if isinstance(value, Path) else str(value)


def host(*words, **options):
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def environment(path=(), env=None):
    """This process's, without what points at Linux's Python. `path` goes first on the PATH."""
    assert os.environ.get("KILN_IN_WINE"), "run these tests through tests/windows/with-wine"
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST", "PYTHONPATH"))}
    own = {"KILN_CACHE_DIR": Path(kept["KILN_CACHE_DIR"]), "WINEPATH": ";".join(map(_spelt, path))}
    return kept | {name: _spelt(value) for name, value in (own | (env or {})).items()}


def run(program, *arguments, status=0, path=(), env=None, cwd=None):
    """Paths are given as Windows spells them."""
    result = subprocess.run(
        ["wine", program, *map(_spelt, arguments)],
        input="",
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env=environment(path, env),
        cwd=cwd,
        timeout=3000,
    )
    assert status in (None, result.returncode), result.stdout + result.stderr
    return result


def compile_dll(source, path, *flags):
    """One that needs no C library."""
    path.parent.mkdir(parents=True, exist_ok=True)
    bare = "-shared", "-nostdlib", "-Wl,--entry=0"
    host(f"{TRIPLE}-gcc-posix", *bare, "-xc", "-", "-xnone", "-o", path, *flags, input=source)
    return path
