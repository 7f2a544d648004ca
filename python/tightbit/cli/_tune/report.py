"""What tuning gained, as a table and as JSON."""

from dataclasses import dataclass
from typing import Any

from tightbit import Explanation, Tuning
from tightbit.cli._machine import Machine
from tightbit.cli._terminal import MICROSECONDS, microseconds, new_table, show, show_json
from tightbit.cli._tune.layers import Shape


@dataclass(frozen=True)
class Layer:
    shape: Shape
    count: int
    """How many of the model's layers have this shape."""
    format: str
    """The checkpoint's, the one that was asked for, or that one's fallback."""
    activations: str
    results: list[Tuning]


@dataclass(frozen=True)
class Report:
    model: str
    format: str | None
    """None for a checkpoint's own formats."""
    dtype: str
    machine: Machine
    file: str | None
    """None if the file is switched off."""
    layers: list[Layer]
    untuned_experts: int
    """The number of layers of experts."""

    def totals(self) -> dict[int, tuple[float, float]]:
        """For each M, the seconds of one call of every layer: untuned, and tuned."""
        totals: dict[int, tuple[float, float]] = {}
        for layer in self.layers:
            for result in layer.results:
                before, after = totals.get(result.batch_size, (0.0, 0.0))
                totals[result.batch_size] = (
                    before + layer.count * result.untuned_seconds,
                    after + layer.count * result.seconds,
                )
        return totals


def print_table(report: Report) -> None:
    table = new_table(["N x K", "new choice"], ["M", "untuned µs", "tuned µs", "gain"])

    def add(label: str, choice: str, tokens: int, before: float, after: float) -> None:
        gain = f"{before / after:.2f}x" if after < before else ""
        table.add_row(label, choice, str(tokens), microseconds(before), microseconds(after), gain)

    is_mixed = len({layer.format for layer in report.layers}) > 1
    for layer in report.layers:
        title = "{}x{}".format(*layer.shape) + f" {layer.format}" * is_mixed
        for result in layer.results:
            label = title if result is layer.results[0] else ""
            chosen = result.chosen
            choice = f"{chosen.kernel} {chosen.configuration}" if chosen.measured else ""
            add(label, choice, result.batch_size, result.untuned_seconds, result.seconds)
        table.add_section()
    for row, (tokens, seconds) in enumerate(report.totals().items()):
        add("" if row else "all layers", "", tokens, *seconds)

    results = [result for layer in report.layers for result in layer.results]
    wins = sum(result.chosen.measured for result in results)
    formats = " and ".join(sorted({layer.format for layer in report.layers}))
    activations = " and ".join(sorted({layer.activations for layer in report.layers}))
    where = "TIGHTBIT_TUNING is off, so nothing was saved."
    experts = f"The experts of {report.untuned_experts} layers are not tuned."
    show(
        f"{report.model} in {report.dtype}",
        f"{formats} weights, {activations} activations",
        str(report.machine),
        "",
        table,
        "",
        f"A faster choice was found in {wins} of {len(results)} cases.",
        *([experts] if report.untuned_experts else []),
        where if report.file is None else f"The tuning file is {report.file}",
    )


def print_json(report: Report) -> None:
    def timed(choice: Explanation, seconds: float) -> dict[str, Any]:
        return {
            "kernel": choice.kernel,
            "configuration": choice.configuration,
            "microseconds": seconds * MICROSECONDS,
        }

    cases = [
        {
            "m": result.batch_size,
            "n": layer.shape[0],
            "k": layer.shape[1],
            "layers": layer.count,
            "format": layer.format,
            "activations": layer.activations,
            "candidates": result.candidates,
            "untuned": timed(result.untuned, result.untuned_seconds),
            "tuned": timed(result.chosen, result.seconds),
            "gain": result.untuned_seconds / result.seconds,
        }
        for layer in report.layers
        for result in layer.results
    ]
    show_json(
        {
            "model": report.model,
            "format": report.format,
            "dtype": report.dtype,
            "machine": vars(report.machine),
            "file": report.file,
            "cases": cases,
            "untuned_experts": report.untuned_experts,
            "totals": [{"m": m, "gain": old / new} for m, (old, new) in report.totals().items()],
        }
    )
