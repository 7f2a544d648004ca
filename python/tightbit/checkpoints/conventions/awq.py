"""AWQ: `[K, N / 8]` words of codes and `[K / group, N / 8]` of zero points, both shuffled."""

from functools import partial

import torch

from tightbit._core.file_errors import FileError
from tightbit._core.settings import Settings
from tightbit._native.formats import Block
from tightbit.checkpoints._layer import Layer
from tightbit.checkpoints.conventions.gptq import group_block, group_tables, unless_symmetric
from tightbit.checkpoints.conventions.parts import Parts, Reader, int4_weight, nibbles, paired
from tightbit.checkpoints.conventions.shared_settings import (
    ACTIVATION_DETAILS,
    HARMLESS,
    with_rules,
)

_NIBBLE_OF_ROW = (0, 4, 1, 5, 2, 6, 3, 7)
"""Where in a word each of its eight output channels is."""


def reader(settings: Settings) -> Reader:
    return with_rules(settings, _reader)


def _reader(settings: Settings) -> Reader:
    settings.choice("bits", [4])
    block = group_block(settings, "awq")
    for key in ("version", "format", "checkpoint_format"):
        settings.choice(key, ["gemm"], "gemm")
    if settings.get("backend", str, "").lower() == "llm-awq":
        raise settings.refusal("backend", "one that keeps the layout gemm")
    # transformers writes `sym: true` beside zero points. A rule's `sym: false` brings them back.
    is_symmetric = settings.get("sym", bool, True) & (not settings.get("zero_point", bool, True))
    # AWQ never reorders columns, whatever `desc_act` says.
    settings.finish("desc_act", *HARMLESS, *ACTIVATION_DETAILS)
    return partial(read_layer, block=block, is_symmetric=is_symmetric)


def read_layer(parts: Parts, *, block: Block, is_symmetric: bool = False) -> Layer:
    codes = _unshuffled(parts.matrix("qweight", [torch.int32])).T
    if codes.shape[1] % 2 != 0:
        raise FileError(f"{parts.name('qweight')} must have an even number of rows")
    scales, words = group_tables(parts, codes.shape, block)
    zeros = _unshuffled(words)
    if is_symmetric:
        parts.require("qzeros", zeros == 8, zeros, "8 where zero_point is false")
    return Layer(int4_weight(parts, paired(codes), scales.T, unless_symmetric(zeros.T), block))


def _unshuffled(words: torch.Tensor) -> torch.Tensor:
    return nibbles(words).view(len(words), -1, 8)[..., _NIBBLE_OF_ROW].flatten(1)
