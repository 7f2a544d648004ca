"""Swaps a model's float layers for quantized ones."""

from collections.abc import Iterable
from typing import TypeVar

from torch import Tensor
from torch.nn import Module

from tightbit._core.file_errors import public
from tightbit._core.stacks import stack
from tightbit._models.fusion import GlobalScales
from tightbit._models.recipe import Recipe
from tightbit._models.report import report
from tightbit._models.selection import Selection, select_layers
from tightbit._models.source import pin_sources
from tightbit._models.swap import Replacements
from tightbit._native.formats import Block
from tightbit.nn._float_layers import is_conv1d, is_layer
from tightbit.nn._offload import fetch

Model = TypeVar("Model", bound=Module)

_OP = "quantize_model"


def quantize_model(
    model: Model,
    format: str,
    *,
    block: Block | None = None,
    symmetric: bool = True,
    scale_rule: str | None = None,
    activations: str | None = "auto",
    activation_block: Block | None = None,
    round_weights: bool = False,
    skip: str | Iterable[str] = (),
    include_head: bool = False,
    include_embeddings: bool = False,
) -> Model:
    """Replace the `torch.nn.Linear` and `Conv1D` layers with `tightbit.nn.Linear`, in place.

    A mixture's stacked experts become `tightbit.nn.Experts`. Returns the model. After an error, it
    is as it was. The arguments that are not described here are those of `nn.Linear.from_float`. A
    layer whose K the format cannot hold stays in floats, or falls back to a GGUF format with blocks
    of 32, and a warning says so. Another gives the reason for all that stays in floats, if that is
    more than the head, the tables and the routers.

    Args:
        skip: Modules to leave alone, with all that they hold. Each pattern stands for consecutive
            parts of a dotted name, and may have wildcards: "down_proj", "layers.0", "*_proj".
        include_head: Also replace the output head, and layers whose weight is tied to another
            module's. The ties are lost.
        include_embeddings: Also replace the token embeddings, and a head that is tied to them. A
            table is left alone if some module must keep its floats.
    """
    if not isinstance(model, Module):
        raise TypeError(f"tightbit.{_OP}: model must be a Module, got {type(model).__name__}")
    recipe = Recipe(
        format,
        block,
        symmetric,
        scale_rule,
        activations,
        activation_block,
        round_weights,
        skip,  # type: ignore[arg-type]
        include_head,
        include_embeddings,
    ).checked(_OP)
    if is_layer(model):
        raise ValueError(
            f"tightbit.{_OP}: a lone layer cannot be replaced in place, got "
            f"{type(model).__name__}. Use from_float() of nn.Linear or nn.Embedding"
        )
    with public(_OP):
        selection = select_layers(model, recipe)

    def values_of(name: str) -> Tensor:
        layer = model.get_submodule(name)
        values = fetch(layer, "weight").detach()
        return values.T if is_conv1d(layer) else values

    global_scales = GlobalScales(selection.formats, values_of)
    replacements = Replacements(model)
    options = recipe.layer_options()
    for name in (*selection.formats, *selection.experts):
        try:
            if name in selection.experts:
                _add_experts(replacements, model, name, selection, recipe)
            elif not replacements.share(name, options):
                used, scale = selection.formats[name], global_scales.of(name)
                replacements.add(name, recipe.quantize(values_of(name), used, scale), options)
        except ValueError as error:
            raise ValueError(
                f"tightbit.{_OP}: at layer {name!r}: {error}. Layers named in skip stay as they are"
            ) from None
    report(_OP, model, selection)
    replacements.apply()
    pin_sources(model)
    return model


def _add_experts(
    replacements: Replacements, model: Module, name: str, selection: Selection, recipe: Recipe
) -> None:
    module, floats = model.get_submodule(name), selection.experts[name]
    if module in replacements.experts:
        return
    stacks = []
    for part in floats.shapes:
        used = selection.stacks[f"{name}.{part}"]
        matrices = (recipe.quantize(each, used, None) for each in floats.stack(module, part))
        stacks.append((stack(matrices, floats.num_experts), recipe.layer_options()))
    replacements.add_experts(name, floats, stacks, floats.biases(module))
