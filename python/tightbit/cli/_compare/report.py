"""The comparison as a table, as JSON and as a chart."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tightbit.cli._compare.verdict import Row, Verdict
from tightbit.cli._machine import Machine
from tightbit.cli._plot import new_figure, save_figure
from tightbit.cli._terminal import new_table, show, show_json

_MEGABYTE = 1e6
_TRADE_INCHES = 3.5


@dataclass(frozen=True)
class Comparison:
    model: str
    dtype: str
    text: str | None
    """The file, or None for the built-in text."""
    scored_tokens: int
    machine: Machine
    rows: list[Row]
    """The original comes first."""
    recommendation: Verdict


def print_table(result: Comparison) -> None:
    table = new_table(
        ["format", "activations"],
        ["size\nMB", "perplexity", "change", "KL", "prefill\ntok/s", "decode\ntok/s"],
    )
    original = result.rows[0]
    for row in result.rows:
        table.add_row(
            row.format,
            "\n".join(row.activations),
            _figure(row.size_bytes / _MEGABYTE),
            f"{row.perplexity:.2f}" if row.perplexity < 1e6 else f"{row.perplexity:.1e}",
            "" if row is original else f"{row.perplexity / original.perplexity - 1:+.1%}",
            "" if row is original else f"{row.kl_divergence:.4f}",
            _figure(row.prefill_tokens_per_second),
            _figure(row.decode_tokens_per_second),
            style="bold" if row.format == result.recommendation.format else None,
        )
    show(
        f"{result.model} in {result.dtype}",
        str(result.machine),
        f"{result.scored_tokens} tokens of {result.text or 'the built-in text'}",
        "",
        table,
        *dict.fromkeys(f"{row.fallback}." for row in result.rows if row.fallback),
        "",
        result.recommendation.text,
    )
    if result.recommendation.command is not None:
        # On one line, however narrow the terminal, so that it can be copied.
        print(result.recommendation.command)


def print_json(result: Comparison) -> None:
    """JSON has no NaN or infinity: such a figure is null."""

    def finite(fields: list[tuple[str, object]]) -> dict[str, object]:
        return {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in fields
        }

    show_json(asdict(result, dict_factory=finite))


def plot(result: Comparison, path: Path) -> None:
    """A panel for each figure. The original is gray, and a recommended format green."""
    rows = result.rows
    panels = {
        "Size, MB": [row.size_bytes / _MEGABYTE for row in rows],
        "Perplexity": [row.perplexity for row in rows],
        "KL divergence": [row.kl_divergence for row in rows],
        "Prefill, tokens/s": [row.prefill_tokens_per_second for row in rows],
        "Decode, tokens/s": [row.decode_tokens_per_second for row in rows],
    }
    chosen = result.recommendation.format
    colors = ["gray", *("C2" if row.format == chosen else "C0" for row in rows[1:])]
    height = 1.6 + 0.35 * len(rows)
    figure = new_figure(f"{result.model}\n{result.machine}", 12, height + _TRADE_INCHES)
    above, below = figure.subfigures(2, 1, height_ratios=[height, _TRADE_INCHES])  # type: ignore[misc]
    grid = above.subplots(1, len(panels), sharey=True)
    for axes, (title, values) in zip(grid, panels.items(), strict=True):
        lengths = [value if math.isfinite(value) else 0 for value in values]
        bars = axes.barh([row.format for row in rows], lengths, color=colors)
        axes.bar_label(bars, [_figure(value) for value in values], padding=3, fontsize=9)
        axes.set_xlim(0, 1.35 * max(lengths) or 1)
        axes.set_xticks([])
        axes.set_title(title, loc="left", fontsize=10)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    grid[0].invert_yaxis()
    _plot_trade(below.subplots(), rows[1:], colors[1:])
    figure.supxlabel(result.recommendation.text, fontsize=10)
    save_figure(figure, path)


def _plot_trade(axes: Any, rows: list[Row], colors: list[str]) -> None:
    """Quality against size. A line joins the rows that no smaller one beats."""
    best: list[tuple[float, float]] = []
    for row, color in sorted(zip(rows, colors, strict=True), key=lambda pair: pair[0].size_bytes):
        if 0 < row.kl_divergence < math.inf:
            point = (row.size_bytes / _MEGABYTE, row.kl_divergence)
            axes.scatter(*point, color=color, zorder=2)
            label = {"xytext": (5, 3), "textcoords": "offset points", "parse_math": False}
            axes.annotate(row.format, point, fontsize=9, **label)
            if not best or point[1] < best[-1][1]:
                best = [*(each for each in best if each[0] < point[0]), point]
    if best:
        axes.plot(*zip(*best, strict=True), color="lightgray", zorder=1)
        axes.set_yscale("log")
    axes.set(xlabel="Size, MB", ylabel="KL divergence")
    axes.margins(0.1)
    axes.spines[["top", "right"]].set_visible(False)


def _figure(value: float) -> str:
    """Three significant digits, or all the whole ones."""
    return f"{value:.0f}" if value >= 99.95 or value == 0 else f"{value:#.3g}"
