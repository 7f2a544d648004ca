"""Quantization fused with the step that makes a layer's input."""

from typing import overload

import torch
from torch import Tensor

from tightbit._core.checks import as_static_scale, check_companion, check_rows
from tightbit._core.tensor import QuantizedTensor, assemble
from tightbit._functional.quantize import (
    SCALE_RULES,
    check_given_scales,
    check_options,
    check_without_scales,
)
from tightbit._native.autograd import may_be_differentiated
from tightbit._native.descriptor import describe
from tightbit._native.formats import BY_FP8_DTYPE, Block, extents_of, find_format
from tightbit._native.library import ops, typed

_FORMATS = (*(format.name for format in BY_FP8_DTYPE.values()), "int8")
_MAX_EPSILON = torch.finfo(torch.float32).max


@overload
def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    format: str,
    *,
    eps: float = ...,
    residual: None = ...,
    block: Block | None = ...,
    scale: Tensor | float | None = ...,
    zero_point: Tensor | int | None = ...,
    symmetric: bool = ...,
    scale_rule: str = ...,
) -> QuantizedTensor: ...


@overload
def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    format: str,
    *,
    eps: float = ...,
    residual: Tensor,
    block: Block | None = ...,
    scale: Tensor | float | None = ...,
    zero_point: Tensor | int | None = ...,
    symmetric: bool = ...,
    scale_rule: str = ...,
) -> tuple[QuantizedTensor, Tensor]: ...


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    format: str,
    *,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    block: Block | None = None,
    scale: Tensor | float | None = None,
    zero_point: Tensor | int | None = None,
    symmetric: bool = True,
    scale_rule: str = "absmax",
) -> QuantizedTensor | tuple[QuantizedTensor, Tensor]:
    """`quantize(x / sqrt(mean(x * x) + eps) * weight)` along the last axis, in one pass.

    The values are float32 until they become codes, and every device gives the same bytes.

    Args:
        x: `[..., K]` float32, float16 or bfloat16.
        weight: `[K]`, in the dtype of `x`.
        format: One of the FP8 formats, or "int8".
        eps: Added to the mean of the squares.
        residual: Added to `x` first. The result is then a pair, the second of which is that sum,
            as a new tensor in the dtype of `x`. Gradients pass through it, but not the codes.
        block, scale, zero_point, symmetric, scale_rule: As for `quantize`.
    """
    op = "rms_norm_quantize"
    check_norm(op, "x", x, weight, "eps", eps, residual)
    options = (format, block, scale, zero_point, symmetric, scale_rule)
    codes, new_residual = _produce(op, x, residual, weight, eps, *options)
    if residual is None:
        return codes
    if may_be_differentiated(x, residual):
        # The same bits, from an op that has derivatives.
        new_residual = (x + residual).contiguous()
    return codes, new_residual


def silu_mul_quantize(
    gate: Tensor,
    up: Tensor,
    format: str,
    *,
    block: Block | None = None,
    scale: Tensor | float | None = None,
    zero_point: Tensor | int | None = None,
    symmetric: bool = True,
    scale_rule: str = "absmax",
) -> QuantizedTensor:
    """`quantize(silu(gate) * up)`, in one pass.

    The values are float32 until they become codes, and every device gives the same bytes.

    Args:
        gate: `[..., K]` float32, float16 or bfloat16.
        up: Of the same shape and dtype. The halves of one tensor, `y.chunk(2, -1)`, are read in
            place.
        format: One of the FP8 formats, or "int8".
        block, scale, zero_point, symmetric, scale_rule: As for `quantize`.
    """
    op = "silu_mul_quantize"
    check_rows(op, "gate", gate)
    _check_like(op, "up", up, gate, list(gate.shape))
    options = (format, block, scale, zero_point, symmetric, scale_rule)
    return _produce(op, gate, up, None, 0.0, *options)[0]


def check_norm(
    op: str,
    name: str,
    x: Tensor,
    weight: Tensor,
    epsilon_name: str,
    epsilon: float,
    residual: Tensor | None,
) -> None:
    check_rows(op, name, x)
    _check_like(op, "weight", weight, x, [x.shape[-1]])
    if residual is not None:
        _check_like(op, "residual", residual, x, list(x.shape))
    if not isinstance(epsilon, (int, float)) or isinstance(epsilon, bool):
        raise TypeError(f"tightbit.{op}: {epsilon_name} must be a number, got {epsilon!r}")
    if not 0 <= epsilon <= _MAX_EPSILON:
        raise ValueError(
            f"tightbit.{op}: {epsilon_name} must be finite and not negative, got {epsilon}"
        )


def _check_like(op: str, name: str, value: Tensor, x: Tensor, shape: list[int]) -> None:
    if list(check_companion(op, name, value, x.dtype, x.device).shape) != shape:
        raise ValueError(f"tightbit.{op}: {name} must have shape {shape}, got {list(value.shape)}")


def _produce(
    op: str,
    x: Tensor,
    other: Tensor | None,
    weight: Tensor | None,
    epsilon: float,
    format: str,
    block: Block | None,
    scale: object,
    zero_point: object,
    symmetric: bool,
    scale_rule: str,
) -> tuple[QuantizedTensor, Tensor]:
    if format not in _FORMATS:
        raise ValueError(
            f"tightbit.{op}: format must be one of {', '.join(_FORMATS)}, got {format!r}"
        )
    info = find_format(op, format)
    check_options(op, info, symmetric, scale_rule)
    if scale is None:
        block = check_without_scales(op, info, block, zero_point)
    else:
        scale = as_static_scale(op, "scale", scale, info, x)
        block, zero_point = check_given_scales(
            op, x, info, block, scale, zero_point, symmetric, scale_rule
        )
    options = (
        describe(info, extents_of(block)),
        symmetric,
        SCALE_RULES.index(scale_rule),
        scale,
        zero_point,
    )
    try:
        results = ops.fused_quantize.default(x, other, weight, epsilon, *options)
    except RuntimeError as error:
        raise typed(error) from None
    data, scales, zero_points, new_residual = results
    if scale is None:
        scale, zero_point = scales, None if symmetric else zero_points
    parts = {"data": data, "scale": scale, "zero_point": zero_point}
    return assemble(format, block, parts), new_residual
