"""Layers that share their input, and the steps around them, as one call of `fused_linear`."""

import functools
from typing import Any

from torch import Tensor
from torch.nn import Module

from tightbit._functional.activation import Activation
from tightbit._functional.decoder import describe_projection, describe_steps
from tightbit._models.blocks.norm import Norm
from tightbit._models.blocks.probe import Refusal, require
from tightbit._native.descriptor import extend
from tightbit._native.library import ops, unwrapped
from tightbit.nn._linear import Linear
from tightbit.nn._weight import QuantizedWeight

fused_linear = unwrapped(ops.fused_linear.default)

_LINEAR_FORWARD = Linear.forward

Arguments = tuple[list[Tensor], str, Tensor | None, Tensor | None]


def find_layers(block: Module, *choices: str) -> list[Linear]:
    """The children with the first of these sets of names that the block has."""
    require(Linear.forward is _LINEAR_FORWARD, "the forward of quantized layers is replaced")
    for names in map(str.split, choices):
        layers: list[Any] = [block._modules.get(name) for name in names]
        if None in layers:
            continue
        for name, layer in zip(names, layers, strict=True):
            require(type(layer) is Linear, f"{name} is no quantized layer, or has an adapter")
        return layers
    raise Refusal(f"it lacks {choices[0].replace(' ', ', ')}")


class Products:
    def __init__(
        self,
        layers: list[Linear],
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        input_activation: Activation | None = None,
        output_norm: Norm | None = None,
        residual_scale: float = 1.0,
    ) -> None:
        """It takes one of the two norms at most, and one of the two activations."""
        self._layers = [(layer._parameters, layer.round_weights) for layer in layers]
        self._norm, self._output_norm = norm, output_norm
        either = norm or output_norm
        self._steps = describe_steps(
            either.descriptor if either else "", activation or input_activation, residual_scale
        )
        if input_activation is not None:
            self._steps = extend(self._steps, activates_input=1)

    def arguments(self, x: Tensor) -> Arguments:
        """The op's, between its input and its residual. No weight is kept from call to call."""
        operands: list[Tensor] = []
        key: list[Any] = [self._steps]
        for parameters, rounds in self._layers:
            weight, bias = parameters["weight"], parameters["bias"]
            if type(weight) is not QuantizedWeight or not weight._storage.calls:
                raise Refusal("a weight is not packed, or needs its input in another order")
            buffer, descriptor, scale = weight._storage.calls[rounds]
            operands.append(buffer)
            if bias is not None:
                operands.append(bias)
            if scale is not None:
                operands.append(scale)
            key.append((descriptor, bias is not None, scale is not None))
        norm, output_norm = self._norm, self._output_norm
        return (
            operands,
            _describe(*key),
            None if norm is None else norm.operands(x),
            None if output_norm is None else output_norm.operands(x),
        )


@functools.lru_cache(maxsize=4096)
def _describe(steps: str, *weights: tuple[str, bool, bool]) -> str:
    return steps + "".join(describe_projection(*weight) for weight in weights)
