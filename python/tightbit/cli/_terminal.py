"""What the commands print: results on stdout, progress and failures on stderr."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from tightbit._native.formats import Block

MICROSECONDS = 1e6
_UNITS = ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"))

Advance = Callable[[str], None]
"""Names the step that starts now, and so counts the one before it as done."""


class CommandError(Exception):
    """A failure that the user sees as one line."""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def plain(text: str) -> str:
    """With escapes in place of all that a terminal would obey or hide."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def block_name(block: Block) -> str:
    """As `--block` takes it."""
    return block if isinstance(block, str) else f"{block[0]}x{block[1]}"


def size(nbytes: int) -> str:
    unit, name = next(((u, n) for u, n in _UNITS if nbytes >= u), _UNITS[-1])
    return f"{nbytes / unit:.1f} {name}"


def show(*items: Table | str) -> None:
    """Print tables, and text as it is: a name from outside is never read as markup."""
    console = Console(markup=False, highlight=False, emoji=False)
    for item in items:
        console.print(item)


def show_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def microseconds(seconds: float) -> str:
    value = seconds * MICROSECONDS
    return f"{value:.1f}" if value < 100 else f"{value:.0f}"


def new_table(labels: Sequence[str], figures: Sequence[str] = ()) -> Table:
    """Columns of labels, then right-aligned ones of figures."""
    return Table(
        *(Column(name, overflow="fold") for name in labels),
        *(Column(name, justify="right", overflow="fold") for name in figures),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )


@contextmanager
def progress(steps: int) -> Iterator[Advance]:
    """A bar that is redrawn only between steps, so that it takes no time from a measurement."""
    console = Console(stderr=True)
    bar = Progress(
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    )
    task = bar.add_task("", total=steps, completed=-1)
    # Older releases of rich end even a disabled bar with an empty line.
    with nullcontext() if bar.disable else bar:
        yield lambda step: bar.update(task, description=step, advance=1, refresh=True)
