"""Gathers the commands, and turns every expected failure into one line."""

import sys
from collections.abc import Sequence
from typing import Annotated

import torch
import typer

from tightbit import __version__
from tightbit._core.file_errors import FileError
from tightbit.cli._bench.command import bench
from tightbit.cli._check.command import check
from tightbit.cli._compare.command import compare
from tightbit.cli._generate import generate
from tightbit.cli._info import info
from tightbit.cli._inspect import inspect
from tightbit.cli._quantize import quantize
from tightbit.cli._terminal import CommandError, first_line, plain
from tightbit.cli._tune.command import tune

_COMMANDS = (compare, quantize, inspect, generate, bench, tune, info, check)
_app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in _COMMANDS:
    _app.command()(_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print("tightbit", __version__)
        raise typer.Exit


@_app.callback()
def _tightbit(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Low-precision kernels for NVIDIA GPUs and CPUs."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, by default with `sys.argv`, and return its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        return int(_app(arguments, prog_name="tightbit", standalone_mode=False) or 0)
    except typer.TyperException as error:
        command = [name for name in arguments[:1] if name in (c.__name__ for c in _COMMANDS)]
        advice = f"See '{' '.join(['tightbit', *command, '--help'])}'"
        message = error.format_message()
        stop = "" if message.endswith((".", "?")) else "."
        return _fail(f"{message}{stop} {advice}", error.exit_code)
    except (CommandError, FileError) as error:
        return _fail(str(error))
    except (MemoryError, torch.OutOfMemoryError) as error:
        return _fail(f"out of memory: {first_line(error)}")


def _fail(message: str, status: int = 1) -> int:
    print("tightbit:", plain(" ".join(message.split())), file=sys.stderr)
    return status
