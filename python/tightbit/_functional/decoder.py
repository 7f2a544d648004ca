"""The steps of a transformer's decoder layer, but for attention itself."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tightbit._core.checks import check_tensor
from tightbit._core.packed import PackedWeight, Weight, as_weight
from tightbit._functional.activation import Activation, ActivationLike, as_activation
from tightbit._functional.linear import linear
from tightbit._functional.operands import op_arguments, takes_any_x
from tightbit._native.autograd import may_be_differentiated
from tightbit._native.descriptor import extend
from tightbit._native.formats import Block
from tightbit._native.invariance import elementwise
from tightbit._native.library import ops, typed


def rms_norm(x: Tensor, weight: Tensor, *, eps: float = 1e-6, weight_offset: float = 0.0) -> Tensor:
    """`x / sqrt(mean(x * x) + eps) * (weight + weight_offset)` along the last axis.

    It works in float32 and rounds once, and every device gives the same bits.

    Args:
        x: `[..., K]` float32, float16 or bfloat16.
        weight: `[K]`, in the dtype of `x`.
        weight_offset: Gemma's is 1.
    """
    op = "rms_norm"
    _check_tensors(op, x=x, weight=weight)
    out = _run(ops.rms_norm.default, x, weight, describe_norms(op, eps, weight_offset))
    if not may_be_differentiated(x, weight):
        return out
    wide = x.float()
    factor = (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (wide * factor * (weight.float() + weight_offset)).to(x.dtype)


def fused_linear(
    x: Tensor,
    weights: Sequence[Weight | Tensor],
    biases: Sequence[Tensor | None] | None = None,
    *,
    norm_weight: Tensor | None = None,
    activation: ActivationLike | None = None,
    output_norm_weight: Tensor | None = None,
    residual: Tensor | None = None,
    residual_scale: float = 1.0,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    activations: str | None = None,
    activation_block: Block | None = None,
) -> Tensor:
    """The products of one input by several weights, side by side, with the steps around them.

        y = cat([linear(rms_norm(x, norm_weight), w, bias) for w, bias in ...], -1)
        residual + residual_scale * rms_norm(activation(y), output_norm_weight)

    A step whose argument is None is left out. All floats but the biases have the dtype of `x`.

    Args:
        weights: Each `[N, K]`, with an N and a format of its own. Packed ones are the fastest.
        activation: As for `moe`. By name it is gated, for a gate's weight and then an up
            projection's.
        eps, weight_offset: Of both norms, as for `rms_norm`.
        activations, activation_block: As for `linear`.
    """
    op = "fused_linear"
    norms = {"norm_weight": norm_weight, "output_norm_weight": output_norm_weight}
    check_tensor(op, "x", x)
    _check_tensors(op, optional=True, residual=residual, **norms)
    if not isinstance(weights, (list, tuple)) or not weights:
        raise TypeError(f"tightbit.{op}: weights must be a list of one or more weights")
    if biases is None:
        biases = [None] * len(weights)
    if not isinstance(biases, (list, tuple)) or len(biases) != len(weights):
        raise TypeError(f"tightbit.{op}: biases must be a list with an entry for each weight")
    held = [as_weight(op, "each weight", w) for w in weights]
    gate = None if activation is None else as_activation(op, activation)
    steps = describe_norms(op, eps, weight_offset)
    residual_scale = _as_number(op, "residual_scale", residual_scale)
    if residual is None and residual_scale != 1:
        raise ValueError(f"tightbit.{op}: residual_scale needs a residual, got {residual_scale}")

    if (
        (gate is None or isinstance(gate, Activation))
        and all(isinstance(w, PackedWeight) and takes_any_x(w, activation_block) for w in held)
        and not may_be_differentiated(x, *biases, *norms.values(), residual)
    ):
        operands = []
        descriptor = describe_steps(steps, gate, residual_scale)
        for w, bias in zip(held, biases, strict=True):
            _, buffer, of_weight, *_ = op_arguments(x, w, bias, activations, activation_block)
            operands += [buffer] if bias is None else [buffer, bias]
            descriptor += describe_projection(of_weight, bias is not None, False)
        return _run(ops.fused_linear.default, x, operands, descriptor, *norms.values(), residual)

    def normalized(values: Tensor, weight: Tensor | None) -> Tensor:
        if weight is None:
            return values
        return rms_norm(values, weight, eps=eps, weight_offset=weight_offset)

    x = normalized(x, norm_weight)
    products = [
        linear(x, w, bias, activations=activations, activation_block=activation_block)
        for w, bias in zip(held, biases, strict=True)
    ]
    y = torch.cat(products, -1)
    y = normalized(y if gate is None else elementwise(gate, y), output_norm_weight)
    if residual is None:
        return y
    if (residual.shape, residual.dtype) != (y.shape, y.dtype):
        raise ValueError(f"tightbit.{op}: residual must have the shape and dtype of the result")
    return elementwise(partial(torch.add, alpha=residual_scale), residual, y)


def rotary_embedding(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    first_row: Tensor | None = None,
    rotary_size: int | None = None,
    query_norm_weight: Tensor | None = None,
    key_norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
) -> Tensor:
    """Rotates queries and keys, and writes the keys and the values to the end of their cache.

    Of a head's first `rotary_size` columns, each in the first half pairs with its match in the
    second, as in transformers. All tensors have one dtype. It has no derivatives.

    Args:
        qkv: `[B, T, columns]`: all heads of the queries, of the keys, and of the values.
        cos, sin: `[B or 1, T, rotary_size]`, or half as wide if both of a pair share an entry.
        keys, values: `[B, heads, rows, D]`, whose last T rows are written. They may be views.
        first_row: One int32 or int64 on the device, for a CUDA graph. The rows from that one on are
            written instead, but none outside the cache.
        rotary_size: By default the width of `cos`.
        query_norm_weight, key_norm_weight: `[D]`, for an `rms_norm` of each head beforehand.
        eps, weight_offset: Of those norms.

    Returns:
        The queries, `[B, heads, T, D]`.
    """
    op = "rotary_embedding"
    norms = {"query_norm_weight": query_norm_weight, "key_norm_weight": key_norm_weight}
    _check_tensors(op, qkv=qkv, cos=cos, sin=sin, keys=keys, values=values)
    _check_tensors(op, optional=True, first_row=first_row, **norms)
    if rotary_size is not None and type(rotary_size) is not int:
        raise TypeError(f"tightbit.{op}: rotary_size must be an integer, got {rotary_size!r}")
    tensors = (qkv, cos, sin, keys, values)
    if torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in (*tensors, *norms.values())
    ):
        raise ValueError(f"tightbit.{op}: it has no derivatives: call it under torch.no_grad()")
    descriptor = extend(describe_norms(op, eps, weight_offset), rotary_size=rotary_size)
    queries = _run(ops.rotary_embedding.default, *tensors, descriptor, *norms.values(), first_row)
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version([keys, values])
    return queries.transpose(1, 2)


def describe_norms(op: str, eps: float, weight_offset: float) -> str:
    eps, weight_offset = _as_number(op, "eps", eps), _as_number(op, "weight_offset", weight_offset)
    return f"epsilon={eps} weight_offset={weight_offset}"


def describe_steps(norms: str, activation: Activation | None, residual_scale: float) -> str:
    gate = "" if activation is None else f" {activation._descriptor}"
    return f"{norms}{gate} residual_scale={residual_scale}"


def describe_projection(weight: str, has_bias: bool, has_scale: bool) -> str:
    """To follow the steps."""
    return f";{weight} has_bias={int(has_bias)} has_scale={int(has_scale)}"


def _as_number(op: str, name: str, value: object) -> float:
    if not isinstance(value, (int, float)) or isinstance(value, bool):
        raise TypeError(f"tightbit.{op}: {name} must be a number, got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"tightbit.{op}: {name} must be finite, got {value}")
    return float(value)


def _check_tensors(op: str, optional: bool = False, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None or not optional:
            check_tensor(op, name, tensor)


def _run(op: Any, *arguments: Any) -> Tensor:
    try:
        out: Tensor = op(*arguments)
    except RuntimeError as error:
        raise typed(error) from None
    return out
