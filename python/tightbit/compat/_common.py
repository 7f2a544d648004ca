"""Checks and calls that the drop-in functions share. `op` is the name that errors carry."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tightbit._core.checks import check_companion, check_tensor
from tightbit._functional.quantize import SCALE_RULES
from tightbit._native.autograd import has_tangent
from tightbit._native.descriptor import describe
from tightbit._native.formats import BY_FP8_DTYPE, BY_NAME, Extents, Format
from tightbit._native.library import ops, typed

INT8 = BY_NAME["int8"]
E4M3 = BY_NAME["fp8_e4m3"]
FP8_CODES = BY_FP8_DTYPE
INT8_CODES = {torch.int8: INT8}
ALL_CODES = FP8_CODES | INT8_CODES

Codes = dict[torch.dtype, Format]
"""The dtypes that a function takes, and the format of each."""


def call(op: str, native: Callable[..., Any], *arguments: Any) -> Any:
    """Run a native op, and put the caller's name on its complaints."""
    try:
        return native(*arguments)
    except (RuntimeError, ValueError) as error:
        if not isinstance(typed(error), ValueError):
            raise
        raise ValueError(f"tightbit.{op}: {str(error).split(': ', 1)[-1]}") from None


def call_into(
    op: str, native: Callable[..., Any], outputs: Sequence[Tensor | None], *arguments: Any
) -> None:
    """`call`, for an op that overwrites its first arguments with constants."""
    written = [out for out in outputs if out is not None]
    for out in written:
        if (out.requires_grad and torch.is_grad_enabled()) or has_tangent(out):
            raise ValueError(
                f"tightbit.{op}: codes and scales have no derivatives, got an output that needs one"
            )
    call(op, native, *outputs, *arguments)
    if not torch.compiler.is_compiling():
        # Autograd must notice if it has saved the old values.
        torch.autograd.graph.increment_version(written)


def format_of(op: str, name: str, dtype: torch.dtype, codes: Codes) -> Format:
    if not isinstance(dtype, torch.dtype) or dtype not in codes:
        known = " or ".join(str(each) for each in codes)
        raise ValueError(f"tightbit.{op}: {name} must be {known}, got {dtype}")
    return codes[dtype]


def output_format(op: str, name: str, out: Tensor, x: Tensor, codes: Codes) -> Format:
    """The format of a given output for the codes of `x`. Plain bytes stand for e4m3fn."""
    dtype = check_tensor(op, name, out).dtype
    format = E4M3 if dtype == torch.uint8 else format_of(op, name, dtype, codes)
    check_companion(op, name, out, dtype, x.device)
    if out.shape != x.shape:
        raise ValueError(
            f"tightbit.{op}: {name} must have shape {list(x.shape)}, got {list(out.shape)}"
        )
    return format


def check_count(op: str, name: str, table: Tensor, counts: Sequence[int]) -> None:
    if not any(table.numel() == count for count in counts):
        wanted = " or ".join(str(count) for count in counts)
        raise ValueError(
            f"tightbit.{op}: the number of elements in {name} must be {wanted}, got shape "
            f"{list(table.shape)}"
        )


def check_single(
    op: str, name: str, value: object, x: Tensor, dtype: torch.dtype = torch.float32
) -> None:
    check_count(op, name, check_companion(op, name, value, dtype, x.device), [1])


def count_groups(op: str, x: Tensor, group_size: int) -> int:
    """The groups in each row. The last may be partial."""
    if not isinstance(group_size, (int, torch.SymInt)) or not 0 < group_size < 2**62:
        raise ValueError(
            f"tightbit.{op}: group_size must be a positive integer, got {group_size!r}"
        )
    return (x.shape[-1] + group_size - 1) // group_size


def quantize_into(
    op: str,
    codes: Tensor,
    scale: Tensor,
    x: Tensor,
    format: Format,
    extents: Extents,
    *,
    rule: str = "absmax",
    amax_floor: float = 0.0,
    amax_ceiling: Tensor | None = None,
) -> None:
    """Dynamic symmetric quantization, into outputs of any strides."""
    options = (describe(format, extents), SCALE_RULES.index(rule), amax_floor, amax_ceiling)
    call_into(op, ops.quantize_into.default, (codes, scale), x, *options)


def encode_into(
    op: str,
    codes: Tensor,
    scale: Tensor,
    x: Tensor,
    format: Format,
    extents: Extents,
    zero_point: Tensor | None = None,
) -> None:
    """Static quantization."""
    descriptor = describe(format, extents)
    call_into(op, ops.quantize_static_into.default, (codes,), x, scale, zero_point, descriptor)
