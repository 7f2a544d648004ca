"""Parameters that several modules share."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch.nn import Module


def tie_groups(model: Module) -> dict[str, list[str]]:
    """For each parameter's name, all the names that it has.

    transformers ties a model only after loading it, so on the meta device its plan counts too.
    """
    parameters = dict(model.named_parameters(remove_duplicate=False))
    owner = {name: id(parameter) for name, parameter in parameters.items()}
    for target, source in declared_ties(model).items():
        if all(name in parameters and parameters[name].is_meta for name in (target, source)):
            old, new = owner[target], owner[source]
            if old != new:
                owner = {name: new if each == old else each for name, each in owner.items()}
    groups: dict[int, list[str]] = defaultdict(list)
    for name, each in owner.items():
        groups[each].append(name)
    return {name: groups[each] for name, each in owner.items()}


def declared_ties(model: Module) -> dict[str, str]:
    """Of a transformers model: the source of each parameter that is tied to another."""
    return dict(getattr(model, "all_tied_weights_keys", None) or {})


def forget_ties(model: Module, is_lost: Callable[[Any, Any], bool]) -> None:
    """So that `tie_weights` does not put one of such a pair in the place of the other."""
    for module in model.modules():
        if not hasattr(module, "all_tied_weights_keys"):
            continue
        # transformers strikes a pair with different values only from its present list.
        ties = declared_ties(module) | module.get_expanded_tied_weights_keys()  # type: ignore[operator]
        tensors = dict(module.named_parameters(remove_duplicate=False)) if ties else {}
        kept = {a: b for a, b in ties.items() if not is_lost(tensors.get(a), tensors.get(b))}
        if kept != ties:
            vars(module).update(all_tied_weights_keys=kept, _tied_weights_keys=dict(kept))
