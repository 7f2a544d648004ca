"""Experts that compute on another device than the rest of their model."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_map_only

from tightbit._core.file_errors import FileError
from tightbit._models.mixtures import stacked_experts
from tightbit.nn._float_experts import stack_names


class _Exchange:
    """Only activations travel: to wherever the weights are now, and back again."""

    _home: torch.device

    def send(self, module: Module, args: Any, kwargs: Any) -> Any:
        self._home = next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)).device
        device = next(module.parameters()).device
        return tree_map_only(Tensor, lambda x: x.to(device), (args, kwargs))

    def receive(self, module: Module, args: Any, output: Tensor) -> Tensor:
        return output.to(self._home)


def movable_experts(model: Module) -> set[str]:
    """The names of all its modules of experts, each of which is called once for all of them."""
    paths = {key.rpartition(".")[0] for key in stacked_experts(model)}
    if not paths or not all(stack_names(model.get_submodule(path)) for path in paths):
        raise FileError(
            "experts_device needs a model whose experts are stacked in gate_up_proj and down_proj, "
            f"got a {type(model).__name__}"
        )
    return paths


def exchange_activations(experts: Module) -> None:
    exchange = _Exchange()
    experts.register_forward_pre_hook(exchange.send, with_kwargs=True)
    experts.register_forward_hook(exchange.receive)
