"""Which of a model's layers are quantized, and why each other weight is not."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from tightbit._core.file_errors import FileError
from tightbit._models.fallback import describe, format_for
from tightbit._models.mixtures import routers, stacked_experts
from tightbit._models.recipe import Recipe
from tightbit._models.ties import tie_groups
from tightbit._models.writes import written_layers
from tightbit.nn._float_layers import is_layer, is_plain_embedding, is_plain_layer, shape_of
from tightbit.nn._offload import offloading_hook
from tightbit.nn._weight import QuantizedWeight

SKIPPED = "named in skip"
HEAD = "the output head, without include_head"
TABLE = "token embeddings, without include_embeddings"
OTHER_TABLE = "embeddings of something other than tokens"
ODD_WIDTH = "a K that the format cannot hold"
ADAPTER = "adapters, which are trained"
ROUTER = "routers, which choose the experts"
_TASK_HEADS = ("classifier", "score", "qa_outputs")


class SelectionError(FileError):
    """Its message lacks the name of the caller, which `public` adds."""


class Selection(NamedTuple):
    formats: dict[str, str]
    """Of the layers to quantize, under each name that they have."""
    kept: dict[str, str]
    """The reason for each float parameter that stays, if it has two axes or more."""
    fallbacks: str | None
    """A sentence on the layers that cannot have the recipe's format."""


def select_layers(model: Module, recipe: Recipe, absent: Collection[str] = ()) -> Selection:
    """`absent` names the weights that a checkpoint has no values for."""
    modules = dict(model.named_modules(remove_duplicate=False))
    skipped = _skipped(modules, recipe.skip)
    _refuse_experts(model, skipped)
    _refuse_hidden_weights(modules)
    reasons: dict[Module, str] = {}
    for reason, found in _reasons(model, modules, skipped, absent):
        reasons = dict.fromkeys(found, reason) | reasons
    reasons |= _by_role(model, modules, recipe, reasons) | dict.fromkeys(skipped, SKIPPED)

    wanted = {
        name: format_for(recipe.format, shape_of(module)[1])
        for name, module in modules.items()
        if is_layer(module) and module not in reasons
    }
    fallbacks = describe(recipe.format, wanted)
    formats = {name: format for name, format in wanted.items() if format is not None}
    if not formats:
        raise SelectionError(
            f"no layer can be replaced: {fallbacks}"
            if wanted
            else "the model has no layer left to quantize: none of the Linear and Conv1D layers in "
            f"{type(model).__name__} is free, with skip={list(recipe.skip)}"
        )
    reasons |= {modules[name]: ODD_WIDTH for name in wanted.keys() - formats.keys()}
    return Selection(formats, dict(_kept(modules, formats, reasons)), fallbacks)


