"""`tightbit inspect`."""

import math
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Annotated, Any

import typer

from tightbit._core.file_errors import FileError
from tightbit._models.fusion import fused_groups
from tightbit._native.formats import Block
from tightbit.checkpoints._errors import short
from tightbit.checkpoints._layer import Entry, Layer, Value
from tightbit.checkpoints._placement import Placement
from tightbit.checkpoints._skeleton import skeleton_of
from tightbit.cli._models import StoredModel
from tightbit.cli._options import CheckpointArgument, JsonOption
from tightbit.cli._suspicions import tensor_suspicions, weight_suspicions
from tightbit.cli._terminal import block_name, new_table, plain, progress, show, show_json, size

_LISTED_WARNINGS = 10


@dataclass
class Row:
    name: str
    format: str
    shape: list[int]
    bytes: int
    block: Block | None = None
    activations: str | None = None
    global_scale: float | None = None
    warnings: list[str] = field(default_factory=list)


def inspect(
    path: CheckpointArgument,
    list_tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show a checkpoint's formats, sizes and suspicious scales.

    Fails, naming the tensor, on whatever would stop it from loading.
    """
    stored = StoredModel(path)
    checkpoint = stored.checkpoint
    placement, notes = _placement(stored)
    keys = {} if placement is None else {r.names[0]: key for key, r in placement.routes.items()}
    of_experts = {
        entry.name: partial(experts.layer_at, place)
        for experts in (() if placement is None else placement.experts.values())
        for place, entry in experts.entries.items()
        if entry.shape is None
    }
    rows = {}
    with progress(len(checkpoint.entries)) as advance:
        for name, entry in checkpoint.entries.items():
            advance(plain(name))
            value: Value | None = of_experts[entry.name]() if entry.name in of_experts else None
            if placement is not None and name in keys and entry.shape is None:
                # As the model would take it, which checks its shape.
                placed = placement.read(keys[name])
                is_as_stored = placement.routes[keys[name]].converter is None
                value = placed if is_as_stored and isinstance(placed, Layer) else None
            rows[name.removesuffix(".weight")] = _row(entry, value or entry.read())
    for group in fused_groups(name for name, row in rows.items() if row.format == "nvfp4"):
        if len({rows[name].global_scale for name in group}) > 1:
            rows[group[0]].warnings.append(
                "its global scale differs from that of a layer which engines fuse with it"
            )

    kinds: dict[tuple[str, Block | None, str | None], list[Row]] = defaultdict(list)
    for row in rows.values():
        kinds[row.format, row.block, row.activations].append(row)
    formats: list[dict[str, Any]] = [
        {"format": format, "block": block, "activations": activations} | _totals(members)
        for (format, block, activations), members in kinds.items()
    ]
    report = {
        "path": path,
        "method": checkpoint.method,
        "model_type": str(checkpoint.config.get("model_type")),
        "files": sorted({entry.file for entry in checkpoint.entries.values()}),
        "total": _totals(list(rows.values())),
        "formats": sorted(formats, key=lambda kind: -kind["bytes"]),
        "warnings": notes + [f"{row.name}: {w}" for row in rows.values() for w in row.warnings],
        "tensors": [asdict(row) for row in rows.values()],
    }
    if as_json:
        show_json(report)
    else:
        _print_report(report, list_tensors)


def _placement(stored: StoredModel) -> tuple[Placement | None, list[str]]:
    """A model that transformers lacks can still be listed."""
    try:
        model = skeleton_of(stored.location, stored.checkpoint)
    except FileError as error:
        return None, [f"it cannot be loaded: {error}"]
    placement = Placement(model, stored.checkpoint)
    placement.check(stored.location.name)
    return placement, []


def _row(entry: Entry, value: Value) -> Row:
    if not isinstance(value, Layer):
        row = Row(entry.name, short(value.dtype), list(value.shape), entry.nbytes)
        row.warnings += tensor_suspicions(value)
        return row
    w, activations = value.weight, value.activations
    row = Row(entry.name, w.format, list(w.shape), entry.nbytes, w.block)
    if activations is not None:
        row.activations = activations.format + ("" if activations.scale is None else " static")
    if w.global_scale is not None and w.global_scale.numel() == 1:
        row.global_scale = w.global_scale.item()
    row.warnings += weight_suspicions(w)
    return row


def _totals(rows: list[Row]) -> dict[str, Any]:
    weights, nbytes = sum(math.prod(row.shape) for row in rows), sum(row.bytes for row in rows)
    bits = 8 * nbytes / max(weights, 1)
    return {"tensors": len(rows), "weights": weights, "bytes": nbytes, "bits_per_weight": bits}


def _print_report(report: dict[str, Any], list_tensors: bool) -> None:
    files = len(report["files"])
    show(
        f"{plain(report['path'])}: {plain(report['model_type'])}, "
        f"{report['method'] or 'not quantized'}, {files} file{'s' * (files > 1)}",
        "",
    )
    if list_tensors:
        table = new_table(["Tensor", "Format"], ["Shape", "Size"])
        for row in report["tensors"]:
            shape = "x".join(map(str, row["shape"]))
            table.add_row(plain(row["name"]), row["format"], shape, size(row["bytes"]))
        show(table, "")
    table = new_table(
        ["Format", "Block", "Activations"], ["Tensors", "Weights", "Size", "Bits each"]
    )
    for kind in (*report["formats"], {"format": "Total"} | report["total"]):
        table.add_row(
            kind["format"],
            block_name(kind["block"]) if kind.get("block") else "",
            kind.get("activations") or "",
            str(kind["tensors"]),
            f"{kind['weights']:,}",
            size(kind["bytes"]),
            f"{kind['bits_per_weight']:.2f}",
        )
    warnings = report["warnings"]
    listed = warnings if list_tensors else warnings[:_LISTED_WARNINGS]
    show(table, "", "Suspicious:" if warnings else "No suspicious scales.")
    show(*(f"  {plain(warning)}" for warning in listed))
    if len(listed) < len(warnings):
        show(f"  and {len(warnings) - len(listed)} more, which --tensors lists")
