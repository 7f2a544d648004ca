"""GGUF's MXFP4 and NVFP4 blocks, rearranged into the formats of those names and back.

A block is its scale bytes, and then for each of them a run of E2M1 codes: the first half in the low
nibbles, and the second in the high. These are plain torch ops, so they run on any device.
"""

import torch
from torch import Tensor

from tightbit._core.checks import check_whole_blocks
from tightbit._native.formats import Format

_SIGN, _MAGNITUDE = 8, 7
_LARGEST_E8M0 = 254
_E4M3_NAN, _E4M3_MAGNITUDE = 0x7F, 0x7F


def _mend_mxfp4(codes: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Byte 255 is 2^128 there and NaN here, so half of it goes into the codes.

    Codes above 3 cannot be doubled, but those values are beyond float32 either way.
    """
    magnitudes = codes & _MAGNITUDE
    doubled = torch.minimum(2 * magnitudes, magnitudes + 2).clamp(max=_MAGNITUDE) | codes & _SIGN
    codes = torch.where(scale[..., None] > _LARGEST_E8M0, doubled, codes)
    return codes, scale.clamp(max=_LARGEST_E8M0)


def _mend_nvfp4(codes: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Scales have no sign there, and the byte that is NaN here counts as zero."""
    return codes, scale.masked_fill(scale == _E4M3_NAN, 0) & _E4M3_MAGNITUDE


FP4_BLOCKS = {"mxfp4": (1, _mend_mxfp4), "nvfp4": (4, _mend_nvfp4)}
"""How many scales a block has, and what makes them and its codes standard."""


def split_blocks(op: str, format: Format, data: Tensor) -> tuple[Tensor, Tensor]:
    """The standard data and scales of rows of blocks."""
    scales, mend = FP4_BLOCKS[format.name]
    block_bytes = scales * (1 + format.type_size)
    check_whole_blocks(op, f"GGUF's {format.name}", block_bytes, data)
    rows, count = data.shape[:-1], data.shape[-1] // block_bytes
    blocks = data.reshape(*rows, count, block_bytes)
    runs = blocks[..., scales:].reshape(*rows, count * scales, format.type_size)
    codes = torch.cat([runs & 15, runs >> 4], -1)
    # GGUF has no negative zero.
    codes, scale = mend(codes.masked_fill(codes == _SIGN, 0), blocks[..., :scales].flatten(-2))
    pairs = codes[..., 0::2] | codes[..., 1::2] << 4
    return pairs.flatten(-2).contiguous(), scale.contiguous()


def join_blocks(format: str, data: Tensor, scale: Tensor) -> Tensor:
    """Rows of blocks, from the standard data and scales."""
    scales, rows = FP4_BLOCKS[format][0], data.shape[:-1]
    codes = torch.stack([data & 15, data >> 4], -1).view(*scale.shape, 2, -1)
    runs = (codes[..., 0, :] | codes[..., 1, :] << 4).view(*rows, scale.shape[-1] // scales, -1)
    return torch.cat([scale.view(torch.uint8).reshape(*rows, -1, scales), runs], -1).flatten(-2)
