"""What vLLM's fused ops share. They write to their arguments."""

import math

import torch
from torch import Tensor

from tightbit._core.checks import check_companion, check_rows
from tightbit._functional.fused import check_norm
from tightbit._native.autograd import may_be_differentiated
from tightbit._native.descriptor import describe
from tightbit._native.formats import TENSOR, Extents
from tightbit._native.library import ops
from tightbit.compat import _common
from tightbit.compat._common import ALL_CODES, FP8_CODES


def norm_static(
    op: str,
    result: Tensor,
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    scale: Tensor,
    epsilon: float,
) -> None:
    check_norm(op, "input", input, weight, "epsilon", epsilon, residual)
    format = _common.output_format(op, "result", result, input, FP8_CODES)
    _common.check_single(op, "scale", scale, input)
    run(
        op,
        (result, None, residual),
        (input, None, weight, epsilon),
        describe(format, TENSOR),
        given_scale=scale,
        rounds_sum=True,
    )


def norm_dynamic(
    op: str,
    result: Tensor,
    input: Tensor,
    weight: Tensor,
    table: Tensor,
    epsilon: float,
    scale_ub: Tensor | None,
    residual: Tensor | None,
    extents: Extents,
) -> None:
    """The norm's own arguments have been checked, and `table` comes from `scale_table`."""
    format = _common.output_format(op, "result", result, input, ALL_CODES)
    if scale_ub is not None:
        _common.check_single(op, "scale_ub", scale_ub, input)
    inputs = (input, None, weight, epsilon)
    run(op, (result, table, residual), inputs, describe(format, extents), amax_ceiling=scale_ub)


def halves(op: str, input: Tensor) -> tuple[Tensor, Tensor]:
    """The gate, and what it multiplies."""
    check_rows(op, "input", input)
    if input.shape[-1] % 2 != 0:
        raise ValueError(
            f"tightbit.{op}: input must have an even number of columns, got shape "
            f"{list(input.shape)}"
        )
    columns = input.shape[-1] // 2
    return input[..., :columns], input[..., columns:]


def scale_table(
    op: str, name: str, scale: Tensor, x: Tensor, groups: int, is_transposed: bool = False
) -> Tensor:
    """A view of `scale` with the axes of `x`, and `groups` entries for each row.

    vLLM looks at the memory alone, so a contiguous tensor may have any shape, and is filled column
    by column if `is_transposed`. Any other is written through its strides.
    """
    check_companion(op, name, scale, torch.float32, x.device)
    rows, shape = math.prod(x.shape[:-1]), [*x.shape[:-1], groups]
    _common.check_count(op, name, scale, [rows * groups])
    if scale.is_contiguous():
        return (scale.view(groups, rows).T if is_transposed else scale).view(shape)
    if list(scale.shape) not in (shape, [rows, groups]):
        raise ValueError(
            f"tightbit.{op}: {name} must be contiguous or have shape {[rows, groups]}, got shape "
            f"{list(scale.shape)} with strides {list(scale.stride())}"
        )
    return scale.view(shape)


def run(
    op: str,
    outputs: tuple[Tensor, Tensor | None, Tensor | None],
    inputs: tuple[Tensor, Tensor | None, Tensor | None, float],
    descriptor: str,
    *,
    given_scale: Tensor | None = None,
    amax_ceiling: Tensor | None = None,
    rounds_sum: bool = False,
    rounds_product: bool = True,
) -> None:
    """The outputs are codes, scales and residual, and the inputs x, up, weight and epsilon."""
    options = (descriptor, given_scale, amax_ceiling, rounds_sum, rounds_product)
    (codes, scales, residual), x = outputs, inputs[0]
    if residual is None or not may_be_differentiated(x, residual):
        _common.call_into(op, ops.fused_quantize_into.default, outputs, *inputs, *options)
        return
    # The same bits, from an op that has derivatives.
    outputs = (codes, scales, residual.detach().clone())
    _common.call_into(op, ops.fused_quantize_into.default, outputs, *inputs, *options)
    residual.add_(x)
