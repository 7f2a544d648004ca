"""Swaps a model's float layers for quantized ones."""

from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TypeVar

import torch
from torch.nn import Module

from tightbit._float_layers import is_plain_layer
from tightbit._formats import Block, find_format
from tightbit.nn import Linear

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
) -> Model:
    """Replace the `torch.nn.Linear` and `Conv1D` layers with `tightbit.nn.Linear`, in place.

    Returns the model. After an error, it is as it was. The arguments that are not described here
    are those of `nn.Linear.from_float`.

    Args:
        skip: Modules to leave alone, with all that they hold. Each pattern stands for consecutive
            parts of a dotted name, and may have wildcards: "down_proj", "layers.0", "*_proj".
        include_head: Also replace the output head, and layers whose weight is tied to another
            module's. The ties are lost.
    """
    if not isinstance(model, Module):
        raise TypeError(f"tightbit.{_OP}: model must be a Module, got {type(model).__name__}")
    find_format(_OP, format)
    if is_plain_layer(model):
        raise ValueError(
            f"tightbit.{_OP}: a lone layer cannot be replaced in place, got "
            f"{type(model).__name__}. Use nn.Linear.from_float()"
        )
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = replaceable_layers(model, skip, include_head)
    if not layers:
        raise ValueError(
            f"tightbit.{_OP}: the model must have a float Linear or Conv1D layer to replace, got "
            f"none in {type(model).__name__} with skip={skip!r}, include_head={include_head}"
        )

    replacements: dict[Module, Linear] = {}
    for name, layer in layers.items():
        if layer in replacements:
            continue
        try:
            replacements[layer] = Linear.from_float(
                layer,
                format,
                block=block,
                symmetric=symmetric,
                scale_rule=scale_rule,
                activations=activations,
                activation_block=activation_block,
                round_weights=round_weights,
            )
        except ValueError as error:
            raise ValueError(
                f"tightbit.{_OP}: at layer {name!r}: {error}. Layers named in skip stay as they are"
            ) from None

    for name, layer in layers.items():
        for hooks in _FORWARD_HOOKS:
            setattr(replacements[layer], hooks, getattr(layer, hooks))
        parent, _, attribute = name.rpartition(".")
        modules[parent].register_module(attribute, replacements[layer])
    _leave_fused_paths(model)
    return model


def replaceable_layers(
    model: Module, skip: str | Iterable[str], include_head: bool
) -> dict[str, Module]:
    modules = dict(model.named_modules(remove_duplicate=False))
    kept = _skipped(modules, skip) | _needed_as_floats(model)
    if not include_head:
        kept |= _heads(model)
    return {name: m for name, m in modules.items() if is_plain_layer(m) and m not in kept}


def _skipped(modules: dict[str, Module], skip: str | Iterable[str]) -> set[Module]:
    found: set[Module] = set()
    for pattern in skip if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]:
        if not isinstance(pattern, str):
            raise TypeError(f"tightbit.{_OP}: skip must hold module names, got {pattern!r}")
        matches = {m for name, m in modules.items() if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not matches:
            raise ValueError(
                f"tightbit.{_OP}: each pattern in skip must match a module, got {pattern!r}"
            )
        found |= matches
    return found


def _needed_as_floats(model: Module) -> set[Module]:
    """Layers whose parent multiplies by their weight itself, or that fp16 would overflow."""
    found: set[Module] = set()
    for module in model.modules():
        if isinstance(module, torch.nn.MultiheadAttention):
            found.add(module.out_proj)
        wide = getattr(module, "_keep_in_fp32_modules", None)
        if wide and getattr(module, "dtype", None) == torch.float16:
            found |= {m for name, m in module.named_modules() if set(name.split(".")) & set(wide)}
    return found


def _heads(model: Module) -> set[Module]:
    """The output heads that the model declares, and the modules that share a parameter."""
    found: set[Module] = set()
    owners: dict[torch.Tensor, set[Module]] = defaultdict(set)
    for module in model.modules():
        get_head = getattr(module, "get_output_embeddings", None)
        if callable(get_head) and isinstance(head := get_head(), Module):
            found |= set(head.modules())
        for name, parameter in module.named_parameters(recurse=False):
            if name != "bias":
                owners[parameter].add(module)
    return found.union(*(tied for tied in owners.values() if len(tied) > 1))


def _leave_fused_paths(model: Module) -> None:
    """torch's encoder has an inference path that reads its layers' weights in place of calls."""
    for module in model.modules():
        if isinstance(module, torch.nn.TransformerEncoderLayer) and _is_quantized(module):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, torch.nn.TransformerEncoder) and _is_quantized(module):
            module.use_nested_tensor = False


def _is_quantized(module: Module) -> bool:
    return any(isinstance(child, Linear) for child in module.modules())
