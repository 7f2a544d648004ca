"""Refusals of stored data. Each is one line that names a file or a tensor."""

from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_QUOTE = 200


class FileError(ValueError):
    """Stored data that cannot be read or written."""


def quote(value: object) -> str:
    """Something from a file, short, and with its control characters escaped."""
    text = repr(value)
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."


def reason_of(error: BaseException) -> str:
    text = getattr(error, "strerror", None) or str(error)
    line = next(iter(text.strip().splitlines()), type(error).__name__)
    return "".join(c if c.isprintable() else "?" for c in line[: 2 * _LONGEST_QUOTE])


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """For calls into other libraries, which raise errors of every class on a bad file."""
    try:
        yield
    except (FileError, MemoryError):
        raise
    except Exception as error:
        raise FileError(f"{what}: {reason_of(error)}") from None


@contextmanager
def public(op: str) -> Iterator[None]:
    try:
        yield
    except FileError as error:
        raise ValueError(f"tightbit.{op}: {error}") from None
