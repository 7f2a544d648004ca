"""From the arguments of `linear` to those of the op, which checks shapes, dtypes and devices."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tightbit._core.checks import (
    as_static_scale,
    check_activation_options,
    check_flags,
    check_tensor,
    find_activations,
)
from tightbit._core.packed import PackedWeight, Weight, as_weight
from tightbit._core.tensor import QuantizedTensor, assemble
from tightbit._functional.auto import AUTO, resolve_auto
from tightbit._native.descriptor import extend, pair
from tightbit._native.formats import Block, check_block, extents_of

Activations = Tensor | QuantizedTensor

_OP = "linear"


def op_arguments(
    x: Activations,
    w: Weight | Tensor,
    bias: Tensor | None = None,
    activations: str | None = None,
    activation_block: Block | None = None,
    activation_scale: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    round_weights: bool = False,
) -> tuple[Any, ...]:
    """Where activation blocks of several rows need it, each matrix of `x` gains rows of zeros."""
    if not isinstance(w, PackedWeight) or len(w._layout.shape) != 2:
        w = as_weight(_OP, "w", w)
    if bias is not None and not isinstance(bias, Tensor):
        check_tensor(_OP, "bias", bias)
    if activations == AUTO:
        if isinstance(x, QuantizedTensor):
            activations = None
        else:
            activations, activation_block = resolve_auto(
                w, activation_block, activation_scale is not None
            )
            activation_scale = None if activations is None else activation_scale
    is_ordered = has_column_order(w)
    x_format, block = None, activation_block
    x_scale = x_zero_point = x_global_scale = None
    if block is not None or activation_scale is not None:
        check_activation_options(_OP, activations, block, activation_scale)

    if isinstance(x, QuantizedTensor):
        if activations is None and (is_ordered or x.column_order is not None):
            # Another order would scatter the blocks of x.
            x = in_stored_order(x.dequantize(), w)
            out_dtype = torch.bfloat16 if out_dtype is None else out_dtype
        else:
            if x.block != "row" and _blocks_stop_at_batches(x.data, x.block):
                x = _without_row_blocks(x)
            x_format, block = x.format, x.block
            x, x_scale, x_zero_point, x_global_scale = x._operands()
    elif isinstance(x, Tensor):
        if is_ordered:
            x = in_stored_order(x, w)
        if activation_scale is not None:
            format = find_activations(_OP, activations)
            scale = as_static_scale(_OP, "activation_scale", activation_scale, format, x)
            x_scale = check_tensor(_OP, "activation_scale", scale)
        if block is not None:
            x, block = _in_whole_blocks(x, check_block(_OP, block, "activation_block"))
    else:
        raise TypeError(
            f"tightbit.{_OP}: x must be a tensor or a QuantizedTensor, got {type(x).__name__}"
        )

    weight = w._layout.descriptor if isinstance(w, PackedWeight) else w._descriptor()
    descriptor = describe_linear(weight, x_format, activations, block, out_dtype, round_weights)
    if isinstance(w, PackedWeight):
        return x, w._buffer, descriptor, bias, x_scale, x_zero_point, x_global_scale
    data, *w_tables = w._operands()
    return x, data, descriptor, bias, x_scale, x_zero_point, x_global_scale, *w_tables


def describe_linear(*arguments: Any) -> str:
    """`_describe`, which runs once for each set of arguments."""
    if not is_dynamo_compiling():
        try:
            return _cached_describe(*arguments)
        except TypeError:  # One cannot be hashed, and the checks will name it.
            pass
    return _describe(*arguments)


def _describe(
    weight: str,
    x_format: str | None,
    activations: str | None,
    x_block: Block | None,
    out_dtype: torch.dtype | None,
    round_weights: bool,
) -> str:
    check_flags(_OP, round_weights=round_weights)
    return extend(
        weight,
        x_format=x_format,
        activations=None
        if activations in (None, AUTO)
        else find_activations(_OP, activations).name,
        x_block=None if x_block is None else pair(extents_of(x_block)),
        out_dtype=out_dtype,
        round_weights=1 if round_weights else None,
        round_activations=1 if activations == AUTO else None,
    )


_cached_describe = functools.lru_cache(maxsize=4096, typed=True)(_describe)


def takes_any_x(w: Weight, block: Block | None) -> bool:
    """Whether `op_arguments` passes on a float `x` of any shape as it is."""
    return not has_column_order(w) and (block is None or extents_of(block)[0] <= 1)


def has_column_order(w: Weight) -> bool:
    if isinstance(w, PackedWeight):
        return w._layout.column_order_offset is not None
    return w.column_order is not None


def in_stored_order(x: Tensor, w: Weight) -> Tensor:
    """`x`, with its columns in the order of the weight's codes."""
    order = w._column_order() if isinstance(w, PackedWeight) else w.column_order
    # The op reports a mismatch.
    if order is None or x.shape[-1:] != order.shape or x.device != order.device:
        return x
    if not isinstance(w, PackedWeight):
        # Only `pack` has checked the values, and an index out of range would be fatal on a GPU.
        order = order.clamp(0, order.shape[0] - 1)
    return x.index_select(-1, order)


def _in_whole_blocks(x: Tensor, block: Block) -> tuple[Tensor, Block]:
    if not _blocks_stop_at_batches(x, block):
        return x, block
    rows, columns = extents_of(block)
    if rows > x.shape[-2]:
        return x, (int(x.shape[-2]), columns)
    # Zeros change no scale.
    return torch.nn.functional.pad(x, (0, 0, 0, -x.shape[-2] % rows)), block


def _blocks_stop_at_batches(x: Tensor, block: Block) -> bool:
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
