"""Finds what a model adds to a layer's output, by following a stand-in for that output."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from tightbit._models.calibration.chain import Stop

_SUMS = ("add", "add_", "__radd__", "__iadd__")
_IN_PLACE = ("mul_", "__imul__")
_PRODUCTS = ("mul", "__rmul__", *_IN_PLACE)
_COPIES = ("view", "reshape", "contiguous", "clone", "to", "float", "type_as", "dropout")
"""They keep the values in their order. A model that is calibrated drops nothing out."""
_QUERIES = ("__get__", "size", "dim", "numel")


class Residual:
    """Hands out the stand-in. Any op on that but a copy or a scaling stops the pass.

    Attributes:
        values: If that op was a sum, its other term in float32, in the output's shape and units.
        is_altered: Whether any copy of the stand-in was scaled, or changed its dtype.
    """

    def __init__(self) -> None:
        self.values: Tensor | None = None
        self.shape: tuple[int, ...] | None = None
        self.is_altered = False

    def stand_in(self, x: Tensor, channels: int) -> Tensor:
        self.shape = (*x.shape[:-1], channels)
        return _Output.of(x.new_zeros(self.shape), self, 1.0)

    def rebuilder(self, output: Any) -> Callable[[Tensor], Any] | None:
        """If the stand-in is all there is in `output`: what makes that of the layer's own."""
        leaves, structure = tree_flatten(output)
        present = [leaf for leaf in leaves if leaf is not None]
        if self.is_altered or len(present) != 1 or not isinstance(present[0], _Output):
            return None
        shape, holes = present[0].shape, [leaf is None for leaf in leaves]
        return lambda values: tree_unflatten(
            [None if is_hole else values.reshape(shape) for is_hole in holes], structure
        )


class _Output(Tensor):
    _residual: Residual
    _factor: float

    @classmethod
    def of(cls, zeros: Tensor, residual: Residual, factor: float) -> _Output:
        output = zeros.as_subclass(cls)
        output._residual, output._factor = residual, factor
        return output

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        own = [each for each in args if isinstance(each, cls)]
        others = [each for each in args if not isinstance(each, cls)]
        if len(own) != 1:
            raise Stop
        residual, factor, other = own[0]._residual, own[0]._factor, next(iter(others), None)
        with torch._C.DisableTorchFunctionSubclass():
            if name in _SUMS and not kwargs and isinstance(other, Tensor):
                if other.shape == own[0].shape and residual.shape is not None:
                    residual.values = other.reshape(residual.shape).float() / factor
                raise Stop
            if name in _PRODUCTS and isinstance(other, (int, float)) and other != 0:
                scaled = own[0] if name in _IN_PLACE else cls.of(own[0].clone(), residual, factor)
                scaled._factor *= other
                residual.is_altered = True
                return scaled
            if name in (*_COPIES, *_QUERIES) and args[0] is own[0]:
                result = func(*args, **(kwargs or {}))
                if result is own[0] or not isinstance(result, Tensor):
                    return result
                if name in _COPIES:
                    residual.is_altered |= result.dtype != own[0].dtype
                    return cls.of(result, residual, factor)
        raise Stop
