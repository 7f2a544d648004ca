"""Finds the `Activation` that equals a model's own gate function, by running both."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product
from typing import Any, cast

import torch
from torch import Tensor

from tightbit._functional.activation import FUNCTIONS, Activation

Gate = Callable[[Tensor], Tensor]

_BEYOND_ANY_LIMIT = 2.0**30
_SMALL = 2.0**-4
"""Below any limit."""
_TOLERANCE = 2e-6
"""A function may work in float32. The two GELUs differ by a hundred times as much."""


class OwnGate:
    """The gate function of a module of experts, which must hold no tensors. Pickles name it."""

    def __init__(self, module: Any, has_gate: bool) -> None:
        self._module, self._has_gate = module, has_gate

    def __call__(self, projected: Tensor) -> Tensor:
        module = self._module
        if not self._has_gate:
            return cast(Tensor, module.act_fn(projected))
        if hasattr(module, "_apply_gate"):
            return cast(Tensor, module._apply_gate(projected))
        gate, up = projected.chunk(2, -1)
        return cast(Tensor, module.act_fn(gate) * up)

    def __repr__(self) -> str:
        return f"{type(self._module).__name__}'s own"


def equal_activation(own: Gate, width: int, has_gate: bool) -> Activation | None:
    """They are compared on every pair of a grid of values, laid out in rows of `width` pairs."""
    powers = torch.cat([torch.arange(-12, 12) / 2, torch.arange(6, 31, 3)]).double().exp2()
    values = torch.cat([-powers, powers.new_zeros(1), powers])
    grid = torch.cartesian_prod(values, values)
    count = len(grid) + -len(grid) % width
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0)) % len(grid)
    g, u = grid[order].view(-1, width, 2).unbind(-1)
    for rows in ("first_half", "even_rows") if has_gate else (None,):
        projected = _arranged(g, u, rows)
        expected = own(projected.clone())
        bound = _TOLERANCE * (expected.abs() + g.abs().clamp(max=8) * (u.abs().clamp(max=8) + 1))
        # Where the function underflows, the two need only agree as closely as its factor allows.
        bound += _TOLERANCE * (g < 0) * g.abs().clamp(max=8) * u.abs()
        for candidate in _candidates(own, width, rows):
            if ((candidate(projected) - expected).abs() <= bound).all():
                return candidate
    return None


def _arranged(g: Tensor, u: Tensor, rows: str | None) -> Tensor:
    if rows is None:
        return g
    return torch.cat([g, u], -1) if rows == "first_half" else torch.stack([g, u], -1).flatten(-2)


def _candidates(own: Gate, width: int, rows: str | None) -> Iterator[Activation]:
    """The constants are read off the function's values."""

    def at(g: float, u: float) -> float:
        gate, up = (torch.full((1, width), each, dtype=torch.float64) for each in (g, u))
        return float(own(_arranged(gate, up, rows))[0, 0])

    def factor(g: float) -> float:
        return at(g, 0) if rows is None else (at(g, _SMALL) - at(g, 0)) / _SMALL

    limits: list[float | None] = [None]
    offset, alphas = 0.0, [1.0]
    with suppress(ArithmeticError, ValueError):
        if rows is None:
            limits.append(_rounded(at(_BEYOND_ANY_LIMIT, 0)))
        else:
            offset = _rounded(at(1, 0) / factor(1))
            limits.append(_rounded(at(1, _BEYOND_ANY_LIMIT) / factor(1) - offset))
        alphas.append(_rounded(math.log(-1 / factor(-1) - 1)))
    for function, alpha, limit, is_late in product(FUNCTIONS, alphas, limits, (False, True)):
        with suppress(ValueError):  # No such activation.
            yield Activation(
                function,
                gate=rows,
                alpha=alpha,
                limit=limit,
                limits_result=is_late,
                up_offset=offset,
            )


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")
