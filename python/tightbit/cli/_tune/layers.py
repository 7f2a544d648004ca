"""The distinct layers of a model: a checkpoint's own, or random ones in a given format."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from tightbit import nn
from tightbit._fallback import format_for
from tightbit._float_layers import float_weight
from tightbit._formats import Block
from tightbit._replaceable import replaceable_layers
from tightbit.checkpoints._errors import require_extra
from tightbit.checkpoints._location import GGUF, Location
from tightbit.checkpoints._open import is_quantized
from tightbit.cli._models import (
    StoredModel,
    causal_config,
    loading,
    quiet_transformers,
    running_dtype,
)
from tightbit.cli._terminal import CommandError

Shape = tuple[int, int]


class Layers(NamedTuple):
    dtype: torch.dtype
    """Of their inputs."""
    counts: list[int]
    """How many of the model's layers each one stands for."""
    modules: Iterator[nn.Linear]


class Recipe(NamedTuple):
    format: str
    block: Block | None
    symmetric: bool
    include_head: bool


def stored_layers(name: str, device: torch.device, dtype: str, activations: str | None) -> Layers:
    require_extra()
    quiet_transformers()
    if not is_quantized(Location(name)):
        raise CommandError(f"'{name}' is not quantized: give the --format that it will run in")
    model = StoredModel(name).load(device, dtype, activations)
    alike: dict[object, list[nn.Linear]] = defaultdict(list)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            rounding = (layer.activation_block, layer.activation_scale is None)
            alike[layer.weight._layout, rounding].append(layer)
    if not alike:
        raise CommandError(f"'{name}' has no quantized linear layer to tune")
    groups = list(alike.values())
    return Layers(model.dtype, list(map(len, groups)), (group[0] for group in groups))


def random_layers(
    name: str, recipe: Recipe, device: torch.device, dtype: str, activations: str | None
) -> Layers:
    """Only the configuration is read, and each layer is made when its turn comes."""
    if name.lower().endswith(GGUF):
        raise CommandError(f"'{name}' has formats of its own: leave out --format")
    config = causal_config(name)
    shapes = _layer_shapes(name, config, recipe.include_head)
    formats = {shape: used for shape in shapes if (used := format_for(recipe.format, shape[1]))}
    if not formats:
        raise CommandError(f"'{name}' has no layer that {recipe.format} or its fallback can hold")
    x_dtype = running_dtype(config.dtype or torch.float32, dtype, device)
    modules = (
        nn.Linear.from_float(
            torch.nn.Linear(k, n, bias=False, device=device, dtype=x_dtype),
            used,
            block=recipe.block if used == recipe.format else None,
            symmetric=recipe.symmetric,
            scale_rule="absmax",
            activations=activations,
        )
        for (n, k), used in formats.items()
    )
    return Layers(x_dtype, [shapes[shape] for shape in formats], modules)


def _layer_shapes(name: str, config: Any, include_head: bool) -> Counter[Shape]:
    """How many of the layers that `quantize_model` would replace have each N and K."""
    import transformers

    with loading(name), torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    weights = map(float_weight, replaceable_layers(model, (), include_head).values())
    shapes = Counter((w.shape[0], w.shape[1]) for w in weights if w is not None and w.numel())
    if not shapes:
        raise CommandError(f"'{name}' has no linear layer to tune")
    return shapes
