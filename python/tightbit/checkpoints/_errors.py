"""Refusals. Each is one line that names a file or a tensor."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from importlib.util import find_spec

NO_EXPERTS = "a mixture-of-experts layer, and those are not supported"
_LONGEST_QUOTE = 200
_EXTRA = ("transformers", "safetensors", "huggingface_hub")
_OLDEST_TRANSFORMERS = (5, 17)


class CheckpointError(ValueError):
    """A checkpoint that cannot be read or written."""


def quote(value: object) -> str:
    """Something from a file, short, and with its control characters escaped."""
    text = repr(value)
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."


def short(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def reason_of(error: BaseException) -> str:
    text = getattr(error, "strerror", None) or str(error)
    line = next(iter(text.strip().splitlines()), type(error).__name__)
    return "".join(c if c.isprintable() else "?" for c in line[: 2 * _LONGEST_QUOTE])


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """For calls into other libraries, which raise errors of every class on a bad file."""
    try:
        yield
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        raise CheckpointError(f"{what}: {reason_of(error)}") from None


@contextmanager
def public(op: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise ValueError(f"tightbit.{op}: {error}") from None


def require_extra(*packages: str) -> None:
    for package in packages or _EXTRA:
        if find_spec(package) is None:
            raise CheckpointError(f"this needs {package}: pip install 'tightbit[models]'")
        if package == "transformers":
            found = version(package)
            if tuple(map(int, found.split(".")[:2])) < _OLDEST_TRANSFORMERS:
                raise CheckpointError(
                    f"this needs transformers {'.'.join(map(str, _OLDEST_TRANSFORMERS))} or later, "
                    f"found {found}: pip install --upgrade transformers"
                )
