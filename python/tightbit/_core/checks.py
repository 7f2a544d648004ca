"""Argument checks that several functions share. None of them reads a tensor's values."""

from collections.abc import Collection, Sequence
from numbers import Integral, Real

import torch

from tightbit._core.subnormals import with_subnormals
from tightbit._native.formats import (
    BY_NAME,
    FLOAT_DTYPES,
    REGISTRY,
    Block,
    Format,
    check_format_block,
    extents_of,
    scale_dtype_for,
    scale_dtypes,
    scale_shape,
)


def check_tensor(op: str, name: str, value: object) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"tightbit.{op}: {name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided:
        raise ValueError(f"tightbit.{op}: {name} must be a dense tensor, got {value.layout}")
    return value


def check_integers(op: str, name: str, values: Sequence[object]) -> None:
    if not all(isinstance(value, (int, torch.SymInt, Integral)) for value in values):
        raise TypeError(f"tightbit.{op}: {name} must be integers, got {values!r}")


def check_flags(op: str, **flags: object) -> None:
    """By truth alone, None would mean False and "no" would mean True."""
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise TypeError(f"tightbit.{op}: {name} must be True or False, got {value!r}")


def check_float_dtype(op: str, name: str, dtype: object) -> None:
    if dtype not in FLOAT_DTYPES:
        raise ValueError(f"tightbit.{op}: {name} must be float32, float16 or bfloat16, got {dtype}")


def check_floats(op: str, name: str, value: object) -> None:
    check_float_dtype(op, name, check_tensor(op, name, value).dtype)


def check_rows(op: str, name: str, x: torch.Tensor) -> None:
    check_floats(op, name, x)
    if x.dim() == 0:
        raise ValueError(f"tightbit.{op}: {name} must have at least one axis, got shape []")


def check_matrix(op: str, name: str, shape: Sequence[int]) -> None:
    if len(shape) != 2:
        raise ValueError(f"tightbit.{op}: {name} must be 2-D, got shape {list(shape)}")


