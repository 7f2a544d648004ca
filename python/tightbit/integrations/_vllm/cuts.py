"""A rank's share of quantized weights, and their fusion. No value changes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tightbit._core.rows import concatenate_rows, select_rows, with_block
from tightbit._core.stacks import in_one_scheme, matrices_of, stack
from tightbit._core.tensor import QuantizedTensor
from tightbit._native.formats import BY_NAME, WHOLE, Block, block_of, data_shape, extents_of
from tightbit.checkpoints._layer import Layer, in_own_blocks


def cut_rows(w: QuantizedTensor, rows: Tensor) -> QuantizedTensor:
    if rows.equal(torch.arange(w.shape[0], device=rows.device)):
        return w
    return _compact(select_rows(w, rows.to(w.device)), w.block)


def cut_columns(w: QuantizedTensor, columns: range) -> QuantizedTensor:
    """These columns of the codes, without any column order. A block that is cut is divided."""
    info, (height, width) = BY_NAME[w.format], extents_of(w.block)
    multiple = width if info.has_fixed_block else info.block_size
    if columns.start % multiple or (columns.stop % multiple and columns.stop < w.shape[1]):
        raise ValueError(
            f"{w.format} can only be cut every {multiple} columns, but this rank's share is "
            f"{columns.start} to {columns.stop}: use fewer tensor-parallel ranks"
        )
    parts = {}
    if width != WHOLE and w.scale is not None:
        width = math.gcd(width, columns.start)
        w = with_block(w, block_of(height, width))
        blocks = slice(columns.start // width, -(-columns.stop // width))
        tables = {"scale": w.scale, "zero_point": w.zero_point}
        parts = {name: t[:, blocks].contiguous() for name, t in tables.items() if t is not None}
    start, stop = (data_shape(info, [end])[0] for end in (columns.start, columns.stop))
    return w._with(parts | {"data": w.data[:, start:stop].contiguous(), "column_order": None})


def joined(upper: QuantizedTensor, lower: QuantizedTensor) -> QuantizedTensor | None:
    """One below the other, each with its own scales. None if their schemes differ."""
    try:
        both = concatenate_rows(in_one_scheme([upper, lower]))
    except ValueError:
        return None
    return _compact(both, upper.block)


def share_of_channels(down: QuantizedTensor, rank: int, ranks: int) -> range:
    """Of the experts' intermediate size. The ranks' results are added, so the shares may differ.

    They are whole blocks wherever there are enough of those.
    """
    size, info, width = down.shape[-1], BY_NAME[down.format], extents_of(down.block)[1]
    if width == WHOLE or (size < width * ranks and not info.has_fixed_block):
        width = math.lcm(info.block_size, math.gcd(size // ranks, 128))
    blocks = -(-size // width)
    if blocks < ranks:
        raise ValueError(
            f"{ranks} ranks cannot share {size} channels in {down.format}: use "
            "--enable-expert-parallel"
        )
    start, stop = (min(blocks * each // ranks * width, size) for each in (rank, rank + 1))
    return range(start, stop)


def cut_stack_rows(w: QuantizedTensor, rows: Sequence[Tensor]) -> QuantizedTensor:
    """`rows` are each expert's."""
    cut = [cut_rows(*each) for each in zip(matrices_of(w), rows, strict=True)]
    if not all(each._is_like(cut[0]) for each in cut):
        cut = [with_block(each, block_of(1, extents_of(w.block)[1])) for each in cut]
    if len({each.global_scale.numel() for each in cut if each.global_scale is not None}) > 1:
        cut = [concatenate_rows([each]) for each in cut]
    return stack(cut, len(cut))


def cut_stack_columns(w: QuantizedTensor, columns: range) -> QuantizedTensor:
    return stack((cut_columns(each, columns) for each in matrices_of(w)), w.shape[0])


def _compact(w: QuantizedTensor, block: Block) -> QuantizedTensor:
    """From scales for each row back to these blocks and one global scale, where they are equal."""
    if w.global_scale is not None and len(w.global_scale.unique()) == 1:
        w = w._with({"global_scale": w.global_scale.reshape(-1, 1)[:1].clone()})
    return w if w.block == block else in_own_blocks(Layer(w, block=block)).weight
