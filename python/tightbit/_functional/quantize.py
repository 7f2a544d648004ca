"""From floats to codes."""

import torch

from tightbit._core.checks import (
    as_static_scale,
    as_tensor,
    check_flags,
    check_floats,
    check_global_scale,
    check_no_tables,
    check_row_length,
    check_rows,
    check_scales,
)
from tightbit._core.tensor import QuantizedTensor, assemble, for_each_row
from tightbit._native.descriptor import describe
from tightbit._native.formats import (
    BY_FP8_DTYPE,
    Block,
    Format,
    check_format_block,
    extents_of,
    find_format,
)
from tightbit._native.library import ops

SCALE_RULES = ("absmax", "ceil", "mse")
"""In the order of the native library's enumeration."""


def cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Convert to one of torch's four FP8 dtypes with no scale.

    Rounds to nearest, ties to even. Values beyond the largest finite one saturate, infinities
    too, and NaN stays NaN.
    """
    check_floats("cast", "x", x)
    if not isinstance(dtype, torch.dtype) or dtype not in BY_FP8_DTYPE:
        names = ", ".join(str(known) for known in BY_FP8_DTYPE)
        raise ValueError(f"tightbit.cast: dtype must be one of {names}, got {dtype}")
    codes: torch.Tensor = ops.cast.default(x, BY_FP8_DTYPE[dtype].name)
    return codes


def quantize(
    x: torch.Tensor,
    format: str,
    *,
    block: Block | None = None,
    scale: torch.Tensor | float | None = None,
    zero_point: torch.Tensor | int | None = None,
    symmetric: bool = True,
    scale_rule: str = "absmax",
) -> QuantizedTensor:
    """Quantize a float32, float16 or bfloat16 tensor. Every device gives the same bytes.

    Args:
        x: The values, with at least one axis. Blocks tile the last two.
        format: A name from `formats()`.
        block: What shares a scale: "tensor", "row" or `(rows, columns)`. By default the format's
            own, or "tensor" if `scale` is a single number. NVFP4, MX and GGUF take only
            their own.
        scale: Scales to use as they are. Without them, each block's is chosen from its values.
            For NVFP4 it is the global scale, and the blocks' are still chosen. GGUF takes none.
        zero_point: Zero points to go with `scale`.
        symmetric: False also chooses a zero point for each block, in an integer format.
        scale_rule: "absmax" is the format's standard rule, from a block's largest magnitude.
            "ceil" takes the least power of two that clips nothing, and "mse" searches near the
            standard scale for the least squared error. GGUF has no "ceil".
    """
    op = "quantize"
    info = find_format(op, format)
    check_rows(op, "x", x)
    check_options(op, info, symmetric, scale_rule)
    check_row_length(op, info, x.shape)
    if info.has_inline_scales:
        check_no_tables(op, info, scale, zero_point)
        if scale_rule == "ceil":
            raise ValueError(
                f"tightbit.{op}: scale_rule must be absmax or mse for {format}, got 'ceil'"
            )
    static = None if scale is None else as_static_scale(op, "scale", scale, info, x)
    if static is not None and not info.has_global_scale:
        block, zeros = check_given_scales(
            op, x, info, block, static, zero_point, symmetric, scale_rule
        )
        data = ops.quantize_static.default(x, static, zeros, describe(info, extents_of(block)))
        return assemble(format, block, {"data": data, "scale": static, "zero_point": zeros})

    block = check_without_scales(op, info, block, zero_point)
    given = None if static is None else check_global_scale(op, "scale", static, x.shape, x.device)
    data, scales, zero_points, chosen = ops.quantize.default(
        x,
        describe(info, extents_of(block)),
        symmetric,
        SCALE_RULES.index(scale_rule),
        for_each_row(given, x),
    )
    parts = {"data": data, "zero_point": None if symmetric else zero_points}
    if not info.has_inline_scales:
        parts["scale"] = scales
    if info.has_global_scale:
        parts["global_scale"] = chosen if given is None else given
    return assemble(format, block, parts)


def check_options(op: str, format: Format, symmetric: bool, scale_rule: str) -> None:
    check_flags(op, symmetric=symmetric)
    if scale_rule not in SCALE_RULES:
        raise ValueError(
            f"tightbit.{op}: scale_rule must be one of {', '.join(SCALE_RULES)}, got {scale_rule!r}"
        )
    if not symmetric and format.zero_point_dtype is None:
        raise ValueError(f"tightbit.{op}: {format.name} has no zero points, got symmetric=False")


def check_without_scales(op: str, format: Format, block: Block | None, zero_point: object) -> Block:
    """The block of a call that chooses its own scales."""
    if zero_point is not None:
        if format.zero_point_dtype is None:
            raise ValueError(f"tightbit.{op}: {format.name} has no zero points, got zero_point")
        raise ValueError(f"tightbit.{op}: zero_point goes with a scale, got scale=None")
    return format.default_block if block is None else check_format_block(op, format, block)


def check_given_scales(
    op: str,
    x: torch.Tensor,
    format: Format,
    block: Block | None,
    scale: object,
    zero_point: object,
    symmetric: bool,
    scale_rule: str,
) -> tuple[Block, object]:
    """Their block, and any zero point as a tensor."""
    if scale_rule != "absmax":
        raise ValueError(
            f"tightbit.{op}: a given scale is used as it is, got scale_rule={scale_rule!r} with one"
        )
    if not symmetric and zero_point is None:
        raise ValueError(
            f"tightbit.{op}: symmetric=False with a given scale needs a zero_point, got None"
        )
    zero_point = as_tensor(op, "zero_point", zero_point, format.zero_point_dtype, x.device)
    return check_scales(op, format, x.shape, x.device, block, scale, zero_point), zero_point
