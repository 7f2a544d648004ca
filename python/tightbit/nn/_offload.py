"""Weights that accelerate keeps on the CPU or on disk between calls.

Its hook fetches each parameter by its key in `state_dict`, where a quantized weight has several.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tightbit.nn import _state
from tightbit.nn._storage import Storage
from tightbit.nn._weight import QuantizedWeight, parameter_of


class _JoinedWeights(Mapping[str, Tensor]):
    """Offloaded tensors, in which "weight" is put together from its entries."""

    def __init__(self, tensors: Mapping[str, Tensor], like: QuantizedWeight, device: Any) -> None:
        self._tensors, self._device, self._dtype = tensors, device, like.dtype
        self._like = like._storage.to(torch.device("meta"))

    def __getitem__(self, name: str) -> Tensor:
        if name != "weight":
            return self._tensors[name]
        return self.weight(self._device)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def weight(self, device: Any) -> QuantizedWeight:
        if isinstance(whole := self._tensors["weight"], QuantizedWeight):
            return parameter_of(whole.to(device)._storage, self._dtype)  # type: ignore[attr-defined]
        entries = {key: self._tensors[key].to(device) for key in _state.keys_of(self._like)}
        weight, scale = _state.weight_from(entries, self._like.weight)
        return parameter_of(Storage.of(weight, self._like.request, scale), self._dtype)


def offloading_hook(hook: Any) -> Any:
    """That hook or the one within it that offloads, if there is one."""
    for inner in getattr(hook, "hooks", ()):
        if (found := offloading_hook(inner)) is not None:
            return found
    return hook if getattr(hook, "offload", None) is True else None


def adapt_hook(hook: Any, weight: QuantizedWeight) -> None:
    hook = offloading_hook(hook)
    if hook is not None and not isinstance(hook.weights_map, _JoinedWeights):
        hook.weights_map = _JoinedWeights(hook.weights_map, weight, hook.execution_device or "cpu")


def fetch(module: torch.nn.Module, name: str) -> Tensor:
    """A module's own parameter or buffer, with its values even if it is offloaded."""
    tensor: Tensor = getattr(module, name)
    hook = offloading_hook(getattr(module, "_hf_hook", None))
    if not tensor.is_meta or hook is None:
        return tensor
    if name == "weight" and isinstance(hook.weights_map, _JoinedWeights):
        return hook.weights_map.weight("cpu")
    values: Tensor = hook.weights_map[name]
    return values.to(tensor.dtype)
