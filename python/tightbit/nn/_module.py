"""What the modules that hold a quantized weight share."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tightbit._core.tensor import QuantizedTensor
from tightbit.nn import _first_use, _state
from tightbit.nn._offload import adapt_hook
from tightbit.nn._storage import Storage
from tightbit.nn._weight import QuantizedWeight, check_new_values, parameter_of

Self = TypeVar("Self", bound="QuantizedModule")

descriptor_owners = WeakIdKeyDictionary()
"""For each descriptor in a `state_dict`, a weak reference to the layer that gave it."""


class QuantizedModule(torch.nn.Module):
    """Its `weight` is a `QuantizedWeight`, which it saves in the standard layout."""

    _op: ClassVar[str]
    """The name that its errors carry."""

    def _start(self, storage: Storage, dtype: torch.dtype) -> None:
        """In place of the constructor of torch's layer, which would make floats."""
        torch.nn.Module.__init__(self)
        self._parameters["weight"] = parameter_of(storage, dtype)  # type: ignore[assignment]
        _first_use.activate()

    @property
    def _weight(self) -> QuantizedWeight:
        weight = self._parameters.get("weight")
        if not isinstance(weight, QuantizedWeight):
            raise ValueError(f"tightbit.{self._op}: its quantized weight has been taken out")
        return weight

    def _pack(self) -> None:
        """For a layer that was left to hold the standard layout."""
        weight = self._weight
        if isinstance(weight._storage.weight, QuantizedTensor):
            weight._become(weight._storage.to(weight.device), weight.dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and isinstance(held := self._parameters.get(name), QuantizedWeight):
            self._set_weight(held, value)
            return
        if name == "_hf_hook":
            adapt_hook(value, self._weight)
        super().__setattr__(name, value)

    def _set_weight(self, held: QuantizedWeight, value: Tensor) -> None:
        """A quantized weight of this layer's kind is shared. Any other tensor is quantized."""
        check_new_values(held, value)
        is_alike = (
            isinstance(value, QuantizedWeight)
            and isinstance(value, torch.nn.Parameter)
            and value._storage.request == held._storage.request
        )
        if not is_alike:
            # As in torch, assigning leaves the old tensor as it was.
            fresh = parameter_of(held._storage, held.dtype)
            fresh.data = value
            value = fresh
        self._parameters["weight"] = value  # type: ignore[assignment]

    def _apply(self: Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `cuda`, `half` and the like. The codes take only the device of `fn`."""
        weight = self._parameters.get("weight")
        if not isinstance(weight, QuantizedWeight):
            return super()._apply(fn, recurse)  # type: ignore[no-any-return]
        probe = fn(torch.empty(1, dtype=weight.dtype, device=weight.device))
        storage = weight._storage
        if probe.device != weight.device:
            # Only `to_empty` gets a tensor off the meta device.
            storage = storage.zeros(probe.device) if weight.is_meta else storage.to(probe.device)
        if probe.is_meta == weight.is_meta:
            weight._become(storage, probe.dtype)
        else:
            weight = parameter_of(storage, probe.dtype)
        if probe.device.type == "cpu" and probe.is_shared():
            weight.share_memory_()
        self._parameters["weight"] = None
        try:
            super()._apply(fn, recurse)
        finally:
            self._parameters["weight"] = weight
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _first_use.activate()

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if isinstance(self._parameters.get("weight"), QuantizedWeight):
            entries = self._entries()
            descriptor_owners[entries[_state.DESCRIPTOR]] = weakref.ref(self)
            destination.update({prefix + key: tensor for key, tensor in entries.items()})

    def _entries(self) -> dict[str, Tensor]:
        """Those of `state_dict` that hold the weight."""
        storage = self._weight._storage
        return _state.entries_of(storage.standard(), storage.scale)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Loads all of the weight or none."""
        report = (local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        if not isinstance(self._parameters.get("weight"), QuantizedWeight):
            super()._load_from_state_dict(state_dict, prefix, *report)
            return
        keys = _state.keys_of(self._weight._storage)
        # torch hands each module a copy of the dictionary.
        entries = {key: state_dict.pop(prefix + key) for key in keys if prefix + key in state_dict}
        missing_keys.extend(prefix + key for key in keys if key not in entries)
        if entries:
            offered = [key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)]
            unused = [key for key in offered if key.startswith("weight_")]
            try:
                if len(entries) < len(keys) or unused:
                    raise ValueError(f"the entries must be {keys}, got {[*entries, *unused]}")
                self._load(entries, local_metadata.get("assign_to_params_buffers", False))
            except (TypeError, ValueError) as error:
                error_msgs.append(f"tightbit.{self._op}: cannot load {prefix}weight: {error}")
                return
        weight, self._parameters["weight"] = self._parameters["weight"], None
        try:
            super()._load_from_state_dict(state_dict, prefix, *report)
        finally:
            self._parameters["weight"] = weight

    def _load(self, entries: dict[str, Tensor], assigns: bool) -> None:
        held = self._weight
        weight, scale = _state.weight_from(entries, held._storage.weight)
        if not (assigns or held.is_meta):
            held._storage.write(weight, scale)
            return
        storage = Storage.of(weight, held._storage.request, scale)
        self._parameters["weight"] = parameter_of(storage, held.dtype)  # type: ignore[assignment]
