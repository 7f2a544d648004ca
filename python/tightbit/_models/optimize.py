"""Gives a model's blocks their fused forms, and its `generate` a faster decode step."""

from typing import TypeVar

from torch.nn import Module

from tightbit._core.checks import check_flags
from tightbit._models.blocks.forward import FusedForward, kind_of
from tightbit._models.decoding.hook import DecodingHook, can_generate

Model = TypeVar("Model", bound=Module)


def optimize(model: Model, enabled: bool = True) -> Model:
    """Run the model on fused ops, and on a GPU replay the steps of `generate` as a CUDA graph.

    It works in place. The modules, their names and their weights stay as they are. Each block is
    proved equal at its first call, and again once it has changed. It runs its own code wherever the
    result could differ: with gradients, hooks or adapters, for example. `explain(model)` says what
    is fused.

    Args:
        enabled: False undoes it.
    """
    if not isinstance(model, Module):
        raise TypeError(f"tightbit.optimize: model must be a module, got {type(model).__name__}")
    check_flags("optimize", enabled=enabled)
    for module in model.modules():
        FusedForward.uninstall(module)
        DecodingHook.uninstall(module)
        if enabled and kind_of(module) is not None:
            FusedForward.install(module)
        elif enabled and can_generate(module):
            DecodingHook.install(module)
    return model
