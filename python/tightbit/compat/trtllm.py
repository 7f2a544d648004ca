"""TensorRT-LLM's FP4 functions, on any device. docs/compat.md lists the differences."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from tightbit._core.checks import check_row_length, check_rows, check_tensor
from tightbit._core.tensor import QuantizedTensor
from tightbit._native.formats import Format, value_shape
from tightbit.compat import _common, _fp4
from tightbit.compat._fp4 import MXFP4, NVFP4
from tightbit.compat._fp4_gemm import checked_type, gemm
from tightbit.compat._fp4_runner import FP4GemmRunner

__all__ = [
    "FP4GemmRunner",
    "e2m1_and_ufp8sf_scale_to_float_v2",
    "fp4_gemm",
    "fp4_quantize",
]

_LARGEST_E2M1 = 6.0


def fp4_quantize(
    input: Tensor,
    globalScale: Tensor | None,
    sfVecSize: int,
    sfUseUE8M0: bool = False,
    isSfSwizzledLayout: bool = True,
) -> tuple[Tensor, Tensor]:
    """Quantize `[..., K]` values, and return `[..., K/2]` codes and a vector of scale bytes.

    Args:
        input: Floats, or e4m3fn values that have been multiplied by `globalScale / 6`.
        globalScale: One float32 that multiplies the values, usually `448 * 6 / amax`. Blocks of 32
            do not use it. With `sfUseUE8M0` it may be None.
        sfVecSize: The values that share a scale: 16, or with `sfUseUE8M0` also 32.
        sfUseUE8M0: Powers of two, rounded up, in place of e4m3 scales.
        isSfSwizzledLayout: False leaves the scales row-major, with no padding.
    """
    op = "compat.trtllm.fp4_quantize"
    format = _format_of(op, sfVecSize, sfUseUE8M0)
    is_fp8 = check_tensor(op, "input", input).dtype == torch.float8_e4m3fn
    x = input.float() if is_fp8 else input.detach()
    check_rows(op, "input", x)
    check_row_length(op, NVFP4 if sfVecSize == NVFP4.block_size else MXFP4, x.shape)
    x = _fp4.as_matrix(x)

    has_half_blocks = sfVecSize != format.block_size
    global_scale = None
    if not sfUseUE8M0:
        global_scale = _fp4.reciprocal(op, "globalScale", globalScale, x)
        if is_fp8:
            x = (x * (_LARGEST_E2M1 * global_scale)).half()
    elif is_fp8:
        # Undoing the input's factor and then applying globalScale leaves only this.
        x = x * _LARGEST_E2M1
    elif has_half_blocks and globalScale is not None:
        _common.check_single(op, "globalScale", globalScale, x)
        x = x.float() * globalScale.detach().reshape(())

    if has_half_blocks:
        x = _padded_blocks(x, sfVecSize)
    codes, scale = _fp4.quantize(op, x, format, global_scale, bool(isSfSwizzledLayout))
    if has_half_blocks:
        codes = _halved_blocks(codes, MXFP4.type_size).contiguous()
    return codes.view(*input.shape[:-1], codes.shape[1]), scale.flatten()


def e2m1_and_ufp8sf_scale_to_float_v2(
    packed: Tensor,
    sf: Tensor,
    globalScale: Tensor | None,
    sfVecSize: int,
    sfType: int,
    isSfSwizzledLayout: bool = True,
) -> Tensor:
    """The float32 values of what `fp4_quantize` returned.

    Args:
        globalScale: One float32 that multiplies the values, and so the reciprocal of the one that
            they were quantized with. None stands for 1.
        sfType: 1 for e4m3 scales, 0 for powers of two.
    """
    op = "compat.trtllm.e2m1_and_ufp8sf_scale_to_float_v2"
    if sfType not in (0, 1):
        raise ValueError(f"tightbit.{op}: sfType must be 0 (ue8m0) or 1 (ue4m3), got {sfType!r}")
    format = _format_of(op, sfVecSize, sfType == 0)
    packed = _fp4.checked_bytes(op, "packed", packed)
    blocks = _fp4.count_blocks(op, "packed", packed, sfVecSize)
    scale = _fp4.checked_scales(op, "sf", sf, blocks, packed, bool(isSfSwizzledLayout))
    scale = _fp4.unswizzle(scale, *blocks) if isSfSwizzledLayout else scale.view(blocks)
    if globalScale is not None:
        _common.check_single(op, "globalScale", globalScale, packed)
        globalScale = globalScale.reshape(())

    codes = _fp4.as_matrix(packed)
    has_half_blocks = sfVecSize != format.block_size
    if has_half_blocks:
        codes = _padded_blocks(codes, NVFP4.type_size)
    shape = value_shape(format, codes.shape)
    values = QuantizedTensor(
        format.name, shape, codes, scale, global_scale=globalScale
    ).dequantize()
    if has_half_blocks:
        values = _halved_blocks(values, MXFP4.block_size).contiguous()
    return values.view(*packed.shape[:-1], values.shape[1])


def fp4_gemm(
    mat1: Tensor,
    mat2: Tensor,
    mat1Scale: Tensor,
    mat2Scale: Tensor,
    globalScale: Tensor,
    sfUseUE8M0: bool | int = False,
    out_dtype: torch.dtype | None = None,
    *,
    fp4GemmType: int | None = None,
) -> Tensor:
    """`globalScale * mat1 @ mat2.T`, for `[..., K/2]` and `[N, K/2]` codes with swizzled scales.

    Args:
        mat2: May be a batch `[B, N, K/2]`, under `[B, M, K/2]`. Each matrix has its own scales.
        globalScale: `1 / (Ga * Gb)`, for the two that `fp4_quantize` was given.
        sfUseUE8M0: Must be False. An integer in its place is `fp4GemmType`.
        out_dtype: By default float16.
        fp4GemmType: 0 for NVFP4, or 1 for `[..., K]` MXFP8 codes by MXFP4.
    """
    op = "compat.trtllm.fp4_gemm"
    dtype = torch.float16 if out_dtype is None else out_dtype
    operands = (mat1, mat2, mat1Scale, mat2Scale, globalScale)
    return gemm(op, operands, checked_type(op, sfUseUE8M0, fp4GemmType), dtype)


def _format_of(op: str, block: object, powers_of_two: bool) -> Format:
    blocks = (NVFP4.block_size, MXFP4.block_size) if powers_of_two else (NVFP4.block_size,)
    if not isinstance(block, int) or block not in blocks:
        raise ValueError(
            f"tightbit.{op}: sfVecSize must be 16, or 32 with ue8m0 scales, got {block!r} with "
            f"{'ue8m0' if powers_of_two else 'ue4m3'} scales"
        )
    return MXFP4 if powers_of_two else NVFP4


def _padded_blocks(matrix: Tensor, length: int) -> Tensor:
    """As many zeros after each run of that length. It makes an MX block out of 16 values."""
    rows, columns = matrix.shape
    return pad(matrix.reshape(rows, columns // length, length), (0, length)).flatten(1)


def _halved_blocks(matrix: Tensor, length: int) -> Tensor:
    """The first half of each run of that length."""
    rows, columns = matrix.shape
    return matrix.view(rows, columns // length, length)[..., : length // 2].flatten(1)
