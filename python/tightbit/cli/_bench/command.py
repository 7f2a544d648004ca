"""The options of `tightbit bench`, and its loop."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, product
from typing import Annotated

import torch
import typer

from tightbit._native.formats import BY_NAME
from tightbit.checkpoints._errors import require_extra
from tightbit.cli._bench import layers, layers_report, plan, report, whole_model
from tightbit.cli._bench.conversions import time_conversion
from tightbit.cli._bench.experts import Stacks, time_block
from tightbit.cli._bench.measure import Measurement
from tightbit.cli._bench.model_shapes import LayerShape
from tightbit.cli._bench.products import Weights, time_product
from tightbit.cli._bench.summary import summarize
from tightbit.cli._machine import Machine, describe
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

_GROUPS = (*plan.CONVERSIONS, *plan.PRODUCTS, plan.EXPERTS, whole_model.GROUP)
_MODELS = "models"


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
        str | None,
        list_option(
            "--shapes",
            "Any weight shapes, N x K, as in 4096x4096. "
            f"Or {_MODELS}, for default layers on the shapes of published models. "
            f"For {plan.EXPERTS}, E x k x H x I. "
            f"For {whole_model.GROUP}, of {', '.join(whole_model.MODELS)}.",
        ),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(help=f"Draws each M of --shapes {_MODELS}. By default 0.")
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
    counts = None if tokens is None else parse_counts("--m", tokens)
    if where.type == "cpu":
        torch.set_num_threads(threads)
    others = {
        "--blocks": blocks,
        "--activations": activations,
        "--compiled": compiled or None,
        "--plot": plot,
    }
    if groups is not None and groups.strip() == whole_model.GROUP:
        _refuse(others | {"--m": tokens, "--seed": seed}, f"--groups {whole_model.GROUP}")
        models = [] if shapes is None else choose("--shapes", shapes, whole_model.MODELS)
        _bench_models(describe(info), models, names, as_json)
        return
    if layer_shapes := _layer_shapes(shapes):
        _refuse({"--groups": groups} | others, f"--shapes {_MODELS}")
        names = names or list(layers.DEFAULT_FORMATS)
        _bench_layers(describe(info), layer_shapes, names, counts, seed or 0, as_json)
        return
    if seed is not None:
        raise CommandError(f"--seed needs --shapes {_MODELS}")
    times_experts = groups is not None and plan.EXPERTS in split_list("--groups", groups)
    if times_experts and not compiled:
        cases = _expert_cases(where.type, names, shapes, counts)
    else:
        cases = _dense_cases(where.type, names, shapes, counts, compiled)
    cases = _narrow(cases, "--groups", groups, [case.group for case in cases])
    cases = _narrow(cases, "--blocks", blocks, [case.pair.w.block_name for case in cases])
    cases = _narrow(cases, "--activations", activations, [case.activations for case in cases])
    check_plot_path(plot)

    measurements: list[Measurement] = []
    failure = None
    try:
        for measurement in _run(cases, where):
            measurements.append(measurement)
    except (RuntimeError, ValueError) as error:
        failure = f"{cases[len(measurements)]} failed: {first_line(error)}"

    if measurements:
        machine = describe(info)
        summaries = summarize(measurements, split_by_tokens=where.type == "cpu" or times_experts)
        (report.print_json if as_json else report.print_tables)(machine, measurements, summaries)
        if plot is not None and summaries:
            report.plot(machine, summaries, plot)
    if failure is not None:
        raise CommandError(failure)
    if wrong := [item.case for item in measurements if not item.correct]:
        raise CommandError(f"wrong results in {len(wrong)} of {len(cases)} cases, first {wrong[0]}")


def _refuse(options: Mapping[str, object], mode: str) -> None:
    for option, value in options.items():
        if value is not None:
            raise CommandError(f"{option} does not apply to {mode}")


def _dense_cases(
    device_type: str, names: list[str], shapes: str | None, counts: list[int] | None, compiled: bool
) -> list[plan.Case]:
    sizes = [] if shapes is None else [_shape(item) for item in split_list("--shapes", shapes)]
    for name, size in product(names, sizes):
        if not plan.holds(name, size):
            raise CommandError(
                f"{name} needs K to be a multiple of {BY_NAME[name].block_size}, got {size[1]}"
            )
    names = names or list(plan.DEFAULT_FORMATS)
    if not compiled:
        return list(plan.all_cases(device_type, names, sizes, counts))
    cases = plan.compiler_cases(device_type, names, sizes)
    if counts or not cases:
        raise CommandError("--compiled times quantization to FP8: name such a format, and no --m")
    return cases


def _expert_cases(
    device_type: str, names: list[str], shapes: str | None, counts: list[int] | None
) -> list[plan.Case]:
    mixtures = [] if shapes is None else list(map(_mixture, split_list("--shapes", shapes)))
    cases = list(plan.expert_cases(device_type, names, mixtures, counts))
    timed = {case.pair.w.format for case in cases}
    if missing := [name for name in names if name not in timed]:
        size = BY_NAME[missing[0]].block_size
        raise CommandError(f"{missing[0]} needs H and I to be multiples of {size}")
    return cases


def _mixture(text: str) -> plan.Mixture:
    sizes = [int(part) if part.strip().isdecimal() else 0 for part in text.lower().split("x")]
    if len(sizes) != len(plan.Mixture._fields) or min(sizes) < 1 or sizes[1] > sizes[0]:
        raise CommandError(
            f"for {plan.EXPERTS}, --shapes takes positive sizes E x k x H x I with k at most E, as "
            f"in 128x8x2048x768, got {text!r}"
        )
    return plan.Mixture(*sizes)


def _layer_shapes(text: str | None) -> list[LayerShape]:
    """Those of `models` or `models:NxK,NxK`. Any other text has none."""
    name, colon, sizes = (text or "").partition(":")
    if name.strip().lower() != _MODELS:
        return []
    chosen = [_shape(item) for item in split_list("--shapes", sizes)] if colon else None
    return layers.select_shapes(chosen)


def _bench_layers(
    machine: Machine,
    shapes: list[LayerShape],
    formats: list[str],
    counts: list[int] | None,
    seed: int,
    as_json: bool,
) -> None:
    cases = layers.all_cases(shapes, formats, counts, seed)
    if not cases:
        raise CommandError(f"none of these shapes has a K that {' or '.join(formats)} can hold")
    try:
        layers.run(cases, torch.device(machine.device))
    finally:
        # Even after Ctrl-C.
        (layers_report.print_json if as_json else layers_report.print_tables)(machine, seed, cases)
    if bad := [case for case in cases if not case.correct]:
        first = next((case for case in bad if case.failure != layers.NOT_RUN), bad[0])
        raise CommandError(
            f"no right result in {len(bad)} of {len(cases)} cases, first {first}: {first.failure}"
        )


def _bench_models(machine: Machine, models: list[str], formats: list[str], as_json: bool) -> None:
    require_extra()
    device = torch.device(machine.device)
    models = models or whole_model.DEFAULT_MODELS[device.type]
    cases: list[whole_model.Case] = []
    try:
        cases += whole_model.run(
            models, formats or whole_model.DEFAULT_FORMATS[device.type], device
        )
    except (RuntimeError, ValueError) as error:
        raise CommandError(first_line(error)) from None
    finally:
        # Even after Ctrl-C.
        if cases:
            (whole_model.print_json if as_json else whole_model.print_table)(machine, cases)
    if wrong := next((case for case in cases if not case.correct), None):
        raise CommandError(f"wrong results from the fused {wrong.model} in {wrong.format}")


def _run(cases: list[plan.Case], device: torch.device) -> Iterator[Measurement]:
    torch.manual_seed(0)
    with progress(len(cases)) as advance:
        for _, neighbours in groupby(cases, lambda case: (case.pair, case.shape, case.mixture)):
            weights = stacks = None
            for case in neighbours:
                advance(str(case))
                if case.tokens is None:
                    yield time_conversion(case, device)
                elif case.mixture is not None:
                    stacks = stacks or Stacks(case.pair, case.mixture, device)
                    yield time_block(case, stacks)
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
