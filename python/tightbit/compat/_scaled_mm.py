"""`a @ b` on codes, with `b` as `[K, N]`: the product behind every drop-in matmul."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tightbit._core.checks import check_companion, check_float_dtype, check_floats, check_tensor
from tightbit._native.descriptor import describe, extend, pair
from tightbit._native.formats import ROW, TENSOR, Extents, Format
from tightbit._native.linear import run_linear
from tightbit.compat._common import Codes, call, check_count, format_of

_BLOCK = 128


class Signature(NamedTuple):
    """What one drop-in function calls itself and its arguments, and the codes that it takes."""

    op: str
    a: str
    b: str
    scale_a: str
    scale_b: str
    codes: Codes


def scaled_mm(
    names: Signature,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
    *,
    blockwise: bool | None = False,
    azp_adj: Tensor | None = None,
    azp: Tensor | None = None,
) -> Tensor:
    """With `blockwise=None`, scales are blockwise unless they count as tensor or row scales."""
    op = names.op
    a_format, b_format = _check_operands(names, a, b)
    m, (k, n) = math.prod(a.shape[:-1]), b.shape
    check_companion(op, names.scale_a, scale_a, torch.float32, a.device)
    check_companion(op, names.scale_b, scale_b, torch.float32, a.device)
    check_float_dtype(op, "out_dtype", out_dtype)
    if bias is not None:
        check_floats(op, "bias", bias)
        bias = _vector(op, "bias", bias, bias.dtype, a.device, [n])

    by_rows = _is_one_or(scale_a, m) and _is_one_or(scale_b, n)
    if blockwise or (blockwise is None and not by_rows):
        k_blocks, n_blocks = ((extent + _BLOCK - 1) // _BLOCK for extent in (k, n))
        shapes = [m, k_blocks], [k_blocks, n_blocks]
        if scale_a.dim() > 2 and scale_a.shape[:-1] == a.shape[:-1]:
            scale_a = scale_a.flatten(end_dim=-2)
        if not (_has_shape(scale_a, shapes[0]) and _has_shape(scale_b, shapes[1])):
            otherwise = "" if blockwise else f", or 1 or {m} and 1 or {n} elements"
            raise ValueError(
                f"tightbit.{op}: {names.scale_a} and {names.scale_b} must have shapes {shapes[0]} "
                f"and {shapes[1]}{otherwise}, got {list(scale_a.shape)} and {list(scale_b.shape)}"
            )
        scale_a, scale_b = scale_a.reshape(shapes[0]), scale_b.reshape(shapes[1]).t()
        a_block, b_block = (1, _BLOCK), (_BLOCK, _BLOCK)
    else:
        scale_a, a_block = _row_scales(op, names.scale_a, scale_a, m)
        scale_b, b_block = _row_scales(op, names.scale_b, scale_b, n)

    if azp_adj is not None:
        azp_adj = _vector(op, "azp_adj", azp_adj, torch.int32, a.device, [n])
    if azp is not None:
        azp = _vector(op, "azp", azp, torch.int32, a.device, [1, m]).unsqueeze(1).expand(m, 1)
        scale_a, a_block = scale_a.expand(m, 1), ROW

    descriptor = extend(
        describe(b_format, b_block),
        x_format=a_format.name,
        x_block=pair(a_block),
        out_dtype=out_dtype,
    )
    tables = (scale_a, azp, None, scale_b, None, None, azp_adj)
    out: Tensor = call(op, run_linear, a, b.t(), descriptor, bias, *tables)
    return out


def _check_operands(names: Signature, a: Tensor, b: Tensor) -> tuple[Format, Format]:
    op = names.op
    a_format = format_of(op, names.a, check_tensor(op, names.a, a).dtype, names.codes)
    b_format = format_of(op, names.b, check_tensor(op, names.b, b).dtype, names.codes)
    check_companion(op, names.b, b, b.dtype, a.device)
    if a.is_floating_point() != b.is_floating_point():
        raise ValueError(
            f"tightbit.{op}: {names.a} and {names.b} must be both int8 or both FP8, got {a.dtype} "
            f"and {b.dtype}"
        )
    if a.dim() == 0 or b.dim() != 2 or a.shape[-1] != b.shape[0]:
        raise ValueError(
            f"tightbit.{op}: {names.a} must be [..., K] and {names.b} [K, N], got {list(a.shape)} "
            f"and {list(b.shape)}"
        )
    return a_format, b_format


def _is_one_or(scale: Tensor, rows: int) -> bool:
    return scale.numel() == 1 or scale.numel() == rows


def _has_shape(scale: Tensor, shape: list[int]) -> bool:
    """A single row or column may come as a vector."""
    if scale.dim() == 1:
        return (shape[0] == 1 or shape[1] == 1) and scale.numel() == shape[0] * shape[1]
    return list(scale.shape) == shape


def _row_scales(op: str, name: str, scale: Tensor, rows: int) -> tuple[Tensor, Extents]:
    if scale.numel() == 1:
        return scale, TENSOR
    check_count(op, name, scale, [1, rows])
    return scale.reshape(rows, 1), ROW


def _vector(
    op: str, name: str, value: Tensor, dtype: torch.dtype, device: torch.device, counts: list[int]
) -> Tensor:
    check_count(op, name, check_companion(op, name, value, dtype, device), counts)
    return value.flatten()
