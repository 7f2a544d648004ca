"""Whether a block is still the one that was proved, and whether anything watches inside it."""

import inspect
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any

from torch.nn import Module
from torch.nn.modules import module as torch_modules

from tightbit._models.blocks.override import REDUCE, REPLICATE, Override
from tightbit._models.blocks.probe import Refusal, require
from tightbit.nn._linear import Linear

_OURS = dict.fromkeys(
    ("forward", "_old_forward", "_get_stopping_criteria", "__call__", REPLICATE, REDUCE)
)
_SWITCHED = dict.fromkeys(["_experts_implementation_internal"])
"""What `generate` changes in a configuration, to and fro, with no effect on the results."""

_COLLECTOR = "_active_collector"
_GLOBAL_HOOKS = (torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks)


def has_own_forward(module: Module, forward: Any) -> bool:
    """Given the instance's."""
    return forward is None or forward == type(module).forward.__get__(module)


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

    def __init__(self, block: Module, called: Module | None) -> None:
        """Refuses a block with hooks inside."""
        require(not any(_GLOBAL_HOOKS), "there are hooks on all modules")
        self._collector: Any = None
        self._live: list[Any] = [*_GLOBAL_HOOKS, block._modules]
        self._inner: list[Module] = []
        for name, module in inner_modules(block, called):
            forward = vars(module).get("forward")
            is_own = isinstance(forward, Override) or has_own_forward(module, forward)
            require(is_own, f"{name} has a replaced forward")
            is_ours = type(module).__module__.startswith("tightbit.")
            require(is_ours or not module.training, f"{name} is in training mode")
            for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
                # Once transformers has been asked for hidden states, it leaves idle hooks behind.
                if getattr(hook, "__name__", "") != "output_capturing_hook":
                    raise Refusal(f"{name} has a hook")
                self._collector = hook.__globals__.get(_COLLECTOR)
                require(self._collector is not None, f"{name} has a hook")
            hooks = (module._forward_hooks, module._forward_pre_hooks)
            self._live += [vars(module), module._modules, *hooks]
            self._inner.append(module)
        modules = [block, *self._inner]
        configs = {id(c): c for m in modules if hasattr(c := vars(m).get("config"), "__dict__")}
        self._configs = list(map(vars, configs.values()))
        self._settings = _copy_containers(self._read_settings())
        self._copies = [each.copy() for each in self._live]
        self._children = [each._modules for each in modules]
        self._first_children = [each.copy() for each in self._children]
        self._own = _attributes(block)
        self._kinds: list[type[Module]] = list({type(each) for each in modules})
        self._helpers = _helpers_of([kind for kind in self._kinds if kind is not Linear])
        self._code = self._read_code(block)

    def _read_settings(self) -> list[dict[str, Any]]:
        return [config | _SWITCHED for config in self._configs]

    def _read_code(self, block: Module) -> list[Any]:
        return [
            type(block),
            *map(type, self._inner),
            *[kind.forward for kind in self._kinds],
            *[get(names) for get, names in self._helpers],
        ]

    def has_same_children(self) -> bool:
        return self._children == self._first_children

    def holds(self, block: Module) -> bool:
        try:
            return (
                self._live == self._copies
                and self._settings == self._read_settings()
                and self._own == _attributes(block)
                and self._code == self._read_code(block)
            )
        except (RuntimeError, ValueError):  # A changed tensor is neither true nor false.
            return False

    def is_recording(self) -> bool:
        return self._collector is not None and bool(self._collector.get())


def _copy_containers(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copy_containers(each) for key, each in value.items()}
    return list(map(_copy_containers, value)) if type(value) is list else value


def _attributes(block: Module) -> dict[str, Any]:
    """Its `forward` holds this snapshot, and a cycle would keep the weights after the model."""
    return vars(block) | _OURS


def _helpers_of(kinds: list[type[Module]]) -> list[tuple[Callable[[Any], Any], dict[str, Any]]]:
    """Getters of what a program may patch: each `forward`'s callees and its file's functions."""
    files: dict[int, tuple[set[str], dict[str, Any]]] = {}
    for forward in (inspect.unwrap(kind.forward) for kind in kinds):
        names = getattr(forward, "__globals__", {})
        used, _ = files.setdefault(id(names), (set(), names))
        called = getattr(getattr(forward, "__code__", None), "co_names", ())
        used |= {name for name in called if callable(names.get(name))}
        used |= {
            name
            for name, value in names.items()
            if inspect.isfunction(value) and value.__module__ == forward.__module__
        }
    return [(itemgetter(*used), names) for used, names in files.values() if used]
