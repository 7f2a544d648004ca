"""A linear layer on a packed weight."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tightbit import _auto, _state
from tightbit._checks import (
    as_tensor,
    check_companion,
    check_flags,
    check_floats,
    check_rounding_options,
    check_whole_units,
    find_activations,
)
from tightbit._direct import direct_linear, direct_specs
from tightbit._float_layers import float_weight
from tightbit._formats import (
    FLOAT_DTYPES,
    Block,
    check_block,
    check_format_block,
    find_format,
)
from tightbit._linear import linear
from tightbit._module import QuantizedModule, check_device
from tightbit._packed import PackedWeight, Weight, check_weight, pack
from tightbit._quantize import quantize
from tightbit._tensor import QuantizedTensor

_OP = "nn.Linear"
_AUTO = "auto"
_STATIC_SCALE = "activation_scale"
# Several times as quick as asking about one kind of device, but private.
_may_autocast = getattr(torch._C, "_is_any_autocast_enabled", lambda: True)


class Linear(QuantizedModule):
    """`x @ weight.T + bias`, with a weight that stays quantized.

    `.to(dtype)` changes only the bias, and `.to(device)` packs the weight for that device.
    `state_dict`, pickles and copies hold the standard layout, never the packed one. The weight
    is packed for its activations, so to change those, make a new layer from `weight`.

    Args:
        weight: `[out_features, in_features]`.
        bias: `[out_features]` floats, on the weight's device.
        activations: A format to quantize the input to, None to leave it as it is, or "auto" for
            a choice by format and device. The attribute of this name holds the outcome.
        activation_block: What shares a scale, whenever the input is quantized.
        activation_scale: One number, which makes that quantization static. For NVFP4 it is the
            global scale.
        round_weights: As for `tightbit.linear`.
    """

    _op = _OP
    bias: torch.nn.Parameter | None
    _scale: torch.Tensor | None
    _packed: torch.Tensor

    def __init__(
        self,
        weight: Weight,
        bias: torch.Tensor | None = None,
        *,
        activations: str | None = _AUTO,
        activation_block: Block | None = None,
        activation_scale: torch.Tensor | float | None = None,
        round_weights: bool = False,
    ) -> None:
        super().__init__()
        check_weight(_OP, "weight", weight, ". For a float layer, use from_float()")
        check_flags(_OP, round_weights=round_weights)
        self.out_features, self.in_features = weight.shape
        self.round_weights = round_weights
        block, scale = _checked_rounding(activations, activation_block, activation_scale, weight)
        self._wanted_activations = activations
        self._wanted_block = block
        self.register_parameter("bias", _checked_bias(bias, weight))
        # As buffers, these are counted in a model's size and stay in place under CUDA graphs.
        self.register_buffer("_scale", scale, persistent=False)
        self.register_buffer("_packed", None, persistent=False)
        self._hold(weight)

    @classmethod
    def from_float(
        cls,
        module: torch.nn.Module,
        format: str,
        *,
        block: Block | None = None,
        symmetric: bool = True,
        scale_rule: str | None = None,
        activations: str | None = _AUTO,
        activation_block: Block | None = None,
        activation_scale: torch.Tensor | float | None = None,
        round_weights: bool = False,
    ) -> Linear:
        """Quantize a `torch.nn.Linear` or a transformers `Conv1D`. The two share their bias.

        `block`, `symmetric` and `scale_rule` are those of `tightbit.quantize`. By default the rule
        is "mse" for formats of fewer than 8 bits, and otherwise "absmax".
        """
        values = float_weight(module)
        if values is None:
            raise TypeError(
                f"tightbit.{_OP}.from_float: module must be a torch.nn.Linear or a Conv1D, got "
                f"{type(module).__name__}"
            )
        check_device(_OP, values.device)
        rule = _auto.choose_scale_rule(find_format(f"{_OP}.from_float", format), scale_rule)
        layer = cls(
            quantize(values, format, block=block, symmetric=symmetric, scale_rule=rule),
            getattr(module, "bias", None),
            activations=activations,
            activation_block=activation_block,
            activation_scale=activation_scale,
            round_weights=round_weights,
        )
        return layer.train(module.training)

    @property
    def weight(self) -> PackedWeight:
        return PackedWeight(self._packed, self._layout)

    @property
    def activations(self) -> str | None:
        return self._layout.activations

    @property
    def activation_block(self) -> Block | None:
        return self._block

    @property
    def activation_scale(self) -> torch.Tensor | None:
        return self._scale

    def forward(self, input: torch.Tensor | QuantizedTensor) -> torch.Tensor:
        x = input
        if not isinstance(x, Tensor):
            return self._general_forward(x)
        if is_compiling():
            return self._general_forward(_autocast(x))
        if _may_autocast():
            x = _autocast(x)
        # As attributes these are slow to find. A parametrized or pruned bias is only that.
        buffers, parameters = self._buffers, self._parameters
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        out = direct_linear(
            x, buffers["_packed"], self._specs, bias, buffers["_scale"], self.round_weights
        )
        return self._general_forward(x) if out is None else out

    def extra_repr(self) -> str:
        weight = self.weight
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={weight.format!r}, block={weight.block!r}, "
            f"activations={self.activations!r}"
        )

    def _general_forward(self, x: torch.Tensor | QuantizedTensor) -> torch.Tensor:
        rounds = self.activations is not None and not isinstance(x, QuantizedTensor)
        return linear(
            x,
            self.weight,
            self.bias,
            activations=self.activations if rounds else None,
            activation_block=self.activation_block if rounds else None,
            activation_scale=self._scale if rounds else None,
            round_weights=self.round_weights,
        )

    def _hold(self, weight: Weight) -> None:
        """Take this weight, and settle all that depends on its device."""
        check_device(_OP, weight.device)
        activations, block = self._wanted_activations, self._wanted_block
        static = self._scale is not None
        if activations == _AUTO:
            activations = _auto.choose_activations(weight)
            if block is None and not static:
                block = _auto.choose_activation_block(weight)
        if isinstance(weight, PackedWeight) and weight._layout.activations != activations:
            weight = weight.unpack()
        if isinstance(weight, QuantizedTensor):
            weight = pack(weight, activations=activations)
        self._packed, self._layout = weight._buffer, weight._layout
        self._block = None if activations is None else block
        self._specs = direct_specs(self._layout, activations, self._block)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Linear:
        """Behind `to`, `cuda`, `half` and the like. Of `fn`, the buffers take only the device."""
        device = fn(self._packed.new_empty(0)).device
        if device != self._packed.device:
            check_device(_OP, device)
            self._hold(self.weight.unpack().to(device))
            if self._scale is not None:
                self._scale = self._scale.to(device)
        self._apply_to_parameters(fn, recurse)
        return self

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        for derived in ("_layout", "_specs", "_block"):
            del state[derived]
        state["_buffers"] = self._buffers | {"_packed": None}
        return state | {"weight": self.weight.unpack()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "weight"})
        self._hold(state["weight"])

    def _entries(self) -> dict[str, torch.Tensor]:
        entries = _state.entries_of(self.weight.unpack())
        return entries if self._scale is None else entries | {_STATIC_SCALE: self._scale}

    def _keys(self) -> list[str]:
        keys = _state.keys_of(self.weight)
        return keys if self._scale is None else [*keys, _STATIC_SCALE]

    def _load(self, entries: dict[str, torch.Tensor]) -> None:
        device = self._packed.device
        weight = _state.weight_from(entries, self.weight).to(device)
        scale = entries.get(_STATIC_SCALE)
        if scale is not None:
            self._scale = _checked_scale(scale.to(device, copy=True), device)
        self._hold(weight)


def _autocast(x: torch.Tensor) -> torch.Tensor:
    kind = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind) and x.dtype in FLOAT_DTYPES:
        return x.to(torch.get_autocast_dtype(kind))
    return x


def _checked_bias(bias: torch.Tensor | None, weight: Weight) -> torch.nn.Parameter | None:
    if bias is None:
        return None
    check_floats(_OP, "bias", bias)
    check_companion(_OP, "bias", bias, bias.dtype, weight.device)
    if bias.shape != weight.shape[:1]:
        raise ValueError(
            f"tightbit.{_OP}: bias must have shape [{weight.shape[0]}], got {list(bias.shape)}"
        )
    if isinstance(bias, torch.nn.Parameter):
        return bias
    return torch.nn.Parameter(bias.detach(), requires_grad=bias.requires_grad)


def _checked_rounding(
    activations: str | None,
    block: Block | None,
    scale: object,
    weight: Weight,
) -> tuple[Block | None, torch.Tensor | None]:
    check_rounding_options(_OP, activations, block, scale)
    if activations not in (None, _AUTO):
        info = find_activations(_OP, activations, "activations, unless 'auto' or None,")
        check_whole_units(_OP, info, weight.shape)
        if block is not None:
            check_format_block(_OP, info, block, "activation_block")
        if scale is not None and info.has_global_scale:
            return None, _checked_scale(scale, weight.device)
        if scale is not None and info.scale_dtype != torch.float32:
            raise ValueError(
                f"tightbit.{_OP}: activation_scale needs FP8, int8 or nvfp4 activations, got "
                f"activations={activations!r}"
            )
    if block is not None:
        block = check_block(_OP, block, "activation_block")
    if scale is None:
        return block, None
    if block not in (None, "tensor"):
        raise ValueError(
            f"tightbit.{_OP}: activation_scale covers the whole input, got "
            f"activation_block={block!r}"
        )
    return block, _checked_scale(scale, weight.device)


def _checked_scale(value: object, device: torch.device) -> torch.Tensor:
    value = as_tensor(_OP, _STATIC_SCALE, value, torch.float32, device)
    scale = check_companion(_OP, _STATIC_SCALE, value, torch.float32, device)
    if scale.numel() != 1:
        raise ValueError(
            f"tightbit.{_OP}: activation_scale must be one number, got shape {list(scale.shape)}"
        )
    return scale.detach()
