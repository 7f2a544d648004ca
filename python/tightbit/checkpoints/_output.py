"""A checkpoint's folder, which appears whole or not at all."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from tightbit.checkpoints._errors import CheckpointError, blaming, quote, reason_of
from tightbit.checkpoints._location import CONFIG, Location
from tightbit.checkpoints._readers.modelopt import SETTINGS_FILE
from tightbit.checkpoints._shards import INDEX, SINGLE, SUFFIX

GENERATION_CONFIG = "generation_config.json"
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
)
_STAGING = ".tightbit-*.partial"
_CHECKPOINT_FILES = (CONFIG, GENERATION_CONFIG, SETTINGS_FILE, INDEX, f"model*{SUFFIX}")


class Output:
    """The files so far, in a hidden folder."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        self.nbytes = 0
        """Of the tensors."""
        self.has_tokenizer = False
        self._shards: list[list[str]] = []
        self._failure = f"cannot write {quote(name)}"

    def add_shard(self, tensors: dict[str, torch.Tensor]) -> None:
        from safetensors.torch import save_file

        path = self.folder / str(len(self._shards))
        with blaming(self._failure):
            save_file(tensors, path, {"format": "pt"})
        # safetensors makes a private file, where others follow the umask.
        path.chmod(self.folder.stat().st_mode & 0o666)
        self._shards.append(list(tensors))
        self.nbytes += sum(tensor.nbytes for tensor in tensors.values())

    def copy(self, source: Location, *names: str) -> None:
        for name in names:
            if (path := source.find(name)) is not None:
                shutil.copyfile(path, self.folder / name)

    def copy_tokenizer(self, source: Location) -> None:
        self.copy(source, *_TOKENIZER_FILES)
        self.has_tokenizer = any((self.folder / name).exists() for name in _TOKENIZER_FILES)

    def finish(self, config: dict[str, Any]) -> None:
        count = len(self._shards)
        places: dict[str, str] = {}
        for index, names in enumerate(self._shards):
            file = SINGLE if count == 1 else f"model-{index + 1:05}-of-{count:05}{SUFFIX}"
            (self.folder / str(index)).rename(self.folder / file)
            places |= dict.fromkeys(names, file)
        if count > 1:
            self._write(INDEX, {"metadata": {"total_size": self.nbytes}, "weight_map": places})
        self._write(CONFIG, config)

    def _write(self, name: str, values: dict[str, Any]) -> None:
        (self.folder / name).write_text(json.dumps(values, indent=2, sort_keys=True) + "\n")


def check_target(folder: str | os.PathLike[str], force: bool, flag: str) -> Path:
    """`flag` is how the caller's user spells `force`."""
    name = quote(os.fspath(folder))
    with blaming(f"cannot write {name}"):
        target = Path(folder).expanduser().resolve()
        if target.exists() and not target.is_dir():
            raise CheckpointError(f"{name} is a file: name a folder")
        if target.exists() and _contents(target) and not force:
            raise CheckpointError(f"{name} is not empty: {flag} replaces the checkpoint in it")
    return target


@contextmanager
def new_output(target: Path, force: bool) -> Iterator[Output]:
    """An existing folder may be a mount point, so its new files are gathered within it."""
    exists = target.is_dir()
    staging = (target if exists else target.parent) / _STAGING.replace("*", secrets.token_hex(4))
    try:
        staging.mkdir(parents=True)
        yield Output(staging, str(target))
        if not exists:
            staging.rename(target)
        elif _contents(target) and not force:
            raise CheckpointError(f"{quote(str(target))} is no longer empty")
        else:
            _replace_files(staging, target)
    except OSError as error:
        raise CheckpointError(f"cannot write {quote(str(target))}: {reason_of(error)}") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _contents(folder: Path) -> list[str]:
    return [name for name in os.listdir(folder) if not fnmatchcase(name, _STAGING)]


def _replace_files(staging: Path, target: Path) -> None:
    """The configuration leaves first and arrives last, so no mixture is ever a checkpoint."""
    new = sorted(os.listdir(staging), key=lambda name: name == CONFIG)
    # Files of two tokenizers must not mix, but the old one stays if there is no other.
    stale = (*new, *_CHECKPOINT_FILES, *(_TOKENIZER_FILES if {*new} & {*_TOKENIZER_FILES} else ()))
    old = [
        name
        for name in sorted(os.listdir(target), key=lambda name: name != CONFIG)
        if any(fnmatchcase(name, pattern) for pattern in stale) and not (target / name).is_dir()
    ]
    moves = [(target / name, staging / f"old-{name}") for name in old]
    moves += [(staging / name, target / name) for name in new]
    started = []
    try:
        for move in moves:
            started.append(move)
            move[0].rename(move[1])
    except BaseException:
        for source, destination in reversed(started):
            if not os.path.lexists(source):
                destination.rename(source)
        raise
