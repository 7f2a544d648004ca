"""Finds a run of blocks that can be replayed one at a time, by watching the model on one batch."""

from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from tightbit._models.calibration.batches import Batch
from tightbit._models.calibration.twin import Twin

_HIDDEN = "hidden_states"
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)


class Stop(BaseException):
    """Ends a forward pass that has given all that was wanted of it."""


class Arguments(NamedTuple):
    """Those of a block, less its hidden states."""

    args: tuple[Any, ...] | None
    """None if the hidden states are passed by name."""
    kwargs: dict[str, Any]

    def call(self, block: Module, hidden: Tensor) -> Tensor:
        if self.args is None:
            return _first(block(**{_HIDDEN: hidden}, **self.kwargs))  # type: ignore[no-any-return]
        return _first(block(hidden, *self.args, **self.kwargs))  # type: ignore[no-any-return]


class Chain:
    """Blocks of which each takes the last one's output, and nothing else that a block computed.

    Attributes:
        blocks: Empty if the model has no such run.
        calls: How often each module ran.
        stages: The layers that ran, in order. Those that read one tensor are together.
    """

    def __init__(self, twin: Twin, layers: Collection[Module], batch: Batch) -> None:
        self._twin = twin
        self.calls: Counter[Module] = Counter()
        self.stages: list[list[Module]] = []
        self.blocks: list[Module] = []
        self._lengths: dict[Module, int | None] = {}
        seen: dict[Module, list[Any]] = {}
        follows: dict[Module, Module | None] = {}
        outputs: dict[Module, Tensor] = {}
        ends = {stack[-1] for stack in twin.stacks if stack}
        last_input = last_block = last_output = None

        def watch(module: Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            nonlocal last_input, last_block, last_output
            self.calls[module] += 1
            if module in layers or twin.is_block(module):
                seen.setdefault(module, []).append(_summary(twin, module, args, kwargs))
            if module in layers and self.calls[module] == 1:
                x = next(iter((*args, *kwargs.values())))
                if x is not last_input:
                    self.stages.append([])
                self.stages[-1].append(module)
                last_input = x
            if not twin.is_block(module):
                return forward(*args, **kwargs)
            hidden = _split(args, kwargs)[0]
            follows[module] = last_block if hidden is last_output else None
            output = forward(*args, **kwargs)
            if isinstance(hidden, Tensor) and isinstance(_first(output), Tensor):
                self._lengths[module] = None if isinstance(output, Tensor) else len(output)
                last_block, last_output = module, _first(output)
                if module in ends:
                    outputs[module] = last_output.clone()
            return output

        with twin.intercepting(watch):
            batch.run(twin)

        def weights(stack: list[Module]) -> int:
            inner = (m for block in stack for m in block.modules() if m in layers)
            return sum(p.numel() for layer in inner for p in layer.parameters())

        for stack in sorted(filter(weights, twin.stacks), key=weights, reverse=True):
            once = all(self.calls[block] == 1 and block in self._lengths for block in stack)
            if once and [follows[block] for block in stack[1:]] == stack[:-1]:
                self.blocks = stack
                if self._is_independent(batch, layers, seen, outputs[stack[-1]]):
                    return
        self.blocks = []

    def enter(self, batch: Batch) -> tuple[Tensor, list[Arguments]]:
        """The first block's hidden states, and the other arguments of each. No block runs."""
        states: list[Tensor] = []
        arguments: list[Arguments] = []

        def note(module: Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if module not in self.blocks:
                return forward(*args, **kwargs)
            if module is not self.blocks[len(arguments)]:
                raise Stop
            hidden, others = _split(args, kwargs)
            states.append(hidden)
            arguments.append(others)
            if module is self.blocks[-1]:
                raise Stop
            return self.as_output(module, hidden)

        with suppress(Stop), self._twin.intercepting(note):
            batch.run(self._twin)
        if len(arguments) != len(self.blocks):
            raise ValueError("the model runs other blocks on some batches than on the first")
        return states[0], arguments

    def as_output(self, block: Module, hidden: Tensor) -> Any:
        length = self._lengths[block]
        return hidden if length is None else (hidden, *[None] * (length - 1))

    def _is_independent(
        self, batch: Batch, layers: Collection[Module], seen: dict[Module, list[Any]], end: Tensor
    ) -> bool:
        """Runs the model with every block giving the last one's output. Nothing else may change."""
        again: dict[Module, list[Any]] = {}
        inner = {module for block in self.blocks for module in block.modules()} - {*self.blocks}
        wanted = {m: s for m, s in seen.items() if m not in inner}

        def skip(module: Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if module in seen:
                again.setdefault(module, []).append(_summary(self._twin, module, args, kwargs))
            if module in self.blocks:
                return self.as_output(module, end.clone())
            return forward(*args, **kwargs)

        try:
            with self._twin.intercepting(skip):
                batch.run(self._twin)
        except Exception:  # Its code is arbitrary, and needed more of the blocks.
            return False
        return again == wanted


def _first(output: Any) -> Any:
    return output[0] if isinstance(output, (tuple, list)) and output else output


def _split(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Arguments]:
    if args:
        return args[0], Arguments(args[1:], kwargs)
    return kwargs.get(_HIDDEN), Arguments(None, {k: v for k, v in kwargs.items() if k != _HIDDEN})


def _summary(twin: Twin, module: Module, args: Any, kwargs: Any) -> list[Any]:
    """Equal for equal arguments, a block's hidden states aside. One with state equals no other."""

    def of(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.shape, repr(float((leaf + 0).abs().sum(dtype=torch.float64)))
        return leaf if isinstance(leaf, _PLAIN) else object()

    if twin.is_block(module):
        args, kwargs = _split(args, kwargs)[1]
    return list(map(of, tree_leaves((args, kwargs))))
