"""Follows a page of the manual as its reader would: from the wheel, outside the checkout."""

import fcntl
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
BUILD = ROOT / "build"
# Stands in for the compiler. An object has the same path in any build folder.
COPY_OBJECT = f"""#!/bin/sh
while [ "$1" != -o ]; do shift; done
exec cp {shlex.quote(str(BUILD))}/"$2" "$2"
"""


def blocks(page):
    """The language and text of each block of code. An indented one would go untested."""
    text = (ROOT / page).read_text()
    assert "\n\n    " not in re.sub(r"```.*?```", "", text, flags=re.S), f"fence {page}'s code"
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.S | re.M)


def wheel():
    """Configured, linked and packed by pip, but of the objects that `make` has compiled."""
    folder = BUILD / "wheel"
    folder.mkdir(exist_ok=True)
    sources = [BUILD / "kiln", *BUILD.glob("*.so"), *BUILD.glob("kiln-backends/*/*")]
    sources += [ROOT / "pyproject.toml", ROOT / "CMakeLists.txt", *ROOT.glob("cmake/*")]
    newest = max(path.stat().st_mtime for path in [*sources, *ROOT.glob("python/**/*.py")])
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for path in folder.glob("*.whl"):
            if path.stat().st_mtime > newest:
                return path
            path.unlink()
        launcher = folder / "copy-object"
        launcher.write_text(COPY_OBJECT)
        launcher.chmod(0o755)
        settings = [
            f"cmake.define.CMAKE_C_COMPILER_LAUNCHER={launcher}",
            "ninja.make-fallback=false",
        ]
        flags = ["--verbose", "--no-deps", "--no-cache-dir"]
        flags += [f"--config-settings={setting}" for setting in settings]
        line = [sys.executable, "-m", "pip", "wheel", *flags, ROOT]
        with (folder / "log").open("w") as log:
            status = subprocess.call(line, cwd=folder, stdout=log, stderr=log)
        assert status == 0, (folder / "log").read_text()
        return next(folder.glob("*.whl"))


class Reader:
    """A folder that has the examples, and a new environment for the page to install Kiln in.

    The environment sees the packages of this one, and pip may fetch no others.
    """

    def __init__(self, folder):
        self.folder, self.wheel, prefix = folder, wheel(), folder / "venv"
        shutil.copytree(ROOT / "examples", folder / "examples")
        venv.create(prefix, symlinks=True)
        (packages,) = prefix.glob("lib/*/site-packages")
        (packages / "outer.pth").write_text(sysconfig.get_path("purelib"))
        (prefix / "bin/pip").write_text('#!/bin/sh\nexec python -m pip "$@"\n')
        (prefix / "bin/pip").chmod(0o755)
        self.environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | {
            "PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "VIRTUAL_ENV": str(prefix),
            "PIP_NO_INDEX": "1",
        }

    def start(self, language, text, **options):
        """The checkout, in `pip install .`, becomes the wheel that pip would make of it."""
        text = re.sub(r"(pip install '?)\.", rf"\g<1>{self.wheel}", text)
        line = [*{"sh": ["sh", "-ec"], "python": ["python", "-c"]}[language], text]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen(line, cwd=self.folder, env=self.environment, **pipes, **options)

    def run(self, language, text, typed=""):
        with self.start(language, text) as process:
            printed = process.communicate(typed)[0]
        assert process.returncode == 0, text + printed
        return printed
