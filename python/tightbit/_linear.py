"""The matrix product, and its gradient."""

from typing import Any

import torch

from tightbit._checks import find_activations
from tightbit._direct import direct_linear, direct_quantized_linear, direct_specs
from tightbit._formats import FLOAT_DTYPES, Block, check_format_block
from tightbit._operands import BIAS, Activations, in_stored_order, product_arguments
from tightbit._ops import ops, public_error
from tightbit._packed import PackedWeight, Weight
from tightbit._tensor import QuantizedTensor

_OP = "linear"
_linear = ops.linear.default


def linear(
    x: Activations,
    w: Weight,
    bias: torch.Tensor | None = None,
    *,
    activations: str | None = None,
    activation_block: Block | None = None,
    activation_scale: torch.Tensor | float | None = None,
    round_weights: bool = False,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """`x @ w.T + bias`, on the device of `x`.

    Args:
        x: `[..., K]` floats, or a QuantizedTensor.
        w: `[N, K]`. A PackedWeight is the fastest.
        bias: `[N]` floats.
        activations: A format to quantize a float `x` to on the fly, for the 8-bit units. With
            None, `x` is never rounded.
        activation_block: What shares a scale in that quantization. By default, the columns of one
            row that suit the weight's scales.
        activation_scale: Makes that quantization static. For NVFP4 it is the global scale.
        round_weights: Allows a faster path that rounds the weight's values to 8 bits. Weights
            that have 8 bits already are never rounded.
        out_dtype: float32, float16 or bfloat16. By default that of `x`, or bfloat16 if `x` is
            quantized.
    """
    if (
        not torch.compiler.is_compiling()
        and isinstance(w, PackedWeight)
        and (bias is None or _is_float_vector(bias))
        and (activations is None or isinstance(activations, str))
        and (activation_block is None or activations is not None)
        and activation_scale is None
        and isinstance(round_weights, bool)
    ):
        direct = None
        if isinstance(x, QuantizedTensor):
            if activations is None and (out_dtype is None or out_dtype is torch.bfloat16):
                direct = direct_quantized_linear(x, w, bias, round_weights)
        elif (
            isinstance(x, torch.Tensor)
            and x.layout is torch.strided
            and (out_dtype is None or out_dtype is x.dtype)
        ):
            if activations is not None and activation_block is not None:
                info = find_activations(_OP, activations)
                activation_block = check_format_block(
                    _OP, info, activation_block, "activation_block"
                )
            specs = direct_specs(w._layout, activations, activation_block)
            direct = direct_linear(x, w._buffer, specs, bias, None, round_weights)
        if direct is not None:
            return direct
    arguments = product_arguments(
        x, w, bias, activations, activation_block, activation_scale, out_dtype, round_weights
    )
    needs_grad = torch.is_grad_enabled() and (
        (isinstance(x, torch.Tensor) and x.requires_grad)
        or (bias is not None and bias.requires_grad)
    )
    try:
        if needs_grad:
            floats = in_stored_order(x, w) if isinstance(x, torch.Tensor) else None
            out: torch.Tensor = _Product.apply(floats, w, arguments[0].detach(), *arguments[1:])
        else:
            out = _linear(*arguments)
    except RuntimeError as error:
        raise public_error(error) from None
    return out


def _is_float_vector(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.layout is torch.strided
        and value.dtype in FLOAT_DTYPES
        and value.dim() == 1
    )


class _Product(torch.autograd.Function):
    """Gradients to a float `x` and to the bias. Rounding `x` counts as the identity."""

    @staticmethod
    def forward(ctx: Any, floats: torch.Tensor | None, w: Weight, *arguments: Any) -> torch.Tensor:
        """The gradient goes to `floats`, since the op's own `x` may be its codes already."""
        bias = arguments[BIAS]
        ctx.weight = w
        ctx.x_dtype = None if floats is None else floats.dtype
        ctx.bias_dtype = None if bias is None else bias.dtype
        out: torch.Tensor = _linear(*arguments)
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grads: list[torch.Tensor | None] = [None] * len(ctx.needs_input_grad)
        if ctx.needs_input_grad[0]:
            w = ctx.weight.unpack() if isinstance(ctx.weight, PackedWeight) else ctx.weight
            grads[0] = (grad @ w._stored_values(grad.dtype)).to(ctx.x_dtype)
        if ctx.needs_input_grad[2 + BIAS]:
            rows = grad.unsqueeze(0).flatten(end_dim=-2)
            grads[2 + BIAS] = rows.sum(0, dtype=torch.float32).to(ctx.bias_dtype)
        return tuple(grads)
