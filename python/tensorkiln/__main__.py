"""Starts the `kiln` command that the wheel holds, or one of those that are written in Python."""

import os
import re
import sys

from ._config import _options
from ._library import COMMAND_FILE, find_built
from ._programs import become


def _names_a_checkpoint(arguments: list[str]) -> bool:
    """Whether the operand of `kiln build` is a folder, a file of weights or a name on the hub."""
    switches = {f"--{o.key.decode()}" for o in _options().values() if not o.value_hint}
    for before, word in zip(["", *arguments], arguments, strict=False):
        is_value = re.fullmatch("-o|--[^=]+", before) and before not in switches
        if word.startswith("-") or is_value:
            continue
        if os.path.isdir(word) or word.endswith((".gguf", ".safetensors", "config.json")):
            return True
        is_model_file = re.search(r"\.(onnx|uff|prototxt|plan|engine|trt)$", word)
        return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", word)) and not (
            is_model_file or os.path.exists(word)
        )
    return False


def main() -> None:
    command, *arguments = sys.argv[1:] or [""]
    if command in ("chat", "serve") or (command == "build" and _names_a_checkpoint(arguments)):
        from .llm import _commands

        sys.exit(_commands.main(command, arguments))
    os.environ.setdefault("KILN_PYTHON", sys.executable)
    become(str(find_built(COMMAND_FILE)), sys.argv)


if __name__ == "__main__":
    main()
