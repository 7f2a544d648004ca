"""The options of `tightbit bench`, and its loop."""

from collections.abc import Iterator, Sequence
from itertools import groupby, product
from typing import Annotated

import torch
import typer

from tightbit._native.formats import BY_NAME
from tightbit.cli._bench import plan, report
from tightbit.cli._bench.conversions import time_conversion
from tightbit.cli._bench.measure import Measurement
from tightbit.cli._bench.products import Weights, time_product
from tightbit.cli._bench.summary import summarize
from tightbit.cli._machine import describe
from tightbit.cli._options import (
    DeviceOption,
    JsonOption,
    PlotOption,
    choose,
    list_option,
    parse_counts,
    parse_pair,
    select_device,
    split_list,
)
from tightbit.cli._plot import check_plot_path
from tightbit.cli._terminal import CommandError, first_line, progress

_GROUPS = (*plan.CONVERSIONS, *plan.PRODUCTS)


def bench(
    device: DeviceOption = None,
    groups: Annotated[str | None, list_option("--groups", f"Of {', '.join(_GROUPS)}.")] = None,
    formats: Annotated[str | None, list_option("--formats", "Formats of the weight.")] = None,
    blocks: Annotated[
        str | None, list_option("--blocks", "What shares a weight scale, as in row,128x128.")
    ] = None,
    activations: Annotated[
        str | None, list_option("--activations", "Only products with these, as in bf16,int8.")
    ] = None,
    tokens: Annotated[
        str | None, list_option("--m", "Only products, with these token counts, as in 1,16.")
    ] = None,
    shapes: Annotated[
        str | None, list_option("--shapes", "Any weight shapes, N x K, as in 4096x4096.")
    ] = None,
    compiled: Annotated[
        bool, typer.Option("--compiled", help="Only FP8 quantization, beside torch.compile.")
    ] = False,
    threads: Annotated[int, typer.Option(min=1, max=1024, help="Threads on a CPU.")] = 2,
    as_json: JsonOption = False,
    plot: PlotOption = None,
) -> None:
    """Time each kernel beside torch's and beside the speed of memory.

    Lists have commas between their items. Every timed result is checked.
    """
    info = select_device(device)
    where = torch.device(info.device)
    names = [] if formats is None else choose("--formats", formats, BY_NAME)
    sizes = [] if shapes is None else [_shape(item) for item in split_list("--shapes", shapes)]
    for name, size in product(names, sizes):
        if not plan.holds(name, size):
            raise CommandError(
                f"{name} needs K to be a multiple of {BY_NAME[name].block_size}, got {size[1]}"
            )
    counts = None if tokens is None else parse_counts("--m", tokens)
    names = names or list(plan.DEFAULT_FORMATS)
    if compiled:
        cases = plan.compiler_cases(where.type, names, sizes)
        if counts or not cases:
            raise CommandError(
                "--compiled times quantization to FP8: name such a format, and no --m"
            )
    else:
        cases = list(plan.all_cases(where.type, names, sizes, counts))
    cases = _narrow(cases, "--groups", groups, [case.group for case in cases])
    cases = _narrow(cases, "--blocks", blocks, [case.pair.w.block_name for case in cases])
    cases = _narrow(cases, "--activations", activations, [case.activations for case in cases])
    check_plot_path(plot)
    if where.type == "cpu":
        torch.set_num_threads(threads)

    measurements: list[Measurement] = []
    failure = None
    try:
        for measurement in _run(cases, where):
            measurements.append(measurement)
    except (RuntimeError, ValueError) as error:
        failure = f"{cases[len(measurements)]} failed: {first_line(error)}"

    if measurements:
        machine = describe(info)
        summaries = summarize(measurements, split_by_tokens=where.type == "cpu")
        (report.print_json if as_json else report.print_tables)(machine, measurements, summaries)
        if plot is not None and summaries:
            report.plot(machine, summaries, plot)
    if failure is not None:
        raise CommandError(failure)
    if wrong := [item.case for item in measurements if not item.correct]:
        raise CommandError(f"wrong results in {len(wrong)} of {len(cases)} cases, first {wrong[0]}")


def _run(cases: list[plan.Case], device: torch.device) -> Iterator[Measurement]:
    torch.manual_seed(0)
    with progress(len(cases)) as advance:
        for _, neighbours in groupby(cases, lambda case: (case.pair, case.shape)):
            weights = None
            for case in neighbours:
                advance(str(case))
                if case.tokens is None:
                    yield time_conversion(case, device)
                else:
                    weights = weights or Weights(case.pair, case.shape, device)
                    yield time_product(case, weights)


def _narrow(
    cases: list[plan.Case], option: str, text: str | None, values: Sequence[str | None]
) -> list[plan.Case]:
    """The cases whose value the option lists. Every item of the list must select something."""
    if text is None:
        return cases
    wanted = split_list(option, text)
    present = [value for value in dict.fromkeys(values) if value is not None]
    for name in wanted:
        if name not in present:
            raise CommandError(
                f"{option} {name!r} selects nothing: with this device and these options, "
                f"the choice is {', '.join(present) or 'empty'}"
            )
    return [case for case, value in zip(cases, values, strict=True) if value in wanted]


def _shape(text: str) -> plan.Shape:
    return parse_pair(text, "--shapes takes positive sizes N x K, as in 4096x4096")
