"""The arguments of a model's `forward`, for one decode step."""

import inspect
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tightbit._models.blocks.kv_cache import cache_name_among
from tightbit._models.blocks.probe import require

_TENSORS = ("input_ids", "position_ids", "attention_mask")
_OPTIONS = ("use_cache", "return_dict", "logits_to_keep")


@dataclass(frozen=True)
class Inputs:
    ids: Tensor
    positions: Tensor
    """`[B or 1, 1]`."""
    mask: Tensor | None
    """`[B, tokens]`, for the cache's and the new one."""
    cache: Any
    cache_name: str
    options: dict[str, Any]

    @staticmethod
    def of(arguments: dict[str, Any]) -> "Inputs":
        options = dict(arguments)
        ids, positions, mask = (options.pop(name, None) for name in _TENSORS)
        name = cache_name_among(options)
        cache = options.pop(name, None)
        require(
            cache is not None
            and all(type(each) is Tensor and each.dim() == 2 for each in (ids, positions))
            and ids.shape[1] == positions.shape[1] == 1
            and ids.device == positions.device
            and (mask is None or (type(mask) is Tensor and mask.dim() == 2)),
            "it is no step of one token with a cache",
        )
        for option, value in options.items():
            is_known = option in _OPTIONS and isinstance(value, int)
            require(is_known or value is None or value is False, f"it was given {option}")
        return Inputs(ids, positions, mask, cache, name, options)

    @staticmethod
    def example(model: Any) -> "Inputs":
        """As `generate` would give them, but with an empty cache."""
        names = inspect.signature(type(model).forward).parameters
        zero = torch.zeros(1, 1, dtype=torch.int64, device=model.device)
        cache = sys.modules["transformers.cache_utils"].DynamicCache()
        options = {name: 1 for name in _OPTIONS if name in names} | {"return_dict": True}
        return Inputs(zero, zero, None, cache, cache_name_among(names), options)

    def arguments(self, cache: Any, mask: Tensor | None = None) -> dict[str, Any]:
        """By default with a mask of four axes, which a model hands on to its layers as it is."""
        if mask is None:
            mask = self.ids.new_empty(len(self.ids), 1, 1, 0, dtype=torch.bool)
        tensors = zip(_TENSORS, (self.ids, self.positions, mask), strict=True)
        return {**dict(tensors), self.cache_name: cache, **self.options}
