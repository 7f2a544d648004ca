"""The kernels and configurations that can run a product, and the one that will."""

import json
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from tightbit._native.descriptor import extend
from tightbit._native.library import ops, typed
from tightbit._native.linear import run_linear


@dataclass(frozen=True)
class Explanation:
    """How one call of `linear` would run."""

    kernel: str
    target: str
    """The instruction set."""
    configuration: str
    reason: str
    generic: bool
    """True for the generic kernel, which is correct for every pair of operands but slow."""
    workspace_bytes: int
    measured: bool = False
    """True if `tune` found this choice, in this process or an earlier one."""

    def __str__(self) -> str:
        origin = ", chosen by tuning" if self.measured else ""
        return f"{self.kernel} on {self.target} ({self.configuration}{origin}): {self.reason}"


class Plan(NamedTuple):
    """How the op sees one set of arguments."""

    choices: list[Explanation]
    """Every way to run it, by the descriptor's `choice`. The untuned choice is first."""
    measured: int | None
    """The index of the choice that tuning gives it."""
    slot: dict[str, Any]
    """Its place in the tuning table."""

    def explanation(self) -> Explanation:
        if self.measured is None:
            return self.choices[0]
        return replace(self.choices[self.measured], measured=True)


def plan(arguments: tuple[Any, ...], target: str = "") -> Plan:
    """With a target's name: only the untuned choice there, for a packed weight."""
    try:
        answer = json.loads(ops._explain(target, *arguments))
    except RuntimeError as error:
        raise typed(error) from None
    entries = [Explanation(**entry) for entry in answer["choices"]]
    return Plan(entries, None if answer["measured"] < 0 else answer["measured"], answer["slot"])


def choices(arguments: tuple[Any, ...], target: str = "") -> list[Explanation]:
    return plan(arguments, target).choices


def run_choice(arguments: tuple[Any, ...], index: int) -> torch.Tensor:
    """Run one of `choices`, whatever the tuning."""
    x, w, descriptor, *others = arguments
    return run_linear(x, w, extend(descriptor, choice=index), *others)
