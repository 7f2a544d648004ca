"""A copy of a model's modules that calibration may change, with a block's weights at a time."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleDict, ModuleList, Sequential

from tightbit._functional.products import linear
from tightbit.nn._float_layers import BOUND_ATTRIBUTES, has_own_forward
from tightbit.nn._module import QuantizedModule

Reader = Callable[[str], Tensor]
"""A parameter or buffer by its name, on the meta device if it has no values."""
Around = Callable[[Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Stands in for a module's `forward`. It gets the module, that `forward`, and its arguments."""

_ALIGNMENT = 64


def call_through(_: Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)


class Twin:
    """The original is only read, so whatever stops a calibration leaves it as it was.

    Attributes:
        stacks: The outermost lists of modules. Each of those blocks has weights only while it runs,
            or is held.
        dtype: Of the floats, where that is not the original's: a CPU computes in float32.
        operand_dtype: What the operands of its large products are rounded to, if they are.
    """

    def __init__(
        self,
        original: Module,
        read: Reader,
        device: torch.device,
        operand_dtype: torch.dtype | None = None,
    ) -> None:
        self.read, self.device, self.operand_dtype = read, device, operand_dtype
        self.dtype = torch.float32 if device.type == "cpu" else None
        self._configs: dict[int, Any] = {}
        self.model: Any = self._copied(original, {}).eval()
        choose_attention = getattr(self.model, "set_attn_implementation", None)
        if choose_attention and getattr(self.model, "_supports_sdpa", False):
            # So that the bytes do not depend on how the model was loaded.
            choose_attention("sdpa")
        self.names = {module: name for name, module in self.model.named_modules()}
        self.stacks = list(_stacks(self.model))
        self.fetch: Callable[[str], Tensor] = lambda key: self.place(read(key))
        self._around: Around = call_through
        self._blocks = dict.fromkeys(block for stack in self.stacks for block in stack)
        self._held: set[Module] = set()
        self._inner = {module for block in self._blocks for module in block.modules()}
        self._compute_buffers()
        self.load_outer()
        for module in self.names:
            if type(module).forward is not Module.forward:
                vars(module)["forward"] = _Forward(self._call, module, self._forward_of(module))

    def place(self, value: Any) -> Any:
        """A tensor on the device, and in the dtype, that the twin computes in."""
        if not isinstance(value, Tensor) or value.is_meta:
            return value
        placed = value.detach().to(self.device, self.dtype if value.is_floating_point() else None)
        # BLAS sums in another order from a tensor that is mapped at an odd place in a file.
        is_unfit = placed.data_ptr() % _ALIGNMENT or placed.is_inference()
        return placed.clone() if is_unfit else placed

    def load_outer(self) -> None:
        """Those weights that are in no block stay."""
        self._load(module for module in self.names if module not in self._inner)

    @contextmanager
    def intercepting(self, around: Around) -> Iterator[None]:
        self._around = around
        try:
            yield
        finally:
            self._around = call_through

    @contextmanager
    def holding(self, blocks: Iterable[Module]) -> Iterator[None]:
        new = [block for block in blocks if block not in self._held]
        modules = [module for block in new for module in block.modules()]
        before = [(each, dict(each)) for m in modules for each in (m._parameters, m._buffers)]
        self._held.update(new)
        try:
            self._load(modules)
            yield
        finally:
            self._held.difference_update(new)
            for registry, tensors in before:
                registry.update(tensors)  # type: ignore[arg-type]

    def blocks_that_fit(self) -> Iterator[Module]:
        """In half of the device's memory."""
        if self.device.type == "cuda":
            room = torch.cuda.mem_get_info(self.device)[0] // 2
        else:
            room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        for block in self._blocks:
            room -= sum(p.numel() * (self.dtype or p.dtype).itemsize for p in block.parameters())
            if room > 0:
                yield block

    def is_block(self, module: Module) -> bool:
        return module in self._blocks

    def _forward_of(self, module: Any) -> Callable[..., Any]:
        if getattr(module.forward, "__func__", None) is not torch.nn.Linear.forward:
            return module.forward  # type: ignore[no-any-return]
        return lambda input: linear(input, module.weight, module.bias, self.operand_dtype)

    def _call(self, module: Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        def loaded(*args: Any, **kwargs: Any) -> Any:
            with self.holding([module]):
                return forward(*args, **kwargs)

        return self._around(module, loaded if module in self._blocks else forward, args, kwargs)

    def _load(self, modules: Iterable[Module]) -> None:
        for module in modules:
            if isinstance(module, QuantizedModule):
                continue
            registries: Any = (module._parameters, module._buffers)
            for registry in registries:
                for name, tensor in registry.items():
                    if tensor is not None:
                        values = self.fetch(f"{self.names[module]}.{name}".lstrip("."))
                        registry[name] = self.place(tensor) if values.is_meta else values

    def _copied(self, module: Module, copies: dict[Module, Module]) -> Module:
        if module in copies:
            return copies[module]
        if isinstance(module, QuantizedModule):
            return copies.setdefault(module, copy.deepcopy(module).to(self.device, self.dtype))
        twin = copies[module] = object.__new__(type(module))
        for name, value in vars(module).items():
            if name in BOUND_ATTRIBUTES and not (name == "forward" and has_own_forward(module)):
                continue
            if isinstance(value, MethodType) and value.__self__ is module:
                value = MethodType(value.__func__, twin)
            elif hasattr(value, "sub_configs"):
                value = copy.deepcopy(value, self._configs)
            vars(twin)[name] = copy.copy(value) if isinstance(value, dict) else self.place(value)
        for name, child in module._modules.items():
            twin._modules[name] = None if child is None else self._copied(child, copies)
        return twin

    def _compute_buffers(self) -> None:
        """No checkpoint holds such buffers as RoPE's frequencies: transformers computes them."""
        absent = {
            (module, name)
            for module in self.names
            for name in module._non_persistent_buffers_set
            if (buffer := module._buffers.get(name)) is not None and buffer.is_meta
        }
        if not (absent and hasattr(self.model, "initialize_weights")):
            return
        # Initializing writes to every tensor, so the original's are put aside.
        aside = []
        for module in self.names:
            vars(module).pop("_is_hf_initialized", None)
            registries: Any = (module._parameters, module._buffers)
            for registry in registries:
                for name, tensor in registry.items():
                    if (module, name) in absent:
                        registry[name] = torch.zeros_like(tensor, device="cpu")
                    elif tensor is not None:
                        aside.append((registry, name, tensor))
                        registry[name] = torch.empty_like(tensor, device="meta")
        self.model.initialize_weights()
        for registry, name, tensor in aside:
            registry[name] = tensor


class _Forward:
    """It has the signature of the `forward` that it wraps, which transformers inspects."""

    def __init__(self, call: Around, module: Module, forward: Callable[..., Any]) -> None:
        self._call, self.__wrapped__ = partial(call, module, forward), forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs)


def _stacks(module: Module) -> Iterator[list[Module]]:
    children = list(module.children())
    is_list = isinstance(module, (ModuleList, Sequential))
    if is_list and not any(isinstance(child, (ModuleList, ModuleDict)) for child in children):
        yield children
    else:
        for child in children:
            yield from _stacks(child)
