"""Puts a checkpoint's files in place, so that a folder always holds the old one or the new one.

A new folder is renamed into being. An existing one may be a mount point or hold other files, so
there the switch is the rename of one file: a `config.json` that names the new weights where they
lie, in a hidden folder. They are then linked to their own names, and the plain one follows.
"""

import fcntl
import json
import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tightbit._core.file_errors import FileError, blaming, quote, reason_of
from tightbit.checkpoints._companions import QUANTIZATION_FILES, TOKENIZER_FILES, matches
from tightbit.checkpoints._location import CONFIG, GENERATION_CONFIG
from tightbit.checkpoints._shards import INDEX, NAMED_WEIGHTS, SINGLE, SUFFIX

_STAGING = ".tightbit-*.partial"
_MODEL_CARD = "README.md"
_NUMBER = "[0-9]" * 5
_WEIGHT_FILES = (SINGLE, INDEX, f"model-{_NUMBER}-of-{_NUMBER}{SUFFIX}")
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def check_target(folder: str | os.PathLike[str], force: bool, flag: str) -> Path:
    """`flag` is how the caller's user spells `force`."""
    name = quote(os.fspath(folder))
    with blaming(f"cannot write {name}"):
        target = Path(folder).expanduser().resolve()
        if target.exists() and not target.is_dir():
            raise FileError(f"{name} is a file: name a folder")
        if target.exists() and _contents(target) and not force:
            raise FileError(f"{name} is not empty: {flag} replaces the checkpoint in it")
    return target


@contextmanager
def staged(target: Path, force: bool) -> Iterator[Path]:
    """A folder to write to, whose files reach `target` if the block ends well."""
    exists = target.is_dir()
    try:
        with ExitStack() as stack:
            staging = _new_staging(target if exists else target.parent, stack)
            yield staging
            _flush(*staging.rglob("*"), staging)
            with _signals_held():
                if not exists:
                    staging.rename(target)
                elif _contents(target) and not force:
                    raise FileError(f"{quote(str(target))} is no longer empty")
                else:
                    _switch(staging, target)
                _flush(staging.parent)
                stack.close()
                _clear_leftovers(staging.parent)
    except OSError as error:
        raise FileError(f"cannot write {quote(str(target))}: {reason_of(error)}") from None


def check_file_target(file: str | os.PathLike[str], force: bool, flag: str) -> Path:
    """As `check_target`, for a checkpoint that is one file."""
    name = quote(os.fspath(file))
    with blaming(f"cannot write {name}"):
        target = Path(file).expanduser().resolve()
        if target.exists() and not target.is_file():
            raise FileError(
                f"{name} is a folder, or another thing than a file: choose another name"
            )
        if target.exists() and not force:
            raise FileError(f"{name} exists: {flag} replaces it")
    return target


@contextmanager
def staged_file(target: Path, force: bool) -> Iterator[Path]:
    """A file to write to, which becomes `target` if the block ends well."""
    try:
        with ExitStack() as stack:
            file = _new_staging(target.parent, stack) / target.name
            yield file
            _flush(file)
            if target.exists() and not force:
                raise FileError(f"{quote(str(target))} exists by now")
            file.replace(target)
            _flush(target.parent)
    except OSError as error:
        raise FileError(f"cannot write {quote(str(target))}: {reason_of(error)}") from None


def _new_staging(parent: Path, stack: ExitStack) -> Path:
    """Until it is locked, another save may take it for a leftover."""
    _clear_leftovers(parent)
    while True:
        staging = parent / _STAGING.replace("*", secrets.token_hex(4))
        staging.mkdir(parents=True)
        stack.callback(_remove, staging)
        with suppress(FileNotFoundError):
            stack.enter_context(_locked(staging, waits=True))
        if staging.exists():
            return staging


def _contents(folder: Path) -> list[str]:
    return [name for name in os.listdir(folder) if not matches(name, [_STAGING])]


