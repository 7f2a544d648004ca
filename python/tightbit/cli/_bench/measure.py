"""One case: ours and its baselines, timed together and then checked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tightbit import Explanation
from tightbit._tuning.timing import Contender, prepare, race, wall_seconds
from tightbit.cli._bench.plan import Case
from tightbit.cli._terminal import first_line

_OURS = "tightbit"


class Entry(NamedTuple):
    contender: Contender
    is_right: Callable[[Any], bool] | None = None
    """Judges the timed result. A floor has none."""

    def passed(self) -> bool:
        return self.is_right is None or self.is_right(self.contender.result)


Baselines = dict[str, Entry | str]
"""By name. Text in place of one says why it is left out."""


@dataclass(frozen=True)
class Measurement:
    case: Case
    kernel: Explanation | None
    seconds: float
    correct: bool
    baselines: dict[str, float]
    """The seconds of each baseline that ran."""
    absent: dict[str, str]
    """Why each of the others did not."""

    def speed(self, baseline: str) -> float:
        """Above 1, ours is the faster."""
        return self.baselines[baseline] / self.seconds


def measure(
    case: Case,
    device: torch.device,
    ours: Entry,
    baselines: Baselines,
    kernel: Explanation | None = None,
) -> Measurement:
    absent = {name: entry for name, entry in baselines.items() if isinstance(entry, str)}
    entries = {name: entry for name, entry in baselines.items() if isinstance(entry, Entry)}
    samplers = {_OURS: prepare(ours.contender, device)}
    for name, entry in entries.items():
        try:
            samplers[name] = prepare(entry.contender, device)
        except (RuntimeError, ValueError) as error:
            absent[name] = first_line(error)
            _check_device(device, name)
    seconds = race(samplers)
    for name, entry in entries.items():
        if name in seconds and not entry.passed():
            del seconds[name]
            absent[name] = "its result was wrong"
    return Measurement(case, kernel, seconds.pop(_OURS), ours.passed(), seconds, absent)


def _check_device(device: torch.device, baseline: str) -> None:
    """After a fault in a kernel, nothing more can run on that GPU in this process."""
    try:
        wall_seconds(lambda: None, device)
    except RuntimeError as error:
        raise RuntimeError(f"{baseline} left the GPU unusable: {first_line(error)}") from error


def random_floats(rows: int, columns: int, device: torch.device) -> torch.Tensor:
    return torch.randn(rows, columns, dtype=torch.bfloat16, device=device)


def random_bytes(count: int, device: torch.device) -> torch.Tensor:
    return torch.randint(256, (count,), dtype=torch.uint8, device=device)
