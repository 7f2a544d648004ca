"""Speeds over a group of cases."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from tightbit.cli._bench.measure import Measurement
from tightbit.cli._bench.plan import CONVERSIONS, EXPERTS, PRODUCTS


@dataclass(frozen=True)
class Summary:
    """Our speed as a multiple of one baseline's, over the cases that the baseline ran."""

    group: str
    operands: str
    m: list[int]
    baseline: str
    mean: float
    """Geometric."""
    worst: float
    worst_case: str
    correct: bool

    @property
    def heading(self) -> str:
        return f"{self.group} M={','.join(map(str, self.m))}" if self.m else self.group


def summarize(measurements: Sequence[Measurement], split_by_tokens: bool) -> list[Summary]:
    """Figures are split by M where they turn from memory-bound within one group."""
    groups: dict[tuple[int, int, str, str], list[Measurement]] = defaultdict(list)
    for item in measurements:
        order = (*CONVERSIONS, *PRODUCTS, EXPERTS).index(item.case.group)
        tokens = (item.case.tokens or 0) if split_by_tokens else 0
        for baseline in item.baselines:
            groups[order, tokens, item.case.operands, baseline].append(item)
    keys = sorted(groups, key=lambda key: key[:2])
    return [_summary(groups[key], baseline=key[3]) for key in keys]


def _summary(items: list[Measurement], baseline: str) -> Summary:
    worst = min(items, key=lambda item: item.speed(baseline))
    return Summary(
        group=worst.case.group,
        operands=worst.case.operands,
        m=sorted({item.case.tokens for item in items if item.case.tokens is not None}),
        baseline=baseline,
        mean=geometric_mean(item.speed(baseline) for item in items),
        worst=worst.speed(baseline),
        worst_case=worst.case.size,
        correct=all(item.correct for item in items),
    )
