"""Decode steps as replays of a CUDA graph, which run on a stream of their own.

    the loop's stream   | sample n |--- stop? (the host waits here) ---|        | sample n + 1 |
    the graph's stream             |------------------ step n + 1 --------------|

So the host's work for a token, its wait included, falls within the step before. A step that was
started in vain has written only a row that the cache does not show.

A graph is replayed in a later call only if every address in it is the same again.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tightbit._models.blocks.probe import refusing, require
from tightbit._models.decoding.attention import IndexedAttention, index_table
from tightbit._models.decoding.inputs import Inputs
from tightbit._models.decoding.layers import EachLayer
from tightbit._models.decoding.proof import Proof
from tightbit._models.decoding.steps import Steps
from tightbit._native.graph import Graph, private_stream
from tightbit._native.invariance import is_batch_invariant
from tightbit._native.library import ops
from tightbit._native.targets import features_of

_KEPT_GRAPHS = 4


class _Workspace:
    """What one thread at a time runs its graphs on. It lasts as long as the process."""

    def __init__(self, device: torch.device) -> None:
        with torch.cuda.device(device):
            self.stream = private_stream(device)
            self.pool = torch.cuda.MemPool()


_IDLE: dict[torch.device, list[_Workspace]] = defaultdict(list)


def _give_back(workspace: _Workspace, stream: torch.cuda.Stream, *_in_use: Any) -> None:
    stream.wait_stream(workspace.stream)
    _IDLE[stream.device].append(workspace)


def _values_of(tensors: Iterable[Tensor]) -> list[Any]:
    """The host takes less time over these copies than over the launches of `torch.equal`."""
    return [each.tolist() for each in tensors]


@dataclass(frozen=True)
class _Captured:
    key: Any
    ids: Tensor
    positions: Tensor
    indexes: Tensor
    graph: Graph[Tensor]


class GraphSteps(Steps):
    def __init__(self, model: Module, proof: Proof, inputs: Inputs, steps: int) -> None:
        device = proof.like.device
        require(torch._C._len_torch_dispatch_stack() == 0, "a dispatch mode is watching")
        require(
            torch.cuda.get_allocator_backend() == "native" and torch.cuda.memory_allocated(device),
            "torch's caching allocator is off",
        )
        super().__init__(model, proof, inputs, steps)
        self._table = index_table(self._buffers, self._padding).to(device)
        try:
            workspace = _IDLE[device].pop()
        except IndexError:
            workspace = _Workspace(device)
        self._own, self._loop = workspace.stream, torch.cuda.current_stream(device)
        self._guess: list[Tensor] = []
        in_use = (self._weights, self._buffers, self._table, self._guess)
        weakref.finalize(self, _give_back, workspace, self._loop, *in_use).atexit = False

        slabs = [
            (slab.rows.data_ptr(), slab.rows.shape, slab.span.window)
            for slab in self._buffers.slabs
        ]
        places = [[layer.cache_index for layer in slab.layers] for slab in self._buffers.slabs]
        shapes = (
            inputs.ids.dtype,
            inputs.positions.dtype,
            inputs.positions.shape,
            self._table.shape[1],
        )
        settings = (features_of(device), is_batch_invariant(), ops._tuning_changes())
        key = (slabs, places, shapes, settings, self._weights.key())
        kept = proof.graphs.setdefault(workspace, [])
        found = next((each for each in kept if each.key == key), None)
        self._captured: _Captured = found or self._capture(key, inputs, workspace)
        kept[:] = [self._captured, *(each for each in kept if each is not found)][:_KEPT_GRAPHS]

    def _capture(self, key: Any, inputs: Inputs, workspace: _Workspace) -> _Captured:
        with refusing(), torch.cuda.stream(self._own):
            # A later call may be outside inference mode.
            with torch.inference_mode(False):
                ids, positions = torch.empty_like(inputs.ids), torch.empty_like(inputs.positions)
                indexes = torch.empty_like(self._table[0])
            static = replace(inputs, ids=ids, positions=positions)
            layers = EachLayer(self._layers, IndexedAttention(self._buffers, indexes))
            graph = Graph(lambda: self._run(static, layers), workspace.pool, indexes.device)
        return _Captured(key, ids, positions, indexes, graph)

    def look_ahead(self, sequences: Tensor) -> None:
        ids = sequences[:, -1:]
        fits = (ids.shape, ids.device) == (self._first.ids.shape, self._first.ids.device)
        if fits and self._done > 0 and not self.is_full() and not self._guess:
            self._launch(ids, self._next_positions)

    def _launch(self, ids: Tensor, positions: Tensor) -> None:
        captured = self._captured
        self._guess[:] = ids, positions
        self._versions: list[int] = self._weights.versions()
        with torch.cuda.stream(self._own):
            captured.indexes.copy_(self._table[self._done])
            self._own.wait_stream(self._loop)
            captured.ids.copy_(ids)
            captured.positions.copy_(positions)
            captured.graph.launch()

    def _logits_of(self, inputs: Inputs) -> Tensor:
        given = (inputs.ids, inputs.positions)
        if self._guess and (
            _values_of(self._guess) != _values_of(given)
            or self._versions != self._weights.versions()
        ):
            self._loop.wait_stream(self._own)
            self._guess.clear()
        if not self._guess:
            require(inputs.positions.shape == self._first.positions.shape, "something has changed")
            self._launch(*given)
        self._next_positions = inputs.positions + 1
        self._loop.wait_stream(self._own)
        self._guess.clear()
        return self._captured.graph.result.clone()
