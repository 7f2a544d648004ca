"""The matrix product, and the account of how it will run."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from tightbit._checks import (
    as_static_scale,
    check_companion,
    check_float_dtype,
    check_floats,
    check_scale_table,
    check_table_shape,
    find_activations,
)
from tightbit._direct import direct_linear, direct_specs
from tightbit._formats import FLOAT_DTYPES, Block, check_format_block, extents_of, spec_of
from tightbit._ops import ops, public_error
from tightbit._packed import PackedWeight
from tightbit._quantize import quantize
from tightbit._tensor import QuantizedTensor, assemble

Activations = torch.Tensor | QuantizedTensor
Weight = QuantizedTensor | PackedWeight

_OP = "linear"
_BIAS = 4
"""Its place among the op's arguments."""
_linear = ops.linear.default


def linear(
    x: Activations,
    w: Weight,
    bias: torch.Tensor | None = None,
    *,
    activations: str | None = None,
    activation_block: Block | None = None,
    activation_scale: torch.Tensor | float | None = None,
    round_weights: bool = False,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """`x @ w.T + bias`, on the device of `x`.

    Args:
        x: `[..., K]` floats, or a QuantizedTensor.
        w: `[N, K]`. A PackedWeight is the fastest.
        bias: `[N]` floats.
        activations: A format to quantize a float `x` to on the fly, for the 8-bit units. With
            None, `x` is never rounded.
        activation_block: What shares a scale in that quantization. By default, the columns of one
            row that suit the weight's scales.
        activation_scale: Makes that quantization static. For NVFP4 it is the global scale.
        round_weights: Allows a faster path that rounds the weight's values to 8 bits. Weights
            that have 8 bits already are never rounded.
        out_dtype: float32, float16 or bfloat16. By default that of `x`, or bfloat16 if `x` is
            quantized.
    """
    if (
        not torch.compiler.is_compiling()
        and isinstance(w, PackedWeight)
        and isinstance(x, torch.Tensor)
        and x.layout is torch.strided
        and (bias is None or _is_float_vector(bias))
        and (activations is None or isinstance(activations, str))
        and (activation_block is None or activations is not None)
        and activation_scale is None
        and (out_dtype is None or out_dtype is x.dtype)
    ):
        if activations is not None and activation_block is not None:
            info = find_activations(_OP, activations)
            activation_block = check_format_block(_OP, info, activation_block, "activation_block")
        specs = direct_specs(w._layout, activations, activation_block)
        direct = direct_linear(x, w._buffer, specs, bias, None, round_weights)
        if direct is not None:
            return direct
    arguments = product_arguments(
        x, w, bias, activations, activation_block, activation_scale, out_dtype, round_weights
    )
    needs_grad = torch.is_grad_enabled() and (
        (isinstance(x, torch.Tensor) and x.requires_grad)
        or (bias is not None and bias.requires_grad)
    )
    try:
        if needs_grad:
            floats = _in_stored_order(x, w) if isinstance(x, torch.Tensor) else None
            out: torch.Tensor = _Product.apply(floats, w, arguments[0].detach(), *arguments[1:])
        else:
            out = _linear(*arguments)
    except RuntimeError as error:
        raise public_error(error) from None
    return out


@dataclass(frozen=True)
class Explanation:
    """How one call of `linear` would run."""

    kernel: str
    target: str
    """The instruction set."""
    configuration: str
    reason: str
    tuned: bool
    """False for the generic kernel, which is correct for every pair of operands but slow."""
    workspace_bytes: int
    measured: bool = False
    """True if `tune` found this choice, in this process or an earlier one."""

    def __str__(self) -> str:
        origin = ", chosen by tuning" if self.measured else ""
        return f"{self.kernel} on {self.target} ({self.configuration}{origin}): {self.reason}"


def explain(
    x: Activations,
    w: Weight,
    bias: torch.Tensor | None = None,
    *,
    activations: str | None = None,
    activation_block: Block | None = None,
    activation_scale: torch.Tensor | float | None = None,
    round_weights: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Explanation:
    """Which kernel and configuration the same call of `linear` would use, and why."""
    arguments = product_arguments(
        x, w, bias, activations, activation_block, activation_scale, out_dtype, round_weights
    )
    return plan(arguments).explanation()


class Plan(NamedTuple):
    """How the op sees one set of arguments."""

    choices: list[Explanation]
    """Every way to run it, in the order of its `choice` argument. The untuned choice is first."""
    measured: int | None
    """The index of the choice that tuning gives it."""
    slot: dict[str, Any]
    """Its place in the tuning table."""

    def explanation(self) -> Explanation:
        if self.measured is None:
            return self.choices[0]
        return replace(self.choices[self.measured], measured=True)


def plan(arguments: tuple[Any, ...], target: str = "") -> Plan:
    """With a target's name: only the untuned choice there, for a packed weight."""
    try:
        answer = json.loads(ops._explain(target, *arguments))
    except RuntimeError as error:
        raise public_error(error) from None
    entries = [Explanation(**entry) for entry in answer["choices"]]
    return Plan(entries, None if answer["measured"] < 0 else answer["measured"], answer["slot"])


def choices(arguments: tuple[Any, ...], target: str = "") -> list[Explanation]:
    return plan(arguments, target).choices


def run_choice(arguments: tuple[Any, ...], index: int) -> torch.Tensor:
    """Run one of `choices`, whatever the tuning."""
    try:
        out: torch.Tensor = _linear(*arguments, choice=index)
    except RuntimeError as error:
        raise public_error(error) from None
    return out


def product_arguments(
    x: Activations,
    w: Weight,
    bias: torch.Tensor | None = None,
    activations: str | None = None,
    activation_block: Block | None = None,
    activation_scale: torch.Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    round_weights: bool = False,
) -> tuple[Any, ...]:
    """The positional arguments of the native op, which checks shapes, dtypes and devices."""
    x_spec: list[int] = []
    x_scale: Any = None
    x_zero_point = x_global_scale = None
    if activations is None and (activation_block is not None or activation_scale is not None):
        raise ValueError(
            f"tightbit.{_OP}: activation_block and activation_scale need an activation format, "
            "got activations=None"
        )
    if isinstance(x, torch.Tensor):
        check_floats(_OP, "x", x)
        default_dtype = x.dtype
        x = _in_stored_order(x, w)
        if activations is not None:
            x, x_spec, x_scale = _rounding(x, w, activations, activation_block, activation_scale)
    elif not isinstance(x, QuantizedTensor):
        raise TypeError(
            f"tightbit.{_OP}: x must be a tensor or a QuantizedTensor, got {type(x).__name__}"
        )
    elif activations is not None:
        raise ValueError(
            f"tightbit.{_OP}: activations applies only to a float x, got "
            f"activations={activations!r} with x in {x.format}"
        )
    else:
        default_dtype = torch.bfloat16
        if x.column_order is not None or _has_column_order(w):
            # Another order would scatter the blocks of x.
            x = _in_stored_order(x.dequantize(), w)
    if isinstance(x, QuantizedTensor):
        x = _without_row_blocks(x) if _blocks_stop_at_batches(x.data, x.block) else x
        x_spec = x._spec()
        x, x_scale, x_zero_point, x_global_scale = x._operands()

    if out_dtype is None:
        out_dtype = default_dtype
    else:
        check_float_dtype(_OP, "out_dtype", out_dtype)
    if bias is not None:
        check_floats(_OP, "bias", bias)
        if bias.dim() != 1:
            raise ValueError(f"tightbit.{_OP}: bias must be 1-D, got shape {list(bias.shape)}")

    x_tables = (x_scale, x_zero_point, x_global_scale)
    w_spec: Sequence[int]
    w_tables: Sequence[torch.Tensor | None]
    if isinstance(w, PackedWeight):
        data, w_spec, w_tables = w._buffer, w._layout.spec, (None, None, None)
    else:
        data, *w_tables = _checked_weight(w)._operands()
        w_spec = w._spec()
    return (x, x_spec, data, w_spec, bias, out_dtype, *x_tables, *w_tables, round_weights)


def _is_float_vector(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.layout is torch.strided
        and value.dtype in FLOAT_DTYPES
        and value.dim() == 1
    )


def _checked_weight(w: object) -> QuantizedTensor:
    if not isinstance(w, QuantizedTensor):
        raise TypeError(
            f"tightbit.{_OP}: w must be a QuantizedTensor or a PackedWeight, got {type(w).__name__}"
        )
    if w.data.dim() != 2:
        raise ValueError(f"tightbit.{_OP}: w must be 2-D, got shape {list(w.shape)}")
    return w


def _has_column_order(w: object) -> bool:
    if isinstance(w, PackedWeight):
        return w._layout.column_order_offset is not None
    return isinstance(w, QuantizedTensor) and w.column_order is not None


def _in_stored_order(x: torch.Tensor, w: Weight) -> torch.Tensor:
    """`x`, with its columns in the order of the weight's codes."""
    order = w._column_order() if isinstance(w, PackedWeight) else _checked_weight(w).column_order
    # The op reports a mismatch.
    if order is None or x.shape[-1:] != order.shape or x.device != order.device:
        return x
    if not isinstance(w, PackedWeight):
        # Only `pack` has checked the values, and an index out of range would be fatal on a GPU.
        order = order.clamp(0, order.shape[0] - 1)
    return x.index_select(-1, order)


def _rounding(
    x: torch.Tensor, w: Weight, activations: str, block: Block | None, scale: Any
) -> tuple[Activations, list[int], Any]:
    """`x`, its spec and its static scale, for quantization on the fly."""
    info = find_activations(_OP, activations)
    if scale is not None:
        scale = as_static_scale(_OP, "activation_scale", scale, info, x)
        if info.has_global_scale:
            check_companion(_OP, "activation_scale", scale, torch.float32, x.device)
        else:
            check_scale_table(_OP, "activation_scale", scale, info, x.device)
    if block is None:
        return x, [info.id], scale
    block = check_format_block(_OP, info, block, "activation_block")
    if scale is not None and not info.has_global_scale:
        check_table_shape(_OP, "activation_scale", scale, x.shape, block)
    if _blocks_stop_at_batches(x, block):
        return quantize(x, activations, block=block, scale=scale), [], None
    return x, spec_of(info, block), scale


def _blocks_stop_at_batches(x: torch.Tensor, block: Block) -> bool:
    """Whether folding the leading axes into rows, as the op does, would move the blocks."""
    rows = extents_of(block)[0]
    return rows > 1 and x.dim() > 2 and x.shape[-2] % rows != 0


def _without_row_blocks(x: QuantizedTensor) -> QuantizedTensor:
    """The same values, with each scale repeated for every row of its block."""
    rows, columns = extents_of(x.block)
    owners = torch.arange(x.data.shape[-2], device=x.device) // rows
    parts = x._tensors()
    for name in ("scale", "zero_point"):
        if name in parts:
            parts[name] = parts[name].index_select(-2, owners)
    return assemble(x.format, (1, columns), parts)


class _Product(torch.autograd.Function):
    """Gradients to a float `x` and to the bias. Rounding `x` counts as the identity."""

    @staticmethod
    def forward(ctx: Any, floats: torch.Tensor | None, w: Weight, *arguments: Any) -> torch.Tensor:
        """The gradient goes to `floats`, since the op's own `x` may be its codes already."""
        bias = arguments[_BIAS]
        ctx.weight = w
        ctx.x_dtype = None if floats is None else floats.dtype
        ctx.bias_dtype = None if bias is None else bias.dtype
        out: torch.Tensor = _linear(*arguments)
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grads: list[torch.Tensor | None] = [None] * len(ctx.needs_input_grad)
        if ctx.needs_input_grad[0]:
            w = ctx.weight.unpack() if isinstance(ctx.weight, PackedWeight) else ctx.weight
            grads[0] = (grad @ w._stored_values(grad.dtype)).to(ctx.x_dtype)
        if ctx.needs_input_grad[2 + _BIAS]:
            rows = grad.unsqueeze(0).flatten(end_dim=-2)
            grads[2 + _BIAS] = rows.sum(0, dtype=torch.float32).to(ctx.bias_dtype)
        return tuple(grads)
