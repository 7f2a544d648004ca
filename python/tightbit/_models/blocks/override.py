"""An attribute of one module that takes the place of its class's method."""

import weakref
from typing import Any, ClassVar, TypeVar

from torch.nn import Module

from tightbit._models.blocks.probe import Refusal, require

Kind = TypeVar("Kind", bound="Override")

REPLICATE, REDUCE = "_replicate_for_data_parallel", "__reduce_ex__"


class Override:
    """It serves one module, so each way to copy that gives the copy another."""

    METHOD: ClassVar[str]

    # accelerate would copy a `__dict__` into its own wrapper.
    __slots__ = ("_reference",)

    def __init__(self, module: Module) -> None:
        # A cycle would keep the weights in memory after the model is deleted.
        self._reference = weakref.ref(module)

    @classmethod
    def slot_of(cls, module: Module) -> str:
        return cls.METHOD

    @classmethod
    def is_replaced_in(cls, module: Module) -> bool:
        """accelerate leaves the class's own method in the instance once it has removed a hook."""
        found = vars(module).get(cls.slot_of(module))
        return found is not None and found != getattr(type(module), cls.METHOD).__get__(module)

    @classmethod
    def of(cls: type[Kind], module: Module) -> Kind:
        found = vars(module).get(cls.slot_of(module))
        if not isinstance(found, cls):
            require(not cls.is_replaced_in(module), f"its {cls.METHOD} is replaced")
            raise Refusal("optimize has not seen it")
        return found

    @classmethod
    def install(cls, module: Module) -> None:
        if not cls.is_replaced_in(module):
            own = cls(module)
            slots = {cls.slot_of(module): own, REPLICATE: own.replicate, REDUCE: own.reduce}
            vars(module).update(slots)

    @classmethod
    def uninstall(cls, module: Module) -> None:
        state, slot = vars(module), cls.slot_of(module)
        if isinstance(state.get(slot), cls):
            del state[slot]
            if slot != cls.METHOD:
                state[slot] = getattr(type(module), cls.METHOD).__get__(module)
        for name in (REPLICATE, REDUCE):
            if isinstance(getattr(state.get(name), "__self__", None), cls):
                del state[name]

    def module(self) -> Any:
        if (module := self._reference()) is None:
            raise ReferenceError(f"tightbit.optimize: this {self.METHOD}'s module has been deleted")
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module(),)

    def reduce(self, protocol: int) -> tuple[Any, ...]:
        """The module's `__reduce_ex__`, for `copy` and `pickle`."""
        module = self.module()
        kind: Any = type(module)
        if (
            kind.__reduce_ex__ is not object.__reduce_ex__
            or kind.__reduce__ is not object.__reduce__
        ):
            return tuple(kind.__reduce_ex__(module, protocol))
        state = module.__getstate__()
        state = {k: v for k, v in state.items() if k not in (REPLICATE, REDUCE)}
        if state.get(self.METHOD) is self:
            del state[self.METHOD]
        return restore, (kind, type(self)), state

    def replicate(self) -> Module:
        """The module's `_replicate_for_data_parallel`."""
        module = self.module()
        replica: Module = getattr(type(module), REPLICATE)(module)
        self.uninstall(replica)
        return replica


def restore(kind: type[Module], override: type[Override]) -> Module:
    """A module that has no other state yet. Pickles name this function, and the overrides."""
    module = kind.__new__(kind)
    override.install(module)
    return module
