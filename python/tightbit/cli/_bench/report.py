"""The measurements as tables, as JSON and as a chart."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from tightbit.cli._bench.measure import Measurement
from tightbit.cli._bench.summary import Summary
from tightbit.cli._machine import Machine
from tightbit.cli._plot import new_figure, save_figure
from tightbit.cli._terminal import MICROSECONDS, microseconds, new_table, show, show_json

WRONG = "WRONG"


def print_tables(
    machine: Machine, measurements: Sequence[Measurement], summaries: Sequence[Summary]
) -> None:
    show(str(machine), "Microseconds a call, and our speed as a multiple of each baseline's.")
    sections: dict[str, list[Measurement]] = defaultdict(list)
    for item in measurements:
        sections[item.case.group if item.case.tokens is None else item.case.operands].append(item)
    for title, items in sections.items():
        _print_section(title, sorted(items, key=lambda item: item.case.tokens or 0))

    table = new_table(["Summary", "operands", "against"], ["mean", "worst"])
    previous = None
    for row in summaries:
        repeats = previous == (row.heading, row.operands)
        previous = (row.heading, row.operands)
        figures = [f"{speed:.2f}x" if row.correct else WRONG for speed in (row.mean, row.worst)]
        table.add_row(*(("", "") if repeats else previous), row.baseline, *figures)
    show("", table)


def _print_section(title: str, items: list[Measurement]) -> None:
    """A table of cases, then the key to its kernels and the reasons for its gaps."""
    names = list(dict.fromkeys(name for item in items for name in (*item.baselines, *item.absent)))
    is_product = items[0].kernel is not None
    labels = ["N x K", "kernel"] if is_product else ["operand", "shape"]
    is_block = items[0].case.mixture is not None
    labels = ["E x k x H x I"] if is_block else labels
    table = new_table(labels, ["ours", *(["TFLOPS"] if is_block else []), *names])
    kernels: dict[str, str] = {}
    for item in items:
        cells = [item.case.size] if is_block else [item.case.operands, item.case.size]
        if item.kernel is not None:
            kernel = f"{item.kernel.kernel} on {item.kernel.target} ({item.kernel.configuration})"
            cells = [item.case.size, kernels.setdefault(kernel, f"[{len(kernels) + 1}]")]
        cells.append(microseconds(item.seconds) if item.correct else WRONG)
        if (speed := _teraflops(item)) is not None:
            cells.append(f"{speed:.3g}")
        table.add_row(*cells, *(_baseline_cell(item, name) for name in names))
    gaps = dict.fromkeys(f"n/a, {name}: {why}" for i in items for name, why in i.absent.items())
    show("", title, table, *(f"{mark} {kernel}" for kernel, mark in kernels.items()), *gaps)


def _teraflops(item: Measurement) -> float | None:
    """Of a block of experts, whose three projections are equally large."""
    if (mixture := item.case.mixture) is None:
        return None
    rows = (item.case.tokens or 0) * mixture.slots
    return 2 * rows * 3 * mixture.hidden * mixture.width / item.seconds / 1e12


def _baseline_cell(item: Measurement, name: str) -> str:
    if name not in item.baselines:
        return "n/a" if name in item.absent else ""
    return f"{microseconds(item.baselines[name])} {item.speed(name):.2f}x"


def print_json(
    machine: Machine, measurements: Sequence[Measurement], summaries: Sequence[Summary]
) -> None:
    cases = [
        {
            "group": item.case.group,
            "format": item.case.pair.w.format,
            "block": item.case.pair.w.block_name,
            "operands": item.case.operands,
            "activations": item.case.activations,
            "activation_block": item.case.pair.x and item.case.pair.x.block_name,
            "m": item.case.tokens,
            "shape": item.case.mixture or item.case.shape,
            "kernel": item.kernel and asdict(item.kernel),
            "microseconds": item.seconds * MICROSECONDS,
            "correct": item.correct,
            "baselines": {
                name: {"microseconds": seconds * MICROSECONDS, "speed": item.speed(name)}
                for name, seconds in item.baselines.items()
            },
            "absent": item.absent,
        }
        for item in measurements
    ]
    show_json({"machine": asdict(machine), "cases": cases, "summary": list(map(asdict, summaries))})


def plot(machine: Machine, summaries: Sequence[Summary], path: Path) -> None:
    """A panel for each group, with a bar from 1x for each row of the summary.

    The axis is logarithmic, so that one slow baseline does not flatten the other bars.
    """
    panels: dict[str, list[Summary]] = defaultdict(list)
    for row in summaries:
        panels[row.group].append(row)
    heights = [len(rows) + 3 for rows in panels.values()]
    figure = new_figure(f"tightbit on {machine}", 9, 1 + 0.2 * sum(heights))
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    baselines = list(dict.fromkeys(row.baseline for row in summaries))
    for axes, (group, rows) in zip(grid[:, 0], panels.items(), strict=True):
        places = range(len(rows))
        colors = [f"C{baselines.index(row.baseline)}" for row in rows]
        axes.barh(places, [row.mean - 1 for row in rows], left=1, color=colors, alpha=0.75)
        for place, row in enumerate(rows):
            # To the right of the bar and of 1x, where no tick is.
            label = f" {row.mean:.2f}x" if row.correct else f" {WRONG}"
            axes.text(max(row.mean, 1), place, label, va="center", fontsize=8)
        axes.plot([row.worst for row in rows], places, "k|")
        axes.axvline(1, color="gray", linewidth=0.8, zorder=0)
        names = [
            f"{row.heading.removeprefix(group)}  {row.operands} / {row.baseline}" for row in rows
        ]
        axes.set_yticks(places, names, fontsize=8)
        axes.set_ylim(len(rows) - 0.4, -0.6)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.set_xlim(
            min(1, *(row.worst for row in rows)) / 2, max(1, *(row.mean for row in rows)) * 2
        )
        axes.set_title(group, loc="left", fontsize=10)
    grid[-1, 0].set_xlabel("Speed over the baseline's. Bar: geometric mean. Tick: worst case")
    save_figure(figure, path)