def _switch(staging: Path, target: Path) -> None:
    new = [str(path.relative_to(staging)) for path in staging.rglob("*") if path.is_file()]
    if _MODEL_CARD in new and (target / _MODEL_CARD).exists():
        new.remove(_MODEL_CARD)
    # Files of two tokenizers must not mix, but the old one stays if there is no other.
    has_tokenizer = any(matches(name, TOKENIZER_FILES) for name in new)
    stale = (*_WEIGHT_FILES, GENERATION_CONFIG, *QUANTIZATION_FILES)
    old = [path for path in target.iterdir() if path.is_file() and matches(path.name, stale)]
    if has_tokenizer:
        old += _old_tokenizer(target)
    os.replace(_bridge(staging), target / CONFIG)
    _flush(target)
    for path in old:
        if str(path.relative_to(target)) not in new:
            path.unlink()
    for name in sorted(new, key=lambda name: name == CONFIG):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if name == CONFIG:
            _flush(target)
        is_in_use = matches(name, _WEIGHT_FILES)
        os.replace(_twin(staging / name) if is_in_use else staging / name, target / name)


def _old_tokenizer(folder: Path) -> list[Path]:
    """Only files that transformers would read by their very names."""
    names = (
        *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "spiece.model"),
        *("tekken.json", "special_tokens_map.json", "added_tokens.json", "vocab.json"),
        *("vocab.txt", "merges.txt", "chat_template.jinja", "chat_template.json"),
        "additional_chat_templates/*.jinja",
    )
    return [path for name in names for path in folder.glob(name)]


def _bridge(staging: Path) -> Path:
    """A configuration for the parent folder, which names the weights in this one."""
    weights = SINGLE
    if (staging / INDEX).exists():
        index = json.loads((staging / INDEX).read_bytes())
        places = {name: f"{staging.name}/{file}" for name, file in index["weight_map"].items()}
        weights = f"bridge{SUFFIX}.index.json"
        (staging / weights).write_text(json.dumps(index | {"weight_map": places}))
    config = json.loads((staging / CONFIG).read_bytes())
    bridge = staging / "bridge.json"
    bridge.write_text(json.dumps(config | {NAMED_WEIGHTS: f"{staging.name}/{weights}"}))
    _flush(staging / weights, bridge, staging)
    return bridge


def _twin(file: Path) -> Path:
    twin = file.with_name("twin")
    try:
        os.link(file, twin)
    except OSError:  # Not every file system has hard links.
        shutil.copyfile(file, twin)
        _flush(twin)
    return twin


def _flush(*paths: Path) -> None:
    for path in paths:
        with _opened(path) as descriptor:
            try:
                os.fsync(descriptor)
            except OSError:
                if not path.is_dir():  # Some file systems refuse it for folders.
                    raise


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _locked(folder: Path, waits: bool = False) -> Iterator[bool]:
    """Whether no other save is at work there. The lock ends with its process."""
    with _opened(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
        except OSError:
            is_ours = False
        else:
            is_ours = True
        yield is_ours


def _clear_leftovers(folder: Path) -> None:
    for leftover in folder.glob(_STAGING):
        with suppress(OSError), _locked(leftover) as is_abandoned:
            if is_abandoned:
                _remove(leftover)


def _remove(staging: Path) -> None:
    """Unless the checkpoint beside it still has its weights there."""
    config = staging.with_name(CONFIG)
    if not (config.is_file() and staging.name.encode() in config.read_bytes()):
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def _signals_held() -> Iterator[None]:
    """They arrive afterwards. Only the main thread can ask for that."""
    is_main = threading.current_thread() is threading.main_thread()
    arrived: list[int] = []
    numbers = [n for n in _SIGNALS if is_main and signal.getsignal(n) is not None]
    previous = {n: signal.signal(n, lambda number, _: arrived.append(number)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        for each in arrived:
            signal.raise_signal(each)
