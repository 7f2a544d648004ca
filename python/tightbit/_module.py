"""What the modules that hold a quantized weight share."""

from typing import Any, ClassVar

import torch


class QuantizedModule(torch.nn.Module):
    """Saves its weight in the standard layout, and loads all of it or none."""

    _op: ClassVar[str]
    """The name that its errors carry."""

    def _entries(self) -> dict[str, torch.Tensor]:
        """Its part of `state_dict`, parameters aside."""
        raise NotImplementedError

    def _keys(self) -> list[str]:
        """Those of `_entries`."""
        raise NotImplementedError

    def _load(self, entries: dict[str, torch.Tensor]) -> None:
        """Take copies of these, or raise before anything has changed."""
        raise NotImplementedError

    def _apply_to_parameters(self, fn: Any, recurse: bool) -> None:
        """torch's `_apply`, which must not change the dtype of codes or scales."""
        buffers, self._buffers = self._buffers, {}
        try:
            super()._apply(fn, recurse)
        finally:
            self._buffers = buffers

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination.update({prefix + key: tensor for key, tensor in self._entries().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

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
        keys = self._keys()
        # torch hands each module a copy of the dictionary.
        entries = {key: state_dict.pop(prefix + key) for key in keys if prefix + key in state_dict}
        missing_keys.extend(prefix + key for key in keys if key not in entries)
        if entries:
            offered = [key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)]
            unused = [key for key in offered if key.startswith("weight_")]
            try:
                if len(entries) < len(keys) or unused:
                    raise ValueError(f"the entries must be {keys}, got {[*entries, *unused]}")
                self._load(entries)
            except (TypeError, ValueError) as error:
                error_msgs.append(f"tightbit.{self._op}: cannot load {prefix}weight: {error}")
                return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def check_device(op: str, device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"tightbit.{op}: the weight must be on the CPU or CUDA, got {device}")