def check_companion(
    op: str, name: str, value: object, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """A tensor that goes with data on `device`."""
    tensor = check_tensor(op, name, value)
    if tensor.dtype != dtype:
        raise ValueError(f"tightbit.{op}: {name} must be {dtype}, got {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"tightbit.{op}: {name} must be on {device}, got {tensor.device}")
    return tensor


def check_output(
    op: str,
    out: object,
    dtype: torch.dtype,
    shape: Sequence[int],
    inputs: Collection[torch.Tensor],
) -> None:
    """A tensor that is to be overwritten with a result. The inputs are on one device."""
    tensor = check_companion(op, "out", out, dtype, next(iter(inputs)).device)
    if list(tensor.shape) != list(shape):
        raise ValueError(
            f"tightbit.{op}: out must have shape {list(shape)}, got {list(tensor.shape)}"
        )
    if any(size > 1 and step == 0 for size, step in zip(shape, tensor.stride(), strict=True)):
        raise ValueError(
            f"tightbit.{op}: out's elements must not overlap, got strides {tensor.stride()}"
        )
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"tightbit.{op}: out must not require a gradient, outside torch.no_grad()")
    if not torch.compiler.is_compiling() and any(_may_overlap(tensor, each) for each in inputs):
        raise ValueError(f"tightbit.{op}: out must not share memory with the codes or their scales")


def _may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    def span(tensor: torch.Tensor) -> tuple[int, int]:
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        elements = 1 + sum((size - 1) * stride for size, stride in axes) if tensor.numel() else 0
        first = tensor.storage_offset() * tensor.element_size()
        return int(first), int(first + elements * tensor.element_size())

    if a.untyped_storage() is not b.untyped_storage():
        return False
    starts, ends = zip(span(a), span(b), strict=True)
    return bool(max(starts) < min(ends))


def check_row_length(op: str, format: Format, shape: Sequence[int]) -> None:
    if shape[-1] % format.block_size != 0:
        raise ValueError(
            f"tightbit.{op}: a row of {format.name} must hold a multiple of {format.block_size} "
            f"values, got shape {list(shape)}"
        )


def check_whole_blocks(op: str, name: str, block_bytes: int, data: torch.Tensor) -> None:
    if data.dim() == 0 or data.shape[-1] % block_bytes != 0:
        raise ValueError(
            f"tightbit.{op}: a row of {name} must be a whole number of blocks of {block_bytes} "
            f"bytes, got data of shape {list(data.shape)}"
        )


def check_no_tables(op: str, format: Format, scale: object, zero_point: object) -> None:
    if scale is not None or zero_point is not None:
        raise ValueError(
            f"tightbit.{op}: {format.name} has its scales within its blocks, got a "
            f"{'zero_point' if scale is None else 'scale'} beside them"
        )


def find_activations(op: str, name: object, argument: str = "activations") -> Format:
    """A format that activations can be quantized to."""
    if not isinstance(name, str) or name not in BY_NAME:
        names = ", ".join(info.name for info in REGISTRY if not info.is_weight_only)
        raise ValueError(f"tightbit.{op}: {argument} must be one of {names}, got {name!r}")
    if BY_NAME[name].is_weight_only:
        raise ValueError(
            f"tightbit.{op}: activations cannot be quantized to {name}, which is a format for "
            "weights: use int8"
        )
    return BY_NAME[name]


def check_activation_options(op: str, activations: object, block: object, scale: object) -> None:
    if activations is None and (block is not None or scale is not None):
        raise ValueError(
            f"tightbit.{op}: activation_block and activation_scale need an activation format, "
            "got activations=None"
        )


def check_scale_table(
    op: str, name: str, value: object, format: Format, device: torch.device
) -> torch.Tensor:
    """Scales in a dtype that the format stores."""
    dtype = check_tensor(op, name, value).dtype
    if dtype not in scale_dtypes(format):
        allowed = " or ".join(str(each) for each in scale_dtypes(format))
        raise ValueError(f"tightbit.{op}: {name} must be {allowed} for {format.name}, got {dtype}")
    return check_companion(op, name, value, dtype, device)


def check_global_scale(
    op: str, name: str, value: object, shape: Sequence[int], device: torch.device
) -> torch.Tensor:
    scale = check_companion(op, name, value, torch.float32, device)
    rows = [*shape[:-1], 1]
    fits = scale.dim() <= len(rows) and all(
        scale.shape[-axis] in (1, rows[-axis]) for axis in range(1, scale.dim() + 1)
    )
    if not fits:
        raise ValueError(
            f"tightbit.{op}: {name} must broadcast against {rows}, got {list(scale.shape)}"
        )
    return scale


def check_table_shape(
    op: str, name: str, table: torch.Tensor, shape: Sequence[int], block: Block
) -> None:
    """One entry for each block. The single entry of a "tensor" block may have any shape."""
    expected = scale_shape(shape, extents_of(block))
    if not (table.numel() == 1 if block == "tensor" else list(table.shape) == expected):
        raise ValueError(
            f"tightbit.{op}: {name} must have shape {expected} for block {block!r} of "
            f"{list(shape)}, got {list(table.shape)}"
        )


def check_scales(
    op: str,
    format: Format,
    shape: Sequence[int],
    device: torch.device,
    block: object,
    scale: object,
    zero_point: object,
) -> Block:
    """Check given scales, and return their block: for a lone scale, "tensor" by default."""
    if format.has_inline_scales:
        check_no_tables(op, format, scale, zero_point)
        return format.default_block if block is None else check_format_block(op, format, block)
    scale = check_scale_table(op, "scale", scale, format, device)
    if block is None:
        block = format.default_block
        is_lone = scale.numel() == 1 and list(scale.shape) != scale_shape(shape, extents_of(block))
        if is_lone and not format.has_fixed_block:
            block = "tensor"
    block = check_format_block(op, format, block)
    check_table_shape(op, "scale", scale, shape, block)
    if zero_point is not None:
        if format.zero_point_dtype is None:
            raise ValueError(f"tightbit.{op}: {format.name} has no zero points, got zero_point")
        table = check_companion(op, "zero_point", zero_point, format.zero_point_dtype, device)
        check_table_shape(op, "zero_point", table, shape, block)
    return block


def as_static_scale(op: str, name: str, value: object, format: Format, x: torch.Tensor) -> object:
    """`as_tensor`, for a given scale of `x`: its global scale, in a format that has one."""
    dtype = torch.float32 if format.has_global_scale else scale_dtype_for(format, x.dtype)
    if not dtype.is_floating_point and not isinstance(value, torch.Tensor):
        raise TypeError(
            f"tightbit.{op}: {name} must be a {dtype} tensor with a byte for each block of "
            f"{format.name}, got {value!r}"
        )
    if format.has_global_scale and isinstance(value, (int, float)) and value <= 0:
        raise ValueError(f"tightbit.{op}: {name} must be positive for {format.name}, got {value}")
    return as_tensor(op, name, value, dtype, x.device)


def as_tensor(
    op: str, name: str, value: object, dtype: torch.dtype | None, device: torch.device
) -> object:
    """Turn a Python number into a one-element tensor. Anything else is left to the checks."""
    if isinstance(value, Real) and not isinstance(value, (int, float)):  # One of NumPy's.
        value = int(value) if isinstance(value, Integral) else float(value)
    if dtype is None or not isinstance(value, (int, float)) or isinstance(value, bool):
        return value
    if not _fits(value, dtype):
        raise ValueError(f"tightbit.{op}: {name} must be a number that fits {dtype}, got {value}")
    number = float(value) if dtype.is_floating_point else value
    return with_subnormals(torch.full, (), number, dtype=dtype, device=device)


def _fits(value: float, dtype: torch.dtype) -> bool:
    """A number that would round to zero does not."""
    if not dtype.is_floating_point:
        return isinstance(value, int) and torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max
    limits = torch.finfo(dtype)
    return value == 0 or limits.smallest_normal * limits.eps / 2 < abs(value) <= limits.max
