"""A layer's defaults, such as `activations="auto"`. docs/models.md gives them with reasons."""

from tightbit._core.packed import Weight
from tightbit._native.formats import BY_NAME, WHOLE, Block, Format, extents_of
from tightbit._native.targets import features_of

_TUNED_COLUMNS = 128
"""The 8-bit kernels apply block scales after every so many columns."""


def choose_activations(w: Weight) -> str | None:
    """An 8-bit format where quantizing to it buys speed, and otherwise None."""
    if quantizes_on_cpu_only(BY_NAME[w.format]):
        return "int8" if w.device.type == "cpu" else None
    columns = extents_of(w.block)[1]
    if columns % _TUNED_COLUMNS != 0 and columns < w.shape[-1]:
        return None
    if w.format == "int8":
        return w.format
    if w.format == "fp8_e4m3" and "fp8_mma" in features_of(w.device):
        return w.format
    return None


def quantizes_on_cpu_only(format: Format) -> bool:
    """Whether a CPU multiplies its codes as integers, and a GPU decodes them to 16 bits."""
    return format.code_bits == 4 or format.has_inline_scales


def choose_activation_block(w: Weight) -> Block | None:
    """One INT8 scale for a whole token would let an outlier erase the token's other values."""
    if choose_activations(w) == "int8" and extents_of(w.block)[1] == WHOLE:
        return (1, _TUNED_COLUMNS)
    return None


def choose_scale_rule(format: Format, given: str | None) -> str:
    """A weight is quantized once, so a search is worth its time where the codes are few."""
    if given is not None:
        return given
    return "mse" if format.code_bits < 8 else "absmax"
