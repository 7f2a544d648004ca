"""vLLM's quantization and scaled matmul functions. docs/compat.md lists the differences."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from tightbit._core.checks import (
    check_companion,
    check_flags,
    check_matrix,
    check_row_length,
    check_rows,
    check_tensor,
)
from tightbit._core.subnormals import with_subnormals
from tightbit._functional.fused import check_norm
from tightbit._native.descriptor import describe
from tightbit._native.formats import ROW, TENSOR, WHOLE, Extents, scale_shape
from tightbit._native.library import ops
from tightbit.compat import _common, _fp4, _fused
from tightbit.compat._common import ALL_CODES, E4M3, FP8_CODES, INT8, INT8_CODES
from tightbit.compat._experts import fused_experts
from tightbit.compat._scaled_mm import Signature, scaled_mm

__all__ = [
    "cutlass_scaled_fp4_mm",
    "cutlass_scaled_mm",
    "cutlass_scaled_mm_azp",
    "fused_add_rms_norm_static_fp8_quant",
    "fused_experts",
    "per_token_group_quant_fp8",
    "rms_norm_dynamic_per_token_quant",
    "rms_norm_per_block_quant",
    "rms_norm_static_fp8_quant",
    "scaled_fp4_quant",
    "scaled_fp8_quant",
    "scaled_int8_quant",
    "silu_and_mul_per_block_quant",
    "silu_and_mul_quant",
]

_MM = Signature("compat.vllm.cutlass_scaled_mm", "a", "b", "scale_a", "scale_b", ALL_CODES)
_MM_AZP = _MM._replace(op="compat.vllm.cutlass_scaled_mm_azp", codes=INT8_CODES)
_FP4_MM = _fp4.Signature(
    "compat.vllm.cutlass_scaled_fp4_mm", "a", "b", "block_scale_a", "block_scale_b", "alpha"
)
_MOST_ROWS_IN_SMALL_TILES = 32
_TMA_SCALES = 4
"""The float32 scales in the 16 bytes to which TMA wants each column aligned."""


def scaled_fp8_quant(
    input: Tensor,
    scale: Tensor | None = None,
    num_token_padding: int | None = None,
    scale_ub: Tensor | None = None,
    use_per_token_if_dynamic: bool = False,
    output: Tensor | None = None,
    group_shape: tuple[int, int] | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantize `[M, K]` floats to FP8, and return the codes and the scale.

    Args:
        scale: Static scales, which are handed back: one element, a vector with `group_shape`, or
            a matrix with one for each group. Without them the scale is `[1]`, or one for each row.
        num_token_padding: The least number of rows in the result. The added rows are zero.
        scale_ub: One float32 that caps each row's largest magnitude, in the per-token mode.
        use_per_token_if_dynamic: One dynamic scale for each row.
        output: Receives the codes, and sets their dtype. By default e4m3fn.
        group_shape: The rows and columns that share a static scale. -1 is the whole axis.
    """
    op = "compat.vllm.scaled_fp8_quant"
    check_rows(op, "input", input)
    check_matrix(op, "input", input.shape)
    rows, columns = input.shape
    padded = _padded_rows(op, rows, num_token_padding, output)
    if output is None:
        # Plain bytes, because Inductor cannot fill part of an FP8 tensor on the CPU.
        format, storage = E4M3, input.new_empty((padded, columns), dtype=torch.uint8)
    else:
        format, storage = _common.output_format(op, "output", output, input, FP8_CODES), output
    codes = _without_padding(storage, rows)

    if scale is not None:
        check_companion(op, "scale", scale, torch.float32, input.device)
        table, extents = _static_groups(op, input, scale, group_shape)
        _common.encode_into(op, codes, table, input, format, extents)
    elif use_per_token_if_dynamic:
        if scale_ub is not None:
            _common.check_single(op, "scale_ub", scale_ub, input)
        scale = input.new_empty((padded, 1), dtype=torch.float32)
        table = _without_padding(scale, rows)
        _common.quantize_into(op, codes, table, input, format, ROW, amax_ceiling=scale_ub)
    else:
        scale = input.new_empty(1, dtype=torch.float32)
        _common.quantize_into(op, codes, scale, input, format, TENSOR)
    return storage.view(format.data_dtype) if output is None else output, scale


