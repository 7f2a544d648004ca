"""The text to score."""

from importlib import resources
from pathlib import Path

from tightbit._core import text


def read_text(path: Path | None, characters: int) -> str:
    """The start of the file, or of the built-in text."""
    with resources.as_file(resources.files(__package__) / "sample.txt") as sample:
        return text.read_text(path or sample, characters)
