"""TensorRT-LLM's two types of FP4 product, of matrices or of batches of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tightbit._core.checks import check_companion, check_float_dtype, check_tensor
from tightbit._core.tensor import QuantizedTensor
from tightbit._functional.linear import linear
from tightbit.compat import _common, _fp4
from tightbit.compat._fp4 import MXFP4

W4A4_NVFP4, W4A8_MXFP4 = 0, 1
"""Upstream's `FP4GemmType`."""

Choose = Callable[[tuple[int, int, int]], int]
"""From M, N and K to the index of a kernel and its configuration."""


def checked_type(op: str, positional: object, named: object) -> int:
    """The positional argument is a type, unless it is a bool: then it is `sfUseUE8M0`."""
    if positional is True:
        raise ValueError(f"tightbit.{op}: the scales must be ue4m3, got sfUseUE8M0=True")
    if positional is not False and named is not None:
        raise TypeError(f"tightbit.{op}: got fp4GemmType twice")
    given = positional if named is None else named
    if not isinstance(given, int) or given not in (W4A4_NVFP4, W4A8_MXFP4):
        raise ValueError(f"tightbit.{op}: fp4GemmType must be 0 or 1, got {given!r}")
    return W4A8_MXFP4 if given == W4A8_MXFP4 else W4A4_NVFP4


def gemm(
    op: str,
    operands: tuple[Tensor, ...],
    kind: int,
    dtype: torch.dtype,
    choose: Choose | None = None,
) -> Tensor:
    """`operands` are `mat1`, `mat2`, their scales and `globalScale`."""
    mat1, mat2, scale1, scale2, alpha = operands
    if check_tensor(op, "mat2", mat2).dim() == 3:
        batches = zip(*_batches(op, mat1, mat2, scale1, scale2), strict=True)
        return torch.stack([gemm(op, (*each, alpha), kind, dtype, choose) for each in batches])
    if kind == W4A8_MXFP4:
        return _mx_gemm(op, mat1, mat2, scale1, scale2, alpha, dtype)
    arguments = nvfp4_arguments(op, operands, dtype)
    if choose is None:
        return _fp4.multiply(op, arguments)
    shape = (mat1.shape[:-1].numel(), mat2.shape[0], 2 * mat2.shape[1])
    return _fp4.multiply(op, arguments, choose(shape))


def nvfp4_arguments(op: str, operands: tuple[Tensor, ...], dtype: torch.dtype) -> tuple[Any, ...]:
    names = _fp4.Signature(op, "mat1", "mat2", "mat1Scale", "mat2Scale", "globalScale")
    mat1, mat2, scale1, scale2, alpha = operands
    return _fp4.op_arguments(names, mat1, mat2, scale1, scale2, alpha, dtype)


def _batches(op: str, mat1: Tensor, mat2: Tensor, *scales: Tensor) -> list[Tensor]:
    count = mat2.shape[0]
    if check_tensor(op, "mat1", mat1).dim() != 3 or mat1.shape[0] != count or count == 0:
        raise ValueError(
            f"tightbit.{op}: mat1 and mat2 must be batches of as many matrices, and at least one, "
            f"got {list(mat1.shape)} and {list(mat2.shape)}"
        )
    for name, scale in zip(("mat1Scale", "mat2Scale"), scales, strict=True):
        if check_tensor(op, name, scale).numel() % count != 0:
            raise ValueError(
                f"tightbit.{op}: {name} must hold the scales of {count} matrices, got shape "
                f"{list(scale.shape)}"
            )
    return [mat1, mat2, *(scale.reshape(count, scale.numel() // count) for scale in scales)]


def _mx_gemm(
    op: str,
    mat1: Tensor,
    mat2: Tensor,
    scale1: Tensor,
    scale2: Tensor,
    alpha: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    b = _fp4.checked_bytes(op, "mat2", mat2)
    a = check_companion(op, "mat1", mat1, torch.float8_e4m3fn, b.device)
    rows, blocks = _fp4.count_blocks(op, "mat2", b, MXFP4.block_size)
    columns = blocks * MXFP4.block_size
    if b.dim() != 2 or a.shape[-1:] != (columns,):
        raise ValueError(
            f"tightbit.{op}: mat1 must be [..., K] and mat2 [N, K/2], got {list(a.shape)} and "
            f"{list(b.shape)}"
        )
    _common.check_single(op, "globalScale", alpha, b)
    check_float_dtype(op, "out_dtype", dtype)

    def scales(name: str, swizzled: Tensor, count: int) -> Tensor:
        checked = _fp4.checked_scales(op, name, swizzled, (count, blocks), b)
        return _fp4.unswizzle(checked, count, blocks)

    codes = _fp4.as_matrix(a)
    x = QuantizedTensor("mxfp8", codes.shape, codes, scales("mat1Scale", scale1, codes.shape[0]))
    table = scales("mat2Scale", scale2, rows)
    w = QuantizedTensor(MXFP4.name, (rows, columns), b, table, global_scale=alpha.reshape(()))
    return linear(x, w, out_dtype=dtype).view(*a.shape[:-1], rows)
