"""Building a network, or finding its plan in the cache folder."""

import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from .._config import Config
from .._engine import Engine, load
from .._library import LIBRARY_FILE, Error, find_built, library
from ._network import Network

_LIMIT = 8 << 30
_log = logging.getLogger("tensorkiln")
# These name files or samples, whose content a key would not cover, or ask for files to be written.
_UNCACHED = {"calibration", "calibration_cache", "timing_cache", "plugin", "plugins"}


def _folder() -> Path:
    if named := os.environ.get("KILN_CACHE_DIR"):
        return Path(named, "torch")
    variable = "LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME"
    home = os.environ.get(variable) or os.path.expanduser("~/.cache")
    return Path(home, "tensorkiln", "torch")


def name_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def path_of(key: str, suffix: str) -> Path:
    return _folder() / f"{name_of(key)}.{suffix}"


def _path(text: str, options: Mapping[str, Any]) -> Path | None:
    if _UNCACHED & options.keys():
        return None
    built = find_built(LIBRARY_FILE).stat()
    device = options["device"]
    card = "" if device == "cpu" else torch.cuda.get_device_name(device)
    try:
        key = json.dumps([text, sorted(options.items()), card, built.st_size, built.st_mtime_ns])
    except TypeError:
        return None
    return path_of(key, "plan")


def _trim(folder: Path) -> None:
    files = [(path.stat(), path) for kind in ("*.plan", "*.json") for path in folder.glob(kind)]
    total = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        total += status.st_size
        if total > _LIMIT:
            path.unlink()


def build(
    network: Network,
    weights: Mapping[int, Any],
    digests: Mapping[int, bytes],
    options: Mapping[str, Any],
    call: str | None,
) -> Engine:
    options = {key: value for key, value in options.items() if value is not None}
    logger, progress = options.pop("logger", None), options.pop("progress", None)
    values = [digests[position].hex() for position in network.weights.values()]
    path = _path(repr((network.text(), values, call)), options)
    if path:
        with contextlib.suppress(Error, OSError):  # it is absent or damaged
            os.utime(path)
            threads = options.get("threads")
            engine = load(path, device=options["device"], logger=logger, threads=threads)
            _log.info("loaded an engine for PyTorch from %s", path)
            return engine
    config = Config(options, logger.log if logger else None, progress)
    engine = Engine(config.make_engine(library.kiln_build, network.create(weights, call)))
    _log.info("built an engine for PyTorch from %d layers", len(network.layers))
    if path:
        with contextlib.suppress(Error, OSError):  # a full or read-only cache only costs time
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            engine.save(path)
            _trim(path.parent)
    return engine
