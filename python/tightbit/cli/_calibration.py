"""The options for calibration, which `quantize` and `compare` share."""

import re
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from tightbit._core.file_errors import blaming, quote
from tightbit._models.calibration.run import CalibrationWarning
from tightbit._models.recipe import BUDGET_FORMAT, LEAST_TOKENS, Recipe
from tightbit._models.selection import Selection
from tightbit.checkpoints._location import GGUF
from tightbit.cli._terminal import CommandError, plain

CalibrationOption = Annotated[
    str | None,
    typer.Option(
        metavar="auto|FILE",
        help="Round by the model's own text, or by a text, JSONL or importance matrix file.",
    ),
]
CalibrationTokensOption = Annotated[
    int | None,
    typer.Option(min=LEAST_TOKENS, metavar="N", help="Calibrate on so many. By default 32768."),
]

_OP = "quantize"


def with_calibration(recipe: Recipe, device: torch.device, **options: Any) -> Recipe:
    """A refusal names the options as the command line does."""
    recipe = recipe._replace(**options)
    try:
        recipe = recipe.checked(_OP)
    except ValueError as error:
        rule = str(error).removeprefix(f"tightbit.{_OP}: ").partition(", got")[0]
        names = "|".join(options)
        flags = re.sub(rf"\b({names})\b", lambda name: "--" + name[0].replace("_", "-"), rule)
        raise CommandError(flags) from None
    return recipe._replace(calibration_device=str(device)) if recipe.is_calibrated() else recipe


def format_or_default(format: str | None, bits: float | None, output: Path) -> str:
    if format is not None:
        return format
    if bits is None:
        raise typer.BadParameter("give --format, or --bits")
    return "q4_k" if output.name.lower().endswith(GGUF) else BUDGET_FORMAT


def check_writable(target: Path) -> None:
    """So that a long calibration does not end in that refusal."""
    folder = next(path for path in (target, *target.parents) if path.is_dir())
    with blaming(f"cannot write {quote(str(target))}"):
        tempfile.TemporaryFile(dir=folder).close()


def count_formats(selection: Selection) -> dict[str, int]:
    """How many layers and stacks have each, the commonest first."""
    return dict(Counter([*selection.formats.values(), *selection.stacks.values()]).most_common())


@contextmanager
def warnings_as_lines() -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CalibrationWarning)
        yield
    print_calibration_warnings(caught)


def print_calibration_warnings(caught: list[warnings.WarningMessage]) -> None:
    for each in caught:
        if each.category is CalibrationWarning:
            print(plain(str(each.message)), file=sys.stderr)
