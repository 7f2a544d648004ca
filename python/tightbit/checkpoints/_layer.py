"""What a checkpoint is once it is open, whichever convention it follows."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from tightbit._core.tensor import QuantizedTensor
from tightbit._native.formats import Block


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


class Cache(NamedTuple):
    """How engines are to quantize keys and values. tightbit only passes it on."""

    settings: dict[str, Any]
    scales: dict[str, torch.Tensor]


class Checkpoint(NamedTuple):
    method: str | None
    """The convention, or None for floats in safetensors."""
    config: dict[str, Any]
    """For transformers, with nothing on quantization."""
    entries: dict[str, Entry]
    """By the names that their floats would have in a checkpoint of transformers."""
    cache: Cache | None = None
