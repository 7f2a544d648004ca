"""What a container has no field for, kept in the metadata of the safetensors file.

Other readers pass over it, and get the same weights to the last bit of a global scale. With it, a
model comes back as it was saved. There is a note for each weight that needs one:

    block          The weight's own, where it is stored in smaller ones with repeated scales.
    global_scale   NVFP4's, where inverting the stored reciprocal does not give it back.
    options        Those of `nn.Linear` that are not at their defaults.
    rounding       The activations that an earlier checkpoint declared.
    tensors        In tightbit's own container, the optional tensors that the weight has.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch

from tightbit._core.file_errors import blaming, quote
from tightbit._native.formats import check_block
from tightbit.checkpoints._layer import InputActivations, Layer
from tightbit.nn._linear import LAYER_OPTIONS

_KEY = "tightbit"


def metadata_of(notes: Mapping[str, Any]) -> dict[str, str]:
    return {"format": "pt"} | ({_KEY: json.dumps(notes, sort_keys=True)} if notes else {})


def read_notes(metadata: Mapping[str, str] | None) -> dict[str, Any]:
    return dict(json.loads((metadata or {}).get(_KEY, "{}")))


def note_of(layer: Layer, **more: Any) -> dict[str, Any]:
    note = {"block": layer.block, "options": dict(layer.options)} | more
    return {key: value for key, value in note.items() if value}


def with_note(name: str, layer: Layer, note: Any) -> Layer:
    if note is None:
        return layer
    with blaming(f"the note on {quote(name)} in its file's metadata is unusable"):
        weight, options = layer.weight, dict(note.get("options", {}))
        if unknown := options.keys() - LAYER_OPTIONS.keys():
            raise ValueError(f"it has the unknown option {quote(min(unknown))}")
        if "global_scale" in note and weight.global_scale is not None:
            exact = torch.full_like(weight.global_scale, note["global_scale"])
            if (1 / (1 / exact)).equal(weight.global_scale):
                weight = weight._with({"global_scale": exact})
        activations = layer.activations
        if "rounding" in note:
            format, block, scale = note["rounding"]
            activations = InputActivations(format, block and check_block("load", block), scale)
        block = check_block("load", note["block"]) if "block" in note else None
    return Layer(weight, activations, options, block)
