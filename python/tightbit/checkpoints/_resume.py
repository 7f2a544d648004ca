"""Lets `load_state_dict` take the tensors of a model's saved files, as `Trainer` gives them."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from tightbit.checkpoints._container import Description
from tightbit.checkpoints._held_model import are_same_bytes, layer_of
from tightbit.checkpoints._layer import Layer
from tightbit.checkpoints.conventions import compressed_tensors_writer
from tightbit.checkpoints.conventions.own import tensors_of
from tightbit.nn import Experts
from tightbit.nn._float_experts import BIAS, DOWN, GATE_UP, UP
from tightbit.nn._module import QuantizedModule
from tightbit.nn._state import DESCRIPTOR


def as_state_dict(model: torch.nn.Module, stored: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """A frozen weight is what it was when it was saved. Its layer refuses any other."""
    state = None
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Experts) and (biases := _biases(path, module, stored)):
            state = dict(stored) if state is None else state
            state |= biases
            for name in (GATE_UP, UP, DOWN):
                state.pop(f"{path}.{name}{BIAS}", None)
        codes = stored.get(f"{path}.weight", stored.get(f"{path}.weight_packed"))
        if not isinstance(module, QuantizedModule) or codes is None or module._weight.is_meta:
            continue
        if codes.dim() >= 2 and f"{path}.{DESCRIPTOR}" in stored:
            continue
        for own in _encodings(path, layer_of(module, module._weight)):
            if all(name in stored and are_same_bytes(stored[name], own[name]) for name in own):
                state = dict(stored) if state is None else state
                for name in own:
                    del state[name]
                state |= {f"{path}.{key}": tensor for key, tensor in module._entries().items()}
                break
    return stored if state is None else state


def _biases(path: str, experts: Experts, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Only they can have been trained, and they are stored under the float module's names."""
    keys = (f"{path}.{name}{BIAS}" for name in (GATE_UP, UP, DOWN))
    found = [stored[key] for key in keys if key in stored]
    if len(found) != len(experts._modules):
        return {}
    return {f"{path}.{name}.bias": bias for name, bias in zip(experts._modules, found, strict=True)}


def _encodings(path: str, layer: Layer) -> Iterator[dict[str, Tensor]]:
    weight, described = layer.weight.to("cpu"), Description.of(layer)
    yield tensors_of(f"{path}.weight", weight)
    if described.is_standard:
        yield compressed_tensors_writer.tensors_of(
            path, weight, described.scheme(), layer.activations
        )
