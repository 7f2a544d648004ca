"""What `activations="auto"` stands for. docs/models.md gives the rule with its reasons."""

from tightbit._core.packed import PackedWeight, Weight
from tightbit._native.formats import BY_NAME, Block, Format, extents_of
from tightbit._native.targets import features_of

AUTO = "auto"

_CPU_BLOCK = (1, 32)
"""An outlier erases the other values under its INT8 scale, so those must be few."""
_TUNED_COLUMNS = 128
"""The 8-bit kernels apply block scales after every so many columns."""


def resolve_auto(
    w: Weight, block: Block | None, is_static: bool
) -> tuple[str | None, Block | None]:
    """A format and its block; None; or still AUTO, where each call's size decides."""
    is_cpu = w.device.type == "cpu"
    is_given = block is not None or is_static
    if quantizes_on_cpu_only(BY_NAME[w.format]):
        format = "int8" if is_cpu else None
    elif w.format not in ("int8", "fp8_e4m3") or _has_narrow_blocks(w):
        format = None
    elif not is_cpu and not is_given:
        return AUTO, None
    elif w.format == "int8":
        # Its zero points would keep a product with block scales off the integer kernels.
        format = "int8" if is_given or not _has_zero_points(w) else None
    else:
        format = w.format if "fp8_mma" in features_of(w.device) else None
    if format is None:
        return None, None
    return format, block if is_given else _CPU_BLOCK


def quantizes_on_cpu_only(format: Format) -> bool:
    """Whether a CPU multiplies its codes as integers, and a GPU decodes them to 16 bits."""
    return format.code_bits == 4 or format.has_inline_scales


def _has_narrow_blocks(w: Weight) -> bool:
    columns = extents_of(w.block)[1]
    return columns % _TUNED_COLUMNS != 0 and columns < w.shape[-1]


def _has_zero_points(w: Weight) -> bool:
    return (w._layout.zero_point_shape if isinstance(w, PackedWeight) else w.zero_point) is not None
