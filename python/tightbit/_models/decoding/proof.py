"""Whether a model's decode step may run with its layers bound to a cache of ours.

The model's own `forward` still runs around the layers, or is captured. So that is run twice here,
with layers that return their input:

1. With a long cache and a padded batch. Each layer's mask must show just the keys of its window.
2. With no usable mask and a cache that answers nothing, as in a bound step. The logits must be the
   same. On a GPU, each op must also be one that a graph can hold.

On a CPU a third run finds whether the layers are a chain, whose links nothing else touches.
"""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tightbit._models.blocks.attention import suits_flash
from tightbit._models.blocks.decoder_layer import DecoderLayer, looks_like_decoder_layer
from tightbit._models.blocks.forward import FusedForward, is_plain_inference
from tightbit._models.blocks.kv_cache import StandInCache, find_layer
from tightbit._models.blocks.probe import Refusal, refusing, require
from tightbit._models.blocks.snapshot import Snapshot, has_own_forward
from tightbit._models.decoding.inputs import Inputs
from tightbit._models.decoding.twin import with_one_layer

_LEAST_PROBED_TOKENS = 8191
_UNPADDED_TOKENS = 2
_NAMESPACES = ("aten", "prim", "tightbit")
_ONE_MODE = threading.RLock()


class Proof:
    """It holds until the model changes, whatever its weights are or become.

    Attributes:
        layers: The fused form of each layer, by its `forward`.
        like: An empty tensor with the dtype and the device of the hidden states.
        is_chain: Whether the last layer may run them all.
        skips_layers: Whether the model then need not call the others.
        tokens: The length up to which the masks are known.
        graphs: For `graphs.py` to keep those that it has captured under this proof.
    """

    def __init__(self, model: Any, inputs: Inputs) -> None:
        require(not model.training, "it is in training mode")
        require(not (model._forward_hooks or model._forward_pre_hooks), "the model has a hook")
        require(_calls_own_forward(model), "its forward or its __call__ is replaced")
        is_compiled = any(each._compiled_call_impl is not None for each in model.modules())
        require(not is_compiled, "a part of it is compiled")
        layers = [each for each in model.modules() if looks_like_decoder_layer(each)]
        for layer in layers:
            FusedForward.of(layer).check_layers()
        self._snapshot = Snapshot(model, None)
        self.tokens = 4 * _tokens_in(inputs.cache) + _LEAST_PROBED_TOKENS
        self._setting = (inputs.options, inputs.ids.device, model.dtype)
        self.graphs: dict[Any, Any] = {}

        twice = replace(
            inputs, ids=inputs.ids[:1].repeat(2, 1), positions=inputs.positions[:1].repeat(2, 1)
        )
        with refusing(), self._keeping_state(model):
            masks = _MaskProbe(self.tokens, len(layers), inputs.ids.device)
            expected = type(model).forward(model, **twice.arguments(masks, masks.padding))
            self.layers, self.like = masks.layers, masks.like
            mute = _MuteProbe(self.layers)
            with _checking_ops(self.like.device) if self.like.is_cuda else nullcontext():
                found = type(model).forward(model, **twice.arguments(mute))
            self.is_chain = self.skips_layers = False
            if self.like.is_cpu:
                self._try_chain(model, twice, found.logits)
        require(list(found.keys()) == ["logits", inputs.cache_name], "it returns more than logits")
        require(found[inputs.cache_name] is mute, "it makes a cache of its own")
        is_equal = torch.allclose(found.logits, expected.logits, rtol=0, atol=0, equal_nan=True)
        require(is_equal, "its code reads the mask or the cache")
        self.output_type = type(found)

    def _try_chain(self, model: Module, inputs: Inputs, expected: Tensor) -> None:
        *_, last = self.layers

        def holds_for(module: Module) -> _ChainProbe | None:
            chain = _ChainProbe(last)
            logits = type(module).forward(module, **inputs.arguments(chain)).logits
            return chain if chain.is_linked and torch.equal(logits, expected) else None

        chain = holds_for(model)
        self.is_chain = chain is not None
        if chain is not None and all(each is chain.tables[0] for each in chain.tables):
            with suppress(Exception):
                short = holds_for(with_one_layer(model, last.module()))
                self.skips_layers = short is not None and all(
                    map(torch.equal, short.tables[-1], chain.tables[-1])
                )

    @contextmanager
    def _keeping_state(self, model: Module) -> Iterator[None]:
        """A probe must not, for one, reset a rotary embedding that has grown with the context."""
        inner = [each for each in model.modules() if each is not model]
        states = [(state, state.copy()) for m in inner for state in (vars(m), m._buffers)]
        try:
            yield
        finally:
            if not (is_unchanged := self._snapshot.holds(model)):
                for state, before in states:
                    state.update(before)
                    for name in state.keys() - before.keys():
                        del state[name]
        require(is_unchanged, "it keeps something from each call")

    def holds(self, model: Module) -> bool:
        return (
            self._snapshot.holds(model)
            and not (model._forward_hooks or model._forward_pre_hooks)
            and _calls_own_forward(model)
            and all(layer.attention.is_softmax() for layer in self.layers.values())
        )

    def covers(self, model: Any, inputs: Inputs) -> bool:
        return (
            self.holds(model)
            and not self._snapshot.is_recording()
            and (inputs.options, inputs.ids.device, model.dtype) == self._setting
            and 2 * _tokens_in(inputs.cache) < self.tokens
        )


