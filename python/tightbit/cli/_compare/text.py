"""The text to score, however an editor saved it."""

import codecs
from importlib import resources
from pathlib import Path

from tightbit.cli._terminal import CommandError

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_MOST_BYTES_A_CHARACTER = 8
"""CRLF in UTF-32."""


def read_text(path: Path | None, characters: int) -> str:
    """The start of the file, or of the built-in text, with plain line ends and no outer space."""
    limit = (characters + 1) * _MOST_BYTES_A_CHARACTER
    source = resources.files(__package__) / "sample.txt" if path is None else path
    try:
        with source.open("rb") as file:
            raw = file.read(limit)
    except OSError as error:
        raise CommandError(f"cannot read the text '{source}': {error.strerror}") from None

    encoding = _encoding_of(raw)
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(raw, final=len(raw) < limit)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "ignore").count("\n") + 1
        raise CommandError(
            f"the text '{source}' is not {encoding.upper()} at line {line} "
            f"(byte {error.object[error.start]:#04x}): save it as UTF-8"
        ) from None
    if "\0" in text:
        raise CommandError(f"the text '{source}' holds binary data: give plain text")
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")[:characters].strip()
    if not text:
        raise CommandError(f"the text '{source}' is empty")
    return text


def _encoding_of(raw: bytes) -> str:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return encoding
    # UTF-16 with no mark: spaces, digits and Latin letters put zeros on one side of each pair.
    even, odd = raw[::2].count(0), raw[1::2].count(0)
    if max(even, odd) > max(len(raw) // 32, 8 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"
