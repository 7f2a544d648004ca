"""Quantizes a model's layers in the order in which they run.

Two streams of hidden states go through the blocks: the float model's, and that of the model as it
has been quantized so far. Each layer learns to turn the second into what it would have made of the
first. One whose output is added to the residual stream also makes up for that stream's error.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves, tree_map_only

from tightbit._models.calibration.batches import Batch
from tightbit._models.calibration.chain import Chain, Stop
from tightbit._models.calibration.layers import Call, Layers, shape_of_layer
from tightbit._models.calibration.residual import Residual
from tightbit._models.calibration.twin import Twin
from tightbit._models.progress import Progress

_MOST_STAGES = 8
"""A block is replayed once for each. Any further layers share the last."""
_MOMENTS_BYTES = 4 * 2**30
_MEMO_BYTES = 2**30

Run = Callable[[], Any]


class _Stage(NamedTuple):
    groups: list[list[Module]]
    """The layers of each read one tensor."""
    stops: bool
    """Whether nothing more is needed once they have been reached."""


def quantize_in_order(twin: Twin, layers: Layers, batches: list[Batch], progress: Progress) -> None:
    chain = Chain(twin, layers.modules, batches[0])
    advance = progress.stage("calibrating", len(layers.modules))
    pending = dict.fromkeys(layers.modules)
    streams: list[list[Tensor]] = []
    if chain.blocks:
        states, arguments = zip(*map(chain.enter, batches), strict=True)
        streams = [list(states), list(states)]
        del states
    owners = Counter(module for block in chain.blocks for module in block.modules())
    for index, block in enumerate(chain.blocks):
        own = [m for m in block.modules() if m in pending and owners[m] == 1]

        def run(stream: int, batch: int, index: int = index) -> Tensor:
            hidden = streams[stream][batch].clone()
            return arguments[batch][index].call(chain.blocks[index], hidden)  # type: ignore[no-any-return]

        with twin.holding([block]):
            replay = _Replay(twin, layers, run, _memorable(block, own, chain))
            for stage in _stages(own, chain, layers):
                replay.quantize(stage, batches, advance)
            for batch in range(len(batches)):
                for stream, states in enumerate(streams):
                    states[batch] = replay.finish(stream, batch)
        for module in own:
            del pending[module]

    # A layer that several blocks share is only reached by running them.
    ends = [] if any(module in owners for module in pending) else streams

    def run_whole(stream: int, batch: int) -> None:
        batches[batch].run(twin)

    def skip(stream: int, batch: int, module: Module) -> Any:
        is_skipped = ends and module in chain.blocks
        return chain.as_output(module, ends[stream][batch].clone()) if is_skipped else None

    groups = _groups(pending, chain, layers)
    for stage in _within_memory(groups, layers):
        replay = _Replay(twin, layers, run_whole, set(), skip, has_reference=bool(ends))
        replay.quantize(stage, batches, advance, substitutes=False)


class _Replay:
    """Runs a block, or the whole model, on either stream, and as far as a stage needs.

    It remembers the outputs that can no longer change, and of a module that ends in the layer
    being quantized, that layer's input. So most products, and attention, are computed once.
    """

    _FLOATS, _QUANTIZED = 0, 1

    def __init__(
        self,
        twin: Twin,
        layers: Layers,
        run: Callable[[int, int], Any],
        memorable: set[Module],
        skip: Callable[[int, int, Module], Any] = lambda *_: None,
        has_reference: bool = True,
    ) -> None:
        self._twin, self._layers, self._run, self._skip = twin, layers, run, skip
        self._memorable, self._has_reference = memorable, has_reference
        self._memo: dict[tuple[int, int, Module, int], Callable[[], Any]] = {}
        self._room = _MEMO_BYTES
        self._weights: list[tuple[Module, str, tuple[Tensor, Tensor]]] = []

    def quantize(
        self,
        stage: _Stage,
        batches: list[Batch],
        advance: Callable[[], None],
        substitutes: bool = True,
    ) -> None:
        layers = self._layers
        collectors = {group[0]: layers.collector(group) for group in stage.groups}
        is_alone = len(stage.groups[0]) == 1 and not layers.is_stack(stage.groups[0][0])
        for index, batch in enumerate(batches):
            references: dict[Module, list[Call]] = {module: [] for module in collectors}

            def keep(module: Module, call: Call, kept: Any = references) -> None:
                # The rest of the pass may write to it.
                kept[module].append(call if stage.stops else _cloned(call))

            def add(module: Module, call: Call, kept: Any = references, at: Batch = batch) -> None:
                collectors[module].add(at, call, kept[module].pop(0) if kept[module] else None)

            if self._has_reference:
                self._pass(self._FLOATS, index, collectors, keep, stage.stops, is_alone)
            self._pass(self._QUANTIZED, index, collectors, add, stage.stops, is_alone)
        for group in stage.groups:
            for module, part, values in layers.quantize(group, collectors.pop(group[0])):
                if substitutes:
                    floats: Any = module._parameters[part]
                    self._weights.append((module, part, (floats, values(floats.dtype))))
            for _ in group:
                advance()

    def finish(self, stream: int, batch: int) -> Any:
        return self._pass(stream, batch, (), lambda *_: None, False)

    def _pass(
        self,
        stream: int,
        batch: int,
        wanted: Any,
        see: Callable[[Module, Call], None],
        stops: bool,
        finds_residual: bool = False,
    ) -> Any:
        calls: Counter[Module] = Counter()
        residual = Residual()
        last: tuple[Module, list[Any]] | None = None

        def around(module: Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            nonlocal last
            if (given := self._skip(stream, batch, module)) is not None:
                return given
            if module in wanted:
                arguments = [*args, *kwargs.values()]
                if not stops:
                    see(module, Call(arguments))
                elif finds_residual:
                    last = module, _cloned(arguments)
                    return residual.stand_in(arguments[0], shape_of_layer(module)[0])
                else:
                    last = module, arguments
                    raise Stop
            elif last is not None and module in self._layers.modules:
                raise Stop
            if module not in self._memorable:
                return forward(*args, **kwargs)
            calls[module] += 1
            key = (stream, batch, module, calls[module])
            if key in self._memo:
                return self._memo[key]()
            output = forward(*args, **kwargs)
            if last is None:
                # Whatever ends before the stop depends only on layers that are finished.
                if stops and self._reserve(output):
                    self._memo[key] = partial(_cloned, _cloned(output))
            elif (rebuild := residual.rebuilder(output)) is not None and self._reserve(last[1]):
                layer, inputs = last
                self._memo[key] = lambda: rebuild(layer.forward(*inputs))
                self._memorable -= {*module.modules()} - {module, layer}
            return output

        for module, part, weights in self._weights:
            module._parameters[part] = weights[stream]  # type: ignore[assignment]
        output = None
        with suppress(Stop), self._twin.intercepting(around):
            output = self._run(stream, batch)
        if last is not None:
            see(last[0], Call(last[1], residual.values))
        return output

    def _reserve(self, values: Any) -> bool:
        size = sum(x.nbytes for x in tree_leaves(values) if isinstance(x, Tensor))
        if fits := size <= self._room:
            self._room -= size
        return fits


_cloned: Callable[[Any], Any] = partial(tree_map_only, Tensor, torch.clone)


def _memorable(block: Module, own: Sequence[Module], chain: Chain) -> set[Module]:
    """Its layers, and those of its children that hold some."""

    def is_settled(child: Module) -> bool:
        # A layer that the first batch did not reach is quantized last, so later ones must reach it.
        layers = {*child.modules()}.intersection(own)
        return bool(layers) and all(chain.calls[layer] for layer in layers)

    parents = filter(is_settled, block.children())
    return {module for module in (*own, *parents) if chain.calls[module] == 1}


def _groups(modules: Iterable[Module], chain: Chain, layers: Layers) -> list[list[Module]]:
    """In the order in which they ran, and then those that did not."""
    left = dict.fromkeys(modules)
    groups = []
    for stage in chain.stages:
        own = [module for module in stage if module in left]
        shared = [
            module for module in own if chain.calls[module] == 1 and not layers.is_stack(module)
        ]
        groups += [shared, *([module] for module in own if module not in shared)]
    return [*filter(None, groups), *([module] for module in left if not chain.calls[module])]


def _stages(own: Sequence[Module], chain: Chain, layers: Layers) -> Iterator[_Stage]:
    groups = _groups(own, chain, layers)
    for _ in range(_MOST_STAGES):
        if not groups or chain.calls[groups[0][0]] != 1 or layers.is_routed(groups[0][0]):
            break
        yield _Stage([groups.pop(0)], stops=True)
    yield from _within_memory(groups, layers)


def _within_memory(groups: list[list[Module]], layers: Layers) -> Iterator[_Stage]:
    taken: list[list[Module]] = []
    total = 0
    for group in groups:
        size = layers.moments_bytes(group[0])
        if taken and total + size > _MOMENTS_BYTES:
            yield _Stage(taken, stops=False)
            taken, total = [], 0
        taken.append(group)
        total += size
    if taken:
        yield _Stage(taken, stops=False)
