"""From the arguments of `linear` to those of the native op."""

from collections.abc import Sequence
from typing import Any

import torch

from tightbit._checks import (
    as_static_scale,
    check_companion,
    check_flags,
    check_float_dtype,
    check_floats,
    check_rounding_options,
    check_scale_table,
    check_table_shape,
    find_activations,
)
from tightbit._formats import Block, check_format_block, extents_of, spec_of
from tightbit._packed import PackedWeight, Weight, as_weight
from tightbit._tensor import QuantizedTensor, assemble

Activations = torch.Tensor | QuantizedTensor

_OP = "linear"


def product_arguments(
    x: Activations,
    w: Weight | torch.Tensor,
    bias: torch.Tensor | None = None,
    activations: str | None = None,
    activation_block: Block | None = None,
    activation_scale: torch.Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    round_weights: bool = False,
) -> tuple[Any, ...]:
    """The positional arguments of the native op, which checks shapes, dtypes and devices.

    Where activation blocks of several rows need it, each matrix of a float `x` gains rows of zeros.
    """
    check_flags(_OP, round_weights=round_weights)
    w = as_weight(_OP, "w", w)
    x_spec: list[int] = []
    x_scale: Any = None
    x_zero_point = x_global_scale = None
    check_rounding_options(_OP, activations, activation_block, activation_scale)
    if isinstance(x, torch.Tensor):
        check_floats(_OP, "x", x)
        default_dtype = x.dtype
        x = in_stored_order(x, w)
        if activations is not None:
            x, x_spec, x_scale = _rounding(x, w, activations, activation_block, activation_scale)
    elif not isinstance(x, QuantizedTensor):
        raise TypeError(
            f"tightbit.{_OP}: x must be a tensor or a QuantizedTensor, got {type(x).__name__}"
        )
    elif activations is not None:
        raise ValueError(
            f"tightbit.{_OP}: activations applies only to a float x, got "
            f"activations={activations!r} with x in {x.format}"
        )
    else:
        default_dtype = torch.bfloat16
        if x.column_order is not None or _has_column_order(w):
            # Another order would scatter the blocks of x.
            x = in_stored_order(x.dequantize(), w)
    if isinstance(x, QuantizedTensor):
        x = _without_row_blocks(x) if _blocks_stop_at_batches(x.data, x.block) else x
        x_spec = x._spec()
        x, x_scale, x_zero_point, x_global_scale = x._operands()

    if out_dtype is None:
        out_dtype = default_dtype
    else:
        check_float_dtype(_OP, "out_dtype", out_dtype)
    if bias is not None:
        check_floats(_OP, "bias", bias)
        if bias.dim() != 1:
            raise ValueError(f"tightbit.{_OP}: bias must be 1-D, got shape {list(bias.shape)}")

    x_tables = (x_scale, x_zero_point, x_global_scale)
    w_spec: Sequence[int]
    w_tables: Sequence[torch.Tensor | None]
    if isinstance(w, PackedWeight):
        data, w_spec, w_tables = w._buffer, w._layout.spec, (None, None, None)
    else:
        data, *w_tables = w._operands()
        w_spec = w._spec()
    return (x, x_spec, data, w_spec, bias, out_dtype, *x_tables, *w_tables, round_weights)


def _has_column_order(w: Weight) -> bool:
    if isinstance(w, PackedWeight):
        return w._layout.column_order_offset is not None
    return w.column_order is not None


def in_stored_order(x: torch.Tensor, w: Weight) -> torch.Tensor:
    """`x`, with its columns in the order of the weight's codes."""
    order = w._column_order() if isinstance(w, PackedWeight) else w.column_order
    # The op reports a mismatch.
    if order is None or x.shape[-1:] != order.shape or x.device != order.device:
        return x
    if not isinstance(w, PackedWeight):
        # Only `pack` has checked the values, and an index out of range would be fatal on a GPU.
        order = order.clamp(0, order.shape[0] - 1)
    return x.index_select(-1, order)


def _rounding(
    x: torch.Tensor, w: Weight, activations: str, block: Block | None, scale: Any
) -> tuple[torch.Tensor, list[int], Any]:
    """`x`, its spec and its static scale, for quantization on the fly."""
    info = find_activations(_OP, activations)
    if scale is not None:
        scale = as_static_scale(_OP, "activation_scale", scale, info, x)
        if info.has_global_scale:
            check_companion(_OP, "activation_scale", scale, torch.float32, x.device)
        else:
            check_scale_table(_OP, "activation_scale", scale, info, x.device)
    if block is None:
        return x, [info.id], scale
    block = check_format_block(_OP, info, block, "activation_block")
    if scale is not None and not info.has_global_scale:
        check_table_shape(_OP, "activation_scale", scale, x.shape, block)
    if _blocks_stop_at_batches(x, block):
        rows, columns = extents_of(block)
        if rows > x.shape[-2]:
            block = (int(x.shape[-2]), columns)
        else:
            # Zeros change no scale.
            x = torch.nn.functional.pad(x, (0, 0, 0, -x.shape[-2] % rows))
    return x, spec_of(info, block), scale


def _blocks_stop_at_batches(x: torch.Tensor, block: Block) -> bool:
    """Whether folding the leading axes into rows, as the op does, would move the blocks."""
    rows = extents_of(block)[0]
    return rows > 1 and x.dim() > 2 and x.shape[-2] % rows != 0


def _without_row_blocks(x: QuantizedTensor) -> QuantizedTensor:
    """The same values, with each scale repeated for every row of its block."""
    rows, columns = extents_of(x.block)
    owners = torch.arange(x.data.shape[-2], device=x.device) // rows
    parts = x._tensors()
    for name in ("scale", "zero_point"):
        if name in parts:
            parts[name] = parts[name].index_select(-2, owners)
    return assemble(x.format, (1, columns), parts)
