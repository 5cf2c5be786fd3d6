"""From a name to an engine: finding a checkpoint, and building its plan."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import ml_dtypes
import numpy as np

from .._config import Config, Progress
from .._engine import Engine, load
from .._library import Error, encode, library
from .._progress import progress_or_bar
from . import _sampler
from ._checkpoint import Checkpoint
from ._decoder import Decoder
from ._families import read_architecture
from ._matrices import QUANTIZERS
from ._network import Network
from ._settings import ERROR_FILE

_DTYPES = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}
_ALIASES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "auto": None}
_MOST_TOKENS, _MOST_SEQUENCES, _MOST_ROWS, _MOST_PAGES = 8192, 1024, 1024, 1 << 20


def extra(module: str) -> ModuleType:
    """A module that needs the packages of the llm extra."""
    try:
        return import_module(module, __package__)
    except ModuleNotFoundError as failure:
        raise Error(f'this needs "{failure.name}": pip install "tensorkiln[llm]"') from None


@contextmanager
def _downloading(name: str) -> Iterator[ModuleType]:
    hub = extra("huggingface_hub")
    try:
        yield hub
    except Error:
        raise
    except Exception as failure:  # the hub's client, and its HTTP library, have many kinds
        raise Error(
            f'"{name}" is no file or folder, and the hub says: {failure}', ERROR_FILE
        ) from None


def _download(name: str, overrides: dict[str, Any], context: int | None) -> Path:
    """OWNER/MODEL, or OWNER/MODEL/FILE.gguf. A config is judged before the weights are fetched."""
    parts = name.split("/", 2)
    if len(parts) != (3 if name.endswith(".gguf") else 2) or parts[0] in ("", ".", "..", "~"):
        raise Error(f"{name}: there is no such file or folder", ERROR_FILE)
    if Path(parts[0]).is_dir() and name.endswith((".plan", ".gguf")):
        raise Error(f"{name}: there is no such file", ERROR_FILE)
    with _downloading(name) as hub:
        if len(parts) == 3:
            return Path(hub.hf_hub_download("/".join(parts[:2]), parts[2]))
        reader = extra("._safetensors")
        path = Path(hub.snapshot_download(name, allow_patterns=list(reader.FILE_PATTERNS)))
        read_architecture(name, reader.Folder(path, overrides).config, context)
        hub.snapshot_download(
            name, revision=path.name, allow_patterns=[reader.INDEX, reader.WEIGHTS]
        )
        return path


def open_checkpoint(name: str, overrides: dict[str, Any], context: int | None) -> Checkpoint:
    path = Path(name).expanduser()
    path = path if path.exists() else _download(name, overrides, context)
    if path.is_file() and path.suffix in (".json", ".safetensors"):
        path = path.parent
    reader = extra("._safetensors").Folder if path.is_dir() else extra("._gguf").File
    checkpoint: Checkpoint = reader(path, overrides)
    return checkpoint


def _device_for(device: str) -> str:
    """What "auto" comes to, which decides the precision before there is a network."""
    if device != "auto":
        return device
    n = Network()
    n.output("y", n.Neg(n.input("x", np.float32, 1)))
    return Engine(Config({}).make_engine(library.kiln_build, n.handle)).device


def _choice(name: str, value: Any, allowed: Mapping[str, Any]) -> None:
    if value is not None and value not in allowed:
        raise Error(f"{name} is {value!r}, but must be one of {', '.join(allowed)}")


def _rounding_codes(
    checkpoint: Checkpoint, quantization: str | None, precision: str | None, is_for_cpu: bool
) -> list[str]:
    """Beside weights of which codes a product may round its input to 8 bits."""
    to_integers = not precision and (checkpoint.rounds_inputs or quantization in ("int4", "int8"))
    to_fp8 = quantization == "fp8_dynamic" or (not precision and checkpoint.rounds_to_fp8)
    return ["uint4", "uint8", "int8"] * to_integers + ["e4m3"] * (to_fp8 and not is_for_cpu)


def build_checkpoint(
    checkpoint: Checkpoint,
    *,
    device: str = "auto",
    precision: str | None = None,
    quantization: str | None = None,
    max_model_len: int | None = None,
    block_size: int = 64,
    progress: Progress | None = None,
    **options: Any,
) -> Engine:
    precision = _ALIASES.get(str(precision), precision)
    _choice("precision", precision, _DTYPES)
    _choice("quantization", quantization, QUANTIZERS)
    if block_size not in (16, 32, 64, 128, 256):
        raise Error(f"block_size is {block_size}, but must be a power of two from 16 to 256")
    a = read_architecture(str(checkpoint.source), checkpoint.config, max_model_len)
    device = _device_for(device)
    is_for_cpu = device == "cpu" and not options.get("target")
    rounding_codes = _rounding_codes(checkpoint, quantization, precision, is_for_cpu)
    if not precision:
        stored = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
        precision = "fp32" if is_for_cpu else "fp16" if stored == "float16" else "bf16"
    table = -(-a.context // block_size)
    sizes = {
        "token_count": (1, 32, _MOST_TOKENS),
        "sequence_count": (1, 32, _MOST_SEQUENCES),
        "row_count": (1, 32, _MOST_ROWS),
        "previous_count": (_MOST_ROWS,) * 3,
        "table_width": (1, min(8, table), table),
        "page_count": (1, 256, _MOST_PAGES),
        **_sampler.sizes(a.vocabulary, _MOST_ROWS),
    }
    with progress_or_bar(progress) as report:
        decoder = Decoder(
            checkpoint, a, np.dtype(_DTYPES[precision]), quantization, rounding_codes, block_size
        )
        network = decoder.describe(report or (lambda *_: None))
        stops = set(checkpoint.stop_tokens)
        metadata = {"context": str(a.context), "vocabulary": str(a.vocabulary)}
        if checkpoint.tokenizer:
            text = extra("._text").Text(checkpoint.tokenizer, checkpoint.chat, checkpoint.source)
            stops |= text.end_tokens()
            metadata.update(tokenizer=checkpoint.tokenizer)
        stops = {token for token in stops if isinstance(token, int) and 0 <= token < a.vocabulary}
        metadata.update(stop_tokens=" ".join(map(str, sorted(stops))))
        metadata.update(chat=json.dumps(checkpoint.chat))
        for key, value in metadata.items():
            library.kiln_network_set_metadata(network.handle, encode(f"llm.{key}"), encode(value))
        shapes = {name: ",".join(map(str, bounds)) for name, bounds in sizes.items()}
        options.update(device=device, shapes=shapes, state={"cache.*": "next.cache.*"})
        config = Config(options, None, report)
        for path in checkpoint.files:
            library.kiln_config_add_input_file(config, os.fsencode(path))
        return Engine(config.make_engine(library.kiln_build, network.handle))


def open_model(model: "str | os.PathLike[str] | Engine", **options: Any) -> Engine:
    """Builds a checkpoint, or loads a plan. Options that are None have their defaults."""
    options = {key: value for key, value in options.items() if value is not None}
    if isinstance(model, Engine) or library.kiln_is_plan(os.fsencode(model)):
        options.pop("max_model_len", None)  # the generator can lower it
        for key in ("precision", "quantization", "block_size", "hf_overrides"):
            if key in options:
                raise Error(
                    f"{key} is settled when a plan is built, and this model is built already"
                )
        return model if isinstance(model, Engine) else load(model, **options)
    overrides = dict(options.pop("hf_overrides", {}))
    checkpoint = open_checkpoint(os.fspath(model), overrides, options.get("max_model_len"))
    return build_checkpoint(checkpoint, **options)


def metadata(engine: Engine, key: str) -> str | None:
    text: bytes | None = library.kiln_engine_metadata(engine._handle, encode(f"llm.{key}"))
    return None if text is None else text.decode()
