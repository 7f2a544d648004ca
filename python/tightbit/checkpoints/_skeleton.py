"""A transformers model with no weights yet, and the place in it of each stored tensor."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from tightbit.checkpoints._errors import NO_EXPERTS, CheckpointError, blaming, quote
from tightbit.checkpoints._layer import Checkpoint, Entry

Model = Any
"""A model of transformers, which is an optional dependency."""

_STALE = (r"rotary_emb\.inv_freq$", r"\.(attn|attention)\.(masked_)?bias$")
"""Buffers that earlier releases of transformers stored."""
_MOST_VALUES_A_BYTE = 8
"""A quantized weight's shape is known once it is read. Until then, this bounds its size."""


def build_skeleton(name: str, checkpoint: Checkpoint, dtype: torch.dtype) -> Model:
    """On the meta device, and only from a class that transformers itself has."""
    import transformers

    kind = checkpoint.config.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise CheckpointError(
            f"{quote(name)} has the model_type {quote(kind)}, which transformers lacks. A "
            "checkpoint's own code is never run"
        )
    _check_depth(name, checkpoint.config, len(checkpoint.entries))
    with blaming(f"the configuration of {quote(name)} is unusable"):
        # A configuration could name a kernel to fetch and run.
        values = {k: v for k, v in checkpoint.config.items() if "_implementation" not in k}
        config = transformers.CONFIG_MAPPING[kind].from_dict(values)
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise CheckpointError(f"{quote(name)} is a {kind} model, not a causal language model")
        config.name_or_path = name
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(
                config, dtype=dtype, trust_remote_code=False, attn_implementation=None
            )


def _check_depth(name: str, config: dict[str, Any], tensors: int) -> None:
    """Even an empty layer takes memory, so an absurd number of them is refused first."""
    for key, value in config.items():
        if isinstance(value, dict):
            _check_depth(name, value, tensors)
        elif key in ("num_hidden_layers", "num_layers", "n_layer", "n_layers") and (
            isinstance(value, int) and value > tensors
        ):
            raise CheckpointError(f"{quote(name)} claims {value} layers, but has {tensors} tensors")


def find_places(model: Model, checkpoint: Checkpoint) -> dict[str, Entry]:
    """The entries by their keys in the model. Each key has one, or is tied to a key that has."""
    slots = model.state_dict(keep_vars=True)
    ignored = [*_STALE, *(model._keys_to_ignore_on_load_unexpected or ())]
    places: dict[str, Entry] = {}
    for name, entry in checkpoint.entries.items():
        key = next((key for key in _spellings(model, name) if key in slots), None)
        if key is not None and key not in places:
            places[key] = entry
            if entry.shape is not None:
                check_shape(entry, entry.shape, slots[key])
            elif slots[key].numel() > _MOST_VALUES_A_BYTE * entry.nbytes:
                raise CheckpointError(
                    f"{quote(entry.name)} is too small for the shape {list(slots[key].shape)} "
                    "that the model's configuration gives it"
                )
        elif ".experts." in name:
            raise CheckpointError(f"{quote(entry.name)} is in {NO_EXPERTS}")
        elif not (any(re.search(p, name) for p in ignored) or _is_zero_bias(entry)):
            raise CheckpointError(
                f"{quote(entry.name)} is unused: this {type(model).__name__} has no such tensor"
            )
    filled = {id(slots[key]) for key in places}
    for key, slot in slots.items():
        if id(slot) not in filled:
            raise CheckpointError(f"{quote(key)} is missing from {quote(model.name_or_path)}")
    return places


def check_shape(entry: Entry, shape: Sequence[int], slot: torch.Tensor) -> None:
    if tuple(shape) != slot.shape:
        raise CheckpointError(
            f"{quote(entry.name)} must hold values of shape {list(slot.shape)} to fit the model's "
            f"configuration, got {list(shape)}"
        )


def _spellings(model: Model, name: str) -> Iterable[str]:
    """As it is, as a bare base model has it, and as the text half of a multimodal one does."""
    return name, f"{model.base_model_prefix}.{name}", name.replace("language_model.", "", 1)


def _is_zero_bias(entry: Entry) -> bool:
    """GPTQ's tools store one for layers that have none."""
    if not entry.name.endswith(".bias"):
        return False
    values = entry.read()
    return isinstance(values, torch.Tensor) and not values.float().any()


def compute_buffers(module: Any, owner: Model) -> None:
    """Those that no checkpoint holds, such as rotary frequencies. Parameters must be empty yet."""
    owner = module if hasattr(module, "_init_weights") else owner
    names = [n for n in module._non_persistent_buffers_set if module._buffers.get(n) is not None]
    for name in names:
        module._buffers[name] = torch.zeros_like(module._buffers[name], device="cpu")
    if names:
        owner._init_weights(module)
    for child in module.children():
        compute_buffers(child, owner)
