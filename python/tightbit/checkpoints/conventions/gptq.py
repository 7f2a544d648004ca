"""GPTQ: `[K / 8, N]` words of codes, and `[K / group, N / 8]` of zero points.

Except in v2, a word of zero points is stored less 0x11111111, so a zero point of 0 borrows.
"""

from collections.abc import Sequence

import torch

from tightbit._core.file_errors import FileError
from tightbit._core.settings import Settings
from tightbit._native.formats import Block, extents_of, scale_shape
from tightbit.checkpoints._layer import Layer
from tightbit.checkpoints.conventions.parts import Parts, Reader, int4_weight, nibbles
from tightbit.checkpoints.conventions.shared_settings import (
    ACTIVATION_DETAILS,
    HARMLESS,
    with_rules,
)

_ONE_IN_EACH_FIELD = 0x11111111
_INTEGERS = ("int", "int_sym", "int_asym", "int_sym_gptq", "rtn_int_sym", "opt_rtn_int_sym")
"""AutoRound's names for plain integer codes."""


def reader(settings: Settings) -> Reader:
    return with_rules(settings, _reader)


def _reader(settings: Settings) -> Reader:
    block = group_block(settings, "gptq")
    key = "checkpoint_format" if settings.has("checkpoint_format") else "format"
    layout = settings.choice(key, ["gptq", "gptq_v2"], "gptq")
    settings.choice("format", [layout], layout)
    is_ordered = settings.get("desc_act", bool, False)
    borrows = "gptqmodel:" in str(settings.values.get("meta")) or settings.has("autoround_version")
    # The stored zero points apply, whatever `sym` says.
    settings.finish("sym", *HARMLESS, *ACTIVATION_DETAILS)

    def read(parts: Parts) -> Layer:
        if "Embedding" in parts.classes:
            raise FileError(
                f"{parts.name('qweight')} is an embedding table, and GPTQ's are not supported"
            )
        words = parts.matrix("qweight", [torch.int32]).T
        rows, columns = words.shape[0], 8 * words.shape[1]
        data = words.flatten().view(torch.uint8).view(rows, -1)
        scales, zeros = group_tables(parts, (rows, columns), block)
        if layout == "gptq":
            if not borrows:
                _refuse_overwritten(parts, zeros)
            zeros = (zeros.long() + _ONE_IN_EACH_FIELD).int()
        zero_points = unless_symmetric(nibbles(zeros)[:, :rows].T)
        groups = "g_idx" if is_ordered or "g_idx" in parts else None
        return Layer(int4_weight(parts, data, scales.T, zero_points, block, groups))

    return read


def _refuse_overwritten(parts: Parts, zeros: torch.Tensor) -> None:
    """AutoGPTQ does not borrow: it ORs in a -1, which fills the rest of the word with ones.

    A field of ones below any other shows that a layer is not its work.
    """
    is_full = nibbles(zeros).unflatten(1, (-1, 8)) == 15
    lower, upper = is_full[..., :-1], is_full[..., 1:]
    if lower.any() and upper[lower].all():
        at = lower.any(-1).nonzero()[0].tolist()
        raise FileError(
            f"{parts.name('qzeros')} has lost zero points at {at}, where AutoGPTQ wrote a 0 over "
            "its neighbours: quantize the model again"
        )


def group_block(settings: Settings, method: str) -> Block:
    """Checks that weights are 4-bit integers, and inputs floats. AWQ's settings are alike."""
    settings.choice("method", [method], method)
    settings.choice("bits", [4])
    settings.choice("pack_dtype", ["int32"], "int32")
    settings.choice("data_type", _INTEGERS, "int")
    settings.choice("act_bits", [16, 32], 16)
    is_whole_row = settings.get("group_size", int) == -1
    return "row" if is_whole_row else (1, settings.count("group_size"))


def group_tables(
    parts: Parts, shape: Sequence[int], block: Block
) -> tuple[torch.Tensor, torch.Tensor]:
    """Scales and the words of the zero points, with a row for each group. AWQ's are alike."""
    rows, groups = scale_shape(shape, extents_of(block))
    scales = parts.scales("scales", (groups, rows), (1, 1))
    return scales, parts.take("qzeros", (groups, (rows + 7) // 8), [torch.int32])


def unless_symmetric(zero_points: torch.Tensor) -> torch.Tensor | None:
    """Symmetric layers store theirs too, and run faster without."""
    return None if (zero_points == 8).all() else zero_points
