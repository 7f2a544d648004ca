"""A `DynamicCache`'s keys and values, moved to buffers with room for many steps."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tightbit._models.blocks.decoder_layer import DecoderLayer
from tightbit._models.blocks.kv_cache import find_layer
from tightbit._models.blocks.probe import require

_ROW_MULTIPLE = 128
"""Calls of like lengths then get buffers of one size, and so perhaps a graph that exists."""
_SPARE_ROWS = range(64, 1024)
_WEIGHTS_PER_SPARE_BYTE = 32
_ROWS_PER_SPARE_ROW = 16
_SLAB_BYTES = 64 << 20
"""The cache is moved by pieces of this size, or of one layer."""


class Span(NamedTuple):
    """What layers must have in common to share a slab."""

    heads: int
    group: int
    """The heads of queries that share one of keys."""
    size: int
    filled: int
    """The rows before the first step."""
    kept: int | None
    """The most rows that the cache shows."""
    window: int | None
    """The most keys that a step attends to, counting its own."""

    def first_attended(self, end: Any) -> Any:
        return 0 if self.window is None else end - self.window


@dataclass
class Slab:
    span: Span
    layers: list[DecoderLayer]
    of_cache: list[Any]
    rows: Tensor
    """`[2 * layers, B, heads, rows, D]`: each layer's keys, and then its values."""
    _latest: tuple[tuple[int, int], tuple[Tensor, ...]] = ((0, 0), ())

    def views(self, first: int, end: int) -> Iterator[Tensor]:
        """Of those rows. A step's attention and the cache after it mostly want the same."""
        if self._latest[0] != (first, end):
            self._latest = (first, end), self.rows[:, :, :, first:end].unbind()
        return iter(self._latest[1])


class Buffers:
    """The cache's tensors stay views of them, and no row that it has shown ever changes.

    Attributes:
        tokens: The cache's length before the first step.
        steps: How many there is room for.
    """

    def __init__(
        self, cache: Any, layers: list[DecoderLayer], like: Tensor, steps: int, weight_bytes: int
    ) -> None:
        self.tokens = int(cache.get_seq_length())
        self._cache, self._all = cache, list(cache.layers)
        spans: dict[Span, list[DecoderLayer]] = defaultdict(list)
        for layer in layers:
            spans[self._span_of(layer, like)].append(layer)
        self.sequences = len(self._all[layers[0].cache_index].keys)
        row_bytes = {s: 2 * self.sequences * s.heads * s.size * like.element_size() for s in spans}
        of_token = sum(row_bytes[span] * len(alike) for span, alike in spans.items())
        spare = min(weight_bytes // _WEIGHTS_PER_SPARE_BYTE // of_token, _SPARE_ROWS.stop)
        shortest = min(span.filled for span in spans)
        steps = min(steps, max(spare, _SPARE_ROWS.start, shortest // _ROWS_PER_SPARE_ROW))

        self.slabs: list[Slab] = []
        for span, alike in spans.items():
            rows = -(-(span.filled + steps) // _ROW_MULTIPLE) * _ROW_MULTIPLE
            count = max(_SLAB_BYTES // (rows * row_bytes[span]), 1)
            for first in range(0, len(alike), count):
                self.slabs.append(self._move(span, alike[first : first + count], rows, like))
        self.steps = min(slab.rows.shape[3] - slab.span.filled for slab in self.slabs)
        self._shown = self._read()

    def _span_of(self, layer: DecoderLayer, like: Tensor) -> Span:
        held = find_layer(self._cache, layer.cache_index)
        require(held.is_initialized and held.get_seq_length() == self.tokens > 0, "it has no keys")
        kept = held.sliding_window - 1 if held.is_sliding else None
        filled = self.tokens if kept is None else min(self.tokens, kept)
        heads, size = layer.cache_shape
        for each in (held.keys, held.values):
            require(
                type(each) is Tensor
                and (each.shape[1:], each.dtype) == ((heads, filled, size), like.dtype)
                and each.device == like.device,
                "its cache holds another shape or dtype",
            )
        windows = [layer.attention.window, None if kept is None else kept + 1]
        window = min(filter(None, windows), default=None)
        return Span(heads, layer.group, size, filled, kept, window)

    def _move(self, span: Span, layers: list[DecoderLayer], rows: int, like: Tensor) -> Slab:
        of_cache = [self._all[layer.cache_index] for layer in layers]
        olds = [each for held in of_cache for each in (held.keys, held.values)]
        require(all(len(each) == self.sequences for each in olds), "its cache is ragged")
        slab = Slab(
            span,
            layers,
            of_cache,
            like.new_empty(len(olds), self.sequences, span.heads, rows, span.size),
        )
        torch._foreach_copy_(slab.rows[:, :, :, : span.filled].unbind(), olds)
        self._show(slab, 0)
        return slab

    def _show(self, slab: Slab, steps: int) -> None:
        end, kept = slab.span.filled + steps, slab.span.kept
        first = 0 if kept is None else max(end - kept, 0)
        views = slab.views(first, end)
        for held in slab.of_cache:
            held.keys, held.values = next(views), next(views)
            if kept is not None:
                held.cumulative_length = self.tokens + steps

    def show(self, steps: int) -> None:
        """Gives the cache the rows of so many steps."""
        for slab in self.slabs:
            self._show(slab, steps)
        self._shown = self._read()

    def _read(self) -> list[Any]:
        return [each for held in self._cache.layers for each in (held, held.keys, held.values)]

    def are_shown_by(self, cache: Any) -> bool:
        """Whether nothing else has changed that cache."""
        return cache is self._cache and [*map(id, self._read())] == [*map(id, self._shown)]
