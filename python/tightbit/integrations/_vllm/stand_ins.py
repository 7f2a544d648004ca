"""Tensors that hold no values, and record which part of a quantized matrix is copied where.

A stand-in is a matrix and the views that have been taken of it. Where a loader does more than move
whole rows and cut columns, it gets the values as floats, so the result is right whatever it does.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from tightbit._core.file_errors import FileError, quote
from tightbit.checkpoints._layer import Layer

aten = torch.ops.aten
Step = Callable[[Tensor], Tensor]

UNWRITTEN, FLOATS = -2, -1
"""The owners of a slot's rows that come from no piece."""

_RESHAPES = (aten.view.default, aten._unsafe_view.default)


class Matrix:
    """A quantized weight `[N, K]` that is read whenever it is needed.

    Attributes:
        is_expanded: Whether anything has taken its values as floats.
    """

    def __init__(self, name: str, shape: tuple[int, ...], read: Callable[[], Layer]) -> None:
        self.name, self.shape, self.read = name, shape, read
        self.is_expanded = False

    def values(self, dtype: torch.dtype) -> Tensor:
        self.is_expanded = True
        return self.read().weight.dequantize(dtype).cpu()


class Piece(NamedTuple):
    matrix: Matrix
    columns: range


class Slot:
    """A layer's weight `[N, K]` while it is being filled.

    Attributes:
        owners: For each row, an index into `pieces`, or `FLOATS`, or `UNWRITTEN`.
        rows: For each row that a piece owns, the one of that piece's matrix.
        floats: None until a row is written with them.
    """

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        self.pieces: list[Piece] = []
        self.owners = torch.full(shape[:1], UNWRITTEN, device="cpu")
        self.rows = torch.zeros(shape[:1], dtype=torch.int64, device="cpu")
        self.floats: Tensor | None = None

    def place(self, piece: Piece, rows: Tensor, places: Tensor) -> None:
        if piece not in self.pieces:
            self.pieces.append(piece)
        self.owners[places], self.rows[places] = self.pieces.index(piece), rows

    def expand(self, places: Tensor) -> Tensor:
        """All the floats. These rows are held in them from now on."""
        if self.floats is None:
            self.floats = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        for owner, (matrix, columns) in enumerate(self.pieces):
            if len(own := places[self.owners[places] == owner]):
                values = matrix.values(self.dtype)[self.rows[own], columns.start : columns.stop]
                self.floats[own.to(self.device)] = values.to(self.device)
                self.owners[own] = FLOATS
        return self.floats


class StandIn(Tensor):
    """For a `Matrix`, which cannot be written to, or for a `Slot`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _origin: Matrix | Slot
    _steps: tuple[Step, ...]

    @staticmethod
    def __new__(
        cls: type[StandIn], origin: Matrix | Slot, dtype: torch.dtype, steps: tuple[Step, ...] = ()
    ) -> StandIn:
        shape = _replay(steps, torch.empty(origin.shape, device="meta")).shape
        device = origin.device if isinstance(origin, Slot) else torch.device("cpu")
        # It claims to be contiguous, so `contiguous` and `reshape` never ask for a copy.
        self: StandIn = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self._origin, self._steps = origin, steps
        return self

    def __init__(self, *arguments: Any) -> None:
        super().__init__()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StandIn(shape={list(self.shape)})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        first, kwargs = args[0], kwargs or {}
        if isinstance(first, StandIn):
            if func.is_view or func in _RESHAPES:
                if func is not aten.view.dtype:
                    return first._viewed(func, args[1:], kwargs)
            elif func._schema.is_mutable:
                return first._written(func, args[1:], kwargs)
        args, kwargs = _as_floats((args, kwargs))
        return func(*args, **kwargs)

    def _viewed(self, func: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        if func in _RESHAPES:
            func = aten.view.default if isinstance(self._origin, Slot) else aten.reshape.default

        def view(index: int | None) -> StandIn:
            def step(tensor: Tensor) -> Tensor:
                result = func(tensor, *args, **kwargs)
                return result if index is None else result[index]  # type: ignore[no-any-return]

            return StandIn(self._origin, self.dtype, (*self._steps, step))

        result = func(torch.empty(self.shape, device="meta"), *args, **kwargs)
        return view(None) if isinstance(result, Tensor) else [*map(view, range(len(result)))]

    def _written(self, func: Any, args: tuple[Any, ...], kwargs: Any) -> StandIn:
        slot = self._origin
        if isinstance(slot, Matrix):
            raise FileError(f"{quote(slot.name)} is quantized, but vLLM's model edits it in place")
        if self.numel() > 0 and not (func is aten.copy_.default and self._takes(slot, args[0])):
            func(self._floats(), *_as_floats(args), **_as_floats(kwargs))
            slot.owners[self._rows()] = FLOATS
        return self

    def _takes(self, slot: Slot, source: object) -> bool:
        """Records a copy, if it fills whole rows with adjacent columns of a matrix's rows."""
        if not isinstance(source, StandIn) or not isinstance(source._origin, Matrix):
            return False
        if self.shape != source.shape or self.shape[1:] != slot.shape[1:]:
            return False
        ours, theirs = self._rectangle(), source._rectangle()
        if ours is None or theirs is None:
            return False
        slot.place(Piece(source._origin, theirs[1]), theirs[0], ours[0])
        return True

    def _indexes(self, axis: int) -> Tensor:
        """Each element's row or column in the origin. It takes memory only after a reshape."""
        shape = self._origin.shape
        indexes = torch.arange(shape[axis], dtype=torch.int32, device="cpu")
        return _replay(self._steps, indexes.unsqueeze(1 - axis).expand(shape))

    def _rectangle(self) -> tuple[Tensor, range] | None:
        rows, columns = _without_repeats(self._indexes(0)), _without_repeats(self._indexes(1))
        start = int(columns[0, 0])
        adjacent = torch.arange(start, start + self.shape[1], device="cpu")
        if not ((rows == rows[:, :1]).all() and (columns == adjacent).all()):
            return None
        return rows[:, 0].long().expand(len(self)), range(start, start + self.shape[1])

    def _rows(self) -> Tensor:
        rows: Tensor = _without_repeats(self._indexes(0)).unique()
        return rows.long()

    def _floats(self) -> Tensor:
        origin = self._origin
        if isinstance(origin, Slot):
            return _replay(self._steps, origin.expand(self._rows()))
        return _replay(self._steps, origin.values(self.dtype)).contiguous()


def _replay(steps: tuple[Step, ...], tensor: Tensor) -> Tensor:
    for step in steps:
        tensor = step(tensor)
    return tensor


def _without_repeats(tensor: Tensor) -> Tensor:
    return tensor[tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())]


def _as_floats(values: Any) -> Any:
    return pytree.tree_map_only(StandIn, StandIn._floats, values)
