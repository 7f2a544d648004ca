"""No checkpoint is written or read with a scale that is not finite."""

import functools

import torch
from torch import Tensor

from tightbit._core.file_errors import FileError, quote
from tightbit._core.tensor import QuantizedTensor
from tightbit._native.formats import BY_NAME

E4M3_NAN, E8M0_NAN = 0x7F, 0xFF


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
    halves = w.data.contiguous().view(torch.float16).flatten(end_dim=-2)
    blocks = halves.unflatten(1, (-1, BY_NAME[w.format].type_size // 2))
    for field in _scale_fields(w.format):
        if len(wrong := (~blocks[..., field].isfinite()).nonzero()):
            row, block = wrong[0].tolist()
            raise FileError(
                f"{quote(name)} must have finite scales, got "
                f"{blocks[row, block, field].item()} in block {block} of row {row}"
            )


@functools.cache
def _scale_fields(format: str) -> list[int]:
    """Which 16-bit fields of a GGUF block are scales: a NaN in those alone spoils its values."""
    probes = torch.full([BY_NAME[format].type_size // 2], torch.nan, device="cpu").half().diag()
    values = QuantizedTensor.from_gguf(probes.view(torch.uint8), format).dequantize()
    return values.isnan().any(1).nonzero().flatten().tolist()
