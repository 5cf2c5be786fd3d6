"""What every reader of checkpoints gives, in the names that Hugging Face's have."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from .._library import Error
from ._matrices import Array, Matrix
from ._settings import ERROR_MODEL


class Checkpoint(ABC):
    def __init__(self, source: Path) -> None:
        self.source = source
        self.files: list[Path] = []
        self.config: dict[str, Any] = {}
        self.tokenizer: str | None = None  # a tokenizer.json
        self.chat: dict[str, Any] = {}  # "template", "special_tokens" and "sampling"
        self.stop_tokens: set[int] = set()
        self.has_offset_norms = False  # the family's norm_offset is in their weights already
        self.rounds_inputs = False  # its format's products take them as 8-bit integers
        self.rounds_to_fp8 = False  # it was made for FP8 activations
        self.unread: set[str] = set()

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def tensor(self, name: str) -> Array:
        """Floats, which may lie in the mapped file."""

    @abstractmethod
    def matrix(self, layer: str) -> Matrix:
        """A linear layer's weights, as [outputs, inputs]."""

    def damaged(self, problem: str) -> Error:
        return Error(f"{self.source}: {problem}", ERROR_MODEL)
