"""A gated MLP: `down(activation(gate(x)) * up(x))`."""

import re
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module

from tightbit._functional.activation import FUNCTIONS, Activation
from tightbit._models.blocks.norm import Norm
from tightbit._models.blocks.probe import Refusal, StandIn, probes, proving, run
from tightbit._models.blocks.products import Arguments, Products, find_layers, fused_linear
from tightbit.nn._experts import Experts
from tightbit.nn._linear import Linear

_GATE_UP = ("gate_proj up_proj", "gate_up_proj")
_FEW_TOKENS = 16
_MOST_TOKENS = 3072
_TENSOR_SCALE = re.compile(r"x_block=0x|activations=nvfp4")
"""In a descriptor: a scale of the activations may depend on all tokens."""


def looks_like_mlp(module: Module) -> bool:
    children = module._modules.keys()
    has_names = any({*names.split(), "down_proj"} <= children for names in _GATE_UP)
    return has_names and not isinstance(module, Experts)


def mlp_layers(module: Module) -> tuple[list[Linear], list[Linear]]:
    return find_layers(module, *_GATE_UP), find_layers(module, "down_proj")


class Mlp:
    def __init__(
        self,
        module: Module,
        dtype: torch.dtype,
        axes: int,
        norm: Norm | None = None,
        output_norm: Norm | None = None,
        residual_scale: float = 1.0,
    ) -> None:
        """Proves it. A decoder layer gives the steps on either side."""
        gate_up, down = mlp_layers(module)
        fitting = list(map(Activation, FUNCTIONS))
        with proving():
            for probe in probes(dtype, axes):
                firsts = [StandIn(probe.rows(layer.out_features)) for layer in gate_up]
                second = StandIn(probe.rows(down[0].out_features))
                stand_ins = dict[Module, Module](
                    zip(gate_up + down, [*firsts, second], strict=True)
                )
                x = probe.rows(gate_up[0].in_features)
                probe.check("its output", run(probe.copy(module, stand_ins), x), second.output)
                for first in firsts:
                    probe.check("the input of a projection", first.input, x)
                projected = torch.cat([first.output for first in firsts], -1)
                while True:
                    try:
                        probe.check("its activation", second.input, fitting[0](projected))
                        break
                    except Refusal:
                        del fitting[0]
                        if not fitting:
                            raise
        first_step = partial(Products, gate_up, norm=norm)
        second_step = partial(
            Products, down, output_norm=output_norm, residual_scale=residual_scale
        )
        self._for_few = first_step(activation=fitting[0]), second_step()
        self._for_many = first_step(), second_step(input_activation=fitting[0])

    def operands(self, x: Tensor) -> list[Arguments]:
        """For many tokens on a GPU, the pass that quantizes the activation also computes it."""
        has_many = x.is_cuda and x.numel() > _FEW_TOKENS * x.shape[-1]
        return [each.arguments(x) for each in (self._for_many if has_many else self._for_few)]

    def __call__(self, x: Tensor) -> Tensor:
        return run_mlp(x, self.operands(x), adds_input=False)


def run_mlp(x: Tensor, operands: list[Arguments], adds_input: bool) -> Tensor:
    """A long prompt goes in pieces, to bound the memory between the products."""
    (first, second), width = operands, x.shape[-1]

    def of_rows(rows: Tensor) -> Tensor:
        hidden = fused_linear(rows, *first, None)
        out: Tensor = fused_linear(hidden, *second, rows if adds_input else None)
        return out

    if x.numel() <= _MOST_TOKENS * width or _TENSOR_SCALE.search(first[1] + second[1]):
        return of_rows(x)
    pieces = x.reshape(-1, width).tensor_split(-(-x.numel() // (_MOST_TOKENS * width)))
    return torch.cat(list(map(of_rows, pieces))).view(*x.shape[:-1], -1)
