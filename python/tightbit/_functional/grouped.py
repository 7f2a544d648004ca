"""The grouped product."""

from typing import NamedTuple

import torch
from torch import Tensor

from tightbit._core.checks import check_activation_options, check_tensor
from tightbit._core.packed import PackedWeight, Weight, as_weight, pack
from tightbit._functional.auto import AUTO, resolve_auto
from tightbit._functional.operands import describe_linear
from tightbit._native.formats import Block, check_block
from tightbit._native.grouped import group_of_each_row, run_grouped_linear


class Projection(NamedTuple):
    """One projection of every expert, with the activations that it meets."""

    w: PackedWeight
    bias: Tensor | None
    activations: str | None
    block: Block | None

    def descriptor(self, out_dtype: torch.dtype | None = None) -> str:
        weight = self.w._layout.descriptor
        return describe_linear(weight, None, self.activations, self.block, out_dtype, False)

    def __call__(self, x: Tensor, offsets: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        buffer = self.w._buffer
        if (order := self.w._column_order()) is not None:
            x = _in_stored_order(x, offsets, order)
            buffer = buffer[: self.w._layout.column_order_offset]
        return run_grouped_linear(x, buffer, self.descriptor(out_dtype), offsets, self.bias)


def grouped_linear(
    x: Tensor,
    w: Weight | Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    activations: str | None = None,
    activation_block: Block | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x[row] @ w[e].T + bias[e]`, where group e holds the row. Rows in no group give zeros.

    Args:
        x: `[M, K]` floats, sorted by group.
        w: `[E, N, K]`. A QuantizedTensor is packed anew by each call, so give a PackedWeight.
        offsets: `[E]` int32 or int64, on the device of `x`: where each group ends. On a CPU, an
            end before the previous one or beyond M is an error. A GPU moves it to that bound.
        bias: `[E, N]` floats.
        activations, activation_block: As for `linear`, but no two rows may share a scale.
        out_dtype: float32, float16 or bfloat16. By default that of `x`.
    """
    op = "grouped_linear"
    projection = as_projection(op, "w", w, bias, activations, activation_block)
    return projection(check_tensor(op, "x", x), check_tensor(op, "offsets", offsets), out_dtype)


def as_projection(
    op: str, name: str, w: object, bias: Tensor | None, activations: str | None, block: Block | None
) -> Projection:
    stack = as_weight(op, name, w, axes=3)
    if bias is not None:
        check_tensor(op, "a bias", bias)
    if block is not None:
        check_activation_options(op, activations, block, None)
        block = check_block(op, block, "activation_block")
    if activations == AUTO:
        activations, block = resolve_auto(stack, block, is_static=False)
    if not isinstance(stack, PackedWeight):
        stack = pack(stack, activations=None if activations == AUTO else activations)
    return Projection(stack, bias, activations, block)


def _in_stored_order(x: Tensor, offsets: Tensor, order: Tensor) -> Tensor:
    """`x`, with each row's columns in the order of its expert's codes."""
    fits = x.dim() == 2 and x.shape[1] == order.shape[-1] and offsets.dim() == 1
    if not (fits and x.device == offsets.device == order.device):
        return x  # The op reports it.
    if order.dim() == 1:
        return x.index_select(1, order)
    groups = group_of_each_row(offsets, x.shape[0]).clamp(max=len(order) - 1)
    return x.gather(1, order[groups].long())
