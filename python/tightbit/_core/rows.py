"""Picks, joins and decodes rows of quantized matrices, without changing a value."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import embedding

from tightbit._core.tensor import QuantizedTensor, assemble
from tightbit._native.formats import BY_NAME, WHOLE, Block, block_of, extents_of

_TABLES = ("scale", "zero_point")
_VALUES_A_STEP = 2**17
"""Larger steps leave holes in the heap, which raise the peak of memory by a third."""


def select_rows(w: QuantizedTensor, index: Tensor) -> QuantizedTensor:
    """`[*index.shape, K]`. An index out of range is an error, as it is in torch's `embedding`."""
    parts = w._tensors()
    # torch cannot gather all FP8 types.
    parts["data"] = embedding(index, w.data.view(torch.uint8)).view(BY_NAME[w.format].data_dtype)
    if w.global_scale is not None and w.global_scale.numel() != 1:
        parts["global_scale"] = embedding(index, w.global_scale)
    if w.block == "tensor":
        return assemble(w.format, w.block, parts)
    rows, columns = extents_of(w.block)
    owners = index if rows == 1 else index // rows
    for name in _TABLES:
        if name in parts:
            parts[name] = embedding(owners, parts[name])
    return assemble(w.format, block_of(1, columns), parts)


def concatenate_rows(weights: Sequence[QuantizedTensor]) -> QuantizedTensor:
    """One below another. They must agree in all but their rows."""
    by_row = [with_block(w, block_of(1, extents_of(w.block)[1])) for w in weights]
    first = by_row[0]
    for w in by_row:
        ours, theirs = w.column_order, first.column_order
        is_reordered = ours is not None and theirs is not None and not ours.equal(theirs)
        if not w._is_like(first) or is_reordered:
            raise ValueError(f"{first} and {w} are quantized in different ways")
    parts = first._tensors()
    parts["data"] = torch.cat([w.data.view(torch.uint8) for w in by_row]).view(first.data.dtype)
    for name in parts.keys() & {*_TABLES, "global_scale"}:
        parts[name] = torch.cat([getattr(w, name).expand(w.shape[0], -1) for w in by_row])
    return assemble(first.format, first.block, parts)


def with_block(w: QuantizedTensor, block: Block) -> QuantizedTensor:
    """Each new block takes the scale that its first value has.

    That loses nothing if the new blocks lie within the old, or if it undoes such a change.
    """
    parts = w._tensors()
    if w.global_scale is not None:
        parts["global_scale"] = w.global_scale.reshape(-1, 1)
    if block == w.block != "tensor":
        return assemble(w.format, block, parts)
    for name in parts.keys() & _TABLES:
        table = parts[name].reshape(1, 1) if w.block == "tensor" else parts[name]
        for axis, (old, new) in enumerate(zip(extents_of(w.block), extents_of(block), strict=True)):
            size = w.shape[axis]
            starts = torch.arange(0, size, size if new == WHOLE else new, device=w.device)
            table = table.index_select(axis, starts // (size if old == WHOLE else old))
        parts[name] = table
    return assemble(w.format, block, parts)


def decoded_rows(w: QuantizedTensor) -> Iterator[tuple[slice, Tensor]]:
    """A matrix's values a few rows at a time, with its columns in their stored order."""
    height = extents_of(w.block)[0] or 1
    budget = _VALUES_A_STEP if w.device.type == "cpu" else 128 * _VALUES_A_STEP
    step = height * max(1, budget // (height * w.shape[1]))
    for start in range(0, w.shape[0], step):
        rows = slice(start, start + step)
        parts = w._tensors() | {"data": w.data[rows]}
        for name in _TABLES:
            if name in parts and w.block != "tensor":
                parts[name] = parts[name][start // height : (start + step) // height]
        if w.global_scale is not None and w.global_scale.numel() > 1:
            parts["global_scale"] = w.global_scale[rows]
        yield rows, assemble(w.format, w.block, parts)._stored_values(torch.float32)