def per_token_group_quant_fp8(
    x: Tensor,
    group_size: int,
    eps: float = 1e-10,
    dtype: torch.dtype | None = None,
    column_major_scales: bool = False,
    tma_aligned_scales: bool = False,
    out_q: Tensor | None = None,
    use_ue8m0: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantize `[..., M, K]` floats to FP8, and return the codes and `[..., M, groups]` scales.

    Args:
        group_size: The columns of one row that share a scale.
        eps: The least that a group's largest magnitude is taken to be.
        dtype: An FP8 dtype. By default that of `out_q`, or e4m3fn.
        column_major_scales: Lay the scales out with M contiguous.
        tma_aligned_scales: Start each of those columns at a multiple of 16 bytes.
        out_q: Receives the codes.
        use_ue8m0: Round the scales up to powers of two. They stay float32.
    """
    op = "compat.vllm.per_token_group_quant_fp8"
    check_rows(op, "x", x)
    groups = _common.count_groups(op, x, group_size)
    if not isinstance(eps, (int, float)):
        raise TypeError(f"tightbit.{op}: eps must be a number, got {eps!r}")
    format = E4M3 if dtype is None else _common.format_of(op, "dtype", dtype, FP8_CODES)
    if out_q is None:
        out_q = x.new_empty(x.shape, dtype=format.data_dtype)
    else:
        format = _common.output_format(op, "out_q", out_q, x, FP8_CODES)
        if dtype not in (None, format.data_dtype):
            raise ValueError(f"tightbit.{op}: out_q must be {dtype}, got {out_q.dtype}")

    shape = [*x.shape[:-1], groups]
    if column_major_scales and x.dim() > 1:
        strides = _column_major(shape, _TMA_SCALES if tma_aligned_scales else 1)
        scale = x.new_empty_strided(shape, strides, dtype=torch.float32)
    else:
        scale = x.new_empty(shape, dtype=torch.float32)
    rule = "ceil" if use_ue8m0 else "absmax"
    _common.quantize_into(op, out_q, scale, x, format, (1, group_size), rule=rule, amax_floor=eps)
    return out_q, scale


def scaled_int8_quant(
    input: Tensor,
    scale: Tensor | None = None,
    azp: Tensor | None = None,
    symmetric: bool = True,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Quantize `[..., K]` floats to INT8, and return the codes, the scale and any zero point.

    A given `scale` and `azp` have one element each, and are handed back. Without them, each row
    gets its own, shaped `[M, 1]`.
    """
    op = "compat.vllm.scaled_int8_quant"
    check_rows(op, "input", input)
    check_flags(op, symmetric=symmetric)
    if (azp is not None) != (scale is not None and not symmetric):
        raise ValueError(
            f"tightbit.{op}: azp must be given exactly when there is a scale and symmetric=False, "
            f"got {'no' if azp is None else 'an'} azp, {'no' if scale is None else 'a'} scale and "
            f"symmetric={symmetric}"
        )
    if scale is None:
        descriptor = describe(INT8, ROW)
        codes, scales, zeros, _ = _common.call(
            op, ops.quantize.default, input, descriptor, symmetric, 0
        )
        column = (math.prod(input.shape[:-1]), 1)
        return codes, scales.view(column), None if symmetric else zeros.view(column)
    _common.check_single(op, "scale", scale, input)
    if azp is not None:
        _common.check_single(op, "azp", azp, input, torch.int32)
    codes = _common.call(op, ops.quantize_static.default, input, scale, azp, describe(INT8, TENSOR))
    return codes, scale, azp


def rms_norm_static_fp8_quant(
    result: Tensor, input: Tensor, weight: Tensor, scale: Tensor, epsilon: float
) -> None:
    """Write the FP8 codes of the norm of `[..., K]` floats, under one given scale."""
    op = "compat.vllm.rms_norm_static_fp8_quant"
    _fused.norm_static(op, result, input, None, weight, scale, epsilon)


def fused_add_rms_norm_static_fp8_quant(
    result: Tensor, input: Tensor, residual: Tensor, weight: Tensor, scale: Tensor, epsilon: float
) -> None:
    """Add `input` to `residual` in place, and write the FP8 codes of the norm of that."""
    op = "compat.vllm.fused_add_rms_norm_static_fp8_quant"
    check_tensor(op, "residual", residual)
    _fused.norm_static(op, result, input, residual, weight, scale, epsilon)


def rms_norm_dynamic_per_token_quant(
    result: Tensor,
    input: Tensor,
    weight: Tensor,
    scale: Tensor,
    epsilon: float,
    scale_ub: Tensor | None = None,
    residual: Tensor | None = None,
) -> None:
    """Write the FP8 or INT8 codes of the norm of `[..., K]` floats, and a scale for each row.

    Args:
        scale_ub: One float32 that caps each row's largest magnitude.
        residual: Is added to `input` first, and receives the sum.
    """
    op = "compat.vllm.rms_norm_dynamic_per_token_quant"
    check_norm(op, "input", input, weight, "epsilon", epsilon, residual)
    table = _fused.scale_table(op, "scale", scale, input, 1)
    _fused.norm_dynamic(op, result, input, weight, table, epsilon, scale_ub, residual, ROW)


def rms_norm_per_block_quant(
    result: Tensor,
    input: Tensor,
    weight: Tensor,
    scale: Tensor,
    epsilon: float,
    scale_ub: Tensor | None,
    residual: Tensor | None,
    group_size: int,
    is_scale_transposed: bool,
) -> None:
    """`rms_norm_dynamic_per_token_quant`, with a scale for each `group_size` columns of a row.

    The scales are `[M, groups]`, and column-major if `is_scale_transposed`.
    """
    op = "compat.vllm.rms_norm_per_block_quant"
    check_norm(op, "input", input, weight, "epsilon", epsilon, residual)
    groups = _common.count_groups(op, input, group_size)
    table = _fused.scale_table(op, "scale", scale, input, groups, is_scale_transposed)
    extents = (1, group_size)
    _fused.norm_dynamic(op, result, input, weight, table, epsilon, scale_ub, residual, extents)


def silu_and_mul_quant(result: Tensor, input: Tensor, scale: Tensor) -> None:
    """Write the FP8 codes of `silu(gate) * up`, the halves of `[..., 2 * K]`, under one scale."""
    op = "compat.vllm.silu_and_mul_quant"
    gate, up = _fused.halves(op, input)
    format = _common.output_format(op, "result", result, gate, FP8_CODES)
    _common.check_single(op, "scale", scale, input)
    _fused.run(
        op, (result, None, None), (gate, up, None, 0.0), describe(format, TENSOR), given_scale=scale
    )


def silu_and_mul_per_block_quant(
    out: Tensor,
    input: Tensor,
    scales: Tensor,
    group_size: int,
    scale_ub: Tensor | None = None,
    is_scale_transposed: bool = False,
) -> None:
    """`silu_and_mul_quant` to FP8 or INT8, writing a scale for each `group_size` columns of a row.

    Args:
        scales: `[M, groups]`, and column-major if `is_scale_transposed`.
        scale_ub: One float32 that caps the scales themselves.
    """
    op = "compat.vllm.silu_and_mul_per_block_quant"
    gate, up = _fused.halves(op, input)
    format = _common.output_format(op, "out", out, gate, ALL_CODES)
    groups = _common.count_groups(op, gate, group_size)
    table = _fused.scale_table(op, "scales", scales, gate, groups, is_scale_transposed)
    ceiling = None
    if scale_ub is not None:
        _common.check_single(op, "scale_ub", scale_ub, input)
        limits = torch.finfo if format.data_dtype.is_floating_point else torch.iinfo
        ceiling = with_subnormals(torch.mul, scale_ub, limits(format.data_dtype).max)
    _fused.run(
        op,
        (out, table, None),
        (gate, up, None, 0.0),
        describe(format, (1, group_size)),
        amax_ceiling=ceiling,
        rounds_product=False,
    )


def cutlass_scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
) -> Tensor:
    """`(a @ b) * scale_a * scale_b + bias`, for `[..., K]` and `[K, N]` INT8 or FP8 codes.

    `b` is read in place if it is column-major. The scales have 1 or M and 1 or N elements, or are
    blockwise: `[M, ceil(K/128)]` and `[ceil(K/128), ceil(N/128)]`.
    """
    return scaled_mm(_MM, a, b, scale_a, scale_b, out_dtype, bias, blockwise=None)


