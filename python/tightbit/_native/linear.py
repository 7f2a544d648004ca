"""The one way into the `linear` op, with its derivatives and its rule for vmap."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.compiler import is_dynamo_compiling

from tightbit._native.autograd import define_differentiable, may_be_differentiated, version_of
from tightbit._native.descriptor import parse, unpacked_like
from tightbit._native.library import LINEAR_SCHEMA, library, ops, typed, unwrapped

_native = ops.linear.default
_dispatch_native = unwrapped(_native)


class _Arguments(NamedTuple):
    """The dispatcher drops any at the end that have their defaults."""

    x: Tensor
    w: Tensor
    descriptor: str
    bias: Tensor | None = None
    x_scale: Tensor | None = None
    x_zero_point: Tensor | None = None
    x_global_scale: Tensor | None = None
    w_scale: Tensor | None = None
    w_zero_point: Tensor | None = None
    w_global_scale: Tensor | None = None
    w_sums: Tensor | None = None


_X, _BIAS, _X_SCALE = map(_Arguments._fields.index, ("x", "bias", "x_scale"))


def run_linear(*arguments: Any) -> Tensor:
    """The op, with derivatives where they may be wanted. It checks shapes, dtypes and devices."""
    op = _native if is_dynamo_compiling() else _dispatch_native
    if may_be_differentiated(*arguments):
        op = _differentiable
    try:
        out: Tensor = op(*arguments)
    except RuntimeError as error:
        raise typed(error) from None
    return out


def _weight_values(call: _Arguments, dtype: torch.dtype) -> Tensor:
    """With their columns in the order of the codes, as those of the op's `x` are."""
    parts = [call.w, call.w_scale, call.w_zero_point, call.w_global_scale]
    if parse(call.descriptor).shape is not None:
        parts = unpacked_like(call.w, call.descriptor)
        ops.unpack_into.default(*parts, call.w, call.descriptor)
    values: Tensor = ops.dequantize.default(*parts, call.descriptor, dtype)
    return values


def _check_wanted(call: _Arguments, wanted: Sequence[bool]) -> None:
    """Quantizing a float `x` counts as the identity, so its static scale's derivative is zero."""
    known = (_X, _X_SCALE, _BIAS) if call.x.element_size() > 1 else (_BIAS,)
    for index, name in enumerate(_Arguments._fields):
        if wanted[index] and index not in known:
            raise ValueError(
                "tightbit.linear: only a float x and the bias have derivatives, but one is needed "
                f"for {name}: detach it"
            )


class _Derivatives(_SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        """The op's arguments, then the product in a list."""
        call = _Arguments(*arguments[:-1])
        out: Tensor = arguments[-1].pop()
        ctx.set_materialize_grads(False)
        # Of x and the bias, only the dtypes are kept.
        bias = None if call.bias is None else call.bias.detach().new_empty(0)
        ctx.call = call._replace(x=call.x.detach().new_empty(0), bias=bias)
        ctx.shape, ctx.dtype = out.shape, out.dtype
        ctx.version = version_of(call.w)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        call = ctx.call
        grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if grad is None:
            return tuple(grads)
        _check_wanted(call, ctx.needs_input_grad)
        if ctx.needs_input_grad[_X]:
            if version_of(call.w) != ctx.version:
                raise RuntimeError("tightbit.linear: the weight was written to before its backward")
            grads[_X] = (grad @ _weight_values(call, grad.dtype)).to(call.x.dtype)
        if ctx.needs_input_grad[_BIAS]:
            rows = grad.unsqueeze(0).flatten(end_dim=-2)
            grads[_BIAS] = rows.sum(0, dtype=torch.float32).to(call.bias.dtype)
        return tuple(grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        call, x, bias = ctx.call, tangents[_X], tangents[_BIAS]
        _check_wanted(call, [tangent is not None for tangent in tangents])
        # torch turns forward mode off here, which would make an outer jvp's tangent zero.
        with forward_ad._set_fwd_grad_enabled(True):
            out: Tensor = call.x.new_zeros(ctx.shape, dtype=ctx.dtype)
            if x is not None:
                dtype = torch.promote_types(x.dtype, ctx.dtype)
                out = out + x.to(dtype) @ _weight_values(call, dtype).T
            return (out if bias is None else out + bias).to(ctx.dtype)


def _attach(arguments: tuple[Any, ...], result: list[Tensor]) -> Tensor:
    out: Tensor = _Derivatives.apply(*_Arguments(*arguments), result)  # type: ignore[attr-defined]
    return out


def _rows_are_independent(call: _Arguments) -> bool:
    """Whether `x` is floats, no two rows of which share a scale."""
    fields = parse(call.descriptor)
    if fields.activations is None:
        return fields.x_format is None
    has_row_blocks = fields.x_block is None or fields.x_block[0] == 1
    return call.x_scale is None and not fields.activations.has_global_scale and has_row_blocks


def _vmap_rule(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Tensor, int]:
    batched = {index: axis for index, axis in enumerate(axes) if isinstance(axis, int)}
    call = _Arguments(*arguments)
    if batched.keys() == {_X} and call.x.dim() > 1 and _rows_are_independent(call):
        return _differentiable(call.x.movedim(batched[_X], 0), *call[1:]), 0

    def one(sample: int) -> list[Any]:
        return [
            a.select(batched[i], sample) if i in batched else a for i, a in enumerate(arguments)
        ]

    return torch.stack([_differentiable(*one(sample)) for sample in range(info.batch_size)]), 0


def _call_native(*arguments: Any) -> Tensor:
    out: Tensor = _native(*arguments)
    return out


_differentiable = define_differentiable(
    f"_differentiable_linear{LINEAR_SCHEMA}", _call_native, _call_native, _attach
)
torch.library.register_vmap(_differentiable, _vmap_rule, lib=library)
