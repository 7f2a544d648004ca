"""Values from a file's header or JSON, each checked as it is taken."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from tightbit._core.file_errors import FileError, blaming, quote

T = TypeVar("T")

_LARGEST_COUNT = 2**31 - 1
_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}


class Settings:
    def __init__(self, values: Mapping[str, Any], file: str, path: str = "") -> None:
        self.values, self.file, self._path = values, file, path
        self._taken: set[str] = set()

    @classmethod
    def from_json(cls, file: Path) -> Settings:
        with blaming(f"cannot read {quote(str(file))}"):
            return cls.parse(file.read_bytes(), file.name, str(file))

    @classmethod
    def parse(cls, text: bytes, name: str, path: str | None = None) -> Settings:
        with blaming(f"cannot read {quote(path or name)} as JSON"):
            values = json.loads(text)
        if not isinstance(values, dict):
            raise FileError(f"{quote(path or name)} must hold an object, got {quote(values)}")
        return cls(values, name)

    def has(self, key: str) -> bool:
        return self.values.get(key) not in (None, {}, [])

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self._value(key, default)
        if type(value) is not kind:
            raise self.refusal(key, _KINDS.get(kind, "a number"))
        return value

    def count(self, key: str, default: int | None = None) -> int:
        value = self._value(key, default)
        if not _is_count(value):
            raise self.refusal(key, f"a whole number from 1 to {_LARGEST_COUNT}")
        return int(value)

    def pair(self, key: str) -> tuple[int, int]:
        value = self.get(key, list)
        if len(value) != 2 or not all(map(_is_count, value)):
            raise self.refusal(key, "two positive whole numbers")
        return value[0], value[1]

    def choice(self, key: str, allowed: Collection[T], default: T | None = None) -> T:
        """One of `allowed`, in any case."""
        value = str(self._value(key, default)).lower()
        for option in allowed:
            if str(option).lower() == value:
                return option
        raise self.refusal(key, ("one of " * (len(allowed) > 1)) + ", ".join(map(str, allowed)))

    def section(self, key: str) -> Settings:
        return Settings(self.get(key, dict), self.file, f"{self._path}{key}.")

    def sections(self, key: str, default: list[Any] | None = None) -> list[Settings]:
        items = self.get(key, list, default)
        if not all(isinstance(item, dict) for item in items):
            raise self.refusal(key, "a list of objects")
        return [Settings(item, self.file, f"{self._path}{key}.") for item in items]

    def over(self, base: Settings) -> Settings:
        """These values, and those of `base` where they have none."""
        return Settings({**base.values, **self.values}, self.file, self._path)

    def finish(self, *harmless: str) -> None:
        """Refuses any key that is set, but was neither taken nor listed as changing no value."""
        for key, value in self.values.items():
            is_set = value is not False and value not in (None, "", [], {})
            if is_set and key not in self._taken and key not in harmless:
                raise FileError(
                    f"{quote(self._path + key)} in {quote(self.file)} is {quote(value)}, and "
                    "tightbit cannot apply that setting"
                )

    def refusal(self, key: str, rule: str) -> FileError:
        got = quote(self.values[key]) if key in self.values else "nothing"
        return FileError(
            f"{quote(self._path + key)} in {quote(self.file)} must be {rule}, got {got}"
        )

    def _value(self, key: str, default: object) -> Any:
        self._taken.add(key)
        value = self.values.get(key)
        return default if value is None else value


def _is_count(value: object) -> bool:
    return type(value) is int and 0 < value <= _LARGEST_COUNT
