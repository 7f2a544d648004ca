"""SGLang's scaled matmuls and FP8 conversion. docs/compat.md lists the differences."""

import torch
from torch import Tensor

from tightbit._core.checks import check_floats
from tightbit._native.library import ops
from tightbit.compat._common import E4M3, FP8_CODES, INT8_CODES, call
from tightbit.compat._scaled_mm import Signature, scaled_mm

__all__ = ["cvt_fp8_e4m3", "fp8_blockwise_scaled_mm", "fp8_scaled_mm", "int8_scaled_mm"]

_ARGUMENTS = ("mat_a", "mat_b", "scales_a", "scales_b")
_INT8 = Signature("compat.sglang.int8_scaled_mm", *_ARGUMENTS, INT8_CODES)
_FP8 = Signature("compat.sglang.fp8_scaled_mm", *_ARGUMENTS, FP8_CODES)
_BLOCKWISE = Signature("compat.sglang.fp8_blockwise_scaled_mm", *_ARGUMENTS, FP8_CODES)


def int8_scaled_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scales_a: Tensor,
    scales_b: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
) -> Tensor:
    """`(mat_a @ mat_b) * scales_a * scales_b + bias`, for `[M, K]` and `[K, N]` INT8 codes.

    `mat_b` is read in place if it is column-major. The scales have 1 or M and 1 or N elements.
    """
    return scaled_mm(_INT8, mat_a, mat_b, scales_a, scales_b, out_dtype, bias)


def fp8_scaled_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scales_a: Tensor,
    scales_b: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
) -> Tensor:
    """`int8_scaled_mm`, for FP8 codes."""
    return scaled_mm(_FP8, mat_a, mat_b, scales_a, scales_b, out_dtype, bias)


def fp8_blockwise_scaled_mm(
    mat_a: Tensor, mat_b: Tensor, scales_a: Tensor, scales_b: Tensor, out_dtype: torch.dtype
) -> Tensor:
    """`mat_a @ mat_b` under `[M, ceil(K/128)]` and `[ceil(K/128), ceil(N/128)]` scales."""
    return scaled_mm(_BLOCKWISE, mat_a, mat_b, scales_a, scales_b, out_dtype, blockwise=True)


def cvt_fp8_e4m3(src: Tensor) -> Tensor:
    """The e4m3fn bytes of a vector of floats, as uint8. Its length must be even and positive."""
    op = "compat.sglang.cvt_fp8_e4m3"
    check_floats(op, "src", src)
    if src.dim() != 1 or src.numel() == 0 or src.numel() % 2 != 0:
        # SGLang's callers catch this type.
        raise RuntimeError(
            f"tightbit.{op}: src must be 1-D, of an even and positive length, got shape "
            f"{list(src.shape)}"
        )
    codes: Tensor = call(op, ops.cast.default, src, E4M3.name)
    return codes.view(torch.uint8)
