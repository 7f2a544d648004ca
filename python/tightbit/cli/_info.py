"""`tightbit info`: this build, the devices that it finds, and the kernels that they will run."""

import platform
from importlib import metadata
from typing import Annotated, Any

import torch
import typer

import tightbit
from tightbit._native.targets import DeviceInfo, built_targets
from tightbit.cli._bench.plan import DEFAULT_FORMATS, pairs
from tightbit.cli._options import JsonOption, missing_gpu_reason, usable_devices
from tightbit.cli._support import PHASES, SHAPE, support_page
from tightbit.cli._terminal import CommandError, first_line, new_table, show, show_json


def info(
    as_json: JsonOption = False,
    support: Annotated[
        bool,
        typer.Option("--support", help="Print, as Markdown, which operands have tuned kernels."),
    ] = False,
) -> None:
    """Show the devices, and the kernels that this build will use on them."""
    if support and as_json:
        raise CommandError("--support prints Markdown, so it cannot go with --json")
    devices = usable_devices()
    if support:
        print(support_page(), end="")
        return
    facts = {
        "versions": {
            "tightbit": tightbit.__version__,
            "torch": str(torch.__version__),
            "transformers": _installed_version("transformers"),
            "python": platform.python_version(),
        },
        "built_with_cuda": bool(built_targets("cuda")),
        "built_targets": {kind: list(built_targets(kind)) for kind in ("cpu", "cuda")},
        "formats": tightbit.formats(),
        "devices": [_describe(device) for device in devices],
    }
    (show_json if as_json else _print)(facts)


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _describe(device: DeviceInfo) -> dict[str, Any]:
    try:
        return device._asdict() | {"kernels": _kernels(torch.device(device.device))}
    except RuntimeError as error:  # Other programs may hold all of a GPU.
        return device._asdict() | {"kernels": [], "error": first_line(error)}


def _kernels(device: torch.device) -> list[dict[str, Any]]:
    rows = []
    zeros = torch.zeros(SHAPE, dtype=torch.bfloat16, device=device)
    for pair in (pair for format in DEFAULT_FORMATS for pair in pairs(format, device.type)):
        w = tightbit.pack(pair.w.quantize(zeros), activations=pair.x and pair.x.format)
        row: dict[str, Any] = {"operands": str(pair)}
        for phase, tokens in PHASES.items():
            x = zeros[:tokens] if pair.x is None else pair.x.quantize(zeros[:tokens])
            row[phase] = vars(tightbit.explain(x, w))
        rows.append(row)
    return rows


def _print(facts: dict[str, Any]) -> None:
    built = facts["built_targets"]
    show(
        ", ".join(f"{name} {text or 'not installed'}" for name, text in facts["versions"].items()),
        f"Formats: {', '.join(facts['formats'])}",
        f"CPU code: {', '.join(built['cpu'])}",
        f"CUDA code: {', '.join(built['cuda']) or 'none'}",
    )
    for device in facts["devices"]:
        table = new_table(["operands", *(f"{phase}, M={m}" for phase, m in PHASES.items())])
        for row in device["kernels"]:
            kernels = (row[phase] for phase in PHASES)
            table.add_row(row["operands"], *(k["kernel"] + "*" * k["generic"] for k in kernels))
        heading = f"{device['device']}: {device['name']}, running {device['target']}"
        show("", heading, device.get("error", table))
        if any(row[phase]["generic"] for row in device["kernels"] for phase in PHASES):
            show("* The generic kernel: correct, but slow.")
    if len(facts["devices"]) == 1:
        show("", f"No GPU: {missing_gpu_reason()}.")
