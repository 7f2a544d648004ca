"""A linear layer on a packed weight."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tightbit._core.checks import check_flags
from tightbit._core.packed import Weight, quantized_of
from tightbit._core.tensor import QuantizedTensor
from tightbit._functional.auto import AUTO
from tightbit._functional.linear import linear
from tightbit._functional.quantize import quantize
from tightbit._native.formats import Block, find_format
from tightbit._native.linear import run_linear
from tightbit.nn import _defaults
from tightbit.nn._arguments import checked_activations, checked_operands
from tightbit.nn._autocast import autocast, may_autocast
from tightbit.nn._float_layers import float_weight
from tightbit.nn._module import QuantizedModule
from tightbit.nn._offload import fetch
from tightbit.nn._storage import Request, Storage
from tightbit.nn._weight import QuantizedWeight, parameter_of

LAYER_OPTIONS: dict[str, Any] = {
    "activations": AUTO,
    "activation_block": None,
    "activation_scale": None,
    "round_weights": False,
}
"""With their defaults."""

_OP = "nn.Linear"


class Linear(QuantizedModule, torch.nn.Linear):
    """`x @ weight.T + bias`, with a weight that stays quantized.

    `.to(dtype)` leaves the codes as they are, and `.to(device)` packs them for that device.
    `state_dict`, pickles and copies hold the standard layout, never the packed one. The weight
    is packed for its activations, so to change those, make a new layer from `weight`.

    Args:
        weight: `[out_features, in_features]`.
        bias: `[out_features]` floats, on the weight's device.
        activations: A format to quantize the input to, None to leave it as it is, or "auto" for
            a choice by format and device. The attribute of this name holds the outcome, which is
            still "auto" where the size of each call decides.
        activation_block: What shares a scale, whenever the input is quantized.
        activation_scale: One number, which makes that quantization static. For NVFP4 it is the
            global scale.
        round_weights: As for `tightbit.linear`.
        dtype: That in which `weight` gives its values. By default that of a given layer's weight,
            or else of the bias, or else torch's default.
    """

    _op = _OP
    weight: QuantizedWeight

    def __init__(
        self,
        weight: Weight | Tensor,
        bias: Tensor | None = None,
        *,
        activations: str | None = AUTO,
        activation_block: Block | None = None,
        activation_scale: Tensor | float | None = None,
        round_weights: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        advice = ". For a float layer, use from_float()"
        standard, bias, dtype = checked_operands(_OP, weight, bias, dtype, advice, axes=2)
        options = (activations, activation_block, activation_scale, round_weights)
        self._adopt(standard, dtype, True, *options)
        self.bias = bias  # type: ignore[assignment]

    @classmethod
    def _holding(
        cls, weight: QuantizedTensor, dtype: torch.dtype, packs: bool, **options: Any
    ) -> Linear:
        """With no bias. Unless it `packs`, it keeps the given tensors until `_pack`."""
        layer = cls.__new__(cls)
        layer._adopt(weight, dtype, packs, **options)
        return layer

    def _adopt(
        self,
        weight: QuantizedTensor,
        dtype: torch.dtype,
        packs: bool,
        activations: str | None = AUTO,
        activation_block: Block | None = None,
        activation_scale: Tensor | float | None = None,
        round_weights: bool = False,
    ) -> None:
        check_flags(_OP, round_weights=round_weights)
        block, scale = checked_activations(
            _OP, activations, activation_block, activation_scale, weight
        )
        self._start(Storage.of(weight, Request(activations, block), scale, packs), dtype)
        self.out_features, self.in_features = weight.shape
        self.round_weights = round_weights
        self.register_parameter("bias", None)

    def _options(self) -> dict[str, Any]:
        """Those that it was made with, unless they are the defaults."""
        storage = self._weight._storage
        if storage.scale is not None and storage.scale.is_meta:
            storage = fetch(self, "weight")._storage  # type: ignore[attr-defined]
        request = storage.request or Request()
        options = {
            "activations": request.activations,
            "activation_block": request.block,
            "activation_scale": None if storage.scale is None else storage.scale.item(),
            "round_weights": self.round_weights,
        }
        return {name: value for name, value in options.items() if value != LAYER_OPTIONS[name]}

    @classmethod
    def from_float(
        cls,
        module: torch.nn.Module,
        format: str,
        *,
        block: Block | None = None,
        symmetric: bool = True,
        scale_rule: str | None = None,
        activations: str | None = AUTO,
        activation_block: Block | None = None,
        activation_scale: Tensor | float | None = None,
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
        rule = _defaults.choose_scale_rule(find_format(f"{_OP}.from_float", format), scale_rule)
        layer = cls(
            quantize(values, format, block=block, symmetric=symmetric, scale_rule=rule),
            getattr(module, "bias", None),
            activations=activations,
            activation_block=activation_block,
            activation_scale=activation_scale,
            round_weights=round_weights,
            dtype=values.dtype,
        )
        return layer.train(module.training)

    @property
    def activations(self) -> str | None:
        return self._weight._activations[0]

    @property
    def activation_block(self) -> Block | None:
        return self._weight._activations[1]

    @property
    def activation_scale(self) -> Tensor | None:
        scale: Tensor | None = self._weight._activation_scale
        return scale

    def forward(self, input: Tensor | QuantizedTensor) -> Tensor:
        x = input
        # As attributes these are slow to find.
        parameters = self._parameters
        weight = parameters.get("weight")
        if type(weight) is not QuantizedWeight:
            # Pruning, a parametrization or `functional_call` has put other values in its place.
            if weight is not None and weight.element_size() == 1:
                raise ValueError(f"tightbit.{_OP}: weight holds bare codes: use load_state_dict")
            return torch.nn.functional.linear(x, self.weight, self.bias)  # type: ignore[arg-type]
        if not isinstance(x, Tensor):
            if isinstance(x, torch.fx.Proxy):
                return torch.nn.functional.linear(x, self.weight, self.bias)
            return linear(x, quantized_of(weight), self.bias, round_weights=self.round_weights)
        compiles = is_compiling()
        if compiles or may_autocast():
            x = autocast(x)
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        if not compiles and (cached := weight._storage.calls.get(self.round_weights)):
            buffer, descriptor, scale = cached
            return run_linear(x, buffer, descriptor, bias, scale)
        activations, block = weight._activations
        return linear(
            x,
            quantized_of(weight),
            bias,
            activations=activations,
            activation_block=block,
            activation_scale=None if activations is None else weight._activation_scale,
            round_weights=self.round_weights,
        )

    def extra_repr(self) -> str:
        sizes = super().extra_repr()
        if not isinstance(weight := self._parameters.get("weight"), QuantizedWeight):
            return sizes
        return (
            f"{sizes}, format={weight.format!r}, block={weight.block!r}, "
            f"activations={self.activations!r}"
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_migrated(state) if "_wanted_activations" in state else state)


def _migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """A pickle from before the weight was a parameter."""
    state = dict(stored)
    request = Request(state.pop("_wanted_activations"), state.pop("_wanted_block"))
    buffers = state["_buffers"]
    storage = Storage.of(state.pop("weight"), request, buffers["_scale"])
    bias = state["_parameters"].get("bias")
    weight = parameter_of(storage, torch.float32 if bias is None else bias.dtype)
    own = {"_packed", "_scale"}
    return state | {
        "_parameters": {"weight": weight, **state["_parameters"]},
        "_buffers": {name: tensor for name, tensor in buffers.items() if name not in own},
        "_non_persistent_buffers_set": state["_non_persistent_buffers_set"] - own,
    }
