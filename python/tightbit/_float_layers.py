"""Recognises the float layers that those of `tightbit.nn` can stand in for."""

import torch


def float_weight(module: object) -> torch.Tensor | None:
    """The `[out_features, in_features]` weight of a torch Linear or a transformers Conv1D."""
    if isinstance(module, torch.nn.Linear):
        return module.weight.detach()
    weight = getattr(module, "weight", None)
    if _is_conv1d(module) and isinstance(weight, torch.Tensor) and weight.dim() == 2:
        return weight.detach().T
    return None


def is_plain_layer(module: torch.nn.Module) -> bool:
    """Whether the module computes `x @ weight.T + bias` from a stored weight, and nothing else."""
    plain_forward = type(module).forward is torch.nn.Linear.forward or _is_conv1d(module)
    return (
        plain_forward
        and "forward" not in vars(module)
        and "weight" in module._parameters
        and float_weight(module) is not None
    )


def is_plain_embedding(module: torch.nn.Module) -> bool:
    """Whether the module looks up rows of a stored table, and does nothing else."""
    return (
        isinstance(module, torch.nn.Embedding)
        and type(module).forward is torch.nn.Embedding.forward
        and "forward" not in vars(module)
        and "weight" in module._parameters
        and module.max_norm is None
    )


def columns_of(module: torch.nn.Module) -> int:
    """The K of a plain layer, or the width of an embedding."""
    weight = module.get_parameter("weight")
    return weight.shape[0 if _is_conv1d(module) else 1]


def _is_conv1d(module: object) -> bool:
    """By name, so that transformers need not be imported."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")
