"""The experts of a mixture, as one module."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module

from tightbit._core.checks import check_flags, check_tensor
from tightbit._core.packed import Weight
from tightbit._functional.activation import Activation, ActivationLike, as_activation
from tightbit._functional.moe import GroupedProduct, run_moe
from tightbit.nn._autocast import autocast
from tightbit.nn._grouped import GroupedLinear

Part = GroupedLinear | Weight | Tensor

_OP = "nn.Experts"


class Experts(torch.nn.Module):
    """`tightbit.moe` as a layer, which is called as transformers calls its own experts.

    Its children are `gate_up_proj`, or `gate_proj` and `up_proj`, and `down_proj`.

    Args:
        gate_up: A `GroupedLinear` or its weight, or a pair of those for gate and up.
        down: Likewise.
        activation, weights_input: As for `tightbit.moe`.
        expert_map: For each id, its place in the stacks, or -1.
    """

    down_proj: GroupedLinear

    def __init__(
        self,
        gate_up: Part | tuple[Part, Part],
        down: Part,
        *,
        activation: ActivationLike = "silu",
        weights_input: bool = False,
        expert_map: Sequence[int] | Tensor | None = None,
    ) -> None:
        super().__init__()
        check_flags(_OP, weights_input=weights_input)
        parts = gate_up if isinstance(gate_up, (tuple, list)) else (gate_up,)
        if len(parts) not in (1, 2):
            raise ValueError(f"tightbit.{_OP}: gate_up must be one stack or two, got {len(parts)}")
        self._first = ("gate_up_proj",) if len(parts) == 1 else ("gate_proj", "up_proj")
        layers = [p if isinstance(p, GroupedLinear) else GroupedLinear(p) for p in (*parts, down)]
        for name, layer in zip((*self._first, "down_proj"), layers, strict=True):
            self.add_module(name, layer)
        self.activation = as_activation(_OP, activation)
        self.weights_input = weights_input
        self.num_experts = self.down_proj.num_experts
        _check_shapes(layers, self.activation)
        places = None if expert_map is None else _checked_map(expert_map, self.num_experts)
        device = self.down_proj.weight.device
        self.register_buffer("expert_map", None if places is None else places.to(device))

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        *,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        x = autocast(check_tensor(_OP, "hidden_states", hidden_states))
        first = [_product_of(self._modules[name]) for name in self._first]
        second = _product_of(self._modules["down_proj"])
        routing = (top_k_index, top_k_weights, self._buffers["expert_map"], self.weights_input)
        return run_moe(x, first, self.activation, second, self.num_experts, *routing, out_dtype)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, weights_input={self.weights_input}"


def _product_of(layer: torch.nn.Module | None) -> GroupedProduct:
    """The layer's operands, unless a hook or a wrapper needs the layer to be called."""
    assert layer is not None
    if (
        type(layer) is GroupedLinear
        and not (layer._forward_hooks or layer._forward_pre_hooks or "forward" in layer.__dict__)
        and not (layer._backward_hooks or layer._backward_pre_hooks)
        and not (torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)
        and (projection := layer._projection()) is not None
    ):
        return projection
    return layer


def _check_shapes(layers: Sequence[GroupedLinear], activation: object) -> None:
    *first, down = layers
    fits = len({(layer.in_features, layer.out_features) for layer in first}) == 1
    fits = fits and all(layer.num_experts == down.num_experts for layer in first)
    if isinstance(activation, Activation):
        rows = first[0].out_features * len(first)
        fits = fits and rows == down.in_features * (1 if activation.gate is None else 2)
    if not fits:
        shapes = " and ".join(str(list(layer.weight.shape)) for layer in first)
        raise ValueError(
            f"tightbit.{_OP}: gate_up must be [E, 2 * I, H], or [E, I, H] without a gate, and down "
            f"[E, N, I], got {shapes} for gate_up and {list(down.weight.shape)} for down"
        )


def _checked_map(expert_map: Sequence[int] | Tensor, experts: int) -> Tensor:
    places = torch.as_tensor(expert_map, device="cpu")
    is_vector = places.dim() == 1 and places.dtype in (torch.int32, torch.int64)
    if not is_vector or not ((places >= -1) & (places < experts)).all():
        raise ValueError(
            f"tightbit.{_OP}: expert_map must be a vector of integers from -1 to {experts - 1}, "
            f"got {expert_map!r}"
        )
    return places.to(torch.int32, copy=True)
