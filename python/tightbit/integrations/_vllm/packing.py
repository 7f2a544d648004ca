"""From a filled `Slot` to the module that multiplies by it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tightbit._core.file_errors import FileError, quote
from tightbit._core.tensor import QuantizedTensor
from tightbit.checkpoints._loading import layer_options
from tightbit.integrations._vllm.cuts import cut_columns, cut_rows, joined
from tightbit.integrations._vllm.products import FloatProduct, Gathering, Product, SideBySide
from tightbit.integrations._vllm.stand_ins import FLOATS, Piece, Slot
from tightbit.nn import Linear

Gather = Callable[[Tensor], Tensor]


class _Part(NamedTuple):
    name: str
    weight: QuantizedTensor
    options: dict[str, Any]
    columns: Tensor | None
    """Those that it takes from the inputs of all ranks, if its own will not do."""


def pack_slot(slot: Slot, options: Mapping[str, Any], gather: Gather | None) -> torch.nn.Module:
    """`options` are those of `nn.Linear`. `gather` joins the ranks' inputs, if each has a share."""
    parts = list(_parts(slot, options))
    products = [FloatProduct(p) if isinstance(p, Tensor) else _product(p, slot) for p in parts]
    ordered = [p.name for p in parts if isinstance(p, _Part) and p.columns is not None]
    if not ordered:
        return products[0] if len(products) == 1 else SideBySide(products)
    if gather is None or len(products) > 1:
        raise FileError(f"{quote(ordered[0])} has a column order, so vLLM cannot cut it like this")
    assert isinstance(products[0], Product)
    return Gathering(products[0], gather)


def _parts(slot: Slot, options: Mapping[str, Any]) -> Iterator[_Part | Tensor]:
    """Neighbours that one product can take are joined."""
    owners, counts = slot.owners.unique_consecutive(return_counts=True)
    last: _Part | Tensor | None = None
    for owner, stop, count in torch.stack([owners, counts.cumsum(0), counts], 1).tolist():
        places = slice(stop - count, stop)
        part: _Part | Tensor
        if owner == FLOATS:
            assert slot.floats is not None
            part = slot.floats[places].clone()
        else:
            part = _read(slot.pieces[owner], slot.rows[places], options)
        if isinstance(last, _Part) and isinstance(part, _Part) and (both := _joined(last, part)):
            part = both
        elif last is not None:
            yield last
        last = part
    assert last is not None
    yield last


def _read(piece: Piece, rows: Tensor, options: Mapping[str, Any]) -> _Part:
    layer, name = piece.matrix.read(), piece.matrix.name
    weight, columns = cut_rows(layer.weight, rows), None
    if len(piece.columns) < weight.shape[1]:
        if weight.column_order is not None:
            columns = weight.column_order[piece.columns.start : piece.columns.stop]
        try:
            weight = cut_columns(weight, piece.columns)
        except ValueError as error:
            raise FileError(f"at {quote(name)}: {error}") from None
    return _Part(name, weight, layer_options(layer, options), columns)


def _joined(upper: _Part, lower: _Part) -> _Part | None:
    if upper.options != lower.options or upper.columns is not None or lower.columns is not None:
        return None
    weight = joined(upper.weight, lower.weight)
    return None if weight is None else upper._replace(weight=weight)


def _product(part: _Part, slot: Slot) -> Product:
    try:
        layer = Linear(part.weight.to(slot.device), dtype=slot.dtype, **part.options)
    except (TypeError, ValueError) as error:
        raise FileError(f"at {quote(part.name)}: {error}") from None
    return Product(layer, None if part.columns is None else part.columns.to(slot.device, copy=True))
