"""The options for calibration, which `quantize` and `compare` share."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import torch
import typer

from tightbit._models.calibration.run import CalibrationWarning
from tightbit._models.recipe import LEAST_TOKENS, Recipe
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
    if recipe.is_calibrated():
        recipe = recipe._replace(calibration_device=str(device))
    try:
        recipe.checked(_OP)
    except ValueError as error:
        rule = str(error).removeprefix(f"tightbit.{_OP}: ").partition(", got")[0]
        names = "|".join(options)
        flags = re.sub(rf"\b({names})\b", lambda name: "--" + name[0].replace("_", "-"), rule)
        raise CommandError(flags) from None
    return recipe


@contextmanager
def warnings_as_lines() -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CalibrationWarning)
        yield
    for each in caught:
        if each.category is CalibrationWarning:
            print(plain(str(each.message)), file=sys.stderr)
