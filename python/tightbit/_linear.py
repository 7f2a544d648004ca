"""The matrix product."""

import torch

from tightbit._autograd import product
from tightbit._checks import find_activations
from tightbit._direct import direct_linear, direct_quantized_linear, direct_specs
from tightbit._formats import FLOAT_DTYPES, Block, check_format_block
from tightbit._operands import Activations, product_arguments
from tightbit._ops import public_error
from tightbit._packed import PackedWeight, Weight, as_weight
from tightbit._tensor import QuantizedTensor

_OP = "linear"


def linear(
    x: Activations,
    w: Weight | torch.Tensor,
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
        w: `[N, K]`. A PackedWeight or a layer's `weight` is the fastest.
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
    if isinstance(w, torch.Tensor):
        w = as_weight(_OP, "w", w)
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
    try:
        out = product(*arguments)
    except RuntimeError as error:
        raise public_error(error) from None
    if isinstance(x, torch.Tensor) and x.dim() > 2 and out.shape[-2] != x.shape[-2]:
        # Each matrix was padded to whole activation blocks.
        out = out[..., : x.shape[-2], :].clone(memory_format=torch.contiguous_format)
    return out


def _is_float_vector(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.layout is torch.strided
        and value.dtype in FLOAT_DTYPES
        and value.dim() == 1
    )
