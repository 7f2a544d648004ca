"""`torch.autocast`, which leaves a quantized weight as it is."""

import torch
from torch import Tensor

from tightbit._native.formats import FLOAT_DTYPES

# Several times as quick as asking about one kind of device, but private.
may_autocast = getattr(torch._C, "_is_any_autocast_enabled", lambda: True)


def autocast(x: Tensor) -> Tensor:
    kind = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind) and x.dtype in FLOAT_DTYPES:
        return x.to(torch.get_autocast_dtype(kind))
    return x
