"""The shapes of a model's layers, from its configuration alone: no weights are read."""

from collections import Counter
from typing import Any

import torch

from tightbit._float_layers import float_weight
from tightbit._model import replaceable_layers
from tightbit.cli._models import cpu_is_fast_in, loading
from tightbit.cli._terminal import CommandError

Shape = tuple[int, int]


def layer_shapes(name: str, config: Any, include_head: bool) -> Counter[Shape]:
    """How many of the layers that `quantize_model` would replace have each N and K."""
    import transformers

    with loading(name), torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    weights = map(float_weight, replaceable_layers(model, (), include_head).values())
    shapes = Counter((w.shape[0], w.shape[1]) for w in weights if w is not None and w.numel())
    if not shapes:
        raise CommandError(f"'{name}' has no linear layer to tune")
    return shapes


def running_dtype(config: Any, dtype: str, device: torch.device) -> torch.dtype:
    """With "auto": the stored dtype, or float32 on a CPU that multiplies that type slowly."""
    wanted: torch.dtype = (config.dtype or torch.float32) if dtype == "auto" else vars(torch)[dtype]
    if dtype == "auto" and device.type == "cpu" and not cpu_is_fast_in(wanted):
        return torch.float32
    return wanted