def _calls_own_forward(model: Module) -> bool:
    is_plain = type(model).__call__ is Module.__call__
    return is_plain and has_own_forward(model, vars(model).get("forward"))


def _tokens_in(cache: Any) -> int:
    find_layer(cache, 0)
    return int(cache.get_seq_length())


class _MaskProbe(StandInCache):
    def __init__(self, tokens: int, layers: int, device: torch.device) -> None:
        self._cache = sys.modules["transformers.cache_utils"].DynamicCache()
        rows = torch.zeros(1, 1, tokens, 1, dtype=torch.bool, device=device)
        for index in range(layers):
            self._cache.update(rows, rows, index)
        self._ages = torch.arange(tokens, -1, -1, device=device)
        lengths = torch.tensor([[tokens + 1], [_UNPADDED_TOKENS]], device=device)
        self.padding = (self._ages < lengths).long()
        self.layers: dict[FusedForward, DecoderLayer] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def run_layer(self, forward: Any, /, *args: Any, **arguments: Any) -> Tensor:
        (x,) = args
        require(is_plain_inference(x), "it needs gradients, or runs under autocast")
        layer = forward.layer_for(x, arguments)
        layer.check_arguments(x, arguments)
        layer.operands(x)
        indexes = [each.cache_index for each in self.layers.values()]
        require(layer.cache_index not in indexes, "two layers share their keys")
        require(layer.attention.is_softmax(), "its attention is no plain softmax")
        require(x.device == self.padding.device, "its layers are on several devices")
        require(
            x.is_cpu or suits_flash(x.new_empty(layer.cache_shape)),
            "FlashAttention is off, or does not take its dtype or its heads",
        )
        mask, window = arguments["attention_mask"], layer.attention.window
        expected = self.padding.bool() & (self._ages < (window or len(self._ages)))
        if mask.is_floating_point():
            require(((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all(), "it has a bias")
            mask = mask == 0
        require(torch.equal(mask, expected[:, None, None]), "its mask is no causal window")
        self.layers[forward], self.like = layer, x.new_empty(0)
        return x  # type: ignore[no-any-return]


class _MuteProbe(StandInCache):
    def __init__(self, layers: dict[FusedForward, DecoderLayer]) -> None:
        self._layers = layers

    def run_layer(self, forward: Any, /, *args: Any, **arguments: Any) -> Tensor:
        x: Tensor = args[0]
        if (mlp := self._layers[forward].called_mlp) is not None and x.is_cuda:
            mlp(x)
        return x


class _ChainProbe(StandInCache):
    """The last layer returns the input of the first, and all others NaNs."""

    def __init__(self, last: FusedForward) -> None:
        self._last, self.is_linked = last, True
        self._first: Tensor | None = None
        self._link: Tensor | None = None
        self.tables: list[tuple[Tensor, Tensor]] = []

    def run_layer(self, forward: Any, /, *args: Any, **arguments: Any) -> Tensor:
        x: Tensor = args[0]
        if self._first is None:
            self._first = self._link = x
        self.is_linked &= x is self._link
        self.tables.append(arguments["position_embeddings"])
        self._link = self._first if forward is self._last else torch.full_like(x, torch.nan)
        return self._link


@contextmanager
def _checking_ops(device: torch.device) -> Iterator[None]:
    """A mode restores a flag of the whole process as it ends, so two must not overlap."""
    with _ONE_MODE, _GraphCheck(device):
        yield


class _GraphCheck(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = op(*args, **kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs, result)) if isinstance(each, Tensor)]
        has_free_shape = torch.Tag.dynamic_output_shape in op.tags and (
            op is not torch.ops.aten.index.Tensor or any(t.dtype == torch.bool for t in tensors)
        )
        if (
            op.namespace not in _NAMESPACES
            or has_free_shape
            or {torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded} & {*op.tags}
            or any(each.device != self._device and each.numel() > 0 for each in tensors)
        ):
            raise Refusal(f"a graph cannot hold its {op.name()}")
        return result
