"""AITER's quantization ops, as vLLM registers them. docs/compat.md lists the differences.

The three `rocm_aiter_*` ops are also under `torch.ops.tightbit`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tightbit._core.checks import check_companion, check_rows
from tightbit._native.formats import ROW, TENSOR, Format
from tightbit._native.library import define, library, ops
from tightbit.compat import _common
from tightbit.compat._common import ALL_CODES, E4M3, FP8_CODES

__all__ = [
    "per_tensor_quant",
    "rocm_aiter_group_fp8_quant",
    "rocm_aiter_per_tensor_quant",
    "rocm_aiter_per_token_quant",
]


def per_tensor_quant(
    x: Tensor, quant_dtype: torch.dtype, scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Quantize to FP8 or INT8 under one scale. A given scale is handed back; a new one is `[1]`."""
    op = "compat.aiter.per_tensor_quant"
    check_rows(op, "x", x)
    format = _common.format_of(op, "quant_dtype", quant_dtype, ALL_CODES)
    out = x.new_empty(x.shape, dtype=quant_dtype)
    used = x.new_empty(1, dtype=torch.float32) if scale is None else scale
    _fill_per_tensor(op, out, x, used, format, is_dynamic=scale is None)
    return out, used


def _fill_per_tensor(
    op: str, out: Tensor, x: Tensor, scale: Tensor, format: Format, is_dynamic: bool
) -> None:
    _common.check_single(op, "scale", scale, x)
    if is_dynamic:
        _common.quantize_into(op, out, scale, x, format, TENSOR)
    else:
        _common.encode_into(op, out, scale, x, format, TENSOR)


def _per_tensor(out: Tensor, x: Tensor, scale: Tensor, is_dynamic: bool) -> None:
    op = "compat.aiter.rocm_aiter_per_tensor_quant"
    check_rows(op, "x", x)
    format = _common.output_format(op, "out", out, x, ALL_CODES)
    _fill_per_tensor(op, out, x, scale, format, is_dynamic)


def _per_token(
    x: Tensor, quant_dtype: torch.dtype, scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    op = "compat.aiter.rocm_aiter_per_token_quant"
    check_rows(op, "x", x)
    format = _common.format_of(op, "quant_dtype", quant_dtype, ALL_CODES)
    out = x.new_empty(x.shape, dtype=quant_dtype)
    chosen = x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    _common.quantize_into(op, out, chosen, x, format, ROW)
    # An op may not return its input, so a given scale receives a copy.
    if scale is not None:
        check_companion(op, "scale", scale, torch.float32, x.device)
        _common.check_count(op, "scale", scale, [chosen.numel()])
        scale.copy_(chosen.view(scale.shape))
    return out, chosen


def _per_group(
    x: Tensor, group_size: int, quant_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    return _per_group_in_order(x, group_size, False, quant_dtype)


def _per_group_in_order(
    x: Tensor, group_size: int, transpose_scale: bool, quant_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    op = "compat.aiter.rocm_aiter_group_fp8_quant"
    check_rows(op, "x", x)
    format = _common.format_of(op, "quant_dtype", quant_dtype or E4M3.data_dtype, FP8_CODES)
    groups = _common.count_groups(op, x, group_size)
    out = x.new_empty(x.shape, dtype=format.data_dtype)
    scale = x.new_empty((*x.shape[:-1], groups), dtype=torch.float32)
    table = scale.view(groups, *x.shape[:-1]).movedim(0, -1) if transpose_scale else scale
    _common.quantize_into(op, out, table, x, format, (1, group_size))
    return out, scale


def _register(name: str, arguments: str, body: Callable[..., Any]) -> Any:
    """The body calls only ops that have fakes, so it is its own."""
    define(name + arguments)
    library.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tightbit::{name}", body, lib=library)
    return getattr(ops, name.partition(".")[0])


rocm_aiter_per_tensor_quant = _register(
    "rocm_aiter_per_tensor_quant",
    "(Tensor(a!) out, Tensor x, Tensor(b!) scale, bool is_dynamic) -> ()",
    _per_tensor,
)
"""Writes the codes to `out`, in its dtype. Writes `scale` if `is_dynamic`, or else reads it."""

rocm_aiter_per_token_quant = _register(
    "rocm_aiter_per_token_quant",
    "(Tensor x, ScalarType quant_dtype, Tensor(a!)? scale=None) -> (Tensor, Tensor)",
    _per_token,
)
"""Returns the codes and `[..., 1]` scales, and writes those to `scale` too if it is given."""

# The first overload that fits is taken, and torch would take a bool for a dtype.
_register(
    "rocm_aiter_group_fp8_quant.in_order",
    "(Tensor x, int group_size, bool transpose_scale, ScalarType? quant_dtype=None) "
    "-> (Tensor, Tensor)",
    _per_group_in_order,
)
rocm_aiter_group_fp8_quant = _register(
    "rocm_aiter_group_fp8_quant",
    "(Tensor x, int group_size, ScalarType? quant_dtype=None) -> (Tensor, Tensor)",
    _per_group,
)
"""Returns the codes, by default e4m3fn, and contiguous `[..., groups]` scales.

With `transpose_scale` they keep that shape, but their memory holds `[groups, ...]`.
"""
