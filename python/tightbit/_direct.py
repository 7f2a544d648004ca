"""The short way to the kernels, for an eager product by a packed weight.

Decoding is bound by the host, and torch spends longer on the arguments of the general op than the
library spends on the call. This op has few, and takes its integers as one string that is made once.
"""

import functools

import torch
from torch.autograd import forward_ad

from tightbit._autograd import is_jit_tracing, may_be_differentiated
from tightbit._checks import find_activations
from tightbit._formats import FLOAT_DTYPES, Block, extents_of, spec_of
from tightbit._ops import ops, public_error
from tightbit._packed import Layout, PackedWeight
from tightbit._tensor import QuantizedTensor

_overload = ops._direct_linear.default
# Only a compiler needs the Python wrapper around the dispatcher's own function.
_product = getattr(_overload, "_op", _overload)
_is_grad_enabled = torch.is_grad_enabled
_is_transforming = torch._C._are_functorch_transforms_active
_count_dispatch_modes = torch._C._len_torch_dispatch_stack


@functools.lru_cache(maxsize=1024)
def direct_specs(layout: Layout, activations: str | None, block: Block | None) -> str | None:
    """The op's `specs`, or None if `x` may need work before the op."""
    if layout.column_order_offset is not None or (block and extents_of(block)[0] > 1):
        return None
    x_spec: list[int] = []
    if activations is not None:
        info = find_activations("linear", activations)
        x_spec = [info.id] if block is None else spec_of(info, block)
    return "".join(f"{integer} " for integer in (*layout.spec, *x_spec))


def direct_linear(
    x: torch.Tensor,
    buffer: torch.Tensor | None,
    specs: str | None,
    bias: torch.Tensor | None,
    scale: torch.Tensor | None,
    round_weights: bool,
) -> torch.Tensor | None:
    """The product, or None for a call that must go the general way. Never compile it."""
    if (
        specs is None
        or x.dtype not in FLOAT_DTYPES
        # The rest covers `may_be_differentiated`, without the cost of calling it.
        or forward_ad._current_level >= 0
        or _is_transforming()
        or _count_dispatch_modes()
        or is_jit_tracing()
        or (_is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)))
    ):
        return None
    try:
        out: torch.Tensor = _product(x, buffer, specs, bias, scale, round_weights)
    except RuntimeError as error:
        raise public_error(error) from None
    return out


def direct_quantized_linear(
    x: QuantizedTensor, w: PackedWeight, bias: torch.Tensor | None, round_weights: bool
) -> torch.Tensor | None:
    """The same for codes that have nothing but scales. The product is bfloat16."""
    if (
        x.scale is None
        or x.zero_point is not None
        or x.global_scale is not None
        or x.column_order is not None
        or may_be_differentiated(bias, x.scale, x.data)
        or (specs := direct_specs(w._layout, x.format, x.block)) is None
    ):
        return None
    try:
        out: torch.Tensor = _product(x.data, w._buffer, specs, bias, x.scale, round_weights)
    except RuntimeError as error:
        raise public_error(error) from None
    return out
