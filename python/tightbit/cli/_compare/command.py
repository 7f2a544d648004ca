"""The options of `tightbit compare`, and its loop."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from tightbit import nn, optimize, quantize_model
from tightbit._models.calibration.run import CalibrationWarning
from tightbit._models.fallback import FallbackWarning, format_for
from tightbit._models.recipe import Recipe
from tightbit._models.selection import select_layers
from tightbit._native.formats import BY_NAME
from tightbit.checkpoints._errors import short
from tightbit.checkpoints._skeleton import Model
from tightbit.cli._calibration import (
    CalibrationOption,
    CalibrationTokensOption,
    print_calibration_warnings,
)
from tightbit.cli._compare import report
from tightbit.cli._compare.candidates import Calibrating, Candidate, with_calibrated
from tightbit.cli._compare.measure import SPEED_RUNS, Scorer, time_model
from tightbit.cli._compare.model import (
    load_model,
    read_config,
    sharing_copy,
    size_in_bytes,
    tokenize,
)
from tightbit.cli._compare.text import read_text
from tightbit.cli._compare.verdict import ORIGINAL, Row, recommend
from tightbit.cli._machine import describe
from tightbit.cli._models import DTYPES, StoredModel
from tightbit.cli._options import (
    ActivationsOption,
    DeviceOption,
    DtypeOption,
    JsonOption,
    ModelArgument,
    PlotOption,
    choose_one,
    list_option,
    parse_activations,
    parse_format,
    select_device,
    split_list,
)
from tightbit.cli._plot import check_plot_path
from tightbit.cli._terminal import Advance, CommandError, first_line, plain, progress

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORTLIST = ("int8", "fp8_e4m3", "q8_0", "q4_k", "int4:mse", "nvfp4:mse", "nvfp4:absmax")
"""Each costs about as long as the original does, so the others are left to `--formats`."""
_CHARACTERS_A_TOKEN = 32
"""More than any text averages, so that only the start of a large file is read."""


def compare(
    model: ModelArgument = DEFAULT_MODEL,
    formats: Annotated[
        str | None,
        list_option(
            "--formats", "Formats to try, as in int8,nvfp4:absmax, or all. By default a shortlist."
        ),
    ] = None,
    checkpoints: Annotated[
        list[str] | None,
        typer.Option(
            "--checkpoint",
            metavar="PATH",
            help="A quantized copy of MODEL. May be repeated.",
        ),
    ] = None,
    calibration: CalibrationOption = None,
    calibration_tokens: CalibrationTokensOption = None,
    bits: Annotated[
        str | None, list_option("--bits", "Also mix formats for these budgets, as in 4.8,6.")
    ] = None,
    activations: ActivationsOption = "auto",
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Score this text, not the built-in one.")
    ] = None,
    tokens: Annotated[
        int, typer.Option(min=2, max=2**24, metavar="N", help="Score at most so many tokens.")
    ] = 4096,
    dtype: DtypeOption = "auto",
    device: DeviceOption = None,
    as_json: JsonOption = False,
    plot: PlotOption = None,
) -> None:
    """Find which format to run a model in, on this machine.

    Measures the size, quality and speed of the original and of each format.
    """
    names = None if formats is None else _parse_formats(formats)
    budgets = [] if bits is None else list(map(_parse_bits, split_list("--bits", bits)))
    if calibration_tokens is not None and calibration is None and not budgets:
        raise CommandError("--calibration-tokens needs --calibration or --bits")
    calibrating = Calibrating(calibration, calibration_tokens)
    wanted = parse_activations(activations)
    dtype = choose_one("--dtype", dtype, DTYPES)
    info = select_device(device)
    check_plot_path(plot)
    prose = read_text(text, tokens * _CHARACTERS_A_TOKEN)
    config = read_config(model)
    windows = tokenize(model, config, prose, tokens)
    stored = [StoredModel(name) for name in dict.fromkeys(checkpoints or ())]

    try:
        original = load_model(model, config, dtype, torch.device(info.device))
        floats = StoredModel(model).dtype(original.device)
        if names is None:
            names = [] if stored else [name for name in SHORTLIST if _fits(name, original)]
        scorer = Scorer(original, windows)
        made = with_calibrated(names, calibration is not None, budgets)
        if any(candidate.is_calibrated for candidate in made):
            calibrating.prepare(original, windows)
        elif calibration is not None:
            raise CommandError("--calibration needs --formats or --bits, beside --checkpoint")
        steps = (1 + len(made) + len(stored)) * (1 + len(windows) + SPEED_RUNS)
        with torch.inference_mode(), progress(steps) as advance:
            candidates: list[Candidate | StoredModel] = [*made, *stored]
            build = partial(_built, original, wanted, calibrating)
            rows = list(_rows(original, candidates, build, scorer, windows[0], floats, advance))
    except (RuntimeError, ValueError) as error:
        raise CommandError(f"cannot run '{model}': {first_line(error)}") from None

    verdict = recommend(rows[0], rows[1:])
    for candidate in made:
        if str(candidate) == verdict.format:
            verdict = replace(verdict, command=calibrating.command(model, candidate))
    result = report.Comparison(
        model=model,
        dtype=short(original.dtype),
        text=None if text is None else str(text),
        scored_tokens=scorer.tokens,
        machine=describe(info),
        rows=rows,
        recommendation=verdict,
    )
    (report.print_json if as_json else report.print_table)(result)
    if plot is not None:
        report.plot(result, plot)


def _parse_formats(text: str) -> list[str]:
    """Each is a format, with or without a colon and a scale rule."""
    names = split_list("--formats", text)
    if names == ["all"]:
        return list(BY_NAME)
    for name in names:
        parse_format("--formats", name, BY_NAME)
    return names


def _parse_bits(text: str) -> float:
    try:
        bits = float(text)
    except ValueError:
        bits = math.nan
    if not 0 < bits < math.inf:
        raise CommandError(f"--bits must hold positive numbers, got '{text}'")
    return bits


def _fits(name: str, model: Model) -> bool:
    """Whether every layer can be in that format or in its fallback."""
    widths = select_layers(model, Recipe("int8")).widths(model)
    return all(format_for(name.partition(":")[0], width) for width in widths.values())


def _built(
    original: Model,
    activations: str | None,
    calibrating: Calibrating,
    candidate: Candidate | StoredModel,
) -> tuple[Model, str | None]:
    if isinstance(candidate, StoredModel):
        return _loaded(original, candidate, activations), None
    options = calibrating.options(candidate, original.device)
    return _quantized(original, candidate.format, activations=activations, **options)


def _quantized(original: Model, name: str, **options: Any) -> tuple[Model, str | None]:
    """The model in that format, and what `quantize_model` says about layers that fall back."""
    format, _, rule = name.partition(":")
    model = sharing_copy(original)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        warnings.simplefilter("always", CalibrationWarning)
        quantize_model(model, format, scale_rule=rule or None, **options)
    print_calibration_warnings(caught)
    said = (str(each.message) for each in caught if each.category is FallbackWarning)
    return optimize(model), next((text.partition(": ")[2] for text in said), None)


def _loaded(original: Model, stored: StoredModel, activations: str | None) -> Model:
    model = stored.load(original.device, short(original.dtype), activations)
    ours, theirs = (each.config.get_text_config().vocab_size for each in (model, original))
    if ours != theirs:
        raise CommandError(
            f"'{stored.location.name}' is of another model: it has {ours} tokens, not {theirs}"
        )
    return model


def _rows(
    original: Model,
    candidates: list[Candidate | StoredModel],
    build: Callable[[Candidate | StoredModel], tuple[Model, str | None]],
    scorer: Scorer,
    prompt: torch.Tensor,
    stored_dtype: torch.dtype,
    advance: Advance,
) -> Iterator[Row]:
    def measure(candidate: Candidate | StoredModel) -> Row:
        name = (
            str(candidate) if isinstance(candidate, Candidate) else plain(candidate.location.name)
        )

        def step(what: str) -> None:
            advance(f"{name}: {what}")

        step("preparing")
        model, fallback = (original, None) if candidate == unchanged else build(candidate)
        quality = scorer.score(model, step)
        if model is original and not math.isfinite(quality.perplexity):
            raise ValueError(f"its perplexity in {short(model.dtype)} is {quality.perplexity}")
        speed = time_model(model, prompt, step)
        size = size_in_bytes(model, stored_dtype)
        return Row(name, _activations_of(model), size, *quality, *speed, fallback)

    unchanged = Candidate(ORIGINAL)
    return map(measure, (unchanged, *candidates))


def _activations_of(model: Model) -> list[str]:
    kinds = (nn.Linear, nn.GroupedLinear)
    used = {layer.activations for layer in model.modules() if isinstance(layer, kinds)}
    return sorted(name or short(model.dtype) for name in used or {None})
