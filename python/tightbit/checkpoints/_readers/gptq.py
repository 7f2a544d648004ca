"""GPTQ: `[K / 8, N]` words of codes, and `[K / group, N / 8]` of zero points, stored less one."""

from collections.abc import Sequence

import torch

from tightbit._formats import Block, extents_of, scale_shape
from tightbit.checkpoints._layer import Layer
from tightbit.checkpoints._readers.parts import Parts, Reader, int4_weight, nibbles
from tightbit.checkpoints._settings import Settings


def reader(settings: Settings) -> Reader:
    settings.choice("bits", [4])
    settings.choice("is_marlin_format", [False], False)
    key = "checkpoint_format" if settings.has("checkpoint_format") else "format"
    offset = 1 if settings.choice(key, ["gptq", "gptq_v2"], "gptq") == "gptq" else 0
    is_ordered = settings.get("desc_act", bool, False)
    block = group_block(settings)

    def read(parts: Parts) -> Layer:
        words = parts.matrix("qweight", [torch.int32]).T
        rows, columns = words.shape[0], 8 * words.shape[1]
        data = words.flatten().view(torch.uint8).view(rows, -1)
        scales, stored = group_tables(parts, (rows, columns), block)
        table = stored[:, :rows].T + offset
        # Symmetric layers store theirs too, and run faster without.
        zero_points = None if (table == 8).all() else table
        groups = "g_idx" if is_ordered or "g_idx" in parts else None
        return Layer(int4_weight(parts, data, scales.T, zero_points, block, groups))

    return read


def group_block(settings: Settings) -> Block:
    return "row" if settings.values.get("group_size") == -1 else (1, settings.count("group_size"))


def group_tables(
    parts: Parts, shape: Sequence[int], block: Block
) -> tuple[torch.Tensor, torch.Tensor]:
    """Scales and the fields of the zero points, with a row for each group. AWQ's are alike."""
    rows, groups = scale_shape(shape, extents_of(block))
    scales = parts.scales("scales", (groups, rows), (1, 1))
    return scales, nibbles(parts.take("qzeros", (groups, (rows + 7) // 8), [torch.int32]))
