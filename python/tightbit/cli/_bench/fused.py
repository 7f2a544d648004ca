"""What a `quantize` case computes: by tightbit, and in plain torch for its compiler to fuse."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tightbit import QuantizedTensor, rms_norm_quantize, silu_mul_quantize
from tightbit._native.formats import BY_NAME
from tightbit.cli._bench.plan import ADD_NORM, NORM, SILU, STATIC, Case, Operand

_EPSILON = 1e-6
_STATIC_SCALE = 0.0625
_LEAST_SCALE = 2.0**-126


class Output(NamedTuple):
    codes: QuantizedTensor
    residual: Tensor | None = None


def input_count(case: Case) -> int:
    """The tensors of the case's shape that it reads."""
    return 2 if case.fused_op in (ADD_NORM, SILU) else 1


def ours(case: Case, device: torch.device) -> Callable[[list[Tensor]], Output]:
    operand, weight = case.pair.w, _weight(case, device)
    format, block, scale = operand.format, operand.block, _given_scale(operand, device)
    options: dict[str, Any] = {"block": block, "scale": scale}

    def run(inputs: list[Tensor]) -> Output:
        x, other = inputs[0], inputs[-1]
        if case.fused_op == NORM:
            return Output(
                rms_norm_quantize(x, weight, format, eps=_EPSILON, residual=None, **options)
            )
        if case.fused_op == ADD_NORM:
            return Output(
                *rms_norm_quantize(x, weight, format, eps=_EPSILON, residual=other, **options)
            )
        if case.fused_op == SILU:
            return Output(silu_mul_quantize(x, other, format, **options))
        return Output(operand.quantize(x))

    return run


def compiled(case: Case, device: torch.device) -> Callable[[list[Tensor]], Output]:
    """For an FP8 format. It is compiled on its first call, for this shape alone."""
    operand, weight = case.pair.w, _weight(case, device)
    dtype, given = BY_NAME[operand.format].data_dtype, _given_scale(operand, device)
    top = torch.finfo(dtype).max
    rows, columns = case.shape
    width = columns if isinstance(operand.block, str) else operand.block[1]

    def plain(x: Tensor, other: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        values, residual = x.float(), None
        if case.fused_op == ADD_NORM:
            values = values + other
            residual = values.to(x.dtype)
        if case.fused_op in (NORM, ADD_NORM):
            values = values * (values.square().mean(-1, keepdim=True) + _EPSILON).rsqrt() * weight
        elif case.fused_op == SILU:
            values = functional.silu(values) * other
        values = values.view(rows, -1, width)
        scale = given
        if scale is None:
            axes = (0, 1, 2) if operand.block == "tensor" else (2,)
            scale = (values.abs().amax(axes, keepdim=True) / top).clamp(min=_LEAST_SCALE)
        codes = (values / scale).clamp(-top, top).to(dtype).view(rows, columns)
        return codes, scale[..., 0] if given is None else None, residual

    # Every case has the same code, and the compiler gives up on code that it has seen too often.
    torch.compiler.reset()
    fused = torch.compile(plain, fullgraph=True, dynamic=False)

    def run(inputs: list[Tensor]) -> Output:
        data, chosen, residual = fused(inputs[0], inputs[-1])
        scale = given if chosen is None else chosen
        codes = QuantizedTensor(operand.format, case.shape, data, scale, block=operand.block)
        return Output(codes, residual)

    return run


def _weight(case: Case, device: torch.device) -> Tensor:
    return torch.linspace(0.5, 1.5, case.shape[1]).to(device, torch.bfloat16)


def _given_scale(operand: Operand, device: torch.device) -> Tensor | None:
    return torch.tensor(_STATIC_SCALE, device=device) if operand.variant == STATIC else None
