"""All that an op needs to know beside its tensors, as text with named fields.

    format=int4 block=1x128 activations=int8 out_dtype=torch.float32

bindings/torch/descriptor.h lists the fields, and parses them. A packed weight's descriptor comes
from the library, and holds all that is needed to read its buffer.
"""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tightbit._native.formats import BY_NAME, Extents, Format, data_shape, scale_shape


def describe(format: Format, block: Extents) -> str:
    return f"format={format.name} block={pair(block)}"


def pair(extents: Extents) -> str:
    # `index` has a compiler specialize on an extent that it would leave symbolic.
    return f"{operator.index(extents[0])}x{operator.index(extents[1])}"


def extend(descriptor: str, **fields: object) -> str:
    """With those of the fields that are not None."""
    for name, value in fields.items():
        if value is not None:
            descriptor += f" {name}={value}"
    return descriptor


def without(descriptor: str, *names: str) -> str:
    return " ".join(field for field in descriptor.split() if field.split("=")[0] not in names)


class Descriptor(NamedTuple):
    """The fields that fakes and derivatives need."""

    format: Format
    block: Extents
    shape: Extents | None
    """Set for a packed weight, as are the next three."""
    has_zero_point: bool
    global_scales: int
    scale_dtype: torch.dtype | None
    x_format: Format | None
    activations: Format | None
    x_block: Extents | None
    out_dtype: torch.dtype | None
    batch: int
    """The matrices in a packed stack."""


def fields_of(text: str) -> dict[str, str]:
    return dict([field.split("=") for field in text.split()])


def parse(text: str) -> Descriptor:
    fields = fields_of(text)

    def extents(name: str) -> Extents:
        rows, columns = fields[name].split("x")
        return int(rows), int(columns)

    def dtype(name: str) -> torch.dtype | None:
        return getattr(torch, fields[name].removeprefix("torch.")) if name in fields else None

    return Descriptor(
        format=BY_NAME[fields["format"]],
        block=extents("block"),
        shape=extents("shape") if "shape" in fields else None,
        has_zero_point=fields.get("has_zero_point") == "1",
        global_scales=int(fields.get("global_scales", 0)),
        scale_dtype=dtype("scale_dtype"),
        x_format=BY_NAME.get(fields.get("x_format", "")),
        activations=BY_NAME.get(fields.get("activations", "")),
        x_block=extents("x_block") if "x_block" in fields else None,
        out_dtype=dtype("out_dtype"),
        batch=int(fields.get("batch", 1)),
    )


def unpacked_like(
    buffer: Tensor, descriptor: str, stack: Sequence[int] = ()
) -> list[Tensor | None]:
    """The data, scale, zero point and global scale that `unpack_into` fills, still empty.

    Args:
        stack: The axis before the matrix's own, if there is one.
    """
    format, block, matrix, has_zero_point, global_scales, scale_dtype, *_ = parse(descriptor)
    assert matrix is not None
    shape = (*stack, *matrix)
    blocks, empty = scale_shape(shape, block), buffer.new_empty
    rows = (*stack, global_scales, 1)
    return [
        empty(data_shape(format, shape), dtype=format.data_dtype),
        None if format.has_inline_scales else empty(blocks, dtype=scale_dtype),
        empty(blocks, dtype=format.zero_point_dtype) if has_zero_point else None,
        empty(rows, dtype=torch.float32) if global_scales else None,
    ]
