"""New values for a quantized weight, in the format that it has."""

import torch
from torch import Tensor

from tightbit._core.stacks import in_one_scheme, matrices_of, stack
from tightbit._core.tensor import QuantizedTensor
from tightbit._functional.quantize import quantize
from tightbit._native.formats import BY_NAME, FLOAT_DTYPES, extents_of
from tightbit.nn._defaults import choose_scale_rule
from tightbit.nn._storage import Storage

_MOST_SHRINKING = 16
"""Values that shrink by more than this get a new global scale."""


def assign(storage: Storage, values: Tensor, dtype: torch.dtype) -> None:
    """Rows that equal the weight's own, in `dtype` or more exactly, count as unchanged."""
    if values.is_meta:
        return
    is_changed = (values != storage.values(dtype)).any(-1, keepdim=True)
    if values.dtype != dtype:
        is_changed &= (values != storage.values(values.dtype)).any(-1, keepdim=True)
    if is_changed.any():
        write(storage, _requantize(storage.standard(), values, is_changed))


def write(storage: Storage, weight: QuantizedTensor) -> None:
    try:
        storage.write(weight)
    except ValueError as error:
        raise ValueError(f"tightbit: cannot write to layer.weight: {error}") from None


def _requantize_experts(
    old: QuantizedTensor, values: Tensor, is_changed: Tensor
) -> QuantizedTensor:
    matrices = matrices_of(old)
    for index, changed in enumerate(is_changed):
        if changed.any():
            matrices[index] = _requantize(matrices[index], values[index], changed)
    # The dtype of INT4's scales follows that of the values.
    return stack(in_one_scheme(matrices), len(matrices))


def _requantize(old: QuantizedTensor, values: Tensor, is_changed: Tensor) -> QuantizedTensor:
    """Quantizing again adds error, so rows that are not changed keep their codes where they can.

    Args:
        is_changed: `[..., N, 1]`.
    """
    if values.dim() == 3 and old.block != "tensor":
        return _requantize_experts(old, values, is_changed)
    if old.column_order is not None:
        values = values.gather(-1, old.column_order.long().unsqueeze(-2).expand_as(values))
    if values.dtype not in FLOAT_DTYPES:
        values = values.float()
    info = BY_NAME[old.format]

    def encode(scale: Tensor | None) -> QuantizedTensor:
        options = {"symmetric": old.zero_point is None, "scale_rule": choose_scale_rule(info, None)}
        new = quantize(values, old.format, block=old.block, scale=scale, **options)  # type: ignore[arg-type]
        return new._with({"column_order": old.column_order})

    new = encode(None)
    if old.global_scale is not None:
        if new.global_scale is None:
            return new._with({"global_scale": torch.ones_like(old.global_scale)})
        # Engines fuse some layers under one global scale, so it is kept if it will do.
        ratio = old.global_scale / new.global_scale
        if not ((ratio > 1 - 2**-7) & (ratio < _MOST_SHRINKING)).all():
            return new._with({"global_scale": new.global_scale.expand_as(old.global_scale)})
        new = encode(old.global_scale)
    if extents_of(old.block)[0] != 1 or new._signature() != old._signature():
        return new
    merged = {}
    for name in old._tensors().keys() & {"data", "scale", "zero_point"}:
        fresh, kept = (getattr(w, name).contiguous().view(torch.uint8) for w in (new, old))
        merged[name] = torch.where(is_changed, fresh, kept).view(getattr(old, name).dtype)
    return new._with(merged)
