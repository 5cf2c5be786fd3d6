"""Usage: python -m tensorkiln.trt [--v8] (SCRIPT | -m MODULE) [ARGUMENTS]

Runs a program, and every Python that it starts, with `import tensorrt` resolved to Kiln.
--v8 presents the API of TensorRT 8.6, with its bindings, instead of that of 10.
"""

import os
import sys
from pathlib import Path

from .._programs import become


def main() -> None:
    arguments = sys.argv[1:]
    version = 10
    if arguments[:1] == ["--v8"]:
        version, arguments = 8, arguments[1:]
    if not arguments or arguments[0] in ("-h", "--help"):
        print(__doc__, end="", file=sys.stdout if arguments else sys.stderr)
        sys.exit(0 if arguments else 2)
    folders = [str(Path(__file__).with_name(f"alias-{version}")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    become(sys.executable, [sys.executable, *arguments])


if __name__ == "__main__":
    main()
