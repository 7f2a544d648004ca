"""The options of `tightbit compare`, and its loop."""

import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import torch
import typer

from tightbit import nn, optimize, quantize_model
from tightbit._models.fallback import FallbackWarning, format_for
from tightbit._models.recipe import Recipe
from tightbit._models.selection import select_layers
from tightbit._native.formats import BY_NAME
from tightbit.checkpoints._errors import short
from tightbit.checkpoints._skeleton import Model
from tightbit.cli._compare import report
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
        steps = (1 + len(names) + len(stored)) * (1 + len(windows) + SPEED_RUNS)
        with torch.inference_mode(), progress(steps) as advance:
            candidates: list[str | StoredModel] = [*names, *stored]
            rows = list(_rows(original, candidates, wanted, scorer, windows[0], floats, advance))
    except (RuntimeError, ValueError) as error:
        raise CommandError(f"cannot run '{model}': {first_line(error)}") from None

    result = report.Comparison(
        model=model,
        dtype=short(original.dtype),
        text=None if text is None else str(text),
        scored_tokens=scorer.tokens,
        machine=describe(info),
        rows=rows,
        recommendation=recommend(rows[0], rows[1:]),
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


def _fits(name: str, model: Model) -> bool:
    """Whether every layer can be in that format or in its fallback."""
    widths = select_layers(model, Recipe("int8")).widths(model)
    return all(format_for(name.partition(":")[0], width) for width in widths.values())


def _quantized(original: Model, name: str, activations: str | None) -> tuple[Model, str | None]:
    """The model in that format, and what `quantize_model` says about layers that fall back."""
    format, _, rule = name.partition(":")
    model = sharing_copy(original)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        quantize_model(model, format, scale_rule=rule or None, activations=activations)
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
    candidates: list[str | StoredModel],
    activations: str | None,
    scorer: Scorer,
    prompt: torch.Tensor,
    stored_dtype: torch.dtype,
    advance: Advance,
) -> Iterator[Row]:
    def measure(candidate: str | StoredModel) -> Row:
        name = candidate if isinstance(candidate, str) else plain(candidate.location.name)

        def step(what: str) -> None:
            advance(f"{name}: {what}")

        step("preparing")
        model, fallback = original, None
        if isinstance(candidate, StoredModel):
            model = _loaded(original, candidate, activations)
        elif name != ORIGINAL:
            model, fallback = _quantized(original, name, activations)
        quality = scorer.score(model, step)
        if model is original and not math.isfinite(quality.perplexity):
            raise ValueError(f"its perplexity in {short(model.dtype)} is {quality.perplexity}")
        speed = time_model(model, prompt, step)
        size = size_in_bytes(model, stored_dtype)
        return Row(name, _activations_of(model), size, *quality, *speed, fallback)

    return map(measure, (ORIGINAL, *candidates))


def _activations_of(model: Model) -> list[str]:
    kinds = (nn.Linear, nn.GroupedLinear)
    used = {layer.activations for layer in model.modules() if isinstance(layer, kinds)}
    return sorted(name or short(model.dtype) for name in used or {None})
