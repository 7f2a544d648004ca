"""GPTQ: `[K / n, N]` words of n codes each, and `[K / group, N / n]` of zero points.

Except in v2, a word of zero points is stored less a one in each field, so a 0 borrows.
"""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import torch

from tightbit._core.file_errors import FileError
from tightbit._core.settings import Settings
from tightbit._native.formats import Block, extents_of, scale_shape
from tightbit.checkpoints._layer import Layer
from tightbit.checkpoints.conventions.parts import Parts, Reader, int4_weight, int8_weight, nibbles
from tightbit.checkpoints.conventions.shared_settings import (
    ACTIVATION_DETAILS,
    HARMLESS,
    with_rules,
)

BITS = (4, 8)
Zeros = Literal["plain", "borrowing", "overwriting"]
"""How a writer stores zero points: as they are, or less one, and then what it makes of a 0."""

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}
INTEGERS = ("int", "int_sym", "int_asym", "int_sym_gptq", "rtn_int_sym", "opt_rtn_int_sym")
"""AutoRound's names for plain integer codes."""


def reader(settings: Settings) -> Reader:
    return with_rules(settings, _reader)


def _reader(settings: Settings) -> Reader:
    bits, block = settings.choice("bits", BITS), group_block(settings, "gptq")
    key = "checkpoint_format" if settings.has("checkpoint_format") else "format"
    layout = settings.choice(key, ["gptq", "gptq_v2"], "gptq")
    settings.choice("format", [layout], layout)
    is_ordered = settings.get("desc_act", bool, False)
    borrows = "gptqmodel:" in str(settings.values.get("meta")) or settings.has("autoround_version")
    # The stored zero points apply, whatever `sym` says.
    settings.finish("sym", *HARMLESS, *ACTIVATION_DETAILS)
    zeros: Zeros = "plain" if layout == "gptq_v2" else "borrowing" if borrows else "overwriting"
    return partial(read_layer, bits=bits, block=block, zeros=zeros, is_ordered=is_ordered)


def read_layer(
    parts: Parts, *, bits: int, block: Block, zeros: Zeros, is_ordered: bool = False
) -> Layer:
    if "Embedding" in parts.classes:
        raise FileError(
            f"{parts.name('qweight')} is an embedding table, and GPTQ's are not supported"
        )
    words = parts.matrix("qweight", [torch.int32]).T
    rows, columns = words.shape[0], 32 // bits * words.shape[1]
    data = words.flatten().view(torch.uint8).view(rows, -1)
    scales, stored = group_tables(parts, (rows, columns), block, bits)
    if zeros == "overwriting":
        _refuse_overwritten(parts, stored, bits)
    if zeros != "plain":
        stored = (stored.long() + _ONE_IN_EACH_FIELD[bits]).int()
    zero_points = unless_symmetric(_fields(stored, bits)[:, :rows].T, bits)
    groups = "g_idx" if is_ordered or "g_idx" in parts else None
    weight = int4_weight if bits == 4 else int8_weight
    return Layer(weight(parts, data, scales.T, zero_points, block, groups))


def _fields(words: torch.Tensor, bits: int) -> torch.Tensor:
    return nibbles(words) if bits == 4 else words.contiguous().view(torch.uint8)


def _refuse_overwritten(parts: Parts, zeros: torch.Tensor, bits: int) -> None:
    """AutoGPTQ does not borrow: it ORs in a -1, which fills the rest of the word with ones.

    A field of ones below any other shows that a layer is not its work.
    """
    is_full = _fields(zeros, bits).unflatten(1, (-1, 32 // bits)) == 2**bits - 1
    lower, upper = is_full[..., :-1], is_full[..., 1:]
    if lower.any() and upper[lower].all():
        at = lower.any(-1).nonzero()[0].tolist()
        raise FileError(
            f"{parts.name('qzeros')} has lost zero points at {at}, where AutoGPTQ wrote a 0 over "
            "its neighbours: quantize the model again"
        )


def group_block(settings: Settings, method: str) -> Block:
    """Checks that weights are integers, and inputs floats. AWQ's settings are alike."""
    settings.choice("method", [method], method)
    settings.choice("pack_dtype", ["int32"], "int32")
    settings.choice("data_type", INTEGERS, "int")
    settings.choice("act_bits", [16, 32], 16)
    is_whole_row = settings.get("group_size", int) == -1
    return "row" if is_whole_row else (1, settings.count("group_size"))


def group_tables(
    parts: Parts, shape: Sequence[int], block: Block, bits: int = 4
) -> tuple[torch.Tensor, torch.Tensor]:
    """Scales and the words of the zero points, with a row for each group. AWQ's are alike."""
    rows, groups = scale_shape(shape, extents_of(block))
    scales = parts.scales("scales", (groups, rows), (1, 1))
    return scales, parts.take("qzeros", (groups, (rows * bits + 31) // 32), [torch.int32])


def unless_symmetric(zero_points: torch.Tensor, bits: int = 4) -> torch.Tensor | None:
    """Symmetric layers store theirs too, and run faster without."""
    return None if (zero_points == 2 ** (bits - 1)).all() else zero_points
