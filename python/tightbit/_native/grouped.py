"""The one way into the `grouped_linear` op, with its derivatives."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.nn.functional import embedding, pad

from tightbit._native.autograd import define_differentiable, may_be_differentiated, version_of
from tightbit._native.descriptor import parse, unpacked_like, without
from tightbit._native.library import ops, typed

_X, _BIAS = 0, 4


def run_grouped_linear(
    x: Tensor, w: Tensor, descriptor: str, offsets: Tensor, bias: Tensor | None
) -> Tensor:
    """The op, with derivatives where they may be wanted. It checks shapes, dtypes and devices."""
    try:
        if may_be_differentiated(x, bias):
            out: Tensor = _differentiable(x, w, descriptor, offsets, bias, False)
        else:
            out = ops.grouped_linear.default(x, w, descriptor, offsets, bias)
    except RuntimeError as error:
        raise typed(error) from None
    return out


def group_of_each_row(offsets: Tensor, rows: int) -> Tensor:
    """The number of groups, for a row in none."""
    ends = offsets.cummax(0).values
    groups: Tensor = torch.searchsorted(ends, torch.arange(rows, device=ends.device), right=True)
    return groups


def _by_transposes(x: Tensor, w: Tensor, descriptor: str, offsets: Tensor) -> Tensor:
    """`x[row] @ w[e]`. It decodes one expert at a time, and waits for the offsets."""
    out = x.new_zeros(x.shape[0], _columns(descriptor))
    matrix = without(descriptor, "batch")
    parts = unpacked_like(w, matrix)
    size, start = w.numel() // parse(descriptor).batch, 0
    for expert, end in enumerate(offsets.clamp(max=x.shape[0]).tolist()):
        if end > start:
            ops.unpack_into.default(*parts, w[expert * size : (expert + 1) * size], matrix)
            out[start:end] = x[start:end] @ ops.dequantize.default(*parts, matrix, x.dtype)
            start = end
    return out


def _columns(descriptor: str) -> int:
    shape = parse(descriptor).shape
    assert shape is not None
    return shape[1]


def _compute(
    x: Tensor, w: Tensor, descriptor: str, offsets: Tensor, bias: Tensor | None, transposed: bool
) -> Tensor:
    if transposed:
        return _by_transposes(x, w, descriptor, offsets)
    out: Tensor = ops.grouped_linear.default(x, w, descriptor, offsets, bias)
    return out


def _fake(
    x: Tensor, w: Tensor, descriptor: str, offsets: Tensor, bias: Tensor | None, transposed: bool
) -> Tensor:
    if transposed:
        return x.new_empty(x.shape[0], _columns(descriptor))
    return _compute(x, w, descriptor, offsets, bias, transposed)


class _Derivatives(_SingleLevelFunction):
    """Quantizing `x` counts as the identity."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        """The op's arguments, then the product in a list."""
        x, ctx.w, descriptor, offsets, bias, ctx.transposed, result = arguments
        out: Tensor = result.pop()
        ctx.set_materialize_grads(False)
        ctx.offsets, ctx.version = offsets.clone(), version_of(ctx.w)
        ctx.descriptor = without(
            descriptor, "activations", "x_block", "round_activations", "out_dtype"
        )
        ctx.shape, ctx.dtype = out.shape, out.dtype
        ctx.x_dtype, ctx.bias_dtype = x.dtype, None if bias is None else bias.dtype
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if grad is not None and ctx.needs_input_grad[_X]:
            if version_of(ctx.w) != ctx.version:
                raise RuntimeError(
                    "tightbit.grouped_linear: the weight was written to before its backward"
                )
            operands = (ctx.w, ctx.descriptor, ctx.offsets, None, not ctx.transposed)
            grads[_X] = _differentiable(grad, *operands).to(ctx.x_dtype)
        if grad is not None and ctx.needs_input_grad[_BIAS]:
            groups, count = group_of_each_row(ctx.offsets, grad.shape[0]), ctx.offsets.shape[0]
            # Unlike `index_add`, this sums in a fixed order.
            sums = torch.ops.aten.embedding_dense_backward(
                grad.float(), groups, count + 1, -1, False
            )
            grads[_BIAS] = sums[:count].to(ctx.bias_dtype)
        return tuple(grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        x, bias = tangents[_X], tangents[_BIAS]
        # torch turns forward mode off here, which would make an outer jvp's tangent zero.
        with forward_ad._set_fwd_grad_enabled(True):
            out: Tensor = ctx.w.new_zeros(ctx.shape, dtype=ctx.dtype)
            if x is not None:
                x = x.to(torch.promote_types(x.dtype, ctx.dtype))
                out = _differentiable(x, ctx.w, ctx.descriptor, ctx.offsets, None, ctx.transposed)
            if bias is not None:
                groups = group_of_each_row(ctx.offsets, ctx.shape[0])
                out = out + embedding(groups, pad(bias, (0, 0, 0, 1)))
            return out.to(ctx.dtype)


def _attach(arguments: tuple[Any, ...], result: list[Tensor]) -> Tensor:
    out: Tensor = _Derivatives.apply(*arguments, result)  # type: ignore[attr-defined]
    return out


_differentiable = define_differentiable(
    "_differentiable_grouped_linear(Tensor x, Tensor w, str descriptor, Tensor offsets, "
    "Tensor? bias, bool transposed) -> Tensor",
    _compute,
    _fake,
    _attach,
)
