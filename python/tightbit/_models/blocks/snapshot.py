"""Whether a block is still the one that was proved, and whether anything watches inside it."""

import inspect
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any

from torch.nn import Module
from torch.nn.modules import module as torch_modules

from tightbit._models.blocks.probe import Refusal, require
from tightbit.nn._linear import Linear

REPLICATE = "_replicate_for_data_parallel"

_COLLECTOR = "_active_collector"
_GLOBAL_HOOKS = (torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks)


def inner_modules(block: Module, called: Module | None) -> Iterator[tuple[str, Module]]:
    """Those whose calls a fused block leaves out."""
    for name, child in block.named_children():
        if child is not called:
            yield name, child
            yield from ((f"{name}.{inner}", each) for inner, each in inner_modules(child, called))


class Snapshot:
    """Copies of the dictionaries that hold a block's attributes, children and hooks.

    Comparing them takes a few microseconds, since equal entries are mostly the same objects.
    """

    def __init__(self, block: Module, called: Module | None, own_forward: type) -> None:
        """Refuses a block with hooks inside."""
        require(not any(_GLOBAL_HOOKS), "there are hooks on all modules")
        self._collector: Any = None
        self._live: list[Any] = [*_GLOBAL_HOOKS, block._modules]
        kinds = {type(block)}
        for name, module in inner_modules(block, called):
            forward = vars(module).get("forward")
            require(isinstance(forward, own_forward | None), f"{name} has a replaced forward")
            require(type(module) is Linear or not module.training, f"{name} is in training mode")
            for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
                # Once transformers has been asked for hidden states, it leaves idle hooks behind.
                if getattr(hook, "__name__", "") != "output_capturing_hook":
                    raise Refusal(f"{name} has a hook")
                self._collector = hook.__globals__.get(_COLLECTOR)
                require(self._collector is not None, f"{name} has a hook")
            hooks = (module._forward_hooks, module._forward_pre_hooks)
            self._live += [vars(module), module._modules, *hooks]
            kinds.add(type(module))
        modules = [block, *(module for _, module in inner_modules(block, called))]
        configs = {id(c): c for m in modules if hasattr(c := vars(m).get("config"), "__dict__")}
        self._live += map(vars, configs.values())
        self._copies = [each.copy() for each in self._live]
        self._own = _attributes(block)
        self._kinds = list(kinds)
        self._helpers = [getter for kind in kinds if (getter := _helpers_of(kind))]
        self._code = self._read_code()

    def _read_code(self) -> list[Any]:
        return [kind.forward for kind in self._kinds] + [get(of) for get, of in self._helpers]

    def holds(self, block: Module) -> bool:
        try:
            return (
                self._live == self._copies
                and self._own == _attributes(block)
                and self._code == self._read_code()
            )
        except (RuntimeError, ValueError):  # A changed tensor is neither true nor false.
            return False

    def is_recording(self) -> bool:
        return self._collector is not None and bool(self._collector.get())


def _attributes(block: Module) -> dict[str, Any]:
    """Its `forward` holds this snapshot, and a cycle would keep the weights after the model."""
    return vars(block) | {"forward": None, REPLICATE: None}


def _helpers_of(kind: type[Module]) -> tuple[Callable[[Any], Any], dict[str, Any]] | None:
    """How to look up the functions that its `forward` names, which a program may patch."""
    forward = inspect.unwrap(kind.forward)
    names = getattr(forward, "__globals__", {})
    used = [name for name in forward.__code__.co_names if callable(names.get(name))]
    return (itemgetter(*used), names) if used else None
