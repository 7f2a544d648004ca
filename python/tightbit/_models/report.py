"""Accounts for the weights that stay in floats."""

import logging
import warnings
from typing import NamedTuple

from torch.nn import Module

from tightbit._models.fallback import FallbackWarning
from tightbit._models.messages import first_names
from tightbit._models.selection import (
    ADAPTER,
    HEAD,
    ODD_WIDTH,
    OTHER_TABLE,
    ROUTER,
    SKIPPED,
    TABLE,
    Selection,
)
from tightbit._models.ties import tie_groups

_LARGE = 0.01
"""Of the model's weights."""
_USUAL = (ADAPTER, HEAD, TABLE, OTHER_TABLE, ROUTER)
_NAMED_WEIGHTS = 3

logger = logging.getLogger("tightbit")


class FloatWeightsWarning(UserWarning):
    """More stays in floats than the options suggest."""


class Kept(NamedTuple):
    reason: str
    names: list[str]
    weights: int
    share: float

    def __str__(self) -> str:
        return f"{self.share:.1%}, {self.reason} ({first_names(self.names, _NAMED_WEIGHTS)})"


def account(model: Module, selection: Selection) -> list[Kept]:
    """By reason, the largest first. A tied weight counts once."""
    groups = tie_groups(model)
    sizes = {name: p.numel() for name, p in model.named_parameters(remove_duplicate=False)}
    total = sum(sizes[name] for name, group in groups.items() if name == group[0])
    names: dict[str, list[str]] = {}
    for name, reason in selection.kept.items():
        if name == next(each for each in groups[name] if each in selection.kept):
            names.setdefault(reason, []).append(name)
    rows = []
    for reason, members in names.items():
        weights = sum(sizes[name] for name in members)
        largest_first = sorted(members, key=lambda name: -sizes[name])
        rows.append(Kept(reason, largest_first, weights, weights / max(total, 1)))
    return sorted(rows, key=lambda row: -row.weights)


def report(op: str, model: Module, selection: Selection, stacklevel: int = 3) -> None:
    """The account is a warning if it may surprise, and is otherwise logged."""
    if selection.fallbacks is not None:
        warnings.warn(f"tightbit.{op}: {selection.fallbacks}", FallbackWarning, stacklevel)
    rows = account(model, selection)
    if not rows:
        return
    share = sum(row.share for row in rows)
    text = f"tightbit.{op}: {share:.1%} of the weights stay in floats: {'; '.join(map(str, rows))}"
    # The warning on fallbacks has named those of an odd width.
    unasked = [row for row in rows if row.reason not in (SKIPPED, ODD_WIDTH)]
    unusual = sum(row.share for row in unasked if row.reason not in _USUAL)
    if unusual >= _LARGE or sum(row.share for row in unasked) > 1 / 2:
        warnings.warn(text, FloatWeightsWarning, stacklevel)
    else:
        logger.info(text)
