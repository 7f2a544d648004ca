"""A bar for long work on a model. It shows only on a terminal."""

from collections.abc import Callable
from functools import partial


class Progress:
    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        console = Console(stderr=True)
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=20),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=console,
            refresh_per_second=2,
            transient=True,
            disable=not (console.is_terminal or console.is_jupyter),
        )

    def __enter__(self) -> "Progress":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def stage(self, description: str, steps: int) -> Callable[[], None]:
        """Returns what to call after each step."""
        return partial(self._bar.advance, self._bar.add_task(description, total=steps))
