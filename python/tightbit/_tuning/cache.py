"""Keeps tuned choices between processes. docs/tuning.md describes the file."""

import functools
import hashlib
import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from tightbit._core.file_errors import FileError
from tightbit._core.settings import Settings
from tightbit._native.library import LIBRARY_PATH, ops

_KIND = "tightbit tuning"
_VERSION = 1
_TEXT_FIELDS = ("build", "device", "product", "kernel", "configuration")

Entry = dict[str, Any]

_warned: set[str] = set()


class Slot(NamedTuple):
    """The calls that share a choice, in the native library's words."""

    device: str
    product: str
    bucket: int


class Winner(NamedTuple):
    kernel: str
    configuration: str


UNTUNED = Winner("", "")
"""Empties a slot."""


def location() -> Path | None:
    """None if the file is switched off."""
    switch = os.environ.get("TIGHTBIT_TUNING", "")
    if switch.lower() == "off":
        return None
    if switch.lower() not in ("", "on"):
        raise FileError(f"TIGHTBIT_TUNING must be on or off, got {switch!r}")
    name = os.environ.get("TIGHTBIT_TUNING_FILE")
    if not name:
        cache = os.environ.get("XDG_CACHE_HOME", "")
        name = os.path.join(cache if os.path.isabs(cache) else "~/.cache", "tightbit/tuning.json")
    return Path(os.path.realpath(os.path.expanduser(name)))


@functools.cache
def build() -> str:
    """Names the kernels by their bytes, since any change to them may change the winners."""
    return hashlib.sha256(LIBRARY_PATH.read_bytes()).hexdigest()[:16]


def load() -> None:
    """Hand this build's entries to the native library. That starts no device."""
    try:
        path = location()
        entries = [] if path is None else _read(path)
    except FileError as error:
        _warn(error)
        return
    for entry in entries:
        if entry["build"] == build():
            ops._set_tuning(*_slot_of(entry), entry["kernel"], entry["configuration"])


def remember(winners: Mapping[Slot, Winner]) -> None:
    """Use these choices from now on, and save them if the file allows it."""
    for slot, winner in winners.items():
        ops._set_tuning(*slot, *winner)
    try:
        save(winners)
    except FileError as error:
        _warn(error)


def save(winners: Mapping[Slot, Winner]) -> None:
    """Merge into the file as it is now. Writers take turns, and readers never see half a file."""
    path = location()
    if path is None:
        return
    _read(path)  # Nothing is made beside a file that is not ours.
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            entries = [
                entry
                for entry in _read(path)
                if entry["build"] != build() or _slot_of(entry) not in winners
            ]
            entries += [
                {"build": build(), **slot._asdict(), **winner._asdict()}
                for slot, winner in winners.items()
                if winner != UNTUNED
            ]
            _replace(path, {"kind": _KIND, "version": _VERSION, "entries": entries})
    except OSError as error:
        raise FileError(f"cannot write the tuning file '{path}': {error}") from None


def _replace(path: Path, document: object) -> None:
    draft = Path(f"{path}.{os.getpid()}.tmp")
    try:
        with open(draft, "w", encoding="ascii") as file:
            print(json.dumps(document, indent=2), file=file, flush=True)
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _read(path: Path) -> list[Entry]:
    """A missing or empty file has no entries."""
    try:
        if os.path.exists(path) and not path.is_file():
            raise FileError("it is not a regular file")
        if not os.path.exists(path) or path.stat().st_size == 0:
            return []
        document = Settings.from_json(path)
        document.choice("kind", [_KIND])
        document.choice("version", [_VERSION])
        return [_checked(entry) for entry in document.sections("entries")]
    except (OSError, FileError) as error:
        raise FileError(
            f"cannot use the tuning file '{path}': {error}. It is left as it is: move it, or name "
            "another in TIGHTBIT_TUNING_FILE"
        ) from None


def _checked(entry: Settings) -> Entry:
    for name in _TEXT_FIELDS:
        if not entry.get(name, str).isprintable():
            raise entry.refusal(name, "printable")
    bucket = entry.get("bucket", int)
    if not 0 < bucket < 2**63 or bucket.bit_count() != 1:
        raise entry.refusal("bucket", "a power of two")
    return dict(entry.values)


def _slot_of(entry: Entry) -> Slot:
    return Slot(*(entry[name] for name in Slot._fields))


def _warn(error: FileError) -> None:
    if str(error) not in _warned:
        _warned.add(str(error))
        warnings.warn(f"tightbit: {error}", RuntimeWarning, stacklevel=2)
