"""Calibration's large products of float32 tensors, in bfloat16 where a CPU is faster so."""

import torch
from torch import Tensor

from tightbit._native.targets import features_of

_LEAST_ROWS = 256
"""So that the weights are not converted for each token that a model writes."""
_MOST_BITS = 7
"""Beside the error of weights with more, that of bfloat16 would count."""


def operand_dtype(device: torch.device, bits: float) -> torch.dtype | None:
    """What operands are rounded to there, if they are, for weights of so many bits."""
    # Without oneDNN, torch multiplies bfloat16 in plain loops.
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    is_fast = has_onednn and "avx512_bf16" in features_of(device)
    return torch.bfloat16 if is_fast and bits <= _MOST_BITS else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    """The result has the dtype of `x`. A subclass, such as a quantized weight, is not rounded."""
    is_plain = type(x) is type(weight) is Tensor and x.dtype == weight.dtype
    if dtype is None or not is_plain or x.numel() < _LEAST_ROWS * weight.shape[-1]:
        return torch.nn.functional.linear(x, weight, bias)
    output = torch.nn.functional.linear(x.to(dtype), weight.to(dtype)).to(x.dtype)
    return output if bias is None else output.add_(bias)
