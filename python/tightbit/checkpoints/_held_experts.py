"""A model's quantized experts, seen as the module of floats that its configuration describes."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import Module

from tightbit.checkpoints._errors import differs_at
from tightbit.nn import Experts, GroupedLinear
from tightbit.nn._experts import activation_for
from tightbit.nn._float_experts import BIAS, DOWN, float_experts
from tightbit.nn._gates import OwnGate


class HeldExperts:
    """Making one checks that loading would build the same experts.

    Args:
        built: The model that the configuration gives.

    Attributes:
        layers: By each stack's role, the name of the layer that holds it.
    """

    def __init__(self, path: str, experts: Experts, built: Module) -> None:
        try:
            self.floats = floats = float_experts(built.get_submodule(path))
        except (AttributeError, ValueError):
            raise differs_at(path) from None
        self._path, children = path, list(experts._modules)
        roles = children if len(children) == 3 else floats.shapes
        self.layers = {r: f"{path}.{child}" for r, child in zip(roles, children, strict=True)}
        for role, layer in zip(roles, experts._modules.values(), strict=True):
            if not (
                isinstance(layer, GroupedLinear)
                and layer.weight.shape == floats.shape_of(role)
                and (layer.bias is not None) == floats.has_bias
            ):
                raise differs_at(self.layers[role])
        ours, wanted = experts.activation, activation_for(floats, is_pair=len(children) == 3)
        is_alike = ours == wanted or type(ours) is type(wanted) is OwnGate
        if not is_alike or experts.weights_input != floats.is_batched:
            raise differs_at(path)

    def biases(self, values_of: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """By the keys of the float module."""
        if not self.floats.has_bias:
            return {}
        *first, down = (values_of(f"{name}.bias") for name in self.layers.values())
        both = first[0] if len(first) == 1 else self.floats.joined(*first)
        return {f"{self._path}.{self.floats.first}{BIAS}": both, f"{self._path}.{DOWN}{BIAS}": down}
