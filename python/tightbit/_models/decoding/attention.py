"""One token's attention over the filled rows of the buffers, by torch's FlashAttention kernels.

The heads that share keys go as one head's tokens, so those are read once. On a GPU each head's
keys are also cut into parts, which go as sequences of their own and so fill the multiprocessors.
"""

from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from tightbit._models.blocks.attention import with_sinks
from tightbit._models.blocks.decoder_layer import DecoderLayer
from tightbit._models.decoding.buffers import Buffers, Span
from tightbit._native.library import ops, unwrapped

_on_cpu = unwrapped(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default)
_on_gpu = torch.ops.aten._flash_attention_forward.default

_KEY_TILE = 64
_MOST_PARTS = 33
_LONG_PART = 256
"""With more keys than this in a part, it pays to give each multiprocessor two."""


class Rows(NamedTuple):
    """A layer's arguments for `rotary_embedding`."""

    keys: Tensor
    values: Tensor
    first_row: Tensor | None = None
    copies: int = 1


class StepAttention(Protocol):
    rows: dict[DecoderLayer, Rows]

    def __call__(self, layer: DecoderLayer, queries: Tensor, sinks: Tensor | None) -> Tensor:
        """The result has the values of one copy of the queries, in their order."""


def _padded_rows(buffers: Buffers, span: Span, padding: Tensor) -> Tensor:
    return (padding - (buffers.tokens - span.filled)).clamp(min=0)


class SlicedAttention:
    """For a CPU, and one step."""

    def __init__(self, buffers: Buffers, padding: Tensor | None, step: int) -> None:
        self.rows: dict[DecoderLayer, Rows] = {}
        self.masks: dict[DecoderLayer, Tensor | None] = {}
        for slab in buffers.slabs:
            end, mask = slab.span.filled + step + 1, None
            first = max(slab.span.first_attended(end), 0)
            if padding is not None:
                is_padding = torch.arange(first, end, device="cpu") < _padded_rows(
                    buffers, slab.span, padding
                )
                mask = slab.rows.new_zeros(is_padding.shape).masked_fill_(is_padding, -torch.inf)
                mask = mask[:, None, None]
            views = slab.views(first, end)
            for layer in slab.layers:
                self.rows[layer], self.masks[layer] = Rows(next(views), next(views)), mask

    def __call__(self, layer: DecoderLayer, queries: Tensor, sinks: Tensor | None) -> Tensor:
        keys, values, *_ = self.rows[layer]
        queries = queries.view(keys.shape[0], -1, layer.group, keys.shape[3])
        mask, scale = self.masks[layer], layer.attention.scale
        out: Tensor
        out, log_sums = _on_cpu(queries, keys, values, attn_mask=mask, scale=scale)
        return out if sinks is None else with_sinks(out, log_sums, sinks)


class _Cut(NamedTuple):
    """Of each head of a span."""

    capacity: int
    parts: int
    longest: int


def _part_length(keys: Any, parts: int) -> Any:
    return -(-keys // (parts * _KEY_TILE)) * _KEY_TILE


def _cuts(buffers: Buffers) -> dict[Span, _Cut]:
    device = buffers.slabs[0].rows.device
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    cuts = {}
    for span, capacity in {slab.span: slab.rows.shape[3] for slab in buffers.slabs}.items():
        keys, heads = min(capacity, span.window or capacity), buffers.sequences * span.heads
        parts = multiprocessors // heads
        if keys > parts * _LONG_PART:
            parts = 2 * multiprocessors // heads
        parts = max(min(parts, _MOST_PARTS, -(-keys // _KEY_TILE)), 1)
        cuts[span] = _Cut(capacity, parts, _part_length(keys, parts))
    return cuts


def index_table(buffers: Buffers, padding: Tensor | None) -> Tensor:
    """`[steps, indexes]` int32, on the CPU.

    For each span a step has the row that it writes, and then FlashAttention's three vectors: where
    each part's queries start, where its keys start, and how many keys it has.
    """
    with torch.device("cpu"):
        padding = torch.zeros(buffers.sequences, 1).long() if padding is None else padding
        columns = []
        for span, (capacity, parts, _) in _cuts(buffers).items():
            ends = torch.arange(buffers.steps).view(-1, 1, 1) + span.filled + 1
            padded = _padded_rows(buffers, span, padding).repeat_interleave(span.heads)
            firsts = padded.expand(buffers.steps, 1, -1).clamp(min=span.first_attended(ends))
            length = _part_length(ends - firsts, parts)
            firsts = (firsts + torch.arange(parts)[:, None] * length).minimum(ends)
            heads = len(padded)
            columns += [
                ends - 1,
                (torch.arange(parts * heads + 1) * span.group).expand(buffers.steps, -1),
                firsts + torch.arange(heads) * capacity,
                torch.full_like(ends, heads * capacity),
                (ends - firsts).minimum(length),
            ]
        return torch.cat([each.flatten(1) for each in columns], 1).int()


class IndexedAttention:
    """For a GPU, which reads a row of `index_table`: so one graph serves every step."""

    def __init__(self, buffers: Buffers, indexes: Tensor) -> None:
        of_span = {}
        for span, cut in _cuts(buffers).items():
            count = cut.parts * buffers.sequences * span.heads
            row, *vectors, indexes = indexes.tensor_split(
                [1, count + 2, 2 * count + 3, 3 * count + 3]
            )
            of_span[span] = (row, vectors, cut)
        self.rows: dict[DecoderLayer, Rows] = {}
        self._parts: dict[DecoderLayer, tuple[list[Tensor], _Cut]] = {}
        for slab in buffers.slabs:
            views, (row, vectors, cut) = iter(slab.rows.unbind()), of_span[slab.span]
            for layer in slab.layers:
                self.rows[layer] = Rows(next(views), next(views), row, cut.parts)
                self._parts[layer] = (vectors, cut)

    def __call__(self, layer: DecoderLayer, queries: Tensor, sinks: Tensor | None) -> Tensor:
        (keys, values, *_), ((*starts, lengths), cut) = self.rows[layer], self._parts[layer]
        size = queries.shape[-1]
        out, log_sums, *_ = _on_gpu(
            *(each.view(-1, 1, size) for each in (queries, keys, values)),
            *starts,
            *(layer.group, cut.longest, 0.0, False, False),
            scale=layer.attention.scale,
            seqused_k=lengths,
        )
        if cut.parts > 1 or sinks is not None:
            parts = out.view(cut.parts, -1, size), log_sums.view(cut.parts, -1)
            out = ops.merge_attention(*parts, sinks)
        return cast(Tensor, out)
