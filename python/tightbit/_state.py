"""A quantized weight as `state_dict` entries: its standard layout, and a descriptor."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from tightbit._packed import Weight
from tightbit._tensor import QuantizedTensor

DESCRIPTOR = "weight_descriptor"
"""UTF-8 JSON in a uint8 tensor, because safetensors holds nothing but tensors."""

_VERSION = 1


def entries_of(w: QuantizedTensor) -> dict[str, torch.Tensor]:
    text = json.dumps(_describe(w)).encode()
    descriptor = torch.tensor(list(text), dtype=torch.uint8, device=w.device)
    return {_key(field): tensor for field, tensor in w._tensors().items()} | {
        DESCRIPTOR: descriptor
    }


def keys_of(w: Weight) -> list[str]:
    """The keys of `entries_of`. A packed weight is not unpacked for them."""
    if isinstance(w, QuantizedTensor):
        return [*map(_key, w._tensors()), DESCRIPTOR]
    tables = {
        "scale": w._layout.scale_shape,
        "zero_point": w._layout.zero_point_shape,
        "global_scale": w._layout.global_scale_shape,
        "column_order": w._layout.column_order_offset,
    }
    fields = ["data", *(field for field, held in tables.items() if held is not None)]
    return [*map(_key, fields), DESCRIPTOR]


def weight_from(entries: Mapping[str, torch.Tensor], like: Weight) -> QuantizedTensor:
    """The stored weight, which must have the format, shape and block of `like`."""
    stored = _read(entries[DESCRIPTOR])
    if stored != _describe(like):
        raise ValueError(f"{DESCRIPTOR} must be {_describe(like)}, got {stored}")
    return QuantizedTensor(
        like.format,
        like.shape,
        entries[_key("data")],
        entries.get(_key("scale")),
        zero_point=entries.get(_key("zero_point")),
        global_scale=entries.get(_key("global_scale")),
        block=like.block,
        column_order=entries.get(_key("column_order")),
    )


def _key(field: str) -> str:
    return "weight" if field == "data" else f"weight_{field}"


def _describe(w: Weight) -> dict[str, Any]:
    block = w.block if isinstance(w.block, str) else list(w.block)
    return {"version": _VERSION, "format": w.format, "shape": list(w.shape), "block": block}


def _read(descriptor: torch.Tensor) -> object:
    try:
        return json.loads(bytes(descriptor.tolist()))
    except (AttributeError, TypeError, ValueError):
        raise ValueError(f"{DESCRIPTOR} must be JSON in uint8, got {descriptor!r}") from None
