"""The options of `tightbit tune`, and its loop."""

from collections.abc import Iterator
from typing import Annotated

import torch
import typer

import tightbit
from tightbit._core.file_errors import FileError
from tightbit._native.formats import BY_NAME
from tightbit._tuning import cache
from tightbit._tuning.search import largest_of_each_bucket
from tightbit.checkpoints._errors import short
from tightbit.cli._machine import describe
from tightbit.cli._models import DTYPES
from tightbit.cli._options import (
    ActivationsOption,
    BlockOption,
    CheckpointArgument,
    DeviceOption,
    DtypeOption,
    JsonOption,
    check_zero_points,
    choose_one,
    list_option,
    parse_activations,
    parse_block,
    parse_counts,
    select_device,
)
from tightbit.cli._terminal import CommandError, first_line, progress
from tightbit.cli._tune import report
from tightbit.cli._tune.layers import Recipe, random_layers, stored_layers

_MOST_TOKENS = {"cpu": 512, "cuda": 4096}


def tune(
    model: CheckpointArgument,
    format: Annotated[
        str | None,
        typer.Option("--format", metavar="NAME", help="Of the weights. By default a checkpoint's."),
    ] = None,
    block: BlockOption = None,
    zero_points: Annotated[
        bool, typer.Option("--zero-points", help="The weights have zero points.")
    ] = False,
    include_head: Annotated[
        bool, typer.Option("--include-head", help="Also tune the output head.")
    ] = False,
    activations: ActivationsOption = "auto",
    dtype: DtypeOption = "auto",
    tokens: Annotated[
        str | None, list_option("--m", "Token counts, as in 1,16. By default powers of two.")
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Threads on a CPU. By default torch's.")
    ] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find and remember the fastest kernel configurations for a model's layers.

    Later processes on this machine use them by themselves.
    """
    recipe = None
    if format is not None:
        format = choose_one("--format", format, BY_NAME)
        check_zero_points(zero_points, format)
        recipe = Recipe(format, parse_block(block, format), not zero_points, include_head)
    elif block is not None or zero_points or include_head:
        raise CommandError("--block, --zero-points and --include-head need --format")
    wanted = parse_activations(activations)
    dtype = choose_one("--dtype", dtype, DTYPES)
    info = select_device(device)
    where = torch.device(info.device)
    powers = [2**power for power in range(_MOST_TOKENS[where.type].bit_length())]
    sizes = largest_of_each_bucket(powers if tokens is None else parse_counts("--m", tokens))
    file = _writable_file()
    if threads is not None:
        torch.set_num_threads(threads)
    torch.manual_seed(0)
    if recipe is None:
        found = stored_layers(model, where, dtype, wanted)
    else:
        found = random_layers(model, recipe, where, dtype, wanted)
    dtype_name = short(found.dtype)

    def tune_layers() -> Iterator[report.Layer]:
        with progress(len(found.counts) * len(sizes)) as advance:
            for count, layer in zip(found.counts, found.modules, strict=True):
                n, k = layer.weight.shape
                results = []
                for size in sizes:
                    advance(f"{n}x{k}, M = {size}")
                    results += tightbit.tune(
                        layer.weight,
                        [size],
                        dtype=found.dtype,
                        activations=layer.activations,
                        activation_block=layer.activation_block,
                        activation_scale=layer.activation_scale,
                    )
                x_name = layer.activations or dtype_name
                yield report.Layer((n, k), count, layer.weight.format, x_name, results)

    try:
        layers = list(tune_layers())
    except (RuntimeError, ValueError) as error:
        raise CommandError(f"cannot tune '{model}': {first_line(error)}") from None
    result = report.Report(model, format, dtype_name, describe(info), file, layers, found.experts)
    (report.print_json if as_json else report.print_table)(result)


def _writable_file() -> str | None:
    """Fails now, and not after minutes of timing, if nothing could be saved."""
    try:
        cache.save({})
    except FileError as error:
        raise CommandError(str(error)) from None
    path = cache.location()
    return None if path is None else str(path)
