"""Options that several commands share, checked before any work starts."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import torch
import typer

from tightbit._functional.quantize import SCALE_RULES
from tightbit._native.formats import BY_NAME, Block
from tightbit._native.targets import DeviceInfo, built_targets, devices
from tightbit.cli._models import DTYPES
from tightbit.cli._terminal import CommandError, block_name

_SIZE = r"[1-9][0-9]{0,8}"

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A Hugging Face id, or a model's folder.")
]
CheckpointArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A folder, a .gguf file or a Hugging Face id.")
]
BlockOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="What shares a scale: row, tensor, or as in 128x128."),
]
ActivationsOption = Annotated[
    str, typer.Option(metavar="NAME", help="auto, none, or a format to quantize activations to.")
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


def choose_one(option: str, name: str, known: Collection[str]) -> str:
    if name.lower() not in known:
        raise CommandError(f"{option} takes {', '.join(known)}, got {name!r}")
    return name.lower()


def choose(option: str, text: str, known: Collection[str]) -> list[str]:
    return [choose_one(option, name, known) for name in split_list(option, text)]


def parse_format(option: str, text: str, known: Collection[str]) -> tuple[str, str | None]:
    """A format, and the scale rule after any colon."""
    name, colon, rule = text.partition(":")
    format = choose_one(option, name, known)
    rules = [r for r in SCALE_RULES if r != "ceil" or not BY_NAME[format].has_inline_scales]
    return format, choose_one(f"the scale rule in {option}", rule, rules) if colon else None


def parse_block(text: str | None, format: str) -> Block | None:
    if text is None:
        return None
    block: Block
    if text.lower() in ("row", "tensor"):
        block = "row" if text.lower() == "row" else "tensor"
    else:
        block = parse_pair(
            text.lower(), "--block takes row, tensor or rows x columns, as in 128x128"
        )
    info = BY_NAME[format]
    if info.has_fixed_block and block != info.default_block:
        raise CommandError(
            f"--block must be {block_name(info.default_block)} for {format}, got {text!r}"
        )
    return block


def check_zero_points(wanted: bool, format: str) -> None:
    if wanted and BY_NAME[format].zero_point_dtype is None:
        raise CommandError(f"--zero-points needs int8 or int4, got {format}")


def parse_activations(text: str) -> str | None:
    """As `nn.Linear` takes them."""
    formats = [name for name, info in BY_NAME.items() if not info.is_weight_only]
    name = choose_one("--activations", text, ("auto", "none", *formats))
    return None if name == "none" else name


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
