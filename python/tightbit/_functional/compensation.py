"""Rounds a weight for the least error in its layer's outputs, in its format's standard bytes.

This is GPTQ (Frantar et al., 2022), with two changes. Columns go a whole group at a time, so each
group's scale is searched when its turn comes, by the error that is left after compensation. And as
in GPTAQ (Li et al., 2025), the aim is the float model's output, given the quantized model's input.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tightbit._core.tensor import QuantizedTensor
from tightbit._functional.moments import Moments
from tightbit._native.formats import BY_NAME, extents_of
from tightbit._native.library import ops

Encoder = Callable[[Tensor], QuantizedTensor]
"""Quantizes with no calibration. It settles the format, the blocks and any global scale."""

_PANEL = 128
"""Columns to a call of the kernel, which is also the widest group that it can compensate."""
_GGUF_GROUP = 32
_NARROW_GROUPS = {"q2_k": 16, "q3_k": 16, "q6_k": 16}
_SUB_SCALE_ROOM = 1.1
"""Compensation widens a group's range, so GGUF's blocks of 256 leave their integers some room."""
_DAMPING = (0.8, 3.0)
"""Of the Hessian's diagonal: a constant, and a multiple of its width over the number of tokens."""
_DAMPING_TRIES = 6
_INVERSE_STRIPS = 6


class _Factors(NamedTuple):
    """Of the damped Hessian, whose inverse in `order` is `feedback.T / importance @ feedback`."""

    order: Tensor
    feedback: Tensor
    importance: Tensor


def weighted(values: Tensor, importance: Tensor, encode: Encoder) -> QuantizedTensor:
    """Searches the scales with each column's squared error weighted by its `importance`."""
    w = encode(values)
    if group := _group_of(w):
        columns = torch.arange(values.shape[1], device=values.device)
        floored = _floored(importance.to(values.device, torch.float32), 1e-3)
        _encode_panel(w, _working_copy(values), columns, floored / floored.max(), None, group)
    return w


class Compensator:
    """Quantizes the layers that read one input."""

    def __init__(self, moments: Moments) -> None:
        self._moments = moments
        self._factors: dict[int, _Factors] = {}

    def quantize(
        self, values: Tensor, encode: Encoder, searches: bool = True, corrects: bool = True
    ) -> QuantizedTensor:
        """`values` are finite, `[N, K]`, and on the device of the moments.

        Args:
            searches: If not, the scales are those that `encode` chooses.
            corrects: Whether to make up for the error that the inputs have already.
        """
        sample = encode(values[:2])
        group = _group_of(sample) if searches else 0
        in_turn = group if group <= _PANEL and sample.block != "row" else 0
        if in_turn not in self._factors:
            self._factors[in_turn] = _factorize(self._moments, in_turn or 1)
        order, feedback, importance = self._factors[in_turn]

        target = _working_copy(values)
        if corrects and (drift := self._drift(target)) is not None:
            factor = feedback.to(self._moments.operand_dtype)
            whitened = self._product(drift[:, order], factor.T).div_(importance)
            target.index_add_(1, order, self._product(whitened, factor))
        has_sub_scales = BY_NAME[sample.format].block_size > _GGUF_GROUP and searches
        start = target * _SUB_SCALE_ROOM if has_sub_scales else target
        start = start.to(values.dtype).nan_to_num()
        if group and not in_turn:
            w = weighted(start, importance[order.argsort()], encode)
        else:
            w = encode(start)

        target, importance = target[:, order].contiguous(), importance / importance.max()
        width = _PANEL - _PANEL % (in_turn or 1)
        for first in range(0, len(order), width):
            own, later = slice(first, first + width), slice(first + width, None)
            panel = target[:, own]
            _encode_panel(w, panel, order[own], importance[own], feedback[own, own], in_turn)
            target[:, later].addmm_(panel, feedback[own, later], alpha=-1)
        return w

    def _drift(self, values: Tensor) -> Tensor | None:
        """The error that these weights would leave in the outputs, times the inputs."""
        of_inputs, of_outputs = self._moments.drift, self._moments.output_drift
        if of_inputs is None:
            return of_outputs
        drift = self._product(values, of_inputs)
        return drift if of_outputs is None else drift.add_(of_outputs)

    def _product(self, a: Tensor, b: Tensor) -> Tensor:
        """For the drift, which is only an estimate. Rounding errors are fed back in float32."""
        dtype = self._moments.operand_dtype
        return (a.to(dtype) @ b.to(dtype)).float()


