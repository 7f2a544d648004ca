"""Recognises the routers and the stacked experts of a mixture of experts."""

import re

from torch.nn import Module

from tightbit.nn._float_layers import is_layer

_ROUTER_CLASS = re.compile(r"(Router(MLP)?|Gating|(Moe|MoE|MOE|TopK|Topk)\w*Gate)$")
_ROUTER_NAME = re.compile(r"(^|_)(gate|gating|router|wg)$")
_EXPERTS = re.compile(r"(?<!shared_)(?<!shared)experts|expertglu", re.IGNORECASE)


def routers(model: Module) -> set[Module]:
    """A small error in their scores sends a token to another expert."""
    found: set[Module] = set()
    for module in model.modules():
        children = dict(module.named_children())
        has_experts = any(_holds_experts(name, child) for name, child in children.items())
        for name, child in children.items():
            if _holds_experts(name, child) or any(map(_is_experts_class, child.modules())):
                continue
            if (
                "router" in name.split("_")
                or _ROUTER_CLASS.search(type(child).__name__)
                or (has_experts and _ROUTER_NAME.search(name))
            ):
                found |= set(child.modules())
    return found


def stacked_experts(model: Module) -> dict[str, Module]:
    """The modules that hold many experts in one parameter, by the name of each such parameter."""
    return {
        f"{name}.{part}".lstrip("."): module
        for name, module in model.named_modules()
        if _holds_experts(name.rpartition(".")[2], module) and not is_layer(module)
        for part, parameter in module.named_parameters(recurse=False)
        if parameter.dim() >= 2 and "bias" not in part
    }


def _holds_experts(name: str, module: Module) -> bool:
    return _EXPERTS.search(name) is not None or _is_experts_class(module)


def _is_experts_class(module: Module) -> bool:
    return _EXPERTS.search(type(module).__name__) is not None
