"""JSON files as people save them, read with errors that name the file and the key."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from octavo._checks import INT32_MAX


@dataclass(frozen=True)
class Fields:
    """A JSON object with typed getters. Null counts as absent, and no default means required."""

    values: Mapping[str, Any]
    source: str
    """What errors call the object, such as its file's path."""

    @classmethod
    def read(cls, path: Path | None) -> "Fields":
        """The object in a UTF-8, UTF-16 or UTF-32 file, or an empty one if there is no file."""
        if path is None:
            return cls({}, "")
        try:
            values = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"{path} is not valid JSON ({error}); repair it or download it again"
            ) from None
        if not isinstance(values, dict):
            raise ValueError(f"{path} does not hold a JSON object; repair it or download it again")
        return cls(values, str(path))

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        return self.values[key] if self.has(key) else default

    def integer(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = INT32_MAX
    ) -> int:
        value = self._require(key, default)
        if not (_is_number(value) and least <= value <= most and value == int(value)):
            self.reject(key, f"a whole number from {least} to {most}")
        return int(value)

    def positive(self, key: str, default: float | None = None) -> float:
        value = self._require(key, default)
        if not (_is_number(value) and 0 < value < math.inf):
            self.reject(key, "a number above 0")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            self.reject(key, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        value = self._require(key, default)
        if not isinstance(value, str):
            self.reject(key, "a string")
        return value

    def token_ids(self, key: str) -> list[int]:
        """One id or a list of them."""
        value = self.get(key, [])
        ids = value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in ids):
            self.reject(key, "a token id or a list of them")
        return ids

    def integers(self, key: str) -> list[int]:
        value = self.get(key, [])
        if not isinstance(value, list) or not all(type(each) is int for each in value):
            self.reject(key, "a list of whole numbers")
        return value

    def texts(self, key: str) -> list[str]:
        value = self.get(key, [])
        if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
            self.reject(key, "a list of strings")
        return value

    def nested(self, key: str) -> "Fields":
        value = self.get(key, {})
        if not isinstance(value, Mapping):
            self.reject(key, "an object")
        return Fields(value, f"{self.source}: {key}")

    def reject(self, key: str, expected: str) -> NoReturn:
        self.fail(f"{key} must be {expected}, not {self.show(key)}")

    def refuse(self, key: str, way_out: str) -> NoReturn:
        """For a value that is well formed but that Octavo cannot honour."""
        self.fail(f"{key} = {self.show(key)} is not supported; {way_out}")

    def fail(self, cause: str) -> NoReturn:
        raise ValueError(f"{self.source}: {cause}")

    def show(self, key: str) -> str:
        shown = json.dumps(self.get(key), default=repr)
        return shown if len(shown) <= 80 else shown[:77] + "..."

    def _require(self, key: str, default: Any) -> Any:
        value = self.get(key, default)
        if value is None:
            self.fail(f"{key} is missing; add it, or pass it in hf_overrides")
        return value


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
