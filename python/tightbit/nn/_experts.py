"""The experts of a mixture, as one module."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module

from tightbit._core.checks import check_flags, check_tensor
from tightbit._core.packed import Weight
from tightbit._functional.activation import Activation, ActivationLike, as_activation
from tightbit._functional.moe import GroupedProduct, run_moe
from tightbit._native.formats import Block
from tightbit.nn._arguments import checked_bias
from tightbit.nn._autocast import autocast
from tightbit.nn._float_experts import FloatExperts, float_experts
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

    @staticmethod
    def from_float(
        module: torch.nn.Module,
        format: str,
        *,
        block: Block | None = None,
        symmetric: bool = True,
        scale_rule: str | None = None,
        activations: str | None = "auto",
        activation_block: Block | None = None,
    ) -> Experts:
        """Quantize a module of transformers' experts. The two share their biases.

        The module is run to see what it computes, and the result is called as it is. The options
        are those of `GroupedLinear.from_float`.
        """
        op = f"{_OP}.from_float"
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"tightbit.{op}: module must be a Module, got {type(module).__name__}")
        try:
            floats = float_experts(module)
        except ValueError as error:
            raise ValueError(f"tightbit.{op}: {error}") from None
        layers = [
            GroupedLinear.from_float(
                floats.stack(module, name),
                format,
                block=block,
                symmetric=symmetric,
                scale_rule=scale_rule,
                activations=activations,
                activation_block=activation_block,
            )
            for name in floats.shapes
        ]
        return standing_in(floats, layers, floats.biases(module)).train(module.training)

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


class BatchedExperts(Experts):
    """Without routing, it is called as Llama 4 calls its experts: with a batch for each expert.

    Of those `[E * T, H]` rows, a token's is weighted already, and is zero for the experts that it
    did not choose. Those rows are skipped. Pickles name this class.
    """

    takes_routing = True

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor | None = None,
        top_k_weights: Tensor | None = None,
        *,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        if top_k_index is not None or top_k_weights is not None:
            ids = check_tensor(_OP, "top_k_index", top_k_index)
            weights = check_tensor(_OP, "top_k_weights", top_k_weights)
            return super().forward(hidden_states, ids, weights, out_dtype=out_dtype)
        places = self._buffers["expert_map"]
        count = self.num_experts if places is None else len(places)
        x = check_tensor(_OP, "hidden_states", hidden_states).flatten(end_dim=-2)
        is_chosen = x.any(-1).view(count, -1)
        ids = torch.arange(count, device=x.device)[:, None].where(is_chosen, -1).view(-1, 1)
        return super().forward(x, ids, x.new_ones(ids.shape), out_dtype=out_dtype)


def standing_in(
    floats: FloatExperts,
    layers: Sequence[GroupedLinear],
    biases: Sequence[Tensor],
    expert_map: Sequence[int] | None = None,
) -> Experts:
    """`layers` are the module's two stacks, or gate, up and down. They are given its `biases`."""
    *first, down = layers
    activation = activation_for(floats, is_pair=len(first) == 2)
    if len(first) == 2 and biases:
        biases = [*(part.contiguous() for part in floats.split(biases[0])), biases[1]]
    for layer, bias in zip(layers, biases, strict=False):
        layer.bias = checked_bias(_OP, bias, layer.weight._storage.weight)
    kind = BatchedExperts if floats.is_batched else Experts
    gate_up = first[0] if len(first) == 1 else (first[0], first[1])
    return kind(
        gate_up, down, activation=activation, weights_input=floats.is_batched, expert_map=expert_map
    )


def activation_for(floats: FloatExperts, is_pair: bool) -> ActivationLike:
    """The products of a separate gate and up are set side by side."""
    if not (is_pair and floats.is_interleaved):
        return floats.activation
    if not isinstance(floats.activation, Activation):
        raise ValueError("gate and up must be quantized alike for the model's own activation")
    return dataclasses.replace(floats.activation, gate="first_half")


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