def cutlass_scaled_mm_azp(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype,
    azp_adj: Tensor,
    azp: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """`cutlass_scaled_mm` for INT8, with `azp[m] * azp_adj[n]` taken from each integer sum.

    `azp_adj` holds the column sums of `b`. Without `azp`, it is subtracted as it is.
    """
    check_tensor(_MM_AZP.op, "azp_adj", azp_adj)
    return scaled_mm(_MM_AZP, a, b, scale_a, scale_b, out_dtype, bias, azp_adj=azp_adj, azp=azp)


def scaled_fp4_quant(
    input: Tensor,
    input_global_scale: Tensor,
    is_sf_swizzled_layout: bool = True,
    backend: str = "none",
    padded_n: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantize `[..., K]` floats to NVFP4, and return `[M, K/2]` codes and e4m3fn scales.

    Args:
        input_global_scale: One float32 that multiplies the values, usually `448 * 6 / amax`.
        is_sf_swizzled_layout: Swizzled scales have M rounded up to 128 and K/16 to 4. The others
            are `[M, K/16]`, row-major.
        backend: With "trtllm" in it, the scales of up to 32 rows are in tiles of 8 rows by 4.
        padded_n: Pads the rows with zeros to this K.
    """
    op = "compat.vllm.scaled_fp4_quant"
    check_rows(op, "input", input)
    check_row_length(op, _fp4.NVFP4, input.shape)
    check_flags(op, is_sf_swizzled_layout=is_sf_swizzled_layout)
    if not isinstance(backend, str):
        raise TypeError(f"tightbit.{op}: backend must be a string, got {backend!r}")
    global_scale = _fp4.reciprocal(op, "input_global_scale", input_global_scale, input)
    x = _fp4.as_matrix(input)
    if padded_n is not None and padded_n != (columns := x.shape[1]):
        is_integer = isinstance(padded_n, (int, torch.SymInt))
        if not is_integer or padded_n < columns or padded_n % _fp4.NVFP4.block_size != 0:
            raise ValueError(
                f"tightbit.{op}: padded_n must be a multiple of 16 from {columns} on, got "
                f"{padded_n!r}"
            )
        x = pad(x.detach(), (0, padded_n - columns))
    if "trtllm" in backend and x.shape[0] <= _MOST_ROWS_IN_SMALL_TILES:
        codes, scale = _fp4.quantize(op, x, _fp4.NVFP4, global_scale, False)
        scale = _fp4.in_small_tiles(scale)
    else:
        codes, scale = _fp4.quantize(op, x, _fp4.NVFP4, global_scale, is_sf_swizzled_layout)
    return codes, scale.view(torch.float8_e4m3fn)


def cutlass_scaled_fp4_mm(
    a: Tensor,
    b: Tensor,
    block_scale_a: Tensor,
    block_scale_b: Tensor,
    alpha: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
) -> Tensor:
    """`alpha * a @ b.T + bias`, for `[..., K/2]` and `[N, K/2]` codes from `scaled_fp4_quant`.

    `alpha` is the reciprocal of the product of their global scales.
    """
    operands = (a, b, block_scale_a, block_scale_b, alpha)
    return _fp4.multiply(_FP4_MM.op, _fp4.op_arguments(_FP4_MM, *operands, out_dtype, bias))


def _padded_rows(op: str, rows: int, padding: int | None, output: Tensor | None) -> int:
    if padding is None:
        return rows
    if output is not None or not isinstance(padding, (int, torch.SymInt)):
        raise ValueError(
            f"tightbit.{op}: num_token_padding must be an integer, and None if output is given, "
            f"got {padding!r}"
        )
    return max(rows, padding)


def _without_padding(tensor: Tensor, rows: int) -> Tensor:
    """The first rows. The others are set to zero."""
    if tensor.shape[0] == rows:
        return tensor
    tensor[rows:].zero_()
    return tensor[:rows]


def _static_groups(
    op: str, x: Tensor, scale: Tensor, group_shape: tuple[int, int] | None
) -> tuple[Tensor, Extents]:
    """The scales as a matrix, and the block that each one covers."""
    if scale.numel() == 1:
        return scale, TENSOR
    if group_shape is not None:
        is_pair = isinstance(group_shape, (tuple, list)) and len(group_shape) == 2
        if not is_pair or not all(isinstance(n, int) and (n == -1 or n > 0) for n in group_shape):
            raise ValueError(
                f"tightbit.{op}: group_shape must be two integers, each positive or -1, got "
                f"{group_shape!r}"
            )
        rows, columns = (WHOLE if n == -1 else n for n in group_shape)
    elif scale.dim() == 2:
        rows, columns = (_even_share(x.shape[axis], scale.shape[axis]) for axis in range(2))
    else:
        raise ValueError(
            f"tightbit.{op}: without a group_shape, scale must be 2-D or have one element, got "
            f"shape {list(scale.shape)}"
        )
    groups = scale_shape(x.shape, (rows, columns))
    table = scale
    if scale.dim() == 1 and (groups[0] == 1 or groups[1] == 1):
        table = scale.unsqueeze(0 if groups[0] == 1 else 1)
    if list(table.shape) != groups:
        raise ValueError(
            f"tightbit.{op}: scale must have one element for each equal group of input, got shape "
            f"{list(scale.shape)} for input {list(x.shape)} and group_shape={group_shape}"
        )
    return table, (rows, columns)


def _even_share(extent: int, groups: int) -> int:
    """The extent of a group. Where the groups do not divide the axis, their count will differ."""
    if groups == 1:
        return WHOLE
    return extent // groups if groups > 0 and extent > 0 and extent % groups == 0 else 1


def _column_major(shape: list[int], alignment: int) -> list[int]:
    """Strides under which the columns of each matrix are contiguous."""
    column = max((shape[-2] + alignment - 1) // alignment * alignment, 1)
    return list(torch.empty(*shape[:-2], shape[-1], column, device="meta").mT.stride())
