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
from tightbit._native.formats import BY_NAME
from tightbit.nn._float_experts import BIAS, FloatExperts, float_experts, stack_names
from tightbit.nn._float_layers import is_layer, is_plain_embedding, is_plain_layer, shape_of
from tightbit.nn._grouped import GroupedLinear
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
_UNDER_ADAPTER = ".base_layer"
"""PEFT's name for the module that it wraps."""


class SelectionError(FileError):
    """Its message lacks the name of the caller, which `public` adds."""


class Selection(NamedTuple):
    formats: dict[str, str]
    """Of the layers to quantize, under each name that they have."""
    kept: dict[str, str]
    """The reason for each float parameter that stays, if it has two axes or more."""
    fallbacks: str | None
    """A sentence on the layers that cannot have the recipe's format."""
    experts: dict[str, FloatExperts]
    """The modules of experts to quantize, by name."""
    stacks: dict[str, str]
    """The format of each of their stacks, by the name of its parameter."""

    def widths(self, model: Module) -> dict[str, int]:
        """The K of each layer and stack."""
        return _widths({name: model.get_submodule(name) for name in self.formats}, self.experts)


def select_layers(model: Module, recipe: Recipe, absent: Collection[str] = ()) -> Selection:
    """`absent` names the weights that a checkpoint has no values for."""
    modules = dict(model.named_modules(remove_duplicate=False))
    _refuse_hidden_weights(modules)
    skipped = _skipped(modules, recipe.skip)
    reasons: dict[Module, str] = {}
    for reason, found in _reasons(model, modules, skipped, absent):
        reasons = dict.fromkeys(found, reason) | reasons
    reasons |= _by_role(model, modules, recipe, reasons) | dict.fromkeys(skipped, SKIPPED)

    layers = {name: m for name, m in modules.items() if is_layer(m) and m not in reasons}
    experts = _experts(model, modules, reasons)
    # A budget picks from all of GGUF's formats, so it needs only that the smallest blocks fit.
    is_mixed = recipe.bits is not None and BY_NAME[recipe.format].has_inline_scales
    first = "q8_0" if is_mixed else recipe.format
    wanted = {name: format_for(first, k) for name, k in _widths(layers, experts).items()}
    for name, floats in list(experts.items()):
        keys = [f"{name}.{stack}" for stack in floats.shapes]
        if None in map(wanted.get, keys):
            wanted |= dict.fromkeys(keys)
            reasons[modules[name]] = ODD_WIDTH
            del experts[name]
    fallbacks = describe(first, wanted)
    formats = {name: format for name, format in wanted.items() if format is not None}
    if not formats:
        raise SelectionError(
            f"no layer can be replaced: {fallbacks}"
            if wanted
            else "the model has no layer left to quantize: none of the Linear and Conv1D layers in "
            f"{type(model).__name__} is free, with skip={list(recipe.skip)}"
        )
    reasons |= {modules[name]: ODD_WIDTH for name in layers.keys() - formats.keys()}
    kept = dict(_kept(modules, formats, reasons))
    stacks = {key: formats.pop(key) for key in list(formats) if key not in layers}
    return Selection(formats, kept, fallbacks, experts, stacks)


def _widths(layers: dict[str, Module], experts: dict[str, FloatExperts]) -> dict[str, int]:
    return {name: shape_of(layer)[1] for name, layer in layers.items()} | {
        f"{name}.{stack}": shape[2]
        for name, floats in experts.items()
        for stack, shape in floats.shapes.items()
    }


def _skipped(modules: dict[str, Module], skip: Iterable[str]) -> set[Module]:
    found: set[Module] = set()
    # A module of experts is quantized whole or not at all, so either of its stacks names it.
    named = modules | {f"{n}.{stack}": m for n, m in modules.items() for stack in stack_names(m)}
    for pattern in skip:
        matches = {m for name, m in named.items() if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not matches:
            raise SelectionError(f"each pattern in skip must match a module, got {pattern!r}")
        found |= matches
    return found


def _experts(
    model: Module, modules: dict[str, Module], reasons: dict[Module, str]
) -> dict[str, FloatExperts]:
    """They are most of a model, so it is an error if some cannot be replaced."""
    found, ties = {}, tie_groups(model)
    stacked = {
        key: module for key, module in stacked_experts(model).items() if module not in reasons
    }
    for key, module in stacked.items():
        name = key.rpartition(".")[0]
        try:
            if not name:
                raise ValueError("a lone module cannot be replaced: use nn.Experts.from_float")
            if len({modules[each.rpartition(".")[0]] for each in ties[key]}) > 1:
                raise ValueError("it is tied to another module's")
            if name.endswith(_UNDER_ADAPTER):
                raise ValueError("an adapter adds to their floats, so merge that first")
            if name not in found:
                found[name] = float_experts(module)
        except ValueError as error:
            own = name.replace(_UNDER_ADAPTER, "").rpartition(".")[2]
            advice = f". To leave them in floats, name {own!r} in skip" * bool(name)
            raise SelectionError(
                f"{key!r} stacks experts that cannot be quantized: {error}{advice}"
            ) from None
    return {
        alias: floats
        for name, floats in found.items()
        for alias, module in modules.items()
        if module is modules[name]
    }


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
    weights = ((f"{n}.{w}", m) for n, m in modules.items() for w in stack_names(m) or ["weight"])
    yield "not in the checkpoint", (module for key, module in weights if key in absent)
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
    """`formats` are of layers and of stacks. The biases of experts count as any other bias."""
    for name, module in modules.items():
        for part, parameter in module.named_parameters(recurse=False):
            is_quantized = (
                isinstance(parameter, QuantizedWeight)
                or isinstance(module, GroupedLinear)
                or (name in formats and part == "weight")
                or f"{name}.{part.removesuffix(BIAS)}" in formats
            )
            is_matrix = parameter.dim() >= 2 and parameter.numel() > 0
            if not is_quantized and is_matrix and parameter.is_floating_point():
                is_convolution = isinstance(module, torch.nn.modules.conv._ConvNd)
                other = "convolutions" if is_convolution else "parameters of no linear layer"
                yield f"{name}.{part}".lstrip("."), reasons.get(module, other)
