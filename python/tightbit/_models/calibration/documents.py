"""Reads a file of calibration text: plain, or a JSON object on each line."""

import json
from pathlib import Path
from typing import Any

from tightbit._core.file_errors import FileError
from tightbit._core.text import read_text

_JSON_LINES = (".jsonl", ".ndjson")
_FIELDS = ("text", "messages", "content")
_LONGEST_LINE = 2**23


def read_documents(path: Path, characters: int) -> list[Any]:
    """Strings, and chats as lists of messages. Of a large file, only the start is read."""
    suffix = path.suffix.lower()
    if suffix == ".json":
        raise FileError(f"'{path}' must be plain text, or be named .jsonl and have a record a line")
    if suffix not in _JSON_LINES:
        return [read_text(path, characters)]
    lines = read_text(path, characters + _LONGEST_LINE, strips=False).split("\n")
    documents, total = [], 0
    for number, line in enumerate(lines, 1):
        if line.strip() and total < characters:
            documents.append(_document(line, f"line {number} of '{path}'"))
            total += len(line)
    return documents


def _document(line: str, place: str) -> Any:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise FileError(f"{place} is not JSON: {getattr(error, 'msg', 'too deep')}") from None
    if isinstance(record, dict):
        record = next((record[key] for key in _FIELDS if record.get(key) is not None), None)
    messages = record if isinstance(record, list) else []
    is_chat = all(isinstance(each, dict) and {"role", "content"} <= {*each} for each in messages)
    if not (isinstance(record, str) or (messages and is_chat)):
        raise FileError(
            f'{place} must have a "text" string, or "messages" with a role and content in each'
        )
    return record
