"""A gated MLP: `down(activation(gate(x)) * up(x))`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tightbit._functional.activation import FUNCTIONS, Activation
from tightbit._models.blocks.probe import Refusal, StandIn, probes, proving, run
from tightbit._models.blocks.products import Products, find_layers, fused_linear
from tightbit.nn._experts import Experts
from tightbit.nn._linear import Linear

_GATE_UP = ("gate_proj up_proj", "gate_up_proj")


def looks_like_mlp(module: Module) -> bool:
    children = module._modules.keys()
    has_names = any({*names.split(), "down_proj"} <= children for names in _GATE_UP)
    return has_names and not isinstance(module, Experts)


def mlp_layers(module: Module) -> tuple[list[Linear], list[Linear]]:
    return find_layers(module, *_GATE_UP), find_layers(module, "down_proj")


@dataclass(frozen=True)
class Mlp:
    gate_up: list[Linear]
    activation: Activation
    down: list[Linear]
    products: tuple[Products, Products]

    @staticmethod
    def prove(module: Module, dtype: torch.dtype, axes: int) -> "Mlp":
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
        products = Products(gate_up, activation=fitting[0]), Products(down)
        return Mlp(gate_up, fitting[0], down, products)

    def operands(self, x: Tensor) -> list[Any]:
        return [products.arguments(x) for products in self.products]

    def __call__(self, x: Tensor) -> Tensor:
        first, second = self.operands(x)
        out: Tensor = fused_linear(fused_linear(x, *first, None), *second, None)
        return out
