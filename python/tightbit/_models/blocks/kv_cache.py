"""Room for new keys and values in transformers' `DynamicCache`, whose own `update` copies the old.

A layer's `keys` and `values` become views of longer buffers. Only the latest view of a buffer may
grow, and only once. So a cropped cache, a reordered one and a copy all get new buffers, and no
tensor that was handed out ever changes.
"""

import sys
from collections.abc import Container
from typing import Any

from torch import Tensor

from tightbit._models.blocks.probe import Refusal, require

CACHE_NAMES = ("cache", "past_key_values")
_SPARE_ROWS = "_tightbit_spare_rows"
_LEAST_SPARE_ROWS = 64
_ROWS_PER_SPARE_ROW = 16


class StandInCache:
    """A fused layer that is given one as its cache leaves the whole call to it."""

    def run_layer(self, forward: Any, /, *args: Any, **arguments: Any) -> Tensor:
        raise NotImplementedError

    def update(self, *_: Any, **__: Any) -> None:
        raise Refusal("a layer with a cache is not fused")


def cache_name_among(names: Container[str]) -> str:
    return CACHE_NAMES[0] if CACHE_NAMES[0] in names else CACHE_NAMES[1]


def cache_among(arguments: dict[str, Any]) -> Any:
    return arguments.get(CACHE_NAMES[0], arguments.get(CACHE_NAMES[1]))


def find_layer(cache: Any, index: int) -> Any:
    """Any other kind of cache has its own `update` for a reason."""
    kinds: Any = sys.modules["transformers.cache_utils"]
    require(type(cache) is kinds.DynamicCache and not cache.offloading, "it has another cache")
    if index == len(cache.layers) and cache.layer_class_to_replicate is not None:
        cache.layers.append(cache.layer_class_to_replicate())
    layer = cache.layers[index] if index < len(cache.layers) else None
    is_known = type(layer) is kinds.DynamicLayer or (
        type(layer) is kinds.DynamicSlidingWindowLayer and not getattr(layer, "record_past", False)
    )
    require(is_known and _has_own_update(cache) and _has_own_update(layer), "it has another cache")
    return layer


def _has_own_update(owner: Any) -> bool:
    update = owner.update
    names = getattr(update, "__globals__", {})
    is_bound = getattr(update, "__self__", None) is owner
    return is_bound and bool(names.get("__name__", "").startswith("transformers."))


def lengthened(layer: Any, like: Tensor, shape: tuple[int, int, int, int]) -> tuple[Tensor, Tensor]:
    """The layer's keys and values, with unwritten rows for new ones of that shape."""
    if not layer.is_initialized:
        none = like.new_empty(*shape[:2], 0, shape[3])
        layer.lazy_initialization(none, none)
    return _lengthened(layer.keys, like, shape), _lengthened(layer.values, like, shape)


def _lengthened(old: Tensor, like: Tensor, shape: tuple[int, int, int, int]) -> Tensor:
    sequences, heads, tokens, size = shape
    sizes = old.shape
    rows = sizes[2] if len(sizes) == 4 else 0
    if rows > 0 and (sizes != (sequences, heads, rows, size) or old.dtype != like.dtype):
        require(False, "its cache holds another shape or dtype")
    spare = vars(old).pop(_SPARE_ROWS, 0) - tokens
    if spare >= 0 and rows > 0:
        new = old.as_strided((sequences, heads, rows + tokens, size), old.stride())
    else:
        spare = max(_LEAST_SPARE_ROWS, (rows + tokens) // _ROWS_PER_SPARE_ROW)
        new = like.new_empty(sequences, heads, rows + tokens + spare, size)[:, :, :-spare]
        if rows > 0:
            new[:, :, :rows] = old
    vars(new)[_SPARE_ROWS] = spare
    return new


def keep(layer: Any, keys: Tensor, values: Tensor, tokens: int) -> None:
    """Gives the layer what `lengthened` returned, once its last rows are written."""
    if layer.is_sliding:
        layer.cumulative_length += tokens
        keys, values = (_window(each, layer.sliding_window) for each in (keys, values))
    layer.keys, layer.values = keys, values


def _window(whole: Tensor, size: int) -> Tensor:
    window = whole[:, :, 1 - size :]
    spare = vars(whole).pop(_SPARE_ROWS)
    # The next step lets go of a long prompt's buffer.
    vars(window)[_SPARE_ROWS] = spare if whole.shape[2] <= size else 0
    return window
