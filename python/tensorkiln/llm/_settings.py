"""A checkpoint's settings, read so that none is ignored."""

import fnmatch
import math
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from .._library import Error

ERROR_FILE, ERROR_MODEL, ERROR_UNSUPPORTED = 2, 3, 4


class Settings:
    """Remembers which keys have been read. A null counts as absent."""

    def __init__(self, source: str, values: Mapping[str, Any]) -> None:
        self.source, self._values, self._read = source, values, set[str]()

    def take(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        value = self._values.get(key)
        return default if value is None else value

    def table(self, key: str) -> dict[str, Any]:
        value = self.take(key, {})
        if not isinstance(value, dict):
            self.refuse(key, "it must be an object")
        return dict(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.take(key, default)
        if value is default is not None:
            return float(default)
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            self.refuse(key, "it is missing" if value is None else "it must be a positive number")
        return float(value)

    def count(self, key: str, default: int | None = None) -> int:
        value = self.number(key, default)
        if value % 1 or value > 1 << 24:
            self.refuse(key, f"it must be a whole number up to {1 << 24}")
        return int(value)

    def require(self, key: str, *allowed: Any) -> Any:
        """The first that is allowed is the default."""
        value = self.take(key, allowed[0])
        if value not in allowed:
            self.refuse(key, f"it is {value!r}, and Kiln takes {' or '.join(map(repr, allowed))}")
        return value

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise Error(f'{self.source}: cannot honour "{key}": {reason}', ERROR_UNSUPPORTED)

    def refuse_the_rest(self, harmless: Iterable[str] = ()) -> None:
        """`harmless` has patterns for the keys that do not bear on inference."""
        for key, value in self._values.items():
            is_known = key in self._read or any(fnmatch.fnmatchcase(key, p) for p in harmless)
            if value is not None and value is not False and not is_known:
                self.refuse(
                    key, "Kiln does not know it; if it changes nothing, override it with null"
                )
