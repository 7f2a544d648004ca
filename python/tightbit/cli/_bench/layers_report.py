"""The speeds of default layers, by format and band, as tables and as JSON."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from statistics import geometric_mean

from tightbit.cli._bench.layers import NOT_RUN, Case
from tightbit.cli._bench.report import WRONG
from tightbit.cli._machine import Machine
from tightbit.cli._terminal import MICROSECONDS, new_table, show, show_json

_MOST_FAILURES_SHOWN = 20


@dataclass(frozen=True)
class Mean:
    mean: float
    """Geometric."""
    cases: int
    correct: bool

    def __str__(self) -> str:
        return f"{self.mean:.2f}x ({self.cases})" if self.correct else WRONG


@dataclass(frozen=True)
class Row:
    """One format's speed as a multiple of one baseline's, over the cases that both ran."""

    baseline: str
    shapes: str
    """"all" or "held out"."""
    format: str
    bands: dict[str, Mean]
    worst: float
    worst_case: str


def summarize(cases: Sequence[Case]) -> list[Row]:
    timed = [case for case in cases if case.seconds is not None]
    rows = []
    for baseline in dict.fromkeys(name for case in timed for name in case.baselines):
        both = [case for case in timed if baseline in case.baselines]
        for shapes, chosen in (("all", both), ("held out", [c for c in both if c.shape.held_out])):
            groups = _grouped(chosen, lambda case: case.format)
            formats = (format for format in _formats(cases) if format in groups)
            rows += [_row(groups[format], baseline, shapes) for format in formats]
    return rows


def _formats(cases: Sequence[Case]) -> list[str]:
    """In the order that was asked for, which a shape that all of them can hold shows."""
    races = _grouped(cases, lambda case: case.size).values()
    return list(dict.fromkeys(case.format for case in (*max(races, key=len), *cases)))


def _row(cases: list[Case], baseline: str, shapes: str) -> Row:
    bands = {
        band: Mean(
            geometric_mean(case.speed(baseline) for case in items),
            len(items),
            all(case.correct for case in items),
        )
        for band, items in _by_band(cases).items()
    }
    worst = min(cases, key=lambda case: case.speed(baseline))
    return Row(baseline, shapes, worst.format, bands, worst.speed(baseline), worst.size)


def _by_band(cases: Sequence[Case]) -> dict[str, list[Case]]:
    return _grouped(sorted(cases, key=lambda case: case.tokens), lambda case: case.band)


def _grouped(cases: Sequence[Case], key: Callable[[Case], str]) -> dict[str, list[Case]]:
    groups = defaultdict(list)
    for case in cases:
        groups[key(case)].append(case)
    return groups


def print_tables(machine: Machine, seed: int, cases: Sequence[Case]) -> None:
    show(
        f"{machine}, seed {seed}",
        "Speed of default layers on bf16 input: geometric mean (number of cases).",
    )
    bands = list(_by_band(cases))
    tables: dict[str, list[Row]] = defaultdict(list)
    for row in summarize(cases):
        tables[f"Over {row.baseline}, {row.shapes} shapes"].append(row)
    for title, rows in tables.items():
        table = new_table(["M"], [*bands, "worst", "at"])
        for row in rows:
            means = (str(row.bands.get(band, "")) for band in bands)
            table.add_row(row.format, *means, f"{row.worst:.2f}x", row.worst_case)
        show("", title, table)

    gaps = dict.fromkeys(f"n/a, {name}: {why}" for c in cases for name, why in c.absent.items())
    failed = [f"{case}: {case.failure}" for case in cases if case.failure not in (None, NOT_RUN)]
    notes = [*gaps, *failed[:_MOST_FAILURES_SHOWN]]
    if len(failed) > _MOST_FAILURES_SHOWN:
        notes.append(f"{len(failed) - _MOST_FAILURES_SHOWN} more failed: --json has them all")
    if not_run := sum(case.failure == NOT_RUN for case in cases):
        notes.append(f"The run ended before {not_run} of its {len(cases)} cases")
    if notes:
        show("", *notes)


def print_json(machine: Machine, seed: int, cases: Sequence[Case]) -> None:
    items = [
        {
            **case.shape._asdict(),
            "m": case.tokens,
            "band": case.band,
            "format": case.format,
            "activations": case.activations,
            "kernel": case.kernel and asdict(case.kernel),
            "microseconds": case.seconds and case.seconds * MICROSECONDS,
            "correct": case.correct,
            "failure": case.failure,
            "baselines": {
                name: {
                    "microseconds": seconds * MICROSECONDS,
                    "speed": case.seconds and case.speed(name),
                }
                for name, seconds in case.baselines.items()
            },
            "absent": case.absent,
        }
        for case in cases
    ]
    summary = list(map(asdict, summarize(cases)))
    show_json({"machine": asdict(machine), "seed": seed, "cases": items, "summary": summary})
