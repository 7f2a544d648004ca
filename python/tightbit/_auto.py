"""What `activations="auto"` means. docs/python.md gives the rule and its reasons."""

import torch

from tightbit._formats import WHOLE, Block, extents_of
from tightbit._linear import Weight
from tightbit._targets import devices

_FP8_TARGETS = ("sm_90a",)
"""The instruction sets on which two FP8 operands multiply faster than 16-bit ones."""

_TUNED_COLUMNS = 128
"""The 8-bit kernels apply block scales after every so many columns."""


def choose_activations(w: Weight) -> str | None:
    """The weight's own format where rounding to it buys speed, and otherwise None."""
    columns = extents_of(w.block)[1]
    if columns % _TUNED_COLUMNS != 0 and columns < w.shape[-1]:
        return None
    if w.format == "int8":
        return w.format
    if w.format == "fp8_e4m3" and _target_of(w.device) in _FP8_TARGETS:
        return w.format
    return None


def choose_activation_block(w: Weight) -> Block | None:
    """One INT8 scale for a whole token would let an outlier erase the token's other values."""
    if w.format == "int8" and extents_of(w.block)[1] == WHOLE:
        return (1, _TUNED_COLUMNS)
    return None


def _target_of(device: torch.device) -> str | None:
    return next((info.target for info in devices() if info.device == str(device)), None)
