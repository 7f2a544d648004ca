"""PackedWeight: a weight in the order that its device reads fastest."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from tightbit._core.checks import find_activations
from tightbit._core.tensor import QuantizedTensor, assemble, load_context
from tightbit._native.descriptor import extend, unpacked_like
from tightbit._native.formats import Block
from tightbit._native.library import ops, typed

Sizes = tuple[int, ...]
_TABLES = ("scale", "zero_point", "global_scale")
_ORDER_ALIGNMENT = 16


class Layout(NamedTuple):
    """All that is known of a packed buffer, but for its bytes."""

    descriptor: str
    format: str
    block: Block
    shape: Sizes
    activations: str | None
    scale_shape: Sizes | None
    zero_point_shape: Sizes | None
    global_scale_shape: Sizes | None
    column_order_offset: int | None
    """Where a column order starts. It follows the native bytes, and ends the buffer."""


@dataclass(frozen=True, eq=False, repr=False)
class PackedWeight:
    """A weight ready for `linear`, or a stack of them for `moe`. Make one with `pack`.

    Its bytes are private to this build and this kind of device. To store it, store `unpack()`;
    pickling and copying do so by themselves.
    """

    _buffer: torch.Tensor
    _layout: Layout

    @property
    def format(self) -> str:
        return self._layout.format

    @property
    def block(self) -> Block:
        return self._layout.block

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._layout.shape)

    @property
    def device(self) -> torch.device:
        return self._buffer.device

    @property
    def dtype(self) -> torch.dtype:
        """Always uint8."""
        return self._buffer.dtype

    @property
    def nbytes(self) -> int:
        return self._buffer.numel()

    def unpack(self) -> QuantizedTensor:
        """The weight that was packed, byte for byte."""
        buffer, layout = self._buffer, self._layout
        data, *tables = unpacked_like(buffer, layout.descriptor, layout.shape[:-2])
        ops.unpack_into.default(data, *tables, buffer, layout.descriptor)
        shapes = (layout.scale_shape, layout.zero_point_shape, layout.global_scale_shape)
        parts = {"data": data}
        for name, table, shape in zip(_TABLES, tables, shapes, strict=True):
            if shape is not None:
                # With no rows, the library keeps no global scales.
                kept = buffer.new_empty(0, dtype=torch.float32) if table is None else table
                parts[name] = _unbroadcast(kept, shape)
        if (order := self._column_order()) is not None:
            parts["column_order"] = order.clone()
        return assemble(layout.format, layout.block, parts)

    def _on_meta(self) -> QuantizedTensor:
        """The shapes and dtypes of `unpack`, without its work."""
        return PackedWeight(torch.empty_like(self._buffer, device="meta"), self._layout).unpack()

    def to(self, device: torch.device | str | int) -> PackedWeight:
        """The same weight, packed for another device."""
        if isinstance(device, (torch.device, str)) and torch.device(device) == self.device:
            return self
        return _repack(self.unpack().to(device), self._layout.activations)

    def _column_order(self) -> torch.Tensor | None:
        offset = self._layout.column_order_offset
        if offset is None:
            return None
        order = self._buffer[offset:].view(torch.int32)
        return order if order.numel() == self.shape[-1] else order.view(-1, self.shape[-1])

    def __reduce__(self) -> tuple[Any, ...]:
        return _repack, (self.unpack(), self._layout.activations)

    def __repr__(self) -> str:
        return (
            f"PackedWeight({self.format!r}, shape={list(self.shape)}, block={self.block!r}, "
            f"device='{self.device}')"
        )


Weight = QuantizedTensor | PackedWeight


def as_weight(op: str, name: str, w: object, advice: str = "", axes: int = 2) -> Weight:
    """A layer's weight stands for the quantized one that it holds."""
    if isinstance(w, torch.Tensor) and hasattr(w, "_is_whole"):
        w = quantized_of(w)
    if not isinstance(w, (PackedWeight, QuantizedTensor)):
        raise TypeError(
            f"tightbit.{op}: {name} must be a QuantizedTensor, a PackedWeight or a quantized "
            f"layer's weight, got {type(w).__name__}{advice}"
        )
    if len(w.shape) != axes:
        raise ValueError(f"tightbit.{op}: {name} must be {axes}-D, got shape {list(w.shape)}")
    return w


