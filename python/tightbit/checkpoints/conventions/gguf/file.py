"""The header of a GGUF file, with every size checked against the file's before it is believed.

The `gguf` package's reader builds objects for each token of the vocabulary, which takes seconds and
more memory than a small model, and it follows an array's count however large.
"""

import math
import os
import struct
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import torch

from tightbit._core.file_errors import FileError, blaming, quote
from tightbit._core.settings import Settings

T = TypeVar("T")

FLOAT_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}

_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LEAST_STRING_BYTES = 8
_LONGEST_STRING = 2**26
_MOST_AXES = 4
_MOST_RECORDS = 2**20
_MOST_ITEMS = 2**24


class GgufTensor(NamedTuple):
    name: str
    path: Path
    type: str
    """ggml's name for it, in lower case."""
    shape: tuple[int, ...]
    """In torch's order."""
    offset: int
    nbytes: int

    def read_bytes(self) -> torch.Tensor:
        """`[..., bytes of a row]`."""
        data = torch.empty(self.nbytes, dtype=torch.uint8)
        with blaming(f"cannot read {quote(str(self.path))}"), self.path.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(data.numpy().data) != self.nbytes:
                raise FileError(f"{quote(str(self.path))} ends within {quote(self.name)}")
        return data.view(*self.shape[:-1], -1)


@dataclass(frozen=True, repr=False)
class GgufArray:
    """A key's array, which stays in the file until `read_array` asks for it."""

    path: Path
    kind: int
    count: int
    offset: int

    def read(self) -> list[Any]:
        with blaming(f"cannot read {quote(str(self.path))}"), self.path.open("rb") as file:
            return _Header(file, self.path).items(self)

    def __repr__(self) -> str:
        return f"an array of {self.count} {'strings' if self.kind == _STRING else 'numbers'}"


def read_array(keys: Settings, key: str, kind: type[T], least: int = 0) -> list[T]:
    """At least `least` items. Integers will do for floats."""
    array = keys.values.get(key)
    if isinstance(array, list):  # Of a file that is yet to be written.
        return list(array)
    if isinstance(array, GgufArray) and array.count >= least:
        items = array.read()
        if not items or type(items[0]) is kind or (type(items[0]), kind) == (int, float):
            return items
    noun = {str: "strings", int: "whole numbers"}.get(kind, "numbers")
    raise keys.refusal(key, f"an array of {least} {noun}" if least else f"an array of {noun}")


def warn_of(keys: Settings, key: str, what: str) -> None:
    warnings.warn(f"tightbit: {quote(key)} in {quote(keys.file)} {what}", stacklevel=2)


def read_header(path: Path) -> tuple[Settings, list[GgufTensor]]:
    with blaming(f"cannot read {quote(str(path))}"), path.open("rb") as file:
        header = _Header(file, path)
        if file.read(4) != b"GGUF":
            raise FileError(f"{quote(str(path))} is no GGUF file")
        if (version := header.number("I")) not in (2, 3):
            raise FileError(f"{quote(str(path))} must be GGUF 2 or 3, got version {version}")
        tensor_count = header.count("tensors", _LEAST_STRING_BYTES, _MOST_RECORDS)
        key_count = header.count("keys", _LEAST_STRING_BYTES, _MOST_RECORDS)
        keys = Settings({header.text(): header.value() for _ in range(key_count)}, path.name)
        tensors = [header.tensor() for _ in range(tensor_count)]
        start = file.tell() + -file.tell() % keys.count("general.alignment", 32)

    tensors = sorted((t._replace(offset=start + t.offset) for t in tensors), key=lambda t: t.offset)
    end = start
    for tensor in tensors:
        if tensor.offset < end:
            raise header.damaged(f"{quote(tensor.name)} overlaps the tensor before it")
        end = tensor.offset + tensor.nbytes
        if end > header.size:
            raise header.damaged(f"{quote(tensor.name)} ends at byte {end} of {header.size}")
    return keys, tensors


class _Header:
    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path = file, path
        self.size = os.fstat(file.fileno()).st_size

    def damaged(self, why: str) -> FileError:
        return FileError(f"{quote(str(self._path))} is truncated or damaged: {why}")

    def number(self, code: str) -> Any:
        size = struct.calcsize(code)
        raw = self._file.read(size)
        if len(raw) < size:
            raise self.damaged("it ends within its header")
        return struct.unpack(f"<{code}", raw)[0]

    def count(self, what: str, item_bytes: int, most: float = math.inf) -> int:
        count: int = self.number("Q")
        if count > most or count * item_bytes > self.size - self._file.tell():
            raise self.damaged(f"its header claims {count} {what} in a file of {self.size} bytes")
        return count

    def text(self) -> str:
        length = self.count("bytes of text", 1, _LONGEST_STRING)
        return self._file.read(length).decode(errors="backslashreplace")

    def value(self) -> Any:
        kind = self.number("I")
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            return self.number(self._code(kind))
        kind = self.number("I")
        if kind == _STRING:
            count, start = (
                self.count("strings", _LEAST_STRING_BYTES, _MOST_ITEMS),
                self._file.tell(),
            )
            for _ in range(count):
                self._file.seek(self.count("bytes of text", 1), os.SEEK_CUR)
        else:
            size = struct.calcsize(self._code(kind))
            count, start = self.count("numbers", size, _MOST_ITEMS), self._file.tell()
            self._file.seek(size * count, os.SEEK_CUR)
        return GgufArray(self._path, kind, count, start)

    def items(self, array: GgufArray) -> list[Any]:
        self._file.seek(array.offset)
        if array.kind == _STRING:
            return [self.text() for _ in range(array.count)]
        layout = struct.Struct(f"<{array.count}{self._code(array.kind)}")
        return list(layout.unpack(self._file.read(layout.size)))

    def tensor(self) -> GgufTensor:
        from gguf.constants import GGML_QUANT_SIZES

        name, axes = self.text(), self.number("I")
        if not 0 < axes <= _MOST_AXES:
            raise self.damaged(f"{quote(name)} has {axes} axes")
        shape = tuple(reversed([self.number("Q") for _ in range(axes)]))
        number, offset = self.number("I"), self.number("Q")
        kind = next((kind for kind in GGML_QUANT_SIZES if kind == number), None)
        if kind is None:
            raise FileError(f"{quote(name)} has the unknown GGUF type {number}")
        values, size = GGML_QUANT_SIZES[kind]
        if 0 in shape or shape[-1] % values != 0:
            raise FileError(
                f"{quote(name)} must have rows of whole {kind.name} blocks, got shape {list(shape)}"
            )
        nbytes = math.prod(shape) // values * size
        return GgufTensor(name, self._path, kind.name.lower(), shape, offset, nbytes)

    def _code(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise self.damaged(f"a key has the unknown type {kind}")
        return _SCALARS[kind]
