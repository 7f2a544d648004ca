"""The values that Hopper multiplies for an NVFP4 weight under `round_weights=True`."""

import torch

from tightbit import QuantizedTensor, cast

_NORMALIZED = 32
"""The power of two at or below a row's largest scale becomes this."""
_EXPONENT_RANGE = 2.0**-10
_LEAST_NORMAL = 2.0**-6


def rounded_values(q: QuantizedTensor) -> torch.Tensor | None:
    """In float32, or None if its scales keep it off that kernel. This runs on any device."""
    assert q.scale is not None and q.global_scale is not None
    products = QuantizedTensor(q.format, q.shape, q.data, q.scale).dequantize()
    scales = q.scale.view(torch.float8_e4m3fn).float()
    # Clearing the mantissa leaves the power of two.
    normalizers = (scales.amax(1, keepdim=True).view(torch.int32) & 0x7F800000).view(torch.float32)
    normalizers = normalizers.clamp(min=_LEAST_NORMAL)
    is_used = products.unflatten(1, (scales.shape[1], -1)).any(2)
    if (is_used & (scales < (normalizers * _EXPONENT_RANGE).clamp(min=_LEAST_NORMAL))).any():
        return None
    codes = cast(products * _NORMALIZED / normalizers, torch.float8_e4m3fn)
    return codes.float() * normalizers / _NORMALIZED * q.global_scale
