"""From floats to codes."""

from typing import Any

import torch

from tightbit._checks import as_tensor, check_floats, check_scales
from tightbit._formats import BY_FP8_DTYPE, Block, check_block, find_format, spec_of
from tightbit._ops import ops
from tightbit._tensor import QuantizedTensor, assemble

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
    codes: torch.Tensor = ops.cast.default(x, BY_FP8_DTYPE[dtype].id)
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
            own, or "tensor" if `scale` is a single number.
        scale: Scales to use as they are. Without them, each block's is chosen from its values.
        zero_point: Zero points to go with `scale`.
        symmetric: False also chooses a zero point for each block, in an integer format.
        scale_rule: "absmax" maps a block's largest magnitude to the largest code, and "ceil"
            rounds that scale up to a power of two.
    """
    op = "quantize"
    info = find_format(op, format)
    check_floats(op, "x", x)
    if x.dim() == 0:
        raise ValueError(f"tightbit.{op}: x must have at least one axis, got shape []")
    if scale_rule not in SCALE_RULES:
        raise ValueError(
            f"tightbit.{op}: scale_rule must be one of {', '.join(SCALE_RULES)}, got {scale_rule!r}"
        )
    if not symmetric and info.zero_point_dtype is None:
        raise ValueError(f"tightbit.{op}: {format} has no zero points, got symmetric=False")

    parts: dict[str, Any] = {}
    if scale is None:
        if zero_point is not None:
            raise ValueError(f"tightbit.{op}: zero_point goes with a scale, got scale=None")
        block = info.default_block if block is None else check_block(op, block)
        parts["data"], parts["scale"], chosen, global_scale = ops.quantize.default(
            x, spec_of(info, block), symmetric, SCALE_RULES.index(scale_rule)
        )
        parts["zero_point"] = None if symmetric else chosen
        parts["global_scale"] = global_scale if global_scale.numel() > 0 else None
        return assemble(format, block, parts)

    if scale_rule != "absmax":
        raise ValueError(
            f"tightbit.{op}: a given scale is used as it is, got scale_rule={scale_rule!r} with one"
        )
    if not symmetric and zero_point is None:
        raise ValueError(
            f"tightbit.{op}: symmetric=False with a given scale needs a zero_point, got None"
        )
    parts["scale"] = as_tensor(op, "scale", scale, info.scale_dtype, x.device)
    parts["zero_point"] = as_tensor(op, "zero_point", zero_point, info.zero_point_dtype, x.device)
    block = check_scales(op, info, x.shape, x.device, block, parts["scale"], parts["zero_point"])
    parts["data"] = ops.quantize_static.default(
        x, parts["scale"], parts["zero_point"], spec_of(info, block)
    )
    return assemble(format, block, parts)
