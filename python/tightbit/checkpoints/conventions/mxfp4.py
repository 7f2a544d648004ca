"""gpt-oss's MXFP4. Only experts are quantized, and their codes have an axis for the blocks."""

import torch

from tightbit._core.file_errors import FileError
from tightbit._core.settings import Settings
from tightbit._core.tensor import QuantizedTensor
from tightbit.checkpoints._layer import Layer
from tightbit.checkpoints._scales import E8M0_NAN
from tightbit.checkpoints.conventions.parts import SKIP_LISTS, Parts, Reader

_BLOCK_BYTES = 16


def reader(settings: Settings) -> Reader:
    settings.finish("quant_method", "dequantize", *SKIP_LISTS)
    return _read


def _read(parts: Parts) -> Layer:
    shape = parts.header("blocks").shape
    if len(shape) != 3 or shape[2] != _BLOCK_BYTES or 0 in shape:
        raise FileError(
            f"{parts.name('blocks')} must have rows of blocks of {_BLOCK_BYTES} bytes, got shape "
            f"{list(shape)} for each expert"
        )
    data = parts.take("blocks", shape, [torch.uint8]).flatten(1)
    scales = parts.take("scales", shape[:2], (torch.uint8, torch.float8_e8m0fnu)).view(torch.uint8)
    parts.require("scales", scales != E8M0_NAN, scales, "finite, so a byte below 255")
    return Layer(QuantizedTensor("mxfp4", (len(data), 2 * data.shape[1]), data, scales))
