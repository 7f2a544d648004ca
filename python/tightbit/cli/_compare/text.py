"""The text to score, however an editor saved it."""

import codecs
import json
from importlib import resources
from pathlib import Path

from tightbit.cli._terminal import CommandError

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

    encoding = json.detect_encoding(raw).removesuffix("-sig")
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
