"""Options that several commands share, checked before any work starts."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import torch
import typer

from tightbit._formats import Block
from tightbit._targets import DeviceInfo, built_targets, devices
from tightbit.cli._models import DTYPES
from tightbit.cli._terminal import CommandError

_SIZE = r"[1-9][0-9]{0,8}"

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A Hugging Face id, or a model's folder.")
]
ActivationsOption = Annotated[
    str, typer.Option(metavar="NAME", help="auto, none, or a format to round activations to.")
]
DtypeOption = Annotated[
    str, typer.Option(metavar="NAME", help=f"What the model runs in: {', '.join(DTYPES)}.")
]
DeviceOption = Annotated[
    str | None,
    typer.Option(
        "--device", metavar="DEVICE", help="cpu, cuda or cuda:N. By default a GPU if there is one."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON and nothing else.")]
PlotOption = Annotated[
    Path | None, typer.Option("--plot", metavar="FILE", help="Draw a chart: .png, .svg or .pdf.")
]


def list_option(name: str, help: str) -> object:
    return typer.Option(name, metavar="LIST", help=help)


def split_list(option: str, text: str) -> list[str]:
    """The distinct items between commas, in lower case."""
    items = [item.strip().lower() for item in text.split(",") if item.strip()]
    if not items:
        raise CommandError(f"{option} takes a list with commas between, got {text!r}")
    return list(dict.fromkeys(items))


def parse_counts(option: str, text: str) -> list[int]:
    items = split_list(option, text)
    for item in items:
        if not re.fullmatch(_SIZE, item):
            raise CommandError(f"{option} takes positive whole numbers, as in 1,16, got {item!r}")
    return [int(item) for item in items]


def parse_pair(text: str, rule: str) -> tuple[int, int]:
    """Two positive numbers with an x between."""
    match = re.fullmatch(rf"({_SIZE}) *x *({_SIZE})", text)
    if match is None:
        raise CommandError(f"{rule}, got {text!r}")
    return int(match[1]), int(match[2])


def parse_block(text: str) -> Block:
    if text.lower() in ("row", "tensor"):
        return "row" if text.lower() == "row" else "tensor"
    return parse_pair(text.lower(), "--block takes row, tensor or rows x columns, as in 128x128")


def choose_one(option: str, name: str, known: Collection[str]) -> str:
    if name.lower() not in known:
        raise CommandError(f"{option} takes {', '.join(known)}, got {name!r}")
    return name.lower()


def choose(option: str, text: str, known: Collection[str]) -> list[str]:
    return [choose_one(option, name, known) for name in split_list(option, text)]


def usable_devices() -> list[DeviceInfo]:
    """The devices that both this build and torch can use."""
    try:
        found = devices()
    except (RuntimeError, ValueError) as error:  # A variable names no instruction set.
        raise CommandError(str(error).removeprefix("tightbit.devices: ")) from None
    return [info for info in found if info.device == "cpu" or torch.cuda.is_available()]


def missing_gpu_reason() -> str:
    if not built_targets("cuda"):
        return "tightbit was built without CUDA; reinstall with nvcc on the PATH"
    if torch.version.cuda is None:
        return "this torch was built without CUDA"
    return "no NVIDIA GPU that this build can run on was found"


def select_device(name: str | None) -> DeviceInfo:
    """The device of that name, or else the first GPU, or else the CPU. It becomes current."""
    known = {info.device: info for info in usable_devices()}
    gpus = [device for device in known if device != "cpu"]
    wanted = ("cuda" if gpus else "cpu") if name is None else name.lower()
    if wanted == "cuda" and gpus:
        wanted = gpus[0]
    if wanted not in known:
        why = f" ({missing_gpu_reason()})" if wanted.startswith("cuda") and not gpus else ""
        raise CommandError(f"--device must be {' or '.join(known)}, got {name!r}{why}")
    if wanted != "cpu":
        torch.cuda.set_device(wanted)
    return known[wanted]
