"""One case: ours and its baselines, timed together and then checked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tightbit import Explanation
from tightbit._tuning.timing import (
    THOROUGH,
    Contender,
    Effort,
    Sampler,
    prepare,
    race,
    wall_seconds,
)
from tightbit.cli._bench.plan import Case
from tightbit.cli._terminal import first_line

_OURS = "tightbit"
TORCH = "bf16 linear"
WRONG_RESULT = "its result was wrong"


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
    others, failures = prepare_each(entries, device)
    absent |= failures
    seconds = race(samplers | others)
    for name, entry in entries.items():
        if name in seconds and not entry.passed():
            del seconds[name]
            absent[name] = WRONG_RESULT
    return Measurement(case, kernel, seconds.pop(_OURS), ours.passed(), seconds, absent)


def prepare_each(
    entries: dict[str, Entry], device: torch.device, effort: Effort = THOROUGH
) -> tuple[dict[str, Sampler], dict[str, str]]:
    """The samplers of those that run, and why the others do not."""
    samplers, failures = {}, {}
    for name, entry in entries.items():
        try:
            samplers[name] = prepare(entry.contender, device, effort)
        except Exception as error:
            failures[name] = first_line(error)
            check_device(device, name)
    return samplers, failures


class DeviceLost(RuntimeError):
    """After a fault in a kernel, nothing more can run on that GPU in this process."""


def check_device(device: torch.device, suspect: str) -> None:
    try:
        wall_seconds(lambda: None, device)
    except RuntimeError as error:
        raise DeviceLost(f"{suspect} left the GPU unusable: {first_line(error)}") from error


def random_floats(rows: int, columns: int, device: torch.device) -> torch.Tensor:
    return torch.randn(rows, columns, dtype=torch.bfloat16, device=device)


def random_bytes(count: int, device: torch.device) -> torch.Tensor:
    return torch.randint(256, (count,), dtype=torch.uint8, device=device)
