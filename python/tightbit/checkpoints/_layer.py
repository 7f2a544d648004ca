"""What a checkpoint is once it is open, whichever convention it follows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tightbit._formats import Block
from tightbit._tensor import QuantizedTensor


class Rounding(NamedTuple):
    """How a checkpoint says that a layer's input is quantized. Pickles name this class."""

    format: str
    block: Block | None = None
    scale: float | None = None
    """A static scale that multiplies. For NVFP4 it is the global scale."""


class Layer(NamedTuple):
    weight: QuantizedTensor
    rounding: Rounding | None = None


class Entry(NamedTuple):
    """A float tensor, or all the tensors of a quantized weight. Only `read` touches their bytes."""

    name: str
    """As in the file."""
    file: str
    nbytes: int
    shape: tuple[int, ...] | None
    """None for a quantized weight."""
    read: Callable[[], torch.Tensor | Layer]


class Checkpoint(NamedTuple):
    method: str | None
    """The convention, or None for floats in safetensors."""
    config: dict[str, Any]
    """For transformers, with nothing on quantization."""
    entries: dict[str, Entry]
    """By their names in a transformers model."""
