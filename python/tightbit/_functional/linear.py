"""The matrix product."""

import torch

from tightbit._core.packed import Weight
from tightbit._functional.operands import Activations, op_arguments
from tightbit._native.formats import Block
from tightbit._native.linear import run_linear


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
        activations: A format to quantize a float `x` to on the fly, for 8-bit dot products. With
            None, `x` is used as it is. "auto" does what a layer does by default.
        activation_block: What shares a scale in that quantization. By default, the columns of one
            row that suit the weight's scales.
        activation_scale: Makes that quantization static. For NVFP4 it is the global scale.
        round_weights: Allows a faster path that rounds the weight's values to 8 bits. Weights
            that have 8 bits already are never rounded.
        out_dtype: float32, float16 or bfloat16. By default that of `x`, or bfloat16 if `x` is
            quantized.
    """
    arguments = op_arguments(
        x, w, bias, activations, activation_block, activation_scale, out_dtype, round_weights
    )
    out = run_linear(*arguments)
    if activation_block is not None and out.dim() > 2 and out.shape[-2] != x.shape[-2]:
        # Each matrix was padded to whole activation blocks.
        out = out[..., : x.shape[-2], :].clone(memory_format=torch.contiguous_format)
    return out
