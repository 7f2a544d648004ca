"""tightbit's own container, for whatever compressed-tensors cannot express.

A weight's tensors are those of its layer's `state_dict`, under the name that its floats had. Its
codes are flattened to bytes: transformers passes over a method that it does not know, and must then
stop at their shape rather than take them for floats.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tightbit._core.file_errors import FileError, blaming, quote
from tightbit._core.settings import Settings
from tightbit._core.tensor import QuantizedTensor
from tightbit._models.config import Method
from tightbit._native.formats import BY_NAME, data_shape
from tightbit.checkpoints._layer import Entry, Layer
from tightbit.checkpoints._notes import with_note
from tightbit.checkpoints._scales import check_scales
from tightbit.checkpoints._shards import Stored
from tightbit.nn._state import DESCRIPTOR, entries_of, read_descriptor, weight_from

METHOD = Method.TIGHTBIT.value
SETTINGS: dict[str, Any] = {"quant_method": METHOD, "version": 1}

_WEIGHT = "weight"
_DESCRIPTOR = DESCRIPTOR.removeprefix(_WEIGHT)
_SUFFIXES = ("", "_scale", "_zero_point", "_global_scale", "_column_order", _DESCRIPTOR)


def tensors_of(name: str, w: QuantizedTensor) -> dict[str, Tensor]:
    entries = entries_of(w) | {_WEIGHT: w.data.contiguous().view(torch.uint8).flatten()}
    return {name + key.removeprefix(_WEIGHT): t.contiguous() for key, t in entries.items()}


def optional_tensors(w: QuantizedTensor) -> list[str]:
    """For its note, since a weight that had lost one of them would still read."""
    return [f"{_WEIGHT}_{name}" for name in w._tensors() if name not in ("data", "scale")]


def take_entries(settings: Settings, tensors: dict[str, Stored]) -> dict[str, Entry]:
    """Takes the quantized weights' tensors out of `tensors`."""
    settings.choice("version", [SETTINGS["version"]], SETTINGS["version"])
    entries = {}
    for name in [n.removesuffix(_DESCRIPTOR) for n in tensors if n.endswith(_DESCRIPTOR)]:
        if name not in tensors:
            raise FileError(f"{quote(name)} is missing")
        parts = {
            _WEIGHT + end: tensors.pop(name + end) for end in _SUFFIXES if name + end in tensors
        }
        nbytes = sum(part.nbytes for part in parts.values())
        entries[name] = Entry(name, parts[_WEIGHT].file, nbytes, None, partial(_read, parts))
    return entries


def _read(parts: dict[str, Stored]) -> Layer:
    codes = parts[_WEIGHT]
    entries = {key: part.read() for key, part in parts.items()}
    with blaming(f"{quote(codes.name)} does not fit its descriptor"):
        described = read_descriptor(entries[DESCRIPTOR])
        format = BY_NAME[described["format"]]
        entries[_WEIGHT] = entries[_WEIGHT].view(data_shape(format, described["shape"]))
        weight, _ = weight_from(entries)
    if missing := {*codes.notes.get(codes.name, {}).get("tensors", ())} - parts.keys():
        name = codes.name + min(missing).removeprefix(_WEIGHT)
        raise FileError(f"{quote(name)} is missing")
    check_scales(codes.name, weight)
    return with_note(codes.name, Layer(weight), codes.notes.get(codes.name))
