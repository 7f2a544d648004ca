"""`tightbit quantize`."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from tightbit._formats import BY_NAME
from tightbit.checkpoints._convert import Conversion, Recipe
from tightbit.checkpoints._encode import FORMATS, check_format
from tightbit.checkpoints._errors import require_extra
from tightbit.checkpoints._location import Location
from tightbit.checkpoints._output import check_target, new_output
from tightbit.cli._models import quiet_transformers
from tightbit.cli._options import (
    BlockOption,
    DeviceOption,
    JsonOption,
    ModelArgument,
    check_zero_points,
    choose_one,
    list_option,
    parse_block,
    parse_format,
    select_device,
)
from tightbit.cli._terminal import (
    CommandError,
    block_name,
    new_table,
    plain,
    progress,
    show,
    show_json,
    size,
)

_WORST_LAYERS = 5
_ROUNDS_WITHOUT_CALIBRATION = ("fp8_e4m3", "int8", "mxfp4", "mxfp8")


def quantize(
    model: ModelArgument,
    format: Annotated[
        str,
        typer.Option(
            "--format", metavar="NAME", help=f"{', '.join(FORMATS)}. May name a rule: nvfp4:absmax."
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="A new folder.")],
    block: BlockOption = None,
    zero_points: Annotated[
        bool, typer.Option("--zero-points", help="Give integer weights zero points.")
    ] = False,
    activations: Annotated[
        str,
        typer.Option(metavar="NAME", help="none, or the weights' format for engines to round to."),
    ] = "none",
    skip: Annotated[
        str | None, list_option("--skip", "Layers to leave alone, as in down_proj,layers.0.")
    ] = None,
    include_head: Annotated[
        bool, typer.Option("--include-head", help="Also quantize the output head.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace a checkpoint in DIR.")] = False,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a model as a compressed-tensors checkpoint, which other engines can serve too.

    Works one file at a time, so the model need not fit in memory.
    """
    if (wanted := format.lower().partition(":")[0]) in BY_NAME:
        check_format(wanted, "--format")
    name, rule = parse_format("--format", format, FORMATS)
    check_zero_points(zero_points, name)
    roundings = ("none", name) if name in _ROUNDS_WITHOUT_CALIBRATION else ("none",)
    recipe = Recipe(
        format=name,
        block=parse_block(block, name),
        symmetric=not zero_points,
        scale_rule=rule,
        rounds_activations=choose_one(f"with {name}, --activations", activations, roundings)
        == name,
        skip=[pattern.strip() for pattern in (skip or "").split(",") if pattern.strip()],
        include_head=include_head,
    )
    where = torch.device(select_device(device).device)
    if output.expanduser().resolve() == Path(model).expanduser().resolve():
        raise CommandError(f"--output must not be the model's own folder, got '{output}'")
    target = check_target(output, force, "--force")
    require_extra()
    quiet_transformers()
    conversion = Conversion(Location(model), recipe)

    start = time.perf_counter()
    with (
        _unwinding_on_termination(),
        new_output(target, force) as files,
        progress(conversion.steps) as advance,
    ):
        conversion.run(files, where, lambda key: advance(plain(key)))
    report = {
        "model": model,
        "output": str(output),
        "format": name,
        "block": conversion.block,
        "scale_rule": conversion.scale_rule,
        "weights": sum(shape.numel() for shape in conversion.shapes.values()),
        "source_bytes": conversion.source_bytes,
        "bytes": files.nbytes,
        "has_tokenizer": files.has_tokenizer,
        "seconds": time.perf_counter() - start,
        "errors": dict(sorted(conversion.errors.items(), key=lambda item: -item[1])),
    }
    (show_json if as_json else _print_report)(report)


@contextmanager
def _unwinding_on_termination() -> Iterator[None]:
    """So that `kill`, like Ctrl-C, removes the unfinished files."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def unwind(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    previous = signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _print_report(report: dict[str, Any]) -> None:
    errors = report["errors"]
    table = new_table(["Worst layers"], ["Relative RMS error"])
    for name in list(errors)[:_WORST_LAYERS]:
        table.add_row(plain(name), f"{errors[name]:.2%}")
    table.add_row(f"Mean of {len(errors)}", f"{sum(errors.values()) / len(errors):.2%}")
    show(
        f"Wrote {plain(report['output'])} in {report['seconds']:.1f} s: {report['format']} "
        f"(block {block_name(report['block'])}, {report['scale_rule']})",
        f"Size: {size(report['bytes'])}, from {size(report['source_bytes'])} "
        f"({report['bytes'] / report['source_bytes']:.0%})",
        *([] if report["has_tokenizer"] else ["The model has no tokenizer to copy."]),
        "",
        table,
    )