def quantized_of(w: Any) -> Weight:
    """What a layer's weight holds. Dynamo can read only its inner tensors and plain values."""
    if not w._is_whole:
        raise ValueError(
            f"tightbit: this takes a whole weight, got a view of shape {list(w.shape)}"
        )
    if not torch.compiler.is_compiling():
        held: Weight = w._storage.weight
        return held
    if (layout := w._packed_layout) is not None:
        return PackedWeight(w._inner_buffer, Layout(*layout))
    return assemble(w.format, w.block, {name: getattr(w, f"_inner_{name}") for name in w._fields})


def pack(w: QuantizedTensor, *, activations: str | None = None) -> PackedWeight:
    """Reorder a weight for its device, losslessly. Waits until the bytes are complete.

    Args:
        w: The weight, `[N, K]`, or a stack of experts, `[E, N, K]`.
        activations: The format that `linear` will be given or asked for, or None for floats.
            Others stay correct.
    """
    if not isinstance(w, QuantizedTensor):
        raise TypeError(f"tightbit.pack: w must be a QuantizedTensor, got {type(w).__name__}")
    if len(w.shape) not in (2, 3):
        raise ValueError(f"tightbit.pack: w must be 2-D or 3-D, got shape {list(w.shape)}")
    if torch.compiler.is_compiling():
        raise RuntimeError("tightbit.pack: cannot run in a compiled graph. Pack the weight first")
    if activations is not None:
        find_activations("pack", activations)
    operands = (*w._operands(), extend(w._descriptor(), activations=activations))
    order, offset = w.column_order, None
    try:
        size = ops._packed_bytes(*operands)
    except RuntimeError as error:
        raise typed(error) from None
    if order is not None:
        offset = size + -size % _ORDER_ALIGNMENT
        size = offset + order.numel() * order.element_size()
    buffer = torch.empty(size, dtype=torch.uint8, device=w.device)
    descriptor = ops._pack(buffer, *operands)
    if order is not None:
        copy = buffer[offset:].view(torch.int32).view(order.shape).copy_(order)
        for permutation in torch.atleast_2d(copy):
            _check_permutation(permutation)
    scale, zero_point, global_scale = (
        None if table is None else tuple(table.shape)
        for table in (w.scale, w.zero_point, w.global_scale)
    )
    shapes = (scale, zero_point, global_scale)
    layout = Layout(descriptor, w.format, w.block, tuple(w.shape), activations, *shapes, offset)
    return PackedWeight(buffer, layout)


def _unbroadcast(table: torch.Tensor, shape: Sizes) -> torch.Tensor:
    """A stack holds its global scales for each matrix, or for each row, however few were given."""
    if table.numel() == math.prod(shape):
        return table.view(shape)
    sizes = (1,) * (table.dim() - len(shape)) + shape
    return table[tuple(map(slice, sizes))].clone().view(shape)


def _check_permutation(order: torch.Tensor) -> None:
    missing = set(range(len(order))).difference(order.tolist())
    if missing:
        raise ValueError(
            f"tightbit.pack: column_order must be a permutation of 0 to {len(order) - 1}, got one "
            f"without {min(missing)}"
        )


def _repack(w: QuantizedTensor, activations: str | None) -> PackedWeight:
    """Pickles name this function, so it keeps its name and arguments."""
    return pack(w, activations=activations)


def _flatten(w: PackedWeight) -> tuple[list[Any], tuple[Any, ...]]:
    return [w._buffer], tuple(w._layout)


def _flatten_with_keys(w: PackedWeight) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
    return [(pytree.GetAttrKey("_buffer"), w._buffer)], tuple(w._layout)


def _unflatten(buffers: Iterable[Any], context: tuple[Any, ...]) -> PackedWeight:
    (buffer,) = buffers
    return PackedWeight(buffer, Layout(*context))


torch.serialization.add_safe_globals([_repack])
pytree.register_pytree_node(
    PackedWeight,
    _flatten,
    _unflatten,
    serialized_type_name="tightbit.PackedWeight",
    to_dumpable_context=json.dumps,
    from_dumpable_context=load_context,
    flatten_with_keys_fn=_flatten_with_keys,
)
