"""Chooses one option for each item, for the least total cost within a total size."""

from collections.abc import Sequence
from typing import NamedTuple


class Option(NamedTuple):
    format: str
    size: float
    cost: float


def choose(items: Sequence[Sequence[Option]], budget: float) -> list[Option]:
    """From the smallest of each, takes the upgrade that gains most for its size, while any fits."""
    chosen = [min(options, key=lambda each: (each.size, each.cost)) for options in items]
    room = budget - sum(each.size for each in chosen)

    def best_step(index: int) -> tuple[float, Option]:
        now = chosen[index]
        steps = (
            ((now.cost - each.cost) / (each.size - now.size), each)
            for each in items[index]
            if 0 < each.size - now.size <= room
        )
        return max(steps, default=(0.0, now))

    steps = list(map(best_step, range(len(items))))
    while steps:
        index = max(range(len(steps)), key=lambda i: steps[i][0])
        gain, option = steps[index]
        if gain <= 0:
            break
        if (growth := option.size - chosen[index].size) <= room:
            room -= growth
            chosen[index] = option
        steps[index] = best_step(index)
    return chosen
