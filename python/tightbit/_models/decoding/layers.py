"""What a model's `forward` is given as its cache in a bound step. It runs the layers."""

from typing import Any

from torch import Tensor

from tightbit._models.blocks.decoder_layer import DecoderLayer, Operands
from tightbit._models.blocks.forward import FusedForward
from tightbit._models.blocks.kv_cache import StandInCache
from tightbit._models.decoding.attention import SlicedAttention, StepAttention
from tightbit._native.descriptor import extend
from tightbit._native.library import ops, unwrapped

Bound = dict[FusedForward, tuple[DecoderLayer, Operands, Tensor | None]]
"""In the model's order, each with any sinks."""

_decode_layers = unwrapped(ops._decode_layers.default)


class EachLayer(StandInCache):
    def __init__(self, layers: Bound, attention: StepAttention) -> None:
        self._layers, self._attention = layers, attention

    def run_layer(self, forward: Any, /, *args: Any, **arguments: Any) -> Tensor:
        (x,), (layer, operands, sinks) = args, self._layers[forward]
        tables, rows = arguments["position_embeddings"], self._attention.rows[layer]
        queries = layer.before_attention(x, operands, tables, *rows)
        attended = self._attention(layer, queries, sinks)
        return layer.after_attention(x, operands, attended.reshape(x.shape[0], 1, -1))


class Chain:
    """The arguments of `_decode_layers` that last. bindings/torch/layers_op.cpp has their order."""

    def __init__(self, layers: Bound, like: Tensor) -> None:
        self.absent = like
        self.operands: list[Tensor] = []
        self.norms: dict[FusedForward, tuple[DecoderLayer, list[Tensor]]] = {}
        lines = []
        for forward, (layer, (calls, of_heads), _) in layers.items():
            norms = []
            for operands, descriptor, norm, output_norm in calls:
                self.operands += operands
                lines.append(descriptor)
                norms.append(output_norm if norm is None else norm)
            lines.append(extend(layer.rotary, attention_scale=layer.attention.scale))
            self.norms[forward] = (
                layer,
                [like if each is None else each for each in norms + of_heads],
            )
        self.descriptors = "\n".join(lines)
        self.last = forward


class AllLayers(StandInCache):
    """For a CPU. Each layer returns its input, but for the last, which runs them all."""

    def __init__(self, chain: Chain, attention: SlicedAttention) -> None:
        self._chain, self._attention = chain, attention
        self._tables: dict[FusedForward, tuple[Tensor, Tensor]] = {}

    def run_layer(self, forward: Any, /, *args: Any, **arguments: Any) -> Tensor:
        x: Tensor = args[0]
        chain, rows, masks = self._chain, self._attention.rows, self._attention.masks
        self._tables[forward] = tables = arguments["position_embeddings"]
        if forward is chain.last:
            others: list[Tensor] = []
            for each, (layer, norms) in chain.norms.items():
                (keys, values, _, _), mask = rows[layer], masks[layer]
                mask = chain.absent if mask is None else mask
                others += (*norms, keys, values, mask, *self._tables.get(each, tables))
            x = _decode_layers(x, chain.operands, chain.descriptors, others)
        return x
