"""No checkpoint is written or read with a scale that is not finite."""

import torch
from torch import Tensor

from tightbit._core.file_errors import FileError, quote
from tightbit._core.tensor import QuantizedTensor
from tightbit._native.formats import BY_NAME

E4M3_NAN, E8M0_NAN = 0x7F, 0xFF
_FLOAT16_FIELDS = {
    "q4_1": (0, 2),
    "q5_1": (0, 2),
    "q2_k": (80, 82),
    "q3_k": (108,),
    "q4_k": (0, 2),
    "q5_k": (0, 2),
    "q6_k": (208,),
}
"""Where a GGUF block's scales start, unless it has only one, at its head."""


def check_scales(name: str, w: QuantizedTensor) -> None:
    if w.scale is None:
        _check_blocks(name, w)
    for table in (w.scale, w.global_scale):
        if table is not None and table.numel() > 0 and not _are_finite(w.format, table):
            raise FileError(f"{quote(name)} has scales that are not finite")


def _are_finite(format: str, scales: Tensor) -> bool:
    if scales.itemsize > 1:
        return bool(scales.isfinite().all())
    nan = E4M3_NAN if format == "nvfp4" else E8M0_NAN
    return int((scales.view(torch.uint8) & nan).max()) != nan


def _check_blocks(name: str, w: QuantizedTensor) -> None:
    halves = w.data.contiguous().view(torch.float16)
    blocks = halves.unflatten(1, (-1, BY_NAME[w.format].type_size // 2))
    for offset in _FLOAT16_FIELDS.get(w.format, (0,)):
        if len(wrong := (~blocks[..., offset // 2].isfinite()).nonzero()):
            row, block = wrong[0].tolist()
            raise FileError(
                f"{quote(name)} must have finite scales, got "
                f"{blocks[row, block, offset // 2].item()} in block {block} of row {row}"
            )
