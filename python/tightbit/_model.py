"""Swaps a model's float layers for quantized ones."""

import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch.nn import Module

from tightbit._auto import choose_scale_rule
from tightbit._checks import check_flags
from tightbit._fallback import FallbackWarning, describe, format_for
from tightbit._float_layers import columns_of, float_weight, is_plain_embedding, is_plain_layer
from tightbit._formats import FLOAT_DTYPES, Block, check_format_block, find_format
from tightbit._fusion import fused_groups, shared_global_scale
from tightbit._quantize import quantize
from tightbit._replaceable import replaceable_layers
from tightbit._tensor import QuantizedTensor
from tightbit.nn import Embedding, Linear

Model = TypeVar("Model", bound=Module)

_OP = "quantize_model"
_FORWARD_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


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

    Returns the model. After an error, it is as it was. The arguments that are not described here
    are those of `nn.Linear.from_float`. Where a GGUF format needs K to be a multiple of 256, other
    layers fall back to one with blocks of 32, or stay in floats, and one warning says so.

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
    info = find_format(_OP, format)
    check_flags(_OP, symmetric=symmetric, round_weights=round_weights)
    check_flags(_OP, include_head=include_head, include_embeddings=include_embeddings)
    if is_plain_layer(model) or is_plain_embedding(model):
        raise ValueError(
            f"tightbit.{_OP}: a lone layer cannot be replaced in place, got "
            f"{type(model).__name__}. Use from_float() of nn.Linear or nn.Embedding"
        )
    layers = replaceable_layers(model, skip, include_head, include_embeddings)
    if not layers:
        raise ValueError(
            f"tightbit.{_OP}: the model must have a float Linear or Conv1D layer to replace, got "
            f"none in {type(model).__name__} with skip={skip!r}, include_head={include_head}"
        )

    if block is not None:
        check_format_block(_OP, info, block)
    formats = {name: format_for(format, columns_of(layer)) for name, layer in layers.items()}
    fallbacks = describe(format, formats)
    if not any(formats.values()):
        raise ValueError(f"tightbit.{_OP}: no layer can be replaced: {fallbacks}")

    def replace(layer: Module, used: str) -> Module:
        options: dict[str, Any] = {
            "block": block if used == format else None,
            "symmetric": symmetric,
            "scale_rule": scale_rule,
        }
        if isinstance(layer, torch.nn.Embedding):
            if layer.weight not in tables:
                tables[layer.weight] = Embedding.from_float(layer, used, **options).weight
            table = Embedding(tables[layer.weight], out_dtype=layer.weight.dtype)
            return table.train(layer.training)
        rounding: dict[str, Any] = {
            "activations": activations,
            "activation_block": activation_block,
            "round_weights": round_weights,
        }
        if layer not in global_scales or (values := float_weight(layer)) is None:
            return Linear.from_float(layer, used, **rounding, **options)
        options["scale_rule"] = choose_scale_rule(info, scale_rule)
        weight = quantize(values, used, scale=global_scales[layer], **options)
        return Linear(weight, getattr(layer, "bias", None), **rounding).train(layer.training)

    global_scales = _shared_global_scales(layers) if info.has_global_scale else {}
    tables: dict[torch.Tensor, QuantizedTensor] = {}
    replacements: dict[Module, Module] = {}
    for name, layer in layers.items():
        if (used := formats[name]) is None or layer in replacements:
            continue
        try:
            replacements[layer] = replace(layer, used)
        except ValueError as error:
            raise ValueError(
                f"tightbit.{_OP}: at layer {name!r}: {error}. Layers named in skip stay as they are"
            ) from None
    if fallbacks is not None:
        warnings.warn(f"tightbit.{_OP}: {fallbacks}", FallbackWarning, stacklevel=2)
    _swap(model, {name: replacements[m] for name, m in layers.items() if m in replacements})
    return model


def _shared_global_scales(layers: dict[str, Module]) -> dict[Module, float]:
    """For the layers that engines fuse, so that `save` can write them as they are."""
    scales: dict[Module, float] = {}
    for names in fused_groups(layers):
        group = [layers[name] for name in names]
        weights = [layer.get_parameter("weight") for layer in group]
        # Any others are refused when their turn comes.
        if all(w.dtype in FLOAT_DTYPES and not w.is_meta for w in weights):
            scales |= dict.fromkeys(group, shared_global_scale(weights))
    return scales


def _swap(model: Module, replacements: dict[str, Module]) -> None:
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, replacement in replacements.items():
        for hooks in _FORWARD_HOOKS:
            setattr(replacement, hooks, getattr(modules[name], hooks))
        parent, _, attribute = name.rpartition(".")
        modules[parent].register_module(attribute, replacement)
    _leave_fused_paths(model)


def _leave_fused_paths(model: Module) -> None:
    """torch's encoder has an inference path that reads its layers' weights in place of calls."""
    for module in model.modules():
        if isinstance(module, torch.nn.TransformerEncoderLayer) and _is_quantized(module):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, torch.nn.TransformerEncoder) and _is_quantized(module):
            module.use_nested_tensor = False


def _is_quantized(module: Module) -> bool:
    return any(isinstance(child, Linear) for child in module.modules())
