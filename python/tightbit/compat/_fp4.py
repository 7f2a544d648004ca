"""FP4 as Blackwell's kernels hold it: what the TensorRT-LLM and vLLM functions share.

Swizzled scales are tiles of 128 rows by 4 blocks, in row-major order, padded with zeros. In a tile,
the scale of row `32 * i + j` and block `c` is byte `16 * j + 4 * i + c`.

Their global scale multiplies on the way to the codes, so it is the reciprocal of tightbit's.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tightbit._core.checks import check_companion, check_float_dtype, check_row_length, check_tensor
from tightbit._core.subnormals import with_subnormals
from tightbit._functional.quantize import SCALE_RULES
from tightbit._native.descriptor import describe, extend
from tightbit._native.formats import BY_NAME, Format, data_shape
from tightbit._native.library import ops
from tightbit._native.linear import run_linear
from tightbit.compat._common import call, check_single

NVFP4 = BY_NAME["nvfp4"]
_SWIZZLED_NVFP4 = extend(
    describe(NVFP4, (1, NVFP4.block_size)), x_format=NVFP4.name, swizzled_scales=1
)
MXFP4 = BY_NAME["mxfp4"]

_TILE_ROWS, _TILE_COLUMNS, _ROW_RUN = 128, 4, 32
_SMALL_TILE_ROWS = 8
_SAME_BYTES = (torch.float4_e2m1fn_x2, torch.float8_e4m3fn, torch.float8_e8m0fnu)


class Signature(NamedTuple):
    """What one drop-in matmul calls itself and its arguments."""

    op: str
    a: str
    b: str
    scale_a: str
    scale_b: str
    alpha: str


def swizzled_shape(rows: int, blocks: int) -> tuple[int, int]:
    return rows + -rows % _TILE_ROWS, blocks + -blocks % _TILE_COLUMNS


def unswizzle(scale: Tensor, rows: int, blocks: int) -> Tensor:
    height, width = swizzled_shape(rows, blocks)
    tile = (_ROW_RUN, _TILE_ROWS // _ROW_RUN, _TILE_COLUMNS)
    tiles = scale.reshape(height // _TILE_ROWS, width // _TILE_COLUMNS, *tile)
    return tiles.transpose(1, 3).reshape(height, width)[:rows, :blocks]


def in_small_tiles(scale: Tensor) -> Tensor:
    """Row-major scales in row-major tiles of 8 rows by 4 blocks, padded with zeros."""
    rows, blocks = scale.shape
    padded = pad(scale, (0, -blocks % _TILE_COLUMNS, 0, -rows % _SMALL_TILE_ROWS))
    tiles = padded.unflatten(1, (-1, _TILE_COLUMNS)).unflatten(0, (-1, _SMALL_TILE_ROWS))
    ordered: Tensor = tiles.transpose(1, 2).reshape(padded.shape)
    return ordered


def as_matrix(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def reciprocal(op: str, name: str, global_scale: Tensor | None, x: Tensor) -> Tensor:
    """tightbit's global scale, from upstream's."""
    check_single(op, name, global_scale, x)
    assert global_scale is not None
    given = global_scale.detach().reshape(())
    if torch.compiler.is_compiling():
        # Compiled for a GPU, a float32 division is approximate.
        return given.double().reciprocal().float()
    return with_subnormals(torch.reciprocal, given)


def quantize(
    op: str, x: Tensor, format: Format, global_scale: Tensor | None, swizzled: bool
) -> tuple[Tensor, Tensor]:
    """The codes and the 2-D scale bytes of a matrix. MX scales round up, so that nothing clips."""
    check_row_length(op, format, x.shape)
    blocks = (x.shape[0], x.shape[1] // format.block_size)
    codes = x.new_empty(data_shape(format, x.shape), dtype=torch.uint8)
    scale = x.new_empty(swizzled_shape(*blocks) if swizzled else blocks, dtype=torch.uint8)
    rule = SCALE_RULES.index("absmax" if format.has_global_scale else "ceil")
    options = (describe(format, (1, format.block_size)), rule, 0.0, None, global_scale, swizzled)
    call(op, ops.quantize_into.default, codes, scale, x, *options)
    return codes, scale


def checked_bytes(op: str, name: str, value: object, device: torch.device | None = None) -> Tensor:
    tensor = check_tensor(op, name, value)
    if tensor.dtype in _SAME_BYTES:
        tensor = tensor.view(torch.uint8)
    return check_companion(op, name, tensor, torch.uint8, device or tensor.device)


def count_blocks(op: str, name: str, codes: Tensor, block: int) -> tuple[int, int]:
    """The rows of packed codes, and the blocks in each."""
    if codes.dim() == 0 or 2 * codes.shape[-1] % block != 0:
        raise ValueError(
            f"tightbit.{op}: {name} must be [..., K/2] with K a multiple of {block}, got shape "
            f"{list(codes.shape)}"
        )
    return math.prod(codes.shape[:-1]), 2 * codes.shape[-1] // block


def checked_scales(
    op: str, name: str, value: object, blocks: tuple[int, int], codes: Tensor, swizzled: bool = True
) -> Tensor:
    """One byte for each block, and any padding, in a tensor of any shape."""
    scale = checked_bytes(op, name, value, codes.device)
    rows, columns = swizzled_shape(*blocks) if swizzled else blocks
    if scale.numel() != rows * columns:
        raise ValueError(
            f"tightbit.{op}: {name} must hold {rows * columns} bytes for {blocks[0]} rows of "
            f"{blocks[1]} blocks{', swizzled' if swizzled else ''}, got shape {list(scale.shape)}"
        )
    return scale.contiguous()


def op_arguments(
    names: Signature,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    alpha: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
) -> tuple[Any, ...]:
    """Those of the native op, for `[..., K/2]` by `[N, K/2]` NVFP4 codes with swizzled scales."""
    op = names.op
    a = checked_bytes(op, names.a, a)
    b = checked_bytes(op, names.b, b, a.device)
    a_blocks = count_blocks(op, names.a, a, NVFP4.block_size)
    if b.dim() != 2 or b.shape[1] != a.shape[-1]:
        raise ValueError(
            f"tightbit.{op}: {names.a} must be [..., K/2] and {names.b} [N, K/2], got "
            f"{list(a.shape)} and {list(b.shape)}"
        )
    scale_a = checked_scales(op, names.scale_a, scale_a, a_blocks, a)
    scale_b = checked_scales(op, names.scale_b, scale_b, (b.shape[0], a_blocks[1]), b)
    check_single(op, names.alpha, alpha, a)
    check_float_dtype(op, "out_dtype", out_dtype)
    descriptor = extend(_SWIZZLED_NVFP4, out_dtype=out_dtype)
    if bias is not None:
        check_tensor(op, "bias", bias)
    return (a, b, descriptor, bias, scale_a, None, None, scale_b, None, alpha)


def multiply(op: str, arguments: tuple[Any, ...], choice: int | None = None) -> Tensor:
    a, b, descriptor, *tables = arguments
    out: Tensor = call(op, run_linear, a, b, extend(descriptor, choice=choice), *tables)
    return out
