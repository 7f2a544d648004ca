"""Which of a model's layers `quantize_model` replaces."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase

import torch
from torch.nn import Module

from tightbit._float_layers import is_plain_embedding, is_plain_layer

_OP = "quantize_model"


def replaceable_layers(
    model: Module, skip: str | Iterable[str], include_head: bool, include_embeddings: bool = False
) -> dict[str, Module]:
    modules = dict(model.named_modules(remove_duplicate=False))
    kept = _skipped(modules, skip) | _needed_as_floats(model)
    plain = {m for m in modules.values() if is_plain_layer(m) or is_plain_embedding(m)} - kept
    chosen = set(filter(is_plain_layer, plain))
    if not include_head:
        chosen -= _heads(model)
    if include_embeddings:
        owners = _owners(model)
        for table in _token_tables(model) & plain:
            # Beside floats that stay, a quantized table would only add to the model.
            if (tied := owners[table.get_parameter("weight")]) <= plain:
                chosen |= tied
    return {name: m for name, m in modules.items() if m in chosen}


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
    ties = (tied for tied in _owners(model).values() if len(tied) > 1)
    return _declared(model, "get_output_embeddings").union(*ties)


def _token_tables(model: Module) -> set[Module]:
    """Those that the model declares, which leaves out tables of positions. Otherwise all."""
    declared = _declared(model, "get_input_embeddings")
    return set(filter(is_plain_embedding, declared or model.modules()))


def _declared(model: Module, getter: str) -> set[Module]:
    """What a method of transformers' models returns, with all that it holds."""
    found: set[Module] = set()
    for module in model.modules():
        get = getattr(module, getter, None)
        with suppress(NotImplementedError):
            if callable(get) and isinstance(answer := get(), Module):
                found |= set(answer.modules())
    return found


def _owners(model: Module) -> dict[torch.Tensor, set[Module]]:
    owners: dict[torch.Tensor, set[Module]] = defaultdict(set)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if name != "bias":
                owners[parameter].add(module)
    return owners