def _skipped(modules: dict[str, Module], skip: Iterable[str]) -> set[Module]:
    found: set[Module] = set()
    for pattern in skip:
        matches = {m for name, m in modules.items() if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not matches:
            raise SelectionError(f"each pattern in skip must match a module, got {pattern!r}")
        found |= matches
    return found


def _refuse_experts(model: Module, skipped: set[Module]) -> None:
    for name, module in stacked_experts(model).items():
        if module not in skipped:
            raise SelectionError(
                f"{name!r} stacks the experts of a mixture-of-experts layer, which cannot be "
                f"quantized. To leave them in floats, name {name.split('.')[-2]!r} in skip"
            )


def _refuse_hidden_weights(modules: dict[str, Module]) -> None:
    """A hook on a parent would go on moving the floats of layers that are gone."""
    for name, module in modules.items():
        groups = getattr(getattr(module, "_diffusers_hook", None), "hooks", ())
        hook = offloading_hook(getattr(module, "_hf_hook", None))
        if "group_offloading" in groups or (hook and hook.place_submodules and module._modules):
            raise SelectionError(
                f"{name or type(module).__name__!r} offloads its layers as a group: quantize the "
                "model first, and offload it afterwards"
            )
        if any(map(is_lazy, module.parameters(recurse=False))):
            raise SelectionError(
                f"{name!r} is lazy, and has no shape yet: run the model once first"
            )


def _adapters(modules: Iterable[Module]) -> Iterator[Module]:
    """PEFT's layers name the children that they train."""
    for module in modules:
        for name in getattr(type(module), "adapter_layer_names", ()):
            if isinstance(child := module._modules.get(name), Module):
                yield from child.modules()


def _task_heads(model: Module) -> set[Module]:
    """Those of transformers' classifiers, which `get_output_embeddings` does not name."""
    owners = (module for module in model.modules() if hasattr(module, "base_model_prefix"))
    heads = (
        child for each in owners for name, child in each.named_children() if name in _TASK_HEADS
    )
    return {module for head in heads for module in head.modules()}


def _reasons(
    model: Module, modules: dict[str, Module], skipped: set[Module], absent: Collection[str]
) -> Iterator[tuple[str, Iterable[Module]]]:
    """What keeps a module in floats, whatever the options. The first that applies counts."""
    distinct = set(modules.values())
    yield SKIPPED, skipped
    yield "empty", (m for m in distinct if is_layer(m) and m.weight.numel() == 0)  # type: ignore[operator]
    yield ADAPTER, _adapters(distinct)
    yield ROUTER, routers(model)
    yield "kept in float32 by the model", _kept_wide(model)
    yield "written to by a parent's forward", written_layers(model)
    attentions = [m for m in distinct if isinstance(m, torch.nn.MultiheadAttention)]
    yield "torch's MultiheadAttention", (m for each in attentions for m in each.modules())
    yield "not in the checkpoint", (m for name, m in modules.items() if f"{name}.weight" in absent)
    yield (
        "layers that do more than multiply or look up a stored weight",
        (m for m in distinct if is_layer(m) and not (is_plain_layer(m) or is_plain_embedding(m))),
    )


def _by_role(
    model: Module, modules: dict[str, Module], recipe: Recipe, fixed: dict[Module, str]
) -> dict[Module, str]:
    """What keeps heads, tables and tied layers in floats."""
    groups = tie_groups(model)
    ties = {
        module: {modules[key.rpartition(".")[0]] for key in groups[f"{name}.weight"]}
        for name, module in modules.items()
        if is_layer(module) and f"{name}.weight" in groups
    }
    tables = {m for m in ties if isinstance(m, torch.nn.Embedding)}
    tokens = (_declared(model, "get_input_embeddings") or tables) & tables
    tokens |= {other for table in tokens for other in ties[table] & tables}
    reasons = dict.fromkeys(tables, OTHER_TABLE) | dict.fromkeys(tokens, TABLE)
    if not recipe.include_head:
        shared = {m for m, tied in ties.items() if len(tied) > 1} - tables
        reasons |= dict.fromkeys(shared, "tied to another layer, without include_head")
        heads = _declared(model, "get_output_embeddings") | _task_heads(model)
        reasons |= dict.fromkeys(heads & ties.keys(), HEAD)
    for table in tokens if recipe.include_embeddings else ():
        # Beside floats that stay, a quantized table would only add to the model.
        if all(is_layer(module) and module not in fixed for module in ties[table]):
            reasons = {m: reason for m, reason in reasons.items() if m not in ties[table]}
        else:
            reasons[table] = fixed.get(table, "tied to a module that stays in floats")
    return reasons


def _kept_wide(model: Module) -> Iterator[Module]:
    """Each pattern is searched for in a weight's name, as transformers does."""
    for owner in model.modules():
        patterns = list(getattr(owner, "_keep_in_fp32_modules_strict", None) or ())
        if wide := getattr(owner, "_keep_in_fp32_modules", None):
            is_of_diffusers = hasattr(owner, "register_to_config")
            if is_of_diffusers or any(p.dtype == torch.float16 for p in owner.parameters()):
                patterns += [wide] if isinstance(wide, str) else wide
        if patterns:
            matches = re.compile("|".join(patterns).replace("*", ".*")).search
            yield from (m for name, m in owner.named_modules() if matches(f"{name}.weight"))


def _declared(model: Module, getter: str) -> set[Module]:
    """What a method of transformers' models returns, with all that it holds."""
    found: set[Module] = set()
    for module in model.modules():
        get = getattr(module, getter, None)
        with suppress(NotImplementedError, AttributeError):
            if callable(get) and isinstance(answer := get(), Module):
                found |= set(answer.modules())
    return found


def _kept(
    modules: dict[str, Module], formats: dict[str, str], reasons: dict[Module, str]
) -> Iterator[tuple[str, str]]:
    for name, module in modules.items():
        for part, parameter in module.named_parameters(recurse=False):
            is_quantized = isinstance(parameter, QuantizedWeight) or (
                name in formats and part == "weight"
            )
            is_matrix = parameter.dim() >= 2 and parameter.numel() > 0
            if not is_quantized and is_matrix and parameter.is_floating_point():
                is_convolution = isinstance(module, torch.nn.modules.conv._ConvNd)
                other = "convolutions" if is_convolution else "parameters of no linear layer"
                yield f"{name}.{part}".lstrip("."), reasons.get(module, other)
