"""What a checkpoint is once it is open, whichever convention it follows."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import torch

from tightbit._core.file_errors import FileError, quote
from tightbit._core.rows import with_block
from tightbit._core.tensor import QuantizedTensor
from tightbit._native.formats import Block

_MOST_VALUES_A_BYTE = 8
"""A quantized weight's shape is known once it is read. Until then, this bounds its size."""


class InputActivations(NamedTuple):
    """How a checkpoint says that a layer's input is quantized."""

    format: str
    block: Block | None = None
    scale: float | None = None
    """A static scale that multiplies. For NVFP4 it is the global scale."""


class Layer(NamedTuple):
    weight: QuantizedTensor
    activations: InputActivations | None = None
    options: Mapping[str, Any] = MappingProxyType({})
    """Those of `nn.Linear` that it was given when tightbit quantized it."""
    block: Block | None = None
    """The weight's own, if it is stored in smaller ones."""


Value = torch.Tensor | Layer


class Entry(NamedTuple):
    """A float tensor, or all the tensors of a quantized weight. Only `read` touches their bytes."""

    name: str
    """As in the file."""
    file: str
    nbytes: int
    shape: tuple[int, ...] | None
    """None for a quantized weight."""
    read: Callable[[], Value]
    dtype: torch.dtype | None = None
    """Of floats in safetensors."""
    read_for: Callable[..., Layer] | None = None
    """As `read`, given the `aliases` and `classes` of the module, which settings may refer to."""
    read_at: Callable[[int], torch.Tensor] | None = None
    """Reads floats at one index of their first axis."""
    codes_shape: tuple[int, ...] = ()
    """Of a stack of experts that may be transposed."""


class Cache(NamedTuple):
    """How engines are to quantize keys and values. tightbit only passes it on."""

    settings: dict[str, Any]
    scales: dict[str, torch.Tensor]


Cut = Literal["roles", "halves", "unknown"]
"""What an expert's `gate_proj` and `up_proj` hold, if their rows alternate in the model."""


class Checkpoint(NamedTuple):
    method: str | None
    """The convention, or None for floats in safetensors."""
    config: dict[str, Any]
    """For transformers, with nothing on quantization."""
    entries: dict[str, Entry]
    """By the names that their floats would have in a checkpoint of transformers."""
    cache: Cache | None = None
    cut: Cut = "roles"


def check_shape(entry: Entry, shape: Sequence[int], wanted: Sequence[int]) -> None:
    if tuple(shape) != tuple(wanted):
        raise FileError(
            f"{quote(entry.name)} must hold values of shape {list(wanted)} to fit the model's "
            f"configuration, got {list(shape)}"
        )


def check_size(entry: Entry, slot: torch.Tensor, nbytes: int) -> None:
    """Before memory is spent on a size that only the configuration claims."""
    if slot.numel() > _MOST_VALUES_A_BYTE * nbytes:
        raise FileError(
            f"{quote(entry.name)} is too small for the shape {list(slot.shape)} that the model's "
            "configuration gives it"
        )


def in_own_blocks(layer: Layer) -> Layer:
    """The size of a weight's blocks decides that of its activations'."""
    w = layer.weight
    if layer.block is None or w.scale is None:
        return layer
    merged = with_block(w, layer.block)
    again = with_block(merged, w.block)._tensors()
    is_exact = all(
        again[name].equal(getattr(w, name)) for name in again.keys() & {"scale", "zero_point"}
    )
    return layer._replace(weight=merged if is_exact else w, block=None)
