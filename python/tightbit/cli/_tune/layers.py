"""The distinct layers of a model: a checkpoint's own, or random ones in a given format."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from tightbit import nn
from tightbit._models.recipe import Recipe as ModelRecipe
from tightbit._models.selection import SelectionError, select_layers
from tightbit._native.formats import Block
from tightbit.checkpoints._errors import require_extra
from tightbit.checkpoints._location import Location
from tightbit.checkpoints._open import is_quantized
from tightbit.cli._models import (
    StoredModel,
    causal_config,
    loading,
    quiet_transformers,
    running_dtype,
)
from tightbit.cli._terminal import CommandError
from tightbit.nn._float_layers import shape_of

Shape = tuple[int, int]


class Layers(NamedTuple):
    dtype: torch.dtype
    """Of their inputs."""
    counts: list[int]
    """How many of the model's layers each one stands for."""
    modules: Iterator[nn.Linear]
    experts: int
    """How many layers of quantized experts the model has besides. They are not tuned."""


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
            x_options = (layer.activation_block, layer.activation_scale is None)
            alike[layer.weight._packed_layout, x_options].append(layer)
    experts = sum(isinstance(module, nn.Experts) for module in model.modules())
    if not alike:
        why = ", and experts are not tuned" if experts else ""
        raise CommandError(f"'{name}' has no quantized linear layer to tune{why}")
    groups = list(alike.values())
    return Layers(model.dtype, list(map(len, groups)), (group[0] for group in groups), experts)


def random_layers(
    name: str, recipe: Recipe, device: torch.device, dtype: str, activations: str | None
) -> Layers:
    """Only the configuration is read, and each layer is made when its turn comes."""
    if Location(name).gguf:
        raise CommandError(f"'{name}' has formats of its own: leave out --format")
    config = causal_config(name)
    kinds, experts = _layer_kinds(name, config, recipe)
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
        for (n, k), used in kinds
    )
    return Layers(x_dtype, list(kinds.values()), modules, experts)


def _layer_kinds(name: str, config: Any, recipe: Recipe) -> tuple[Counter[tuple[Shape, str]], int]:
    """What `quantize_model` would replace: linear layers by N, K and format, and experts."""
    import transformers

    with loading(name), torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    options = ModelRecipe(recipe.format, include_head=recipe.include_head)
    try:
        selection = select_layers(model, options)
    except SelectionError as error:
        raise CommandError(f"'{name}' has no linear layer to tune: {error}") from None
    formats = selection.formats
    shapes = {layer: shape_of(model.get_submodule(layer)) for layer in formats}
    kinds = Counter((shape, formats[layer]) for layer, shape in shapes.items() if 0 not in shape)
    return kinds, len(selection.experts)
