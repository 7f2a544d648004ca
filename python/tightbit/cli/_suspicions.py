"""Values that load, but that no sound checkpoint holds."""

import math
from collections.abc import Iterator

import torch

from tightbit._core.rows import decoded_rows
from tightbit._core.stacks import matrices_of
from tightbit._core.tensor import QuantizedTensor
from tightbit._native.formats import BY_NAME

_PLAUSIBLE_AMAX = (1e-5, 1e3)
"""Trained weights lie well within this, and those read under a scale's reciprocal far outside."""
_SIGNED_SCALES = ("int4", "int8", "nf4")
"""AutoRound gives a scale the sign that puts the largest value on the lowest code, and
bitsandbytes' nested scales may be rounded to below zero."""
_NOT_FINITE = "it holds values that are not finite"


def tensor_suspicions(values: torch.Tensor) -> Iterator[str]:
    """Of a tensor that is not quantized."""
    if not values.is_floating_point() or values.numel() == 0:
        return
    if values.itemsize == 1:
        values = values.bfloat16()  # torch cannot reduce FP8.
    if not torch.stack(values.aminmax()).isfinite().all():
        yield _NOT_FINITE


def weight_suspicions(w: QuantizedTensor) -> Iterator[str]:
    pieces = (values for matrix in matrices_of(w) for _, values in decoded_rows(matrix))
    amax = float(torch.stack([values.abs_().max() for values in pieces]).max())
    if not math.isfinite(amax):
        yield _NOT_FINITE
    elif amax == 0:
        yield "all its values are zero"
    elif not _PLAUSIBLE_AMAX[0] <= amax <= _PLAUSIBLE_AMAX[1]:
        yield f"its largest value is {amax:.3g}: is a scale stored as its reciprocal?"
    if w.global_scale is not None and (w.global_scale < 0).any():
        yield "its global scale is negative"
    if w.scale is None or BY_NAME[w.format].has_e8m0_scales:
        return
    scales = w.scale.view(torch.float8_e4m3fn).float() if w.format == "nvfp4" else w.scale
    if amax != 0 and (zeros := int((scales == 0).sum())):
        yield f"{zeros} of its {scales.numel()} scales are zero"
    if w.format not in _SIGNED_SCALES and (negatives := int((scales < 0).sum())):
        yield f"{negatives} of its {scales.numel()} scales are negative"
    if w.format != "nvfp4" and (scales == 1).all() and w.global_scale is None:
        yield "all its scales are 1, as if they had never been set"
