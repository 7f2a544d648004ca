"""A quantized weight as `state_dict` entries: its standard layout, and a descriptor."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tightbit._core.file_errors import blaming
from tightbit._core.packed import PackedWeight, Weight
from tightbit._core.settings import Settings
from tightbit._core.tensor import TENSOR_FIELDS, QuantizedTensor
from tightbit.nn._storage import Storage

DESCRIPTOR = "weight_descriptor"
"""UTF-8 JSON in a uint8 tensor, because safetensors holds nothing but tensors."""
STATIC_SCALE = "activation_scale"

_VERSION = 1


def entries_of(w: QuantizedTensor, scale: Tensor | None = None) -> dict[str, Tensor]:
    text = json.dumps(_describe(w)).encode()
    entries = {_key(field): tensor for field, tensor in w._tensors().items()}
    entries[DESCRIPTOR] = torch.tensor(list(text), dtype=torch.uint8, device=w.device)
    return entries if scale is None else entries | {STATIC_SCALE: scale}


def keys_of(storage: Storage) -> list[str]:
    """The keys of `entries_of`. A packed weight is not unpacked for them."""
    w = storage.weight
    fields = (w._on_meta() if isinstance(w, PackedWeight) else w)._tensors()
    return [*map(_key, fields), DESCRIPTOR, *([] if storage.scale is None else [STATIC_SCALE])]


def weight_from(
    entries: Mapping[str, Tensor], like: Weight | None = None
) -> tuple[QuantizedTensor, Tensor | None]:
    """The stored weight and static scale. It must have the format, shape and block of `like`."""
    stored = read_descriptor(entries[DESCRIPTOR])
    if like is not None and stored != _describe(like):
        raise ValueError(f"{DESCRIPTOR} must be {_describe(like)}, got {stored}")
    fields: dict[str, Any] = {name: entries.get(_key(name)) for name in TENSOR_FIELDS}
    weight = QuantizedTensor(stored["format"], stored["shape"], block=stored["block"], **fields)
    scale = entries.get(STATIC_SCALE)
    if scale is not None and (scale.dtype != torch.float32 or scale.numel() != 1):
        raise ValueError(
            f"{STATIC_SCALE} must be one float32, got {scale.dtype} of shape {list(scale.shape)}"
        )
    return weight, None if scale is None else scale.detach().to(weight.device)


def read_descriptor(descriptor: Tensor) -> dict[str, Any]:
    with blaming(f"{DESCRIPTOR} must be JSON in uint8"):
        stored = Settings.parse(bytes(descriptor.tolist()), DESCRIPTOR)
    stored.choice("version", [_VERSION])
    for key in ("format", "shape", "block"):
        if not stored.has(key):
            raise stored.refusal(key, "set")
    stored.finish("format", "shape", "block")
    return dict(stored.values)


def _key(field: str) -> str:
    return "weight" if field == "data" else f"weight_{field}"


def _describe(w: Weight) -> dict[str, Any]:
    block = w.block if isinstance(w.block, str) else list(w.block)
    return {"version": _VERSION, "format": w.format, "shape": list(w.shape), "block": block}
