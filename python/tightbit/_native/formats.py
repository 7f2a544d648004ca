"""The C++ format registry, and the arithmetic of blocks."""

import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch

from tightbit._native.library import ops

Block = Literal["tensor", "row"] | tuple[int, int]
"""What shares a scale."""

Extents = tuple[int, int]
"""A block as the native library takes it."""

WHOLE = 0
"""The extent of a block that covers its whole axis."""

TENSOR: Extents = (WHOLE, WHOLE)
ROW: Extents = (1, WHOLE)
FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Format(NamedTuple):
    name: str
    data_dtype: torch.dtype
    block_size: int
    type_size: int
    scale_dtype: torch.dtype
    other_scale_dtype: torch.dtype | None
    zero_point_dtype: torch.dtype | None
    default_block: Block
    has_fixed_block: bool
    has_global_scale: bool
    """Whether `quantize` makes one. Any format can carry one."""
    has_inline_scales: bool
    """Whether its scales lie within `data`, as in GGUF's blocks."""
    is_weight_only: bool
    """Whether `linear` refuses to quantize activations to it."""
    code_bits: int
    """Rounded down. Inline scales count."""

    @property
    def is_plain_fp8(self) -> bool:
        """Whether it is FP8 under float32 scales, as MXFP8 is not."""
        return self.data_dtype.is_floating_point and not self.has_fixed_block

    @property
    def has_e8m0_scales(self) -> bool:
        return self.scale_dtype == torch.uint8 and not self.has_global_scale


def extents_of(block: Block) -> Extents:
    if isinstance(block, str):
        return TENSOR if block == "tensor" else ROW
    return block


def block_of(rows: int, columns: int) -> Block:
    if columns == WHOLE:
        return "tensor" if rows == WHOLE else "row"
    return (rows, columns)


def _format_of(entry: dict[str, Any]) -> Format:
    """The library names a dtype as torch does, and leaves the name empty where there is none."""
    dtypes = {key: getattr(torch, entry[key], None) for key in entry if key.endswith("_dtype")}
    fields: dict[str, Any] = entry | dtypes | {"default_block": block_of(*entry["default_block"])}
    return Format(**fields, code_bits=entry["type_size"] * 8 // entry["block_size"])


REGISTRY = tuple(map(_format_of, json.loads(ops._formats())))
BY_NAME = {format.name: format for format in REGISTRY}
BY_FP8_DTYPE = {format.data_dtype: format for format in REGISTRY if format.is_plain_fp8}


def formats() -> tuple[str, ...]:
    """The names of the formats."""
    return tuple(BY_NAME)


def find_format(op: str, name: object, argument: str = "format") -> Format:
    if not isinstance(name, str) or name not in BY_NAME:
        raise ValueError(
            f"tightbit.{op}: {argument} must be one of {', '.join(BY_NAME)}, got {name!r}"
        )
    return BY_NAME[name]


def scale_dtypes(format: Format) -> tuple[torch.dtype, ...]:
    """All that its scales may have."""
    if format.other_scale_dtype is None:
        return (format.scale_dtype,)
    return format.scale_dtype, format.other_scale_dtype, torch.float32


def scale_dtype_for(format: Format, dtype: torch.dtype | None) -> torch.dtype:
    """The dtype of the scales that go with values of `dtype`: that one, where the format allows."""
    return dtype if dtype is not None and dtype == format.other_scale_dtype else format.scale_dtype


def check_format_block(op: str, format: Format, block: object, argument: str = "block") -> Block:
    checked = check_block(op, block, argument)
    if format.has_fixed_block and checked != format.default_block:
        raise ValueError(
            f"tightbit.{op}: {argument} must be {format.default_block} for {format.name}, got "
            f"{block!r}"
        )
    return checked


def check_block(op: str, block: object, argument: str = "block") -> Block:
    if isinstance(block, str):
        if block in ("tensor", "row"):
            return "tensor" if block == "tensor" else "row"
    elif isinstance(block, (tuple, list)) and len(block) == 2:
        rows, columns = block
        if all(isinstance(n, int) and not isinstance(n, bool) and 0 < n < 2**63 for n in block):
            return (rows, columns)
    raise ValueError(
        f"tightbit.{op}: {argument} must be 'tensor', 'row' or two positive integers "
        f"(rows, columns), got {block!r}"
    )


def scale_shape(shape: Sequence[int], extents: Sequence[int]) -> list[int]:
    """`[..., row blocks, column blocks]`, with as many axes as `shape`."""
    if tuple(extents) == TENSOR:
        return [1] * len(shape)
    blocks = list(shape)
    for axis in range(1, min(len(shape), 2) + 1):
        extent = extents[-axis]
        blocks[-axis] = 1 if extent == WHOLE else (shape[-axis] + extent - 1) // extent
    return blocks


def data_shape(format: Format, shape: Sequence[int]) -> list[int]:
    return [*shape[:-1], shape[-1] // format.block_size * format.type_size]


def value_shape(format: Format, data: Sequence[int]) -> list[int]:
    return [*data[:-1], data[-1] // format.type_size * format.block_size]
