"""`tightbit quantize`."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from tightbit._models.recipe import Recipe
from tightbit._native.formats import BY_NAME
from tightbit.checkpoints._commit import check_file_target, check_target, staged_file
from tightbit.checkpoints._companions import TOKENIZER_FILES, matches
from tightbit.checkpoints._convert import Conversion
from tightbit.checkpoints._convert_gguf import GgufConversion
from tightbit.checkpoints._errors import require_extra
from tightbit.checkpoints._gguf_output import names_gguf
from tightbit.checkpoints._location import Location
from tightbit.checkpoints._output import new_output
from tightbit.cli._calibration import (
    CalibrationOption,
    CalibrationTokensOption,
    check_writable,
    count_formats,
    format_or_default,
    warnings_as_lines,
    with_calibration,
)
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
    Advance,
    CommandError,
    block_name,
    new_table,
    plain,
    progress,
    show,
    show_json,
    size,
)
from tightbit.nn._defaults import choose_scale_rule

_WORST_LAYERS = 5
_READERS = {"tightbit": "tightbit", "gguf": "llama.cpp"}
_DYNAMIC_WITHOUT_CALIBRATION = ("fp8_e4m3", "int8", "mxfp4", "mxfp8")


def quantize(
    model: ModelArgument,
    *,
    format: Annotated[
        str | None,
        typer.Option(
            "--format", metavar="NAME", help="As in nvfp4, or with a scale rule: nvfp4:absmax."
        ),
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="PATH", help="A new folder, or FILE.gguf.")
    ],
    block: BlockOption = None,
    zero_points: Annotated[
        bool, typer.Option("--zero-points", help="Give integer weights zero points.")
    ] = False,
    activations: Annotated[
        str,
        typer.Option(metavar="NAME", help="none, or the weights' format for engines to use."),
    ] = "none",
    skip: Annotated[
        str | None, list_option("--skip", "Layers to leave alone, as in down_proj,layers.0.")
    ] = None,
    include_head: Annotated[
        bool, typer.Option("--include-head", help="Also quantize the output head.")
    ] = False,
    include_embeddings: Annotated[
        bool, typer.Option("--include-embeddings", help="Also quantize the token embeddings.")
    ] = False,
    bits: Annotated[
        float | None,
        typer.Option(metavar="B", help="Mix formats, for so many bits a weight. It calibrates."),
    ] = None,
    calibration: CalibrationOption = None,
    calibration_tokens: CalibrationTokensOption = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Of --calibration auto.")] = 0,
    static_activations: Annotated[
        bool, typer.Option("--static-activations", help="Calibrate one scale for each input.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace a checkpoint at PATH.")] = False,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a quantized copy of any transformers model, with all its files.

    Works one file at a time, so the model need not fit in memory.
    """
    name, rule = parse_format("--format", format_or_default(format, bits, output), BY_NAME)
    check_zero_points(zero_points, name)
    has_inputs = name in _DYNAMIC_WITHOUT_CALIBRATION or (name == "nvfp4" and (calibration or bits))
    allowed = ("none", name) if has_inputs else ("none",)
    quantizes = choose_one(f"with {name}, --activations", activations, allowed) == name
    recipe = Recipe(
        format=name,
        block=parse_block(block, name),
        symmetric=not zero_points,
        scale_rule=rule,
        skip=tuple(pattern.strip() for pattern in (skip or "").split(",") if pattern.strip()),
        include_head=include_head,
        include_embeddings=include_embeddings,
    )
    if (is_gguf := names_gguf(output)) and quantizes:
        raise CommandError("a GGUF file cannot hold --activations: llama.cpp chooses its own")
    where = torch.device(select_device(device).device)
    recipe = with_calibration(
        recipe._replace(activations=name if quantizes else "auto"),
        where,
        calibration=calibration,
        calibration_tokens=calibration_tokens,
        bits=bits,
        seed=seed,
        static_activations=static_activations,
    )
    if output.expanduser().resolve() == Path(model).expanduser().resolve():
        raise CommandError(f"--output must not be the model's own folder, got '{output}'")
    target = (check_file_target if is_gguf else check_target)(output, force, "--force")
    require_extra()
    quiet_transformers()
    conversion = (GgufConversion if is_gguf else Conversion)(Location(model), recipe, quantizes)

    start = time.perf_counter()
    if recipe.is_calibrated():
        check_writable(target)
        with warnings_as_lines():
            conversion.calibrate()
    with _unwinding_on_termination(), progress(conversion.steps) as advance:
        written = _write(conversion, target, force, where, lambda key: advance(plain(key)))
    report = {
        "model": model,
        "output": str(output),
        "format": name,
        "block": conversion.block,
        "scale_rule": choose_scale_rule(BY_NAME[name], rule),
        "calibration": recipe.calibration,
        "bits": bits,
        "layers": count_formats(conversion.selection),
        "weights": sum(map(math.prod, conversion.shapes.values())),
        "fallbacks": conversion.selection.fallbacks,
        "floats": [kept._asdict() for kept in conversion.kept],
        "source_bytes": conversion.source_bytes,
        **written,
        "seconds": time.perf_counter() - start,
        "errors": dict(sorted(conversion.errors.items(), key=lambda item: -item[1])),
    }
    (show_json if as_json else _print_report)(report)


def _write(
    conversion: Conversion, target: Path, force: bool, device: torch.device, advance: Advance
) -> dict[str, Any]:
    """Returns what the report says of the output."""
    if isinstance(conversion, GgufConversion):
        with staged_file(target, force) as path:
            conversion.write(path, device, advance)
        return {"container": "gguf", "bytes": target.stat().st_size, "has_tokenizer": True}
    with new_output(target, force, math.inf) as files:
        conversion.run(files, device, advance)
        has_tokenizer = any(matches(path.name, TOKENIZER_FILES) for path in files.folder.iterdir())
    container = "compressed-tensors" if conversion.container.is_standard else "tightbit"
    return {"container": container, "bytes": files.nbytes, "has_tokenizer": has_tokenizer}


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
    readers = _READERS.get(report["container"], "readers of compressed-tensors")
    mixture = ", ".join(f"{count} in {name}" for name, count in report["layers"].items())
    rule = "calibrated" if report["calibration"] else report["scale_rule"]
    show(
        f"Wrote {plain(report['output'])} in {report['seconds']:.1f} s: {report['format']} "
        f"(block {block_name(report['block'])}, {rule}), for "
        f"{readers}",
        f"Size: {size(report['bytes'])}, from {size(report['source_bytes'])} "
        f"({report['bytes'] / report['source_bytes']:.0%})",
        *([] if report["has_tokenizer"] else ["The model has no tokenizer to copy."]),
        *([] if report["bits"] is None else [f"Layers at {report['bits']:g} bits: {mixture}"]),
        *([] if report["fallbacks"] is None else [plain(report["fallbacks"])]),
        "",
        table,
    )
    if report["floats"]:
        table = new_table(["Left in floats", "Such as"], ["Tensors", "Of all weights"])
        for kept in report["floats"]:
            names = kept["names"]
            table.add_row(kept["reason"], plain(names[0]), str(len(names)), f"{kept['share']:.1%}")
        show("", table)
