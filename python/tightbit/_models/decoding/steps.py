"""A run of decode steps, for which the layers' operands and the cache's buffers are found once."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import pad

from tightbit._models.blocks.forward import is_plain_inference
from tightbit._models.blocks.kv_cache import StandInCache
from tightbit._models.blocks.probe import require
from tightbit._models.decoding.attention import SlicedAttention
from tightbit._models.decoding.buffers import Buffers
from tightbit._models.decoding.inputs import Inputs
from tightbit._models.decoding.layers import AllLayers, Chain, EachLayer
from tightbit._models.decoding.proof import Proof
from tightbit._models.decoding.twin import with_one_layer
from tightbit._models.decoding.weights import Weights

_UNCHECKED_STEPS = 32


class Steps:
    """A step refuses, if at all, before it changes what the cache shows."""

    def __init__(self, model: Module, proof: Proof, inputs: Inputs, steps: int) -> None:
        """It makes room for so many steps at most."""
        require(is_plain_inference(proof.like), "it needs gradients, or runs under autocast")
        self._model, self._proof, self._first = model, proof, inputs
        self._called = model
        self._weights = Weights(model, proof.like.device)
        self._layers = {
            forward: (layer, layer.operands(proof.like), layer.attention.sinks())
            for forward, layer in proof.layers.items()
        }
        mask = None if inputs.mask is None else inputs.mask.cpu()
        self._padding = _left_padding(mask, inputs)
        layers = list(proof.layers.values())
        self._buffers = Buffers(inputs.cache, layers, proof.like, steps, self._weights.bytes)
        require(self._buffers.sequences == len(inputs.ids), "its cache has other sequences")
        self._mask = None if mask is None else pad(mask, (0, self._buffers.steps), value=1)
        self._done = 0

    def is_full(self) -> bool:
        return self._done == self._buffers.steps

    def look_ahead(self, sequences: Tensor) -> None:
        """May start the next step, on the guess that it takes the last token of each."""

    def step(self, inputs: Inputs, runs_user_code: bool) -> Any:
        """Unless the loop runs a user's code, only another thread could change the model."""
        first, mask = self._first, self._mask
        checks = self._done > 0 and (runs_user_code or self._done % _UNCHECKED_STEPS == 0)
        require(
            (not checks or (self._proof.holds(self._model) and self._weights.are_unchanged()))
            and self._buffers.are_shown_by(inputs.cache)
            and inputs.options == first.options
            and (inputs.ids.shape, inputs.ids.device) == (first.ids.shape, first.ids.device),
            "something has changed",
        )
        if mask is None or inputs.mask is None:
            require(mask is inputs.mask, "its mask has changed")
        else:
            tokens = self._buffers.tokens + self._done + 1
            require(torch.equal(inputs.mask.cpu(), mask[:, :tokens]), "its mask has changed")
        logits = self._logits_of(inputs)
        self._done += 1
        self._buffers.show(self._done)
        return self._proof.output_type(logits=logits, **{inputs.cache_name: inputs.cache})

    def _logits_of(self, inputs: Inputs) -> Tensor:
        raise NotImplementedError

    def _run(self, inputs: Inputs, layers: StandInCache) -> Tensor:
        logits: Tensor = type(self._model).forward(self._called, **inputs.arguments(layers)).logits
        return logits


class EagerSteps(Steps):
    def __init__(self, model: Module, proof: Proof, inputs: Inputs, steps: int) -> None:
        super().__init__(model, proof, inputs, steps)
        is_dense = all(
            layer.called_mlp is None and sinks is None for layer, _, sinks in self._layers.values()
        )
        self._chain = Chain(self._layers, proof.like) if is_dense and proof.is_chain else None
        if self._chain is not None and proof.skips_layers:
            self._called = with_one_layer(model, self._chain.last.module())

    def _logits_of(self, inputs: Inputs) -> Tensor:
        attention = SlicedAttention(self._buffers, self._padding, self._done)
        if self._chain is None:
            return self._run(inputs, EachLayer(self._layers, attention))
        return self._run(inputs, AllLayers(self._chain, attention))


def _left_padding(mask: Tensor | None, inputs: Inputs) -> Tensor | None:
    """`[B, 1]` on the CPU: how many tokens each sequence starts with that are masked, if any."""
    if mask is None:
        return None
    mask = mask.bool()
    require(
        mask.shape == (len(inputs.ids), inputs.cache.get_seq_length() + 1)
        and mask[:, -1].all()
        and (mask[:, 1:] >= mask[:, :-1]).all(),
        "its mask has more than padding on the left",
    )
    return None if mask.all() else (~mask).sum(1, keepdim=True)
