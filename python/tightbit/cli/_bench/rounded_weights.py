"""The values that Hopper multiplies for an NVFP4 weight under `round_weights=True`."""

import torch

from tightbit import QuantizedTensor, cast

_UNIT = 32
"""The power of two at or below a row's largest scale becomes this."""
_REACH = 2.0**-10
_LEAST_NORMAL = 2.0**-6


def rounded_values(q: QuantizedTensor) -> torch.Tensor | None:
    """In float32, or None if its scales keep it off that kernel. This runs on any device."""
    assert q.scale is not None and q.global_scale is not None
    products = QuantizedTensor(q.format, q.shape, q.data, q.scale).dequantize()
    scales = q.scale.view(torch.float8_e4m3fn).float()
    # Clearing the mantissa leaves the power of two.
    units = (scales.amax(1, keepdim=True).view(torch.int32) & 0x7F800000).view(torch.float32)
    units = units.clamp(min=_LEAST_NORMAL)
    is_used = products.unflatten(1, (scales.shape[1], -1)).any(2)
    if (is_used & (scales < (units * _REACH).clamp(min=_LEAST_NORMAL))).any():
        return None
    codes = cast(products * _UNIT / units, torch.float8_e4m3fn)
    return codes.float() * units / _UNIT * q.global_scale
