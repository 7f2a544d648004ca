"""Tensors at any strides and offset, with a guard zone all round them and in their gaps.

The zone is poison, which spoils a result that reads it and shows a stray write. On a CPU it ends at
pages that may not be touched, so even a read whose value is dropped stops the process.
"""

import ctypes
import mmap
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from support import samples
from support.comparisons import bits

_PROTECT = ctypes.CDLL(None).mprotect
_PROTECT.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_NO_ACCESS = 0
_GPU_MARGIN = 512


class Placement(NamedTuple):
    """Where a tensor's elements lie. All of it counts elements."""

    offset: int = 0
    """From the start of the zone, or with `at_end` from the last element to its end."""
    at_end: bool = False
    step: int = 1
    """Along the innermost axis."""
    padding: int = 0
    """After each run of every axis."""
    rotation: int = 0
    """How many of the last axes move to the outside. One transposes a matrix."""

    def strides(self, shape: torch.Size) -> list[int]:
        strides, stride = [0] * len(shape), self.step
        for place in reversed(range(len(shape))):
            axis = (place - self.rotation) % len(shape)
            strides[axis] = stride
            stride = stride * max(shape[axis], 1) + self.padding
        return strides


class Guards:
    """Places tensors on a device, in turn by each placement, and watches their zones."""

    def __init__(self, device: str, placements: list[Placement]) -> None:
        self._device = device
        self._placements = placements
        self._zones: list[tuple[torch.Tensor, torch.Tensor]] = []

    def place(self, operands: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, self._place, operands)

    def assert_untouched(self) -> None:
        for index, (zone, before) in enumerate(self._zones):
            assert torch.equal(zone, before), f"input {index} or its guard zone was written"

    def _place(self, tensor: torch.Tensor) -> torch.Tensor:
        placement = self._placements[len(self._zones) % len(self._placements)]
        strides, size = placement.strides(tensor.shape), tensor.element_size()
        last = sum((extent - 1) * step for extent, step in zip(tensor.shape, strides, strict=True))
        reach = (last + 1 if tensor.numel() else 0) + placement.offset
        zone = _fenced(reach * size) if self._device == "cpu" else _with_margins(reach * size)
        margin = 0 if self._device == "cpu" else _GPU_MARGIN // size
        words = zone.view(bits(tensor).dtype)
        start = len(words) - margin - reach if placement.at_end else margin + placement.offset
        view = words.as_strided(tensor.shape, strides, start).copy_(bits(tensor))
        self._zones.append((zone, zone.clone()))
        return view.view(tensor.dtype)


def _fenced(size: int) -> torch.Tensor:
    """Whole pages, between two that fault."""
    page = mmap.PAGESIZE
    size += page - size % page
    pages = mmap.mmap(-1, size + 2 * page, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    zone = torch.frombuffer(pages, dtype=torch.uint8, count=size, offset=page)
    for fence in (zone.data_ptr() - page, zone.data_ptr() + size):
        assert _PROTECT(fence, page, _NO_ACCESS) == 0
    return zone.fill_(samples.POISON)


def _with_margins(size: int) -> torch.Tensor:
    size += -size % _GPU_MARGIN
    return samples.poisoned((size + 2 * _GPU_MARGIN,), torch.uint8, "cuda")