def _working_copy(values: Tensor) -> Tensor:
    return values.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _group_of(w: QuantizedTensor) -> int:
    """The columns that share a scale, or 0 if rows share it too."""
    if BY_NAME[w.format].has_inline_scales:
        return _NARROW_GROUPS.get(w.format, _GGUF_GROUP)
    rows, columns = extents_of(w.block)
    return 0 if rows != 1 else min(columns or w.shape[1], w.shape[1])


def _encode_panel(
    w: QuantizedTensor,
    values: Tensor,
    columns: Tensor,
    importance: Tensor,
    feedback: Tensor | None,
    group: int,
) -> None:
    ops._encode_panel(
        values, columns.int(), importance, feedback, group, *w._operands(), w._descriptor()
    )


def _floored(squares: Tensor, share: float) -> Tensor:
    """So that a column which was silent in calibration still counts for something."""
    live = squares[squares > 0]
    # The mean would be that of a few massive activations.
    return squares + share * live.median() if len(live) else torch.ones_like(squares)


def _order(squares: Tensor, group: int) -> Tensor:
    """The largest inputs first, with each group's together. A partial group stays last."""
    count = len(squares) // group
    whole, within = squares[: count * group].view(count, group).sort(descending=True, stable=True)
    groups = whole[:, 0].argsort(descending=True, stable=True)
    rest = squares[count * group :].argsort(descending=True, stable=True)
    return torch.cat([(within[groups] + groups[:, None] * group).flatten(), rest + count * group])


def _factorize(moments: Moments, group: int) -> _Factors:
    """With few tokens, the Hessian shrinks to its diagonal, and that to a constant."""
    hessian = moments.hessian()
    squares, tokens = hessian.diagonal(), max(moments.tokens, 1)
    order = _order(squares, group)
    backwards = order.flip(0)
    diagonal = _floored(squares, 0.01 + 16 / tokens)[backwards]
    roots = diagonal.sqrt()
    # With a unit diagonal, float32 suffices however uneven the inputs are.
    scaled = hessian[backwards[:, None], backwards].div_(roots).div_(roots[:, None])
    damping = _DAMPING[0] + _DAMPING[1] * len(order) / tokens
    for _ in range(_DAMPING_TRIES):
        scaled.diagonal().fill_(1 + damping)
        lower, failure = torch.linalg.cholesky_ex(scaled)
        if not failure:
            break
        damping *= 10
    else:
        raise ValueError("its inputs have no usable Hessian")
    del scaled
    upper = lower.mul_(roots[:, None]).flip(0, 1)
    pivots = upper.diagonal().clone()
    return _Factors(order, _inverse(upper.div_(pivots)), pivots.square())


def _inverse(upper: Tensor) -> Tensor:
    """Of a unit upper triangle. It is one too, so a strip of its columns needs no later row."""
    inverse = torch.eye(len(upper), dtype=upper.dtype, device=upper.device)
    step = max(-(-len(upper) // _INVERSE_STRIPS), _PANEL)
    for first in range(0, len(upper), step):
        rows, own = slice(first + step), slice(first, first + step)
        inverse[rows, own] = torch.linalg.solve_triangular(
            upper[rows, rows], inverse[rows, own], upper=True, unitriangular=True
        )
    return inverse
