"""AWQ: `[K, N / 8]` words of codes and `[K / group, N / 8]` of zero points, both shuffled."""

import torch

from tightbit.checkpoints._errors import CheckpointError
from tightbit.checkpoints._layer import Layer
from tightbit.checkpoints._readers.gptq import group_block, group_tables
from tightbit.checkpoints._readers.parts import Parts, Reader, int4_weight, nibbles, paired
from tightbit.checkpoints._settings import Settings

_NIBBLE_OF_ROW = (0, 4, 1, 5, 2, 6, 3, 7)
"""Where in a word each of its eight output channels is."""


def reader(settings: Settings) -> Reader:
    settings.choice("bits", [4])
    settings.choice("version", ["gemm"], "gemm")
    settings.choice("zero_point", [True], True)
    block = group_block(settings)

    def read(parts: Parts) -> Layer:
        codes = _unshuffled(nibbles(parts.matrix("qweight", [torch.int32]))).T
        if codes.shape[1] % 2 != 0:
            raise CheckpointError(f"{parts.name('qweight')} must have an even number of rows")
        scales, zero_points = group_tables(parts, codes.shape, block)
        return Layer(int4_weight(parts, paired(codes), scales.T, _unshuffled(zero_points).T, block))

    return read


def _unshuffled(fields: torch.Tensor) -> torch.Tensor:
    return fields.view(len(fields), -1, 8)[..., _NIBBLE_OF_ROW].flatten(1)
