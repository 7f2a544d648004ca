"""Carries what `torch.distributed.checkpoint` loads into a `state_dict` on to the layers.

It writes to the dictionary's tensors, which for floats are the model's own, and for a packed
weight are copies.
"""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from torch import Tensor

from tightbit.integrations._imports import wrap
from tightbit.nn._module import descriptor_owners
from tightbit.nn._state import DESCRIPTOR


def install(loader: ModuleType) -> None:
    wrap(loader, "_load_state_dict", _load_state_dict)


def _load_state_dict(original: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(state_dict, *args, **kwargs)
    _write_back(state_dict)
    return result


def _write_back(state: object) -> None:
    if isinstance(state, (list, tuple)):
        for item in state:
            _write_back(item)
    if not isinstance(state, Mapping):
        return
    for key, value in state.items():
        if not isinstance(value, Tensor):
            _write_back(value)
        elif value in descriptor_owners and (layer := descriptor_owners[value]()) is not None:
            prefix = key.removesuffix(DESCRIPTOR)
            entries = {name: state.get(prefix + name, t) for name, t in layer._entries().items()}
            try:
                layer._load(entries, assigns=False)
            except ValueError as error:
                raise ValueError(f"tightbit: cannot load {prefix}weight: {error}") from None
