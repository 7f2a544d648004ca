"""Checks what the layers that multiply are made from."""

from typing import Any

import torch
from torch import Tensor

from tightbit._core.checks import (
    as_tensor,
    check_activation_options,
    check_companion,
    check_float_dtype,
    check_floats,
    check_row_length,
    find_activations,
)
from tightbit._core.packed import PackedWeight, Weight, as_weight
from tightbit._core.tensor import QuantizedTensor
from tightbit._functional.auto import AUTO
from tightbit._native.formats import Block, check_block, check_format_block
from tightbit.nn._state import STATIC_SCALE


def checked_operands(
    op: str, weight: object, bias: Tensor | None, dtype: torch.dtype | None, advice: str, axes: int
) -> tuple[QuantizedTensor, torch.nn.Parameter | None, torch.dtype]:
    """The weight in the standard layout, the bias, and the dtype of the weight's values."""
    held = as_weight(op, "weight", weight, advice, axes)
    parameter = checked_bias(op, bias, held)
    if dtype is None:
        dtypes = (tensor.dtype for tensor in (weight, bias) if isinstance(tensor, Tensor))
        dtype = next(dtypes, torch.get_default_dtype())
    check_float_dtype(op, "dtype", dtype)
    return held.unpack() if isinstance(held, PackedWeight) else held, parameter, dtype


def checked_bias(op: str, bias: Tensor | None, weight: Weight) -> torch.nn.Parameter | None:
    if bias is None:
        return None
    check_floats(op, "bias", bias)
    check_companion(op, "bias", bias, bias.dtype, weight.device)
    if bias.shape != weight.shape[:-1]:
        raise ValueError(
            f"tightbit.{op}: bias must have shape {list(weight.shape[:-1])}, got {list(bias.shape)}"
        )
    if isinstance(bias, torch.nn.Parameter):
        return bias
    return torch.nn.Parameter(bias.detach(), requires_grad=bias.requires_grad)


def checked_activations(
    op: str,
    activations: str | None,
    block: Any,
    scale: object,
    weight: Weight,
) -> tuple[Block | None, Tensor | None]:
    check_activation_options(op, activations, block, scale)
    if activations not in (None, AUTO):
        info = find_activations(op, activations, "activations, unless 'auto' or None,")
        check_row_length(op, info, weight.shape)
        if block is not None:
            check_format_block(op, info, block, "activation_block")
        if scale is not None and info.has_global_scale:
            return None, _checked_scale(op, scale, weight.device)
        if scale is not None and info.scale_dtype != torch.float32:
            raise ValueError(
                f"tightbit.{op}: activation_scale needs FP8, int8 or nvfp4 activations, got "
                f"activations={activations!r}"
            )
    if block is not None:
        block = check_block(op, block, "activation_block")
    if scale is None:
        return block, None
    if block not in (None, "tensor"):
        raise ValueError(
            f"tightbit.{op}: activation_scale covers the whole input, got "
            f"activation_block={block!r}"
        )
    return block, _checked_scale(op, scale, weight.device)


def _checked_scale(op: str, value: object, device: torch.device) -> Tensor:
    value = as_tensor(op, STATIC_SCALE, value, torch.float32, device)
    scale = check_companion(op, STATIC_SCALE, value, torch.float32, device)
    if scale.numel() != 1:
        raise ValueError(
            f"tightbit.{op}: activation_scale must be one number, got shape {list(scale.shape)}"
        )
    return scale.detach().clone()
