"""A file of text, however an editor saved it."""

import codecs
import json
from pathlib import Path

from tightbit._core.file_errors import FileError

_MOST_BYTES_A_CHARACTER = 8
"""CRLF in UTF-32."""


def read_text(source: Path, characters: int, strips: bool = True) -> str:
    """The start of the file, with plain line ends. If it `strips`, with no outer space."""
    limit = (characters + 1) * _MOST_BYTES_A_CHARACTER
    try:
        with source.open("rb") as file:
            raw = file.read(limit)
    except OSError as error:
        raise FileError(f"cannot read the text '{source}': {error.strerror}") from None

    encoding = json.detect_encoding(raw).removesuffix("-sig")
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(raw, final=len(raw) < limit)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "ignore").count("\n") + 1
        raise FileError(
            f"the text '{source}' is not {encoding.upper()} at line {line} "
            f"(byte {error.object[error.start]:#04x}): save it as UTF-8"
        ) from None
    if "\0" in text:
        raise FileError(f"the text '{source}' holds binary data: give plain text")
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")[:characters]
    if not text.strip():
        raise FileError(f"the text '{source}' is empty")
    return text.strip() if strips else text
